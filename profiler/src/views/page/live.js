// Follows the present on the agent's page, but not while the reader is reading.

import { part } from "./dom.js";

const REFRESH_MS = 5000;

/** Whether a change to the tables and the graph would move something that the reader may be looking at. */
export function isReading() {
  const figures = part("figures");
  return (
    figures.matches(":hover") ||
    figures.querySelector(":focus-visible:not(#search)") !== null ||
    getSelection()?.isCollapsed === false ||
    part("plots").getBoundingClientRect().bottom < 0
  );
}

/** The same for the chart. */
export function isChoosing() {
  return part("plots").matches(":hover, :focus-visible");
}

/** @param {"live" | "held" | "window" | "failed"} state @param {string} [reason] */
export function showState(state, reason = "") {
  const words = { live: "Live", held: "Held while you read", window: "Not live", failed: `Not live: ${reason}` };
  Object.assign(part("live"), { className: state, textContent: words[state], title: words[state] });
}

/** Calls `refresh` now and then, never twice at once, and not while nobody can see the page. @param {() => Promise<void>} refresh */
export function keepRefreshing(refresh) {
  setTimeout(async () => {
    const start = performance.now();
    if (!document.hidden) await refresh().catch((error) => showState("failed", error.message));
    // A page that is left open must not keep the agent busy.
    setTimeout(() => keepRefreshing(refresh), 10 * Math.max(0, performance.now() - start - REFRESH_MS / 10));
  }, REFRESH_MS);
}
