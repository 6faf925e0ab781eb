// How a value differs between the two sides of a comparison, and whether sampling error could explain that.

import { amount } from "./format.js";

/** Standard errors that a change must exceed. Chance does that once in two thousand times. */
const SURE = 3.5;

export class Change {
  /**
   * Each pair has the base's figure and then the new one.
   * @param {Page} page @param {number} column @param {number[]} values @param {number[]} samples
   */
  constructor(page, column, values, samples) {
    const { grain, is_level, unit } = page.columns[column];
    const scale = is_level ? 1 : (page.base?.scale ?? 1);
    const variance = (/** @type {number} */ side) => values[side] * Math.max(grain, values[side] / samples[side] || 0);
    const [before, after] = [0, 1].map((side) => (samples[side] > 0 ? variance(side) : values[side] * grain));
    this.unit = unit;
    /** The base's value for as much time or work as the new one. */
    this.before = values[0] * scale;
    this.after = values[1];
    this.by = this.after - this.before;
    // If nothing has changed, a short side that happens to have few samples would have had those of the other.
    const pooled = ((before + after) / (values[0] + values[1])) * (this.before + this.after * scale);
    this.isSure = Math.abs(this.by) > SURE * Math.sqrt(Math.max(before * scale ** 2 + after, pooled));
  }

  /** From -1 for all gone to 1 for all new. It is 0 unless the change is sure. */
  strength() {
    return this.isSure ? this.by / Math.max(this.before, this.after) : 0;
  }

  /** Sure changes come first, by their size, and then the rest by their value. */
  rank() {
    return this.isSure ? Math.abs(this.by) : -1 / (1 + Math.max(this.before, this.after));
  }

  text() {
    const size = amount(Math.abs(this.by), this.unit);
    if (!this.isSure) return "noise";
    return this.by > 0 ? `▲ ${size} more` : `▼ ${size} less`;
  }
}

/**
 * The change at one index of what `of` gives for a column. The base's columns come after the page's.
 * @param {Page} page @param {number} column @param {(column: number) => ArrayLike<number>} of
 */
export function changes(page, column, of) {
  const [count, samples] = [page.columns.length, page.columns.length - 1];
  const sides = [column, samples].map((own) => [of(count + own), of(own)]);
  return (/** @type {number} */ index) => {
    const [values, counts] = sides.map((pair) => pair.map((all) => all[index]));
    return new Change(page, column, values, counts);
  };
}
