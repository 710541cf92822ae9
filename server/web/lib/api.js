// Requests to the daemon. They wait for a token after a 401, and as long as a 429 or 503 asks.
import { $ } from "./dom.js";
import { naturally } from "./format.js";
import { parseJson } from "./json.js";
import { askForToken, currentToken } from "./token.js";

/** @typedef {Record<string, string | number | undefined>} Params */
/** @typedef {import("./types.js").Summary} Summary */

export class ApiError extends Error {
  /** @param {import("./types.js").Fault} fault */
  constructor({ code, message }) {
    super(message);
    this.code = code;
  }
}

/**
 * Leaves nothing that a URL, a shell or curl would act on, but for `*`.
 * @param {string} text
 */
export function encode(text) {
  return encodeURIComponent(text).replace(/['!()]/g, (c) => `%${c.charCodeAt(0).toString(16)}`);
}

/**
 * Absolute, and below whatever prefix the page was served from.
 * @param {string} path
 * @param {Params} params
 */
export function apiUrl(path, params = {}) {
  const query = Object.entries(params)
    .filter(([, value]) => value !== undefined)
    .map(
      ([key, value]) =>
        `${key}=${encode(String(value)).replace(/%2F|%3A|%2C/g, decodeURIComponent)}`,
    );
  return (
    new URL(".", location.origin + location.pathname).href +
    path +
    (query.length ? `?${query.join("&")}` : "")
  );
}

/** @param {string} path */
export function encodePath(path) {
  return encode(path).replaceAll("%2F", "/");
}

/** @param {string} id @param {string[]} rest a route's word, and a tensor's name */
export function modelPath(id, ...rest) {
  return ["models", isDots(id) ? encode(id) : encodePath(id), ...rest.map(encode)].join("/");
}

/**
 * Whether a path has a part that browsers and curl resolve instead of sending.
 * @param {string} path
 */
export function isDots(path) {
  return /(^|\/)\.\.?($|[/?])/.test(path);
}

/** @param {Response} response */
async function errorOf(response) {
  const body = await response.json().catch(() => null);
  const message = `The answer was ${response.status}, and not from tensord. Check the proxy.`;
  return new ApiError(
    body?.error?.code ? body.error : { code: `http_${response.status}`, message },
  );
}

/** @param {Response} response @param {AbortSignal} signal */
async function waitAsAsked(response, signal) {
  const seconds = Math.max(1, Number(response.headers.get("Retry-After")) || 0);
  const { message } = await errorOf(response);
  if (signal.aborted) return;
  $("#busy").textContent = `The server is busy: ${message}. Asking again in ${seconds} s.`;
  $("#busy").hidden = false;
  await new Promise((resume) => {
    setTimeout(resume, 1000 * seconds);
    signal.addEventListener("abort", resume);
  });
  $("#busy").hidden = true;
}

/** @param {unknown} cause @returns {never} */
function failUnreachable(cause) {
  if (!(cause instanceof TypeError)) throw cause;
  throw new ApiError({
    code: "unreachable",
    message: "The connection failed. Check that tensord is still running.",
  });
}

/**
 * @param {string} url
 * @param {AbortSignal} signal
 * @param {RequestInit} options
 * @returns {Promise<Response>}
 */
export async function fetchResponse(url, signal, options = {}) {
  for (;;) {
    const token = currentToken();
    const headers = new Headers(options.headers);
    // Headers are bytes, one to a character.
    const bearer = `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}`;
    if (token) headers.set("Authorization", bearer);
    const response = await fetch(url, { ...options, headers, signal, cache: "no-store" }).catch(
      failUnreachable,
    );
    if (response.ok) return response;
    if ([429, 503].includes(response.status) && response.headers.has("Retry-After"))
      await waitAsAsked(response, signal);
    else if (response.status !== 401 || !(await askForToken(token))) throw await errorOf(response);
  }
}

/** @param {string} url @param {AbortSignal} signal @param {RequestInit} [options] */
export async function fetchBytes(url, signal, options) {
  return (await fetchResponse(url, signal, options)).arrayBuffer().catch(failUnreachable);
}

/** @param {string} url @param {AbortSignal} signal @param {RequestInit} [options] */
export async function fetchJson(url, signal, options) {
  const text = new TextDecoder().decode(await fetchBytes(url, signal, options));
  try {
    return parseJson(text);
  } catch {
    throw new ApiError({
      code: "not_json",
      message: "The answer is not JSON. Check the address, and any proxy.",
    });
  }
}

/**
 * A route under a model, held to its revision so that one screen never mixes two of them.
 * @param {Summary} model
 * @param {string[]} rest
 * @param {Params} [params]
 */
export function pinnedUrl(model, rest, params) {
  return apiUrl(modelPath(model.id, ...rest), { ...params, revision: model.revision });
}

/**
 * In natural order of id.
 * @param {AbortSignal} signal
 */
export async function fetchModels(signal) {
  /** @type {{models: Summary[]}} */
  const { models } = await fetchJson(apiUrl("models"), signal);
  return models.sort((a, b) => naturally(a.id, b.id));
}
