// The lines that load a model, and the revisions of its repo.
import { fill, h } from "../lib/dom.js";
import { count, naturally, visible } from "../lib/format.js";
import { fetchRefs, fetchRepo } from "../lib/hub.js";
import { repoLines } from "../lib/load_lines.js";
import { href } from "../lib/route.js";
import { currentToken } from "../lib/token.js";
import { copyableLines } from "../parts/commands.js";
import { loaded } from "../parts/states.js";
import { section } from "../parts/widgets.js";

/** @typedef {import("../lib/types.js").Model} Model */
/** @typedef {import("../lib/types.js").Ref & {sort: string}} Ref */

const COMPUTED = /^((f32|f16|bf16)(-.+)?|merged)$/;
const LLAMA_CPP_TOKEN = /^hf_[A-Za-z0-9]{34,253}$/;
const FIRST_REVISIONS = 12;

/** @param {Model} model @param {Node} clientLines @param {AbortSignal} signal */
export function loadSection(model, clientLines, signal) {
  const { repo } = model;
  const more =
    repo &&
    loaded("Reading the repo…", signal, async () => {
      const lines = repoLines(model, await fetchRepo(model, repo, signal));
      const unusable =
        lines["llama.cpp"] && currentToken() && !LLAMA_CPP_TOKEN.test(currentToken());
      const advice =
        "llama.cpp will not send your token. " +
        "It needs one that is hf_ and then 34 or more letters and digits.";
      return [...copyableLines(lines), unusable && h("p", { class: "note" }, advice)];
    });
  const token =
    currentToken() &&
    h("p", { class: "dim" }, "These lines read your token from the environment variable TOKEN.");
  const made = section("Load it", token, clientLines, more);
  made.className = "load";
  return made;
}

/**
 * A ref to another snapshot links to that snapshot's models.
 * @param {Model} model
 * @param {Ref} ref
 * @param {string | undefined} main its commit
 */
function revisionRow({ repo, repo_revision }, { name, sort, targetCommit }, main) {
  const isShown = targetCommit === (repo_revision ?? main);
  const q = targetCommit === main ? `${repo}/` : `@${targetCommit}`;
  const label =
    isShown || sort === "computed" ? visible(name) : h("a", { href: href({ q }) }, visible(name));
  return h(
    "li",
    {},
    h("span", { class: "name" }, label),
    h("span", {}, isShown && h("span", { class: "badge known" }, "shown here")),
    h("span", { class: "dim" }, sort === "computed" ? "computed from main" : sort),
    h("code", { class: "dim commit" }, targetCommit),
  );
}

/** @param {Model} model @param {string} repo @param {AbortSignal} signal */
async function revisionList(model, repo, signal) {
  const { branches, tags } = await fetchRefs(repo, signal);
  /** @type {Ref[]} */
  const refs = [
    ...branches.map((ref) => ({ ...ref, sort: COMPUTED.test(ref.name) ? "computed" : "branch" })),
    ...tags.map((ref) => ({ ...ref, sort: "tag" })),
  ];
  const rank = (/** @type {Ref} */ { name, sort }) =>
    name === "main" ? 0 : sort === "computed" ? 1 : 2;
  refs.sort((a, b) => rank(a) - rank(b) || naturally(a.name, b.name));
  const main = branches.find(({ name }) => name === "main")?.targetCommit;
  const rows = (/** @type {Ref[]} */ some) => some.map((ref) => revisionRow(model, ref, main));
  const list = h("ul", { class: "revisions" }, rows(refs.slice(0, FIRST_REVISIONS)));
  const showAll = () => {
    fill(list, rows(refs));
    more.remove();
  };
  const more = h("button", { class: "quiet", onclick: showAll }, `Show all ${count(refs.length)}`);
  return [list, refs.length > FIRST_REVISIONS && more];
}

/** @param {Model} model @param {AbortSignal} signal */
export function revisionsSection(model, signal) {
  const { repo } = model;
  return (
    repo &&
    section(
      "Revisions of the repo",
      loaded("Listing revisions…", signal, () => revisionList(model, repo, signal)),
    )
  );
}
