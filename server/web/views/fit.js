// Whether a LoRA attaches to a chosen base.
import { apiUrl, fetchJson, modelPath, pinnedUrl } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { commands } from "../parts/commands.js";
import { withOtherModel } from "../parts/picker.js";
import { loaded } from "../parts/states.js";
import { facts, meter } from "../parts/widgets.js";

/** @typedef {import("../lib/types.js").Model} Model */

/** @param {Model} model @param {string} base @param {AbortSignal} signal */
async function verdict(model, base, signal) {
  /** @type {import("../lib/types.js").Fit} */
  const fit = await fetchJson(pinnedUrl(model, ["compatible"], { base }), signal);
  const [mood, heading] =
    fit.compatible === null
      ? ["", "Cannot tell"]
      : fit.compatible
        ? ["good", "It fits"]
        : ["bad", "It does not fit"];
  const counted = (/** @type {number | null} */ n) => n !== null && count(n);
  const card = h(
    "div",
    { class: `note verdict ${mood}`, role: "status" },
    h("strong", {}, heading),
    h("p", {}, fit.why),
    fit.targets !== null && meter(Number(fit.matched) / fit.targets),
    facts([
      ["Modules", counted(fit.targets)],
      ["Attach", counted(fit.matched)],
      ["Wrong shape", counted(fit.wrong_shape)],
      ["Absent from the base", counted(fit.absent)],
      ["Skipped", counted(fit.skipped)],
    ]),
  );
  return [
    card,
    commands({ name: "fit", url: apiUrl(modelPath(model.id, "compatible"), { base }) }),
  ];
}

/** @param {Model} model @param {AbortSignal} parent */
export function fitView(model, parent) {
  const family = model.kind?.replace("lora:", "");
  /** @type {import("../parts/picker.js").Choice} */
  const choice = {
    key: "base",
    label: "Fit against",
    likelihood: ({ kind }) =>
      kind?.startsWith("lora:") ? -1 : Number(kind?.replace("-checkpoint", "") === family),
    show: (id, signal) => loaded("Matching modules…", signal, () => verdict(model, id, signal)),
  };
  return withOtherModel(model, choice, parent);
}
