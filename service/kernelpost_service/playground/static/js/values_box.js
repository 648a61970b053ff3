// The text box for an input's values. The line under it shows how the request will interpret the text: the shape, or
// the error and the interpretations to choose from.
/** @import { InputDraft } from "./draft.js" */
import { renderInlineCode } from "./diagnostics.js";
import { debounce, setChildren, createElement } from "./dom.js";
import { describeShape } from "./parsing/brackets.js";
import { AmbiguousValuesError } from "./parsing/table.js";
import { formatValues, parseValues } from "./parsing/values.js";
import { PLAIN_TEXT_ATTRIBUTES, createButton } from "./widgets.js";

const PARSE_DELAY_MS = 150;

/**
 * Creates the text box, which writes to `input.values`, and the line under it.
 * @param {string} name
 * @param {number | null} rank Null if the spec has not passed a check, in which case the text is not parsed.
 * @param {InputDraft} input
 * @param {() => void} onChange
 */
export function createValuesBox(name, rank, input, onChange) {
  const placeholder = ["1.5", "1, 2, 3"][rank ?? 1] ?? "[[1, 2], [3, 4]]";
  const textArea = createElement(
    "textarea",
    { ...PLAIN_TEXT_ATTRIBUTES, rows: 1, placeholder, "aria-label": `Values of ${name}` },
    input.values,
  );
  const resultLine = createElement("p", { class: "parse-result", "aria-live": "polite" });

  /** Parses the text, and shows its shape or the error. */
  function renderParseResult() {
    textArea.ariaInvalid = "false";
    if (rank === null || !input.values) return setChildren(resultLine);
    try {
      const { shape, format } = parseValues(input.values, rank);
      return setChildren(
        resultLine,
        `Read as ${describeShape(shape)}`,
        format.description && `, with ${format.description}`,
      );
    } catch (error) {
      if (!(error instanceof SyntaxError)) throw error;
      textArea.ariaInvalid = "true";
      const interpretations = error instanceof AmbiguousValuesError ? error.interpretations : [];
      const buttons = interpretations.map(({ description, values }) =>
        createButton(`Read as ${description}`, () => replaceText(formatValues(values)), { class: "link" }),
      );
      return setChildren(
        resultLine,
        createElement("span", { class: "error" }, renderInlineCode(error.message)),
        buttons,
      );
    }
  }

  /** Replaces the text with the interpretation that the user selected. @param {string} text */
  function replaceText(text) {
    input.values = textArea.value = text;
    textArea.focus();
    renderParseResult();
    onChange();
  }

  const scheduleParse = debounce(PARSE_DELAY_MS, renderParseResult);
  textArea.addEventListener("input", () => {
    input.values = textArea.value;
    // Until the text is parsed again, these buttons would replace it with an interpretation of its previous version.
    for (const staleButton of resultLine.querySelectorAll("button")) staleButton.disabled = true;
    scheduleParse();
    onChange();
  });
  renderParseResult();
  return [textArea, resultLine];
}
