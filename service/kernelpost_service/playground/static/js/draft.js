// The draft, which is the state of the editor and the form, and its conversions to and from requests and link data.
// Requests and links contain only the inputs, sizes and fields that the form shows.
/** @import { Declaration, JobRequest, Signature } from "./api_types.js" */
import { DiagnosticError } from "./api.js";
import { formatLiteral, parseJson } from "./serialization.js";
import { parseScalar } from "./parsing/scalar.js";
import { formatValues, parseValues } from "./parsing/values.js";

const DEFAULT_OPTIONS = {
  spec: "",
  dtype: "float32",
  target: "auto",
  device: "",
  precision: "wide",
  f16: "auto",
  verify: true,
  benchmark: false,
  tune: false,
  /** Any further fields of the request, as JSON. */
  other: "",
};
/** An input keeps the text of fields that its `kind` does not use, so that switching back restores them. */
const DEFAULT_INPUT = { kind: "normal", values: "", seed: "", low: "", high: "", fill: "1" };
export const DEFAULT_SIZE = "64";

/** @typedef {"values" | "seed" | "low" | "high" | "fill"} InputField */

/** The fields that each kind of input uses. The form, the request and the link all read this table. */
const FIELDS_BY_KIND = new Map(
  /** @type {[string, InputField[]][]} */ ([
    ["normal", ["seed"]],
    ["uniform", ["low", "high", "seed"]],
    ["fill", ["fill"]],
    ["values", ["values"]],
    ["file", []],
  ]),
);

/** Returns the names of the fields that the input's kind uses. @param {InputDraft} input */
export const getActiveFields = ({ kind }) => FIELDS_BY_KIND.get(kind) ?? [];

/** @typedef {typeof DEFAULT_INPUT & {file?: File}} InputDraft */
/** @typedef {typeof DEFAULT_OPTIONS & {sizes: Map<string, string>, inputs: Map<string, InputDraft>}} Draft */

/**
 * Returns a copy of `defaults`, taking each field from `overrides` where it has the same type there.
 * @template {object} T
 * @param {T} defaults
 * @param {any} overrides
 * @returns {T}
 */
function mergeWithDefaults(defaults, overrides) {
  const entries = Object.entries(defaults);
  const merged = entries.map(([name, value]) => [
    name,
    typeof overrides?.[name] === typeof value ? overrides[name] : value,
  ]);
  return Object.fromEntries(merged);
}

/**
 * Converts an object to a `Map`, applying `convert` to each value.
 * @template V, W
 * @param {Record<string, V> | undefined} record
 * @param {(value: V) => W} convert
 */
const convertToMap = (record, convert) =>
  new Map(Object.entries(record ?? {}).map(([name, value]) => [name, convert(value)]));

/**
 * The inputs and sizes that the form shows. An input's declaration is null until the spec has passed a check.
 * @typedef {{inputs: [name: string, declaration: Declaration | null][], sizes: string[]}} FormLayout
 */

/**
 * Returns what the form shows: the inputs and sizes of `signature`, or of the draft if no spec has passed a check yet.
 * The signature may be older than the spec, so names that the spec no longer contains are left out.
 * @param {Draft} draft
 * @param {Signature | null} signature
 * @returns {FormLayout}
 */
export function getFormLayout(draft, signature) {
  const identifiers = new Set(splitIdentifiers(draft.spec.replace(/#.*/g, "").normalize("NFKC")));
  /** @type {FormLayout["inputs"]} */
  const inputs = signature ? Object.entries(signature.inputs) : [...draft.inputs.keys()].map((name) => [name, null]);
  const sizes = signature
    ? Object.keys(signature.sizes).filter((name) => signature.sizes[name] === null)
    : [...draft.sizes.keys()];
  return {
    inputs: inputs.filter(([name]) => identifiers.has(name)),
    sizes: sizes.filter((name) => identifiers.has(name)),
  };
}

/** Splits `text` at every character that cannot be part of an identifier. @param {string} text */
const splitIdentifiers = (text) => text.split(/\P{ID_Continue}+/u);

/**
 * Returns the part of the draft that the form shows, as JSON data for a link. Files are left out.
 * @param {Draft} draft
 * @param {FormLayout} layout
 */
export function createLinkData(draft, layout) {
  const inputs = layout.inputs.map(([name]) => {
    const input = /** @type {InputDraft} */ (draft.inputs.get(name));
    const fields = getActiveFields(input).map((field) => [field, input[field]]);
    return [name, { kind: input.kind, ...Object.fromEntries(fields) }];
  });
  const sizes = describeSizes(draft, layout)
    .filter(({ name, sourceInput }) => !sourceInput && draft.sizes.get(name))
    .map(({ name }) => [name, draft.sizes.get(name)]);
  return {
    ...mergeWithDefaults(DEFAULT_OPTIONS, draft),
    sizes: Object.fromEntries(sizes),
    inputs: Object.fromEntries(inputs),
  };
}

/** Creates a draft from link data. Missing or mistyped fields get their defaults. @type {(linkData: any) => Draft} */
export const createDraft = (linkData) => ({
  ...mergeWithDefaults(DEFAULT_OPTIONS, linkData),
  sizes: convertToMap(linkData.sizes, String),
  inputs: convertToMap(linkData.inputs, (input) => mergeWithDefaults(DEFAULT_INPUT, input)),
});

/**
 * Creates a draft from an example's request. Fields that have no control go into `other`.
 * @type {(request: JobRequest) => Draft}
 */
export function createDraftFromRequest({ sizes, inputs, ...fields }) {
  const otherFields = Object.entries(fields).filter(([name]) => !(name in DEFAULT_OPTIONS));
  return {
    ...mergeWithDefaults(DEFAULT_OPTIONS, fields),
    other: otherFields.length ? formatLiteral(Object.fromEntries(otherFields)) : "",
    sizes: convertToMap(sizes, String),
    inputs: convertToMap(inputs, createInputDraft),
  };
}

/** Converts an input of a request to the text fields of the form. @type {(requestInput: any) => InputDraft} */
function createInputDraft(requestInput) {
  /** @param {unknown} value */
  const formatField = (value) => (value == null ? "" : formatValues(value));
  if (requestInput.random) {
    return {
      ...DEFAULT_INPUT,
      kind: requestInput.random,
      seed: formatField(requestInput.seed),
      low: formatField(requestInput.low),
      high: formatField(requestInput.high),
    };
  }
  if (Object.hasOwn(requestInput, "fill"))
    return { ...DEFAULT_INPUT, kind: "fill", fill: formatField(requestInput.fill) };
  return { ...DEFAULT_INPUT, kind: "values", values: formatField(requestInput) };
}

/**
 * Adds a default source for each input of `signature` that the draft lacks, so that any spec can run immediately.
 * @param {Draft} draft
 * @param {Signature} signature
 */
export function addMissingInputs(draft, signature) {
  for (const [name, { dtype, dims }] of Object.entries(signature.inputs)) {
    if (draft.inputs.has(name)) continue;
    const integerDefaults = dtype.includes("float")
      ? {}
      : { kind: "uniform", low: "0", high: dtype === "bool" ? "2" : "8" };
    const scalarDefaults = dims.length ? {} : { kind: "values", values: "1" };
    draft.inputs.set(name, { ...DEFAULT_INPUT, ...integerDefaults, ...scalarDefaults });
  }
}

/**
 * Describes each size of the form. `sourceInput` names an input whose data has the size as an extent. `isRequired` is
 * true if the size occurs in the shape of no input with data.
 * @param {Draft} draft
 * @param {FormLayout} layout
 */
export function describeSizes(draft, layout) {
  const dataInputs = layout.inputs
    .filter(([name]) => ["values", "file"].includes(draft.inputs.get(name)?.kind ?? ""))
    .map(([name, declaration]) => ({ name, dims: declaration?.dims ?? [] }));
  const sizesInDataShapes = new Set(dataInputs.flatMap(({ dims }) => dims.flatMap(splitIdentifiers)));
  return layout.sizes.map((name) => ({
    name,
    sourceInput: dataInputs.find(({ dims }) => dims.includes(name))?.name,
    isRequired: !sizesInDataShapes.has(name),
  }));
}

/**
 * Calls `parse`, converting a `SyntaxError` to a `bad-input` diagnostic that starts with `fieldLabel`.
 * @template T
 * @param {string} fieldLabel
 * @param {() => T} parse
 */
function parseField(fieldLabel, parse) {
  try {
    return parse();
  } catch (error) {
    throw error instanceof SyntaxError ? DiagnosticError.create("bad-input", `${fieldLabel}: ${error.message}`) : error;
  }
}

/**
 * Parses the active fields of an input into its form in a request.
 * @param {InputDraft} input
 * @param {Declaration} declaration
 */
function createRequestInput(input, declaration) {
  if (input.kind === "values") return parseValues(input.values, declaration.dims.length).values;
  if (input.kind === "fill") return { fill: parseScalar(input.fill) };
  if (input.kind === "file") {
    if (!input.file) throw new SyntaxError("no file is selected");
    return input.file;
  }
  const fields = getActiveFields(input).filter((field) => input[field]);
  return { random: input.kind, ...Object.fromEntries(fields.map((field) => [field, parseScalar(input[field])])) };
}

/** Parses the text of Other fields as a JSON object. @param {string} text */
function parseOtherFields(text) {
  const fields = parseJson(text.trim() || "{}");
  if (fields?.constructor !== Object) throw new SyntaxError('expected a JSON object, such as {"timeout_s": 120}');
  return fields;
}

/**
 * Returns the fields that the signature depends on. A size that occurs in no declaration can only come from `other`.
 * @param {Draft} draft
 * @returns {JobRequest}
 */
export function createCheckRequest({ spec, dtype, precision, other }) {
  try {
    return { spec, dtype, precision, sizes: parseOtherFields(other).sizes ?? {} };
  } catch {
    return { spec, dtype, precision }; // `other` is invalid JSON, which `createJobRequest` reports
  }
}

/**
 * Returns the job request for the draft. Options with default values are omitted, which keeps snippets short.
 * @param {Draft} draft
 * @param {Signature} signature
 * @returns {JobRequest}
 * @throws {DiagnosticError}
 */
export function createJobRequest(draft, signature) {
  /** @type {JobRequest} */
  const request = { spec: draft.spec };
  if (signature.uses_dtype) request.dtype = draft.dtype;
  for (const name of /** @type {const} */ (["target", "device", "precision", "f16"])) {
    if (draft[name] !== DEFAULT_OPTIONS[name]) request[name] = draft[name];
  }

  const sizes = describeSizes(draft, getFormLayout(draft, signature)).flatMap(({ name, sourceInput, isRequired }) => {
    const text = draft.sizes.get(name) || (isRequired ? DEFAULT_SIZE : "");
    return sourceInput || !text ? [] : [[name, parseField(`size \`${name}\``, () => parseScalar(text))]];
  });
  if (sizes.length) request.sizes = Object.fromEntries(sizes);

  const inputs = [...draft.inputs]
    .filter(([name]) => Object.hasOwn(signature.inputs, name))
    .map(([name, input]) => [
      name,
      parseField(`input \`${name}\``, () => createRequestInput(input, signature.inputs[name])),
    ]);
  if (inputs.length) request.inputs = Object.fromEntries(inputs);

  for (const name of /** @type {const} */ (["verify", "benchmark", "tune"])) if (draft[name]) request[name] = true;
  const otherFields = parseField("other fields", () => parseOtherFields(draft.other));
  return {
    ...request,
    ...otherFields,
    ...(otherFields.sizes && { sizes: { ...request.sizes, ...otherFields.sizes } }),
  };
}
