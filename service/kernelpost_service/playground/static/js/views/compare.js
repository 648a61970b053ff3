// The Compare tab: one spec over several dtypes, devices and strategies, plotted as time against error. Variants run
// sequentially, so that no job affects another's timing.
/** @import { Measurement, Variant } from "../comparison.js" */
/** @import { Catalog, Device, JobRequest } from "../api_types.js" */
import { DiagnosticError } from "../api.js";
import { combineVariants, measureVariant, runBaseline } from "../comparison.js";
import { renderDiagnostics, renderInlineCode } from "../diagnostics.js";
import { setChildren, createElement, createSignalFactory } from "../dom.js";
import { formatDeviceLabel } from "../form.js";
import { formatCount, formatDuration, formatNumber } from "../format.js";
import { formatUnchecked } from "../verdict.js";
import {
  createButton,
  createCard,
  createCheckbox,
  createEmptyState,
  createScrollContainer,
  createLoadingIndicator,
} from "../widgets.js";
import { createChart, createLabelledPoint, createLinearAxis, createLogAxis } from "./chart.js";

const MAX_VARIANTS = 32;

export class CompareView {
  /** The labels of the checked options. */
  #selectedLabels = new Set(["float16", "bfloat16", "float32"]);
  /** @type {Variant[][]} */
  #axes = [];
  #isRunning = false;
  #createSignal = createSignalFactory();
  #form = createElement("div", { class: "axes" });
  #startButton = createButton("", () => (this.#isRunning ? this.stopComparison() : this.#runComparison()), {
    class: "primary",
  });
  #results = createElement("div", { class: "stack" });

  /**
   * @param {HTMLElement} panel
   * @param {Catalog} catalog
   * @param {() => Promise<JobRequest>} getRequest
   */
  constructor(panel, catalog, getRequest) {
    this.catalog = catalog;
    this.getRequest = getRequest;
    setChildren(
      panel,
      createElement("section", { class: "card" }, this.#form, createElement("div", {}, this.#startButton)),
      this.#results,
    );
    this.clearResults();
  }

  /** Stops any comparison in progress and shows the empty state. */
  clearResults() {
    this.stopComparison();
    const description = "Select what to vary. Each combination is benchmarked and verified on the same inputs.";
    setChildren(this.#results, createEmptyState("What does precision cost?", description));
  }

  /** Cancels the remaining variants, keeping the results so far. */
  stopComparison() {
    this.#createSignal();
    this.#isRunning = false;
    this.#results.querySelector(".loading")?.remove();
    this.#updateStartButton();
  }

  /**
   * Renders a checkbox for each dtype, strategy, precision and device that can be varied.
   * @param {boolean} usesDtype
   * @param {Device[]} devices
   */
  renderChoices(usesDtype, devices) {
    /** @type {(name: string, values: string[]) => Variant[]} */
    const createAxis = (name, values) => values.map((value) => ({ label: value, fields: { [name]: value } }));
    const deviceFields = new Map(
      devices.map(({ target, name }) => [formatDeviceLabel({ target, name }), { target, device: name }]),
    );
    const axes = {
      "Dtype T": createAxis("dtype", usesDtype ? this.catalog.dtypes.filter((name) => name.includes("float")) : []),
      "f16 strategy": createAxis(
        "f16",
        this.catalog.choices.f16.filter((name) => name !== "auto"),
      ),
      Precision: createAxis("precision", this.catalog.choices.precision),
      Device: [...deviceFields].map(([label, fields]) => ({ label, fields })),
    };
    this.#axes = Object.values(axes);
    const groups = Object.entries(axes).map(([title, variants]) => {
      const checkboxes = variants.map(({ label }) =>
        createCheckbox(label, this.#selectedLabels.has(label), (isChecked) => {
          this.#selectedLabels[isChecked ? "add" : "delete"](label);
          this.#updateStartButton();
        }),
      );
      const emptyText = title === "Device" ? "No worker is connected." : "Declare a tensor as T[n] to vary its dtype.";
      const options = createElement(
        "div",
        {},
        checkboxes.length ? checkboxes : createElement("span", { class: "muted" }, emptyText),
      );
      return createElement("div", { role: "group", "aria-label": title }, createElement("span", {}, title), options);
    });
    setChildren(this.#form, groups);
    this.#updateStartButton();
  }

  /** Returns every combination of the checked options. */
  #getSelectedVariants() {
    return combineVariants(this.#axes.map((axis) => axis.filter(({ label }) => this.#selectedLabels.has(label))));
  }

  /** Updates the button's label, and disables it if the number of variants is out of range. */
  #updateStartButton() {
    const { length } = this.#getSelectedVariants();
    const disabledReason =
      length < 2 ? "Select two or more" : length > MAX_VARIANTS && `Select fewer: at most ${MAX_VARIANTS} variants`;
    this.#startButton.textContent = this.#isRunning ? "Stop" : disabledReason || `Compare ${length} variants`;
    this.#startButton.disabled = !this.#isRunning && Boolean(disabledReason);
  }

  /** Runs the baseline and then each variant, rendering the results after each. */
  async #runComparison() {
    const signal = this.#createSignal();
    const variants = this.#getSelectedVariants();
    this.#isRunning = true;
    this.#updateStartButton();
    setChildren(this.#results, createLoadingIndicator("Running the baseline"));
    try {
      const request = await this.getRequest();
      const usesFloatDtype = (variants[0].fields.dtype ?? request.dtype)?.includes("float");
      const baseline = usesFloatDtype ? await runBaseline(request, signal) : null;
      /** @type {Measurement[]} */
      const measurements = [];
      while (!signal.aborted) {
        const nextVariant = variants.at(measurements.length);
        setChildren(
          this.#results,
          measurements.length > 0 && renderReport(measurements, baseline?.dtype),
          nextVariant && createLoadingIndicator(`Measuring ${nextVariant.label}`),
        );
        if (!nextVariant) break;
        measurements.push(await measureVariant(request, nextVariant, baseline, signal));
      }
    } catch (error) {
      if (!signal.aborted)
        setChildren(this.#results, renderDiagnostics(DiagnosticError.fromException(error).diagnostics));
    }
    if (!signal.aborted) this.stopComparison();
  }
}

/**
 * Renders the scatter plot and the table of the measurements.
 * @param {Measurement[]} measurements
 * @param {string} [baselineDtype]
 */
function renderReport(measurements, baselineDtype) {
  const minMedianMs = Math.min(...measurements.map(({ medianMs }) => medianMs || Infinity));
  const hasTolerance = measurements.some(({ verification }) => verification.maxTolerance !== null);
  const titles = [
    "Variant",
    "Median",
    "Relative",
    "Max ULP",
    hasTolerance && "Max tolerance",
    baselineDtype && "Error",
  ].filter(Boolean);
  const body = measurements.map(({ label, medianMs = 0, maxUlp = 0, relativeError, verification, failure }) => {
    const cells = [
      formatDuration(medianMs),
      medianMs ? `${formatNumber(medianMs / minMedianMs)}×` : "",
      formatCount(maxUlp),
    ];
    if (hasTolerance) cells.push(verification.maxTolerance === null ? "" : formatNumber(verification.maxTolerance, 2));
    if (relativeError !== undefined) cells.push(Number.isFinite(relativeError) ? formatNumber(relativeError, 2) : "∞");
    const failureCell =
      failure &&
      createElement("td", { class: "failure", colspan: titles.length - 1 }, renderInlineCode(failure.message));
    const unchecked =
      verification.uncheckedCount > 0 && createElement("div", { class: "unchecked" }, formatUnchecked(verification));
    return createElement(
      "tr",
      {},
      createElement("th", { scope: "row" }, label, unchecked),
      failureCell ?? cells.map((text) => createElement("td", {}, text)),
    );
  });
  const head = createElement(
    "tr",
    {},
    titles.map((title) => createElement("th", { scope: "col" }, title)),
  );
  const table = createElement(
    "table",
    { class: "comparison" },
    createElement("thead", {}, head),
    createElement("tbody", {}, body),
  );
  const notes = [
    "Max ULP is against the reference evaluation in the variant's own types.",
    hasTolerance && " Max tolerance is the largest absolute difference from it that was allowed.",
    baselineDtype &&
      ` Error is the largest difference from the run in ${baselineDtype}, over that output's largest magnitude.`,
  ];
  return createCard(
    "Time against error",
    renderScatterPlot(measurements, baselineDtype),
    createScrollContainer("Comparison", table),
    createElement("p", { class: "caption" }, notes),
  );
}

/**
 * Plots median time against the relative error, or against the maximum ULP error if there is no baseline.
 * @param {Measurement[]} measurements
 * @param {string} [baselineDtype]
 */
function renderScatterPlot(measurements, baselineDtype) {
  const points = measurements
    .map(({ label, medianMs = 0, maxUlp = 0, relativeError: error = maxUlp }) => ({ label, medianMs, error }))
    .filter(({ medianMs, error }) => medianMs > 0 && Number.isFinite(error));
  if (!points.length) return null;
  // A logarithmic axis has no zero, so an error of 0 is plotted in a separate band below it.
  const errors = points.map(({ error }) => error).filter(Boolean);
  const logAxis = createLogAxis(errors.length ? errors : [1]);
  const zeroBandHeight = errors.length < points.length ? 0.15 : 0;
  const yAxis = {
    normalize: (/** @type {number} */ error) =>
      error && zeroBandHeight + (1 - zeroBandHeight) * logAxis.normalize(error),
    ticks: [...(zeroBandHeight ? [0] : []), ...logAxis.ticks],
    title: baselineDtype ? `error against ${baselineDtype}` : "max ULP",
  };
  const maxMedianMs = Math.max(...points.map(({ medianMs }) => medianMs));
  const xAxis = { ...createLinearAxis(0, 1.2 * maxMedianMs), formatTick: formatDuration, title: "median time" };
  return createChart("Time against error; the table below has the figures", xAxis, yAxis, (x, y, plotArea) => {
    let labelY = Infinity;
    return points
      .toSorted((a, b) => a.error - b.error)
      .map(({ label, medianMs, error }) => {
        labelY = Math.min(y(error), labelY - 14); // keeps the labels at least one text line apart
        return createLabelledPoint(x(medianMs), y(error), label, plotArea, labelY);
      });
  });
}
