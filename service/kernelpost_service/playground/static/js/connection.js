// Tracks the service's devices. A banner is shown while the service is unreachable, rejects the API key or has no
// worker.
/** @import { Device } from "./api_types.js" */
import { DiagnosticError, listDevices } from "./api.js";
import { renderInlineCode } from "./diagnostics.js";
import { showKeyDialog } from "./dialogs.js";
import { getElement, setChildren, createElement } from "./dom.js";
import { createButton } from "./widgets.js";

const RETRY_DELAY_MS = 3000;

export class ConnectionMonitor {
  /** @type {Device[]} */
  devices = [];
  /** The diagnostic code of the error that the banner shows, or "" if there is none. */
  #errorCode = "";
  #retryTimer = 0;

  /** @param {(hasRecovered: boolean) => void} onChange */
  constructor(onChange) {
    this.onChange = onChange;
    addEventListener("focus", () => this.#errorCode === "unauthorized" || this.refreshDevices());
  }

  /** Fetches the device list and updates the banner. After an error other than `unauthorized`, schedules a retry. */
  async refreshDevices() {
    const previousDevicesJson = JSON.stringify(this.devices);
    let connectionError;
    try {
      this.devices = await listDevices();
      if (!this.devices.length)
        connectionError = DiagnosticError.create(
          "no-device",
          "no worker is connected",
          "start one with `kernelpost worker`",
        );
    } catch (error) {
      connectionError = DiagnosticError.fromException(error);
    }
    clearTimeout(this.#retryTimer);
    if (connectionError && connectionError.code !== "unauthorized")
      this.#retryTimer = setTimeout(() => this.refreshDevices(), RETRY_DELAY_MS);
    const hasRecovered = Boolean(this.#errorCode) && !connectionError;
    if (this.#errorCode !== (connectionError?.code ?? "") || connectionError?.code === "unauthorized")
      setChildren(getElement("banner"), connectionError && renderBanner(connectionError));
    this.#errorCode = connectionError?.code ?? "";
    if (hasRecovered || JSON.stringify(this.devices) !== previousDevicesJson) this.onChange(hasRecovered);
  }

  /**
   * Updates the banner after a failed request. Returns true if the cause is the connection or the key, not the request.
   * @param {DiagnosticError} error
   */
  reportError({ code }) {
    const isConnectionError = code === "offline" || code === "unauthorized";
    if ((isConnectionError || code === "no-device") && code !== this.#errorCode) this.refreshDevices();
    return isConnectionError;
  }
}

/** Renders a diagnostic's text with a capital letter and a final period. @param {string} text */
const renderSentence = (text) => renderInlineCode(`${text[0].toUpperCase()}${text.slice(1)}.`);

/** Renders the banner for a connection error. @param {DiagnosticError} error */
function renderBanner({ code, diagnostics: [{ message, hint }] }) {
  const title = createElement("b", {}, renderSentence(message));
  if (code === "unauthorized") return createElement("p", {}, title, createButton("Enter a key", showKeyDialog));
  return createElement(
    "p",
    {},
    title,
    createElement("span", {}, hint && renderSentence(hint), " This page keeps trying."),
  );
}
