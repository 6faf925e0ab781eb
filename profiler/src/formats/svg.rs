//! Flame graphs as SVG, drawn by inferno.

use std::io::Write;

use anyhow::{Context, Result};
use inferno::flamegraph::{self, Options, TextTruncateDirection, color::BackgroundColor};

use super::folded;
use crate::profile::{Profile, sum};
use crate::views::{View, table};

const SEARCH: &str = include_str!("svg_search.js");
/// The limit on the sum of all values. inferno does not check its arithmetic for overflow.
const MOST: u64 = 1 << 62;
/// Frames that have less than this percentage are not drawn.
const NARROWEST: f64 = 0.05;

pub fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> Result<()> {
    let measure = view.measure(profile)?;
    let stacks = folded::stacks(profile, view.by, measure)?.into_iter().map(|(stack, value)| (stack, None, value));
    let heading = Heading {
        title: format!("{}{}", measure.key(profile), table::over(profile)),
        subtitle: Vec::from_iter([table::trust(profile)].into_iter().chain(table::covers(&profile.covered())))
            .join(". "),
        unit: if measure.unit(profile) == "count" { measure.key(profile) } else { measure.unit(profile) },
        why_empty: profile.why_empty().unwrap_or("no stack has this value; `latency` records stacks with --stacks"),
    };
    draw(&heading, stacks.collect(), out)
}

/// The words around a flame graph.
pub struct Heading<'a> {
    pub title: String,
    pub subtitle: String,
    pub unit: &'a str,
    pub why_empty: &'static str,
}

/// Draws folded stacks, each with its value and, for a differential graph, the value that it had before.
pub fn draw(heading: &Heading<'_>, mut stacks: Vec<(String, Option<u64>, u64)>, out: &mut dyn Write) -> Result<()> {
    if stacks.is_empty() {
        let open = r#"<svg xmlns="http://www.w3.org/2000/svg" width="1200" height="60">"#;
        let text = r#"<text x="20" y="35" font-family="sans-serif" font-size="15">"#;
        return Ok(writeln!(out, "{open}{text}No stacks: {}.</text></svg>", heading.why_empty)?);
    }
    let total = sum(stacks.iter().flat_map(|&(_, before, value)| [before.unwrap_or(0), value]));
    anyhow::ensure!(total < MOST, "the values are too large to draw");

    let mut options = Options::default();
    options.title = folded::frame_text(&heading.title);
    options.subtitle = Some(folded::frame_text(&heading.subtitle));
    options.count_name = folded::frame_text(heading.unit);
    options.bgcolors = Some(BackgroundColor::Grey);
    options.text_truncate_direction = TextTruncateDirection::Right;
    options.deterministic = true;
    options.min_width = NARROWEST;
    // inferno merges frames only across neighbouring lines, and normally sorts the lines as text. That puts `f2`
    // between `f` and `f;g`, so `f` would be drawn twice. We sort frame by frame instead, and ask for a flame chart so
    // that inferno keeps our order. It reads a flame chart's lines from last to first, so we sort in reverse.
    options.flame_chart = true;
    stacks.sort_unstable_by(|a, b| b.0.split(';').cmp(a.0.split(';')));
    let narrowest = sum(stacks.iter().map(|&(.., value)| value)) as f64 * NARROWEST / 100.0;
    let is_whole = stacks.iter().all(|&(.., value)| value == 0 || value as f64 >= narrowest);
    let line = |(stack, before, value): (String, Option<u64>, u64)| {
        // inferno reads a line that ends in two numbers as differential, so it would take the 2 of a leaf called
        // `worker 2` for a value.
        let stack = spaced_numbers_joined(&stack);
        before.map_or_else(|| format!("{stack} {value}"), |before| format!("{stack} {before} {value}"))
    };
    let lines: Vec<_> = stacks.into_iter().map(line).collect();
    let mut drawn = Vec::new();
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), &mut drawn)?;
    out.write_all(drawn.trim_ascii_end().strip_suffix(b"</svg>").context("the graph has no end")?)?;
    Ok(writeln!(
        out,
        r#"<script id="search-script" class="{}"><![CDATA[{SEARCH}]]></script></svg>"#,
        if is_whole { "" } else { "partial" }
    )?)
}

/// `stack` with a no-break space for each space before a digit or a dot.
fn spaced_numbers_joined(stack: &str) -> String {
    let mut words = stack.split(' ');
    let mut joined = String::from(words.next().unwrap_or_default());
    for word in words {
        joined.push(if word.starts_with(|c: char| c.is_ascii_digit() || c == '.') { '\u{a0}' } else { ' ' });
        joined.push_str(word);
    }
    joined
}
