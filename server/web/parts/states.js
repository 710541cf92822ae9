// What a part of the page shows while it waits, when it fails, and when it has nothing.
import { ApiError } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";

/** @typedef {import("../lib/dom.js").Child} Child */

/** @type {Record<string, string | undefined>} */
const HEADINGS = {
  model_changed: "This model has changed on disk",
  model_not_found: "No such model",
  tensor_not_found: "No such tensor",
  ambiguous_alias: "That name fits several models",
  invalid_model: "This model cannot be read",
  unauthorized: "A token is needed",
  unreachable: "The server does not answer",
};

/** @param {string} heading @param {Child[]} advice */
export function empty(heading, ...advice) {
  return h("div", { class: "empty" }, h("strong", {}, heading), h("p", {}, ...advice));
}

/** @param {unknown} error @param {() => void} [retry] */
export function failure(error, retry) {
  const { code, message } =
    error instanceof ApiError ? error : { code: "", message: String(error) };
  if (!code) console.error(error);
  const stale = code === "model_changed" || code === "model_not_found";
  const action = stale ? () => location.reload() : retry;
  return h(
    "div",
    { class: "note bad failure", role: "alert" },
    h(
      "div",
      {},
      h("strong", {}, HEADINGS[code] ?? "That did not work"),
      " ",
      h("code", {}, code),
      h("p", {}, message),
    ),
    action && h("button", { onclick: action }, stale ? "Reload" : "Try again"),
  );
}

/**
 * An element that says what it waits for, and then holds the result or the error.
 * @param {string} waiting
 * @param {AbortSignal} signal
 * @param {(say: (progress: string) => void) => Promise<Child | Child[]>} make
 */
export function loaded(waiting, signal, make) {
  const box = h("div", { class: "loaded" });
  const attempt = async () => {
    const status = h("p", { class: "waiting", role: "status" }, waiting);
    fill(box, status);
    try {
      const result = await make((progress) => fill(status, progress));
      if (!signal.aborted) fill(box, result);
    } catch (error) {
      if (!signal.aborted) fill(box, failure(error, attempt));
    }
  };
  attempt();
  return box;
}
