// A card for each histogram, worst first. Each power of two is a button that shows the stacks from there up.

import { button, element, keepingFocus, part } from "./dom.js";
import { amount, grouped, pagePosition, pageStart, percent } from "./format.js";

/** @typedef {{cgroup: number, histogram: Distribution}} Card */
/** @typedef {{first: number, count: number}} Pages */

const BUCKETS_IN_PAGE = 16;
const BARS_IN_PAGE = 4;
const MOST_TICKS = 6;
const CULPRITS = 3;
export const P99 = 2;

export class Histograms {
  /** @param {Page} page @param {Choose} choose */
  constructor(page, choose) {
    this.page = page;
    this.choose = choose;
    this.limit = 6;
    /** @type {Map<string, Card[]>} */
    this.sources = new Map();
    /** The columns that have stacks with weights. @type {boolean[]} */
    this.weighted = [];
  }

  /** @param {Page} page */
  adopt(page) {
    this.page = page;
    this.sources.clear();
    page.cgroups.forEach(({ histograms }, cgroup) => {
      for (const histogram of histograms) {
        const cards = this.sources.get(histogram.source) ?? [];
        cards.push({ cgroup, histogram });
        this.sources.set(histogram.source, cards);
      }
    });
    for (const cards of this.sources.values())
      cards.sort((a, b) => b.histogram.quantiles[P99] - a.histogram.quantiles[P99]);
    this.weighted = page.rows.values.map((values) =>
      values.some((value, row) => value > 0 && page.rows.page[row] >= 0),
    );
  }

  /** @param {Choice} choice */
  show(choice) {
    const sections = [...this.sources].map(([source, all]) => {
      const column = this.page.columns.findIndex(({ key }, index) => key === source && this.weighted[index]);
      const cards = all.filter((card, rank) => rank < this.limit || card.cgroup === choice.cgroup);
      // One axis for all, so that cards can be compared.
      const pages = cards.flatMap(({ histogram }) =>
        histogram.buckets.map(([index]) => Math.floor(index / BUCKETS_IN_PAGE)),
      );
      const first = pages.reduce((a, b) => Math.min(a, b), Infinity);
      const axis = { first, count: pages.reduce((a, b) => Math.max(a, b), 0) - first + 1 };
      const hint =
        column < 0 ? "Capture with --stacks to see the code" : "Choose a bar to see the stacks from there up";
      const about = [all[0].histogram.meaning, hint].filter(Boolean).join(". ");
      const section = element(
        "section",
        {},
        element("h2", {}, source, " ", element("small", {}, about[0].toUpperCase() + about.slice(1))),
      );
      section.append(element("div", { class: "cards" }, ...cards.map((card) => this.card(card, axis, column, choice))));
      section.append(
        element("p", { class: "quiet fine" }, "Heights are square roots of counts, so that a thin tail shows"),
      );
      if (all.length > cards.length) {
        const more = () => {
          this.limit *= 3;
          keepingFocus(() => this.show(choice));
        };
        section.append(button(`more-${source}`, more, { class: "action" }, `Show more of ${grouped(all.length)}`));
      }
      return section;
    });
    part("histograms").replaceChildren(...sections);
  }

  /** @param {Card} card @param {Pages} pages @param {number} column @param {Choice} choice */
  card({ cgroup, histogram }, pages, column, choice) {
    const group = this.page.cgroups[cgroup];
    const key = `tail-${histogram.source}-${cgroup}`;
    const from = choice.cgroup === cgroup && choice.column === column ? choice.tail : -1;
    /** @param {number} tail */
    const select = (tail) => {
      if (column < 0) return;
      this.choose(tail === from ? { tail: -1 } : { tail, cgroup, column, process: -1 });
      if (tail !== from) part("flame-section").scrollIntoView({ block: "nearest" });
    };
    const names = ["count", "p50", "p90", "p99", "p99.9", "max", "sum"];
    const figures = [
      grouped(histogram.count),
      ...[...histogram.quantiles, histogram.sum].map((v) => amount(v, histogram.unit)),
    ];
    const list = names.map((name, at) => element("div", {}, element("dt", {}, name), element("dd", {}, figures[at])));
    const card = element(
      "div",
      { class: "card" },
      element("h3", { title: group.path }, group.name),
      element("dl", {}, ...list),
    );
    card.append(chart(histogram, pages, { key, from, select, live: column >= 0 }), ticks(pages, histogram.unit));
    card.append(...causes(histogram).map((cause) => element("p", {}, cause)));
    if (column >= 0) {
      const tail = Math.floor(pagePosition(histogram.quantiles[P99]));
      card.append(button(`${key}-p99`, () => select(tail), { class: "action" }, "Show the code behind p99"));
      const least = this.page.columns[column].min_weight;
      if (least > pageStart(from >= 0 ? from : tail)) {
        const text = `Stacks were kept only from ${amount(least, histogram.unit)} up, so they show only part of this tail`;
        card.append(element("p", { class: "warn" }, text));
      }
    }
    return card;
  }
}

/**
 * @param {Distribution} histogram @param {Pages} pages
 * @param {{key: string, from: number, select: (page: number) => void, live: boolean}} tail
 */
function chart(histogram, pages, { key, from, select, live }) {
  /** @type {number[]} */
  const bars = new Array(Math.max(0, pages.count) * BARS_IN_PAGE).fill(0);
  for (const [index, count] of histogram.buckets) {
    bars[Math.floor((index / BUCKETS_IN_PAGE - pages.first) * BARS_IN_PAGE)] += count;
  }
  const most = Math.max(...bars);
  const buttons = Array.from({ length: pages.count }, (_, at) => {
    const page = pages.first + at;
    const above = bars.slice(at * BARS_IN_PAGE).reduce((a, b) => a + b);
    const title = `From ${amount(pageStart(page), histogram.unit)} up: ${grouped(above)}, ${percent(above / histogram.count)}`;
    const heights = bars.slice(at * BARS_IN_PAGE, (at + 1) * BARS_IN_PAGE).map((count) => {
      return element("i", { style: `height: ${count && Math.max(3, 100 * Math.sqrt(count / most))}%` });
    });
    // The chart is one stop for the Tab key; the arrows move within it.
    const tabindex = page === Math.max(from, pages.first) ? "0" : "-1";
    const attributes = {
      title,
      tabindex,
      class: from >= 0 && page >= from ? "in" : "",
      "aria-pressed": String(page === from),
    };
    return button(`${key}-${page}`, () => select(page), attributes, ...heights);
  });
  const made = element(
    "div",
    { class: live ? "chart live" : "chart", role: "toolbar", "aria-label": histogram.source },
    ...buttons,
  );
  made.addEventListener("keydown", (event) => {
    const step = Number(event.key === "ArrowRight") - Number(event.key === "ArrowLeft");
    buttons[buttons.findIndex((own) => own === event.target) + step]?.focus();
  });
  return made;
}

/** @param {Pages} pages @param {string} unit */
function ticks({ first, count }, unit) {
  const place = (/** @type {number} */ value) => (pagePosition(value) - first) / count;
  const powers = (/** @type {number} */ base) => {
    return Array.from({ length: 64 }, (_, power) => base ** power).filter(
      (value) => place(value) >= 0 && place(value) < 0.92,
    );
  };
  const values =
    unit === "bytes" || powers(10).length < 2 || first === 0 ? powers(2).filter((v) => v >= 16) : powers(10);
  const shown = values.filter((_, at) => at % Math.ceil(values.length / MOST_TICKS) === 0);
  const label = (/** @type {number} */ value) => amount(value, unit).replace(/\.0+ /, " ");
  const labels = shown.map((value) => element("span", { style: `left: ${100 * place(value)}%` }, label(value)));
  return element("div", { class: "axis", "aria-hidden": "true" }, ...labels);
}

/** What is known about why the values are what they are. @param {Distribution} histogram */
function causes({ levels, unit, count, waited_behind, throttled_ns }) {
  const lines = levels.map((level) => {
    return `${level.source}: ${percent(level.count / count)}, p99 ${amount(level.quantiles[P99], unit)}`;
  });
  const whole = waited_behind.reduce((sum, [, waited]) => sum + waited, 0);
  const culprits = waited_behind.slice(0, CULPRITS).map(([name, waited]) => `${name} (${percent(waited / whole)})`);
  if (whole > 0) lines.push(`Waited behind ${culprits.join(", ")}`);
  if (throttled_ns > 0) lines.push(`Throttled by its CPU limit for ${amount(throttled_ns, "ns")}`);
  return lines;
}
