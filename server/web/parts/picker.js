// Chooses a second model, for a diff or a fit.
import { fetchModels } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { olderSnapshots } from "../lib/folders.js";
import { bytes, count, visible } from "../lib/format.js";
import { currentRoute, follow, go, href } from "../lib/route.js";
import { search } from "../lib/search.js";
import { empty, loaded } from "./states.js";
import { dtypesOf, kindBadge, searchBox } from "./widgets.js";

/** @typedef {import("../lib/types.js").Summary} Summary */

const MOST_OFFERED = 30;

/**
 * @typedef {object} Choice
 * @property {string} key where the route keeps the chosen id
 * @property {string} label
 * @property {(other: Summary) => number} likelihood highest is offered first; negative, never
 * @property {(id: string, signal: AbortSignal) => Node} show
 */

/** @param {Summary} model @param {Choice} choice @param {AbortSignal} signal */
async function offer(model, { key, label, likelihood }, signal) {
  const models = await fetchModels(signal);
  const older = olderSnapshots(models);
  const isOldAndUnrelated = (/** @type {Summary} */ other) =>
    Number(older.has(other) && other.repo !== model.repo);
  const candidates = models
    .filter((other) => !other.error && other.id !== model.id && likelihood(other) >= 0)
    .sort((a, b) => isOldAndUnrelated(a) - isOldAndUnrelated(b) || likelihood(b) - likelihood(a));
  if (!candidates.length)
    return empty("No model to choose", "Add one to a served directory, then reload.");

  const list = h("div");
  follow(["q"], signal, ({ q }) => {
    const found = search(candidates, q, (other) => `${other.id} ${other.kind}`);
    const { model, tab } = currentRoute();
    const offers = found.slice(0, MOST_OFFERED).map((other) => {
      const link = h(
        "a",
        { href: href({ model, tab, [key]: other.id }) },
        h("span", { class: "name" }, visible(other.id)),
      );
      link.append(
        kindBadge(other),
        h("span", { class: "dim" }, `${dtypesOf(other)} · ${bytes(other.bytes)}`),
      );
      return h("li", {}, link);
    });
    const more = found.length - offers.length;
    fill(
      list,
      found.length
        ? h("ul", { class: "offers" }, offers)
        : empty("No model matches", "Try fewer words."),
      more > 0 && h("p", { class: "dim" }, `And ${count(more)} more; search to find them.`),
    );
  });
  const box = searchBox("Search models", signal);
  box.addEventListener(
    "keydown",
    (event) => event.key === "Enter" && list.querySelector("a")?.click(),
  );
  return [h("div", { class: "toolbar" }, h("h2", {}, label), box), list];
}

/**
 * Offers models until one is chosen, and then shows the result for it.
 * @param {Summary} model
 * @param {Choice} choice
 * @param {AbortSignal} parent
 */
export function withOtherModel(model, choice, parent) {
  const box = h("div", { class: "page" });
  const change = () =>
    go({
      [choice.key]: undefined,
      names: undefined,
      q: undefined,
      show: undefined,
      sort: undefined,
      page: undefined,
    });
  follow([choice.key], parent, ({ [choice.key]: id }, signal) => {
    if (!id)
      return void fill(
        box,
        loaded("Listing models…", signal, () => offer(model, choice, signal)),
      );
    const heading = h(
      "h2",
      {},
      `${choice.label} `,
      h("a", { href: href({ model: id }) }, visible(id)),
    );
    fill(
      box,
      h("div", { class: "toolbar" }, heading, h("button", { onclick: change }, "Change")),
      choice.show(id, signal),
    );
  });
  return box;
}
