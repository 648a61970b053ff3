// The spec editor: CodeMirror if it was bundled, otherwise a text area. Both implement `Editor`, and both call `onEdit`
// only for the user's edits.
/** @import { Catalog, Diagnostic } from "./api_types.js" */
/** @typedef {typeof import("codemirror")} CodeMirror */
import { createElement } from "./dom.js";
import { getTokenClass } from "./syntax.js";

const BUNDLE_URL = new URL("../vendor/codemirror.js", import.meta.url).href;
const LABEL = "Spec";
const PLACEHOLDER = "A: float16[n]\nB[i] = 2 * A[i]";

/**
 * @typedef {object} Editor
 * @property {(text: string) => void} setText Replaces the text, without calling `onEdit`.
 * @property {(diagnostics: Diagnostic[]) => void} markDiagnostics
 * @property {(diagnostic: Diagnostic) => void} revealDiagnostic
 */

/**
 * Returns the offsets of a diagnostic in `text`. The service counts code points; offsets count UTF-16 code units.
 * @param {string} text
 * @param {Diagnostic} diagnostic
 */
export function getDiagnosticRange(text, { line, column, end_line, end_column }) {
  const lines = text.split("\n");
  /**
   * Converts a line and a column, both counted from 1, to an offset in `text`.
   * @type {(line: number, column: number) => number}
   */
  function getOffset(line, column) {
    const start = lines.slice(0, line - 1).reduce((sum, precedingLine) => sum + precedingLine.length + 1, 0);
    return Math.min(text.length, start + [...(lines[line - 1] ?? "")].slice(0, column - 1).join("").length);
  }
  const from = getOffset(line ?? 1, column ?? 1);
  return { from, to: Math.max(from, getOffset(end_line ?? line ?? 1, end_column ?? Infinity)) };
}

/**
 * Creates the editor inside `parent`.
 * @param {HTMLElement} parent
 * @param {Catalog} catalog
 * @param {RegExp} tokenPattern
 * @param {(text: string) => void} onEdit
 * @returns {Promise<Editor>}
 */
export async function createEditor(parent, catalog, tokenPattern, onEdit) {
  if (!catalog.has_editor) return createTextAreaEditor(parent, onEdit);
  /** @type {CodeMirror} */
  const codeMirror = await import(BUNDLE_URL);
  const extensions = [
    codeMirror.EditorView.cspNonce.of(document.querySelector("script")?.nonce ?? ""),
    codeMirror.EditorView.contentAttributes.of({ "aria-label": LABEL }),
    codeMirror.EditorView.updateListener.of((update) => update.docChanged && onEdit(update.state.doc.toString())),
    codeMirror.EditorView.lineWrapping,
    codeMirror.EditorState.languageData.of(() => [{ commentTokens: { line: "#" } }]),
    codeMirror.lintGutter(),
    codeMirror.lineNumbers(),
    codeMirror.highlightActiveLine(),
    codeMirror.highlightSelectionMatches({ highlightWordAroundCursor: true }),
    codeMirror.history(),
    codeMirror.bracketMatching(),
    codeMirror.closeBrackets(),
    codeMirror.placeholder(PLACEHOLDER),
    createSelectionInputExtension(codeMirror),
    createHighlightExtension(codeMirror, tokenPattern),
    createCompletionExtension(codeMirror, catalog),
    // main.js runs the job on Mod-Enter. This binding only stops CodeMirror from inserting a line.
    codeMirror.keymap.of([
      { key: "Mod-Enter", run: () => true },
      ...codeMirror.closeBracketsKeymap,
      ...codeMirror.defaultKeymap,
    ]),
    codeMirror.keymap.of([...codeMirror.historyKeymap, ...codeMirror.lintKeymap]),
  ];
  const view = new codeMirror.EditorView({ parent, extensions });
  return {
    setText: (doc) => view.setState(codeMirror.EditorState.create({ doc, extensions })),
    markDiagnostics(diagnostics) {
      const text = view.state.doc.toString();
      const marks = diagnostics
        .filter(({ line, severity }) => line && severity !== "note")
        .map((diagnostic) => ({
          ...getDiagnosticRange(text, diagnostic),
          severity: /** @type {"error" | "warning"} */ (diagnostic.severity),
          message: diagnostic.hint ? `${diagnostic.message}\n${diagnostic.hint}` : diagnostic.message,
        }));
      view.dispatch(codeMirror.setDiagnostics(view.state, marks));
    },
    revealDiagnostic(diagnostic) {
      const { from, to } = getDiagnosticRange(view.state.doc.toString(), diagnostic);
      view.focus();
      view.dispatch({ selection: { anchor: from, head: to }, scrollIntoView: true });
    },
  };
}

/**
 * Creates the fallback editor, which has no highlighting or completion.
 * @param {HTMLElement} parent
 * @param {(text: string) => void} onEdit
 * @returns {Editor}
 */
function createTextAreaEditor(parent, onEdit) {
  const textArea = createElement("textarea", {
    "aria-label": LABEL,
    placeholder: PLACEHOLDER,
    spellcheck: "false",
    autocapitalize: "off",
  });
  textArea.addEventListener("input", () => onEdit(textArea.value));
  parent.append(textArea);
  return {
    setText: (text) => (textArea.value = text),
    markDiagnostics: (diagnostics) =>
      (textArea.ariaInvalid = String(diagnostics.some(({ severity }) => severity === "error"))),
    revealDiagnostic(diagnostic) {
      const { from, to } = getDiagnosticRange(textArea.value, diagnostic);
      textArea.focus();
      textArea.setSelectionRange(from, to);
    },
  };
}

/**
 * Creates the CodeMirror extension that gives each match of `tokenPattern` its token class.
 * @param {CodeMirror} codeMirror
 * @param {RegExp} tokenPattern
 */
function createHighlightExtension(codeMirror, tokenPattern) {
  const matcher = new codeMirror.MatchDecorator({
    regexp: tokenPattern,
    decoration: (match) => codeMirror.Decoration.mark({ class: getTokenClass(match) }),
  });
  return codeMirror.ViewPlugin.define(
    (view) => ({
      marks: matcher.createDeco(view),
      update(update) {
        this.marks = matcher.updateDeco(update, this.marks);
      },
    }),
    { decorations: (plugin) => plugin.marks },
  );
}

/**
 * Creates the CodeMirror extension that completes built-in names, schedule primitives and names used in the spec.
 * @param {CodeMirror} codeMirror
 * @param {Catalog} catalog
 */
function createCompletionExtension(codeMirror, catalog) {
  /** @type {(labels: string[], detail: string) => {label: string, detail: string}[]} */
  const createOptions = (labels, detail) => labels.map((label) => ({ label, detail }));
  const builtInOptions = [
    ...createOptions(catalog.functions, "function"),
    ...createOptions(catalog.dtypes, "dtype"),
    ...createOptions(catalog.constants, "constant"),
  ];
  const builtInNames = new Set(builtInOptions.map(({ label }) => label));
  const identifierPattern = /[\p{L}_][\p{L}\d_]*/gu;
  return codeMirror.autocompletion({
    icons: false,
    override: [
      (context) => {
        const line = context.state.doc.lineAt(context.pos);
        const textBeforeCursor = line.text.slice(0, context.pos - line.from);
        const prefix = textBeforeCursor.match(/[\p{L}\d_]*$/u)?.[0] ?? "";
        const from = context.pos - prefix.length;
        if (/[#"']/.test(textBeforeCursor) || /^\d/.test(prefix)) return null;
        if (/[\p{L}_]\d*\.[\p{L}_]*$/u.test(textBeforeCursor)) {
          return /\.T$/.test(textBeforeCursor)
            ? null
            : { from, options: createOptions(catalog.primitives, "schedule") };
        }
        // Most names have one letter. Offering completions there would make Enter accept one instead of starting a
        // line.
        if (prefix.length < 2 && !context.explicit) return null;
        const otherText = `${context.state.sliceDoc(0, from)} ${context.state.sliceDoc(context.pos)}`;
        const userNames = [...new Set(otherText.replace(/#.*/g, "").match(identifierPattern))].filter(
          (name) => !builtInNames.has(name),
        );
        if ((builtInNames.has(prefix) || userNames.includes(prefix)) && !context.explicit) return null;
        return { from, options: [...createOptions(userNames, ""), ...builtInOptions] };
      },
    ],
  });
}

/**
 * Creates the CodeMirror extension that replaces a selection with typed text. If Chromium does that itself, it copies
 * the selection's colours into a `style` attribute, which violates the Content-Security-Policy.
 * @param {CodeMirror} codeMirror
 */
function createSelectionInputExtension(codeMirror) {
  return codeMirror.EditorView.domEventHandlers({
    beforeinput({ inputType, data }, view) {
      const { from, to, empty } = view.state.selection.main;
      if (inputType !== "insertText" || !data || empty) return false;
      const createInsertTransaction = () =>
        view.state.update(view.state.replaceSelection(data), { userEvent: "input.type" });
      const handlers = view.state.facet(codeMirror.EditorView.inputHandler);
      if (!handlers.some((handler) => handler(view, from, to, data, createInsertTransaction)))
        view.dispatch(createInsertTransaction());
      return true;
    },
  });
}
