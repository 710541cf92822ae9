// How far each tensor is from another model's, with NaNs first and then the most changed.
import { apiUrl, fetchJson, modelPath, pinnedUrl } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count, figure, toNumber, visible } from "../lib/format.js";
import { amend, follow, href } from "../lib/route.js";
import { globFor, search } from "../lib/search.js";
import { commands } from "../parts/commands.js";
import { withOtherModel } from "../parts/picker.js";
import { empty, loaded } from "../parts/states.js";
import { table } from "../parts/table.js";
import { meter, routeCheckbox, searchBox } from "../parts/widgets.js";

/** @typedef {import("../lib/types.js").Model} Model */
/** @typedef {import("../lib/types.js").Summary} Summary */
/** @typedef {import("../lib/types.js").Distance} Distance */
/** @typedef {Pick<Distance, "name"> & Partial<Distance>} Row */
/** @typedef {import("../parts/table.js").Column<Row>} Column */

/**
 * A GGUF has no tensor of a translated name, so there is nothing to link to.
 * @param {Summary} model
 * @param {string | undefined} names
 * @returns {Column}
 */
function nameColumn({ id, format }, names) {
  const isLink = !names || format !== "gguf";
  const cell = (/** @type {Row} */ { name, error }) => [
    isLink
      ? h("a", { class: "name", href: href({ model: id, tensor: name }) }, visible(name))
      : h("span", { class: "name" }, visible(name)),
    error && h("p", { class: "cause" }, error.message),
  ];
  return { key: "name", title: "Tensor", cell, text: ({ name }) => name };
}

/**
 * A NaN or an infinity counts as further than any distance.
 * @param {Row} row
 * @param {import("../lib/types.js").Figure} [value]
 */
function rank({ nonfinite }, value) {
  return nonfinite ? Infinity : toNumber(value ?? 0);
}

/** @param {Distance[]} rows @returns {Column[]} */
function distanceColumns(rows) {
  const most = rows.reduce(
    (most, { rmse }) => (typeof rmse === "number" ? Math.max(most, rmse) : most),
    0,
  );
  return [
    {
      key: "rmse",
      title: "RMSE",
      cell: ({ rmse = null }) => [meter(toNumber(rmse) / most), figure(rmse)],
      number: (row) => rank(row, row.rmse),
    },
    {
      key: "max_abs",
      title: "Largest",
      cell: ({ max_abs = null }) => figure(max_abs),
      number: (row) => rank(row, row.max_abs),
    },
    {
      key: "cosine",
      title: "Cosine",
      cell: ({ cosine }) => (typeof cosine === "number" ? cosine.toFixed(6) : "–"),
      number: ({ cosine }) => Number(cosine ?? -2),
    },
    {
      key: "nonfinite",
      title: "NaN or inf",
      cell: ({ nonfinite }) =>
        nonfinite ? h("span", { class: "badge bad" }, count(nonfinite)) : null,
      number: ({ nonfinite }) => nonfinite ?? 0,
    },
  ];
}

/** @param {import("../lib/types.js").Diff} diff @param {Column} here @param {Column} there */
function groupsOf(diff, here, there) {
  const measured = [here, ...distanceColumns(diff.tensors)];
  const named = (/** @type {string[]} */ names) => names.map((name) => ({ name }));
  const isSame = (/** @type {Distance} */ row) => !row.error && !row.nonfinite && !row.max_abs;
  /** @type {{key: string, title: string, rows: Row[], columns: Column[]}[]} */
  const groups = [
    {
      key: "paired",
      title: "Paired",
      rows: diff.tensors.filter((row) => !row.error),
      columns: measured,
    },
    { key: "same", title: "Identical", rows: diff.tensors.filter(isSame), columns: [here] },
    {
      key: "nonfinite",
      title: "With NaN or inf",
      rows: diff.tensors.filter((row) => row.nonfinite),
      columns: measured,
    },
    {
      key: "failed",
      title: "Not decoded",
      rows: diff.tensors.filter((row) => row.error),
      columns: [here],
    },
    { key: "shape", title: "Shape differs", rows: named(diff.shape_differs), columns: [here] },
    { key: "here", title: "Only here", rows: named(diff.only_here), columns: [here] },
    { key: "there", title: "Only there", rows: named(diff.only_there), columns: [there] },
  ];
  return groups.filter(({ key, rows }) => rows.length || key === "paired");
}

/**
 * @param {Model} model
 * @param {string} against
 * @param {string | undefined} names
 * @param {AbortSignal} parent
 */
async function comparison(model, against, names, parent) {
  const [diff, other] = await Promise.all([
    fetchJson(pinnedUrl(model, ["diff"], { against, names }), parent),
    fetchJson(apiUrl(modelPath(against)), parent),
  ]);
  const groups = groupsOf(diff, nameColumn(model, names), nameColumn(other, names));
  const buttons = groups.map(({ key, title, rows }) =>
    h(
      "button",
      { onclick: () => amend({ show: key, sort: undefined, page: undefined }) },
      `${title} `,
      h("b", {}, count(rows.length)),
    ),
  );
  const results = h("div");
  follow(["show", "q"], parent, ({ show, q }, signal) => {
    const group = groups.find(({ key }) => key === show) ?? groups[0];
    buttons.forEach((button, i) =>
      button.setAttribute("aria-pressed", String(groups[i] === group)),
    );
    const found = search(group.rows, q, ({ name }) => name);
    const match = globFor(
      q,
      group.rows.map(({ name }) => name),
      found.length,
    );
    const nothing = group.rows.length
      ? empty("No tensor matches", "Try fewer words.")
      : empty(
          "Nothing to compare",
          "Tensors are paired by name and shape.",
          !names && " To compare a GGUF with its original, tick the box above.",
        );
    fill(
      results,
      found.length
        ? table("diff", group.columns, found, group.columns.length > 1 ? "-rmse" : "name", signal)
        : nothing,
      commands({
        name: "diff",
        url: apiUrl(modelPath(model.id, "diff"), { against, names, match }),
      }),
    );
  });
  return [
    h(
      "div",
      { class: "toolbar" },
      searchBox("Search tensors", parent),
      h("div", { class: "choices" }, buttons),
    ),
    results,
  ];
}

/** @param {Model} model @param {string} against @param {AbortSignal} parent */
function withNaming(model, against, parent) {
  const result = h("div");
  follow(["names"], parent, ({ names }, signal) => {
    const compare = () => comparison(model, against, names, signal);
    fill(
      result,
      loaded("Reading both models in full. Leaving this view stops it.", signal, compare),
    );
  });
  const box = routeCheckbox("Pair by the names of transformers", "names", "transformers", parent);
  return h("div", {}, h("div", { class: "toolbar" }, box), result);
}

/** @param {Model} model @param {AbortSignal} parent */
export function diffView(model, parent) {
  /** @type {import("../parts/picker.js").Choice} */
  const choice = {
    key: "against",
    label: "Compare with",
    likelihood: (other) =>
      4 * Number(other.parameters === model.parameters) +
      2 * Number(other.tensor_count === model.tensor_count) +
      Number(other.kind === model.kind),
    show: (id, signal) => withNaming(model, id, signal),
  };
  return withOtherModel(model, choice, parent);
}
