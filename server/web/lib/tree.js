// Tensors grouped by the parts of their names. A group is split only when it is first opened.
import { naturally } from "./format.js";

/** @typedef {import("./types.js").Tensor} Tensor */

// Trainers that flatten a module's path with "_" still number its blocks, as in "blocks_3_attn".
const SEPARATOR = /(?:[./]|(?<=_\d+)_|_(?=\d+_))(?!$)/g;

/**
 * Where the part of a name that starts at `from` ends, after its separator; 0 for the last part.
 * @param {string} name
 * @param {number} from
 */
function partEnd(name, from) {
  SEPARATOR.lastIndex = from + 1;
  return SEPARATOR.test(name) ? SEPARATOR.lastIndex : 0;
}

/** A tensor, or a group of several whose names begin alike. */
export class TreeNode {
  /** @type {TreeNode[] | undefined} */
  #children;
  /** @type {number | undefined} */
  #bytes;

  /** @param {Tensor[]} tensors in byte order of name @param {TreeNode} [parent] */
  constructor(tensors, parent) {
    this.tensors = tensors;
    this.parent = parent;
    /** @type {number} */
    this.depth = parent ? parent.depth + 1 : 0;
    this.isGroup = !parent || tensors.length > 1;
    this.isOpen = !parent;
    this.position = 0;
    /**
     * How much of the names this node and those above it spell.
     * @type {number}
     */
    this.end = 0;
    this.label = "";
    if (!parent) return;

    // The label takes every part that the names share, so that no group has a single child.
    const first = tensors[0].name;
    const last = tensors[tensors.length - 1].name;
    this.end = this.isGroup ? parent.end : first.length;
    for (let next; (next = partEnd(first, this.end)) && last.startsWith(first.slice(0, next)); )
      this.end = next;
    this.label = first.slice(parent.end, this.end - Number(this.isGroup));
  }

  get children() {
    if (this.#children) return this.#children;
    /** @type {Map<string | Tensor, Tensor[]>} */
    const groups = new Map();
    for (const tensor of this.tensors) {
      const end = partEnd(tensor.name, this.end);
      const key = end ? tensor.name.slice(this.end, end) : tensor;
      if (!groups.get(key)?.push(tensor)) groups.set(key, [tensor]);
    }
    this.#children = Array.from(groups.values(), (tensors) => new TreeNode(tensors, this));
    this.#children
      .sort((a, b) => naturally(a.label, b.label))
      .forEach((child, i) => (child.position = i));
    return this.#children;
  }

  get bytes() {
    return (this.#bytes ??= this.tensors.reduce((sum, tensor) => sum + Number(tensor.bytes), 0));
  }

  /**
   * The nodes below this one that are not folded away.
   * @param {TreeNode[]} rows
   */
  rows(rows = []) {
    for (const child of this.children) {
      rows.push(child);
      if (child.isOpen) child.rows(rows);
    }
    return rows;
  }

  /**
   * Opens or closes the groups below, down to so many levels.
   * @param {boolean} open
   */
  openBelow(open, levels = Infinity) {
    for (const child of open ? this.children : (this.#children ?? [])) {
      child.isOpen = open && child.isGroup;
      if (child.isGroup && levels > 1) child.openBelow(open, levels - 1);
    }
  }

  /**
   * Opens the way to a tensor.
   * @param {Tensor} tensor
   * @returns {TreeNode | undefined}
   */
  reveal(tensor) {
    if (!this.isGroup) return this;
    this.isOpen = true;
    return this.children.find((child) => child.tensors.includes(tensor))?.reveal(tensor);
  }
}

/**
 * A diff and a check know a packed weight by its logical name.
 * @param {Tensor[]} tensors
 * @param {string} name
 */
export function findTensor(tensors, name) {
  return (
    tensors.find((tensor) => tensor.name === name) ??
    tensors.find(({ quantization }) => quantization?.scheme != null && quantization.name === name)
  );
}
