// A table whose order and page are the route's `sort` and `page`.
import { fill, h } from "../lib/dom.js";
import { count, naturally } from "../lib/format.js";
import { amend, follow, go } from "../lib/route.js";

/**
 * @template Row
 * @typedef {object} Column
 * @property {string} key its name in `sort`
 * @property {string} title
 * @property {(row: Row) => import("../lib/dom.js").Child | import("../lib/dom.js").Child[]} cell
 * @property {(row: Row) => string} [text] to sort by, rising at first
 * @property {(row: Row) => number} [number] to sort by, falling at first
 * @property {(sorted: Row[]) => Row[]} [arrange] gives the rows to show when sorted by this column
 * @property {(row: Row) => number} [depth] how far the row is indented
 */

export const PAGE_ROWS = 100;

/**
 * Where the last table was left, so that Back returns to the same row.
 * @type {{hash: string, scrollY: number} | undefined}
 */
let left;

/**
 * For the style sheet.
 * @template Row
 * @param {Column<Row>} column
 */
function marksOf({ key, title, number }) {
  return { class: number && "number", "data-key": key, "data-title": title };
}

/** @template Row @param {Row[]} rows @param {Column<Row>} column @param {number} sign */
function sorted(rows, { text, number }, sign) {
  if (number) return [...rows].sort((a, b) => sign * (number(a) - number(b) || 0));
  return text ? [...rows].sort((a, b) => sign * naturally(text(a), text(b))) : rows;
}

/**
 * @template Row
 * @param {string} name its class
 * @param {Column<Row>[]} columns
 * @param {Row[]} rows
 * @param {string} usualSort a key; with "-" before it, falling
 * @param {AbortSignal} signal
 */
export function table(name, columns, rows, usualSort, signal) {
  let sort = usualSort;
  let page = 1;

  const heads = columns.map((column) => {
    const [first, second] = column.number
      ? [`-${column.key}`, column.key]
      : [column.key, `-${column.key}`];
    const onclick = () => amend({ sort: sort === first ? second : first, page: undefined });
    const title =
      column.text || column.number ? h("button", { onclick }, column.title) : column.title;
    return h("th", { ...marksOf(column), scope: "col" }, title);
  });
  const body = h("tbody", { onclick: () => (left = { hash: location.hash, scrollY }) });
  if (left?.hash === location.hash) {
    const top = left.scrollY;
    requestAnimationFrame(() => scrollTo({ top }));
    left = undefined;
  }
  const rowOf = (/** @type {Row} */ row) => {
    const cells = columns.map((column) => h("td", marksOf(column), column.cell(row)));
    const made = h("tr", {}, cells);
    made.style.setProperty("--depth", String(columns[0].depth?.(row) ?? 0));
    return made;
  };
  const position = h("span", { class: "dim" });
  const turn = (/** @type {number} */ by) => () => go({ page: String(page + by) });
  const previous = h("button", { onclick: turn(-1) }, "Previous");
  const next = h("button", { onclick: turn(1) }, "Next");
  const pager = h(
    "nav",
    { class: "toolbar pager", "aria-label": "Pages" },
    position,
    previous,
    next,
  );

  follow(["sort"], signal, (route, sortSignal) => {
    sort = route.sort ?? usualSort;
    const falling = sort.startsWith("-");
    const by = columns.find(({ key }) => key === sort.replace("-", "")) ?? columns[0];
    const inOrder = sorted(rows, by, falling ? -1 : 1);
    const ordered = by.arrange?.(inOrder) ?? inOrder;
    const pages = Math.ceil(ordered.length / PAGE_ROWS);
    pager.hidden = pages < 2;
    heads.forEach((head, i) =>
      head.setAttribute(
        "aria-sort",
        columns[i] !== by ? "none" : falling ? "descending" : "ascending",
      ),
    );

    follow(["page"], sortSignal, (route) => {
      page = Math.max(1, Math.min(pages, Math.floor(Number(route.page)) || 1));
      const start = (page - 1) * PAGE_ROWS;
      const shown = ordered.slice(start, start + PAGE_ROWS);
      fill(body, shown.map(rowOf));
      const last = start + shown.length;
      fill(position, `${count(start + 1)}–${count(last)} of ${count(ordered.length)}`);
      previous.disabled = page === 1;
      next.disabled = page === pages;
      if (body.isConnected && body.getBoundingClientRect().top < 0) scrollTo(0, 0);
    });
  });
  return [h("table", { class: `list ${name}` }, h("thead", {}, h("tr", {}, heads)), body), pager];
}
