// Makes elements. A string can only become a text node or an attribute's value, never markup.

/** @typedef {Node | string | null | undefined | false} Child */
/** @typedef {(event: any) => void} Listener */
/** @typedef {Record<string, string | number | boolean | null | undefined | Listener>} Attributes */

/**
 * An attribute whose value is a function, such as `onclick`, is a listener.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {(Child | Child[])[]} children
 */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
    else if (value !== false && value != null)
      element.setAttribute(name, value === true ? "" : String(value));
  }
  return fill(element, ...children);
}

/**
 * @template {Element} E
 * @param {E} element
 * @param {(Child | Child[])[]} children
 */
export function fill(element, ...children) {
  const fragment = new DocumentFragment();
  for (const child of children.flat()) if (child) fragment.append(child);
  element.replaceChildren(fragment);
  return element;
}

/**
 * Sets properties to fractions of the parent. The content policy forbids `style` attributes.
 * @template {HTMLElement} E
 * @param {E} element
 * @param {Record<string, number>} fractions
 */
export function place(element, fractions) {
  for (const [name, value] of Object.entries(fractions))
    element.style.setProperty(name, `${100 * value}%`);
  return element;
}

/**
 * An element of index.html.
 * @param {string} selector
 */
export function $(selector) {
  return /** @type {HTMLElement} */ (document.querySelector(selector));
}
