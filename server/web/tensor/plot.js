// The heat map as a picture: the canvas, its axes, its legend, and the marks on top.
import { fill, h, place } from "../lib/dom.js";
import { count, exact, figure } from "../lib/format.js";
import { themeChanges } from "../lib/theme.js";
import { INF_COLOUR, NAN_COLOUR, colourer, css, scaleOf } from "./colours.js";
import { LEGIBLE, paint } from "./paint.js";
import { clamp } from "./region.js";

/** @typedef {import("./region.js").Region} Region */
/** @typedef {import("./source.js").Sample} Sample */

/**
 * Labels at round indices.
 * @param {Region} region
 * @param {number} axis
 * @param {number} most
 * @param {"left" | "top"} side
 */
function ticks(region, axis, most, side) {
  const [start, stop] = region.spans[axis];
  const rough = Math.max(1, (stop - start) / Math.max(1, most));
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
  const labels = [];
  for (let at = Math.ceil(start / step) * step; at < stop && labels.length <= most; at += step)
    labels.push(place(h("span", {}, String(at)), { [side]: (at - start + 0.5) / (stop - start) }));
  return labels;
}

/** @param {string} label @param {string} background */
function swatch(label, background) {
  const patch = h("i");
  patch.style.background = background;
  return h("span", {}, patch, label);
}

/** @param {import("./colours.js").Scale} scale */
function legend(scale) {
  const colourOf = colourer(scale);
  const ramp = h("i", { class: "ramp" });
  const stops = [0, 0.25, 0.5, 0.75, 1].map((t) =>
    css(colourOf(scale.low * (1 - t) + scale.high * t)),
  );
  ramp.style.background = `linear-gradient(to right, ${stops.join(",")})`;
  return [
    h("span", {}, figure(scale.low, 3), ramp, figure(scale.high, 3)),
    swatch("NaN", css(NAN_COLOUR)),
    swatch("inf", css(INF_COLOUR)),
  ];
}

export class Plot {
  /** @type {Sample | undefined} */
  sample;
  #scale = { low: 0, high: 0 };
  #canvas = h("canvas");
  #top = h("div", { class: "ticks across", "aria-hidden": "true" });
  #left = h("div", { class: "ticks down", "aria-hidden": "true" });
  #legend = h("div", { class: "legend dim" });
  #sampling = h("span", { class: "dim sampling" });
  #readout = h("output", { class: "readout" });
  #cursor = h("div", { class: "cursor", hidden: true });
  #box = h("div", { class: "box", hidden: true });
  #flag = h("div", { class: "flag", hidden: true });
  /** @type {number[] | undefined} */
  #flagged;
  surface = h(
    "div",
    {
      class: "surface",
      tabindex: 0,
      role: "application",
      "aria-label": "Heat map. Arrow keys move, plus and minus zoom, zero shows all.",
    },
    this.#canvas,
    this.#flag,
    this.#cursor,
    this.#box,
  );
  element = h(
    "div",
    { class: "plot" },
    this.#top,
    this.#left,
    this.surface,
    h("div", { class: "caption" }, this.#readout, this.#sampling, this.#legend),
  );

  /** @param {AbortSignal} signal */
  constructor(signal) {
    const resizes = new ResizeObserver(() => this.#draw());
    resizes.observe(this.surface);
    signal.addEventListener("abort", () => resizes.disconnect());
    themeChanges.addEventListener("change", () => this.#draw(), { signal });
  }

  /**
   * Takes the size for a region, and dims the picture until that region's comes.
   * @param {Region} region
   */
  expect({ shape, plane }) {
    this.surface.setAttribute("aria-busy", "true");
    this.element.style.setProperty("--rows", String(plane.length > 1 ? shape[plane[0]] : 1));
    this.element.style.setProperty(
      "--digits",
      String(plane.length > 1 ? String(shape[plane[0]]).length : 0),
    );
    this.flag(undefined);
  }

  /** @param {Sample | undefined} sample undefined if it failed */
  show(sample) {
    this.sample = sample;
    this.surface.setAttribute("aria-busy", "false");
    this.element.hidden = !sample;
    if (!sample) return;
    this.#scale = scaleOf(sample.values);
    const steps = sample.region.plane.map((axis) => sample.steps[axis]);
    fill(
      this.#sampling,
      steps.some((step) => step > 1)
        ? `One value in each ${steps.map(count).join(" × ")}`
        : "Every value",
    );
    this.#draw();
    this.flag(this.#flagged);
  }

  #draw() {
    if (!this.sample) return;
    const { region } = this.sample;
    const { plane, shape } = region;
    const across = plane[plane.length - 1];
    paint(this.#canvas, this.sample, this.#scale);
    fill(
      this.#top,
      ticks(
        region,
        across,
        this.surface.clientWidth / (30 + 8 * String(shape[across]).length),
        "left",
      ),
    );
    fill(
      this.#left,
      plane.length > 1 &&
        ticks(region, plane[0], this.surface.clientHeight / LEGIBLE.height, "top"),
    );
    fill(this.#legend, legend(this.#scale));
  }

  /**
   * The index of the sampled value under the pointer.
   * @param {MouseEvent} event
   */
  indexAt({ clientX, clientY }) {
    if (!this.sample) return undefined;
    const { region, steps, rows, columns } = this.sample;
    const { left, top, width, height } = this.surface.getBoundingClientRect();
    const cell = (/** @type {number} */ fraction, /** @type {number} */ cells) =>
      clamp(Math.floor(fraction * cells), 0, cells - 1);
    const cells = [
      cell((clientY - top) / height, rows),
      cell((clientX - left) / width, columns),
    ].slice(-region.plane.length);
    return region.indexOf(cells.map((n, i) => n * steps[region.plane[i]]));
  }

  /**
   * Lays an element over the cells from one index to another, or hides it.
   * @param {HTMLElement} element
   * @param {number[]} [from]
   */
  #cover(element, from, to = from) {
    element.hidden = true;
    if (!from || !to || !this.sample?.region.contains(from)) return undefined;
    const { region, steps, rows, columns } = this.sample;
    const cellOf = (/** @type {number[]} */ index) =>
      [
        0,
        ...region.plane.map((axis) =>
          Math.floor((index[axis] - region.spans[axis][0]) / steps[axis]),
        ),
      ].slice(-2);
    const [[top, left], [bottom, right]] = [cellOf(from), cellOf(to)];
    place(element, {
      top: top / rows,
      left: left / columns,
      height: (bottom - top + 1) / rows,
      width: (right - left + 1) / columns,
    });
    element.hidden = false;
    return top * columns + left;
  }

  /**
   * Outlines the sampled value that stands for an index, and spells it out.
   * @param {number[] | undefined} index
   */
  point(index) {
    const cell = this.#cover(this.#cursor, index);
    if (!index || cell === undefined || !this.sample) return void fill(this.#readout);
    const { region, steps, values } = this.sample;
    const sampled = index.map((at, axis) => at - ((at - region.spans[axis][0]) % steps[axis]));
    fill(
      this.#readout,
      `[${sampled.join(", ")}] = `,
      h("b", {}, exact(values[cell], values instanceof Float32Array)),
    );
  }

  /** @param {Region | undefined} region */
  outline(region) {
    this.#cover(
      this.#box,
      region?.corner,
      region?.spans.map(([, stop]) => stop - 1),
    );
  }

  /**
   * Rings a NaN or an infinity that sampling may have stepped over.
   * @param {number[] | undefined} index
   */
  flag(index) {
    this.#flagged = index;
    this.#cover(this.#flag, this.sample?.steps.some((step) => step > 1) ? index : undefined);
  }
}
