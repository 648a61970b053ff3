// Renders highlighted code, in full or as a diff. Lines are created one page at a time, so a long listing opens
// quickly.
/** @import { Edit } from "../diff.js" */
import { computeDiff, hasChanges } from "../diff.js";
import { createElement } from "../dom.js";
import { formatCount } from "../format.js";
import { highlightLine } from "../syntax.js";
import { createButton, createScrollContainer } from "../widgets.js";

const CONTEXT_LINE_COUNT = 3;
const LINES_PER_PAGE = 1500;

/** Splits `text` into lines, ignoring trailing whitespace. @param {string} text */
export const splitLines = (text) => text.trimEnd().split("\n");

/**
 * Renders the first page of a listing. Each of `rowRenderers` creates one line.
 * @param {string} label
 * @param {(() => HTMLElement)[]} rowRenderers
 */
function renderPagedListing(label, rowRenderers) {
  /**
   * Renders `LINES_PER_PAGE` lines from `start`, and a button for the next page.
   * @type {(start: number) => HTMLElement[]}
   */
  function renderPage(start) {
    const end = start + LINES_PER_PAGE;
    const moreButton = createButton(
      `${formatCount(rowRenderers.length - end)} more lines`,
      () => moreButton.replaceWith(...renderPage(end)),
      {
        class: "expand-button",
      },
    );
    return [
      ...rowRenderers.slice(start, end).map((renderRow) => renderRow()),
      ...(end < rowRenderers.length ? [moreButton] : []),
    ];
  }
  return createScrollContainer(label, createElement("pre", { class: "listing" }, renderPage(0)));
}

/** Renders `text` with line numbers. @type {(label: string, text: string, tokenPattern: RegExp) => HTMLElement} */
export function renderListing(label, text, tokenPattern) {
  return renderPagedListing(
    label,
    splitLines(text).map(
      (line, index) => () =>
        createElement("div", { "data-gutter": index + 1 }, highlightLine(line, tokenPattern), "\n"),
    ),
  );
}

/**
 * Highlights `line`. If it is similar to `counterpart`, also marks the words that `counterpart` lacks.
 * @type {(line: string, counterpart: string | undefined, tokenPattern: RegExp) => (Node | string)[]}
 */
function highlightChangedWords(line, counterpart, tokenPattern) {
  /** @param {string} text */
  const splitWords = (text) => text.match(/[\p{L}\d_.]+|\s+|./gu) ?? [];
  const edits =
    counterpart && line.length + counterpart.length < 2000
      ? computeDiff(splitWords(counterpart), splitWords(line))
      : [];
  const unchangedCount = edits.filter(({ kind }) => kind === "same").length;
  if (unchangedCount < edits.length / 3 || !unchangedCount || line.includes("#"))
    return highlightLine(line, tokenPattern);
  /** @type {Edit[]} */
  const runs = [];
  for (const edit of edits.filter(({ kind }) => kind !== "removed")) {
    if (runs.at(-1)?.kind === edit.kind) runs[runs.length - 1].text += edit.text;
    else runs.push(edit);
  }
  return runs.flatMap(({ kind, text }) =>
    kind === "same" ? highlightLine(text, tokenPattern) : createElement("mark", {}, highlightLine(text, tokenPattern)),
  );
}

/**
 * Pairs the removed and added lines of each changed block in order, and maps each edit to the text of its partner.
 * @param {Edit[]} edits
 */
function pairChangedLines(edits) {
  /** @type {Map<Edit, string>} */
  const counterpartByEdit = new Map();
  for (const block of edits
    .map(({ kind }) => kind[0])
    .join("")
    .matchAll(/[ra]+/g)) {
    const blockEdits = edits.slice(block.index, block.index + block[0].length);
    const { removed = [], added = [] } = Object.groupBy(blockEdits, ({ kind }) => kind);
    removed
      .slice(0, added.length)
      .forEach((edit, index) => counterpartByEdit.set(edit, added[index].text).set(added[index], edit.text));
  }
  return counterpartByEdit;
}

/**
 * Renders a diff. Unchanged lines further than `CONTEXT_LINE_COUNT` from a change are collapsed.
 * @type {(label: string, edits: Edit[], tokenPattern: RegExp) => HTMLElement}
 */
export function renderDiffListing(label, edits, tokenPattern) {
  const counterparts = pairChangedLines(edits);
  /** Renders one line of the diff. @param {Edit} edit */
  function renderRow(edit) {
    if (edit.kind === "same")
      return createElement("div", { "data-gutter": "" }, highlightLine(edit.text, tokenPattern), "\n");
    const [tag, sign] = /** @type {["ins" | "del", string]} */ (edit.kind === "added" ? ["ins", "+"] : ["del", "−"]);
    return createElement(
      tag,
      { "data-gutter": sign },
      highlightChangedWords(edit.text, counterparts.get(edit), tokenPattern),
      "\n",
    );
  }
  /** Returns whether the line at `index` is within `CONTEXT_LINE_COUNT` lines of a change. @param {number} index */
  const isNearChange = (index) =>
    hasChanges(edits.slice(Math.max(0, index - CONTEXT_LINE_COUNT), index + CONTEXT_LINE_COUNT + 1));

  const rowRenderers = [];
  for (let start = 0, end = 0; start < edits.length; start = end) {
    while (end < edits.length && isNearChange(end) === isNearChange(start)) end++;
    const run = edits.slice(start, end);
    if (isNearChange(start) || run.length <= CONTEXT_LINE_COUNT)
      for (const edit of run) rowRenderers.push(() => renderRow(edit));
    else {
      const expandButton = createButton(
        `${formatCount(run.length)} unchanged lines`,
        () => expandButton.replaceWith(...run.map(renderRow)),
        {
          class: "expand-button",
        },
      );
      rowRenderers.push(() => expandButton);
    }
  }
  return renderPagedListing(label, rowRenderers);
}
