// Shows a tensor as a table. Only a window of at most 32 by 32 elements exists in the DOM, and the user can move it.
/** @import { Tensor } from "../tensor.js" */
import { setChildren, createElement } from "../dom.js";
import { formatCount } from "../format.js";
import { formatPosition, formatElement } from "../tensor.js";
import { createLabelledField, createScrollContainer } from "../widgets.js";

const [WINDOW_ROW_COUNT, WINDOW_COLUMN_COUNT] = [32, 32];
const VECTOR_COLUMN_COUNT = 8;

/**
 * Returns up to `maxLength` consecutive indices in [start, end).
 * @type {(start: number, maxLength: number, end: number) => number[]}
 */
const getIndexRange = (start, maxLength, end) =>
  Array.from({ length: Math.min(maxLength, end - start) }, (_, offset) => start + offset);

/**
 * Renders the table. A vector is wrapped into rows; higher ranks are flattened over all but the last axis.
 * @param {string} name
 * @param {Tensor} tensor
 */
export function renderValueTable(name, tensor) {
  const { shape, values } = tensor;
  if (!shape.length) return createElement("p", { class: "scalar" }, formatElement(tensor, 0));
  const isVector = shape.length === 1;
  const columnCount = isVector ? Math.min(VECTOR_COLUMN_COUNT, values.length) : shape[shape.length - 1];
  const rowCount = Math.ceil(values.length / columnCount);
  const windowOrigin = { row: 0, column: 0 };
  const table = createElement("table", { class: "values" });

  /** Renders the element at a flat index, or an empty cell past the end. @param {number} index */
  function renderCell(index) {
    if (index >= values.length) return createElement("td");
    return createElement(
      "td",
      { class: !Number.isFinite(Number(values[index])) && "non-finite" },
      formatElement(tensor, index),
    );
  }

  /** Renders the rows and columns that start at `windowOrigin`. */
  function renderWindow() {
    const visibleColumns = getIndexRange(windowOrigin.column, WINDOW_COLUMN_COUNT, columnCount);
    const head = visibleColumns.map((column) =>
      createElement("th", { scope: "col" }, `${isVector ? "+" : ""}${column}`),
    );
    const body = getIndexRange(windowOrigin.row, WINDOW_ROW_COUNT, rowCount).map((row) => {
      const label = isVector ? String(row * columnCount) : formatPosition(shape.slice(0, -1), row);
      return createElement(
        "tr",
        {},
        createElement("th", { scope: "row" }, label),
        visibleColumns.map((column) => renderCell(row * columnCount + column)),
      );
    });
    setChildren(
      table,
      createElement("thead", {}, createElement("tr", {}, createElement("td"), head)),
      createElement("tbody", {}, body),
    );
  }

  /**
   * Renders a field that moves the window along `axis`, to the entered value divided by `divisor`.
   * @type {(label: string, axis: "row" | "column", extent: number, divisor: number) => HTMLElement}
   */
  function renderOffsetField(label, axis, extent, divisor) {
    const offsetInput = createElement("input", { type: "number", min: 0, max: extent - 1, step: "any", value: 0 });
    offsetInput.addEventListener("input", () => {
      windowOrigin[axis] = Math.floor(Math.max(0, Math.min(extent - 1, offsetInput.valueAsNumber || 0)) / divisor);
      renderWindow();
    });
    return createElement(
      "span",
      { class: "offset-field" },
      createLabelledField(label, offsetInput),
      `of ${formatCount(extent)}`,
    );
  }

  renderWindow();
  const renderRowOffsetField = () =>
    isVector
      ? renderOffsetField("From element", "row", values.length, columnCount)
      : renderOffsetField("From row", "row", rowCount, 1);
  const offsetFields = [
    rowCount > WINDOW_ROW_COUNT && renderRowOffsetField(),
    columnCount > WINDOW_COLUMN_COUNT && renderOffsetField("From column", "column", columnCount, 1),
  ];
  return createElement(
    "div",
    {},
    createScrollContainer(`Values of ${name}`, table),
    offsetFields.some(Boolean) && createElement("div", { class: "toolbar" }, offsetFields),
  );
}
