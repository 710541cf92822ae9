// One tensor: how it is stored, its values, and their stats.
import { apiUrl, modelPath } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { bytes, count, exact, plural, shape, visible } from "../lib/format.js";
import { currentRoute, follow, href } from "../lib/route.js";
import { commands } from "../parts/commands.js";
import { empty, loaded } from "../parts/states.js";
import { facts, section } from "../parts/widgets.js";
import { HeatMap } from "./heatmap.js";
import { markedIndex, nonfiniteNote } from "./nonfinite.js";
import { Source } from "./source.js";
import { statsPanel } from "./stats.js";

/** @typedef {import("../lib/types.js").Tensor} Tensor */
/** @typedef {import("../lib/types.js").Stats} Stats */

/** Stats read every value. For more than this many, they wait to be asked for. */
const MOST_READ_UNASKED = 2 ** 28;

/** @param {Tensor} tensor */
function storage({ dtype, shape: sizes, bytes: size, block, quantization, file, offset }) {
  const weight = quantization?.scheme != null ? quantization : undefined;
  const link = (/** @type {string} */ name) => [
    h(
      "a",
      { href: href({ model: currentRoute().model, tensor: name }), title: name },
      visible(name.slice(name.lastIndexOf(".") + 1)),
    ),
    " ",
  ];
  return facts([
    ["Shape", shape(weight?.shape ?? sizes)],
    ["Dtype", weight ? `${weight.scheme}, ${plural(weight.bits, "bit")}` : dtype],
    ["Stored as", weight && `${shape(sizes)} ${dtype}`],
    ["Decoded with", weight && h("span", {}, ...weight.companions.map(link))],
    ["Blocks", block && `${plural(block.elements, "value")} in ${plural(block.bytes, "byte")}`],
    ["Size", bytes(size)],
    ["File", visible(file)],
    ["Offset", offset !== null && count(offset)],
  ]);
}

/** @param {number} elements @param {() => Promise<Stats>} read @param {AbortSignal} signal */
function statsBox(elements, read, signal) {
  const box = h("div", { class: "stats-box" });
  const start = () =>
    fill(
      box,
      loaded(`Reading ${plural(elements, "value")}…`, signal, async () => statsPanel(await read())),
    );
  if (elements <= MOST_READ_UNASKED) return start();
  const why = h(
    "span",
    { class: "dim" },
    `They read all ${count(elements)} values, and find the NaNs that the map steps over.`,
  );
  return fill(
    box,
    h("div", { class: "toolbar" }, h("button", { onclick: start }, "Compute stats"), why),
  );
}

/** @param {Source} source @param {AbortSignal} parent */
function explorer(source, parent) {
  const map = new HeatMap(source, parent);
  const note = h("div");
  const ofSlice = h("div", { class: "of-slice" });
  const lines = h("div");
  /** @type {number[] | undefined} */
  let firstNonfinite;

  const readWhole = async () => {
    const stats = await source.stats(undefined, parent);
    fill(note, nonfiniteNote(stats, map, parent));
    firstNonfinite = stats.first_nonfinite ?? undefined;
    if (firstNonfinite && map.region.contains(firstNonfinite)) map.plot.flag(firstNonfinite);
    return stats;
  };

  follow(["slice"], parent, (route, signal) => {
    map.show(route.slice ?? "", signal);
    map.plot.flag(firstNonfinite);
    const { region } = map;
    const slice = region.elements < source.elements ? region.slice() : undefined;
    const read = async () => {
      const stats = await source.stats(slice, signal);
      if (stats.first_nonfinite && !signal.aborted)
        map.plot.flag(region.indexOf(stats.first_nonfinite));
      return stats;
    };
    fill(
      ofSlice,
      slice &&
        source.fitsPath &&
        section(`Stats of [${slice}]`, statsBox(region.elements, read, signal)),
    );
    fill(lines, commands(...source.commands(slice)));
  });
  follow(["at"], parent, (route) => route.at && map.point(markedIndex(route)));

  const ofWhole = h(
    "div",
    { class: "of-whole" },
    section("Stats of the tensor", statsBox(source.elements, readWhole, parent)),
  );
  return [map.element, note, ofSlice, ofWhole, lines];
}

/** @param {Source} source @param {AbortSignal} signal */
function scalar(source, signal) {
  const value = loaded("Reading…", signal, async () => {
    const values = await source.values(undefined, signal);
    return h("output", { class: "scalar" }, exact(values[0], values instanceof Float32Array));
  });
  return [section("Value", value), commands(...source.commands(undefined))];
}

/**
 * @param {import("../lib/types.js").Model} model
 * @param {Tensor} tensor
 * @param {AbortSignal} signal
 */
function content(model, tensor, signal) {
  const source = new Source(model, tensor);
  const url = (/** @type {string} */ word) => apiUrl(modelPath(model.id, word, tensor.name));
  if (!source.elements)
    return [
      empty("No values", "One of its axes has size 0."),
      commands({ name: "info", url: url("info") }),
    ];
  if (tensor.convertible)
    return source.shape.length ? explorer(source, signal) : scalar(source, signal);
  const why =
    tensor.quantization?.scheme === null
      ? tensor.quantization.why
      : `tensord does not convert ${tensor.dtype} to real numbers.`;
  return [
    empty("Its values cannot be shown", why),
    commands(
      { name: "info", url: url("info") },
      { name: "stored", url: url("tensors"), file: "bin" },
    ),
  ];
}

/**
 * @param {import("../lib/types.js").Model} model
 * @param {Tensor} tensor
 * @param {AbortSignal} signal
 */
export function tensorPane(model, tensor, signal) {
  return [
    h("h2", { class: "name" }, visible(tensor.name)),
    storage(tensor),
    ...content(model, tensor, signal),
  ];
}
