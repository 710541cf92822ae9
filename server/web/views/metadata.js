// A model's metadata: the common fields, then the file's own keys.
import { apiUrl, fetchJson, modelPath, pinnedUrl } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count, plural, visible } from "../lib/format.js";
import { printJson } from "../lib/json.js";
import { follow } from "../lib/route.js";
import { search } from "../lib/search.js";
import { commands } from "../parts/commands.js";
import { empty, loaded } from "../parts/states.js";
import { table } from "../parts/table.js";
import { facts, searchBox } from "../parts/widgets.js";

/** @typedef {import("../lib/types.js").Model} Model */

/**
 * @typedef {object} Entry
 * @property {string} key
 * @property {string} text
 * @property {number} [items] the length of a list that was shortened
 */

const PREVIEW_CHARACTERS = 300;
const MOST_CHARACTERS = 200000; // laying out more would stall the page

/** @param {unknown} value */
const textOf = (value) => (typeof value === "string" ? value : printJson(value));

/** @param {[string, any]} pair @returns {Entry} */
function entryOf([key, value]) {
  const shortened = Array.isArray(value?.head) && value.length > value.head.length;
  return shortened
    ? { key, text: textOf(value.head), items: value.length }
    : { key, text: textOf(value) };
}

/** @param {Model} model @param {Entry} entry @param {AbortSignal} signal */
function valueCell(model, { key, text, items }, signal) {
  if (!items && text.length <= PREVIEW_CHARACTERS) return h("div", { class: "value" }, text);
  const expand = () => {
    const whole = loaded("Reading…", signal, async () => {
      const all = items
        ? textOf(await fetchJson(pinnedUrl(model, ["metadata"], { key }), signal))
        : text;
      const cut = all.length > MOST_CHARACTERS && [
        h(
          "p",
          { class: "dim" },
          `These are the first ${count(MOST_CHARACTERS)} of ${count(all.length)} characters.`,
        ),
        commands({ name: "value", url: apiUrl(modelPath(model.id, "metadata"), { key }) }),
      ];
      return [
        h("div", { class: "value whole", tabindex: 0 }, all.slice(0, MOST_CHARACTERS)),
        ...(cut || []),
      ];
    });
    fill(cell, whole).focus();
  };
  const more = h(
    "button",
    { class: "quiet", onclick: expand },
    `Show all ${items ? plural(items, "item") : plural(text.length, "character")}`,
  );
  const cell = h(
    "div",
    { tabindex: -1 },
    h("div", { class: "value" }, `${text.slice(0, PREVIEW_CHARACTERS)}…`),
    more,
  );
  return cell;
}

/** @param {Model} model @param {AbortSignal} parent */
async function listing(model, parent) {
  /** @type {{common: Record<string, string | null>, raw: Record<string, unknown>}} */
  const { common, raw } = await fetchJson(pinnedUrl(model, ["metadata"]), parent);
  const entries = Object.entries(raw).map(entryOf);
  /** @type {import("../parts/table.js").Column<Entry>[]} */
  const columns = [
    {
      key: "key",
      title: "Key",
      cell: ({ key }) => h("span", { class: "name" }, visible(key)),
      text: ({ key }) => key,
    },
    { key: "text", title: "Value", cell: (entry) => valueCell(model, entry, parent) },
  ];
  const results = h("div");
  follow(["q"], parent, ({ q }, signal) => {
    const found = search(entries, q, ({ key, text }) => `${key} ${text}`);
    const nothing = entries.length
      ? empty("No key or value matches", "Try fewer words.")
      : empty("No metadata", "This model's files hold none.");
    fill(results, found.length ? table("metadata", columns, found, "key", signal) : nothing);
  });
  const tools = h(
    "div",
    { class: "toolbar" },
    searchBox("Search metadata", parent),
    h("span", { class: "dim" }, plural(entries.length, "key")),
  );
  return [
    facts(
      Object.entries(common).map(([key, text]) => [
        key[0].toUpperCase() + key.slice(1),
        text?.slice(0, PREVIEW_CHARACTERS),
      ]),
    ),
    entries.length > 0 && tools,
    results,
    commands({ name: "metadata", url: apiUrl(modelPath(model.id, "metadata")) }),
  ];
}

/** @param {Model} model @param {AbortSignal} signal */
export function metadataView(model, signal) {
  return h(
    "div",
    { class: "page" },
    loaded("Reading the metadata…", signal, () => listing(model, signal)),
  );
}
