// The top of the page: what was measured, when, and how far to trust it.

import { element, part } from "./dom.js";
import { amount, coverage } from "./format.js";

/** A share of samples dropped, truncated or unnamed stands out from this percentage up. */
const WORRYING = 5;
const FLAWS = [
  ["dropped", "lost their stack"],
  ["truncated", "do not reach their root"],
  ["unnamed", "end in code with no name"],
];

/** @param {number} ns */
function over(ns) {
  return ns > 0 ? ` over ${amount(ns, "ns")}` : "";
}

/** @param {Page} page */
export function showHeader(page) {
  const title = page.measured + over(page.duration_ns);
  document.title = `${title} · profiler`;
  part("title").textContent = title;
  part("when").textContent = page.covered.length > 0 ? `· ${coverage(page.covered)}` : "";
  const shares = FLAWS.map(([word, meaning], at) => {
    const worrying = parseFloat(page.shares[at].replace(">", "")) >= WORRYING;
    return element(
      "li",
      { class: worrying ? "warn" : "", title: `Samples that ${meaning}` },
      `${page.shares[at]} ${word}`,
    );
  });
  part("trust").replaceChildren(element("li", {}, page.samples), ...shares);
  const notes = page.why_empty ? [`No samples: ${page.why_empty}.`, ...page.notes] : page.notes;
  part("notes").replaceChildren(...notes.map((note) => element("li", {}, note)));
  part("estimates").textContent = page.columns.some((column) => column.estimate)
    ? "~ an estimate: divided among stacks by samples, or scaled from part of the time"
    : "";

  const lines = page.verdicts.map((verdict) => element("b", {}, verdict));
  if (page.base) {
    const { covered, duration_ns, scale } = page.base;
    const when = covered.length > 0 ? `, from ${coverage(covered)}` : "";
    const scaled = Math.abs(scale - 1) < 0.005 ? "" : ` Its sums are shown multiplied by ${scale.toPrecision(3)}.`;
    lines.push(element("span", {}, `Compared with a base${over(duration_ns)}${when}.${scaled}`));
  }
  part("comparison").replaceChildren(...lines);
}
