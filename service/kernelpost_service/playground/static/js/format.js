// Formats numbers and types for display. The output does not depend on the browser's locale.

/** Formats an integer with thousands separators. @param {number | bigint} value */
export const formatCount = (value) => value.toLocaleString("en-US");

/**
 * Rounds to `significantDigits`, using exponent notation for magnitudes outside [1e-3, 1e6).
 * @param {number} value
 * @param {number} significantDigits
 */
export function formatNumber(value, significantDigits = 3) {
  const magnitude = Math.abs(value);
  const roundedValue = Number(value.toPrecision(significantDigits));
  const isFixedNotation = magnitude === 0 || (magnitude >= 1e-3 && magnitude < 1e6);
  return isFixedNotation ? String(roundedValue) : roundedValue.toExponential().replace("e+", "e");
}

/** Formats a duration in s, ms or µs. @param {number} milliseconds */
export function formatDuration(milliseconds) {
  if (milliseconds >= 1000) return `${formatNumber(milliseconds / 1000)} s`;
  return milliseconds >= 1 || milliseconds === 0
    ? `${formatNumber(milliseconds)} ms`
    : `${formatNumber(milliseconds * 1000)} µs`;
}

/** Formats a fraction as a percentage. @param {number} fraction */
export const formatPercent = (fraction) => `${formatNumber(100 * fraction, fraction < 1 ? 2 : 3)}%`;

/**
 * Formats a type as a spec declares it: `float32[m, n]`.
 * @param {string} dtype
 * @param {(string | number)[]} dims
 */
export const formatTensorType = (dtype, dims) => (dims.length ? `${dtype}[${dims.join(", ")}]` : dtype);
