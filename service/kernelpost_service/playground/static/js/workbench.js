// Owns the draft, and synchronizes the editor, the form and the results with it. The response to a check or a run is
// ignored once a newer one has started.
/** @import { Draft } from "./draft.js" */
/** @import { Editor } from "./editor.js" */
/** @import { Catalog, Diagnostic, Signature } from "./api_types.js" */
import { DiagnosticError, checkSpec, runJob } from "./api.js";
import { ConnectionMonitor } from "./connection.js";
import { renderDiagnostics } from "./diagnostics.js";
import { getElement, debounce, setChildren, createElement, createSignalFactory } from "./dom.js";
import {
  addMissingInputs,
  createDraft,
  getFormLayout,
  createCheckRequest,
  createLinkData,
  createJobRequest,
} from "./draft.js";
import { renderInputsForm, renderOptionsForm, renderOptionCheckboxes } from "./form.js";
import { formatTensorType } from "./format.js";
import { formatLiteral } from "./serialization.js";
import { markStale, showFailure, showJob, showInitialState, showProgress } from "./results.js";
import { CompareView } from "./views/compare.js";
import { CompilerView } from "./views/compiler.js";

const [CHECK_DELAY_MS, IDLE_DELAY_MS] = [200, 500];
const otherFieldsTextArea = /** @type {HTMLTextAreaElement} */ (getElement("other"));

export class Workbench {
  draft = createDraft({});
  /**
   * The signature of the last valid spec. It is kept so that the form remains while a line is incomplete.
   * @type {Signature | null}
   */
  #signature = null;
  /**
   * The most recent check; `key` is its serialized request.
   * @type {{key: string, result: Promise<Signature | DiagnosticError>} | null}
   */
  #latestCheck = null;
  /** Cancels the running job when aborted. @type {AbortController | null} */
  #jobController = null;
  #createRunSignal = createSignalFactory();
  /** The layout of the inputs form as last rendered, as JSON. */
  #renderedLayout = "";
  #editCount = 0;
  #activeTab = "values";
  #scheduleCheck = debounce(CHECK_DELAY_MS, () => this.#checkDraft());
  #scheduleIdleUpdate = debounce(IDLE_DELAY_MS, () => this.#handleIdle());

  /**
   * @param {Catalog} catalog
   * @param {Editor} editor
   * @param {RegExp} tokenPattern
   * @param {() => void} onIdle Called when the user pauses after a change.
   */
  constructor(catalog, editor, tokenPattern, onIdle) {
    this.catalog = catalog;
    this.editor = editor;
    this.onIdle = onIdle;
    this.connection = new ConnectionMonitor((hasRecovered) => {
      this.#renderOptions();
      if (hasRecovered) this.invalidateCheck();
    });
    this.compiler = new CompilerView(this.getRequest, () => this.connection.devices, tokenPattern);
    this.compare = new CompareView(getElement("compare-panel"), catalog, this.getRequest);
    otherFieldsTextArea.addEventListener("input", () => {
      this.draft.other = otherFieldsTextArea.value;
      this.#handleChange();
    });
  }

  /** Replaces the draft, cancels any running job and clears the results. @param {Draft} draft */
  loadDraft(draft) {
    this.draft = draft;
    this.#signature = null;
    this.#createRunSignal();
    this.#setJobController(null);
    this.editor.setText(draft.spec);
    otherFieldsTextArea.value = draft.other;
    otherFieldsTextArea.closest("details")?.toggleAttribute("open", Boolean(draft.other));
    this.#renderedLayout = "";
    setChildren(getElement("inputs"));
    setChildren(getElement("option-checkboxes"), renderOptionCheckboxes(draft, this.#handleChange));
    this.#renderOptions();
    showInitialState(this.runDraft);
    this.compare.clearResults();
    this.invalidateCheck();
  }

  /** Discards the cached check and compilation results, and requests them again. */
  invalidateCheck() {
    this.#latestCheck = null;
    this.#checkDraft();
    this.compiler.clearCache();
    this.showTab(this.#activeTab);
  }

  /** Records an edit of the spec. @param {string} spec */
  setSpec(spec) {
    this.draft.spec = spec;
    this.#handleChange();
  }

  /** Records the active tab, and compiles the draft if that tab shows compiler output. @param {string} tab */
  showTab(tab) {
    this.#activeTab = tab;
    if (tab === "passes" || tab === "code") this.compiler.renderTab(getElement(`${tab}-panel`), tab, this.draft.target);
  }

  /** Invalidates what depends on the draft, and schedules a check and an idle update. */
  #handleChange = () => {
    this.#editCount++;
    markStale();
    this.compiler.clearCache();
    this.#scheduleCheck();
    this.#scheduleIdleUpdate();
  };

  /** Notifies `onIdle` and refreshes the active tab. */
  #handleIdle() {
    this.onIdle();
    this.showTab(this.#activeTab);
  }

  /** Renders the inputs form if its layout has changed. Rendering it again would take the focus from its controls. */
  #renderInputs(/** @type {boolean} */ isSpecValid) {
    const layout = getFormLayout(this.draft, this.#signature);
    const emptyText = isSpecValid ? "This spec has no inputs." : "The inputs appear once the spec checks.";
    const key = JSON.stringify([layout, layout.inputs.length || emptyText]);
    if (key !== this.#renderedLayout)
      setChildren(getElement("inputs"), renderInputsForm(this.draft, layout, this.#handleChange, emptyText));
    this.#renderedLayout = key;
  }

  /** Renders the options form and the Compare tab's choices. */
  #renderOptions() {
    const { devices } = this.connection;
    setChildren(
      getElement("options"),
      renderOptionsForm(this.draft, this.#signature, this.catalog, devices, this.#handleChange),
    );
    this.compare.renderChoices(this.#signature?.uses_dtype ?? true, devices);
  }

  /** Returns the result of checking the draft. A request is sent only if it differs from the previous one. */
  #checkDraft() {
    const request = createCheckRequest(this.draft);
    const key = formatLiteral(request);
    if (this.#latestCheck?.key !== key) {
      const result = checkSpec(request).catch(DiagnosticError.fromException);
      const pendingCheck = (this.#latestCheck = { key, result });
      result.then(
        (checkResult) => this.#latestCheck === pendingCheck && this.#showCheckResult(checkResult, request.spec),
      );
    }
    return this.#latestCheck.result;
  }

  /**
   * Shows the diagnostics and outputs of a check of `spec`, and updates the form.
   * @param {Signature | DiagnosticError} checkResult
   * @param {string} spec
   */
  #showCheckResult(checkResult, spec) {
    if (checkResult instanceof DiagnosticError) this.#renderInputs(false);
    if (checkResult instanceof DiagnosticError && this.connection.reportError(checkResult)) {
      this.#latestCheck = null;
      setChildren(getElement("check"));
      return;
    }
    if (spec === this.draft.spec) this.editor.markDiagnostics(checkResult.diagnostics);
    if (checkResult instanceof DiagnosticError) {
      setChildren(getElement("check"), renderDiagnostics(checkResult.diagnostics));
      return;
    }
    const outputs = Object.entries(checkResult.outputs).map(([name, { dtype, dims }]) =>
      createElement(
        "span",
        { class: "tensor" },
        createElement("b", {}, name),
        createElement("span", {}, formatTensorType(dtype, dims)),
      ),
    );
    const warnings = checkResult.diagnostics.filter(({ severity }) => severity === "warning");
    setChildren(
      getElement("check"),
      createElement("p", { class: "output-types" }, "Returns", outputs),
      renderDiagnostics(warnings),
    );

    const previousSignature = this.#signature;
    this.#signature = checkResult;
    addMissingInputs(this.draft, checkResult);
    this.#renderInputs(true);
    if (previousSignature?.uses_dtype !== checkResult.uses_dtype) this.#renderOptions();
  }

  /** Waits for a check of the current spec, checking again if the spec is edited in the meantime. */
  async #waitForCheck() {
    let checkResult = await this.#checkDraft();
    while (this.#latestCheck && checkResult !== (await this.#checkDraft())) checkResult = await this.#checkDraft();
    return checkResult;
  }

  /** Returns what the form shows for the current spec, as the data of a link. */
  getLinkData = async () => {
    await this.#waitForCheck();
    return createLinkData(this.draft, getFormLayout(this.draft, this.#signature));
  };

  /** Returns the draft as a request, after checking its spec. Throws a `DiagnosticError` if either is invalid. */
  getRequest = async () => {
    const checkResult = await this.#waitForCheck();
    if (checkResult instanceof DiagnosticError) throw checkResult;
    return createJobRequest(this.draft, checkResult);
  };

  /**
   * Runs the draft and shows the result, superseding any earlier run. `option` is enabled first, if given.
   * @param {"verify" | "benchmark"} [option]
   */
  runDraft = async (option) => {
    if (option) {
      this.draft[option] = true;
      setChildren(getElement("option-checkboxes"), renderOptionCheckboxes(this.draft, this.#handleChange));
      this.#handleChange();
    }
    const supersededSignal = this.#createRunSignal();
    const jobController = new AbortController();
    const [{ spec }, editCount] = [this.draft, this.#editCount];
    this.#setJobController(jobController);
    showProgress({});
    /**
     * Marks the diagnostics in the editor, and the results as stale if the draft changed during the run.
     * @param {Diagnostic[]} diagnostics
     */
    const finishRun = (diagnostics) => {
      this.#setJobController(null);
      if (spec === this.draft.spec) this.editor.markDiagnostics(diagnostics);
      if (editCount !== this.#editCount) markStale();
    };
    try {
      const signal = AbortSignal.any([supersededSignal, jobController.signal]);
      const job = await runJob(
        await this.getRequest(),
        signal,
        (progress) => supersededSignal.aborted || showProgress(progress),
      );
      if (supersededSignal.aborted) return;
      showJob(job, spec, this.runDraft);
      finishRun(job.diagnostics);
    } catch (exception) {
      if (supersededSignal.aborted) return;
      const error = DiagnosticError.fromException(exception);
      this.connection.reportError(error);
      showFailure("failed", error.diagnostics, spec, this.runDraft);
      finishRun(error.diagnostics);
    }
  };

  /** Requests cancellation of the running job. */
  cancelJob() {
    this.#jobController?.abort();
  }

  /**
   * Records the running job, and shows the Cancel button while there is one.
   * @param {AbortController | null} jobController
   */
  #setJobController(jobController) {
    this.#jobController = jobController;
    if (!jobController && document.activeElement === getElement("cancel")) getElement("run").focus();
    getElement("cancel").hidden = !jobController;
  }
}
