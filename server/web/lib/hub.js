// What the Hub routes say about a model's repo.
import { ApiError, apiUrl, encodePath, fetchJson } from "./api.js";
import { currentToken } from "./token.js";

/** @typedef {import("./types.js").Model} Model */
/** @typedef {import("./types.js").Revision} Revision */

/**
 * The revision from which transformers loads a model.
 * @typedef {object} Pretrained
 * @property {string} revision
 * @property {string} architecture the name of its class
 * @property {boolean} hasOwnCode
 */

/**
 * How clients of the Hub and of S3 reach a model.
 * @typedef {object} Repo
 * @property {string} name
 * @property {string} commit of the revision that holds the model as stored
 * @property {boolean} isMain whether that revision is `main`
 * @property {string[]} files of that revision
 * @property {Pretrained} [pretrained]
 * @property {string} [accessKey] for S3, if the daemon wants a token
 */

/** @param {string} repo @param {string[]} rest */
const repoUrl = (repo, ...rest) => apiUrl(encodePath(["hf/api/models", repo, ...rest].join("/")));

/**
 * Gives undefined in place of a revision or file that does not exist.
 * @param {string} url
 * @param {AbortSignal} signal
 */
async function fetchIfPresent(url, signal) {
  try {
    return await fetchJson(url, signal);
  } catch (error) {
    const absent = ["model_not_found", "file_not_found", "not_json"];
    if (error instanceof ApiError && absent.includes(error.code)) return undefined;
    throw error;
  }
}

/**
 * @param {string} repo
 * @param {AbortSignal} signal
 * @returns {Promise<import("./types.js").Refs>}
 */
export function fetchRefs(repo, signal) {
  return fetchJson(repoUrl(repo, "refs"), signal);
}

/**
 * The revisions that may show a model to transformers, the simplest first. One of several GGUFs is
 * named by the end of its file's name, or else by its folder.
 * @param {Model} model
 */
function candidates({ id, format, kind, repo_revision: commit }) {
  const computed = (/** @type {string} */ name) => (commit ? `${commit}:${name}` : name);
  if (kind?.startsWith("lora:")) return [computed("merged")];
  if (format !== "gguf") return [commit ?? "main"];
  const [file, folder] = id.split("/").reverse();
  const stem = file.replace(/(-\d+-of-\d+)?\.gguf$/, "");
  const endings = new Set([stem.split(/[-. ]/).at(-1), stem, folder]);
  return ["bf16", ...[...endings].filter(Boolean).map((ending) => `bf16-${ending}`)].map(computed);
}

/**
 * The daemon says which model is behind each revision, so no line loads a neighbour by mistake.
 * @param {Model} model
 * @param {string} repo
 * @param {AbortSignal} signal
 * @returns {Promise<Pretrained | undefined>}
 */
async function findPretrained(model, repo, signal) {
  for (const revision of candidates(model)) {
    /** @type {Revision | undefined} */
    const found = await fetchIfPresent(repoUrl(repo, "revision", revision), signal);
    if (!found || (found.tensord.lora ?? found.tensord.model)?.id !== model.id) continue;
    const url = apiUrl(encodePath(`hf/${repo}/resolve/${found.sha}/config.json`));
    const config = await fetchIfPresent(url, signal);
    if (!config?.model_type) return undefined;
    const architecture = String(config.architectures?.[0] ?? "");
    return { revision, architecture, hasOwnCode: Boolean(config.auto_map) };
  }
  return undefined;
}

/**
 * @param {Model} model
 * @param {string} name
 * @param {AbortSignal} signal
 * @returns {Promise<Repo>}
 */
export async function fetchRepo(model, name, signal) {
  const commit = model.repo_revision;
  /** @type {[Revision, Pretrained | undefined, {name: string} | undefined]} */
  const [stored, pretrained, user] = await Promise.all([
    fetchJson(repoUrl(name, "revision", commit ?? "main"), signal),
    findPretrained(model, name, signal),
    currentToken() ? fetchJson(apiUrl("hf/api/whoami-v2"), signal) : undefined,
  ]);
  const files = stored.siblings.map(({ rfilename }) => rfilename);
  return { name, commit: stored.sha, isMain: !commit, files, pretrained, accessKey: user?.name };
}
