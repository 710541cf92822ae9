// Writes any text as one word of a shell command, or as a Python string.
// Hidden characters are escaped, because a terminal acts on them when the line is pasted.
import { HIDDEN } from "./format.js";

/** @param {number} code @param {number} digits */
const hex = (code, digits) => code.toString(16).padStart(digits, "0");

/** @param {string} text */
export function shellWord(text) {
  if (/^[\w/][\w@:.,/-]*$/.test(text)) return text;
  const asBytes = (/** @type {string} */ c) =>
    Array.from(new TextEncoder().encode(c), (byte) => `\\x${hex(byte, 2)}`).join("");
  return `'${text.replaceAll("'", "'\\''").replace(HIDDEN, (c) => `'$'${asBytes(c)}''`)}'`;
}

/** @param {string} text */
export function pythonString(text) {
  return JSON.stringify(text).replace(HIDDEN, (c) => `\\u${hex(c.charCodeAt(0), 4)}`);
}
