// Shows the view that the address names.
import { $, h } from "./lib/dom.js";
import { visible } from "./lib/format.js";
import { follow } from "./lib/route.js";
import { offerThemes } from "./lib/theme.js";
import { offerToForget } from "./lib/token.js";
import { modelView } from "./views/model.js";
import { modelsView } from "./views/models.js";

const forever = new AbortController().signal;

offerThemes($("#theme"));
offerToForget($("#forget"));

follow(["model"], forever, ({ model }, signal) => {
  const trail = model
    ? [h("a", { href: "#" }, "Models"), h("h1", {}, visible(model))]
    : [h("h1", {}, "Models")];
  $("#place").replaceChildren(...trail);
  $("main").replaceChildren(model ? modelView(model, signal) : modelsView(signal));
  $("main").focus({ preventScroll: true });
  scrollTo(0, 0);
});

follow(["model", "tab", "tensor"], forever, ({ model, tab, tensor }) => {
  document.title = [tensor ?? tab, model, "tensord"].filter(Boolean).join(" · ");
});

addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (
    event.key !== "/" ||
    event.target instanceof HTMLInputElement ||
    !(search instanceof HTMLInputElement)
  )
    return;
  event.preventDefault();
  search.focus();
  search.select();
});
