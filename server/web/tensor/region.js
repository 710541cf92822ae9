// What the heat map shows of a tensor: a span of one or two axes, and one index of each other.

/** @typedef {[start: number, stop: number]} Span */

/** @param {number} value @param {number} low @param {number} high */
export const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

/**
 * One item of a slice, as NumPy reads it.
 * @param {string} text
 * @param {number} size
 * @param {number} axis
 * @returns {Span}
 */
function parseSpan(text, size, axis) {
  const found = /^(-?\d+)?\s*(:)?\s*(-?\d+)?$/.exec(text);
  if (!found || (!found[2] && (!found[1] || found[3])))
    throw new RangeError(`"${text}" is neither an index nor start:stop.`);
  const position = (/** @type {string} */ digits) =>
    Number(digits) + (Number(digits) < 0 ? size : 0);
  const start = position(found[1] ?? "0");
  const stop = found[2] ? position(found[3] ?? String(size)) : start + 1;
  /** @type {Span} */
  const span = [Math.max(start, 0), Math.min(stop, size)];
  if (span[0] >= span[1])
    throw new RangeError(`"${text}" selects nothing of axis ${axis}, whose size is ${size}.`);
  return span;
}

export class Region {
  /**
   * @param {number[]} shape
   * @param {Span[]} spans
   * @param {number[]} plane the axes on screen, rising; the last runs across
   */
  constructor(shape, spans, plane) {
    this.shape = shape;
    this.spans = spans.map(
      ([start, stop], axis) =>
        /** @type {Span} */ ([start, plane.includes(axis) ? stop : start + 1]),
    );
    this.plane = plane;
  }

  /**
   * Of the axes that the slice leaves as ranges, the two longest go on screen.
   * @param {number[]} shape
   * @param {string} slice
   */
  static parse(shape, slice) {
    const items = slice
      .replace(/^\s*\[|\]\s*$/g, "")
      .split(",")
      .map((item) => item.trim());
    if (items.at(-1) === "") items.pop();
    const dots = items.indexOf("...");
    if (dots >= 0)
      items.splice(dots, 1, ...Array(Math.max(0, shape.length - items.length + 1)).fill(":"));
    if (items.length > shape.length)
      throw new RangeError(`The slice has more axes than the tensor, which has ${shape.length}.`);
    const spans = shape.map((size, axis) => parseSpan(items[axis] ?? ":", size, axis));
    const claim = (/** @type {number} */ axis) =>
      (items[axis] ?? ":").includes(":") ? spans[axis][1] - spans[axis][0] : 0;
    const plane = [...shape.keys()].sort((a, b) => claim(b) - claim(a) || b - a).slice(0, 2);
    return new Region(
      shape,
      spans,
      plane.sort((a, b) => a - b),
    );
  }

  /** @param {number} axis */
  length(axis) {
    return this.spans[axis][1] - this.spans[axis][0];
  }

  get elements() {
    return this.plane.reduce((product, axis) => product * this.length(axis), 1);
  }

  get corner() {
    return this.spans.map(([start]) => start);
  }

  get centre() {
    return this.spans.map(([start, stop]) => Math.floor((start + stop - 1) / 2));
  }

  /**
   * The API's `slice`.
   * @param {number[]} steps by axis
   */
  slice(steps = []) {
    const item = (/** @type {Span} */ [start, stop], /** @type {number} */ axis) =>
      this.plane.includes(axis)
        ? `${start}:${stop}${steps[axis] > 1 ? `:${steps[axis]}` : ""}`
        : start;
    return this.spans.map(item).join(",");
  }

  /** @param {number[]} index */
  contains(index) {
    return (
      index.length === this.spans.length &&
      this.spans.every(([start, stop], axis) => index[axis] >= start && index[axis] < stop)
    );
  }

  /**
   * The tensor's index for one in this region's result, which lacks the axes off screen.
   * @param {number[]} inner
   */
  indexOf(inner) {
    return this.corner.map((start, axis) => start + (inner[this.plane.indexOf(axis)] ?? 0));
  }

  /**
   * Centred on an index as far as the edges allow.
   * @param {number[]} index
   * @param {(axis: number) => number} lengthOf
   */
  around(index, lengthOf = (axis) => this.length(axis)) {
    const spans = this.shape.map((size, axis) => {
      const length = this.plane.includes(axis) ? clamp(Math.ceil(lengthOf(axis)), 1, size) : 1;
      const start = clamp(index[axis] - Math.floor((length - 1) / 2), 0, size - length);
      return /** @type {Span} */ ([start, start + length]);
    });
    return new Region(this.shape, spans, this.plane);
  }

  /**
   * The box with these two corners.
   * @param {number[]} a
   * @param {number[]} b
   */
  between(a, b) {
    return new Region(
      this.shape,
      a.map((_, axis) => [Math.min(a[axis], b[axis]), Math.max(a[axis], b[axis]) + 1]),
      this.plane,
    );
  }

  /** All of a plane, through this region's corner. */
  whole(plane = this.plane) {
    return new Region(
      this.shape,
      this.spans.map((span, axis) => (plane.includes(axis) ? [0, this.shape[axis]] : span)),
      plane,
    );
  }
}
