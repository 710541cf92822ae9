// A model's tensors as a tree, beside the chosen one.
import { ApiError, fetchJson, pinnedUrl } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count, plural, visible } from "../lib/format.js";
import { currentRoute, follow, go, href } from "../lib/route.js";
import { globFor, search } from "../lib/search.js";
import { findTensor } from "../lib/tree.js";
import { overview, overviewCommands } from "../overview/overview.js";
import { commands } from "../parts/commands.js";
import { empty, failure, loaded } from "../parts/states.js";
import { TreeList } from "../parts/tree_list.js";
import { searchBox } from "../parts/widgets.js";
import { tensorPane } from "../tensor/pane.js";

/** @typedef {import("../lib/types.js").Model} Model */
/** @typedef {import("../lib/types.js").Tensor} Tensor */

const TENSORS_PER_REQUEST = 25000;

/**
 * The last list, for coming back from another tab.
 * @type {{url: string, tensors: Tensor[]} | undefined}
 */
let kept;

/** @param {Model} model @param {AbortSignal} signal @param {(progress: string) => void} say */
async function fetchTensors(model, signal, say) {
  const url = pinnedUrl(model, ["tensors"]);
  if (kept?.url === url) return kept.tensors;
  /** @type {Tensor[]} */
  let tensors = [];
  for (let after; after !== null; ) {
    /** @type {{tensors: Tensor[], next: string | null}} */
    const page = await fetchJson(
      pinnedUrl(model, ["tensors"], { limit: TENSORS_PER_REQUEST, after }),
      signal,
    );
    tensors = tensors.concat(page.tensors);
    after = page.next;
    say(`Listing tensors: ${count(tensors.length)} of ${count(model.tensor_count)}…`);
  }
  kept = { url, tensors };
  return tensors;
}

/** @param {Model} model @param {Tensor[]} tensors @param {AbortSignal} parent */
function browser(model, tensors, parent) {
  /** @param {string | undefined} tensor */
  const routeTo = (tensor) => ({ ...currentRoute(), tensor, slice: undefined, at: undefined });
  const tree = new TreeList((tensor) => href(routeTo(tensor.name)), parent);
  const tally = h("span", { class: "dim", role: "status" });
  const nothing = empty("No tensor matches", "Every word must occur in its name or dtype.");
  const box = searchBox("Search tensors", parent);
  box.addEventListener("keydown", (event) => {
    if (event.key !== "ArrowDown" && event.key !== "Enter") return;
    event.preventDefault();
    tree.element.focus();
  });
  const tools = h(
    "div",
    { class: "toolbar tally" },
    tally,
    h("button", { class: "quiet", onclick: () => tree.openAll(true) }, "Expand all"),
    h("button", { class: "quiet", onclick: () => tree.openAll(false) }, "Collapse all"),
  );
  const pane = h("div", { class: "pane" });
  const split = h(
    "div",
    { class: "split" },
    h("div", { class: "side" }, box, tools, nothing, tree.element),
    pane,
  );

  function close() {
    go(routeTo(undefined));
    tree.element.focus();
  }

  let found = tensors;
  follow(["q"], parent, ({ q }) => {
    found = search(tensors, q, (tensor) => `${tensor.name} ${tensor.dtype}`);
    fill(
      tally,
      found.length < tensors.length && `${count(found.length)} of `,
      plural(tensors.length, "tensor"),
    );
    nothing.hidden = found.length > 0;
    tree.show(found, found !== tensors);
  });

  follow(["tensor"], parent, ({ tensor: name }, signal) => {
    const tensor = name === undefined ? undefined : findTensor(tensors, name);
    split.classList.toggle("chosen", name !== undefined);
    tree.select(tensor);
    for (const scroller of [pane, window]) scroller.scrollTo(0, 0);
    if (name === undefined) {
      const lines = h("div");
      follow(["q"], signal, ({ q }) => {
        fill(
          lines,
          commands(
            ...overviewCommands(
              model,
              globFor(
                q,
                tensors.map(({ name }) => name),
                found.length,
              ),
            ),
          ),
        );
      });
      fill(pane, overview(model, tensors, signal), lines);
      return;
    }
    const back = h("button", { class: "back", onclick: close }, "‹ Overview");
    const missing = {
      code: "tensor_not_found",
      message: `This model has no tensor named ${visible(name)}.`,
    };
    fill(pane, back, tensor ? tensorPane(model, tensor, signal) : failure(new ApiError(missing)));
  });
  return split;
}

/** @param {Model} model @param {AbortSignal} signal */
export function tensorsView(model, signal) {
  return loaded("Listing tensors…", signal, async (say) =>
    browser(model, await fetchTensors(model, signal, say), signal),
  );
}
