//! The SVG's search, in a real browser.

use profiler_tests::{Run, profiler};

use crate::browser::Browser;

fn open(folder: &tempfile::TempDir, stacks: &str) -> Browser {
    std::fs::write(folder.path().join("in.folded"), stacks).unwrap();
    Run::ok(profiler().current_dir(folder).args(["report", "in.folded", "-o", "out.svg"]));
    Browser::open_until(
        &folder.path().join("out.svg"),
        "globalThis.frames?.getAttribute?.('width') > 0 && searching === 0",
    )
}

fn matched(svg: &mut Browser) -> serde_json::Value {
    svg.eval("document.querySelector('#matched').textContent")
}

fn zoom(svg: &mut Browser, name: &str) {
    svg.eval(&format!(
        "[...document.querySelectorAll('#frames title')].find((it) => it.textContent.startsWith('{name} ')).parentNode.id = '{name}'"
    ));
    svg.click(&format!("#{name} rect"));
}

#[test]
fn the_share_that_a_search_matched_follows_the_zoom() {
    let folder = tempfile::tempdir().unwrap();
    let svg = &mut open(&folder, "main;read;copy 10\nmain;read;parse 30\nmain;write;copy;copy 45\nmain;write 15\n");
    svg.eval("search('^copy$')");
    assert_eq!(matched(svg), "Matched: 55.0% of all");
    zoom(svg, "read");
    assert_eq!(matched(svg), "Matched: 55.0% of all, 25.0% of the zoom");

    // A search that begins in a zoom finds the frames outside it too.
    svg.click("#search");
    assert_eq!(matched(svg), "");
    svg.eval("search('copy')");
    svg.click("#unzoom");
    assert_eq!(matched(svg), "Matched: 55.0% of all");
    assert_eq!(svg.eval("document.querySelectorAll(`#frames rect[fill='${searchcolor}']`).length"), 3);
    for figure in ["samples", "10", "all", "parse("] {
        svg.click("#search");
        svg.eval(&format!("search('{figure}')"));
        assert_eq!(matched(svg), "Matched: 0.0% of all", "{figure}");
    }
    svg.assert_quiet();
}

#[test]
fn the_share_is_a_lower_bound_where_frames_are_too_narrow_to_draw() {
    let folder = tempfile::tempdir().unwrap();
    let svg = &mut open(&folder, "main;copy 5000\nmain;parse 4999\nmain;rare;copy 1\n");
    svg.eval("search('copy')");
    assert_eq!(matched(svg), "Matched: at least 50.0% of all");
}
