// The entry point. It connects the page's buttons, shortcuts and address bar to the workbench. The address bar holds
// the draft, so a reload restores it and Back returns to it from an example.
/** @import { Catalog } from "./api_types.js" */
import { DiagnosticError, sendRequest } from "./api.js";
import { renderDiagnostics, renderInlineCode } from "./diagnostics.js";
import { setUpCloseButtons, setUpKeyDialog, setUpShareDialog, setUpTheme } from "./dialogs.js";
import { getElement, setChildren, createElement } from "./dom.js";
import { createDraftFromRequest } from "./draft.js";
import { createEditor } from "./editor.js";
import { encodeAddressFragment, decodeFragment } from "./link.js";
import { parseJson } from "./serialization.js";
import { showFailure } from "./results.js";
import { createSpecTokenPattern } from "./syntax.js";
import { setUpTabs } from "./widgets.js";
import { Workbench } from "./workbench.js";

const EXAMPLE_PREFIX = "#example=";
const examplesSelect = /** @type {HTMLSelectElement} */ (getElement("examples"));

setUpTheme();
setUpCloseButtons();
startPlayground().catch((error) =>
  setChildren(getElement("values-panel"), renderDiagnostics(DiagnosticError.fromException(error).diagnostics)),
);

/** Loads the catalog, creates the editor and the workbench, and attaches the event listeners. */
async function startPlayground() {
  /** @type {Catalog} */
  const catalog = parseJson(await (await sendRequest("/playground/catalog.json")).text());
  const tokenPattern = createSpecTokenPattern([...catalog.dtypes, ...catalog.dtype_aliases]);
  const editor = await createEditor(getElement("editor"), catalog, tokenPattern, (spec) => workbench.setSpec(spec));

  // The fragment that the draft was loaded from or last written to.
  let currentFragment = "";
  let addressUpdateCount = 0;
  const workbench = new Workbench(catalog, editor, tokenPattern, updateAddress);

  /** Writes the draft to the address bar, unless a newer update or a navigation happens first. */
  async function updateAddress() {
    const updateNumber = ++addressUpdateCount;
    const fragment = await encodeAddressFragment(await workbench.getLinkData());
    if (updateNumber !== addressUpdateCount || currentFragment !== location.hash) return;
    history[location.hash.startsWith(EXAMPLE_PREFIX) ? "pushState" : "replaceState"](null, "", fragment || "#");
    currentFragment = fragment;
    examplesSelect.value = "";
    getElement("example-description").classList.add("edited");
  }

  /** Loads the example or the link in the address bar. Without a valid one, loads the first example. */
  async function loadFromAddress() {
    const fragment = location.hash;
    const namedExample = catalog.examples.find(({ name }) => fragment === EXAMPLE_PREFIX + encodeURIComponent(name));
    const decodeResult =
      fragment && !namedExample ? await decodeFragment(fragment).catch(DiagnosticError.fromException) : null;
    const linkedDraft = decodeResult instanceof DiagnosticError ? null : decodeResult;
    const example = linkedDraft ? null : (namedExample ?? catalog.examples[0]);
    currentFragment = fragment;
    addressUpdateCount++;
    examplesSelect.value = example?.name ?? "";
    getElement("example-description").classList.remove("edited");
    setChildren(
      getElement("example-description"),
      example && [createElement("b", {}, example.title), " ", ...renderInlineCode(example.description)],
    );
    workbench.loadDraft(linkedDraft ?? createDraftFromRequest(example?.request ?? { spec: "" }));
    if (linkedDraft) updateAddress(); // a link from an earlier release may hold values that the form does not show
    if (decodeResult instanceof DiagnosticError)
      showFailure("failed", decodeResult.diagnostics, "", workbench.runDraft);
  }

  const exampleOptions = catalog.examples.map(({ name, title }) => createElement("option", { value: name }, title));
  setChildren(examplesSelect, createElement("option", { value: "", hidden: true }, "Examples"), exampleOptions);
  examplesSelect.addEventListener(
    "change",
    () => (location.hash = EXAMPLE_PREFIX + encodeURIComponent(examplesSelect.value)),
  );
  addEventListener("hashchange", loadFromAddress);

  const showTab = setUpTabs(getElement("tabs"), (name) => workbench.showTab(name));
  /** Runs the draft, switching to the Values tab unless a tab with the run's results is visible. */
  function runAndShowResults() {
    if (getElement("values-panel").hidden && getElement("timing-panel").hidden && getElement("accuracy-panel").hidden)
      showTab("values");
    getElement("results").scrollIntoView(); // on a narrow screen, the results are below the form
    workbench.runDraft();
  }
  getElement("run").addEventListener("click", runAndShowResults);
  getElement("cancel").addEventListener("click", () => workbench.cancelJob());
  addEventListener("keydown", ({ key, ctrlKey, metaKey, repeat }) => {
    if (key === "Enter" && (ctrlKey || metaKey) && !repeat && !document.querySelector("dialog[open]"))
      runAndShowResults();
  });
  addEventListener("reveal", (event) => editor.revealDiagnostic(/** @type {CustomEvent} */ (event).detail));
  // By default the browser navigates to a file that is dropped outside an input's row.
  for (const type of /** @type {const} */ (["dragover", "drop"])) {
    addEventListener(type, (event) => event.dataTransfer?.types.includes("Files") && event.preventDefault());
  }
  setUpShareDialog(workbench.getLinkData, workbench.getRequest);
  setUpKeyDialog(() => workbench.connection.refreshDevices());

  await loadFromAddress();
  /** @type {HTMLButtonElement} */ (getElement("run")).disabled = false;
  await workbench.connection.refreshDevices();
}
