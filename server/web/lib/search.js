// What a search box means: every word occurs, in any order and letter case. "*" parts words too.

/** @param {string | undefined} query */
export const wordsOf = (query) => (query ?? "").split(/[\s*]+/).filter(Boolean);

/**
 * @template T
 * @param {T[]} items
 * @param {string | undefined} query
 * @param {(item: T) => string} textOf
 */
export function search(items, query, textOf) {
  const words = wordsOf(query?.toLowerCase());
  if (!words.length) return items;
  return items.filter((item) => {
    const text = textOf(item).toLowerCase();
    return words.every((word) => text.includes(word));
  });
}

/** @param {string} text @param {string[]} words */
function holdsInOrder(text, words) {
  let from = 0;
  return words.every((word) => {
    const at = text.indexOf(word, from);
    from = at + word.length;
    return at >= 0;
  });
}

/** @param {string} text */
export const escapeGlob = (text) => text.replace(/[*?[\]\\]/g, "\\$&");

/**
 * A value for the API's `match` that picks the same names as a search did, if there is one.
 * @param {string | undefined} query
 * @param {string[]} names all of them
 * @param {number} found how many the search found
 */
export function globFor(query, names, found) {
  const words = wordsOf(query);
  if (!words.length) return undefined;
  const glob = `*${words.map(escapeGlob).join("*")}*`;
  if (names.filter((name) => holdsInOrder(name, words)).length === found) return glob;
  const lower = wordsOf(query?.toLowerCase());
  if (names.filter((name) => holdsInOrder(name.toLowerCase(), lower)).length !== found)
    return undefined;
  return glob.replace(/[a-z]/gi, (c) => `[${c.toLowerCase()}${c.toUpperCase()}]`);
}
