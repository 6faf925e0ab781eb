// The chart of each value over time, on which the reader chooses a window, and a second one to compare it with.

import { TRACK_COLOURS, darkScheme, trackColour } from "./colours.js";
import { button, element, keepingFocus, part, typed } from "./dom.js";
import { amount, around, length, timeRange } from "./format.js";
import { bySlice, drawPlot, overlay, prominent, timeTicks } from "./plot.js";
import { isoTime, spanFields } from "./source.js";

/** @typedef {import("./plot.js").Layer} Layer */

export class Timeline {
  /** @param {Go} go @param {boolean} isOfAgent */
  constructor(go, isOfAgent) {
    this.go = go;
    this.isOfAgent = isOfAgent;
    /** @type {Chart} */
    this.chart = { slice_ms: 0, slices: [], covered: [], values: [], tracks: [], notes: [] };
    /** @type {Times} */
    this.times = {};
    /** @type {Column[]} */
    this.columns = [];
    /** The chosen container and value, as the address names them. */
    this.chosen = { container: "", value: "" };
    /** @type {Span} */
    this.domain = [0, 1];
    /** The containers that have a colour of their own, by their colours. @type {string[]} */
    this.coloured = [];
    /** @type {Layer[]} */
    this.layers = [];
    /** The keys of the values that are drawn. @type {string[]} */
    this.keys = [];
    /** From where a drag began to where it is, or the same for the keys. @type {Span | undefined} */
    this.marked = undefined;
    this.isDragging = false;
    /** The time that the figures below are of. @type {Span | undefined} */
    this.shown = undefined;
    this.listen(part("plots"));
    darkScheme.addEventListener("change", () => this.draw());
    addEventListener("resize", () => this.draw());
  }

  /** @param {HTMLElement} plots */
  listen(plots) {
    const timeAt = (/** @type {PointerEvent} */ { clientX }) => {
      const { left, width } = plots.getBoundingClientRect();
      return (
        this.domain[0] + Math.max(0, Math.min(0.9999, (clientX - left) / width)) * (this.domain[1] - this.domain[0])
      );
    };
    let key = "";
    plots.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      key = event.target instanceof HTMLElement ? (event.target.closest("figure")?.dataset.value ?? "") : "";
      plots.setPointerCapture(event.pointerId);
      this.isDragging = true;
      this.mark([timeAt(event), timeAt(event)]);
    });
    plots.addEventListener("pointermove", (event) => {
      this.mark([this.isDragging && this.marked ? this.marked[0] : timeAt(event), timeAt(event)]);
    });
    plots.addEventListener("pointerup", (event) => {
      if (this.isDragging) this.choose(event.shiftKey, key);
    });
    for (const end of ["pointercancel", "pointerleave", "blur"]) {
      plots.addEventListener(end, () => {
        this.isDragging &&= end === "blur";
        if (!this.isDragging) this.mark(undefined);
      });
    }
    plots.addEventListener("keydown", (event) => this.press(event));
  }

  /** The slices that are in view, in order, each with its index. */
  slices() {
    const inView = [...this.chart.slices.entries()].filter(
      ([, it]) => it.end_ms > this.domain[0] && it.start_ms < this.domain[1],
    );
    return inView.sort((a, b) => a[1].start_ms - b[1].start_ms);
  }

  /** Those that the pointer or the keys have marked. */
  markedSlices() {
    const [from, to] = [Math.min, Math.max].map((pick) => pick(...(this.marked ?? [NaN])));
    return this.slices().filter(([, slice]) => slice.end_ms > from && slice.start_ms <= to);
  }

  /** The window that holds just those. @returns {Span | undefined} */
  markedWindow() {
    const whole = this.markedSlices().map(([, { round_ms, end_ms }]) => {
      return /** @type {Span} */ ([round_ms, Math.max(end_ms, round_ms + this.chart.slice_ms)]);
    });
    return whole.length > 0 ? around(whole) : undefined;
  }

  /** @param {KeyboardEvent} event */
  press(event) {
    const starts = this.slices().map(([, slice]) => slice.start_ms);
    const from = this.marked?.[1] ?? this.times.window?.[0] ?? this.domain[1];
    const here = Math.max(0, starts.filter((ms) => ms <= from).length - 1);
    const page = Math.ceil(starts.length / 10);
    /** @type {Record<string, number>} */
    const moves = { ArrowLeft: -1, ArrowRight: 1, PageUp: -page, PageDown: page, Home: -Infinity, End: Infinity };
    if (event.key in moves && !event.altKey && starts.length > 0) {
      const to = starts[Math.max(0, Math.min(starts.length - 1, here + moves[event.key]))];
      this.mark([event.shiftKey ? (this.marked?.[0] ?? starts[here]) : to, to]);
    } else if (event.key === "Enter" || event.key === " ") {
      this.choose(event.shiftKey, "");
    } else if (event.key === "Escape") {
      this.clear();
    } else {
      return;
    }
    event.preventDefault();
  }

  /** @param {boolean} isBase @param {string} key Of the value on whose plot it was chosen. */
  choose(isBase, key) {
    const chosen = this.markedWindow();
    const compare = typed("compare", HTMLButtonElement);
    const asBase = (isBase || compare.ariaPressed === "true") && this.times.window !== undefined;
    if (this.isDragging) this.mark(undefined);
    this.isDragging = false;
    if (!chosen) return;
    compare.ariaPressed = "false";
    const hasStacks = !asBase && key !== this.chosen.value && this.columns.some((column) => column.key === key);
    // The agent's chart would move on, and a link would not show the same.
    const range =
      this.isOfAgent && !Array.isArray(this.times.range) ? { range: this.domain.map(isoTime).join("/") } : {};
    this.go({ ...spanFields(asBase ? "base-" : "", chosen), ...range, ...(hasStacks ? { value: key } : {}) });
  }

  clear() {
    this.go({ ...spanFields("", undefined), ...spanFields("base-", undefined), range: undefined });
  }

  /** @param {Span | undefined} marked */
  mark(marked) {
    this.marked = marked;
    const { chart, domain, times } = this;
    const gaps = chart.covered.slice(1).map((span, at) => overlay(domain, [chart.covered[at][1], span[0]], "gap"));
    const window = this.markedWindow();
    part("marks").replaceChildren(
      ...gaps,
      ...(this.shown && !times.window && this.isOfAgent ? [overlay(domain, this.shown, "shown", "shown below")] : []),
      ...(times.base ? [overlay(domain, times.base, "base", "base")] : []),
      ...(times.window ? [overlay(domain, times.window, "window", times.base ? "new" : "")] : []),
      ...(window ? [overlay(domain, window, "marked")] : []),
    );
    part("readout").textContent = window ? this.describe(window) : marked ? "Nothing was recorded here" : this.hint();
  }

  hint() {
    const [start, end] = this.domain;
    const slice = this.chart.slice_ms > 0 ? ` A bar is ${length(this.chart.slice_ms)}.` : "";
    const gaps = this.chart.covered.length > 1 ? " Gaps are hatched." : "";
    return (
      this.chart.notes[0] ??
      `${timeRange([Math.floor(start / 1000) * 1000, Math.ceil(end / 1000) * 1000])}.${slice}${gaps}`
    );
  }

  /** The marked slices' figures. @param {Span} window */
  describe(window) {
    const slices = this.markedSlices().map(([index]) => index);
    const facts = this.keys.map((key) => {
      const value = this.chart.values.findIndex((own) => own.key === key);
      if (value < 0) return `no ${key}`;
      const { unit, is_level } = this.chart.values[value];
      const sums = slices.map((index) => this.layers.reduce((sum, layer) => sum + layer.values[value][index], 0));
      return `${amount(is_level ? Math.max(...sums) : sums.reduce((a, b) => a + b), unit)} ${key}`;
    });
    return [timeRange(window), ...facts].join(" · ");
  }

  /**
   * @param {Chart} chart @param {Span | number | undefined} range
   * @param {boolean} keepsLayout Whether the legend and the list of plots must stay, so that nothing below them moves.
   */
  adopt(chart, range, keepsLayout) {
    this.chart = chart;
    const whole = chart.covered.length > 0 ? around(chart.covered) : undefined;
    const asked = Array.isArray(range) ? range : undefined;
    const [start, end] = [
      Math.max(asked?.[0] ?? 0, whole?.[0] ?? 0),
      Math.min(asked?.[1] ?? Infinity, whole?.[1] ?? Infinity),
    ];
    this.domain = whole && start < end ? [start, end] : (asked ?? [Date.now() - 60_000, Date.now()]);
    if (keepsLayout) return;
    // A container keeps its colour for as long as it stands out.
    const busiest = prominent(chart).slice(0, TRACK_COLOURS);
    const fresh = busiest.filter((path) => !this.coloured.includes(path));
    const stay = (/** @type {string} */ path) => (busiest.includes(path) ? path : (fresh.shift() ?? ""));
    this.coloured = Array.from({ length: TRACK_COLOURS }, (_, colour) => stay(this.coloured[colour]));
    const hasAny = (/** @type {number} */ value) => chart.tracks.some(({ values }) => values[value].length > 0);
    const keys = chart.values.filter((_, value) => hasAny(value)).map(({ key }) => key);
    this.keys = keys.filter((key) => key !== "samples" || keys.length === 1);
  }

  /** @param {Times} times @param {{container: string, value: string}} chosen @param {Page} page */
  show(times, chosen, { columns, covered }) {
    Object.assign(this, { times, chosen, columns, shown: covered.length > 0 ? around(covered) : undefined });
    this.draw();
  }

  /** @returns {Layer[]} */
  makeLayers() {
    const { chart, coloured } = this;
    const only = chart.tracks.find(
      ({ path, name }) => this.chosen.container && [path, name].includes(this.chosen.container),
    );
    const own = coloured.flatMap((path) => chart.tracks.filter((track) => path && track.path === path));
    const layers = (only ? [only] : own).map((track) => {
      return {
        ...track,
        colour: trackColour(Math.max(0, coloured.indexOf(track.path))),
        values: bySlice(chart, [track]),
      };
    });
    const rest = only ? [] : chart.tracks.filter((track) => !own.includes(track));
    const others = { name: "others", path: "", colour: trackColour(TRACK_COLOURS), values: bySlice(chart, rest) };
    return rest.length > 0 ? [...layers, others] : layers;
  }

  draw() {
    if (part("time-section").hidden) return;
    this.layers = this.makeLayers();
    const figures = this.keys.map((key) => {
      const [canvas, caption] = [element("canvas"), element("figcaption")];
      return { key, canvas, caption, figure: element("figure", { "data-value": key }, caption, canvas) };
    });
    part("figures-in-time").replaceChildren(...figures.map(({ figure }) => figure));
    for (const { key, canvas, caption } of figures) {
      const value = this.chart.values.findIndex((own) => own.key === key);
      const top = value < 0 ? "0" : drawPlot(canvas, this.chart, this.domain, this.layers, value);
      const mark = this.columns.some((column) => column.key === key && column.scaled) ? "~" : "";
      caption.append(element("b", {}, mark + key), ` up to ${top}`);
    }
    part("ticks").replaceChildren(...timeTicks(this.domain, part("ticks").clientWidth));
    const entry = (/** @type {Layer} */ { name, path, colour }) => {
      const content = [element("i", { style: `background: ${colour}` }), element("span", {}, name)];
      const isChosen = [path, name].includes(this.chosen.container);
      const pick = () => this.go({ container: isChosen ? undefined : path, process: undefined });
      return path
        ? button(`track-${path}`, pick, { title: path, "aria-pressed": String(isChosen) }, ...content)
        : element("p", {}, ...content);
    };
    keepingFocus(() => part("tracks").replaceChildren(...this.layers.map(entry)));
    this.mark(this.marked);
  }
}
