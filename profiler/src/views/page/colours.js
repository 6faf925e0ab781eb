// The colours of frames: by whose code they are, or by how a ratio compares with that of the whole profile.

import { hashOf } from "./format.js";

export const darkScheme = matchMedia("(prefers-color-scheme: dark)");

/** A ratio this many times the whole profile's, or that many times less, gets the strongest colour. */
export const RATIO_SPAN = 3;

/**
 * Every fill of one scheme is about as light as the others, so one text colour reads on all.
 * @param {number} chroma @param {number} hue @param {number} [shade] From 0 to 1.
 */
function fill(chroma, hue, shade = 0.5) {
  return `oklch(${darkScheme.matches ? 0.43 + 0.07 * shade : 0.8 + 0.08 * shade} ${chroma} ${hue})`;
}

export function matchColour() {
  return fill(0.16, 320, 0);
}

export function neutralColour() {
  return fill(0.008, 260, darkScheme.matches ? -0.8 : 1.2);
}

/**
 * What each letter of `page.origins` means. The application has the strongest colour, since that is what readers look for.
 * @type {Map<string, {word: string, chroma: number, hue: number}>}
 */
export const ORIGINS = new Map([
  ["a", { word: "application", chroma: 0.12, hue: 62 }],
  ["l", { word: "library", chroma: 0.06, hue: 150 }],
  ["r", { word: "runtime", chroma: 0.06, hue: 305 }],
  ["k", { word: "kernel", chroma: 0.07, hue: 235 }],
]);

/** A name sets only the shade, so that neighbours differ. @param {string} letter @param {string} name */
export function originColour(letter, name) {
  const origin = ORIGINS.get(letter);
  if (!origin) return neutralColour();
  const hash = hashOf(name.slice(0, 60));
  return fill(origin.chroma, origin.hue - 10 + ((hash >>> 8) % 20), ((hash >>> 20) % 100) / 100);
}

/** Blue for less and orange for more. @param {number} relative A ratio divided by the whole profile's. */
export function ratioColour(relative) {
  if (Number.isNaN(relative)) return neutralColour();
  const strength = Math.max(-1, Math.min(1, Math.log(relative) / Math.log(RATIO_SPAN)));
  return fill(0.13 * Math.abs(strength), strength < 0 ? 245 : 50, darkScheme.matches ? 0.5 : 0.8 - Math.abs(strength));
}

/** Blue for less and red for more. @param {number} strength From -1 to 1. */
export function changeColour(strength) {
  if (strength === 0) return neutralColour();
  const size = Math.abs(strength);
  return fill(0.04 + 0.12 * size, strength < 0 ? 250 : 22, darkScheme.matches ? 0.6 : 0.8 - 1.8 * size);
}

/** Neighbours in this list differ in hue and in lightness. */
const TRACK_HUES = [252, 62, 165, 335, 105, 295, 205];
export const TRACK_COLOURS = TRACK_HUES.length;

/** The colour of a container in the chart. Past the last, it is that of all others. @param {number} index */
export function trackColour(index) {
  const lightness = (darkScheme.matches ? 0.6 : 0.62) + (index % 2) * 0.13;
  return index < TRACK_COLOURS
    ? `oklch(${lightness} 0.13 ${TRACK_HUES[index]})`
    : `oklch(${darkScheme.matches ? 0.45 : 0.8} 0.01 260)`;
}
