// The curl and Python lines that fetch what is on screen.
import { isDots } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { pythonString, shellWord } from "../lib/quote.js";
import { stored } from "../lib/storage.js";
import { currentToken } from "../lib/token.js";

/**
 * @typedef {object} Command
 * @property {string} name what it fetches, as a Python variable
 * @property {string} url
 * @property {"npy" | "bin"} [file] the body's type, if it is not JSON
 */

const language = stored("localStorage", "language");

/** @param {Command} command */
function curl({ name, url, file }) {
  const words = [
    "curl",
    file && "-f",
    isDots(url) && "--path-as-is",
    currentToken() && '-H "Authorization: Bearer $TOKEN"',
    shellWord(url),
    file && `-o ${name}.${file}`,
  ];
  return words.filter(Boolean).join(" ");
}

/** @param {Command} command */
function python({ name, url, file }) {
  const needsToken = currentToken() !== "";
  const answer = needsToken ? "urlopen(Request(url, headers=auth))" : "urlopen(url)";
  const { modules, value } = {
    json: { modules: ["json"], value: `json.load(${answer})` },
    npy: { modules: ["io", "numpy"], value: `numpy.load(io.BytesIO(${answer}.read()))` },
    bin: { modules: [], value: `${answer}.read()` },
  }[file ?? "json"];
  const imports = [...modules, ...(needsToken ? ["os"] : [])].join(", ");
  const lines = [
    imports && `import ${imports}`,
    `from urllib.request import ${needsToken ? "Request, urlopen" : "urlopen"}`,
    needsToken && 'auth = {"Authorization": os.path.expandvars("Bearer $TOKEN")}',
    `url = ${pythonString(url)}`,
    `${name} = ${value}`,
  ];
  return lines.filter(Boolean).join("\n");
}

/** @param {string} name @param {string} text */
function line(name, text) {
  const words = text.split(/([ \n]+)/).map((part, i) => (i % 2 ? part : h("span", {}, part)));
  const code = h("code", { "data-name": name }, words);
  const copy = async () => {
    getSelection()?.selectAllChildren(code);
    // Plain HTTP beyond loopback has no clipboard API.
    const copied = await (navigator.clipboard?.writeText(text).then(
      () => true,
      () => false,
    ) ?? document.execCommand("copy"));
    fill(button, copied ? "Copied" : "Selected");
    setTimeout(() => fill(button, "Copy"), 1500);
  };
  const button = h(
    "button",
    { class: "quiet", title: `Copy the ${name} command`, onclick: copy },
    "Copy",
  );
  return h(
    "div",
    { class: "command" },
    h("span", { class: "dim" }, name),
    h("pre", {}, code),
    button,
  );
}

/** @param {Record<string, string | undefined>} texts by name; those without one are left out */
export function copyableLines(texts) {
  return Object.entries(texts).flatMap(([name, text]) => (text ? [line(name, text)] : []));
}

/** @param {Command[]} list */
export function commands(...list) {
  const lines = h("div");
  const choices = Object.entries({ curl, Python: python }).map(([name, write]) => {
    const choose = () => {
      language.set(name);
      for (const { button } of choices)
        button.setAttribute("aria-pressed", String(button.textContent === name));
      fill(
        lines,
        list.map((command) => line(command.name, write(command))),
      );
    };
    return { name, choose, button: h("button", { onclick: choose }, name) };
  });
  (choices.find(({ name }) => name === language.get()) ?? choices[0]).choose();
  const switcher = h(
    "div",
    { class: "choices" },
    choices.map(({ button }) => button),
  );
  return h(
    "section",
    { class: "commands" },
    h("div", { class: "toolbar" }, h("h3", {}, "Fetch this"), switcher),
    lines,
  );
}
