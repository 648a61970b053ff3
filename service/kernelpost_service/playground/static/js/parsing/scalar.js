// Parses one number that the user typed or pasted. The whole text must match a number format: no character is skipped.
import { parseExactNumber } from "../serialization.js";

/**
 * @typedef {object} NumberFormat
 * @property {string} description Names the format in the form.
 * @property {RegExp} pattern Matches a whole finite number, in lower case.
 * @property {(text: string) => string} normalize Rewrites a match of `pattern` in JavaScript's notation.
 */

/** @typedef {number | bigint | boolean} ScalarValue */

const MAX_QUOTED_LENGTH = 40;
/** Thousands separators that are never a decimal mark: the no-break, thin and narrow spaces, and apostrophes. */
const GROUP_SEPARATORS = "\u00a0\u2009\u202f'\u2019";

/** @type {Map<string, ScalarValue>} */
const NAMED_VALUES = new Map(Object.entries({ true: true, false: false, "np.true_": true, "np.false_": false }));
for (const [name, value] of Object.entries({ nan: NaN, inf: Infinity, infinity: Infinity, "∞": Infinity })) {
  NAMED_VALUES.set(name, value).set(`+${name}`, value).set(`-${name}`, -value);
}

/**
 * Creates the format of numbers with this decimal mark and optional thousands separators.
 * @param {string} description
 * @param {string} decimalMark
 * @param {string} groupSeparators The characters that may separate groups of three digits.
 * @returns {NumberFormat}
 */
function createNumberFormat(description, decimalMark, groupSeparators) {
  const integerPart = String.raw`(?:\d+|[1-9]\d{0,2}(?:[${groupSeparators}]\d{3})+)`;
  const separatorPattern = new RegExp(`[${groupSeparators}]`, "g");
  return {
    description,
    pattern: new RegExp(String.raw`^[-+]?(?:${integerPart}(?:[${decimalMark}]\d*)?|\.\d+)(?:e[-+]?\d+)?$`),
    normalize: (text) => text.replace(separatorPattern, "").replace(decimalMark, "."),
  };
}

/** `1234.5`. It has no comma, so it is never ambiguous. */
export const DEFAULT_FORMAT = createNumberFormat("", ".", GROUP_SEPARATORS);
/** `1.234,5` and `1,234.5`. Some texts, such as `1,234`, match both. */
export const COMMA_FORMATS = [
  createNumberFormat("decimal commas", ",", `.${GROUP_SEPARATORS}`),
  createNumberFormat("thousands separators", ".", `,${GROUP_SEPARATORS}`),
];

/** Formats the user's text as a code span for an error message, truncating long text. @param {string} text */
export function quoteText(text) {
  const truncated = text.length > MAX_QUOTED_LENGTH ? `${text.slice(0, MAX_QUOTED_LENGTH)}…` : text;
  return `\`${truncated.replaceAll("`", "'")}\``;
}

/** Removes padding and quotes, and normalizes the letter case and the minus sign. @param {string} text */
const normalizeToken = (text) =>
  text
    .trim()
    .replace(/^"(.*)"$/, "$1")
    .replaceAll("−", "-")
    .toLowerCase();

/**
 * Returns whether `text` is a number in `format`, a boolean or a non-finite value.
 * @param {string} text
 * @param {NumberFormat} format
 */
export function isScalar(text, format) {
  const token = normalizeToken(text);
  // A final comma ends a list item; it is not a decimal mark.
  return NAMED_VALUES.has(token) || (format.pattern.test(token) && !token.endsWith(","));
}

/**
 * Parses a number, a boolean or a non-finite value. An integer beyond 2^53 becomes a `bigint`.
 * @param {string} text
 * @param {NumberFormat} format
 * @returns {ScalarValue}
 * @throws {SyntaxError}
 */
export function parseScalar(text, format = DEFAULT_FORMAT) {
  const token = normalizeToken(text);
  if (!token) throw new SyntaxError("a value is missing");
  if (token === "..." || token === "…") {
    throw new SyntaxError("`...` stands for values that were not printed; print `.tolist()`, or use a .npy file");
  }
  if (!isScalar(text, format)) throw new SyntaxError(`${quoteText(text)} is not a number`);
  const namedValue = NAMED_VALUES.get(token);
  if (namedValue !== undefined) return namedValue;

  const decimal = format.normalize(token);
  if (!Number.isFinite(Number(decimal))) throw new SyntaxError(`${quoteText(text)} is too large for any dtype`);
  if (Number(decimal) === 0 && /^[^e]*[1-9]/.test(decimal)) {
    throw new SyntaxError(`${quoteText(text)} is too small for any dtype`);
  }
  return parseExactNumber(decimal);
}

/**
 * Rejects a number with a leading zero that follows another number, such as the `000` of `1 000`.
 * @param {string} text
 * @throws {SyntaxError}
 */
export function checkNotDigitGroup(text) {
  if (!/^0\d/.test(text)) return;
  throw new SyntaxError(
    `${quoteText(text)} has a leading zero, so it may be part of the number before it; remove the separator or the zero`,
  );
}

/**
 * Calls `parse`, and prefixes the message of a `SyntaxError` that it throws with the result of `getLocation`.
 * @template T
 * @param {() => string} getLocation
 * @param {() => T} parse
 */
export function parseAt(getLocation, parse) {
  try {
    return parse();
  } catch (error) {
    throw error instanceof SyntaxError ? new SyntaxError(`${getLocation()}: ${error.message}`) : error;
  }
}
