// The tables of containers and functions, and one function's lines, callers and callees.

import { changes } from "./change.js";
import { element, part } from "./dom.js";
import { amount, counter, percent, ratioText } from "./format.js";
import { P99 } from "./histograms.js";
import { Table, shareCell } from "./table.js";

/**
 * A table column for each counter and ratio.
 * @param {Page} page @param {(column: Column) => boolean} isEstimate
 * @param {(row: number, column: number) => number} value
 * @returns {TableColumn<number>[]}
 */
function counterColumns(page, isEstimate, value) {
  const marked = (/** @type {string} */ title, /** @type {number[]} */ ...columns) => {
    return columns.some((column) => isEstimate(page.columns[column])) ? `~${title}` : title;
  };
  /** @type {TableColumn<number>[]} */
  const columns = page.columns.map((column, index) => ({
    title: marked(column.key, index),
    value: (row) => value(row, index),
    cell: (row) => counter(value(row, index), column),
  }));
  for (const ratio of page.ratios) {
    const of = (/** @type {number} */ row) => value(row, ratio.numerator) / value(row, ratio.denominator);
    columns.push({
      title: marked(ratio.name, ratio.numerator, ratio.denominator),
      value: (row) => (Number.isFinite(of(row)) ? of(row) : -1),
      cell: (row) => ratioText(page, ratio, of(row)),
    });
  }
  return columns;
}

/** @param {string} title @param {ArrayLike<number>} values @param {number} whole @returns {TableColumn<number>} */
function shareColumn(title, values, whole) {
  return { title, value: (row) => values[row], cell: (row) => shareCell(values[row] / whole) };
}

/**
 * The change of a value, and the base's figure for as much time or work. There are none without a base.
 * @param {Page} page @param {number} column @param {(column: number) => ArrayLike<number>} of
 * @returns {TableColumn<number>[]}
 */
function changeColumns(page, column, of) {
  if (!page.base) return [];
  const change = changes(page, column, of);
  const cell = (/** @type {number} */ row) => {
    return element(
      "span",
      { class: ["less", "quiet", "more"][1 + Math.sign(change(row).strength())] },
      change(row).text(),
    );
  };
  return [
    { title: "change", value: (row) => change(row).rank(), cell },
    {
      title: "base",
      value: (row) => change(row).before,
      cell: (row) => amount(Math.round(change(row).before), page.columns[column].unit),
    },
  ];
}

/** @param {Page} page @param {Table} table @param {Choice} choice */
export function showContainers(page, table, choice) {
  const { cgroups } = page;
  const values = cgroups.map((group) => group.values[choice.column]);
  /** @type {TableColumn<number>[]} */
  const columns = [
    {
      title: "container",
      value: (row) => `${cgroups[row].name} ${cgroups[row].path}`,
      cell: (row) => {
        const { name, path } = cgroups[row];
        return element("span", {}, name, name === path ? "" : element("small", {}, path));
      },
    },
    ...changeColumns(page, choice.column, (column) => {
      return cgroups.map((group, row) => group.values[column] ?? page.base?.cgroups[row][column - page.columns.length]);
    }),
    shareColumn(
      "share",
      values,
      values.reduce((a, b) => a + b, 0),
    ),
    ...counterColumns(
      page,
      (column) => column.scaled,
      (row, column) => cgroups[row].values[column],
    ),
  ];
  for (const source of new Set(cgroups.flatMap((group) => group.histograms.map((histogram) => histogram.source)))) {
    const of = (/** @type {number} */ row) => cgroups[row].histograms.find((histogram) => histogram.source === source);
    columns.push({
      title: `${source} p99`,
      value: (row) => of(row)?.quantiles[P99] ?? -1,
      cell: (row) => {
        const histogram = of(row);
        return histogram ? amount(histogram.quantiles[P99], histogram.unit) : "-";
      },
    });
  }
  const active = [...cgroups.keys()].filter(
    (row) =>
      cgroups[row].values.some(Boolean) || cgroups[row].histograms.length || page.base?.cgroups[row].some(Boolean),
  );
  table.show(columns, active, choice.cgroup);
}

export class FunctionTables {
  /** @param {import("./tree.js").Tree} tree @param {Choose} choose */
  constructor(tree, choose) {
    const pick = (/** @type {number} */ detail) => {
      choose({ detail });
      part("detail").scrollIntoView({ block: "nearest" });
    };
    this.tree = tree;
    this.top = new Table("function", 20, pick);
    this.lines = new Table("line", 5, undefined);
    this.callers = new Table("caller", 8, pick);
    this.callees = new Table("callee", 8, pick);
    part("functions").append(this.top.element);
  }

  /** @param {string} title @returns {TableColumn<number>} */
  nameColumn(title) {
    const { functions } = this.tree.page;
    return { title, value: (row) => functions[row], cell: (row) => element("span", { class: "code" }, functions[row]) };
  }

  /** @param {Choice} choice @param {boolean[] | undefined} found */
  show({ column, detail }, found) {
    const { tree } = this;
    const whole = tree.totals(column)[0];
    const own = tree.page.columns.map((_, index) => tree.own(index));
    const total = tree.inclusive(column);
    const before = tree.page.base ? tree.inclusive(tree.page.columns.length + column) : total;
    const rows = [...total.keys()].filter((row) => total[row] + before[row] > 0 && (!found || found[row]));
    const changed = changeColumns(tree.page, column, (index) => tree.own(index));
    // Sort by total first. The table's own sort is stable, so this breaks ties between equal self values.
    rows.sort((a, b) => total[b] - total[a]);
    const rank = changed[0]?.value ?? ((/** @type {number} */ row) => own[column][row]);
    const first = rows.reduce((best, row) => (rank(row) > rank(best) ? row : best), rows[0]);
    const chosen = total[detail] + before[detail] > 0 ? detail : first;
    const shares = [shareColumn("self", own[column], whole), shareColumn("total", total, whole)];
    const counters = counterColumns(
      tree.page,
      (each) => each.estimate !== null,
      (row, index) => own[index][row],
    );
    this.top.show([this.nameColumn("function"), ...changed, ...shares, ...counters], rows, chosen);

    part("detail").hidden = rows.length === 0;
    if (rows.length === 0) return;
    const { callers, callees } = tree.neighbours(column, chosen);
    const { key, unit } = tree.page.columns[column];
    const facts = `${amount(total[chosen], unit)} ${key} with its callees; ${percent(own[column][chosen] / total[chosen])} its own`;
    part("detail").replaceChildren(
      element("h3", { class: "code" }, tree.page.functions[chosen]),
      element("p", { class: "quiet" }, total[chosen] > 0 ? facts : "Only the base has it"),
      this.sourceLines(tree.lines(column, chosen), total[chosen]),
      this.neighbours(this.callers, "called by", callers, total[chosen]),
      this.neighbours(this.callees, "calls", callees, total[chosen]),
    );
  }

  /** @param {Float64Array} values @param {number} whole */
  sourceLines(values, whole) {
    const name = (/** @type {number} */ row) => this.tree.page.lines.names[row][1];
    /** @type {TableColumn<number>} */
    const line = { title: "line", value: name, cell: (row) => element("span", { class: "code" }, name(row)) };
    const rows = [...values.keys()].filter((row) => values[row] > 0);
    this.lines.show([line, shareColumn("share", values, whole)], rows, -1);
    return rows.length > 0 ? this.lines.element : "";
  }

  /** @param {Table} table @param {string} title @param {Float64Array} values @param {number} whole */
  neighbours(table, title, values, whole) {
    const rows = [...values.keys()].filter((row) => values[row] > 0);
    table.show([this.nameColumn(title), shareColumn("share", values, whole)], rows, -1);
    return rows.length > 0 ? table.element : "";
  }
}
