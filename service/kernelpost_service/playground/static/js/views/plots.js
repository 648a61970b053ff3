// Plots a tensor as a line or a heat map. Both pool the values by minimum and maximum, so no outlier or NaN is lost
// when several elements share a pixel.
/** @import { PooledGrid, Tensor } from "../tensor.js" */
import { createElement, createSvgElement } from "../dom.js";
import { formatCount, formatNumber } from "../format.js";
import { poolTensor, formatPosition, formatElement } from "../tensor.js";
import { createNormalizer, createChart, createLinearAxis } from "./chart.js";

/** The non-finite values, each with its key in a `PooledGrid` and a colour that is in neither colormap. */
const NON_FINITE_KINDS = /** @type {const} */ ([
  { key: "nanCounts", label: "NaN", colour: [255, 45, 190] },
  { key: "positiveInfinityCounts", label: "+∞", colour: [255, 60, 20] },
  { key: "negativeInfinityCounts", label: "−∞", colour: [0, 210, 255] },
]);
const SEQUENTIAL_COLORMAP = [
  [26, 22, 64],
  [52, 76, 148],
  [36, 142, 148],
  [116, 200, 110],
  [246, 234, 120],
];
const DIVERGING_COLORMAP = [
  [38, 70, 150],
  [122, 162, 216],
  [243, 241, 234],
  [226, 168, 92],
  [138, 78, 16],
];

/** Formats RGB channels as a CSS colour. @param {readonly number[]} colour */
const formatCssColour = (colour) => `rgb(${colour.join(" ")})`;

/** Packs RGB channels into an opaque `ImageData` pixel. @param {readonly number[]} colour */
const packPixel = (colour) => new Uint32Array(Uint8Array.of(...colour, 255).buffer)[0];

/** Returns the sum of `values`. @param {Float64Array} values */
const sumValues = (values) => values.reduce((sum, value) => sum + value, 0);

/** Returns the minimum and maximum finite value, or null if there is none. @param {PooledGrid} pooled */
export function getFiniteRange({ min, max }) {
  const [low, high] = [min.reduce((a, b) => Math.min(a, b)), max.reduce((a, b) => Math.max(a, b))];
  return low <= high ? [low, high] : null;
}

/** Renders the count of each non-finite kind. It is also the plots' legend. @param {PooledGrid} pooled */
export function renderNonFiniteCounts(pooled) {
  return NON_FINITE_KINDS.filter(({ key }) => sumValues(pooled[key])).map(({ key, label, colour }) =>
    createElement(
      "span",
      { class: "non-finite-count", "--colour": formatCssColour(colour) },
      `${formatCount(sumValues(pooled[key]))} ${label}`,
    ),
  );
}

/** Pools the flattened tensor into one row of at most 1,024 cells. @param {Tensor} tensor */
export const poolFlattened = (tensor) => poolTensor(tensor, tensor.values.length, 1, 1024);

/**
 * Renders a line through each cell's minimum and maximum, with a marker at each non-finite value.
 * @param {string} name
 * @param {PooledGrid} pooled The result of `poolFlattened`.
 */
export function renderLinePlot(name, pooled) {
  const { width, columnCount, columnStep, min, max } = pooled;
  const [low, high] = getFiniteRange(pooled) ?? [0, 0];
  const cells = Array.from({ length: width }, (_, cell) => cell);
  const xAxis = { ...createLinearAxis(0, columnCount - 1, 1), title: "element" };
  return createChart(
    `${name} as a line, from ${formatNumber(low)} to ${formatNumber(high)}`,
    xAxis,
    createLinearAxis(low, high),
    (x, y, plotArea) => {
      /** @param {number} cell */
      const hasFiniteValue = (cell) => min[cell] <= max[cell];
      const pathSegments = cells.filter(hasFiniteValue).map((cell) => {
        const cellX = x(cell * columnStep).toFixed(1);
        return `${hasFiniteValue(cell - 1) ? "L" : "M"}${cellX},${y(min[cell]).toFixed(1)}L${cellX},${y(max[cell]).toFixed(1)}`;
      });
      const pointCells = cells.filter((cell) => width <= 64 && hasFiniteValue(cell));
      const nonFiniteMarkers = NON_FINITE_KINDS.map(({ key, colour }) => {
        const [top, bottom] = [
          key === "negativeInfinityCounts" ? plotArea.bottom - 12 : plotArea.top - 8,
          key === "positiveInfinityCounts" ? plotArea.top + 4 : plotArea.bottom,
        ];
        const strokes = cells
          .filter((cell) => pooled[key][cell])
          .map((cell) => `M${x(cell * columnStep)},${top}V${bottom}`);
        return (
          strokes.length > 0 &&
          createSvgElement("path", {
            class: key === "nanCounts" ? "marker nan" : "marker",
            stroke: formatCssColour(colour),
            d: strokes.join(""),
          })
        );
      });
      return [
        createSvgElement("path", { class: "line", d: pathSegments.join("") }),
        ...pointCells.map((cell) =>
          createSvgElement("circle", { class: "point", cx: x(cell), cy: y(min[cell]), r: 3.5 }),
        ),
        ...nonFiniteMarkers,
      ];
    },
  );
}

/**
 * Returns the colour at `fraction`, from 0 to 1, of `colormap`.
 * @param {number[][]} colormap
 * @param {number} fraction
 */
function interpolateColour(colormap, fraction) {
  const position = fraction * (colormap.length - 1);
  const stop = Math.min(colormap.length - 2, Math.floor(position));
  return colormap[stop].map((channel, index) => channel + (colormap[stop + 1][index] - channel) * (position - stop));
}

/**
 * Renders a heat map in which each cell shows its value of greatest magnitude. The last axis is horizontal, and all
 * other axes are flattened into the vertical one.
 * @param {string} name
 * @param {Tensor} tensor
 */
export async function renderHeatMap(name, tensor) {
  const pooled = await poolTensor(tensor, tensor.shape.at(-1) ?? 1, 256, 384);
  const { width, height, rowStep, columnStep, columnCount, min, max } = pooled;
  let [low, high] = getFiniteRange(pooled) ?? [0, 0];
  const colormap = low < 0 && high > 0 ? DIVERGING_COLORMAP : SEQUENTIAL_COLORMAP;
  if (colormap === DIVERGING_COLORMAP) [low, high] = [-Math.max(-low, high), Math.max(-low, high)];
  const normalize = createNormalizer(low, high);

  const palette = Array.from({ length: 256 }, (_, level) => packPixel(interpolateColour(colormap, level / 255)));
  const image = new ImageData(width, height);
  const pixels = new Uint32Array(image.data.buffer);
  for (let cell = 0; cell < pixels.length; cell++) {
    pixels[cell] = palette[Math.round(255 * normalize(-min[cell] > max[cell] ? min[cell] : max[cell])) || 0];
  }
  for (const { key, colour } of NON_FINITE_KINDS.toReversed()) {
    const [counts, markerPixel] = [pooled[key], packPixel(colour)];
    for (let cell = 0; cell < pixels.length; cell++) if (counts[cell]) pixels[cell] = markerPixel;
  }
  const canvas = createElement("canvas", {
    width,
    height,
    role: "img",
    "aria-label": `${name} as a heat map`,
    "--rows": height,
  });
  canvas.getContext("2d")?.putImageData(image, 0, 0);

  const isPooled = rowStep * columnStep > 1;
  const defaultReadout = isPooled ? `Each cell shows the largest of ${rowStep} × ${columnStep} values` : "";
  const readout = createElement("span", { class: "readout" }, defaultReadout);
  canvas.addEventListener("pointermove", ({ offsetX, offsetY }) => {
    const column = Math.max(0, Math.min(width - 1, Math.floor((offsetX / canvas.clientWidth) * width)));
    const row = Math.max(0, Math.min(height - 1, Math.floor((offsetY / canvas.clientHeight) * height)));
    const [cell, index] = [row * width + column, row * rowStep * columnCount + column * columnStep];
    const elementName = `${name}[${formatPosition(tensor.shape, index)}]`;
    const rangeText =
      min[cell] <= max[cell] ? `${formatNumber(min[cell])} to ${formatNumber(max[cell])}` : "no finite value";
    readout.textContent = isPooled
      ? `From ${elementName}: ${rangeText}`
      : `${elementName} = ${formatElement(tensor, index)}`;
  });
  canvas.addEventListener("pointerleave", () => (readout.textContent = defaultReadout));
  const legend = createElement(
    "span",
    { class: "colorbar" },
    formatNumber(low),
    createElement("i", { "--stops": colormap.map(formatCssColour).join() }),
    formatNumber(high),
  );
  return createElement("figure", { class: "heat-map" }, canvas, createElement("figcaption", {}, legend, readout));
}
