// Downloads a model as one safetensors file. The browser writes it to disk as it arrives.
import { ApiError, fetchResponse, pinnedUrl } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { bytes } from "../lib/format.js";
import { localName } from "../lib/load_lines.js";
import { amend, follow } from "../lib/route.js";
import { currentToken } from "../lib/token.js";
import { loaded } from "../parts/states.js";
import { routeCheckbox, section } from "../parts/widgets.js";

/** @typedef {import("../lib/types.js").Model} Model */
/** @typedef {import("../lib/load_lines.js").Form} Form */

const DTYPES = ["bf16", "f16", "f32"];

/**
 * Asking for one byte gives the size, or the error that the download would end in.
 * @param {Model} model
 * @param {Form} form
 * @param {AbortSignal} signal
 */
async function sizeOf(model, form, signal) {
  const response = await fetchResponse(pinnedUrl(model, ["export"], form), signal, {
    headers: { Range: "bytes=0-0" },
  });
  await response.body?.cancel(); // a proxy may ignore the range, and send it all
  const { headers } = response;
  return Number(headers.get("Content-Range")?.split("/")[1] ?? headers.get("Content-Length"));
}

/**
 * A link cannot send a token, so with one the button posts it as a form. The link is used where it
 * can be, because browsers resume only those downloads.
 * @param {Model} model
 * @param {Form} form
 * @param {string} file
 */
function downloadButton(model, form, file) {
  if (!currentToken()) {
    const href = pinnedUrl(model, ["export"], form);
    return h("a", { class: "button primary", href, download: file }, "Download");
  }
  return h(
    "form",
    {
      method: "post",
      action: pinnedUrl(model, ["download", file], form),
      onformdata: (event) => event.formData.set("access_token", currentToken()),
    },
    h("button", { class: "primary" }, "Download"),
  );
}

/**
 * @param {Model} model
 * @param {(form: Form) => void} announce is told of each choice
 * @param {AbortSignal} parent
 */
export function downloadSection(model, announce, parent) {
  const stored = h("option", { value: "" }, "As stored");
  /** @type {HTMLSelectElement} */
  const select = h(
    "select",
    { "aria-label": "Dtype", onchange: () => amend({ dtype: select.value || undefined }) },
    stored,
    DTYPES.map((dtype) => h("option", { value: dtype }, dtype.toUpperCase())),
  );
  const offer = h("div", { class: "offer" });

  follow(["dtype", "names"], parent, (route, signal) => {
    const names = route.names === "transformers" ? route.names : undefined;
    /** @param {string | undefined} dtype @returns {Promise<Node[]>} */
    async function offerIn(dtype) {
      const form = { dtype, names };
      select.value = dtype ?? "";
      announce(form);
      try {
        const size = await sizeOf(model, form, signal);
        const file = `${localName(model)}${dtype ? `-${dtype}` : ""}.safetensors`;
        const what = h("span", { class: "dim" }, `${file} · ${bytes(size)}`);
        return [downloadButton(model, form, file), what];
      } catch (error) {
        if (dtype || !(error instanceof ApiError) || error.code !== "dtype_required") throw error;
        stored.disabled = true; // safetensors cannot hold ggml's blocks
        return offerIn(DTYPES[0]);
      }
    }
    const chosen = DTYPES.find((dtype) => dtype === route.dtype);
    fill(
      offer,
      loaded("Measuring…", signal, () => offerIn(chosen)),
    );
  });

  const renaming =
    model.format === "gguf" &&
    model.kind === "llm" &&
    routeCheckbox("Use the names of transformers", "names", "transformers", parent);
  return section("Download", h("div", { class: "toolbar download" }, select, renaming, offer));
}
