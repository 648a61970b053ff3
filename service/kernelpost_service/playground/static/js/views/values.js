// The Values tab: a card for each output. Values are downloaded automatically only within the limits below.
/** @import { Job, Output } from "../api_types.js" */
import { DiagnosticError, sendRequest } from "../api.js";
import { renderDiagnostics } from "../diagnostics.js";
import { setChildren, createElement, createSignalFactory } from "../dom.js";
import { formatCount, formatNumber, formatTensorType } from "../format.js";
import { countElements, fetchTensor } from "../tensor.js";
import { createButton, createSegmentedControl, createLoadingIndicator } from "../widgets.js";
import { renderHeatMap, renderLinePlot, poolFlattened, getFiniteRange, renderNonFiniteCounts } from "./plots.js";
import { renderValueTable } from "./table.js";

/** Outputs beyond these totals for a job are downloaded when the user clicks. */
const [MAX_AUTOLOAD_ELEMENTS, MAX_AUTOLOAD_OUTPUTS] = [1 << 24, 8];
const DOWNLOAD_FORMATS = ["npy", "safetensors", "json", "raw"];

/** The view that the user selected for each output name, kept between runs. @type {Map<string, string>} */
const selectedViews = new Map();

/** Renders a card for each output of `job`. @param {Job} job */
export function renderOutputCards(job) {
  let remainingElements = MAX_AUTOLOAD_ELEMENTS;
  return Object.entries(job.outputs).map(([name, output], index) => {
    const isAutoloaded = index < MAX_AUTOLOAD_OUTPUTS && countElements(output.shape) <= remainingElements;
    if (isAutoloaded) remainingElements -= countElements(output.shape);
    return renderOutputCard(name, output, isAutoloaded);
  });
}

/**
 * Renders an output's views, summary and download buttons.
 * @type {(name: string, output: Output, isAutoloaded: boolean) => HTMLElement}
 */
function renderOutputCard(name, output, isAutoloaded) {
  const elementCount = countElements(output.shape);
  const title = createElement(
    "h3",
    { class: "tensor" },
    createElement("b", {}, name),
    createElement("span", {}, formatTensorType(output.dtype, output.shape)),
  );
  const header = createElement("header", {}, title);
  const body = createElement("div", { class: "body" });
  const summary = createElement("div", { class: "summary" });
  const errorContainer = createElement("div");
  /** @param {unknown} error */
  const showError = (error) =>
    setChildren(errorContainer, renderDiagnostics(DiagnosticError.fromException(error).diagnostics));

  /** Downloads the values, and shows their summary and initial view. */
  async function loadValues() {
    setChildren(body, createLoadingIndicator(`Loading ${formatCount(elementCount)} values`));
    const tensor = await fetchTensor(output);
    const pooled = await poolFlattened(tensor);
    const [low, high] = getFiniteRange(pooled) ?? [];
    const rangeText =
      elementCount > 1 &&
      low !== undefined &&
      createElement("span", {}, `min ${formatNumber(low, 5)} · max ${formatNumber(high, 5)}`);
    setChildren(summary, rangeText, renderNonFiniteCounts(pooled));

    /** @type {Record<string, () => HTMLElement | Promise<HTMLElement>>} */
    const viewRenderers = {
      Table: () => renderValueTable(name, tensor),
      Line: () => renderLinePlot(name, pooled),
      "Heat map": () => renderHeatMap(name, tensor),
    };
    const createSignal = createSignalFactory();
    /** Renders `view`, unless another one is selected in the meantime. @param {string} view */
    async function showView(view) {
      const signal = createSignal();
      const element = await viewRenderers[view]();
      if (!signal.aborted) setChildren(body, element);
    }
    if (elementCount === 1) return showView("Table");
    const isMatrix = output.shape.filter((extent) => extent > 1).length > 1;
    const view = selectedViews.get(name) ?? (elementCount <= 64 ? "Table" : isMatrix ? "Heat map" : "Line");
    header.append(
      createSegmentedControl(
        `View of ${name}`,
        Object.keys(viewRenderers),
        view,
        (selectedView) => selectedViews.set(name, selectedView) && showView(selectedView),
      ),
    );
    await showView(view);
  }

  const loadButton = createButton(`Show ${formatCount(elementCount)} values`, startLoading);
  /** Calls `loadValues`. On an error, shows it and restores the load button. */
  function startLoading() {
    setChildren(errorContainer);
    loadValues().catch((error) => showError(error) && setChildren(body, loadButton));
  }
  if (elementCount === 0) setChildren(body, createElement("p", { class: "muted" }, "No elements."));
  else if (isAutoloaded) startLoading();
  else setChildren(body, loadButton);

  const downloads = DOWNLOAD_FORMATS.map((format) => {
    const startDownload = () => downloadOutput(name, output, format).catch(showError);
    return createButton(format, startDownload, { class: "link", "aria-label": `Download ${name} as ${format}` });
  });
  const footer = createElement(
    "footer",
    {},
    summary,
    createElement("div", { class: "downloads" }, "Download", downloads),
  );
  return createElement(
    "section",
    { class: "card output", "aria-label": `Output ${name}` },
    header,
    body,
    footer,
    errorContainer,
  );
}

/**
 * Saves an output as a file. It uses `fetch`, because a plain link cannot send the API key.
 * @type {(name: string, output: Output, format: string) => Promise<void>}
 */
async function downloadOutput(name, output, format) {
  const href = URL.createObjectURL(await (await sendRequest(`${output.url}?format=${format}`)).blob());
  createElement("a", { href, download: `${name}.${format}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
