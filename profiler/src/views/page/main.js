// Reads the data, keeps what the reader chose, and has each part of the page show it.

import { Address } from "./address.js";
import { button, element, keepingFocus, part, typed } from "./dom.js";
import { Flame } from "./flame.js";
import { amount, pageStart } from "./format.js";
import { Histograms } from "./histograms.js";
import { FunctionTables, showContainers } from "./rankings.js";
import { Table } from "./table.js";
import { Tree } from "./tree.js";

const MOST_PROCESSES = 200;
/** A share of samples dropped, truncated or unnamed stands out from this percentage up. */
const WORRYING = 5;

/** @type {Page} */
const page = JSON.parse(part("data").textContent ?? "");
const counted = [...page.columns.keys()].filter((index) => page.columns[index].status === "counted");
const tree = new Tree(page);
const address = new Address(tree, ratios);
const { choice } = address.read();
let wasTyping = false;

/** @type {Choose} */
function choose(change) {
  Object.assign(choice, change);
  part("missing").textContent = "";
  keepingFocus(showAll);
  // Back undoes a whole search, not each letter.
  const isTyping = "search" in change;
  address.write(choice, !(isTyping && wasTyping));
  wasTyping = isTyping;
}

function followAddress() {
  const { choice: linked, missing } = address.read();
  Object.assign(choice, linked);
  wasTyping = false;
  typed("search", HTMLInputElement).value = choice.search;
  keepingFocus(showAll);
  if (choice.zoom !== linked.zoom) missing.push("stacks at its zoom");
  const text = `The link asks for what this profile lacks, so that is not applied: ${missing.join(", ")}.`;
  part("missing").textContent = missing.length > 0 ? text : "";
}

const flame = new Flame(tree, choose);
const histograms = new Histograms(page, choose);
const functionTables = new FunctionTables(tree, choose);
const containers = new Table("container", 8, (row) =>
  choose({ cgroup: row === choice.cgroup ? -1 : row, process: -1 }),
);

function showHeader() {
  document.title = `${page.title} · profiler`;
  part("title").textContent = page.title;
  part("when").textContent = page.start_ms
    ? `· ${new Date(page.start_ms).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "long" })}`
    : "";
  const meanings = [
    ["dropped", "lost their stack"],
    ["truncated", "do not reach their root"],
    ["unnamed", "end in code with no name"],
  ];
  const shares = meanings.map(([word, meaning], at) => {
    const worrying = parseFloat(page.shares[at].replace(">", "")) >= WORRYING;
    return element(
      "li",
      { class: worrying ? "warn" : "", title: `Samples that ${meaning}` },
      `${page.shares[at]} ${word}`,
    );
  });
  part("trust").append(element("li", {}, page.samples), ...shares);
  const notes = page.why_empty ? [`No samples: ${page.why_empty}.`, ...page.notes] : page.notes;
  part("notes").append(...notes.map((note) => element("li", {}, note)));
  if (page.columns.some((column) => column.estimate)) {
    part("estimates").textContent = "~ an estimate: divided among stacks by samples, or scaled from part of the time";
  }
}

/**
 * The ratios that can colour the graph: the named ones, such as IPC, and then each other counter divided by the value
 * that sizes the graph.
 * @param {number} column @returns {Ratio[]}
 */
function ratios(column) {
  const others = counted.filter((index) => index !== column && index < page.columns.length - 1);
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
    counted.map((index) => [index, (page.columns[index].estimate ? "~" : "") + page.columns[index].key]),
    choice.column,
  );
  showOptions(
    "colour",
    [
      [-1, "kind of code"],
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

showHeader();
part("containers").append(containers.element);
part("containers-section").hidden = !page.cgroups.some((group) => group.path.startsWith("/"));
part("flame-section").hidden = part("functions-section").hidden = page.rows.process.length === 0;
listen();
followAddress();
// How long the reader waited, for the benchmark.
document.documentElement.dataset.readyMs = performance.now().toFixed(0);
