// Stats as figures and a histogram.
import { fill, h, place } from "../lib/dom.js";
import { count, exact, figure, plural, toNumber } from "../lib/format.js";
import { stored } from "../lib/storage.js";
import { facts } from "../parts/widgets.js";

/** @typedef {import("../lib/types.js").Stats} Stats */

const linear = stored("localStorage", "linear histogram");

/** @param {Stats["histogram"]} histogram */
function histogram({ edges, counts }) {
  const most = Math.max(...counts);
  const bars = counts.map(() => h("i"));
  const detail = h("output");
  const describe = (/** @type {number} */ i) =>
    `${plural(counts[i], "value")} from ${figure(edges[i])} to ${figure(edges[i + 1])}`;
  const bins = bars.map((bar, i) =>
    h(
      "span",
      {
        class: toNumber(edges[i + 1]) <= 0 && "negative",
        onpointerenter: () => fill(detail, describe(i)),
      },
      bar,
    ),
  );

  const log = h("input", { type: "checkbox", checked: !linear.get() });
  const resize = () => {
    const scale = log.checked ? Math.log1p : Number;
    bars.forEach(
      (bar, i) => (place(bar, { height: scale(counts[i]) / scale(most) }).hidden = !counts[i]),
    );
  };
  log.addEventListener("change", () => {
    linear.set(log.checked ? "" : "yes");
    resize();
  });
  resize();
  const label = `Histogram. The fullest bin has ${describe(counts.indexOf(most))}.`;
  return h(
    "div",
    { class: "histogram" },
    h("div", { class: "ends dim" }, detail, h("label", {}, log, " log counts")),
    h(
      "div",
      { class: "bins", role: "img", "aria-label": label, onpointerleave: () => fill(detail) },
      bins,
    ),
    h(
      "div",
      { class: "ends dim" },
      [0, counts.length / 2, counts.length].map((i) => h("span", {}, figure(edges[i]))),
    ),
  );
}

/** @param {Stats} stats */
export function statsPanel(stats) {
  const real = (/** @type {import("../lib/types.js").Figure} */ value) =>
    h("span", { title: value !== null && exact(toNumber(value)) }, figure(value, 5));
  const odd = (/** @type {number} */ n) => h("span", { class: n > 0 && "badge bad" }, count(n));
  const figures = facts([
    ["Min", real(stats.min)],
    ["Max", real(stats.max)],
    ["Mean", real(stats.mean)],
    ["Std", real(stats.std)],
    ["Values", count(stats.count)],
    ["Zeros", count(stats.zeros)],
    ["NaN", odd(stats.nan)],
    ["Infinite", odd(stats.inf)],
  ]);
  const chart = stats.histogram.counts.length
    ? histogram(stats.histogram)
    : h("p", { class: "dim" }, "No finite value, so no histogram.");
  const hash =
    stats.sha256 && h("p", { class: "dim hash" }, "SHA-256 ", h("code", {}, stats.sha256));
  return h("div", { class: "stats" }, h("div", {}, figures, hash), chart);
}
