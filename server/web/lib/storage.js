// Settings kept in the browser. Where it forbids storage, they last until the page is left.

/** @param {"localStorage" | "sessionStorage"} area @param {string} name */
export function stored(area, name) {
  const key = `tensord ${location.pathname} ${name}`; // one proxy may front several daemons
  /** @type {Storage | undefined} */
  let storage;
  try {
    storage = window[area];
  } catch {
    storage = undefined;
  }
  let value = storage?.getItem(key) ?? "";
  return {
    get: () => value,
    /** @param {string} text empty to forget */
    set(text) {
      value = text;
      if (text) storage?.setItem(key, text);
      else storage?.removeItem(key);
    },
  };
}
