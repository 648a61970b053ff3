// Serializes values as JSON, Python or YAML literals, and parses JSON. 64-bit integers, NaN, the infinities and -0 are
// preserved.

/**
 * @typedef {object} Dialect
 * @property {(text: string) => string} formatString
 * @property {(name: string) => string} formatKey
 * @property {(value: boolean | null | number) => string} formatConstant For booleans, null and non-finite numbers.
 * @property {(file: File) => string} formatFile
 */

/** @type {Dialect} */
export const JSON_DIALECT = {
  formatString: JSON.stringify,
  formatKey: JSON.stringify,
  formatConstant: (value) => (typeof value === "number" ? `"${value}"` : String(value)),
  formatFile: (file) => JSON.stringify(file.name),
};

/**
 * Serializes `value` in the syntax of `dialect`.
 * @param {unknown} value
 * @param {Dialect} dialect
 * @returns {string} A single line.
 */
export function formatLiteral(value, dialect = JSON_DIALECT) {
  if (typeof value === "string") return dialect.formatString(value);
  if (typeof value === "bigint") return String(value);
  if (typeof value === "number" && Number.isFinite(value)) {
    if (Object.is(value, -0)) return "-0.0";
    // Without an exponent, a float beyond 2^53 would be read back as an exact integer with a different value.
    return Math.abs(value) > Number.MAX_SAFE_INTEGER ? value.toExponential() : String(value);
  }
  if (value instanceof File) return dialect.formatFile(value);
  if (Array.isArray(value)) return `[${value.map((item) => formatLiteral(item, dialect)).join(", ")}]`;
  if (value && typeof value === "object") {
    const entries = Object.entries(value).map(
      ([name, item]) => `${dialect.formatKey(name)}: ${formatLiteral(item, dialect)}`,
    );
    return `{${entries.join(", ")}}`;
  }
  return dialect.formatConstant(/** @type {boolean | null | number} */ (value));
}

/**
 * Parses a decimal number, as a `bigint` if it is an integer that a double may not hold exactly.
 * @param {string} text
 */
export function parseExactNumber(text) {
  const value = Number(text);
  return /^[-+]?\d+$/.test(text) && !Number.isSafeInteger(value) ? BigInt(text) : value;
}

/** Parses JSON, keeping 64-bit integers exact. @param {string} text */
export function parseJson(text) {
  /** @type {(key: string, value: unknown, context?: {source: string}) => unknown} */
  const reviveNumber = (_, value, context) =>
    typeof value === "number" && context ? parseExactNumber(context.source) : value;
  return JSON.parse(text, reviveNumber);
}
