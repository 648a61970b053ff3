// Syntax highlighting for the editor and the listings. Each language is one regular expression whose group names are
// token classes. Highlighting never changes the text.
import { createElement } from "./dom.js";

/**
 * Combines the pattern of each token class into one regular expression with named groups.
 * @param {Record<string, string>} patternsByClass
 */
function createTokenPattern(patternsByClass) {
  const groups = Object.entries(patternsByClass).map(([name, pattern]) => `(?<${name}>${pattern})`);
  return new RegExp(groups.join("|"), "gu");
}

/** Returns a pattern that matches `alternatives` only as a whole word. @param {string} alternatives */
const createWordPattern = (alternatives) => String.raw`(?<![\p{L}\d_.])(?:${alternatives})(?![\p{L}\d_])`;
const NUMBER_PATTERN = createWordPattern(
  String.raw`0[xfd][\da-fA-F]+(?:\.[\da-f]*p[-+]?\d+)?\w*|\d[\d_]*(?:\.\d*)?(?:[eE][-+]?\d+)?\w*`,
);
const CALL_PATTERN = String.raw`(?<![\p{L}\d_])[\p{L}_][\p{L}\d_]*(?=\()`;
const STRING_PATTERN = String.raw`"[^"\n]*"|'[^'\n]*'`;

/** Returns the token pattern of specs and of the IR that the passes print. @param {string[]} dtypes */
export const createSpecTokenPattern = (dtypes) =>
  createTokenPattern({
    comment: "#.*",
    string: STRING_PATTERN,
    keyword: createWordPattern("for|in|if|else|and|or|not|return|True|False|kernel(?= \\w)|let(?= \\w)|var(?= \\w)"),
    type: createWordPattern(`(?:T|${dtypes.join("|")})(?:x\\d+)?`),
    call: CALL_PATTERN,
    number: NUMBER_PATTERN,
  });

/** The token pattern of OpenCL C and CUDA C++. */
export const C_TOKEN_PATTERN = createTokenPattern({
  comment: String.raw`//.*|/\*.*?\*/`,
  string: STRING_PATTERN,
  keyword: `#\\w+|${createWordPattern("__\\w+__|__(?:kernel|global|local|private|constant)|kernel|global|local|restrict|const|static|inline|extern|volatile|typedef|struct|union|asm|if|else|for|while|do|break|continue|return")}`,
  type: createWordPattern("void|bool|unsigned|signed|size_t|(?:u?(?:char|short|int|long)|half|float|double)\\d*"),
  call: CALL_PATTERN,
  number: NUMBER_PATTERN,
});

export const PTX_TOKEN_PATTERN = createTokenPattern({
  comment: "//.*",
  type: String.raw`\.(?:[subf]\d+(?:x2)?|bf16(?:x2)?|pred)\b`,
  keyword: String.raw`(?<!\S)\.[a-z_]+|@!?%p\d+`,
  call: String.raw`(?<=^\s+(?:@!?%p\d+ )?)[a-z]\w*(?=[.\s;])`,
  string: String.raw`\$\w+`,
  number: `(?<!%)${NUMBER_PATTERN}`,
});

/** Returns the CSS class for a match of a token pattern. @param {RegExpMatchArray} match */
export const getTokenClass = ({ groups = {} }) => `token-${Object.keys(groups).find((name) => groups[name])}`;

/**
 * Splits `line` into plain strings and a `span` for each token.
 * @param {string} line
 * @param {RegExp} tokenPattern
 */
export function highlightLine(line, tokenPattern) {
  /** @type {(Node | string)[]} */
  const nodes = [];
  let offset = 0;
  for (const match of line.matchAll(tokenPattern)) {
    nodes.push(line.slice(offset, match.index), createElement("span", { class: getTokenClass(match) }, match[0]));
    offset = match.index + match[0].length;
  }
  return [...nodes, line.slice(offset)];
}
