// Every model that the daemon serves.
import { apiUrl, fetchJson, fetchModels } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { bytes, count, naturally, parameters, plural, visible } from "../lib/format.js";
import { amend, follow, href } from "../lib/route.js";
import { globFor, search } from "../lib/search.js";
import { commands } from "../parts/commands.js";
import { empty, loaded } from "../parts/states.js";
import { table } from "../parts/table.js";
import { dtypesOf, kindBadge, searchBox } from "../parts/widgets.js";

/** @typedef {import("../lib/types.js").Summary} Summary */

/** @param {Summary} model */
const kindOf = (model) => model.kind ?? "broken";

/** @param {Summary} model */
const textOf = (model) =>
  [model.id, ...model.aliases, kindOf(model), model.format, ...Object.keys(model.dtypes)].join(" ");

/** @param {Summary} model */
function nameCell({ id, error, why }) {
  const link = h("a", { class: "name", href: href({ model: id }) }, visible(id));
  return [
    link,
    error ? h("p", { class: "cause" }, error.message) : h("p", { class: "why", title: why }, why),
  ];
}

/**
 * @param {"tensor_count" | "parameters" | "bytes"} key
 * @param {string} title
 * @param {(n: import("../lib/types.js").Whole) => string} write
 * @returns {import("../parts/table.js").Column<Summary>}
 */
function amount(key, title, write) {
  return {
    key,
    title,
    cell: (model) => !model.error && write(model[key]),
    number: (model) => Number(model[key]),
  };
}

/** @type {import("../parts/table.js").Column<Summary>[]} */
const COLUMNS = [
  { key: "id", title: "Model", cell: nameCell, text: (model) => model.id },
  { key: "kind", title: "Kind", cell: kindBadge, text: kindOf },
  {
    key: "format",
    title: "Format",
    cell: (model) => model.format,
    text: (model) => model.format ?? "",
  },
  { key: "dtypes", title: "Dtypes", cell: dtypesOf, text: dtypesOf },
  amount("tensor_count", "Tensors", count),
  amount("parameters", "Parameters", parameters),
  amount("bytes", "Size", bytes),
];

/** @param {Summary[]} models @param {AbortSignal} signal */
function kindFilter(models, signal) {
  /** @type {Map<string, number>} */
  const counts = new Map();
  for (const model of models) counts.set(kindOf(model), (counts.get(kindOf(model)) ?? 0) + 1);
  /** @type {HTMLSelectElement} */
  const select = h(
    "select",
    {
      "aria-label": "Kind",
      onchange: () => amend({ kind: select.value || undefined, page: undefined }),
    },
    h("option", { value: "" }, "All kinds"),
    [...counts]
      .sort(([a], [b]) => naturally(a, b))
      .map(([kind, n]) => h("option", { value: kind }, `${kind} (${count(n)})`)),
  );
  follow(["kind"], signal, ({ kind = "" }) => (select.value = kind));
  return select;
}

/** @param {Summary[]} models @param {Node} rescan @param {AbortSignal} parent */
function catalog(models, rescan, parent) {
  const totals = h("span", { class: "dim totals", role: "status" });
  const results = h("div");
  follow(["q", "kind"], parent, ({ q, kind }, signal) => {
    const ofKind = models.filter((model) => !kind || kindOf(model) === kind);
    const found = search(ofKind, q, textOf);
    const broken = found.filter((model) => model.error).length;
    const size = found.reduce((sum, model) => sum + Number(model.bytes), 0);
    const share = found.length < models.length && `${count(found.length)} of `;
    fill(
      totals,
      share,
      `${plural(models.length, "model")} · ${bytes(size)}`,
      broken > 0 && ` · ${count(broken)} broken`,
    );

    const match = globFor(
      q,
      ofKind.map((model) => model.id),
      found.length,
    );
    const nothing = models.length
      ? empty("No model matches", "The search covers ids, aliases, kinds, formats and dtypes.")
      : empty(
          "No models yet",
          "Put one in a served directory, or try ",
          h("code", {}, "tensord serve --demo"),
          ".",
        );
    fill(
      results,
      found.length ? table("models", COLUMNS, found, "id", signal) : nothing,
      commands({
        name: "models",
        url: apiUrl("models", { match, kind: kind === "broken" ? undefined : kind }),
      }),
    );
  });
  return [
    h(
      "div",
      { class: "toolbar" },
      searchBox("Search models", parent),
      kindFilter(models, parent),
      totals,
      rescan,
    ),
    results,
  ];
}

/** @param {AbortSignal} parent */
export function modelsView(parent) {
  const page = h("div", { class: "page" });
  let listing = new AbortController();
  parent.addEventListener("abort", () => listing.abort());

  /** @param {boolean} scanFirst */
  function list(scanFirst) {
    listing.abort();
    const { signal } = (listing = new AbortController());
    const content = loaded(scanFirst ? "Scanning…" : "Listing models…", signal, async () => {
      if (scanFirst) await fetchJson(apiUrl("rescan"), signal, { method: "POST" });
      return catalog(
        await fetchModels(signal),
        h("button", { onclick: () => list(true) }, "Rescan"),
        signal,
      );
    });
    fill(page, content);
  }
  list(false);
  return page;
}
