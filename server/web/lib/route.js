// The address after "#" is the page's state, written like a query: #model=gpt2&tensor=wte.weight

/** @typedef {Record<string, string | undefined>} Route */

const changes = new EventTarget();
const announce = () => changes.dispatchEvent(new Event("change"));
addEventListener("hashchange", announce);

/** @returns {Route} */
export function currentRoute() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

/** @param {Route} route */
export function href(route) {
  const query = new URLSearchParams();
  for (const [key, value] of Object.entries(route)) if (value !== undefined) query.set(key, value);
  return `#${query}`.replace(/%2F|%3A|%2C/g, decodeURIComponent);
}

/**
 * Changes part of the route, as a step that Back undoes.
 * @param {Route} change
 */
export function go(change) {
  const target = href({ ...currentRoute(), ...change });
  if (target !== href(currentRoute())) history.pushState(null, "", target);
  announce();
}

/**
 * The same for small changes, such as a typed letter, that are not worth a step.
 * @param {Route} change
 */
export function amend(change) {
  history.replaceState(null, "", href({ ...currentRoute(), ...change }));
  announce();
}

/**
 * Calls `show` now, and again whenever one of the keys changes, until `parent` is aborted. Each
 * call's signal is aborted before the next, so no answer for an earlier route reaches the screen.
 * @param {string[]} keys
 * @param {AbortSignal} parent
 * @param {(route: Route, signal: AbortSignal) => void} show
 */
export function follow(keys, parent, show) {
  if (parent.aborted) return;
  let shown = "";
  let call = new AbortController();
  const check = () => {
    const route = currentRoute();
    const wanted = JSON.stringify(keys.map((key) => route[key]));
    if (wanted === shown) return;
    shown = wanted;
    call.abort();
    call = new AbortController();
    show(route, call.signal);
  };
  parent.addEventListener("abort", () => call.abort());
  changes.addEventListener("change", check, { signal: parent });
  check();
}
