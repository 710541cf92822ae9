// The bearer token: asked for when the daemon wants one, and kept until the tab closes.
import { $, h } from "./dom.js";
import { stored } from "./storage.js";

const token = stored("sessionStorage", "token");
/** @type {Promise<boolean> | undefined} */
let asking;

export const currentToken = token.get;

/** @param {boolean} wasWrong @returns {Promise<boolean>} */
function showDialog(wasWrong) {
  const input = h("input", {
    type: "password",
    id: "token",
    required: true,
    autocomplete: "off",
    pattern: ".*\\S.*",
  });
  const form = h(
    "form",
    { method: "dialog" },
    h("h2", { id: "token-title" }, "This server needs a token"),
    h(
      "p",
      { class: "dim" },
      "It is the first word on a line of the daemon's ",
      h("code", {}, "--token-file"),
      ". Only this tab keeps it.",
    ),
    wasWrong && h("p", { class: "note bad", role: "alert" }, "That token was not accepted."),
    h("label", { for: "token" }, "Token"),
    h(
      "div",
      { class: "toolbar" },
      input,
      h("button", { class: "primary", value: "use" }, "Continue"),
    ),
  );
  const dialog = h("dialog", { "aria-labelledby": "token-title" }, form);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      token.set(dialog.returnValue ? input.value.trim() : "");
      $("#forget").hidden = !token.get();
      dialog.remove();
      asking = undefined;
      resolve(Boolean(token.get()));
    });
  });
}

/**
 * Requests that are refused together share one dialog.
 * @param {string} refused the token that was sent, if any
 * @returns {Promise<boolean>} whether there is a token to try
 */
export async function askForToken(refused) {
  if (token.get() !== refused) return true;
  return (asking ??= showDialog(refused !== ""));
}

/** @param {HTMLElement} button */
export function offerToForget(button) {
  button.hidden = !token.get();
  button.addEventListener("click", () => {
    token.set("");
    location.reload();
  });
}
