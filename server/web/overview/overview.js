// A model at a glance, shown beside the tree until a tensor is chosen.
import { apiUrl, modelPath } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { bytes, count, plural, shape, visible } from "../lib/format.js";
import { clientLines } from "../lib/load_lines.js";
import { currentRoute, href } from "../lib/route.js";
import { copyableLines } from "../parts/commands.js";
import { facts, meter, section } from "../parts/widgets.js";
import { checkSection } from "./check.js";
import { downloadSection } from "./download.js";
import { loadSection, revisionsSection } from "./repo.js";

/** @typedef {import("../lib/types.js").Model} Model */
/** @typedef {import("../lib/types.js").Tensor} Tensor */
/** @typedef {{label: Node | string, detail?: string, size: number}} Share */

const LARGEST_TENSORS = 6;
const MOST_FILES = 200;

/** @param {Share[]} list @param {number} total */
function shares(list, total) {
  const row = (/** @type {Share} */ { label, detail, size }) =>
    h(
      "li",
      {},
      h("span", { class: "name" }, label),
      h("span", { class: "dim" }, detail),
      meter(size / total),
      h("span", {}, bytes(size)),
    );
  return h("ul", { class: "shares" }, list.map(row));
}

/** @param {Model} model */
export function fileList({ files }) {
  const all = files.map((file) => ({ label: visible(file.path), size: Number(file.bytes) }));
  const more =
    all.length > MOST_FILES &&
    h("p", { class: "dim" }, `And ${count(all.length - MOST_FILES)} more.`);
  return (
    all.length > 0 &&
    section(
      "Files",
      shares(
        all.slice(0, MOST_FILES),
        all.reduce((sum, { size }) => sum + size, 0),
      ),
      more,
    )
  );
}

/** @param {Model} model @param {Tensor[]} tensors @param {AbortSignal} signal */
export function overview(model, tensors, signal) {
  /** @type {Map<string, number>} */
  const sizes = new Map();
  for (const tensor of tensors)
    sizes.set(tensor.dtype, (sizes.get(tensor.dtype) ?? 0) + Number(tensor.bytes));
  const dtypes = [...sizes].map(([dtype, size]) => ({
    label: dtype,
    detail: plural(model.dtypes[dtype], "tensor"),
    size,
  }));
  const largest = [...tensors]
    .sort((a, b) => Number(b.bytes) - Number(a.bytes))
    .slice(0, LARGEST_TENSORS)
    .map((tensor) => ({
      label: h(
        "a",
        { href: href({ model: currentRoute().model, tensor: tensor.name }) },
        visible(tensor.name),
      ),
      detail: shape(tensor.shape),
      size: Number(tensor.bytes),
    }));
  const known = (/** @type {number | null | undefined} */ n) => (n ? count(n) : null);
  const figures = facts([
    ["Kind", model.kind],
    ["Layers", known(model.layers)],
    ["Width", known(model.width)],
    ["Vocabulary", known(model.vocabulary_size)],
    ["Parameters", count(model.parameters)],
  ]);
  const about = facts(
    [
      ["Repo", model.repo && h("span", { class: "name" }, visible(model.repo))],
      ["Id", visible(model.id)],
      ["Aliases", model.aliases.map(visible).join(", ")],
      ["Revision", h("code", {}, model.revision)],
      ["Why this kind", model.why],
    ],
    "pairs",
  );
  const lines = h("div");
  const showLines = (/** @type {import("../lib/load_lines.js").Form} */ form) =>
    fill(lines, copyableLines(clientLines(model, form)));
  return [
    ...model.warnings.map((warning) => h("p", { class: "note" }, warning)),
    section("About", figures, about),
    checkSection(model, tensors, signal),
    downloadSection(model, showLines, signal),
    loadSection(model, lines, signal),
    revisionsSection(model, signal),
    section(
      "Dtypes",
      shares(
        dtypes.sort((a, b) => b.size - a.size),
        Number(model.bytes),
      ),
    ),
    section("Largest tensors", shares(largest, Number(model.bytes))),
    fileList(model),
  ];
}

/**
 * @param {Model} model
 * @param {string | undefined} match
 * @returns {import("../parts/commands.js").Command[]}
 */
export function overviewCommands({ id }, match) {
  return [
    { name: "model", url: apiUrl(modelPath(id)) },
    { name: "tensors", url: apiUrl(modelPath(id, "tensors"), { match }) },
  ];
}
