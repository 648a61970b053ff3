// Axes and charts. A chart is rendered at its container's width, and rendered again when that changes.
/** @import { Child } from "../dom.js" */
import { setChildren, createElement, createSvgElement } from "../dom.js";
import { formatNumber } from "../format.js";

/**
 * @typedef {object} Axis
 * @property {(value: number) => number} normalize Maps a value to a position from 0 to 1 along the axis.
 * @property {number[]} ticks
 * @property {string} [title]
 * @property {(value: number) => string} [formatTick]
 */

/** @typedef {(value: number) => number} Scale Maps a value to a pixel coordinate. */

/**
 * Returns a function that maps [low, high] to [0, 1]. The operands are halved first, because the difference of two
 * doubles may overflow.
 * @type {(low: number, high: number) => Scale}
 */
export const createNormalizer = (low, high) => (value) => (value / 2 - low / 2) / (high / 2 - low / 2);

/**
 * Creates a linear axis with ticks at multiples of 1, 2 or 5 times a power of ten.
 * @type {(low: number, high: number, minStep?: number) => Axis}
 */
export function createLinearAxis(low, high, minStep = 0) {
  if (low === high) return { normalize: () => 0.5, ticks: [low] };
  const approximateStep = Math.max(high / 5 - low / 5, minStep);
  const power = 10 ** Math.floor(Math.log10(approximateStep));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= approximateStep) ?? 10);
  const ticks = Array.from({ length: 7 }, (_, index) => (Math.ceil(low / step) + index) * step);
  return { normalize: createNormalizer(low, high), ticks: ticks.filter((tick) => tick <= high) };
}

/**
 * Creates a logarithmic axis whose ends are the powers of ten that enclose `values`, which must be positive.
 * @type {(values: number[]) => Axis}
 */
export function createLogAxis(values) {
  const low = Math.floor(Math.log10(Math.min(...values) / 1.2));
  const high = Math.ceil(Math.log10(Math.max(...values) * 1.2));
  const powers = Array.from({ length: high - low + 1 }, (_, index) => Number(`1e${low + index}`));
  const ticks = powers.filter((_, index) => index % Math.ceil(powers.length / 6) === 0);
  return { normalize: (value) => (Math.log10(value) - low) / (high - low), ticks };
}

/**
 * Creates a chart with a grid and tick labels. `renderMarks` returns its SVG content.
 * @param {string} description The accessible name, for screen readers.
 * @param {Axis} xAxis
 * @param {Axis} yAxis
 * @param {(x: Scale, y: Scale, plotArea: {left: number, right: number, top: number, bottom: number}) => Child[]} renderMarks
 */
export function createChart(description, xAxis, yAxis, renderMarks, height = 280) {
  const container = createElement("div", {
    class: "chart",
    role: "img",
    "aria-label": description,
    "--height": `${height}px`,
  });
  /** Formats a tick with the axis's formatter, or as a number. @type {(axis: Axis, tick: number) => string} */
  const formatTick = (axis, tick) => axis.formatTick?.(tick) ?? formatNumber(tick, 7);

  /** Renders the whole chart at `width` pixels. @param {number} width */
  function renderSvg(width) {
    const left = 14 + 7 * Math.max(...yAxis.ticks.map((tick) => formatTick(yAxis, tick).length), 2);
    const plotArea = { left, right: width - 20, top: yAxis.title ? 30 : 16, bottom: height - (xAxis.title ? 42 : 24) };
    const { right, top, bottom } = plotArea;
    /** @type {Scale} */
    const x = (value) => left + xAxis.normalize(value) * (right - left);
    /** @type {Scale} */
    const y = (value) => bottom - yAxis.normalize(value) * (bottom - top);
    const skipsAlternateLabels = xAxis.ticks.length * 70 > width;
    return createSvgElement(
      "svg",
      { width, height },
      yAxis.ticks.flatMap((tick) => [
        createSvgElement("line", { class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
        createSvgElement("text", { x: left - 8, y: y(tick) + 4, "text-anchor": "end" }, formatTick(yAxis, tick)),
      ]),
      xAxis.ticks.flatMap((tick, index) => [
        createSvgElement("line", { class: "grid", x1: x(tick), x2: x(tick), y1: top, y2: bottom }),
        !(skipsAlternateLabels && index % 2) &&
          createSvgElement("text", { x: x(tick), y: bottom + 17, "text-anchor": "middle" }, formatTick(xAxis, tick)),
      ]),
      createSvgElement("text", { class: "title", x: 0, y: 12 }, yAxis.title),
      createSvgElement("text", { class: "title", x: right, y: height - 4, "text-anchor": "end" }, xAxis.title),
      renderMarks(x, y, plotArea),
    );
  }

  const observer = new ResizeObserver(() => {
    if (!container.isConnected) observer.disconnect();
    else if (container.clientWidth) setChildren(container, renderSvg(container.clientWidth));
  });
  observer.observe(container);
  return container;
}

/**
 * Creates a point with a label, which is to its right if it fits there. A line joins them if `labelY` differs from `y`.
 * @param {number} x
 * @param {number} y
 * @param {string} label
 * @param {{left: number, right: number}} frame
 * @param {number} labelY
 */
export function createLabelledPoint(x, y, label, { left, right }, labelY = y) {
  const labelDirection = x + 7 * label.length > right && x > (left + right) / 2 ? -1 : 1;
  const textAttributes = {
    class: "label",
    x: x + 10 * labelDirection,
    y: labelY + 4,
    "text-anchor": labelDirection < 0 ? "end" : "start",
  };
  const leaderLine =
    labelY !== y &&
    createSvgElement("path", { class: "leader-line", d: `M${x},${y}L${x + 8 * labelDirection},${labelY}` });
  return createSvgElement(
    "g",
    {},
    leaderLine,
    createSvgElement("circle", { class: "point", cx: x, cy: y, r: 5 }),
    createSvgElement("text", textAttributes, label),
  );
}

/**
 * Creates labelled horizontal bars. `start` and `size` are fractions of the width, and `kind` is a CSS class.
 * @param {{label: string, text: string, start?: number, size: number, kind?: string}[]} rows
 */
export function createBarChart(rows) {
  const items = rows.map(({ label, text, start = 0, size, kind }) => {
    const bar = size > 0 && createElement("i", { class: kind, "--start": start, "--size": Math.min(size, 1 - start) });
    return createElement(
      "li",
      {},
      createElement("span", {}, label),
      createElement("span", { class: "track" }, bar),
      createElement("span", {}, text),
    );
  });
  return createElement("ul", { class: "bars" }, items);
}
