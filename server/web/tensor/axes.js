// For a tensor of more than two axes: which two are on screen, and where the others stand.
import { h } from "../lib/dom.js";
import { clamp } from "./region.js";

/** @typedef {import("./region.js").Region} Region */

/** @param {number[]} shape @param {() => Region} current @param {(region: Region) => void} visit */
export function axisControls(shape, current, visit) {
  const axes = [...shape.keys()].filter((axis) => shape[axis] > 1);
  const planes = axes.flatMap((down) =>
    axes.filter((across) => across > down).map((across) => [down, across]),
  );
  /** @type {HTMLSelectElement} */
  const select = h(
    "select",
    {
      "aria-label": "Axes on screen",
      onchange: () => visit(current().whole(planes[select.selectedIndex])),
    },
    planes.map(([down, across]) =>
      h(
        "option",
        { value: `${down},${across}` },
        `Axes ${down} and ${across} (${shape[down]} × ${shape[across]})`,
      ),
    ),
  );
  const steppers = axes.map((axis) => {
    const oninput = () => {
      if (!Number.isInteger(input.valueAsNumber)) return;
      const index = current().centre;
      index[axis] = clamp(input.valueAsNumber, 0, shape[axis] - 1);
      visit(current().around(index));
    };
    const input = h("input", { type: "number", min: 0, max: shape[axis] - 1, oninput });
    return {
      axis,
      input,
      label: h("label", { class: "dim" }, `Axis ${axis} at `, input, ` of ${shape[axis]}`),
    };
  });
  const element = h(
    "div",
    { class: "toolbar axes" },
    select,
    steppers.map(({ label }) => label),
  );

  function update() {
    const { plane, corner } = current();
    select.value = plane.join(",");
    select.hidden = planes.length < 2;
    for (const { axis, input, label } of steppers) {
      label.hidden = plane.includes(axis);
      input.valueAsNumber = corner[axis];
    }
    element.hidden = steppers.every(({ label }) => label.hidden);
  }
  return { element, update };
}
