// Converts between a tensor and the text of a Values box. Parsing gives a rectangular tensor of the declared rank,
// or an error that names the cause.
/** @import { Dialect } from "../serialization.js" */
/** @import { ParsedValues } from "./table.js" */
import { JSON_DIALECT, formatLiteral } from "../serialization.js";
import { describeShape, isBracketed, parseBracketed } from "./brackets.js";
import { parseTable } from "./table.js";

/** What is copied along with the values from a Markdown code block or an IPython output. */
const SURROUNDING_TEXT = /^\ufeff?(?:```\w*\n|Out ?\[\d+\]:\s*)?|\n```$/g;

/**
 * Parses a table or nested lists as a tensor with `rank` axes.
 * @param {string} text
 * @param {number} rank
 * @returns {ParsedValues}
 * @throws {SyntaxError}
 */
export function parseValues(text, rank) {
  const content = text.replace(/\r\n?/g, "\n").trimEnd().replace(SURROUNDING_TEXT, "");
  if (!isBracketed(content)) return parseTable(content, rank);
  const parsed = parseBracketed(content);
  // `[]` does not show the axes after its empty one. The service infers them.
  if (parsed.shape.length === rank || (parsed.shape.includes(0) && parsed.shape.length < rank)) return parsed;
  throw new SyntaxError(`the values form ${describeShape(parsed.shape)}, but the input has rank ${rank}`);
}

/**
 * Formats a scalar or nested arrays with one row per line, as text that `parseValues` reads back.
 * @param {unknown} values
 */
export function formatValues(values) {
  /** @type {Dialect} */
  const dialect = { ...JSON_DIALECT, formatString: String, formatConstant: String };
  return formatLiteral(values, dialect).replaceAll("], ", "],\n ");
}
