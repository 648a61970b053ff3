// The header's controls: the Share dialog, the API key dialog and the theme toggle. Shared text is generated from the
// current draft each time that it is shown.
/** @import { LinkData } from "./link.js" */
/** @import { JobRequest } from "./api_types.js" */
import { DiagnosticError, apiKey, serviceUrl } from "./api.js";
import { renderDiagnostics } from "./diagnostics.js";
import { getElement, setChildren, createElement, createSignalFactory } from "./dom.js";
import { encodeFragment } from "./link.js";
import { formatYamlCase, formatCurlCommand, formatPythonScript } from "./snippets.js";
import { createCopyButton, createSegmentedControl } from "./widgets.js";

const THEME_STORAGE_KEY = "kernelpost.theme";

/** Returns the dialog element with this id. @param {string} id */
const getDialog = (id) => /** @type {HTMLDialogElement} */ (getElement(id));

/**
 * Attaches the Share dialog, which offers the job as a link or as a snippet.
 * @param {() => Promise<LinkData>} getLinkData
 * @param {() => Promise<JobRequest>} getRequest
 */
export function setUpShareDialog(getLinkData, getRequest) {
  /** @type {Record<string, {getText: () => Promise<string>, note: string, filesNote: string}>} */
  const shareFormats = {
    Link: {
      getText: async () => `${serviceUrl}/${await encodeFragment(await getLinkData())}`,
      note: "The link holds the spec, and the inputs and options that the form shows. Nothing is stored on the service.",
      filesNote: "It holds no files: send those separately.",
    },
    curl: {
      getText: async () => formatCurlCommand(await getRequest(), serviceUrl, Boolean(apiKey.get())),
      note: "Paste it into a shell.",
      filesNote: "Run it in the directory that contains your input files.",
    },
    Python: {
      getText: async () => formatPythonScript(await getRequest(), serviceUrl),
      note: "It needs the kernelpost package.",
      filesNote: "Run it in the directory that contains your input files.",
    },
    "CI case": {
      getText: async () => formatYamlCase(await getRequest()),
      note: "Save it as a .yaml file, and give that to kernelpost test.",
      filesNote: "Put your input files in the same directory.",
    },
  };
  const createSignal = createSignalFactory();
  let selectedFormat = "Link";

  /** Renders the dialog's body for the share format `name`. */
  async function renderFormat(name = selectedFormat) {
    const signal = createSignal();
    const { getText, note, filesNote } = shareFormats[(selectedFormat = name)];
    const hasFiles = Object.values((await getLinkData()).inputs).some(({ kind }) => kind === "file");
    const keyNote = apiKey.get() && `Your API key is not in it${name === "Link" ? "" : ": set KERNELPOST_API_KEY"}.`;
    const content = await getText().then(
      (value) => [
        createElement(
          "textarea",
          { readonly: true, "aria-label": name, onfocus: (event) => event.target.select() },
          value,
        ),
        createElement(
          "footer",
          {},
          createElement("p", { class: "muted" }, [note, hasFiles && filesNote, keyNote].filter(Boolean).join(" ")),
          createCopyButton(() => value),
        ),
      ],
      (error) => renderDiagnostics(DiagnosticError.fromException(error).diagnostics),
    );
    if (!signal.aborted) setChildren(getElement("share-body"), content);
  }

  setChildren(
    getElement("share-forms"),
    createSegmentedControl("Share as", Object.keys(shareFormats), selectedFormat, renderFormat),
  );
  getElement("share").addEventListener("click", () => renderFormat().then(() => getDialog("share-dialog").showModal()));
}

/** Attaches the API key dialog. `onChange` is called after a key is saved. @param {() => void} onChange */
export function setUpKeyDialog(onChange) {
  const keyInput = /** @type {HTMLInputElement} */ (getElement("key-input"));
  const updateKeyIndicator = () => getElement("key").classList.toggle("set", Boolean(apiKey.get()));
  updateKeyIndicator();
  getElement("key").addEventListener("click", showKeyDialog);
  keyInput.form?.addEventListener("submit", () => {
    apiKey.set(keyInput.value.trim());
    updateKeyIndicator();
    onChange();
  });
}

/** Opens the API key dialog with the current key filled in. */
export function showKeyDialog() {
  /** @type {HTMLInputElement} */ (getElement("key-input")).value = apiKey.get();
  getDialog("key-dialog").showModal();
}

/** Attaches the theme toggle. A theme is stored only while it differs from the system's, which is the default. */
export function setUpTheme() {
  const systemDarkMode = matchMedia("(prefers-color-scheme: dark)");
  const isDark = () =>
    (localStorage.getItem(THEME_STORAGE_KEY) ?? (systemDarkMode.matches ? "dark" : "light")) === "dark";
  function applyTheme() {
    document.documentElement.dataset.theme = isDark() ? "dark" : "light";
    getElement("theme").ariaPressed = String(isDark());
  }
  applyTheme();
  systemDarkMode.addEventListener("change", applyTheme);
  getElement("theme").addEventListener("click", () => {
    if (isDark() === systemDarkMode.matches) localStorage.setItem(THEME_STORAGE_KEY, isDark() ? "light" : "dark");
    else localStorage.removeItem(THEME_STORAGE_KEY);
    applyTheme();
  });
}

/** Makes each `.close` button close its dialog. */
export function setUpCloseButtons() {
  for (const closeButton of document.querySelectorAll("dialog .close")) {
    closeButton.addEventListener("click", () => closeButton.closest("dialog")?.close());
  }
}
