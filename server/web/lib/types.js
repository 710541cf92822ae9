// What the API answers, as far as the page reads it. See docs/api.md.

/** @typedef {number | bigint} Whole An integer; a bigint beyond 2^53. */
/** @typedef {number | "nan" | "inf" | "-inf" | null} Figure */
/** @typedef {{code: string, message: string}} Fault */

/**
 * @typedef {object} Summary
 * @property {string} id
 * @property {string[]} aliases
 * @property {string} revision
 * @property {string | null} repo
 * @property {string} [repo_revision] the commit of its snapshot, if that is not main's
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

/**
 * @typedef {object} Quantization
 * @property {string} scheme
 * @property {number} bits
 * @property {string} name
 * @property {Whole[]} shape
 * @property {string[]} companions
 */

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

/**
 * @typedef {object} Distance
 * @property {string} name
 * @property {Figure} max_abs
 * @property {Figure} rmse
 * @property {Figure} cosine
 * @property {number | null} nonfinite
 * @property {Fault} [error]
 */

/**
 * @typedef {object} Diff
 * @property {Distance[]} tensors
 * @property {string[]} only_here
 * @property {string[]} only_there
 * @property {string[]} shape_differs
 */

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

/**
 * @typedef {object} Finding
 * @property {string} name
 * @property {boolean} fault
 * @property {Fault} [error]
 * @property {number} [nan]
 * @property {number} [inf]
 * @property {number} [f16_overflow]
 * @property {number[] | null} [first_nonfinite]
 */

/** @typedef {{tensors_read: number, tensors: Finding[], error?: Fault}} Check */

/**
 * Of a repo.
 * @typedef {object} Revision
 * @property {string} sha
 * @property {{rfilename: string}[]} siblings
 * @property {{model: {id: string} | null, lora: {id: string} | null}} tensord
 */

/** @typedef {{name: string, targetCommit: string}} Ref */
/** @typedef {{branches: Ref[], tags: Ref[]}} Refs */

export {};
