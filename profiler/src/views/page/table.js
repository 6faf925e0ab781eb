// A table that sorts by any column, shows its first rows, and lets one be chosen.

import { button, element, keepingFocus } from "./dom.js";
import { grouped, percent } from "./format.js";

/** A percentage over a bar of that length. @param {number} share */
export function shareCell(share) {
  return element("span", { class: "share", style: `--share: ${100 * share || 0}%` }, percent(share));
}

/**
 * A sortable table. Each row is an index, from which the columns look up what they show. The first column names the
 * row.
 */
export class Table {
  /** @param {string} id @param {number} limit @param {((row: number) => void) | undefined} choose */
  constructor(id, limit, choose) {
    this.id = id;
    this.limit = limit;
    this.choose = choose;
    this.element = element("div");
    this.sortedBy = 1;
    this.reversed = false;
  }

  /** @param {TableColumn<number>[]} columns @param {number[]} rows @param {number} chosen */
  show(columns, rows, chosen) {
    const again = () => keepingFocus(() => this.show(columns, rows, chosen));
    if (this.sortedBy >= columns.length) this.sortedBy = 1;
    const descending = this.sortedBy > 0 !== this.reversed;
    const keyed = rows.map((row) => ({ row, key: columns[this.sortedBy].value(row) }));
    keyed.sort((a, b) => (descending ? -1 : 1) * (a.key < b.key ? -1 : Number(a.key > b.key)));

    const head = columns.map(({ title }, index) => {
      const sort = () => {
        this.reversed = index === this.sortedBy && !this.reversed;
        this.sortedBy = index;
        again();
      };
      const cell = element("th", { scope: "col" }, button(`${this.id}-sort-${index}`, sort, {}, title));
      if (index === this.sortedBy) cell.ariaSort = descending ? "descending" : "ascending";
      return cell;
    });
    // The chosen row is always shown: a link may have chosen it.
    const shown = keyed.filter(({ row }, rank) => rank < this.limit || row === chosen);
    const body = shown.map(({ row }) => {
      const [name, ...figures] = columns.map((column) => column.cell(row));
      const { choose } = this;
      if (!choose) return element("tr", {}, ...[name, ...figures].map((cell) => element("td", {}, cell)));
      const attributes = { "aria-pressed": String(row === chosen), title: String(columns[0].value(row)) };
      // The button needs no action of its own, because its click bubbles up to the row's listener.
      const cells = [button(`${this.id}-${row}`, () => {}, attributes, name), ...figures];
      const line = element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
      line.addEventListener("click", () => choose(row));
      return line;
    });
    const table = element("table", {}, element("thead", {}, element("tr", {}, ...head)), element("tbody", {}, ...body));
    this.element.replaceChildren(element("div", { class: "scroll" }, table));
    if (rows.length > shown.length) {
      const more = () => {
        this.limit *= 3;
        again();
      };
      this.element.append(button(`${this.id}-more`, more, { class: "action" }, `Show more of ${grouped(rows.length)}`));
    }
  }
}
