// The Accuracy tab: each output's verdict and error histogram, and the job's numerical warnings. An output with
// unchecked elements is never shown as a plain match.
/** @import { Job, OutputVerification } from "../api_types.js" */
import { renderDiagnostics } from "../diagnostics.js";
import { createElement } from "../dom.js";
import { formatCount, formatNumber } from "../format.js";
import { isUnverifiable } from "../verdict.js";
import { createButton, createEmptyState, createMetricList } from "../widgets.js";
import { createBarChart } from "./chart.js";

/**
 * Renders the tab. If the job was not verified, offers a button that calls `runVerified`.
 * @param {Job} job
 * @param {string} spec
 * @param {() => void} runVerified
 */
export function renderAccuracyView({ verification, diagnostics }, spec, runVerified) {
  if (!verification) {
    const description = "Verifying compares each output with a reference evaluation, and finds overflow and underflow.";
    return [createEmptyState("This run was not verified", description, createButton("Run and verify", runVerified))];
  }
  return [
    renderDiagnostics(
      diagnostics.filter(({ severity }) => severity !== "note"),
      spec,
    ),
    ...Object.entries(verification.outputs).map(([name, outputVerification]) =>
      renderAccuracyCard(name, outputVerification),
    ),
  ];
}

/** Renders the badge that states the verdict on one output. @param {OutputVerification} outputVerification */
function renderVerdictBadge(outputVerification) {
  const source = outputVerification.against === "expect" ? "the expected values" : "the reference";
  if (outputVerification.mismatches) return createElement("span", { class: "badge failed" }, `differs from ${source}`);
  if (isUnverifiable(outputVerification))
    return createElement("span", { class: "badge failed" }, "too few elements were checked");
  if (outputVerification.unbounded)
    return createElement("span", { class: "badge partial" }, `matches ${source} where checked`);
  return createElement("span", { class: "badge succeeded" }, `matches ${source}`);
}

/**
 * Renders the verdict, the metrics and the ULP histogram of one output.
 * @param {string} name
 * @param {OutputVerification} outputVerification
 */
function renderAccuracyCard(name, outputVerification) {
  const { elements, mismatches, unbounded, max_ulp, max_abs_error, max_tolerance, worst, histogram } =
    outputVerification;
  // The scale is logarithmic so that bins with few elements, usually the large errors, remain visible.
  const rows = histogram.map(({ label, count: binCount }) => ({
    label: /\d/.test(label) ? `${label.replace("-", "–")} ULP` : label,
    text: formatCount(binCount),
    size: Math.log1p(binCount) / Math.log1p(elements),
  }));
  const worstElementName = worst?.position.length ? `${name}[${worst.position.join(", ")}]` : name;
  return createElement(
    "section",
    { class: "card", "aria-label": `Accuracy of ${name}` },
    createElement(
      "header",
      {},
      createElement("h3", { class: "tensor" }, createElement("b", {}, name)),
      renderVerdictBadge(outputVerification),
    ),
    createMetricList([
      ["Max ULP", formatCount(max_ulp)],
      ["Max absolute error", formatNumber(max_abs_error)],
      max_tolerance != null && ["Max tolerance", formatNumber(Number(max_tolerance))],
      ["Out of tolerance", `${formatCount(mismatches)} of ${formatCount(elements)}`],
      unbounded > 0 && ["Unchecked", `${formatCount(unbounded)} of ${formatCount(elements)}`],
    ]),
    createBarChart(rows),
    createElement(
      "p",
      { class: "caption" },
      "Elements by their error in units of the last place, on a logarithmic scale.",
      worst && [
        " The worst is ",
        createElement("code", {}, `${worstElementName} = ${worst.got}`),
        ", against ",
        createElement("code", {}, `${worst.expected}`),
        ".",
      ],
      unbounded > 0 && [
        " The accuracy rules allow any value for an unchecked element; a ",
        createElement("code", {}, "tolerance"),
        " under Other fields checks it.",
      ],
    ),
  );
}
