// JSON whose 64-bit integers stay exact.

const LONG_INTEGER = /[:,[]\s*-?\d{16,}\s*[,\]}]|^-?\d{16,}\s*$/;

/**
 * An integer beyond 2^53 becomes a bigint. A browser that hides the source text has already rounded
 * it, and there it becomes a string that says so.
 * @param {string} _key
 * @param {unknown} value
 * @param {{source?: string}} [context]
 */
function keepExact(_key, value, context) {
  if (!Number.isInteger(value) || Number.isSafeInteger(value)) return value;
  if (!context?.source) return `≈${value}`;
  return /^-?\d+$/.test(context.source) ? BigInt(context.source) : value;
}

/** @param {string} text @returns {any} */
export function parseJson(text) {
  // A reviver is several times slower, and most answers need none.
  return JSON.parse(text, LONG_INTEGER.test(text) ? keepExact : undefined);
}

/** @param {unknown} value @param {number} [indent] */
export function printJson(value, indent) {
  const { rawJSON } = /** @type {any} */ (JSON);
  return JSON.stringify(
    value,
    (_key, item) => (typeof item === "bigint" ? rawJSON(String(item)) : item),
    indent,
  );
}
