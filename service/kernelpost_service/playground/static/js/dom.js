// Helpers for creating elements and scheduling work. Strings only become text nodes and attribute values, never markup.

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) => unknown)>} Attributes */

/**
 * Replaces the children of `element`, skipping falsy ones, and returns it.
 * @template {Element} E
 * @param {E} element
 * @param {...(Child | Child[])} children
 */
export function setChildren(element, ...children) {
  const fragment = new DocumentFragment();
  for (const child of children.flat()) if (child) fragment.append(child);
  element.replaceChildren(fragment);
  return element;
}

/**
 * Sets attributes, event listeners (`onclick`) and CSS properties (`--name`), skipping false and nullish values.
 * @template {HTMLElement | SVGElement} E
 * @param {E} element
 * @param {Attributes} attributes
 */
function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.replace(/^on/, ""), value);
    else if (name.startsWith("--")) element.style.setProperty(name, String(value));
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : String(value));
  }
  return element;
}

/**
 * Creates an HTML element. See `setAttributes` for `attributes`.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {...(Child | Child[])} children
 */
export function createElement(tag, attributes = {}, ...children) {
  return setChildren(setAttributes(document.createElement(tag), attributes), ...children);
}

/**
 * Creates an SVG element. See `setAttributes` for `attributes`.
 * @template {keyof SVGElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {...(Child | Child[])} children
 */
export function createSvgElement(tag, attributes = {}, ...children) {
  return setChildren(
    setAttributes(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes),
    ...children,
  );
}

/** Returns the element of index.html with this id. @param {string} id */
export function getElement(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** Resolves in a new task, so that the browser can render and handle input during a long computation. */
export function yieldToEventLoop() {
  return new Promise((resolve) => {
    const { port1, port2 } = new MessageChannel(); // unlike a timer, it is not throttled in a background tab
    port1.onmessage = () => resolve(port1.close());
    port2.postMessage(null);
  });
}

/**
 * Returns a function that calls `callback` once it has not been called for `delayMs`.
 * @param {number} delayMs
 * @param {() => unknown} callback
 */
export function debounce(delayMs, callback) {
  let timer = 0;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(callback, delayMs);
  };
}

/** Returns a function that aborts the signal that it returned last and returns a new one. */
export function createSignalFactory() {
  let controller = new AbortController();
  return () => {
    controller.abort();
    controller = new AbortController();
    return controller.signal;
  };
}
