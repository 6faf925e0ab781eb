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
