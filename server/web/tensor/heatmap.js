// Moving about in a tensor, by pointer, keys and buttons. Each move changes the route's `slice`.
import { fill, h } from "../lib/dom.js";
import { amend, go } from "../lib/route.js";
import { failure } from "../parts/states.js";
import { axisControls } from "./axes.js";
import { LEGIBLE } from "./paint.js";
import { Plot } from "./plot.js";
import { Region, clamp } from "./region.js";

const ZOOM = 4;
const DRAG_PIXELS = 5;
/**
 * Rows down and columns across.
 * @type {Record<string, [label: string, rows: number, columns: number] | undefined>}
 */
const ARROWS = {
  ArrowLeft: ["←", 0, -1],
  ArrowUp: ["↑", -1, 0],
  ArrowDown: ["↓", 1, 0],
  ArrowRight: ["→", 0, 1],
};

export class HeatMap {
  /** @type {number[] | undefined} */
  #cursor;
  #problem = h("div");
  #slice = h("input", {
    class: "slice",
    "aria-label": "Slice, as in NumPy",
    spellcheck: "false",
    autocapitalize: "off",
  });

  /** @param {import("./source.js").Source} source @param {AbortSignal} signal */
  constructor(source, signal) {
    this.source = source;
    this.region = Region.parse(source.shape, "");
    this.plot = new Plot(signal);
    this.axes = axisControls(
      source.shape,
      () => this.region,
      (region) => this.#visit(region, amend),
    );

    /** @param {string} text @param {string} label @param {() => void} onclick */
    const button = (text, label, onclick) =>
      h("button", { title: label, "aria-label": label, onclick }, text);
    const pans = Object.entries(ARROWS).map(
      ([key, arrow = ["", 0, 0]]) =>
        (source.shape.length > 1 || !arrow[1]) &&
        button(arrow[0], key.replace("Arrow", "Pan "), () => this.#pan(arrow[1], arrow[2])),
    );
    const zooms = [
      button("−", "Zoom out", () => this.#zoomOut()),
      button("+", "Zoom in", () => this.#zoomIn()),
      button("All", "Show all", () => this.#visit(this.region.whole())),
    ];
    this.#slice.addEventListener("change", () =>
      go({ slice: this.#slice.value.trim() || undefined }),
    );
    const tools = h(
      "div",
      { class: "toolbar" },
      h("h3", {}, "Values"),
      this.#slice,
      h("div", { class: "choices" }, zooms),
      h("div", { class: "choices" }, pans),
    );
    this.element = h(
      "section",
      { class: "heatmap" },
      tools,
      this.axes.element,
      this.#problem,
      this.plot.element,
    );
    this.plot.surface.addEventListener("keydown", (event) => this.#press(event));
    this.plot.surface.addEventListener("focus", () => this.point(this.#focus));
    this.#followPointer();
  }

  /**
   * Shows a slice; or the whole and what is wrong with the slice.
   * @param {string} slice
   * @param {AbortSignal} signal
   */
  show(slice, signal) {
    try {
      this.region = Region.parse(this.source.shape, slice);
      this.#slice.value = this.region.slice();
      fill(this.#problem);
    } catch (error) {
      if (!(error instanceof RangeError)) throw error;
      this.region = Region.parse(this.source.shape, "");
      this.#slice.value = slice;
      fill(
        this.#problem,
        h("p", { class: "note bad", role: "alert" }, `${error.message} Showing the whole instead.`),
      );
    }
    this.axes.update();
    this.plot.expect(this.region);
    this.source.sample(this.region, signal).then(
      (sample) => {
        if (signal.aborted) return;
        this.plot.show(sample);
        this.point(this.#cursor);
      },
      (error) => {
        if (signal.aborted) return;
        this.plot.show(undefined);
        fill(
          this.#problem,
          failure(error, () => this.show(slice, signal)),
        );
      },
    );
  }

  /** @param {number[] | undefined} index */
  point(index) {
    this.#cursor = index;
    this.plot.point(index);
  }

  /**
   * Goes close enough to an index to read its value.
   * @param {number[]} index
   */
  jumpTo(index) {
    go({
      slice: this.region.around(index, (axis) => this.#legibleLength(axis)).slice(),
      at: index.join(","),
    });
    this.point(index);
  }

  /** What zooming centres on. */
  get #focus() {
    return this.#cursor && this.region.contains(this.#cursor) ? this.#cursor : this.region.centre;
  }

  /** @param {number} axis */
  #legibleLength(axis) {
    const { clientWidth, clientHeight } = this.plot.surface;
    return Math.floor(
      axis === this.region.plane.at(-1)
        ? clientWidth / LEGIBLE.width
        : clientHeight / LEGIBLE.height,
    );
  }

  /** @param {Region} region */
  #visit(region, navigate = go) {
    const slice = region.slice();
    navigate({ slice: slice === Region.parse(region.shape, "").slice() ? undefined : slice });
  }

  #zoomIn() {
    const { region } = this;
    const lengthOf = (/** @type {number} */ axis) =>
      Math.min(
        region.length(axis),
        Math.max(region.length(axis) / ZOOM, this.#legibleLength(axis)),
      );
    if (region.plane.some((axis) => lengthOf(axis) < region.length(axis)))
      this.#visit(region.around(this.#focus, lengthOf));
  }

  #zoomOut() {
    this.#visit(this.region.around(this.region.centre, (axis) => this.region.length(axis) * ZOOM));
  }

  /**
   * An index moved over the screen.
   * @param {number[]} index
   * @param {number[]} by rows and columns
   * @param {(axis: number) => number} unit
   */
  #moved(index, by, unit) {
    const { plane, shape } = this.region;
    const moves = by.slice(-plane.length);
    return index.map((at, axis) =>
      clamp(at + (moves[plane.indexOf(axis)] ?? 0) * unit(axis), 0, shape[axis] - 1),
    );
  }

  /**
   * By half of what is in sight.
   * @param {number[]} by
   */
  #pan(...by) {
    const { region } = this;
    this.#visit(
      region.around(this.#moved(region.centre, by, (axis) => Math.ceil(region.length(axis) / 2))),
      amend,
    );
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const arrow = ARROWS[event.key];
    if (arrow) {
      const [, ...by] = arrow;
      const next = this.#moved(this.#focus, by, (axis) => this.plot.sample?.steps[axis] ?? 1);
      if (event.shiftKey || !this.region.contains(next)) this.#pan(...by);
      this.point(event.shiftKey ? this.region.centre : next);
    } else if (["+", "=", "Enter"].includes(event.key)) this.#zoomIn();
    else if (event.key === "-") this.#zoomOut();
    else if (event.key === "0") this.#visit(this.region.whole());
    else return;
    event.preventDefault();
  }

  /** A click or a tap zooms in there, and a drag zooms to its box. */
  #followPointer() {
    const { plot } = this;
    /** @type {PointerEvent | undefined} */
    let press;
    const dragged = (/** @type {PointerEvent} */ event) => {
      if (!press || Math.hypot(event.x - press.x, event.y - press.y) < DRAG_PIXELS)
        return undefined;
      const [from, to] = [plot.indexAt(press), plot.indexAt(event)];
      return from && to && plot.sample?.region.between(from, to);
    };
    const release = () => {
      press = undefined;
      plot.outline(undefined);
    };
    plot.surface.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      press = event;
      plot.surface.setPointerCapture(event.pointerId);
    });
    plot.surface.addEventListener("pointermove", (event) => {
      this.point(plot.indexAt(event));
      plot.outline(dragged(event));
    });
    plot.surface.addEventListener("pointerup", (event) => {
      const box = dragged(event);
      this.point(plot.indexAt(event));
      if (box) this.#visit(box);
      else if (press) this.#zoomIn();
      release();
    });
    plot.surface.addEventListener("pointercancel", release);
  }
}
