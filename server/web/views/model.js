// One model: what it is, and tabs for the rest.
import { ApiError, apiUrl, fetchJson, modelPath } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { bytes, parameters, plural } from "../lib/format.js";
import { follow, href } from "../lib/route.js";
import { fileList } from "../overview/overview.js";
import { commands } from "../parts/commands.js";
import { failure, loaded } from "../parts/states.js";
import { kindBadge } from "../parts/widgets.js";
import { diffView } from "./diff.js";
import { fitView } from "./fit.js";
import { metadataView } from "./metadata.js";
import { tensorsView } from "./tensors.js";

/** @typedef {import("../lib/types.js").Model} Model */

const TABS = [
  { key: undefined, title: "Tensors", view: tensorsView },
  { key: "metadata", title: "Metadata", view: metadataView },
  { key: "diff", title: "Diff", view: diffView },
  { key: "fit", title: "Fit", view: fitView },
];

/** @param {string} name as the route has it @param {Model} model @param {AbortSignal} parent */
function tabs(name, model, parent) {
  const links = TABS.map(({ key, title }) =>
    h("a", { href: href({ model: name, tab: key }) }, title),
  );
  const content = h("div");
  follow(["tab"], parent, ({ tab }, signal) => {
    const open = TABS.find(({ key }) => key === tab) ?? TABS[0];
    TABS.forEach((each, i) => {
      links[i].setAttribute("aria-current", each === open ? "page" : "false");
      links[i].hidden = each.key === "fit" && each !== open && !model.kind?.startsWith("lora:");
    });
    fill(content, open.view(model, signal));
  });
  const sizes = [
    model.format,
    plural(model.tensor_count, "tensor"),
    plural(model.parameters, "parameter", parameters),
    bytes(model.bytes),
  ];
  const summary = h("p", { class: "dim" }, kindBadge(model), ` ${sizes.join(" · ")}`);
  return [
    h(
      "div",
      { class: "model-bar" },
      h("nav", { class: "tabs", "aria-label": "Views" }, links),
      summary,
    ),
    content,
  ];
}

/** @param {string} name an id or an alias @param {AbortSignal} signal */
export function modelView(name, signal) {
  return loaded("Opening the model…", signal, async () => {
    /** @type {Model} */
    const model = await fetchJson(apiUrl(modelPath(name)), signal);
    if (!model.error) return tabs(name, model, signal);
    const fault = failure(new ApiError(model.error), () => location.reload());
    return h(
      "div",
      { class: "page" },
      fault,
      fileList(model),
      commands({ name: "model", url: apiUrl(modelPath(model.id)) }),
    );
  });
}
