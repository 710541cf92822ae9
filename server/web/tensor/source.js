// Reads a tensor's real values and stats: for a quantized weight, under its logical name and shape.
import { ApiError, apiUrl, fetchBytes, fetchJson, modelPath, pinnedUrl } from "../lib/api.js";

/** @typedef {import("./region.js").Region} Region */
/** @typedef {import("../lib/types.js").Stats} Stats */
/** @typedef {Float32Array | Float64Array | BigInt64Array | BigUint64Array} Values */

/**
 * @typedef {object} Sample
 * @property {Region} region
 * @property {number[]} steps by axis
 * @property {number} rows
 * @property {number} columns
 * @property {Values} values
 */

const MOST_ROWS = 320;
const MOST_COLUMNS = 768;

/**
 * The narrowest form that holds every value of a stored type exactly.
 * @param {string} stored
 */
function carrierOf(stored) {
  if (stored === "I64") return { dtype: undefined, Array: BigInt64Array };
  if (stored === "U64") return { dtype: undefined, Array: BigUint64Array };
  return ["F64", "I32", "U32"].includes(stored)
    ? { dtype: "f64", Array: Float64Array }
    : { dtype: "f32", Array: Float32Array };
}

export class Source {
  /**
   * @param {import("../lib/types.js").Model} model
   * @param {import("../lib/types.js").Tensor} tensor
   */
  constructor(model, tensor) {
    const weight = tensor.quantization?.scheme != null ? tensor.quantization : undefined;
    this.model = model;
    this.name = (weight ?? tensor).name;
    this.shape = (weight ?? tensor).shape.map(Number);
    this.elements = this.shape.reduce((product, size) => product * size, 1);
    this.carrier = carrierOf(weight ? "F32" : tensor.dtype);
    // No browser sends "." or ".." as a part of a path, so those go in a query or a body.
    this.fitsPath = this.name !== "." && this.name !== "..";
  }

  /** @param {string | undefined} slice @param {AbortSignal} signal @returns {Promise<Values>} */
  async values(slice, signal) {
    const { dtype, Array } = this.carrier;
    if (this.fitsPath)
      return new Array(
        await fetchBytes(pinnedUrl(this.model, ["tensors", this.name], { slice, dtype }), signal),
      );
    const body = JSON.stringify({ tensors: [{ name: this.name, slice, dtype }] });
    const file = await fetchBytes(pinnedUrl(this.model, ["batch"]), signal, {
      method: "POST",
      body,
    });
    return new Array(file.slice(8 + new DataView(file).getUint32(0, true)));
  }

  /**
   * Every value of a small region, or evenly spaced ones of a large.
   * @param {Region} region
   * @param {AbortSignal} signal
   * @returns {Promise<Sample>}
   */
  async sample(region, signal) {
    const across = region.plane[region.plane.length - 1];
    const steps = this.shape.map((_, axis) =>
      Math.ceil(region.length(axis) / (axis === across ? MOST_COLUMNS : MOST_ROWS)),
    );
    const values = await this.values(region.slice(steps), signal);
    const columns = Math.ceil(region.length(across) / steps[across]);
    return { region, steps, rows: values.length / columns, columns, values };
  }

  /**
   * @param {string | undefined} slice only if `fitsPath`
   * @param {AbortSignal} signal
   * @returns {Promise<Stats>}
   */
  async stats(slice, signal) {
    if (this.fitsPath)
      return fetchJson(pinnedUrl(this.model, ["stats", this.name], { slice }), signal);
    const [stats] = (
      await fetchJson(pinnedUrl(this.model, ["stats"], { match: this.name }), signal)
    ).tensors;
    if (stats.error) throw new ApiError(stats.error);
    return stats;
  }

  /**
   * The first NaN or infinity after an index: in the rest of its row, else in the rows after it,
   * and so on outwards.
   * @param {number[]} index
   * @param {AbortSignal} signal
   */
  async nextNonfinite(index, signal) {
    for (let axis = index.length - 1; axis >= 0; axis--) {
      const outer = index.slice(0, axis);
      const start = index[axis] + 1;
      const found = (await this.stats([...outer, `${start}:`].join(","), signal)).first_nonfinite;
      if (found) return [...outer, start + found[0], ...found.slice(1)];
    }
    return undefined;
  }

  /** @param {string | undefined} slice @returns {import("../parts/commands.js").Command[]} */
  commands(slice) {
    const url = (/** @type {string} */ word, params = {}) =>
      apiUrl(modelPath(this.model.id, word, this.name), { slice, ...params });
    return [
      {
        name: "values",
        url: url("tensors", { dtype: this.carrier.dtype, format: "npy" }),
        file: "npy",
      },
      { name: "stats", url: url("stats") },
    ];
  }
}
