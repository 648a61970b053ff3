// Formats a request as a curl command, a Python script or a CI case. User text is escaped for the target language, and
// no snippet contains the API key: each reads it from KERNELPOST_API_KEY.
/** @import { Dialect } from "./serialization.js" */
/** @import { JobRequest } from "./api_types.js" */
import { splitFileInputs } from "./api.js";
import { formatLiteral } from "./serialization.js";

/** Matches the characters that must be escaped in a Python or YAML file. */
const UNPRINTABLE_PATTERN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]/g;

/** Quotes `text` as a string literal that is valid in JSON, Python and YAML. @param {string} text */
const quoteString = (text) =>
  JSON.stringify(text).replace(
    UNPRINTABLE_PATTERN,
    (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );

/** Quotes `text` as one POSIX shell argument. @param {string} text */
const quoteShellArgument = (text) => `'${text.replaceAll("'", `'\\''`)}'`;

/**
 * Formats a curl command that submits `request` and waits for the result.
 * @param {JobRequest} request
 * @param {string} url
 * @param {boolean} needsKey
 */
export function formatCurlCommand(request, url, needsKey) {
  const { files, fields } = splitFileInputs(request);
  const { spec, ...otherFields } = fields;
  const lines = spec.trimEnd().split("\n");
  const members = [
    `  "spec": [\n${lines.map((line) => `    ${quoteString(line)}`).join(",\n")}\n  ]`,
    ...Object.entries(otherFields).map(([name, value]) => `  ${quoteString(name)}: ${formatLiteral(value)}`),
  ];
  const fileOptions = files.map(
    ([name, file]) => `-F ${quoteShellArgument(`inputs.${name}=@${JSON.stringify(file.name)}`)}`,
  );
  const options = [
    `curl -sS ${quoteShellArgument(`${url}/v1/jobs`)} -H 'Prefer: wait=60'`,
    ...(needsKey ? ['-H "Authorization: Bearer $KERNELPOST_API_KEY"'] : []),
    ...(files.length
      ? ["-F 'job=@-;type=application/json'", ...fileOptions]
      : ["-H 'Content-Type: application/json' -d @-"]),
  ];
  return `${options.join(" \\\n  ")} <<'JSON'\n{\n${members.join(",\n")}\n}\nJSON\n`;
}

/** @type {Dialect} */
const PYTHON_DIALECT = {
  formatString: quoteString,
  formatKey: quoteString,
  formatConstant: (value) =>
    typeof value === "number" ? `float("${value}")` : value === null ? "None" : value ? "True" : "False",
  formatFile: (file) => `np.load(${quoteString(file.name)})`,
};

/**
 * Formats a Python script that runs `request` and prints its outputs.
 * @param {JobRequest} request
 * @param {string} url
 */
export function formatPythonScript(request, url) {
  const { spec, ...otherFields } = request;
  const isVerbatimSafe = spec.search(UNPRINTABLE_PATTERN) < 0 && !/\\|"""/.test(spec);
  const keywordArguments = Object.entries(otherFields).map(([name, value]) =>
    /^[a-z]\w*$/.test(name)
      ? `${name}=${formatLiteral(value, PYTHON_DIALECT)}`
      : `**${formatLiteral({ [name]: value }, PYTHON_DIALECT)}`,
  );
  return [
    "import kernelpost",
    ...(splitFileInputs(request).files.length ? ["import numpy as np"] : []),
    "",
    `spec = ${isVerbatimSafe ? `"""\\\n${spec.trimEnd()}\n"""` : quoteString(spec)}`,
    `result = kernelpost.Client(${quoteString(url)}).run(`,
    ...["spec", ...keywordArguments].map((argument) => `    ${argument},`),
    ")",
    "for name, array in result.outputs.items():",
    "    print(name, array)\n",
  ].join("\n");
}

/** Formats `text` as a YAML scalar, unquoted only if YAML cannot read it as another type. @param {string} text */
const formatYamlString = (text) =>
  /^(?!(y|n|yes|no|on|off|true|false|null)$)[a-z]\w*$/i.test(text) ? text : quoteString(text);

/** @type {Dialect} */
const YAML_DIALECT = {
  formatString: formatYamlString,
  formatKey: formatYamlString,
  formatConstant: (value) =>
    typeof value === "number"
      ? String(value)
          .replace(/NaN|Inf/, ".$&")
          .replace("inity", "")
      : `${value}`,
  formatFile: (file) => quoteString(file.name),
};

/** Formats `request` as a case for `kernelpost test`, which verifies by default. @param {JobRequest} request */
export function formatYamlCase(request) {
  const { spec, inputs, verify, ...otherFields } = request;
  const isVerbatimSafe = spec.search(UNPRINTABLE_PATTERN) < 0;
  /** @param {[string, unknown]} entry */
  const formatEntry = ([name, value]) => `${formatYamlString(name)}: ${formatLiteral(value, YAML_DIALECT)}`;
  return [
    `spec: ${isVerbatimSafe ? `|2\n${spec.trimEnd().replace(/^(?=.)/gm, "  ")}` : quoteString(spec)}`,
    ...Object.entries(otherFields).map(formatEntry),
    ...(inputs ? ["inputs:", ...Object.entries(inputs).map((entry) => `  ${formatEntry(entry)}`)] : []),
    "",
  ].join("\n");
}
