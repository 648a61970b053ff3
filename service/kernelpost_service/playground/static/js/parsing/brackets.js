// Parses nested lists as JSON, Python, NumPy, PyTorch and JAX print them. The text is never evaluated, so the only
// calls accepted are those that leave their first argument unchanged. The result is always rectangular.
/** @import { ParsedValues } from "./table.js" */
import {
  COMMA_FORMATS,
  DEFAULT_FORMAT,
  checkNotDigitGroup,
  isScalar,
  parseAt,
  parseScalar,
  quoteText,
} from "./scalar.js";

/** @typedef {{values: unknown, shape: number[]}} Element A scalar or a list. */

/** Bounds the recursion. A tensor has at most 8 axes, and each level may be wrapped in a constructor. */
const MAX_DEPTH = 32;
/** Thin and narrow spaces are thousands separators, so they are part of a token. */
const WHITESPACE = /[ \t\n\u00a0]*/y;
const TOKEN = /[^ \t\n\u00a0,[\]()]+/y;
const CONSTRUCTOR_CALL =
  /(?:(?:np|numpy|jnp|torch)\.)?(?:array|Array|asarray|matrix|tensor|b?float\d+|u?int\d+|bool_?)\(/y;
/** Printed after the values: `, dtype=float32`, `, shape=(2, 3)`, `, device='cuda:0'`, `, grad_fn=<AddBackward0>`. */
const METADATA_ARGUMENT =
  /,\s*(?:dtype|shape|size|device|requires_grad|grad_fn|weak_type)\s*=\s*(?:\([\d, ]*\)|[^\s,()[\]]+)\s*/y;

/** Returns whether `text` starts with a list or a constructor call. @param {string} text */
export const isBracketed = (text) => new RegExp(String.raw`^\s*(?:\[|${CONSTRUCTOR_CALL.source})`).test(text);

/** Describes a shape as `a single value`, `a list of length 3` or `a 3 × 2 array`. @param {number[]} shape */
export const describeShape = (shape) =>
  ["a single value", `a list of length ${shape[0]}`][shape.length] ?? `a ${shape.join(" × ")} array`;

/**
 * Parses one list, or several in sequence, which become the rows of the result.
 * @param {string} text With `\n` line endings.
 * @returns {ParsedValues}
 * @throws {SyntaxError}
 */
export function parseBracketed(text) {
  const parser = new ListParser(text);
  const { values, shape } = parseAt(
    () => `line ${text.slice(0, parser.offset).split("\n").length}`,
    () => parser.parseText(),
  );
  return { values, shape, format: DEFAULT_FORMAT };
}

/** A recursive-descent parser. When it throws, `offset` is at or just after the cause. */
class ListParser {
  offset = 0;

  /** @param {string} text */
  constructor(text) {
    this.text = text;
  }

  /** Parses the whole text. @returns {Element} */
  parseText() {
    const { values, shape } = this.#parseItems(0);
    if (this.offset < this.text.length) throw new SyntaxError("a `]` closes nothing");
    return values.length === 1 ? { values: values[0], shape: shape.slice(1) } : { values, shape };
  }

  /**
   * Advances past a match of the sticky `pattern`, and returns it; returns "" if there is none.
   * @param {RegExp} pattern
   */
  #consumePattern(pattern) {
    pattern.lastIndex = this.offset;
    const match = pattern.exec(this.text)?.[0] ?? "";
    this.offset += match.length;
    return match;
  }

  /** Parses a list, a constructor call or a scalar. @type {(depth: number) => Element} */
  #parseElement(depth) {
    if (depth > MAX_DEPTH) throw new SyntaxError("the brackets are nested too deeply");
    if (this.#consumePattern(/\[/y)) {
      const list = this.#parseItems(depth + 1);
      if (!this.#consumePattern(/\]/y)) throw new SyntaxError("a `[` is never closed");
      return list;
    }
    const call = this.#consumePattern(CONSTRUCTOR_CALL);
    if (call) {
      this.#consumePattern(WHITESPACE);
      const argument = this.#parseElement(depth + 1);
      this.#consumePattern(WHITESPACE);
      while (this.#consumePattern(METADATA_ARGUMENT));
      if (!this.#consumePattern(/\)/y)) throw new SyntaxError(`${quoteText(call)} needs a \`)\` after its values`);
      return argument;
    }
    const token = this.#consumePattern(TOKEN) || this.#consumePattern(/[()]/y);
    if (token.includes(";")) throw new SyntaxError("`;` does not separate values in brackets; write [[1, 2], [3, 4]]");
    return { values: parseScalar(token), shape: [] };
  }

  /**
   * Parses items of one shape, up to a `]` or the end of the text.
   * @param {number} depth
   * @returns {{values: unknown[], shape: number[]}}
   */
  #parseItems(depth) {
    const values = [];
    const separatorChecker = new SeparatorChecker();
    let itemShape = null;
    this.#consumePattern(WHITESPACE);
    for (let separator = ""; this.offset < this.text.length && this.text[this.offset] !== "]";) {
      const start = this.offset;
      const item = this.#parseElement(depth);
      itemShape ??= item.shape;
      if (item.shape.join() !== itemShape.join()) {
        const [actual, expected] = [describeShape(item.shape), describeShape(itemShape)];
        throw new SyntaxError(`item ${values.length + 1} is ${actual}, but item 1 is ${expected}`);
      }
      if (!itemShape.length) separatorChecker.checkSeparator(separator, this.text.slice(start, this.offset));
      values.push(item.values);
      separator = this.#consumePattern(WHITESPACE) + this.#consumePattern(/,/y) + this.#consumePattern(WHITESPACE);
    }
    return { values, shape: [values.length, ...(itemShape ?? [])] };
  }
}

/**
 * Checks that the scalars of one list are all separated in the same way. Otherwise some separators may be inside
 * numbers, as in `[1,5 2,5]`, `[1,234, 5,678]` and `[1 234, 5 678]`.
 */
class SeparatorChecker {
  #previousToken = "";
  /** The first pair of scalars with each kind of separator. @type {Map<string, string>} */
  #examples = new Map();

  /**
   * Records the separator before the scalar `token`, and throws if it differs in kind from an earlier one.
   * @param {string} separator The text between the previous scalar and `token`.
   * @param {string} token
   * @throws {SyntaxError}
   */
  checkSeparator(separator, token) {
    const previousToken = this.#previousToken;
    this.#previousToken = token;
    if (!previousToken) return;
    checkNotDigitGroup(token);

    const pair = previousToken + separator + token;
    const kind = separator === "," ? "comma" : separator.includes(",") ? "comma and space" : "space";
    if (this.#examples.has(kind) || /,\s*\n/.test(separator)) return;
    if (kind === "comma" && !COMMA_FORMATS.some((format) => isScalar(pair, format))) return;
    this.#examples.set(kind, pair);
    if (this.#examples.size === 1) return;
    const example = this.#examples.get("comma") ?? this.#examples.get("space") ?? pair;
    throw new SyntaxError(`${quoteText(example)} may be one number or two; separate all values in the same way`);
  }
}
