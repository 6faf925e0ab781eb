// Takes the place of inferno's search. That one counts only the frames in view and only once, so its share and its
// colours go stale at the next zoom. It also searches the figures that follow each name.

/* global get_params, parse_params, orig_save, searchcolor, searching */
{
  /** @typedef {{start: number, end: number}} Span */

  /** @param {string} id */
  const byId = (id) => /** @type {Element} */ (document.getElementById(id));

  /** The part of the whole value that a frame covers. @param {Element} rect @returns {Span} */
  const spanOf = (rect) => {
    const start = Number(rect.getAttribute("fg:x"));
    return { start, end: start + Number(rect.getAttribute("fg:w")) };
  };

  /** The frames that were found, by their starts. @type {Span[]} */
  let found = [];

  /** How much of `whole` was found. A frame inside another that was found adds nothing. @param {Span} whole */
  const shareOf = (whole) => {
    let [covered, reached] = [0, whole.start];
    for (const { start, end } of found) {
      const upTo = Math.min(end, whole.end);
      covered += Math.max(0, upTo - Math.max(start, reached));
      reached = Math.max(reached, upTo);
    }
    return `${((100 * covered) / (whole.end - whole.start)).toFixed(1)}%`;
  };

  const showShare = () => {
    if (!searching) return;
    const all = { start: 0, end: Number(byId("frames").getAttribute("total_samples")) };
    const inView = Array.from(byId("frames").querySelectorAll("g:not(.hide, .parent) > rect"), spanOf);
    const zoom = inView.reduce((a, b) => (b.end - b.start > a.end - a.start ? b : a));
    const ofZoom = zoom.end - zoom.start < all.end ? `, ${shareOf(zoom)} of the zoom` : "";
    // Frames that are too narrow to draw are not in the file.
    const atLeast = byId("search-script").classList.contains("partial") ? "at least " : "";
    byId("matched").classList.remove("hide");
    /** @type {Node} */ (byId("matched").firstChild).nodeValue = `Matched: ${atLeast}${shareOf(all)} of all${ofZoom}`;
  };

  /** A regular expression, or else plain text. @param {string} term @returns {(name: string) => boolean} */
  const matcher = (term) => {
    try {
      const pattern = new RegExp(term);
      return (name) => name === term || pattern.test(name);
    } catch {
      return (name) => name.includes(term);
    }
  };

  /** @param {string} term */
  const search = (term) => {
    const matches = matcher(term.trim());
    const rects = Array.from(byId("frames").querySelectorAll("rect")).filter((rect) => {
      const title = rect.parentElement?.querySelector("title")?.textContent ?? "";
      const name = title.replace(/ \([^(]*\)$/, "").replaceAll("\u00a0", " ");
      // inferno calls the root `all`, but that is no function.
      return matches(name) && !(name === "all" && title.includes(", 100%"));
    });
    for (const rect of rects) {
      orig_save(rect, "fill");
      rect.setAttribute("fill", searchcolor);
    }
    found = rects.map(spanOf).sort((a, b) => a.start - b.start);
    Object.assign(window, { searching: 1 });
    byId("search").classList.add("show");
    /** @type {Node} */ (byId("search").firstChild).nodeValue = "Reset Search";
    history.replaceState(null, "", parse_params({ ...get_params(), s: term }));
    showShare();
  };

  Object.assign(window, { search });
  // inferno's own listener comes first, and has zoomed by then.
  addEventListener("click", showShare);
}
