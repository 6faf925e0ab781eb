// The flame graph: a canvas that draws only the frames wide enough to see, so its cost does not grow with the profile.

import { changes } from "./change.js";
import { ORIGINS, RATIO_SPAN, changeColour, darkScheme, matchColour, neutralColour } from "./colours.js";
import { originColour, ratioColour } from "./colours.js";
import { element, part, typed } from "./dom.js";
import { amount, percent, ratioText } from "./format.js";

/** @typedef {import("./tree.js").Tree} Tree */
/** @typedef {{node: number, x: number, width: number, row: number}} Box */

const ROW_HEIGHT = 20;
const LEAST_WIDTH = 1;
/** Browsers refuse a much taller canvas. Zooming in shows the rest. */
const MOST_ROWS = 300;
const MOST_ANCESTORS = 30;

export class Flame {
  /** @param {Tree} tree @param {Choose} choose */
  constructor(tree, choose) {
    this.tree = tree;
    this.choose = choose;
    this.canvas = typed("flame", HTMLCanvasElement);
    this.column = 0;
    /** @type {Ratio | undefined} */
    this.ratio = undefined;
    /** Whether the search finds each function. @type {boolean[] | undefined} */
    this.found = undefined;
    /** The node that fills the width, and the one that the keys move. */
    this.focus = 0;
    this.cursor = 0;
    /** In preorder. @type {Box[]} */
    this.boxes = [];

    this.canvas.addEventListener("mousemove", (event) => this.describe(this.at(event)?.node ?? this.cursor));
    this.canvas.addEventListener("mouseleave", () => this.describe(this.cursor));
    this.canvas.addEventListener("click", (event) => this.zoom(this.at(event)?.node ?? this.focus));
    this.canvas.addEventListener("keydown", (event) => this.press(event));
    for (const change of ["focus", "blur"]) this.canvas.addEventListener(change, () => this.draw());
    part("reset").addEventListener("click", () => this.zoom(0));
    darkScheme.addEventListener("change", () => this.draw());
    addEventListener("resize", () => this.draw());
  }

  /** The same frames have other numbers in another tree, so the keys start again from the zoom. @param {Tree} tree @param {number} zoom */
  adopt(tree, zoom) {
    Object.assign(this, { tree, focus: zoom, cursor: zoom });
  }

  /** @param {number} node */
  change(node) {
    const { tree } = this;
    return tree.page.base ? changes(tree.page, this.column, (column) => tree.totals(column))(node) : undefined;
  }

  /** @param {Choice} choice @param {Ratio | undefined} ratio @param {boolean[] | undefined} found */
  show({ column, zoom }, ratio, found) {
    const hasMoved = zoom !== this.focus;
    Object.assign(this, { column, ratio, found, focus: zoom, cursor: hasMoved ? zoom : this.cursor });
    this.draw();
    if (hasMoved) this.reveal();
  }

  /** @param {number} node */
  zoom(node) {
    this.cursor = node;
    this.choose(node > 0 ? { zoom: node, detail: this.tree.function[node] } : { zoom: 0 });
  }

  /** @param {MouseEvent} event */
  at({ offsetX, offsetY }) {
    const row = Math.floor(offsetY / ROW_HEIGHT);
    return this.boxes.find((box) => box.row === row && offsetX >= box.x && offsetX < box.x + box.width);
  }

  /** @param {KeyboardEvent} event */
  press(event) {
    const { parent } = this.tree;
    const here = this.boxes.find((box) => box.node === this.cursor);
    const row = this.boxes.filter((box) => box.row === here?.row).map((box) => box.node);
    const callees = this.boxes.filter((box) => box.node > 0 && parent[box.node] === this.cursor);
    /** @type {Record<string, number | undefined>} */
    const moves = {
      ArrowLeft: row[row.indexOf(this.cursor) - 1],
      ArrowRight: row[row.indexOf(this.cursor) + 1],
      ArrowUp: parent[this.cursor],
      ArrowDown: callees.sort((a, b) => b.width - a.width)[0]?.node,
    };
    if (event.key in moves && !event.altKey) {
      this.cursor = moves[event.key] ?? this.cursor;
      this.draw();
      this.reveal();
    } else if (["Enter", " ", "Escape"].includes(event.key)) {
      this.zoom(event.key === "Escape" ? 0 : this.cursor);
    } else {
      return;
    }
    event.preventDefault();
  }

  /** Scrolls the cursor into view. */
  reveal() {
    const graph = part("graph");
    const top = (this.boxes.find((box) => box.node === this.cursor)?.row ?? 0) * ROW_HEIGHT;
    graph.scrollTop = Math.min(top, Math.max(graph.scrollTop, top + 4 * ROW_HEIGHT - graph.clientHeight));
  }

  /** @param {number} width */
  layOut(width) {
    const { parent, end } = this.tree;
    const totals = this.tree.totals(this.column);
    const ancestors = [];
    for (let node = this.focus; node > 0 && ancestors.length < MOST_ANCESTORS;)
      ancestors.unshift((node = parent[node]));
    this.boxes = ancestors.map((node, row) => ({ node, row, x: 0, width }));
    const scale = width / totals[this.focus];
    /** @param {Box} box */
    const place = (box) => {
      this.boxes.push(box);
      for (let node = box.node + 1, x = box.x; node < end[box.node] && box.row < MOST_ROWS; node = end[node]) {
        const own = totals[node] * scale;
        if (own >= LEAST_WIDTH) place({ node, x, width: own, row: box.row + 1 });
        x += own;
      }
    };
    place({ node: this.focus, x: 0, width, row: ancestors.length });
  }

  /** @param {number} node */
  name(node) {
    return node === 0 ? "all" : this.tree.page.functions[this.tree.function[node]];
  }

  /** @param {Ratio} ratio @param {number} node */
  ratioAt(ratio, node) {
    const below = this.tree.totals(ratio.denominator)[node];
    return below > 0 ? this.tree.totals(ratio.numerator)[node] / below : NaN;
  }

  /** @param {number} node */
  colour(node) {
    if (this.found) return this.found[this.tree.function[node]] ? matchColour() : neutralColour();
    if (this.ratio) return ratioColour(this.ratioAt(this.ratio, node) / this.ratioAt(this.ratio, 0));
    const change = this.change(node);
    if (change) return changeColour(change.strength());
    return originColour(this.tree.page.origins[this.tree.function[node]], this.name(node));
  }

  draw() {
    const { canvas } = this;
    const context = canvas.getContext("2d");
    if (!context) return;
    const width = canvas.clientWidth;
    this.layOut(width);
    if (!this.boxes.some((box) => box.node === this.cursor)) this.cursor = this.focus;
    const height = (this.boxes.reduce((most, box) => Math.max(most, box.row), 0) + 1) * ROW_HEIGHT;
    const density = Math.min(devicePixelRatio, 2);
    canvas.style.height = `${height}px`;
    [canvas.width, canvas.height] = [width * density, height * density];
    context.scale(density, density);
    const style = getComputedStyle(canvas);
    context.font = `12px ${style.getPropertyValue("--mono")}`;
    context.textBaseline = "middle";
    const letterWidth = context.measureText("m").width;

    for (const box of this.boxes) {
      const [left, top] = [Math.round(box.x), box.row * ROW_HEIGHT];
      const inner = Math.max(1, Math.round(box.x + box.width) - left - 1);
      context.globalAlpha = box.node < this.focus ? 0.55 : 1;
      context.fillStyle = this.colour(box.node);
      context.fillRect(left, top, inner, ROW_HEIGHT - 1);
      const [name, letters] = [this.name(box.node), Math.floor((inner - 6) / letterWidth)];
      context.fillStyle = context.strokeStyle = style.color;
      if (letters >= 3) {
        const label = name.length > letters ? `${name.slice(0, letters - 1)}…` : name;
        context.fillText(label, left + 4, top + ROW_HEIGHT / 2, inner - 6);
      }
      if (box.node === this.cursor && document.activeElement === canvas) {
        context.lineWidth = 2;
        context.strokeRect(left + 1, top + 1, inner - 2, ROW_HEIGHT - 3);
      }
    }
    typed("reset", HTMLButtonElement).disabled = this.focus === 0;
    this.describe(this.cursor);
    this.explain();
  }

  /** @param {number} node */
  describe(node) {
    const { page } = this.tree;
    const [totals, { key, unit }] = [this.tree.totals(this.column), page.columns[this.column]];
    const facts = [
      `${page.columns[this.column].estimate ? "~" : ""}${amount(totals[node], unit)} ${key}`,
      `${percent(totals[node] / totals[0])} of all`,
    ];
    if (node > this.focus && this.focus > 0) facts.push(`${percent(totals[node] / totals[this.focus])} of the zoom`);
    const change = this.change(node);
    if (change)
      facts.push(`base ${amount(this.tree.totals(page.columns.length + this.column)[node], unit)}`, change.text());
    if (this.ratio) facts.push(`${this.ratio.name} ${ratioText(page, this.ratio, this.ratioAt(this.ratio, node))}`);
    const text = totals[0] > 0 ? facts.join(" · ") : `No stack here has any ${key}`;
    part("frame").replaceChildren(element("b", { class: "code" }, this.name(node)), element("span", {}, text));
    this.canvas.title = this.name(node);
  }

  /** Says what the colours mean, and how much the search found. */
  explain() {
    const { tree, ratio, found } = this;
    const present = [...ORIGINS].filter(([letter]) => tree.page.origins.includes(letter));
    let legend = [
      ...present.map(([letter, { word }]) => [originColour(letter, word), word]),
      [neutralColour(), "no name"],
    ];
    let matched = "";
    if (found) {
      const totals = tree.totals(this.column);
      let sum = 0;
      for (let node = 1; node < tree.size;) {
        const hit = found[tree.function[node]];
        if (hit) sum += totals[node];
        node = hit || !totals[node] ? tree.end[node] : node + 1;
      }
      matched = sum > 0 ? `Found in ${percent(sum / totals[0])} of all` : "Nothing found";
      legend = [[matchColour(), "found"]];
    } else if (ratio) {
      const steps = /** @type {const} */ ([
        [1 / RATIO_SPAN, "≤ "],
        [1, ""],
        [RATIO_SPAN, "≥ "],
      ]);
      const whole = this.ratioAt(ratio, 0);
      legend = steps.map(([times, sign]) => [ratioColour(times), sign + ratioText(tree.page, ratio, times * whole)]);
    } else if (tree.page.base) {
      legend = [
        [changeColour(0.8), "more than in the base"],
        [changeColour(-0.8), "less"],
        [changeColour(0), "within sampling error"],
      ];
    }
    part("matched").textContent = matched;
    const shown = new Set(ratio && !found ? [this.column, ratio.numerator, ratio.denominator] : [this.column]);
    const estimates = [...shown].map((index) => tree.page.columns[index]).filter((column) => column.estimate);
    part("estimate").textContent = estimates.map((it) => `~${it.key} is an estimate: ${it.estimate}.`).join(" ");
    const swatches = legend.map(([colour, text]) =>
      element("span", {}, element("i", { style: `background: ${colour}` }), text),
    );
    part("legend").replaceChildren(...swatches);
  }
}
