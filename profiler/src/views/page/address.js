// The reader's choice as the end of the page's address, so that Reload, Back and links work.
//
// It holds names and no indices, so a link also fits a later profile of the same programs.

import { lengthMs } from "./controls.js";
import { hashOf, pagePosition, pageStart } from "./format.js";

/** @typedef {import("./tree.js").Tree} Tree */

/** How much of a name that is missing is shown. */
const LONGEST_NAME = 120;

const TIME_FIELDS = ["since", "until", "base-since", "base-until", "range"];

export function addressFields() {
  return new URLSearchParams(location.hash.slice(1));
}

/** @param {Record<string, string | undefined>} fields @param {boolean} isStep Whether Back should undo this change by itself. */
export function writeAddress(fields, isStep) {
  const given = Object.entries(fields).flatMap(([key, value]) => (value === undefined ? [] : [[key, value]]));
  const text = `#${new URLSearchParams(given)}`.replaceAll("%2F", "/").replaceAll("%3A", ":");
  if (text !== (location.hash || "#")) history[isStep ? "pushState" : "replaceState"](null, "", text);
}

/** A time with its offset, `2026-03-01T14:30:00Z`, or `@` and seconds since 1970. @param {string | undefined} text */
function parseTime(text = "") {
  // A `+` in an address reads as a space.
  const time = text
    .trim()
    .toUpperCase()
    .replace(/ ?UTC$/, "Z")
    .replace(/^(.{10}) /, "$1T")
    .replace(/ +\+?(?=\d)/, "+")
    .replace(" -", "-");
  if (/^@\d{1,11}(\.\d+)?$/.test(time)) return Math.round(Number(time.slice(1)) * 1000);
  return /^\d{4}-\d\d-\d\dT[\d:.]+(Z|[+-]\d\d:\d\d)$/.test(time) ? Date.parse(time) : NaN;
}

/** The times that the address holds. It throws if they are no times. @returns {Times} */
export function readTimes() {
  const fields = addressFields();
  /** @param {string} name @param {(string | undefined)[]} texts @returns {Span | undefined} */
  const span = (name, texts) => {
    if (texts.every((text) => text === undefined)) return undefined;
    const [start, end] = texts.map(parseTime);
    if (start >= 0 && start < end) return [start, end];
    const given = texts.map((text) => `“${(text ?? "").slice(0, LONGEST_NAME)}”`).join(" to ");
    throw new Error(`${name} must be two times such as 2026-03-01T14:30:00Z, the earlier first, and not ${given}`);
  };
  const [since, until, baseSince, baseUntil, range] = TIME_FIELDS.map((key) => fields.get(key) ?? undefined);
  const chosen = span("the link's window", [since, until]);
  return {
    window: chosen,
    base: chosen && span("the link's base", [baseSince, baseUntil]),
    range: lengthMs(range ?? "") || span("the link's range", range?.split("/") ?? []),
  };
}

export class Address {
  /** @param {Tree} tree @param {(column: number) => Ratio[]} ratios Those that can colour a column's graph. */
  constructor(tree, ratios) {
    const { page } = tree;
    this.tree = tree;
    this.ratios = ratios;
    const seen = new Set();
    // A process that has moved is in several cgroups.
    this.processes = page.processes.map(({ name, cgroup }) => {
      const unique = seen.has(name) ? `${name} in ${page.cgroups[cgroup].path}` : name;
      seen.add(name);
      return unique;
    });
  }

  /** A node's function, and a hash of the names on the way to it, which would be too long. @param {number} node */
  nodeName(node) {
    const { page, parent } = this.tree;
    let hash = hashOf("");
    for (let at = node; at > 0; at = parent[at]) hash = hashOf(`${page.functions[this.tree.function[at]]};`, hash);
    return `${page.functions[this.tree.function[node]]}@${hash.toString(36)}`;
  }

  /** @param {string} text */
  findNode(text) {
    const own = this.tree.page.functions.indexOf(text.slice(0, text.lastIndexOf("@")));
    return this.tree.function.findIndex((each, node) => node > 0 && each === own && this.nodeName(node) === text);
  }

  /** @param {Choice} choice @param {boolean} isStep */
  write({ column, ratio, cgroup, process, tail, detail, zoom, search }, isStep) {
    const { page } = this.tree;
    const fields = {
      ...Object.fromEntries([...addressFields()].filter(([key]) => TIME_FIELDS.includes(key))),
      container: page.cgroups[cgroup]?.path,
      process: this.processes[process],
      value: column === page.column ? undefined : page.columns[column].key,
      colour: this.ratios(column)[ratio]?.name,
      from: tail < 0 ? undefined : String(pageStart(tail)),
      search: search || undefined,
      function: page.functions[detail],
      zoom: zoom > 0 ? this.nodeName(zoom) : undefined,
    };
    writeAddress(fields, isStep);
  }

  /** The choice that the address holds, and what it names that this profile lacks. */
  read() {
    const { page } = this.tree;
    const fields = addressFields();
    /** @type {string[]} */
    const missing = [];
    /** @param {string} key @param {(text: string) => number} find @param {number} [otherwise] */
    const index = (key, find, otherwise = -1) => {
      const text = fields.get(key);
      const found = text === null ? -1 : find(text);
      if (text !== null && found < 0) missing.push(`${key} “${text.slice(0, LONGEST_NAME)}”`);
      return found < 0 ? otherwise : found;
    };
    const column = index(
      "value",
      (text) => page.columns.findIndex(({ key, status }) => key === text && status === "counted"),
      page.column,
    );
    /** @type {Choice} */
    const choice = {
      column,
      ratio: index("colour", (text) => this.ratios(column).findIndex(({ name }) => name === text)),
      cgroup: index("container", (text) => page.cgroups.findIndex(({ path, name }) => [path, name].includes(text))),
      process: index("process", (text) => this.processes.indexOf(text)),
      tail: index("from", (text) => (/^\d{1,20}$/.test(text) ? Math.floor(pagePosition(Number(text))) : -1)),
      detail: index("function", (text) => page.functions.indexOf(text)),
      zoom: index("zoom", (text) => this.findNode(text), 0),
      search: fields.get("search") ?? "",
    };
    return { choice, missing };
  }
}
