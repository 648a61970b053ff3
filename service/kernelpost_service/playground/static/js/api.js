// The client of the public HTTP API. Every request goes through `sendRequest`, which adds the API key and reports each
// failure as a `DiagnosticError`. URLs are relative to the page, so the service may be mounted under a proxy's prefix.
/** @import { Device, Diagnostic, Job, JobRequest, Progress, Signature } from "./api_types.js" */
import { formatLiteral, parseJson } from "./serialization.js";

const API_KEY_STORAGE_KEY = "kernelpost.key";
const TERMINAL_STATUSES = ["succeeded", "failed", "cancelled"];
const RECONNECT_DELAY_MS = 500;

export const serviceUrl = new URL(".", location.href).href.replace(/\/$/, "");

/** The API key. It is in this tab's session storage, separate from the draft, so it enters no link or snippet. */
export const apiKey = {
  get: () => sessionStorage.getItem(API_KEY_STORAGE_KEY) ?? "",
  set: (/** @type {string} */ key) => sessionStorage.setItem(API_KEY_STORAGE_KEY, key),
};

/** An error that is shown to the user as a list of diagnostics. */
export class DiagnosticError extends Error {
  /** @param {Diagnostic[]} diagnostics */
  constructor(...diagnostics) {
    super(diagnostics[0].message);
    this.diagnostics = diagnostics;
    this.code = diagnostics[0].code;
  }

  /**
   * Creates an error with one diagnostic.
   * @param {string} code
   * @param {string} message
   * @param {string} [hint]
   */
  static create(code, message, hint) {
    return new DiagnosticError({ severity: "error", code, message, hint });
  }

  /** Creates the error for a job that did not succeed. @param {Job} job */
  static fromJob({ status, diagnostics }) {
    const errors = diagnostics.filter(({ severity }) => severity === "error");
    return errors.length ? new DiagnosticError(...errors) : DiagnosticError.create(status, `the job was ${status}`);
  }

  /**
   * Returns `error` if it is a `DiagnosticError`, and otherwise wraps it with the code `internal`.
   * @param {unknown} error
   */
  static fromException(error) {
    return error instanceof DiagnosticError ? error : DiagnosticError.create("internal", String(error));
  }
}

/** Creates the error for a service that cannot be reached. */
const createOfflineError = () =>
  DiagnosticError.create(
    "offline",
    "the service does not answer",
    "check your connection, and that `kernelpost serve` is running",
  );

/**
 * Sends a request to `path` with the API key. Throws a `DiagnosticError` unless the response is successful.
 * @param {string} path
 * @param {RequestInit} init
 */
export async function sendRequest(path, init = {}) {
  const headers = new Headers(init.headers);
  if (apiKey.get()) headers.set("Authorization", `Bearer ${apiKey.get()}`);
  const response = await fetch(serviceUrl + path, { ...init, headers }).catch(() =>
    Promise.reject(createOfflineError()),
  );
  if (response.ok) return response;
  if (response.status === 401) {
    const message = apiKey.get() ? "the service does not know this API key" : "this service needs an API key";
    throw DiagnosticError.create("unauthorized", message, "enter yours under API key");
  }
  // Any other content type is a proxy's error page.
  if (!response.headers.get("Content-Type")?.includes("problem+json")) throw createOfflineError();
  throw new DiagnosticError(...(await response.json()).diagnostics);
}

/**
 * Sends a request and parses the JSON response, keeping 64-bit integers exact.
 * @param {string} path
 * @param {RequestInit} [init]
 */
const fetchJson = async (path, init) => parseJson(await (await sendRequest(path, init)).text());

/** Splits a request into its file inputs and the fields that can be sent as JSON. @param {JobRequest} request */
export function splitFileInputs(request) {
  const inputs = Object.entries(request.inputs ?? {});
  /** @type {[string, File][]} */
  const files = inputs.filter(([, input]) => input instanceof File);
  const inlineInputs = Object.fromEntries(inputs.filter(([, input]) => !(input instanceof File)));
  return { files, fields: files.length ? { ...request, inputs: inlineInputs } : request };
}

/**
 * Returns the `fetch` options that post `request` as JSON, or as a multipart form if it has file inputs.
 * @param {JobRequest} request
 * @returns {RequestInit}
 */
function createPostOptions(request) {
  const { files, fields } = splitFileInputs(request);
  if (!files.length)
    return { method: "POST", body: formatLiteral(fields), headers: { "Content-Type": "application/json" } };
  const body = new FormData();
  body.append("job", new Blob([formatLiteral(fields)], { type: "application/json" }));
  for (const [name, file] of files) body.append(`inputs.${name}`, file);
  return { method: "POST", body };
}

/**
 * Parses and type-checks the spec without running it, and returns its signature.
 * @type {(request: JobRequest) => Promise<Signature>}
 */
export const checkSpec = (request) => fetchJson("/v1/check", createPostOptions(request));

/** Returns the devices of the connected workers. @type {() => Promise<Device[]>} */
export const listDevices = async () => (await fetchJson("/v1/devices")).devices;

/** Deletes a job to free its storage. Errors are ignored, because the job expires anyway. @param {Job} job */
export const deleteJob = (job) => sendRequest(`/v1/jobs/${job.id}`, { method: "DELETE" }).catch(() => {});

/**
 * Submits a job and returns it in its terminal status. Aborting `signal` requests cancellation; the job is still
 * returned with the status that the service reports.
 * @param {JobRequest} request
 * @param {AbortSignal} signal
 * @param {(progress: Progress) => void} onProgress
 * @returns {Promise<Job>}
 */
export async function runJob(request, signal, onProgress = () => {}) {
  let job = await fetchJson("/v1/jobs", createPostOptions(request));
  const path = `/v1/jobs/${job.id}`;
  const cancelJob = () => sendRequest(`${path}/cancel`, { method: "POST" }).catch(() => {});
  if (signal.aborted) cancelJob();
  signal.addEventListener("abort", cancelJob);
  try {
    while (!TERMINAL_STATUSES.includes(job.status)) {
      onProgress(job);
      await readEventStream(`${path}/events`, (event) => event.status === "running" && onProgress(event));
      job = await fetchJson(path);
    }
    return job;
  } finally {
    signal.removeEventListener("abort", cancelJob);
  }
}

/**
 * Reads server-sent events until the stream ends or disconnects; `EventSource` cannot send the API key. If the job has
 * not ended by then, waits `RECONNECT_DELAY_MS` before returning.
 * @param {string} path
 * @param {(event: Progress) => unknown} onEvent
 */
async function readEventStream(path, onEvent) {
  const body = /** @type {ReadableStream<BufferSource>} */ ((await sendRequest(path)).body);
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  let isTerminal = false;
  for (;;) {
    const { value } = await reader.read().catch(() => ({ value: undefined }));
    if (value === undefined) break;
    const lines = (partialLine + value).split("\n");
    partialLine = lines.pop() ?? "";
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const event = JSON.parse(line.slice("data:".length));
      isTerminal = TERMINAL_STATUSES.includes(event.status);
      onEvent(event);
    }
  }
  if (!isTerminal) await new Promise((resolve) => setTimeout(resolve, RECONNECT_DELAY_MS));
}
