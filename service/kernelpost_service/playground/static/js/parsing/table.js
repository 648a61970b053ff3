// Parses values without brackets, as a spreadsheet copies them or a CSV file holds them.
// No cell ever changes position: only empty rows and columns after the last value are ignored.
// Text that has more than one plausible interpretation is rejected, never guessed at.
/** @import { NumberFormat, ScalarValue } from "./scalar.js" */
import {
  COMMA_FORMATS,
  DEFAULT_FORMAT,
  checkNotDigitGroup,
  isScalar,
  parseAt,
  parseScalar,
  quoteText,
} from "./scalar.js";

/**
 * @typedef {object} ParsedValues
 * @property {unknown} values A scalar or nested arrays.
 * @property {number[]} shape
 * @property {NumberFormat} format
 */

/** @typedef {{description: string, values: unknown}} Interpretation */
/** @typedef {"\t" | ";" | "," | " "} Delimiter */

/** Text that can be interpreted in several ways, from which the user must choose. */
export class AmbiguousValuesError extends SyntaxError {
  /**
   * @param {string} message
   * @param {Record<string, () => ParsedValues>} parsers A parser for each interpretation, by its description.
   */
  constructor(message, parsers) {
    super(message);
    /** The interpretations that give a valid tensor. @type {Interpretation[]} */
    this.interpretations = Object.entries(parsers).flatMap(([description, parse]) => {
      try {
        return { description, values: parse().values };
      } catch (error) {
        if (error instanceof SyntaxError) return [];
        throw error;
      }
    });
  }
}

/**
 * Parses a table as a tensor of rank 0, 1 or 2. A vector may be one row or one column.
 * @param {string} text With `\n` line endings, and without trailing whitespace.
 * @param {number} rank
 * @returns {ParsedValues}
 * @throws {SyntaxError}
 */
export function parseTable(text, rank) {
  const lines = splitRows(text, rank);
  const delimiter = detectDelimiter(lines.join("\n"));
  const rows = lines.map((line) => splitCells(line, delimiter));
  const parseCells = () => convertCells(rows, rank, selectFormat(rows, rank), delimiter);
  if (delimiter === "," || delimiter === " ") checkDelimiterIsOutsideNumbers(lines, rank, parseCells);

  const parsed = parseCells();
  if (rank === 2 && parsed.shape[0] > 1 && parsed.shape[1] === 1 && !text.includes("\n")) {
    throw new AmbiguousValuesError("the semicolons may separate columns or rows; use brackets", {
      "one row": () => convertCells([rows.map(([cell]) => cell)], rank, parsed.format, ";"),
      "one column": () => parsed,
    });
  }
  return parsed;
}

/**
 * Splits `text` at line breaks. Semicolons also end rows, as in MATLAB, unless they separate the cells of several
 * lines. A vector continues after a line that ends in a comma.
 * @param {string} text
 * @param {number} rank
 */
function splitRows(text, rank) {
  const lines = (rank === 1 ? text.replace(/,[ \t]*\n(?=.*\S)/g, ", ") : text).split("\n");
  if (lines.length === 1) return lines[0].split(";");
  const trimmedLines = lines.map((line) => line.replace(/; *$/, ""));
  return trimmedLines.some((line) => line.includes(";")) ? lines : trimmedLines;
}

/** Returns the character that separates the cells of a row. @type {(text: string) => Delimiter} */
function detectDelimiter(text) {
  if (text.includes(";")) return ";";
  if (text.includes("\t") && !/,[ \t]/.test(text)) return "\t";
  return text.includes(",") ? "," : " ";
}

/**
 * Splits `line` into trimmed cells, keeping empty cells. A delimiter inside double quotes does not end a cell.
 * @param {string} line
 * @param {Delimiter} delimiter
 */
function splitCells(line, delimiter) {
  if (delimiter === " ") return line.trim().split(/[ \u00a0]+/);
  const cellPattern = new RegExp(`((?:"[^"]*"|[^${delimiter}])*)${delimiter}`, "g");
  return Array.from((line + delimiter).matchAll(cellPattern), ([, cell]) => cell.trim());
}

/**
 * Formats the position of a cell for an error message, counting from 1 as a spreadsheet does.
 * @type {(rowIndex: number, columnIndex: number) => string}
 */
const formatCellLocation = (rowIndex, columnIndex) => `row ${rowIndex + 1}, column ${columnIndex + 1}`;

/**
 * Returns the text and location of the first cell that matches `pattern`, if there is one.
 * @param {string[][]} rows
 * @param {RegExp} pattern
 */
function findCell(rows, pattern) {
  for (const [rowIndex, row] of rows.entries()) {
    const columnIndex = row.findIndex((cell) => pattern.test(cell));
    if (columnIndex >= 0) return { text: row[columnIndex], location: formatCellLocation(rowIndex, columnIndex) };
  }
  return null;
}

/** Returns the comma formats in which every non-empty cell is a scalar. @param {string[][]} rows */
const findMatchingFormats = (rows) =>
  COMMA_FORMATS.filter((format) => rows.every((row) => row.every((cell) => !cell || isScalar(cell, format))));

/**
 * Returns a parser of `rows` for each of `formats`, by the format's description.
 * @type {(rows: string[][], rank: number, formats: NumberFormat[]) => Record<string, () => ParsedValues>}
 */
const createFormatParsers = (rows, rank, formats) =>
  Object.fromEntries(formats.map((format) => [format.description, () => convertCells(rows, rank, format, " ")]));

/**
 * Rejects a table that would also consist of numbers if its commas and no-break spaces were not delimiters.
 * @param {string[]} lines
 * @param {number} rank
 * @param {() => ParsedValues} parseCells Parses the table with those characters as delimiters.
 * @throws {AmbiguousValuesError}
 */
function checkDelimiterIsOutsideNumbers(lines, rank, parseCells) {
  const rows = lines.map((line) => line.trim().split(/,?[ \t]+/));
  const cell = findCell(rows, /^[^"]*[,\u00a0]/);
  const formats = cell ? findMatchingFormats(rows) : [];
  if (!cell || !formats.length) return;
  const hasComma = findCell(rows, /,/) !== null;
  const fix = hasComma
    ? "write numbers as 1234.5, and put a space after a comma between values"
    : "remove its no-break space, or replace that with a comma and a space";
  throw new AmbiguousValuesError(`${cell.location}: ${quoteText(cell.text)} may be one number or several; ${fix}`, {
    "separate values": parseCells,
    ...createFormatParsers(rows, rank, hasComma ? formats : formats.slice(-1)),
  });
}

/**
 * Returns the one number format that applies to all cells. If none fits them all, returns that of the first cell with
 * a comma, so that parsing reports the cell that differs.
 * @param {string[][]} rows
 * @param {number} rank
 * @throws {AmbiguousValuesError} If both comma formats fit.
 */
function selectFormat(rows, rank) {
  const cell = findCell(rows, /,/);
  if (!cell) return DEFAULT_FORMAT;
  const formats = findMatchingFormats(rows);
  if (formats.length > 1) {
    const problem = `the comma in ${quoteText(cell.text)} may be a decimal mark or a thousands separator`;
    const message = `${cell.location}: ${problem}; write numbers as 1234.5`;
    throw new AmbiguousValuesError(message, createFormatParsers(rows, rank, formats));
  }
  return formats[0] ?? COMMA_FORMATS.find((format) => isScalar(cell.text, format)) ?? DEFAULT_FORMAT;
}

/**
 * Parses every cell up to the last row and the last column that hold a value, and shapes the result to `rank`.
 * @param {string[][]} rows
 * @param {number} rank
 * @param {NumberFormat} format
 * @param {Delimiter} delimiter
 * @returns {ParsedValues}
 */
function convertCells(rows, rank, format, delimiter) {
  const rowLengths = rows.map((row) => row.findLastIndex(Boolean) + 1);
  const rowCount = rowLengths.findLastIndex(Boolean) + 1;
  const columnCount = rowLengths.reduce((maximum, length) => Math.max(maximum, length));
  if (!rowCount) throw new SyntaxError("no values are given");

  /** @type {(rowIndex: number, columnIndex: number) => ScalarValue} */
  function parseCell(rowIndex, columnIndex) {
    const cell = rows[rowIndex][columnIndex] ?? "";
    if (columnIndex > 0 && (delimiter === "," || delimiter === " ")) checkNotDigitGroup(cell);
    return parseScalar(cell, format);
  }
  const matrix = rows.slice(0, rowCount).map((_, rowIndex) => {
    if (!rowLengths[rowIndex]) throw new SyntaxError(`row ${rowIndex + 1} is empty; delete it or fill it in`);
    return Array.from({ length: columnCount }, (_, columnIndex) =>
      parseAt(
        () => formatCellLocation(rowIndex, columnIndex),
        () => parseCell(rowIndex, columnIndex),
      ),
    );
  });

  const size = rowCount * columnCount;
  if (rank === 0 && size === 1) return { values: matrix[0][0], shape: [], format };
  if (rank === 1 && (rowCount === 1 || columnCount === 1)) return { values: matrix.flat(), shape: [size], format };
  if (rank === 2) return { values: matrix, shape: [rowCount, columnCount], format };
  const expected = ["one value", "one row or one column"][rank] ?? `${rank} levels of brackets`;
  throw new SyntaxError(`the values form a ${rowCount} × ${columnCount} table, but the input needs ${expected}`);
}
