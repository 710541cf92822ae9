// The tree on screen. Only the rows in sight exist, so its size costs nothing.
import { fill, h } from "../lib/dom.js";
import { bytes, plural, shape, visible } from "../lib/format.js";
import { TreeNode } from "../lib/tree.js";

/** @typedef {import("../lib/types.js").Tensor} Tensor */

const ROW_PIXELS = 26;
const MOST_PIXELS = 15e6; // browsers cap an element's height; beyond this, a pixel scrolls further
const OPEN_WHILE_ROWS = 40;
const OPEN_WHEN_FOUND = 2000;

export class TreeList {
  #root = new TreeNode([]);
  /** @type {TreeNode[]} */
  #rows = [];
  #active = 0;
  /** @type {Tensor | undefined} */
  #selected;
  /** Whether the active row is yet to be scrolled into sight. */
  #seeking = false;
  #shown = h("div", { class: "rows", role: "presentation" });
  #extent = h("div", { role: "presentation" }, this.#shown);

  /** @param {(tensor: Tensor) => string} linkTo @param {AbortSignal} signal */
  constructor(linkTo, signal) {
    this.linkTo = linkTo;
    this.element = h(
      "div",
      {
        class: "tree",
        role: "tree",
        "aria-label": "Tensors",
        tabindex: 0,
        onscroll: () => this.#draw(),
        onkeydown: (event) => this.#press(event),
      },
      this.#extent,
    );
    // A row that took the focus would lose it when it is drawn again.
    this.#shown.addEventListener("mousedown", (event) => {
      event.preventDefault();
      this.element.focus({ preventScroll: true });
    });
    const resizes = new ResizeObserver(() => this.#draw());
    resizes.observe(this.element);
    signal.addEventListener("abort", () => resizes.disconnect());
  }

  /** @param {Tensor[]} tensors @param {boolean} areFound whether a search picked them */
  show(tensors, areFound) {
    this.#root = new TreeNode(tensors);
    this.#rows = [];
    if (areFound && tensors.length <= OPEN_WHEN_FOUND) this.#root.openBelow(true);
    else this.#openWhatFits();
    this.#active = 0;
    this.select(this.#selected);
  }

  /** @param {Tensor | undefined} tensor */
  select(tensor) {
    this.#selected = tensor;
    this.#refresh(tensor && this.#root.reveal(tensor));
  }

  /** @param {boolean} open */
  openAll(open) {
    this.#root.openBelow(open);
    this.#refresh(this.#root.children[0]);
  }

  #openWhatFits() {
    for (let levels = 1, rows = this.#root.rows(); rows.length <= OPEN_WHILE_ROWS; levels++) {
      const added = rows.reduce(
        (sum, row) => sum + (row.isGroup && !row.isOpen ? row.children.length : 0),
        0,
      );
      if (!added || rows.length + added > OPEN_WHILE_ROWS) return;
      this.#root.openBelow(true, levels);
      rows = this.#root.rows();
    }
  }

  /** @param {TreeNode | undefined} active */
  #refresh(active) {
    this.#rows = this.#root.rows();
    this.#extent.style.height = `${Math.min(MOST_PIXELS, this.#rows.length * ROW_PIXELS)}px`;
    this.#moveTo(active ? this.#rows.indexOf(active) : this.#active);
  }

  /** @param {number} row */
  #moveTo(row) {
    this.#active = Math.max(0, Math.min(this.#rows.length - 1, row));
    this.#seeking = true;
    this.#draw();
  }

  /** @param {TreeNode} node */
  #toggle(node) {
    node.isOpen = !node.isOpen;
    this.#refresh(node);
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    const at = this.#active;
    const node = this.#rows[at];
    const page = Math.floor(this.element.clientHeight / ROW_PIXELS) - 1;
    const choose = () =>
      node.isGroup ? this.#toggle(node) : location.assign(this.linkTo(node.tensors[0]));
    /** @type {Record<string, (() => void) | undefined>} */
    const actions = {
      ArrowDown: () => this.#moveTo(at + 1),
      ArrowUp: () => this.#moveTo(at - 1),
      PageDown: () => this.#moveTo(at + page),
      PageUp: () => this.#moveTo(at - page),
      Home: () => this.#moveTo(0),
      End: () => this.#moveTo(Infinity),
      ArrowRight: () => node.isGroup && (node.isOpen ? this.#moveTo(at + 1) : this.#toggle(node)),
      ArrowLeft: () =>
        node.isOpen ? this.#toggle(node) : node.depth > 1 && this.#refresh(node.parent),
      Enter: choose,
      " ": choose,
    };
    const action = actions[event.key];
    if (!node || !action || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    action();
  }

  #draw() {
    const list = this.element;
    const sight = list.clientHeight;
    if (!sight) return;
    const full = this.#rows.length * ROW_PIXELS;
    const gearing = full > MOST_PIXELS ? (full - sight) / (MOST_PIXELS - sight) : 1;
    if (this.#seeking) {
      const top = this.#active * ROW_PIXELS;
      const now = list.scrollTop * gearing;
      const isFar = top < now - sight || top > now + 2 * sight;
      list.scrollTop =
        (isFar ? top - sight / 2 : Math.min(top, Math.max(now, top + ROW_PIXELS - sight))) /
        gearing;
      this.#seeking = false;
    }
    const offset = list.scrollTop * gearing;
    const first = Math.max(0, Math.floor(offset / ROW_PIXELS) - 10);
    const rows = this.#rows.slice(first, Math.ceil((offset + sight) / ROW_PIXELS) + 10);
    this.#shown.style.top = `${list.scrollTop - offset + first * ROW_PIXELS}px`;
    fill(
      this.#shown,
      rows.map((node, i) => this.#row(node, first + i)),
    );
    list.setAttribute("aria-activedescendant", `row-${this.#active}`);
  }

  /** @param {TreeNode} node @param {number} index */
  #row(node, index) {
    const [tensor] = node.tensors;
    const details = node.isGroup
      ? plural(node.tensors.length, "tensor")
      : `${shape(tensor.shape, "×")} ${tensor.dtype}`;
    const row = h(
      "a",
      {
        id: `row-${index}`,
        class: index === this.#active && "active",
        role: "treeitem",
        "aria-level": node.depth,
        "aria-posinset": node.position + 1,
        "aria-setsize": node.parent?.children.length,
        "aria-expanded": node.isGroup && String(node.isOpen),
        "aria-selected": !node.isGroup && String(tensor === this.#selected),
        title: visible(tensor.name.slice(0, node.end)),
        href: !node.isGroup && this.linkTo(tensor),
        tabindex: -1,
        onclick: () => node.isGroup && this.#toggle(node),
      },
      h("span", { class: "name" }, h("bdi", { dir: "ltr" }, visible(node.label))),
      h("span", { class: "dim details" }, details),
      h("span", { class: "dim size" }, bytes(node.bytes)),
    );
    row.style.height = `${ROW_PIXELS}px`;
    row.style.setProperty("--depth", String(Math.min(node.depth - 1, 12)));
    return row;
  }
}
