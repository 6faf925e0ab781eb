// Where the figures of a window come from: the page's own data, or the agent that has served it.

import { around } from "./format.js";
import { cutPage } from "./window.js";

/** The times that the chart shows unless the reader says otherwise. */
export const USUAL_RANGE_MS = 15 * 60_000;

/** @param {number} ms */
export function isoTime(ms) {
  return new Date(ms).toISOString().replace(".000", "");
}

/** The fields that give `span`, in an address or to the agent. @param {string} prefix @param {Span | undefined} span */
export function spanFields(prefix, span) {
  return { [`${prefix}since`]: span && isoTime(span[0]), [`${prefix}until`]: span && isoTime(span[1]) };
}

/** @param {string} route @param {Record<string, string | undefined>} fields */
async function askAgent(route, fields) {
  // The page's own address may have the token in it, which `fetch` refuses. The browser sends that by itself.
  const url = new URL(`${location.pathname.replace(/\/*$/, "")}/page/${route}`, location.origin);
  for (const [name, value] of Object.entries(fields)) if (value !== undefined) url.searchParams.set(name, value);
  const answer = await fetch(url).catch(() => Promise.reject(new Error("the agent does not answer")));
  if (!answer.ok) throw new Error((await answer.text()).trim() || `the answer was ${answer.status}`);
  return answer.json();
}

export class Source {
  /** @param {Page} page The data that came with the page. */
  constructor(page) {
    this.page = page;
    /** A copy of the agent's page that has been saved is a file like any other. */
    this.agent = location.protocol.startsWith("http") ? page.agent : null;
  }

  /** @param {Times} times @returns {Promise<Page>} */
  async figures(times) {
    if (!this.agent) return cutPage(this.page, times);
    for (const [since, until] of [times.window, times.base].filter((span) => span !== undefined)) {
      if (until - since <= this.agent.most_window_ms) continue;
      const most = this.agent.most_window_ms / 60_000;
      throw new Error(`the agent serves the stacks of at most ${most} minutes at once; zoom in and choose less`);
    }
    const idle = [...new URLSearchParams(location.search)].find(([name]) => name.toLowerCase() === "idle")?.[1];
    return askAgent("data", { ...spanFields("", times.window), ...spanFields("base-", times.base), idle });
  }

  /** What the chart is to show. Unless the reader has said, that is their windows with some time around. @param {Times} times */
  range({ window: chosen, base, range }) {
    if (range !== undefined || !this.agent) return range;
    if (!chosen) return USUAL_RANGE_MS;
    const [start, end] = around(base ? [chosen, base] : [chosen]);
    const margin = Math.max(60_000, (end - start) / 2);
    return /** @type {Span} */ ([Math.max(0, start - margin), end + margin]);
  }

  /** @param {Span | number | undefined} range @returns {Promise<Chart | undefined>} */
  async chart(range) {
    if (!this.agent) return this.page.time?.chart;
    // The agent's own clock says when that was, since the reader's may be off.
    return askAgent("chart", typeof range === "number" ? { since: `${range}ms` } : spanFields("", range));
  }
}
