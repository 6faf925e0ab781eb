//! Flame graphs as SVG, drawn by inferno.

use std::io::Write;

use anyhow::Result;
use inferno::flamegraph::{self, Options};

use super::{View, folded, table};
use crate::profile::{Profile, sum};

/// inferno adds values up unchecked.
const MOST: u64 = 1 << 62;

pub fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> Result<()> {
    let measure = view.measure(profile)?;
    let stacks = folded::stacks(profile, view.by, measure);
    anyhow::ensure!(sum(stacks.values().copied()) < MOST, "the values are too large to draw");
    let lines: Vec<_> = stacks.into_iter().map(|(stack, value)| format!("{} {value}", unambiguous(stack))).collect();

    let mut options = Options::default();
    options.title = folded::frame_text(&format!("{}{}", measure.key(profile), table::over(profile)));
    options.subtitle = Some(table::trust(profile));
    options.count_name = folded::frame_text(match measure.unit(profile) {
        "count" => measure.key(profile),
        unit => unit,
    });
    let why_empty = profile.why_empty().unwrap_or("no stack has this value; `latency` records stacks with --stacks");
    draw(options, &lines, why_empty, out)
}

/// `stack` in a form that inferno cannot take for a comment, or for the first value of a differential line.
pub fn unambiguous(mut stack: String) -> String {
    if stack.starts_with("# ") {
        stack.replace_range(1..2, "\u{a0}");
    }
    let is_number = |word: &str| word.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    if let Some(space) = stack.rfind(' ').filter(|&space| is_number(&stack[space + 1..])) {
        stack.replace_range(space..=space, "\u{a0}");
    }
    stack
}

/// Draws folded `lines`, or says `why_empty` if there are none.
pub fn draw(mut options: Options<'_>, lines: &[String], why_empty: &str, out: &mut dyn Write) -> Result<()> {
    if lines.is_empty() {
        let open = r#"<svg xmlns="http://www.w3.org/2000/svg" width="1200" height="60">"#;
        let text = r#"<text x="20" y="35" font-family="sans-serif" font-size="15">"#;
        return Ok(writeln!(out, "{open}{text}No stacks: {why_empty}.</text></svg>")?);
    }
    options.deterministic = true;
    options.min_width = 0.05;
    Ok(flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), out)?)
}
