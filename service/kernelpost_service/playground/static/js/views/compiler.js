// The Passes and Code tabs. They use compile-only jobs, so CUDA needs no GPU. Artifacts are cached until the draft
// changes.
/** @import { Choice } from "../widgets.js" */
/** @import { Artifacts, Device, JobRequest } from "../api_types.js" */
import { DiagnosticError, deleteJob, runJob } from "../api.js";
import { renderDiagnostics } from "../diagnostics.js";
import { computeDiff, hasChanges } from "../diff.js";
import { setChildren, createElement, createSignalFactory } from "../dom.js";
import { formatCount } from "../format.js";
import { C_TOKEN_PATTERN, PTX_TOKEN_PATTERN } from "../syntax.js";
import {
  createCopyButton,
  createLabelledField,
  createSegmentedControl,
  createSelect,
  createLoadingIndicator,
} from "../widgets.js";
import { renderDiffListing, splitLines, renderListing } from "./listing.js";

/** @type {Choice[]} */
const TARGETS = [
  ["opencl", "OpenCL"],
  ["cuda", "CUDA"],
];
const ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"];

export class CompilerView {
  /** `opencl`, `cuda` or `ptx`. While it is empty, the language follows the draft's target. */
  #selectedLanguage = "";
  #renderedLanguage = "";
  #arch = "sm_90";
  #selectedStage = "";
  #showsFullText = false;
  #createSignal = createSignalFactory();
  /** The artifacts of the current draft, by `opencl` or CUDA architecture. @type {Map<string, Artifacts>} */
  #artifactCache = new Map();

  /**
   * @param {() => Promise<JobRequest>} getRequest
   * @param {() => Device[]} getDevices
   * @param {RegExp} tokenPattern
   */
  constructor(getRequest, getDevices, tokenPattern) {
    this.getRequest = getRequest;
    this.getDevices = getDevices;
    this.tokenPattern = tokenPattern;
  }

  /** Cancels any compilation in progress and discards the cached artifacts. */
  clearCache() {
    this.#createSignal();
    this.#artifactCache.clear();
  }

  /**
   * Renders the toolbar and the content of `tab` in `panel`.
   * @param {HTMLElement} panel
   * @param {"passes" | "code"} tab
   * @param {string} draftTarget
   */
  async renderTab(panel, tab, draftTarget) {
    const hasGpu = this.getDevices().some(({ target }) => target === "cuda");
    const language = this.#selectedLanguage || (draftTarget === "auto" ? (hasGpu ? "cuda" : "opencl") : draftTarget);
    const body = panel.querySelector(".compiled") ?? panel.appendChild(createElement("div", { class: "compiled" }));
    const choices = tab === "code" ? [...TARGETS, /** @type {Choice} */ (["ptx", "PTX"])] : TARGETS;
    /** @param {string} selectedValue */
    const renderLanguage = (selectedValue) => {
      archField.hidden = selectedValue === "opencl";
      return this.#renderContent(body, tab, selectedValue);
    };
    const archSelect = createSelect(ARCHITECTURES, this.#arch, (selectedValue) => {
      this.#arch = selectedValue;
      renderLanguage(this.#selectedLanguage || language);
    });
    const archField = createLabelledField("Architecture", archSelect);
    const displayedLanguage = tab === "passes" && language === "ptx" ? "cuda" : language;
    const languageControl = createSegmentedControl("Target", choices, displayedLanguage, (selectedValue) =>
      renderLanguage((this.#selectedLanguage = selectedValue)),
    );
    panel.querySelector(".toolbar")?.remove();
    panel.prepend(createElement("div", { class: "toolbar" }, languageControl, archField));
    await renderLanguage(language);
  }

  /**
   * Compiles the draft and renders the result in `body`, keeping the scroll position if the language is unchanged.
   * @param {Element} body
   * @param {"passes" | "code"} tab
   * @param {string} language
   */
  async #renderContent(body, tab, language) {
    const signal = this.#createSignal();
    body.ariaBusy = "true";
    if (!body.hasChildNodes()) setChildren(body, createLoadingIndicator("Compiling"));
    const content = await this.#compileDraft(language === "opencl" ? "opencl" : "cuda", signal)
      .then((artifacts) => (tab === "code" ? renderCode(artifacts, language) : this.#renderPasses(artifacts)))
      .catch((error) => renderDiagnostics(DiagnosticError.fromException(error).diagnostics));
    if (signal.aborted) return;
    body.ariaBusy = "false";
    const scrollTop = body.querySelector(".scroll-container")?.scrollTop ?? 0;
    setChildren(body, content)
      .querySelector(".scroll-container")
      ?.scrollTo(0, language === this.#renderedLanguage ? scrollTop : 0);
    this.#renderedLanguage = language;
  }

  /**
   * Returns the artifacts of the draft for `target`, from the cache or from a compile-only job.
   * @param {string} target
   * @param {AbortSignal} signal
   */
  async #compileDraft(target, signal) {
    const key = target === "cuda" ? this.#arch : target;
    const cached = this.#artifactCache.get(key);
    if (cached) return cached;
    const { verify, benchmark, tune, expect, tolerance, device, ...request } = await this.getRequest();
    const deviceFields = target === "cuda" ? { arch: this.#arch } : device && request.target === target && { device };
    const job = await runJob({ ...request, target, ...deviceFields, run: false, artifacts: true }, signal);
    deleteJob(job);
    signal.throwIfAborted();
    if (!job.artifacts) throw DiagnosticError.fromJob(job);
    this.#artifactCache.set(key, job.artifacts);
    return job.artifacts;
  }

  /**
   * Renders the list of passes with their line counts, and the IR after the selected pass.
   * @param {Artifacts} artifacts
   */
  #renderPasses({ stages }) {
    const changes = stages.map(({ text }, index) =>
      index ? computeDiff(splitLines(stages[index - 1].text), splitLines(text)) : [],
    );
    const detail = createElement("div", { class: "pass" });
    const text = createElement("div");
    let stageIndex = 0;

    /** Renders the selected stage's IR, in full or as a diff against the previous stage. */
    const renderIr = () => {
      const { name, text: ir } = stages[stageIndex];
      const label = `IR after ${name}`;
      const showsFullText = this.#showsFullText || !hasChanges(changes[stageIndex]);
      setChildren(
        text,
        showsFullText
          ? renderListing(label, ir, this.tokenPattern)
          : renderDiffListing(label, changes[stageIndex], this.tokenPattern),
      );
    };
    /** Shows the stage at `index`. @param {number} index */
    const selectStage = (index) => {
      stageIndex = index;
      const isChanged = hasChanges(changes[index]);
      const modeControl = createSegmentedControl(
        "Show",
        ["Changes", "Whole"],
        this.#showsFullText ? "Whole" : "Changes",
        (mode) => {
          this.#showsFullText = mode === "Whole";
          renderIr();
        },
      );
      const note = index
        ? `${isChanged ? "Against" : "No change from"} ${stages[index - 1].name}`
        : "The IR before any transformation";
      setChildren(
        detail,
        createElement("header", {}, createElement("span", { class: "muted" }, note), isChanged && modeControl),
        text,
      );
      renderIr();
    };

    const previousIndex = stages.findIndex(({ name }) => name === this.#selectedStage);
    const initialIndex = previousIndex >= 0 ? previousIndex : Math.max(0, changes.findIndex(hasChanges));
    const items = stages.map(({ name }, index) => {
      const { added = [], removed = [] } = Object.groupBy(changes[index], ({ kind }) => kind);
      const radio = createElement("input", { type: "radio", name: "pass", checked: index === initialIndex });
      radio.addEventListener("change", () => {
        this.#selectedStage = name;
        selectStage(index);
      });
      const counts = [
        added.length > 0 && createElement("ins", {}, `+${added.length}`),
        removed.length > 0 && createElement("del", {}, `−${removed.length}`),
      ];
      return createElement(
        "label",
        { class: index > 0 && !counts.some(Boolean) && "muted" },
        radio,
        createElement("span", {}, name),
        counts,
      );
    });
    selectStage(initialIndex);
    return createElement(
      "div",
      { class: "passes" },
      createElement("div", { class: "pass-list", role: "radiogroup", "aria-label": "Pass" }, items),
      detail,
    );
  }
}

/**
 * Renders the generated source or PTX, with each kernel's resource usage and the compiler's log.
 * @param {Artifacts} artifacts
 * @param {string} language
 */
function renderCode({ source, ptx, log, kernels }, language) {
  const text = language === "ptx" ? (ptx ?? "") : source;
  const resources = kernels.map(({ name, registers, shared_bytes, spill_bytes }) => {
    const resourceTexts = [
      registers && `${registers} registers`,
      shared_bytes && `${formatCount(shared_bytes)} bytes shared`,
      spill_bytes && `${formatCount(spill_bytes)} bytes spilled`,
    ];
    return createElement(
      "span",
      {},
      createElement("code", {}, name),
      resourceTexts.filter(Boolean).map((resourceText) => ` · ${resourceText}`),
    );
  });
  return createElement(
    "div",
    { class: "pass" },
    createElement(
      "header",
      {},
      createElement("div", { class: "kernels muted" }, resources),
      createCopyButton(() => text),
    ),
    renderListing(
      language === "ptx" ? "PTX" : "Source",
      text,
      language === "ptx" ? PTX_TOKEN_PATTERN : C_TOKEN_PATTERN,
    ),
    log.trim() &&
      createElement("details", {}, createElement("summary", {}, "Compiler log"), createElement("pre", {}, log)),
  );
}
