// Renders the status line and the Values, Timing and Accuracy tabs. All four always describe the same run.
/** @import { Child } from "./dom.js" */
/** @import { Diagnostic, Job, Progress } from "./api_types.js" */
import { renderDiagnostics } from "./diagnostics.js";
import { getElement, setChildren, createElement } from "./dom.js";
import { formatDeviceLabel } from "./form.js";
import { formatDuration } from "./format.js";
import { formatPassedVerdict, formatUnchecked, summarizeVerification } from "./verdict.js";
import { renderAccuracyView } from "./views/accuracy.js";
import { renderTimingView } from "./views/timing.js";
import { renderOutputCards } from "./views/values.js";
import { createButton, createEmptyState } from "./widgets.js";

/**
 * @typedef {(option?: "verify" | "benchmark") => void} RunCallback
 * Runs the draft, after enabling `option` if it is given.
 */

const panels = {
  values: getElement("values-panel"),
  timing: getElement("timing-panel"),
  accuracy: getElement("accuracy-panel"),
};

/**
 * Shows a status badge and the truthy `details`, and marks the tabs as busy while the job is in progress.
 * @param {string} status
 * @param {...Child} details
 */
function showStatus(status, ...details) {
  const isBusy = ["submitting", "queued", "running"].includes(status);
  for (const panel of Object.values(panels)) panel.ariaBusy = String(isBusy);
  const detailElements = details.filter(Boolean).map((detail) => createElement("span", {}, detail));
  setChildren(getElement("status"), createElement("b", { class: `badge ${status}` }, status), detailElements);
  getElement("results").classList.remove("stale");
}

/** Marks the results as belonging to an earlier version of the draft. */
export const markStale = () => getElement("results").classList.add("stale");

/** Shows the state before the first run. @param {RunCallback} runDraft */
export function showInitialState(runDraft) {
  showStatus("ready");
  const descriptions = {
    values: "Run the spec to see its outputs.",
    timing: "Run the spec to see where its time goes.",
    accuracy: "Run the spec to see how far its outputs are from the reference.",
  };
  for (const name of /** @type {const} */ (["values", "timing", "accuracy"])) {
    setChildren(
      panels[name],
      createEmptyState(
        "Nothing has run yet",
        descriptions[name],
        createButton("Run it", () => runDraft()),
      ),
    );
  }
}

/** Shows the queue position or the phase of a job in progress. @param {Partial<Progress>} progress */
export function showProgress({ status, phase, detail, queue }) {
  showStatus(status ?? "submitting", queue && `queue position ${queue.position}`, queue?.waiting_for, phase, detail);
}

/**
 * Shows the diagnostics of a request or job that produced no outputs.
 * @param {string} status
 * @param {Diagnostic[]} diagnostics
 * @param {string} spec
 * @param {RunCallback} runDraft
 */
export function showFailure(status, diagnostics, spec, runDraft) {
  showStatus(status);
  for (const panel of Object.values(panels)) {
    const list =
      renderDiagnostics(diagnostics, spec) || createElement("p", { class: "muted" }, `The job was ${status}.`);
    setChildren(
      panel,
      list,
      createElement(
        "div",
        {},
        createButton("Run again", () => runDraft()),
      ),
    );
  }
}

/**
 * Shows a job that has reached a terminal status.
 * @param {Job} job
 * @param {string} spec
 * @param {RunCallback} runDraft
 */
export function showJob(job, spec, runDraft) {
  const { notes = [], problems = [] } = Object.groupBy(job.diagnostics, ({ severity }) =>
    severity === "note" ? "notes" : "problems",
  );
  if (job.status !== "succeeded" && !Object.keys(job.outputs).length)
    return showFailure(job.status, problems, spec, runDraft);
  const hasOutputs = Object.keys(job.outputs).length > 0;
  const summary = summarizeVerification(job.verification);
  showStatus(
    job.status,
    hasOutputs && `kernel ${formatDuration(job.benchmark?.median_ms ?? job.timings.kernel_ms)}`,
    job.status === "succeeded" && job.verification?.passed && formatPassedVerdict(summary),
    summary.uncheckedCount > 0 && createElement("b", { class: "unchecked" }, formatUnchecked(summary)),
    job.device && formatDeviceLabel(job.device),
  );
  setChildren(panels.values, renderDiagnostics(problems, spec), renderOutputCards(job), renderDiagnostics(notes));
  setChildren(
    panels.timing,
    renderTimingView(job, () => runDraft("benchmark")),
  );
  setChildren(
    panels.accuracy,
    renderAccuracyView(job, spec, () => runDraft("verify")),
  );
}
