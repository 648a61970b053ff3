// Renders diagnostics as a list. A diagnostic with a line number links to its position in the editor.
/** @import { Diagnostic } from "./api_types.js" */
import { createElement } from "./dom.js";
import { getDiagnosticRange } from "./editor.js";
import { createButton } from "./widgets.js";

const EXCERPT_CONTEXT_LENGTH = 60;

/** Splits `text` into plain strings and, for the segments between backticks, `code` elements. @param {string} text */
export const renderInlineCode = (text) =>
  text.split("`").map((segment, index) => (index % 2 ? createElement("code", {}, segment) : segment));

/**
 * Renders the source line of a diagnostic with its range marked.
 * @param {string} spec
 * @param {Diagnostic} diagnostic
 */
function renderExcerpt(spec, diagnostic) {
  const { from, to } = getDiagnosticRange(spec, diagnostic);
  const textBefore = spec
    .slice(Math.max(0, from - EXCERPT_CONTEXT_LENGTH), from)
    .split("\n")
    .at(-1);
  const [textAfter] = spec.slice(to, to + EXCERPT_CONTEXT_LENGTH).split("\n");
  return createElement("pre", {}, textBefore, createElement("mark", {}, spec.slice(from, to)), textAfter);
}

/**
 * Renders the list, or returns false if it is empty. Clicking a line number dispatches a bubbling `reveal` event.
 * @param {Diagnostic[]} diagnostics
 * @param {string} [spec] If given, the line of each diagnostic is quoted from it.
 */
export function renderDiagnostics(diagnostics, spec) {
  const list = createElement("ul", { class: "diagnostics" });
  for (const diagnostic of diagnostics) {
    const dispatchReveal = () => list.dispatchEvent(new CustomEvent("reveal", { detail: diagnostic, bubbles: true }));
    const heading = createElement("span", { class: "code" }, `${diagnostic.severity} · ${diagnostic.code}`);
    const item = createElement(
      "li",
      { class: diagnostic.severity },
      createElement(
        "div",
        {},
        heading,
        !!diagnostic.line && createButton(`line ${diagnostic.line}`, dispatchReveal, { class: "link" }),
      ),
      createElement("p", {}, renderInlineCode(diagnostic.message)),
      !!spec && !!diagnostic.line && renderExcerpt(spec, diagnostic),
      diagnostic.hint && createElement("p", { class: "hint" }, renderInlineCode(diagnostic.hint)),
    );
    list.append(item);
  }
  return diagnostics.length > 0 && list;
}
