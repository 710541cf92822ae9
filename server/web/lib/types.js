// What the API answers, as far as the page reads it. See docs/api.md.

/** @typedef {number | bigint} Whole An integer; a bigint beyond 2^53. */
/** @typedef {number | "nan" | "inf" | "-inf" | null} Figure */
/** @typedef {{code: string, message: string}} Fault */

/**
 * @typedef {object} Summary
 * @property {string} id
 * @property {string[]} aliases
 * @property {string} revision
 * @property {string | null} format
 * @property {Fault} [error]
 * @property {number} tensor_count
 * @property {Whole} parameters
 * @property {Whole} bytes
 * @property {Record<string, number>} dtypes
 * @property {string | null} kind
 * @property {string | null} why
 * @property {number | null} [layers]
 * @property {number | null} [width]
 * @property {number | null} [vocabulary_size]
 */

/** @typedef {Summary & {files: {path: string, bytes: Whole}[], warnings: string[]}} Model */

/**
 * @typedef {object} Tensor
 * @property {string} name
 * @property {string} dtype
 * @property {Whole[]} shape
 * @property {Whole} elements
 * @property {Whole} bytes
 * @property {string} file
 * @property {Whole | null} offset
 * @property {boolean} convertible
 * @property {{elements: number, bytes: number}} [block]
 * @property {Quantization | {scheme: null, why: string}} [quantization]
 */

/** @typedef {{scheme: string, bits: number, name: string, shape: Whole[], companions: string[]}} Quantization */

/**
 * @typedef {object} Stats
 * @property {number} count
 * @property {number} nan
 * @property {number} inf
 * @property {number} zeros
 * @property {number[] | null} first_nonfinite
 * @property {Figure} min
 * @property {Figure} max
 * @property {Figure} mean
 * @property {Figure} std
 * @property {{edges: Figure[], counts: number[]}} histogram
 * @property {string | null} sha256
 */

/** @typedef {{name: string, max_abs: Figure, rmse: Figure, cosine: Figure, nonfinite: number | null, error?: Fault}} Distance */
/** @typedef {{tensors: Distance[], only_here: string[], only_there: string[], shape_differs: string[], against: {id: string}}} Diff */

/**
 * @typedef {object} Fit
 * @property {boolean | null} compatible
 * @property {string} why
 * @property {number | null} targets
 * @property {number | null} matched
 * @property {number | null} wrong_shape
 * @property {number | null} absent
 * @property {number | null} skipped
 */

export {};
