// Renders the form under the editor: inputs, sizes and options. Each control writes to the draft, then calls
// `onChange`.
/** @import { Draft, FormLayout, InputDraft, InputField } from "./draft.js" */
/** @import { Choice } from "./widgets.js" */
/** @import { Catalog, Declaration, Device, Signature } from "./api_types.js" */
import { setChildren, createElement } from "./dom.js";
import { DEFAULT_SIZE, getActiveFields, describeSizes } from "./draft.js";
import { formatCount, formatTensorType } from "./format.js";
import { createValuesBox } from "./values_box.js";
import { PLAIN_TEXT_ATTRIBUTES, createCheckbox, createLabelledField, createSelect } from "./widgets.js";

/** @type {Choice[]} */
const INPUT_KINDS = [
  ["normal", "Normal"],
  ["uniform", "Uniform"],
  ["fill", "Constant"],
  ["values", "Values"],
  ["file", ".npy file"],
];

/**
 * Renders a row for each input of `layout`, followed by the sizes.
 * @param {Draft} draft
 * @param {FormLayout} layout
 * @param {() => void} onChange
 * @param {string} emptyText Shown if there are no inputs.
 */
export function renderInputsForm(draft, layout, onChange, emptyText) {
  const sizesGroup = createElement("div", { class: "sizes", role: "group", "aria-label": "Sizes" });
  const renderSizes = () => setChildren(sizesGroup, renderSizeFields(draft, layout, onChange));
  renderSizes();
  const rows = layout.inputs.map(([name, declaration]) => {
    const input = /** @type {InputDraft} */ (draft.inputs.get(name));
    return renderInputRow(name, declaration, input, onChange, renderSizes);
  });
  return [...(rows.length ? rows : [createElement("p", { class: "muted" }, emptyText)]), sizesGroup];
}

/**
 * Renders a text field for each size. It is disabled if an input's data determines the size.
 * @type {(draft: Draft, layout: FormLayout, onChange: () => void) => HTMLElement[]}
 */
function renderSizeFields(draft, layout, onChange) {
  return describeSizes(draft, layout).map(({ name, sourceInput, isRequired }) => {
    const sizeInput = createElement("input", {
      ...PLAIN_TEXT_ATTRIBUTES,
      inputmode: "numeric",
      value: sourceInput ? "" : draft.sizes.get(name),
      disabled: Boolean(sourceInput),
      placeholder: sourceInput ? `from ${sourceInput}` : isRequired ? DEFAULT_SIZE : "auto",
      oninput() {
        draft.sizes.set(name, sizeInput.value.trim());
        onChange();
      },
    });
    return createLabelledField(name, sizeInput);
  });
}

/**
 * Renders one input: its declaration, its source and that source's controls. The row accepts a dropped file.
 * @param {string} name
 * @param {Declaration | null} declaration
 * @param {InputDraft} input
 * @param {() => void} onChange
 * @param {() => void} onKindChange
 */
function renderInputRow(name, declaration, input, onChange, onKindChange) {
  const details = createElement("div", { class: "details" });

  /** Returns an event handler that writes a control's text to the field `key`. @param {InputField} key */
  const createInputHandler = (key) => (/** @type {any} */ event) => {
    input[key] = event.target.value;
    onChange();
  };
  /** Renders the text field for the numeric field `key`. @type {(key: InputField) => HTMLElement} */
  const renderNumberField = (key) =>
    createLabelledField(
      key,
      createElement("input", {
        ...PLAIN_TEXT_ATTRIBUTES,
        value: input[key],
        placeholder: key !== "fill" && "auto",
        oninput: createInputHandler(key),
      }),
    );

  /** Renders the controls of the input's current kind. */
  function renderControls() {
    if (input.kind === "values") return createValuesBox(name, declaration?.dims.length ?? null, input, onChange);
    if (input.kind !== "file") return getActiveFields(input).map(renderNumberField);
    const fileInput = createElement("input", {
      type: "file",
      accept: ".npy",
      onchange: (event) => setFile(event.target.files[0]),
    });
    const fileDescription = input.file && `${input.file.name} · ${formatCount(input.file.size)} bytes`;
    return [
      createElement("label", { class: "drop-zone" }, fileInput, fileDescription ?? "Drop a file here, or choose one"),
    ];
  }

  /** Changes the input's kind, and renders that kind's controls. @param {string} kind */
  function setKind(kind) {
    input.kind = kindSelect.value = kind;
    setChildren(details, renderControls());
    onKindChange();
    onChange();
  }

  /** Makes `file` the input's source. @param {File | undefined} file */
  function setFile(file) {
    if (!file) return;
    input.file = file;
    setKind("file");
  }

  const kindSelect = createSelect(INPUT_KINDS, input.kind, setKind, { "aria-label": `Source of ${name}` });
  const title = createElement(
    "div",
    { class: "tensor" },
    createElement("b", {}, name),
    declaration && createElement("span", {}, formatTensorType(declaration.dtype, declaration.dims)),
  );
  const row = createElement(
    "div",
    { class: "input", role: "group", "aria-label": `Input ${name}` },
    title,
    kindSelect,
    details,
  );
  for (const type of /** @type {const} */ (["dragover", "dragleave", "drop"])) {
    row.addEventListener(type, (event) => {
      if (!event.dataTransfer?.types.includes("Files")) return;
      event.preventDefault();
      row.classList.toggle("drag-over", type === "dragover");
      if (type === "drop") setFile(event.dataTransfer.files[0]);
    });
  }
  setChildren(details, renderControls());
  return row;
}

/** Formats a device as `CUDA · name`. @param {{target: string, name: string}} device */
export const formatDeviceLabel = ({ target, name }) =>
  `${target === "cuda" ? "CUDA" : "OpenCL"} · ${name || "any device"}`;

/**
 * Renders the menus for the device, the dtype, the precision and the float16 strategy.
 * @param {Draft} draft
 * @param {Signature | null} signature
 * @param {Catalog} catalog
 * @param {Device[]} devices
 * @param {() => void} onChange
 */
export function renderOptionsForm(draft, signature, catalog, devices, onChange) {
  /** @type {Map<string, string>} */
  const deviceChoices = new Map([["auto/", "Any device"]]);
  for (const device of [...devices, { target: draft.target, name: draft.device }]) {
    const key = `${device.target}/${device.name}`;
    if (!deviceChoices.has(key)) deviceChoices.set(key, formatDeviceLabel(device));
  }
  /** Sets the draft's target and device from a `target/name` key. @param {string} key */
  function setDevice(key) {
    [draft.target, draft.device] = key.split(/\/(.*)/);
    onChange();
  }
  /** Returns a function that writes a value to the option `key`. @param {"dtype" | "precision" | "f16"} key */
  const createOptionSetter = (key) => (/** @type {string} */ value) => {
    draft[key] = value;
    onChange();
  };
  const isDtypeUnused = signature?.uses_dtype === false;
  const dtypeSelect = createSelect(catalog.dtypes, draft.dtype, createOptionSetter("dtype"), {
    disabled: isDtypeUnused,
    title: isDtypeUnused && "Declare a tensor as T[n] to choose its dtype here",
  });
  return [
    createLabelledField("Device", createSelect([...deviceChoices], `${draft.target}/${draft.device}`, setDevice)),
    createLabelledField("Dtype T", dtypeSelect),
    createLabelledField(
      "Precision",
      createSelect(catalog.choices.precision, draft.precision, createOptionSetter("precision")),
    ),
    createLabelledField("f16 strategy", createSelect(catalog.choices.f16, draft.f16, createOptionSetter("f16"))),
  ];
}

/**
 * Renders the Verify, Benchmark and Tune checkboxes.
 * @param {Draft} draft
 * @param {() => void} onChange
 */
export function renderOptionCheckboxes(draft, onChange) {
  /** @type {(key: "verify" | "benchmark" | "tune", label: string, title: string) => HTMLElement} */
  const renderOption = (key, label, title) => {
    /** @param {boolean} checked */
    function setOption(checked) {
      draft[key] = checked;
      onChange();
    }
    return createCheckbox(label, draft[key], setOption, title);
  };
  return [
    renderOption("verify", "Verify", "Compare the outputs with the reference evaluation"),
    renderOption("benchmark", "Benchmark", "Time the kernels over many runs, after a warm-up"),
    renderOption("tune", "Tune", "Search for the fastest schedule first"),
  ];
}
