// The controls and containers that the views share. Each is operable by keyboard, and displays the value that it
// reports.
/** @import { Attributes, Child } from "./dom.js" */
import { createElement } from "./dom.js";

/** @typedef {string | [value: string, label: string]} Choice */

/** Turns off the browser's corrections in a text field. */
export const PLAIN_TEXT_ATTRIBUTES = { spellcheck: "false", autocapitalize: "off", autocomplete: "off" };

/** Returns a choice as a `[value, label]` pair. @param {Choice} choice */
const normalizeChoice = (choice) => (typeof choice === "string" ? [choice, choice] : choice);

/**
 * Creates a button that does not submit a form.
 * @param {string} label
 * @param {() => unknown} onclick
 * @param {Attributes} attributes
 */
export function createButton(label, onclick, attributes = {}) {
  return createElement("button", { type: "button", onclick, ...attributes }, label);
}

/** Creates a button that copies the result of `getText` to the clipboard. @param {() => string} getText */
export function createCopyButton(getText) {
  const control = createButton("Copy", copyText, { "aria-live": "polite" });
  async function copyText() {
    try {
      await navigator.clipboard.writeText(getText());
      control.textContent = "Copied";
    } catch {
      control.textContent = "Select it to copy"; // the Clipboard API is unavailable over plain HTTP
    }
    setTimeout(() => (control.textContent = "Copy"), 2000);
  }
  return control;
}

/**
 * Creates a menu. If `selectedValue` is not among `choices` it is added, so the menu shows the value that is sent.
 * @param {Choice[]} choices
 * @param {string} selectedValue
 * @param {(value: string) => unknown} onSelect
 * @param {Attributes} attributes
 */
export function createSelect(choices, selectedValue, onSelect, attributes = {}) {
  const pairs = choices.map(normalizeChoice);
  if (!pairs.some(([value]) => value === selectedValue)) pairs.push([selectedValue, selectedValue]);
  const options = pairs.map(([value, label]) =>
    createElement("option", { value, selected: value === selectedValue }, label),
  );
  return createElement("select", { onchange: (event) => onSelect(event.target.value), ...attributes }, options);
}

/**
 * Creates a group of radio buttons styled as a segmented control.
 * @param {string} title
 * @param {Choice[]} choices
 * @param {string} selectedValue
 * @param {(value: string) => unknown} onSelect
 */
export function createSegmentedControl(title, choices, selectedValue, onSelect) {
  const name = `group-${++radioGroupCount}`;
  const radios = choices.map(normalizeChoice).map(([value, label]) => {
    const radio = createElement("input", {
      type: "radio",
      name,
      checked: value === selectedValue,
      onchange: () => onSelect(value),
    });
    return createElement("label", {}, radio, label);
  });
  return createElement("div", { class: "segmented", role: "radiogroup", "aria-label": title }, radios);
}
let radioGroupCount = 0;

/**
 * Creates a labelled checkbox, with `title` as its tooltip.
 * @param {string} label
 * @param {boolean} checked
 * @param {(checked: boolean) => unknown} onToggle
 * @param {string} [title]
 */
export function createCheckbox(label, checked, onToggle, title) {
  const input = createElement("input", {
    type: "checkbox",
    checked,
    onchange: (event) => onToggle(event.target.checked),
  });
  return createElement("label", { class: "checkbox", title }, input, label);
}

/**
 * Wraps `control` in a label.
 * @param {string} label
 * @param {Child} control
 */
export function createLabelledField(label, control) {
  return createElement("label", { class: "field" }, createElement("span", {}, label), control);
}

/**
 * Creates the placeholder for a view that has no content yet.
 * @param {string} title
 * @param {string} description
 * @param {Child} [action]
 */
export function createEmptyState(title, description, action) {
  return createElement(
    "div",
    { class: "empty" },
    createElement("h3", {}, title),
    createElement("p", {}, description),
    action,
  );
}

/** Creates an animated line of text for work in progress. @param {string} text */
export function createLoadingIndicator(text) {
  return createElement("p", { class: "loading" }, text);
}

/**
 * Creates a row of labelled values, skipping false entries.
 * @param {([label: string, value: string] | false)[]} pairs
 */
export function createMetricList(pairs) {
  const items = pairs.map(
    (pair) => pair && createElement("div", {}, createElement("dt", {}, pair[0]), createElement("dd", {}, pair[1])),
  );
  return createElement("dl", { class: "metrics" }, items);
}

/**
 * Creates a section with a heading.
 * @param {string} title
 * @param {...(Child | Child[])} content
 */
export function createCard(title, ...content) {
  return createElement("section", { class: "card" }, createElement("h3", {}, title), ...content);
}

/**
 * Creates a scrollable container that can take the keyboard focus.
 * @param {string} label
 * @param {Child} content
 */
export function createScrollContainer(label, content) {
  return createElement("div", { class: "scroll-container", tabindex: 0, role: "group", "aria-label": label }, content);
}

/**
 * Makes each button in `list` a tab that shows the panel with the id `NAME-panel`.
 * @param {HTMLElement} list
 * @param {(name: string) => unknown} onShow
 * @returns {(name: string) => void} A function that selects a tab by name.
 */
export function setUpTabs(list, onShow) {
  const tabButtons = [...list.querySelectorAll("button")];
  /** Selects the tab `name` and hides the other panels. @param {string} name */
  function showTab(name) {
    for (const tab of tabButtons) {
      const isSelected = tab.name === name;
      tab.ariaSelected = String(isSelected);
      tab.tabIndex = isSelected ? 0 : -1;
      document.getElementById(`${tab.name}-panel`)?.toggleAttribute("hidden", !isSelected);
    }
    onShow(name);
  }
  tabButtons.forEach((tab, index) => {
    tab.addEventListener("click", () => showTab(tab.name));
    tab.addEventListener("keydown", (event) => {
      const nextIndex = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: -1 }[event.key];
      if (nextIndex === undefined) return;
      event.preventDefault();
      tabButtons.at(nextIndex % tabButtons.length)?.focus();
      tabButtons.at(nextIndex % tabButtons.length)?.click();
    });
  });
  return showTab;
}
