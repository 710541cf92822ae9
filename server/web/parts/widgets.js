// Small pieces that several views share.
import { h, place } from "../lib/dom.js";
import { amend, follow } from "../lib/route.js";

/** @typedef {import("../lib/dom.js").Child} Child */

/**
 * A box whose text is the route's `q`.
 * @param {string} label
 * @param {AbortSignal} signal
 */
export function searchBox(label, signal) {
  /** @type {HTMLInputElement} */
  const input = h("input", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    "aria-keyshortcuts": "/",
    spellcheck: "false",
    autocapitalize: "off",
    oninput: () => amend({ q: input.value || undefined, page: undefined }),
  });
  follow(["q"], signal, ({ q = "" }) => {
    if (input.value !== q) input.value = q;
  });
  return input;
}

/**
 * A box that is ticked while the route's `key` has this value.
 * @param {string} label
 * @param {string} key
 * @param {string} value
 * @param {AbortSignal} signal
 */
export function routeCheckbox(label, key, value, signal) {
  /** @type {HTMLInputElement} */
  const input = h("input", {
    type: "checkbox",
    name: key,
    onchange: () => amend({ [key]: input.checked ? value : undefined, page: undefined }),
  });
  follow([key], signal, (route) => (input.checked = route[key] === value));
  return h("label", { class: "check" }, input, label);
}

/**
 * Labelled values; those without a value are left out.
 * @param {[string, Child][]} pairs
 */
export function facts(pairs, layout = "facts") {
  const rows = pairs.map(
    ([label, value]) => value && h("div", {}, h("dt", {}, label), h("dd", {}, value)),
  );
  return h("dl", { class: layout }, rows);
}

/** @param {string} title @param {(Child | Child[])[]} content */
export function section(title, ...content) {
  return h("section", {}, h("h3", {}, title), ...content);
}

/** @param {number} fraction */
export function meter(fraction) {
  return h("span", { class: "meter" }, place(h("span"), { width: Math.min(1, fraction || 0) }));
}

/** @param {import("../lib/types.js").Summary} model */
export function kindBadge({ kind, error }) {
  return h(
    "span",
    { class: `badge ${error ? "bad" : kind === "unknown" ? "" : "known"}` },
    kind ?? "broken",
  );
}

/**
 * The commonest first.
 * @param {import("../lib/types.js").Summary} model
 */
export function dtypesOf({ dtypes }) {
  return Object.keys(dtypes)
    .sort((a, b) => dtypes[b] - dtypes[a])
    .join(" ");
}
