// Arranges models by the folders of their ids, and tells a cache's older snapshots apart.

/** @typedef {import("./types.js").Summary} Summary */

/**
 * A model, or a folder of several.
 * @typedef {object} Entry
 * @property {Summary[]} models
 * @property {string} path a model's id, or a folder's path with its last "/"
 * @property {string} label the part of the path below the entry above it
 * @property {number} depth
 * @property {Entry[]} [children] of a folder that is shown open
 */

/**
 * The models of a cache's other snapshots, for each repo whose main snapshot is listed too.
 * @param {Summary[]} models
 */
export function olderSnapshots(models) {
  const withMain = new Set(models.filter((model) => !model.repo_revision).map(({ repo }) => repo));
  return new Set(models.filter((model) => model.repo_revision && withMain.has(model.repo)));
}

/**
 * @param {Summary} model
 * @param {string} above the path that the label leaves out
 * @returns {Entry}
 */
export function entryOf(model, above, depth = 0) {
  return { models: [model], path: model.id, label: model.id.slice(above.length), depth };
}

/**
 * The deepest folder that holds all of these.
 * @param {Summary[]} models
 */
function commonFolder(models) {
  let path = models[0].id;
  const up = () => path.slice(0, path.slice(0, -1).lastIndexOf("/") + 1);
  path = up();
  for (const { id } of models) while (!id.startsWith(path)) path = up();
  return path;
}

/** @param {Summary[]} models @param {string} above @param {number} depth @returns {Entry[]} */
function entriesIn(models, above, depth) {
  /** @type {Map<string | Summary, Summary[]>} */
  const groups = new Map();
  for (const model of models) {
    const key = model.id.slice(0, model.id.indexOf("/", above.length) + 1) || model;
    if (!groups.get(key)?.push(model)) groups.set(key, [model]);
  }
  return Array.from(groups.values(), (group) => {
    if (group.length === 1) return entryOf(group[0], above, depth);
    const path = commonFolder(group);
    return { models: group, path, label: path.slice(above.length), depth };
  });
}

/**
 * The rows for the models below a folder, in the models' order. Folders are opened a level at a
 * time, the smallest first, while the rows fit. A folder that is the only row is always opened.
 * @param {Summary[]} models
 * @param {string} folder
 * @param {number} room how many rows should be shown
 */
export function byFolder(models, folder, room) {
  const top = entriesIn(models, folder, 0);
  let rows = top.length;
  for (let level = top; level.length; level = level.flatMap(({ children }) => children ?? [])) {
    const folders = level.filter((entry) => entry.models.length > 1);
    for (const entry of folders.sort((a, b) => a.models.length - b.models.length)) {
      const children = entriesIn(entry.models, entry.path, entry.depth + 1);
      if (rows > 1 && rows + children.length > room) continue;
      entry.children = children;
      rows += children.length;
    }
  }
  /** @type {(entry: Entry) => Entry[]} */
  const flatten = (entry) => [entry, ...(entry.children ?? []).flatMap(flatten)];
  return top.flatMap(flatten);
}
