// The buttons above the chart: its range, the chosen windows, and whether the page follows the present.

import { button, element, part, typed } from "./dom.js";
import { around, timeRange } from "./format.js";
import { USUAL_RANGE_MS, isoTime, spanFields } from "./source.js";

/** @typedef {import("./timeline.js").Timeline} Timeline */

const RANGES = new Map([
  ["5m", "5 minutes"],
  ["15m", "15 minutes"],
  ["1h", "hour"],
  ["6h", "6 hours"],
  ["24h", "24 hours"],
  ["7d", "7 days"],
]);
const UNIT_MS = new Map([
  ["s", 1000],
  ["m", 60_000],
  ["h", 3_600_000],
  ["d", 86_400_000],
]);
/** The agent refuses a longer chart. */
const LONGEST_RANGE_MS = 31 * 86_400_000;
const SHORTEST_LIVE_MS = 10_000;

/** `15m` in milliseconds, or NaN. @param {string} text */
export function lengthMs(text) {
  const [, number, unit] = /^(\d{1,5})([smhd])$/.exec(text) ?? [];
  return Number(number) * (UNIT_MS.get(unit) ?? NaN);
}

export class TimeControls {
  /**
   * @param {Go} go @param {Timeline} timeline @param {Page["agent"]} agent
   * @param {() => Span[]} shown The times that the figures cover.
   */
  constructor(go, timeline, agent, shown) {
    this.go = go;
    this.timeline = timeline;
    this.agent = agent;
    /** @type {Times | undefined} */
    this.times = undefined;
    /** The fields that keep the figures at the time that they show. There are none unless the page is live. */
    const pause = () => (agent && !timeline.times.window && shown().length > 0 ? spanFields("", around(shown())) : {});
    const setRange = (/** @type {number} */ start, /** @type {number} */ end) => {
      const range = [Math.max(0, start, end - LONGEST_RANGE_MS), end].map(Math.round).map(isoTime).join("/");
      go({ ...pause(), range });
    };
    /** A live chart goes on ending at the present. @param {Span} span */
    const zoom = ([start, end]) => {
      if (!agent || timeline.times.window) return setRange(start, end);
      const seconds = Math.ceil(Math.max(SHORTEST_LIVE_MS, Math.min(end - start, LONGEST_RANGE_MS)) / 1000);
      go({ range: seconds < 3600 ? `${seconds}s` : `${Math.floor(seconds / 60)}m` });
    };
    /** @param {string} id @param {(start: number, end: number, length: number) => void} action */
    const onClick = (id, action) => {
      part(id).addEventListener("click", () => {
        const { range } = timeline.times;
        const [start, end] = agent && Array.isArray(range) ? range : timeline.domain;
        action(start, end, end - start);
      });
    };
    onClick("earlier", (start, end, length) => setRange(start - length / 2, end - length / 2));
    onClick("later", (start, end, length) => setRange(start + length / 2, end + length / 2));
    onClick("zoom-out", (start, end, length) => zoom([start - 1.5 * length, end + 1.5 * length]));
    onClick("zoom-in", (start, end, length) => {
      const [from, to] = timeline.times.window ?? [start + length * 0.4, end - length * 0.4];
      zoom([from - (to - from) / 4, to + (to - from) / 4]);
    });
    onClick("compare", () => {
      part("compare").ariaPressed = String(part("compare").ariaPressed !== "true");
      this.show(timeline.times);
    });
    onClick("follow", () => {
      if (timeline.times.window) timeline.clear();
      else if (shown().length > 0) setRange(...timeline.domain);
    });
    const select = typed("range", HTMLSelectElement);
    select.addEventListener("change", () => go({ range: select.value }));
    select.hidden = part("earlier").hidden = part("later").hidden = !agent?.has_files;
    part("follow").hidden = part("live").hidden = !agent;
  }

  /** @param {Times} times */
  show(times) {
    const { window: chosen, base, range } = (this.times = times);
    const length = range ?? (chosen ? NaN : USUAL_RANGE_MS);
    const options = [...RANGES].map(
      ([text, words]) => new Option(`Last ${words}`, text, false, lengthMs(text) === length),
    );
    const other = Object.assign(new Option("Chosen range", "", false, true), { disabled: true });
    typed("range", HTMLSelectElement).replaceChildren(
      ...(options.some((it) => it.selected) ? [] : [other]),
      ...options,
    );
    const compare = typed("compare", HTMLButtonElement);
    compare.disabled = !chosen;
    if (!chosen) compare.ariaPressed = "false";
    typed("zoom-out", HTMLButtonElement).disabled = !this.agent && range === undefined;
    part("follow").textContent = chosen ? "Back to live" : "Pause";
    part("time-hint").textContent =
      compare.ariaPressed === "true" ? "Now drag over the window to compare with" : "Drag to choose a window";

    /** @param {string} kind @param {string} label @param {Span | undefined} span @param {() => void} remove */
    const chip = (kind, label, span, remove) => {
      return span
        ? [button(kind, remove, { class: kind, title: "Remove" }, element("b", {}, label), timeRange(span))]
        : [];
    };
    const swap = () => this.go({ ...spanFields("", base), ...spanFields("base-", chosen) });
    part("windows").replaceChildren(
      ...chip("base", "base ", base, () => this.go(spanFields("base-", undefined))),
      ...chip("window", base ? "new " : "", chosen, () => this.timeline.clear()),
      ...(base ? [button("swap", swap, { class: "tool" }, "Swap")] : []),
    );
  }
}
