// Downloads and reduces output tensors. Every pass over the elements works in chunks and yields to the event loop
// between them, so the page stays responsive.
/** @import { Output } from "./api_types.js" */
import { sendRequest } from "./api.js";
import { yieldToEventLoop } from "./dom.js";

/** The typed array for each `descr` of a `.npy` file. The service widens bfloat16 and float8 to float32. */
const ARRAY_TYPES = {
  b1: Uint8Array,
  i1: Int8Array,
  i2: Int16Array,
  i4: Int32Array,
  i8: BigInt64Array,
  u1: Uint8Array,
  u2: Uint16Array,
  u4: Uint32Array,
  u8: BigUint64Array,
  f2: Float16Array,
  f4: Float32Array,
  f8: Float64Array,
};
const CHUNK_LENGTH = 1 << 17;
/** The value of each float16 bit pattern. */
const FLOAT16_VALUES = new Float64Array(new Float16Array(new Uint16Array(1 << 16).map((_, bits) => bits).buffer));

/** @typedef {{dtype: string, shape: number[], values: InstanceType<(typeof ARRAY_TYPES)[keyof typeof ARRAY_TYPES]>}} Tensor */

/** Returns the number of elements of a tensor with this shape. @param {number[]} shape */
export const countElements = (shape) => shape.reduce((product, extent) => product * extent, 1);

/**
 * Downloads an output as `.npy` and returns its values.
 * @param {Output} output
 * @returns {Promise<Tensor>}
 */
export async function fetchTensor({ dtype, shape, url }) {
  // A blob is assembled off the main thread; `Response.arrayBuffer` would block that thread for the whole copy.
  const file = await (await sendRequest(`${url}?format=npy`)).blob();
  const dataOffset = 10 + new DataView(await file.slice(8, 10).arrayBuffer()).getUint16(0, true);
  const descr = (await file.slice(10, dataOffset).text()).match(/'descr': '.(\w+)'/)?.[1];
  const values = new ARRAY_TYPES[/** @type {keyof typeof ARRAY_TYPES} */ (descr)](countElements(shape));
  const bytes = new Uint8Array(values.buffer);
  const chunkBytes = 32 * CHUNK_LENGTH;
  for (let offset = 0; offset < bytes.length; offset += chunkBytes) {
    bytes.set(
      new Uint8Array(await file.slice(dataOffset + offset, dataOffset + offset + chunkBytes).arrayBuffer()),
      offset,
    );
  }
  return { dtype, shape, values };
}

/**
 * Calls `visit` with each chunk of the values, converted to float64, and the index of the chunk's first element.
 * @param {Tensor} tensor
 * @param {(chunk: Float64Array, start: number) => void} visit
 */
export async function forEachChunk(tensor, visit) {
  for (let start = 0; start < tensor.values.length; start += CHUNK_LENGTH) {
    if (start) await yieldToEventLoop();
    visit(convertToFloat64(tensor, start, start + CHUNK_LENGTH), start);
  }
}

/**
 * Converts the elements in [start, end). Float16 and 64-bit integers are converted from their bits, because the
 * browser's own conversion is slow.
 * @type {(tensor: Tensor, start: number, end: number) => Float64Array}
 */
export function convertToFloat64({ values }, start, end) {
  const chunk = values.subarray(start, end);
  const { buffer, byteOffset, length } = chunk;
  const converted = new Float64Array(length);
  if (chunk instanceof Float16Array) {
    const bits = new Uint16Array(buffer, byteOffset, length);
    for (let index = 0; index < length; index++) converted[index] = FLOAT16_VALUES[bits[index]];
  } else if (chunk instanceof BigInt64Array || chunk instanceof BigUint64Array) {
    const lowWords = new Uint32Array(buffer, byteOffset, 2 * length);
    const highWords = chunk instanceof BigInt64Array ? new Int32Array(buffer, byteOffset, 2 * length) : lowWords;
    for (let index = 0; index < length; index++)
      converted[index] = highWords[2 * index + 1] * 2 ** 32 + lowWords[2 * index];
  } else converted.set(chunk);
  return converted;
}

/** @typedef {Awaited<ReturnType<typeof poolTensor>>} PooledGrid */

/**
 * Treats the tensor as a matrix with `columnCount` columns, and reduces it to at most `maxHeight` by `maxWidth` cells.
 * Each cell has the minimum and maximum of its finite values, and the counts of its non-finite ones.
 * @param {Tensor} tensor
 * @param {number} columnCount
 * @param {number} maxHeight
 * @param {number} maxWidth
 */
export async function poolTensor(tensor, columnCount, maxHeight, maxWidth) {
  const rowCount = tensor.values.length / columnCount;
  const [rowStep, columnStep] = [Math.ceil(rowCount / maxHeight), Math.ceil(columnCount / maxWidth)];
  const [height, width] = [Math.ceil(rowCount / rowStep), Math.ceil(columnCount / columnStep)];
  const createGrid = (initial = 0) => new Float64Array(height * width).fill(initial);
  const [min, max, nanCounts, positiveInfinityCounts, negativeInfinityCounts] = [
    createGrid(Infinity),
    createGrid(-Infinity),
    createGrid(),
    createGrid(),
    createGrid(),
  ];
  await forEachChunk(tensor, (chunk, start) => {
    for (let index = 0; index < chunk.length;) {
      const column = (start + index) % columnCount;
      const cellIndex =
        Math.floor((start + index - column) / columnCount / rowStep) * width + Math.floor(column / columnStep);
      const end = Math.min(chunk.length, index + columnStep - (column % columnStep), index + columnCount - column);
      for (; index < end; index++) {
        const value = chunk[index];
        if (Number.isFinite(value)) {
          if (value < min[cellIndex]) min[cellIndex] = value;
          if (value > max[cellIndex]) max[cellIndex] = value;
        } else (value > 0 ? positiveInfinityCounts : value < 0 ? negativeInfinityCounts : nanCounts)[cellIndex]++;
      }
    }
  });
  return {
    rowCount,
    columnCount,
    height,
    width,
    rowStep,
    columnStep,
    min,
    max,
    nanCounts,
    positiveInfinityCounts,
    negativeInfinityCounts,
  };
}

/**
 * Formats a row-major flat index as coordinates: `2, 17`.
 * @param {number[]} shape
 * @param {number} index
 */
export function formatPosition(shape, index) {
  return shape.map((extent, axis) => Math.floor(index / countElements(shape.slice(axis + 1))) % extent).join(", ");
}

/**
 * Formats an element with the fewest digits that parse back to the same value.
 * @param {Tensor} tensor
 * @param {number} index
 */
export function formatElement({ dtype, values }, index) {
  const value = values[index];
  if (dtype === "bool") return String(Boolean(value));
  if (typeof value === "bigint" || Number.isSafeInteger(value)) return Object.is(value, -0) ? "-0" : String(value);
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "∞");
  const roundToDtype =
    values instanceof Float16Array ? Math.f16round : values instanceof Float32Array ? Math.fround : Number;
  let digits = 1;
  while (roundToDtype(Number(value.toPrecision(digits))) !== value) digits++;
  const shortest = Number(value.toPrecision(digits));
  return Math.abs(shortest) < 1e-4 || Math.abs(shortest) >= 1e9 ? shortest.toExponential() : String(shortest);
}
