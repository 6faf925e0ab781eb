// Cuts a window of time out of a page's data, as `report --since --until` does with a profile.

import { bucketBounds, grouped, percent } from "./format.js";

/** The parts of a histogram's cells. profile/time/series.rs has their meanings. */
const PART = { sum: 0, firstBucket: 2, highest: 8192, lowest: 8193 };
const QUANTILES = [0.5, 0.9, 0.99, 0.999, 1];
const FLAW = { noStack: 1, truncated: 2, unnamed: 4 };

/** @param {number[]} values */
function sumOf(values) {
  return values.reduce((a, b) => a + b, 0);
}

/** @param {Distribution} whole @param {boolean[]} kept @param {number} share Of the time. @returns {Distribution} */
function cutHistogram(whole, kept, share) {
  /** @type {Map<number, number>} */
  const counts = new Map();
  let [sum, lowest, highest] = [0, Infinity, 0];
  for (let at = 0; at < whole.cells.length; at += 3) {
    const [slice, kind, value] = whole.cells.slice(at, at + 3);
    if (!kept[slice]) continue;
    if (kind === PART.sum) sum += value;
    else if (kind === PART.highest) highest = Math.max(highest, value);
    else if (kind === PART.lowest) lowest = Math.min(lowest, value);
    else if (kind >= PART.firstBucket)
      counts.set(kind - PART.firstBucket, (counts.get(kind - PART.firstBucket) ?? 0) + value);
  }
  const buckets = [...counts].sort((a, b) => a[0] - b[0]);
  const count = sumOf([...counts.values()]);
  const quantile = (/** @type {number} */ q) => {
    const rank = Math.ceil(q * count * (1 - 4 * Number.EPSILON));
    if (rank <= 1 || rank >= count) return rank <= 1 ? lowest : highest;
    let below = 0;
    const [index] = buckets.find(([, own]) => (below += own) >= rank) ?? [0];
    const [low, high] = bucketBounds(index).map((value) => Math.min(Math.max(value, lowest), highest));
    return low + Math.floor((high - low) / 2);
  };
  /** @type {Distribution["waited_behind"]} */
  const holders = whole.waited_behind.map(([name, , pairs]) => {
    return [name, sumOf(pairs.filter((_, at) => at % 2 === 1 && kept[pairs[at - 1]])), []];
  });
  return {
    ...whole,
    count,
    sum,
    buckets,
    quantiles: QUANTILES.map(quantile),
    levels: whole.levels.map((level) => cutHistogram(level, kept, share)).filter((level) => level.count > 0),
    waited_behind: holders.filter(([, waited]) => waited > 0).sort((a, b) => b[1] - a[1]),
    throttled_ns: whole.throttled_ns * share,
  };
}

/** As `Histogram::total_beside`. @param {Distribution} histogram @param {number} inRows @param {number} minWeight */
function totalBeside({ buckets, sum }, inRows, minWeight) {
  let [least, most] = [inRows, inRows];
  for (const [index, count] of buckets) {
    const [low, high] = bucketBounds(index);
    if (high < minWeight) least += low * count;
    if (low < minWeight) most += high * count;
  }
  return Math.min(Math.max(sum, least), most);
}

/** The values of each column in each row. Levels have no slices. @param {Page} page @param {Time} time @param {boolean[]} kept */
function cutRows({ columns, rows }, { cells }, kept) {
  const values = rows.values.map((all, column) => (columns[column].is_level ? all : all.map(() => 0)));
  for (let row = 0, at = 0; at < cells.length; row++) {
    for (let left = cells[at++]; left > 0; left--, at += 3) {
      // The samples are the first part of a row, and the last column of the page.
      if (kept[cells[at]]) values[(cells[at + 1] || columns.length) - 1][row] += cells[at + 2];
    }
  }
  return values;
}

/** @param {Page} page @param {number[][]} values @param {boolean[]} kept @param {number} share @returns {Group[]} */
function cutCgroups(page, values, kept, share) {
  const inRows = page.cgroups.map(() => page.columns.map(() => 0));
  page.rows.process.forEach((process, row) => {
    values.forEach((all, column) => (inRows[page.processes[process].cgroup][column] += all[row]));
  });
  return page.cgroups.map((group, index) => {
    const histograms = group.histograms.map((it) => cutHistogram(it, kept, share)).filter((it) => it.count > 0);
    // Waits that have no stack are only in their histogram.
    const total = (/** @type {number} */ own, /** @type {number} */ column) => {
      const { key, min_weight } = page.columns[column];
      if (column === page.columns.length - 1) return Math.max(own, sumOf(histograms.map(({ count }) => count)));
      const histogram = min_weight > 0 || own === 0 ? histograms.find(({ source }) => source === key) : undefined;
      return histogram && min_weight > 0 ? totalBeside(histogram, own, min_weight) : (histogram?.sum ?? own);
    };
    return { ...group, histograms, values: inRows[index].map(total) };
  });
}

/** @param {Page} page @param {Time} time @param {Span} window @returns {Page} */
function cutOne(page, time, [since, until]) {
  const { slices } = time.chart;
  const kept = slices.map(({ start_ms }) => start_ms >= since && start_ms < until);
  const own = slices.filter((_, slice) => kept[slice]);
  if (own.length === 0) throw new Error("no slice of this profile began in that window");
  const inWindow = (/** @type {number[]} */ all) => sumOf(all.filter((_, slice) => kept[slice]));
  const duration_ns = inWindow(slices.map(({ recorded_ns }) => recorded_ns));
  const [start, end] = [Math.min(...own.map((it) => it.start_ms)), Math.max(...own.map((it) => it.end_ms))];
  const covered = page.covered.map((span) => /** @type {Span} */ ([Math.max(start, span[0]), Math.min(end, span[1])]));
  const values = cutRows(page, time, kept);
  const flawed = (/** @type {number} */ flaw) =>
    sumOf(values[values.length - 1].filter((_, row) => Number(time.flaws[row]) & flaw));
  const [seen, withStack] = [inWindow(time.seen), sumOf(values[values.length - 1]) - flawed(FLAW.noStack)];
  const shares = [inWindow(time.dropped) / seen, flawed(FLAW.truncated) / withStack, flawed(FLAW.unnamed) / withStack];
  const isCounted = sumOf(time.seen) > 0;
  const levels = page.columns.filter(({ is_level }) => is_level).map(({ key }) => key);
  const notes = page.notes.map((note) => `Of the whole profile: ${note}`);
  if (levels.length > 0)
    notes.unshift(`${levels.join(", ")}: this page has the stacks only as they were at the end of the whole profile`);
  return {
    ...page,
    duration_ns,
    notes,
    covered: covered.filter((span) => span[0] < span[1]),
    samples: isCounted ? `${grouped(seen)} sample${seen === 1 ? "" : "s"}` : page.samples,
    shares: isCounted ? shares.map((share) => percent(share || 0)) : page.shares,
    cgroups: cutCgroups(page, values, kept, duration_ns / page.duration_ns),
    rows: { ...page.rows, values },
  };
}

/** @param {Page} page @param {Times} times @returns {Page} */
export function cutPage(page, { window: chosen, base }) {
  const { time } = page;
  if (!chosen) return page;
  if (!time) throw new Error("this profile has no time to choose a window from");
  const cut = cutOne(page, time, chosen);
  if (!base) return cut;
  const { covered, duration_ns, rows, cgroups } = cutOne(page, time, base);
  const scale = cut.duration_ns / (duration_ns || 1);
  return {
    ...cut,
    base: { covered, duration_ns, scale, values: rows.values, cgroups: cgroups.map(({ values }) => values) },
  };
}
