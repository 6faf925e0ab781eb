// Numbers in words, as the text tables show them, and names as numbers.

/** FNV-1a. @param {string} text @param {number} [hash] That of the text before. */
export function hashOf(text, hash = 0x811c9dc5) {
  for (let at = 0; at < text.length; at++) hash = Math.imul(hash ^ text.charCodeAt(at), 0x01000193);
  return hash >>> 0;
}

/** @param {number} value */
export function grouped(value) {
  return Math.round(value).toLocaleString("en-US");
}

/** @param {number} value @param {number} step @param {string[]} names */
function scaled(value, step, names) {
  let level = 0;
  for (; value >= 999.5 && level + 1 < names.length; level++) value /= step;
  return `${level === 0 || value >= 99.95 ? grouped(value) : value.toPrecision(3)} ${names[level]}`;
}

/** @param {number} value @param {string} unit */
export function amount(value, unit) {
  if (unit === "ns") return scaled(value, 1000, ["ns", "µs", "ms", "s"]);
  if (unit === "bytes") return scaled(value, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"]);
  return value < 1e6 ? grouped(value) : scaled(value, 1000, ["", "k", "M", "G", "T", "P", "E"]);
}

/** @param {number} share From 0 to 1. */
export function percent(share) {
  if (!Number.isFinite(share)) return "-";
  if (share === 0 || share === 1) return `${share * 100}%`;
  if (share < 0.0005) return "<0.1%";
  return share >= 0.9995 && share < 1 ? ">99.9%" : `${(share * 100).toFixed(1)}%`;
}

/** A counter's value, or why it has none. @param {number} value @param {Column} column */
export function counter(value, column) {
  return column.status === "counted" ? amount(value, column.unit) : column.status;
}

/** @param {Page} page @param {Ratio} ratio @param {number} value */
export function ratioText(page, ratio, value) {
  if (!Number.isFinite(value)) return "-";
  if (ratio.percent) return percent(value);
  const [above, below] = [page.columns[ratio.numerator].unit, page.columns[ratio.denominator].unit];
  const perSecond = below === "ns" && above !== "ns";
  const shown = perSecond ? value * 1e9 : value;
  return (shown >= 100 || shown === 0 ? amount(shown, above) : shown.toPrecision(3)) + (perSecond ? "/s" : "");
}

/**
 * The lowest value of a histogram page, which is a run of 16 buckets (see `profiler_common::bucket`). Page 0 holds the
 * values below 16, and each later page holds one power of two.
 * @param {number} page
 */
export function pageStart(page) {
  return page === 0 ? 0 : 2 ** (page + 3);
}

/**
 * The histogram page that holds `value`, plus the fraction of the way through that page.
 * @param {number} value
 */
export function pagePosition(value) {
  if (value < 16) return value / 16;
  const power = Math.floor(Math.log2(value));
  return power - 4 + value / 2 ** power;
}

/** The lowest and the highest value of a histogram's bucket. @param {number} index */
export function bucketBounds(index) {
  const width = 2 ** Math.max(0, Math.floor(index / 16) - 1);
  const low = index < 16 ? index : (16 + (index % 16)) * width;
  return [low, low + width - 1];
}

/** A round length of time. @param {number} ms */
export function length(ms) {
  const units = /** @type {const} */ ([
    [3_600_000, "h"],
    [60_000, "min"],
    [1000, "s"],
    [1, "ms"],
  ]);
  const [size, name] = units.find(([size]) => ms % size === 0) ?? units[3];
  return `${ms / size}\u00a0${name}`;
}

/** @param {number} value */
function twoDigits(value) {
  return String(value).padStart(2, "0");
}

/** A moment in the reader's time zone, as `--since` takes it. @param {number} ms */
export function localTime(ms) {
  const moment = new Date(ms);
  const east = -moment.getTimezoneOffset();
  const [date, time] = new Date(ms + east * 60_000).toISOString().slice(0, -1).split("T");
  const hours = `${twoDigits(Math.floor(Math.abs(east) / 60))}:${twoDigits(Math.abs(east) % 60)}`;
  return { date, time: time.replace(".000", ""), offset: east === 0 ? "UTC" : (east < 0 ? "-" : "+") + hours };
}

/** @param {Span} span */
export function timeRange([startMs, endMs]) {
  const [start, end] = [localTime(startMs), localTime(endMs)];
  const isSameZone = start.offset === end.offset;
  const from = `${start.date} ${start.time}${isSameZone ? "" : ` ${start.offset}`}`;
  return `${from} to ${start.date === end.date ? "" : `${end.date} `}${end.time} ${end.offset}`;
}

/** From the first start to the last end. @param {Span[]} spans @returns {Span} */
export function around(spans) {
  return spans.reduce(([start, end], span) => [Math.min(start, span[0]), Math.max(end, span[1])]);
}

/** The clock times that are covered, and the gaps in them. @param {Span[]} covered */
export function coverage(covered) {
  if (covered.length === 0) return "";
  const gaps = covered.slice(1).map((span, at) => /** @type {Span} */ ([covered[at][1], span[0]]));
  const missing = amount(1e6 * gaps.reduce((sum, [start, end]) => sum + end - start, 0), "ns");
  const which = gaps.length === 1 ? `a gap from ${timeRange(gaps[0])}` : `${grouped(gaps.length)} gaps`;
  return timeRange(around(covered)) + (gaps.length > 0 ? `, less ${missing} in ${which}` : "");
}
