// The Timing tab: the duration of each phase of a job, and its kernels' throughput relative to the device's peaks.
// Every figure comes from the job; the page measures nothing itself.
/** @import { Benchmark, Job } from "../api_types.js" */
import { createElement, createSvgElement } from "../dom.js";
import { formatCount, formatDuration, formatPercent, formatNumber } from "../format.js";
import { createButton, createCard, createEmptyState, createMetricList } from "../widgets.js";
import { createBarChart, createChart, createLabelledPoint, createLogAxis } from "./chart.js";

const PHASES = ["queue", "lower", "compile", "upload", "kernel", "download"];

/**
 * Renders the tab. If the job was not benchmarked, offers a button that calls `runBenchmark`.
 * @param {Job} job
 * @param {() => void} runBenchmark
 */
export function renderTimingView(job, runBenchmark) {
  const { benchmark, tuning } = job;
  const description =
    "A benchmark warms the kernels up, times them many times, and places them on the device's roofline.";
  return [
    benchmark ? renderBenchmarkCard(benchmark) : null,
    tuning ? renderTuningCard(tuning) : null,
    renderPhaseWaterfall(job),
    benchmark
      ? null
      : createEmptyState(
          "A single run gives only a rough time",
          description,
          createButton("Run a benchmark", runBenchmark),
        ),
  ];
}

/** Renders a bar for each phase, positioned after the preceding phases. @param {Job} job */
function renderPhaseWaterfall({ timings, cached }) {
  const phases = PHASES.map((label) => ({ label, ms: timings[`${label}_ms`] }));
  const phaseSumMs = phases.reduce((sum, { ms }) => sum + ms, 0);
  const totalMs = Math.max(phaseSumMs, timings.total_ms);
  let elapsedMs = 0;
  const rows = [...phases, { label: "other", ms: totalMs - phaseSumMs }].map(({ label, ms }) => {
    const start = elapsedMs / totalMs;
    elapsedMs += ms;
    const text = cached && ms === 0 && label === "compile" ? "cached" : formatDuration(ms);
    return { label, text, start, size: ms / totalMs, kind: label === "kernel" ? "" : "secondary" };
  });
  const note = "Other includes generating the inputs, verifying, benchmarking, tuning and storing the outputs.";
  return createCard(
    `The job took ${formatDuration(totalMs)}`,
    createBarChart(rows),
    createElement("p", { class: "caption" }, note),
  );
}

/**
 * Renders the timing statistics and, if the device's peaks are known, the utilization and the roofline.
 * @param {Benchmark} benchmark
 */
function renderBenchmarkCard(benchmark) {
  const { median_ms, cold_median_ms, noise, samples, gb_per_s, gflop_per_s, ceilings } = benchmark;
  const metrics = createMetricList([
    ["Median", formatDuration(median_ms)],
    ["Cold cache", formatDuration(cold_median_ms)],
    ["Noise", formatPercent(noise)],
    ["Samples", formatCount(samples)],
  ]);
  if (!ceilings) return createCard("Benchmark", metrics);
  const utilizationBars = createBarChart([
    {
      label: "memory",
      size: benchmark.bandwidth_share ?? 0,
      text: `${formatNumber(gb_per_s)} of ${formatNumber(ceilings.gb_per_s)} GB/s`,
    },
    {
      label: "compute",
      size: benchmark.compute_share ?? 0,
      text: `${formatNumber(gflop_per_s)} of ${formatNumber(ceilings.gflop_per_s)} GFLOP/s`,
    },
  ]);
  const hasArithmeticIntensity = gflop_per_s > 0 && gb_per_s > 0;
  const notes = [
    "The limits were measured on this device.",
    gb_per_s > ceilings.gb_per_s && " The data stays in the cache, so the kernel can exceed the memory limit.",
    !hasArithmeticIntensity && " A kernel with no floating-point work cannot be plotted on a roofline.",
  ];
  return createCard(
    "Benchmark",
    metrics,
    hasArithmeticIntensity && renderRoofline(benchmark, ceilings),
    utilizationBars,
    createElement("p", { class: "caption" }, notes),
  );
}

/**
 * Plots the kernel on the device's roofline.
 * @param {Benchmark} benchmark
 * @param {NonNullable<Benchmark["ceilings"]>} ceilings
 */
function renderRoofline({ gb_per_s, gflop_per_s }, ceilings) {
  const intensity = gflop_per_s / gb_per_s;
  const ridgePoint = ceilings.gflop_per_s / ceilings.gb_per_s;
  /** Returns the attainable GFLOP/s at an arithmetic intensity. @param {number} flopsPerByte */
  const getAttainableGflops = (flopsPerByte) => Math.min(ceilings.gflop_per_s, flopsPerByte * ceilings.gb_per_s);
  const xAxis = {
    ...createLogAxis([intensity / 2, intensity * 2, ridgePoint / 2, ridgePoint * 2]),
    title: "FLOP per byte",
  };
  const yAxis = {
    ...createLogAxis([gflop_per_s, getAttainableGflops(xAxis.ticks[0]) * 1.25, ceilings.gflop_per_s]),
    title: "GFLOP/s",
  };
  const utilizationText = `${formatPercent(gflop_per_s / getAttainableGflops(intensity))} of the ${intensity < ridgePoint ? "memory" : "compute"} limit`;
  return createChart(`Roofline: the kernel reaches ${utilizationText}`, xAxis, yAxis, (x, y, plotArea) => {
    const peakY = y(ceilings.gflop_per_s);
    const outline = `M${plotArea.left},${y(getAttainableGflops(xAxis.ticks[0]))}L${x(ridgePoint)},${peakY}H${plotArea.right}`;
    return [
      createSvgElement("path", { class: "roofline-area", d: `${outline}V${plotArea.bottom}H${plotArea.left}Z` }),
      createSvgElement("path", { class: "roofline", d: outline }),
      createSvgElement("path", {
        class: "leader-line",
        d: `M${x(intensity)},${y(gflop_per_s)}V${y(getAttainableGflops(intensity))}`,
      }),
      createLabelledPoint(x(intensity), y(gflop_per_s), utilizationText, plotArea),
    ];
  });
}

/** Renders the result of tuning and the selected parameters. @param {NonNullable<Job["tuning"]>} tuning */
function renderTuningCard({ knobs: tuningParameters, default_ms, best_ms, candidates }) {
  const assignments = Object.entries(tuningParameters).map(([name, value]) => `${name} = ${value}`);
  return createCard(
    "Tuning",
    createMetricList([
      ["Default", formatDuration(default_ms)],
      ["Best", formatDuration(best_ms)],
      ["Candidates", formatCount(candidates)],
    ]),
    createElement("p", { class: "caption" }, assignments.join(", ") || "The compiler's own choices were the fastest."),
  );
}
