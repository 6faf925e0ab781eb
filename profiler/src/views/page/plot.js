// Draws the chart: one value's bars, stacked by container, and the marks on the time axis.

import { element } from "./dom.js";
import { amount, localTime } from "./format.js";

/** @typedef {{name: string, path: string, colour: string, values: Float64Array[]}} Layer */

const PLOT_HEIGHT = 64;
const LEAST_TICK_WIDTH = 76;
/** Of more containers than these, one has a colour of its own only if it reaches this share of a plot's height. */
const FEW_TRACKS = 7;
const LEAST_HEIGHT = 0.1;
const TICK_SECONDS = [
  0.1, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400, 172800, 604800,
];

/** Where `ms` lies in `domain`, from 0 to 1. @param {Span} domain @param {number} ms */
export function placeIn([start, end], ms) {
  return Math.max(0, Math.min(1, (ms - start) / (end - start)));
}

/** Each value of `tracks` together, by slice. @param {Chart} chart @param {Chart["tracks"]} tracks */
export function bySlice(chart, tracks) {
  return chart.values.map((_, value) => {
    const sums = new Float64Array(chart.slices.length);
    for (const { values } of tracks) {
      for (let at = 0; at < values[value].length; at += 2) sums[values[value][at]] += values[value][at + 1];
    }
    return sums;
  });
}

/**
 * Draws a value, as a rate unless it is a level, and gives the figure at the top of the canvas in words.
 * @param {HTMLCanvasElement} canvas @param {Chart} chart @param {Span} domain @param {Layer[]} layers @param {number} value
 */
export function drawPlot(canvas, chart, domain, layers, value) {
  const { unit, is_level } = chart.values[value];
  const slices = [...chart.slices.entries()].filter(([, it]) => it.end_ms > domain[0] && it.start_ms < domain[1]);
  const height = (/** @type {Layer} */ layer, /** @type {number} */ index) => {
    return layer.values[value][index] * (is_level ? 1 : 1e9 / Math.max(1, chart.slices[index].recorded_ns));
  };
  // A sliver of a slice has too few samples to set the scale.
  const longest = Math.max(0, ...slices.map(([, slice]) => slice.recorded_ns));
  const solid = slices.filter(([, slice]) => slice.recorded_ns >= Math.min(longest, chart.slice_ms * 1e6) / 4);
  const top = Math.max(0, ...solid.map(([index]) => layers.reduce((sum, layer) => sum + height(layer, index), 0)));

  const density = Math.min(devicePixelRatio, 2);
  [canvas.width, canvas.height] = [canvas.clientWidth * density, PLOT_HEIGHT * density];
  const context = canvas.getContext("2d");
  for (const [index, { start_ms, end_ms }] of slices) {
    const [left, right] = [start_ms, end_ms].map((ms) => Math.round(placeIn(domain, ms) * canvas.width));
    const width = Math.max(1, right - left - (right - left >= 6 * density ? density : 0));
    let below = 0;
    for (const layer of context && top > 0 ? layers : []) {
      const [from, to] = [below, (below += height(layer, index))].map((it) =>
        Math.round(canvas.height * (1 - it / top)),
      );
      if (context) context.fillStyle = layer.colour;
      context?.fillRect(left, to, width, from - to);
    }
  }
  return top > 0 && top < 10 && !is_level ? `${top.toPrecision(2)}/s` : amount(top, unit) + (is_level ? "" : "/s");
}

/** A box over the plots. @param {Span} domain @param {Span} span @param {string} kind @param {string} [label] */
export function overlay(domain, span, kind, label = "") {
  const [left, right] = span.map((ms) => 100 * placeIn(domain, ms));
  const box = element(
    "div",
    { class: kind, style: `left: ${left}%; width: ${right - left}%` },
    element("span", {}, label),
  );
  box.classList.toggle("late", left > 80);
  box.hidden = span[1] <= domain[0] || span[0] >= domain[1];
  return box;
}

/** Labels at round local times. @param {Span} domain @param {number} width */
export function timeTicks(domain, width) {
  const least = ((domain[1] - domain[0]) * LEAST_TICK_WIDTH) / Math.max(width, LEAST_TICK_WIDTH);
  const step = TICK_SECONDS.map((seconds) => seconds * 1000).find((ms) => ms >= least) ?? least;
  const west = new Date(domain[0]).getTimezoneOffset() * 60_000;
  const labels = [];
  for (
    let ms = Math.ceil((domain[0] - west) / step) * step + west;
    (1 - placeIn(domain, ms)) * width > 56;
    ms += step
  ) {
    const { date, time } = localTime(ms);
    const text = time === "00:00:00" || step >= 86_400_000 ? date.slice(5) : step >= 60_000 ? time.slice(0, 5) : time;
    labels.push(element("span", { style: `left: ${100 * placeIn(domain, ms)}%` }, text));
  }
  return labels;
}

/** The paths of the containers that can be made out in some plot, the most prominent first. Of a few, those are all. @param {Chart} chart */
export function prominent(chart) {
  const tops = bySlice(chart, chart.tracks).map((sums) => sums.reduce((a, b) => Math.max(a, b), 1));
  const height = (/** @type {number[]} */ pairs, /** @type {number} */ value) => {
    const isDrawn = chart.values[value].key !== "samples" || chart.values.length === 1;
    return isDrawn
      ? pairs.reduce((most, figure, at) => (at % 2 === 1 ? Math.max(most, figure) : most), 0) / tops[value]
      : 0;
  };
  const tracks = chart.tracks.map(({ path, values }) => ({ path, height: Math.max(...values.map(height)) }));
  const seen = tracks.filter(
    ({ path, height }, rank) => path && (height >= LEAST_HEIGHT || rank < 3 || tracks.length <= FEW_TRACKS),
  );
  return seen.sort((a, b) => b.height - a.height).map(({ path }) => path);
}
