// Reads the data, keeps what the reader chose, and has each part of the page show it.

import { Address, addressFields, readTimes, writeAddress } from "./address.js";
import { TimeControls } from "./controls.js";
import { button, keepingFocus, part, typed } from "./dom.js";
import { Flame } from "./flame.js";
import { amount, pageStart } from "./format.js";
import { showHeader } from "./header.js";
import { Histograms } from "./histograms.js";
import { isChoosing, isReading, keepRefreshing, showState } from "./live.js";
import { FunctionTables, showContainers } from "./rankings.js";
import { Source } from "./source.js";
import { Table } from "./table.js";
import { Timeline } from "./timeline.js";
import { Tree } from "./tree.js";

const MOST_PROCESSES = 200;

/** The figures that are shown: those that came with the page, or those of the chosen windows. @type {Page} */
let page = JSON.parse(part("data").textContent ?? "");
let tree = new Tree(page);
let address = new Address(tree, ratios);
const source = new Source(page);
const { choice } = address.read();
let wasTyping = false;
/** The chosen container is on the chart, but has nothing in the window. */
let isContainerAbsent = false;
/** The windows that `page` is of, and the range that the chart is of, as text. */
const loaded = { windows: "[null,null]", range: /** @type {string | undefined} */ (undefined) };
/** It rises with each change of the address, so that the answer to an earlier one is dropped. */
let visit = 0;

/** @type {Choose} */
function choose(change) {
  Object.assign(choice, change);
  part("missing").textContent = "";
  isContainerAbsent = false;
  keepingFocus(showAll);
  // Back undoes a whole search, not each letter.
  const isTyping = "search" in change;
  address.write(choice, !(isTyping && wasTyping));
  wasTyping = isTyping;
  showTimes(timeline.times);
}

/** @type {Go} */
function go(fields) {
  writeAddress({ ...Object.fromEntries(addressFields()), ...fields }, true);
  followAddress();
}

const flame = new Flame(tree, choose);
const histograms = new Histograms(page, choose);
const functionTables = new FunctionTables(tree, choose);
const containers = new Table("container", 8, (row) =>
  choose({ cgroup: row === choice.cgroup ? -1 : row, process: -1 }),
);
const timeline = new Timeline(go, source.agent !== null);
const timeControls = new TimeControls(go, timeline, source.agent, () => page.covered);

/** Shows `next` with the choice that the address has. @param {Page} next */
function showPage(next) {
  if (next !== page) {
    page = next;
    tree = functionTables.tree = new Tree(page);
    address = new Address(tree, ratios);
  }
  const { choice: linked, missing } = address.read();
  if (flame.tree !== tree) flame.adopt(tree, linked.zoom);
  histograms.adopt(page);
  Object.assign(choice, linked);
  const search = typed("search", HTMLInputElement);
  if (search.value !== choice.search) search.value = choice.search;
  showHeader(page);
  part("figures").hidden = part("summary").hidden = part("notes").hidden = false;
  part("containers-section").hidden = page.cgroups.every((group) => group.path === "[unknown]");
  // Histograms lead to the code only where they are what the graph is about. Otherwise they would keep it far from the chart.
  const leadsToCode = page.rows.process.length === 0 || page.rows.page.some((weights) => weights >= 0);
  if (leadsToCode !== (part("histograms").nextElementSibling !== null)) {
    part("figures").insertBefore(part("histograms"), leadsToCode ? part("flame-section") : null);
  }
  const container = addressFields().get("container");
  const group = page.cgroups[choice.cgroup];
  const hasAny = group && (page.base || group.values.some(Boolean) || group.histograms.length > 0);
  const absent = timeline.chart.tracks.find(({ path, name }) => !hasAny && [path, name].some((it) => it === container));
  isContainerAbsent = absent !== undefined;
  keepingFocus(showAll);
  if (choice.zoom !== linked.zoom) missing.push("stacks at its zoom");
  const text = `The link asks for what this ${page === source.page ? "profile" : "window"} lacks, so that is not applied`;
  part("missing").textContent = missing.length > 0 ? `${text}: ${missing.join(", ")}.` : "";
  if (absent)
    part("missing").textContent = `${absent.name} has nothing in this window. Choose another, or another container.`;
}

/** @param {Times} times */
function showTimes(times) {
  const container = addressFields().get("container") ?? "";
  timeline.show(times, { container, value: page.columns[choice.column].key }, page);
  if (times !== timeControls.times) keepingFocus(() => timeControls.show(times));
}

/** Shows what the address asks for. Figures of another window than that are never left standing. */
async function followAddress() {
  const own = ++visit;
  wasTyping = false;
  /** @type {string[]} */
  const failures = [];
  /** @template T @param {() => T | Promise<T>} work */
  const attempt = async (work) => {
    try {
      return await work();
    } catch (error) {
      failures.push(error instanceof Error ? error.message : String(error));
    }
  };
  const asked = await attempt(readTimes);
  const times = asked ?? {};
  const range = source.range(times);
  const wanted = { windows: JSON.stringify([times.window, times.base]), range: JSON.stringify([range]) };
  showTimes(times);
  showState(times.window ? "window" : "live");
  document.body.ariaBusy = "true";
  const [chart, next] = await Promise.all([
    wanted.range === loaded.range ? undefined : attempt(() => source.chart(range)),
    asked && (wanted.windows === loaded.windows ? page : attempt(() => source.figures(times))),
  ]);
  if (own !== visit) return;
  document.body.ariaBusy = "false";
  if (chart) {
    loaded.range = wanted.range;
    part("time-section").hidden = !source.agent && chart.slices.length < 2;
    timeline.adopt(chart, range, false);
  }
  if (next) {
    loaded.windows = wanted.windows;
    showPage(next);
  } else {
    part("figures").hidden = part("summary").hidden = part("notes").hidden = true;
    part("when").textContent = part("missing").textContent = "";
  }
  part("failure").textContent = failures.length > 0 ? `This cannot be shown: ${failures.join("; ")}.` : "";
  if (failures.length > 0 && !times.window) showState("failed", failures[0]);
  showTimes(times);
}

/** Brings the agent's page up to the present, as far as that moves nothing under the reader's eyes. */
async function refresh() {
  const [own, { times }] = [visit, timeline];
  if (times.window || document.body.ariaBusy === "true") return;
  if (part("failure").textContent) return followAddress();
  const range = source.range(times);
  const isHeld = () => isReading() || isChoosing();
  const chart = typeof range === "number" && !isChoosing() ? await source.chart(range) : undefined;
  const next = isHeld() ? undefined : await source.figures(times);
  if (own !== visit) return;
  if (chart && !isChoosing()) timeline.adopt(chart, range, isHeld());
  if (next && !isHeld()) showPage(next);
  showTimes(times);
  showState(isHeld() ? "held" : "live");
}

function counted() {
  return [...page.columns.keys()].filter((index) => page.columns[index].status === "counted");
}

/**
 * The ratios that can colour the graph: the named ones, such as IPC, and then each other counter divided by the value
 * that sizes the graph.
 * @param {number} column @returns {Ratio[]}
 */
function ratios(column) {
  const others = counted().filter((index) => index !== column && index < page.columns.length - 1);
  const against = others.map((numerator) => {
    const name = `${page.columns[numerator].key} per ${page.columns[column].key}`;
    return { name, numerator, denominator: column, percent: false };
  });
  return [...page.ratios, ...against].map((ratio) => {
    const isEstimate = page.columns[ratio.numerator].estimate || page.columns[ratio.denominator].estimate;
    return isEstimate ? { ...ratio, name: `~${ratio.name}` } : ratio;
  });
}

/** Whether the search finds each function, if there is a search. */
function searched() {
  const text = choice.search.trim();
  if (!text) return undefined;
  let pattern = new RegExp(text.replace(/[^\w\s]/g, "\\$&"), "i");
  try {
    if (/^\/.+\/$/.test(text)) pattern = new RegExp(text.slice(1, -1), "i");
  } catch {
    // Not a regular expression, or not yet: it is searched for as text.
  }
  return page.functions.map((name) => pattern.test(name));
}

/** The busiest processes of the chosen cgroup. @returns {[number, string][]} */
function processes() {
  const sums = new Float64Array(page.processes.length);
  page.rows.process.forEach((process, row) => (sums[process] += page.rows.values[choice.column][row]));
  const listed = [...sums.keys()].filter(
    (index) => choice.cgroup < 0 || page.processes[index].cgroup === choice.cgroup,
  );
  listed.sort((a, b) => sums[b] - sums[a]);
  return listed
    .filter((index, rank) => rank < MOST_PROCESSES || index === choice.process)
    .map((index) => [index, page.processes[index].name]);
}

/** @param {string} id @param {[number, string][]} options @param {number} chosen */
function showOptions(id, options, chosen) {
  typed(id, HTMLSelectElement).replaceChildren(
    ...options.map(([value, text]) => new Option(text, String(value), false, value === chosen)),
  );
}

function showControls() {
  showOptions(
    "value",
    counted().map((index) => [index, (page.columns[index].estimate ? "~" : "") + page.columns[index].key]),
    choice.column,
  );
  showOptions(
    "colour",
    [
      [-1, page.base ? "change" : "kind of code"],
      ...ratios(choice.column)
        .map(({ name }) => name)
        .entries(),
    ],
    choice.ratio,
  );
  showOptions("process", [[-1, "all"], ...processes()], choice.process);
  const filters = [];
  if (choice.cgroup >= 0) {
    filters.push(
      button(
        "cgroup",
        () => choose({ cgroup: -1 }),
        { title: "Show all containers" },
        page.cgroups[choice.cgroup].name,
      ),
    );
  }
  if (choice.tail >= 0) {
    const { key } = page.columns[choice.column];
    const { unit, min_weight } = page.columns[key === "samples" ? 0 : choice.column];
    const least = amount(Math.max(pageStart(choice.tail), min_weight), unit);
    const why = min_weight > pageStart(choice.tail) ? " (--min-weight left out the rest)" : "";
    const text = `${key === "samples" ? "weight" : key} ≥ ${least}${why}`;
    filters.push(button("tail", () => choose({ tail: -1 }), { title: "Show all weights" }, text));
  }
  part("filters").replaceChildren(...filters);
}

function showAll() {
  const found = searched();
  part("flame-section").hidden = part("functions-section").hidden = page.rows.process.length === 0 || isContainerAbsent;
  tree.filter(choice);
  if (!tree.totals(choice.column)[choice.zoom]) choice.zoom = 0;
  showContainers(page, containers, choice);
  histograms.show(choice);
  showControls();
  functionTables.show(choice, found);
  flame.show(choice, ratios(choice.column)[choice.ratio], found);
}

function listen() {
  /** @param {string} id @param {(value: number) => Partial<Choice>} change */
  const onSelect = (id, change) => {
    const select = typed(id, HTMLSelectElement);
    select.addEventListener("change", () => choose(change(Number(select.value))));
  };
  onSelect("value", (column) => ({ column, ratio: choice.ratio < page.ratios.length ? choice.ratio : -1 }));
  onSelect("colour", (ratio) => ({ ratio }));
  onSelect("process", (process) => ({ process }));
  const search = typed("search", HTMLInputElement);
  search.addEventListener("input", () => choose({ search: search.value }));
  addEventListener("popstate", followAddress);
  addEventListener("keydown", (event) => {
    if (event.key === "/" && event.target !== search) {
      event.preventDefault();
      search.focus();
    }
  });
}

part("containers").append(containers.element);
part("time-section").hidden = !source.agent;
listen();
if (source.agent) keepRefreshing(refresh);
followAddress().then(() => {
  // How long the reader waited, for the benchmark.
  document.documentElement.dataset.readyMs = performance.now().toFixed(0);
});
