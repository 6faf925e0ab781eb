//! Folded stacks: one line a stack, its frames joined by `;`, then a space and its value.

mod read;

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::{Result, ensure};

pub use read::read;

use crate::clock_time::Local;
use crate::profile::{Frame, Functions, Kind, Measure, Profile, add, sum};
use crate::text::printable;
use crate::units::amount;
use crate::views::{By, View};

/// The limit on the text of all stacks. The lines are sorted in memory, and each repeats its functions' names in full,
/// so even a small profile with long names could take any amount.
const MOST_BYTES: u64 = 2 << 30;

/// `name` as a frame. The format has no escapes, so a `;` becomes a `:`.
pub fn frame_text(name: &str) -> String {
    // U+FEFF would be read back as a byte order mark. U+FFFE and U+FFFF are not allowed in XML, and so not in SVG.
    let name = printable(name.trim()).replace(';', ":").replace(['\u{feff}', '\u{fffe}', '\u{ffff}'], "\u{fffd}");
    match name.as_str() {
        "" => Frame::UNKNOWN.into(),
        comment if comment == "#" || comment.starts_with("# ") => format!("\\{name}"),
        _ => name,
    }
}

/// The value of each distinct stack that has one, by its text.
pub fn stacks(profile: &Profile, by: By, measure: Measure) -> Result<BTreeMap<String, u64>> {
    stacks_renamed(profile, by, measure, str::to_owned)
}

/// Like [`stacks`], with each function under the name that `rename` gives it.
pub fn stacks_renamed(
    profile: &Profile,
    by: By,
    measure: Measure,
    rename: fn(&str) -> String,
) -> Result<BTreeMap<String, u64>> {
    let functions = Functions::of(profile);
    let names: Vec<_> = functions.names().map(|name| frame_text(&rename(name))).collect();
    let lengths = profile.stacks.iter().map(|(stack, sums)| {
        let lines = if by == By::Time { sums.by_slice.of(measure.part()).count() } else { 1 };
        sum(functions.path(stack).map(|function| names[function as usize].len() as u64)).saturating_mul(lines as u64)
    });
    let is_level = matches!(measure, Measure::Column(index) if profile.columns[index].kind != Kind::Sum);
    ensure!(
        by != By::Time || !is_level,
        "memory that is held has no stacks by time; the table and the page have its totals"
    );
    let times = Vec::from_iter(
        profile
            .timeline
            .slices()
            .filter(|_| by == By::Time)
            .map(|(ns, span)| Local::of(span.shown_start(ns)).to_string()),
    );
    ensure!(
        sum(lengths) <= MOST_BYTES,
        "as text its stacks pass the limit of {}; use .html, or --cgroup",
        amount(MOST_BYTES, "bytes")
    );
    let mut lines = BTreeMap::new();
    for (stack, sums) in profile.stacks.iter().filter(|(_, sums)| measure.of(sums) > 0) {
        let root = match by {
            By::Function | By::Line => stack.frames.is_empty().then(|| Frame::UNKNOWN.into()),
            By::Time => None,
            By::Thread => {
                let tid = if stack.tid == 0 { String::new() } else { format!("/{}", stack.tid) };
                Some(frame_text(&format!("{}-{}{tid}", stack.comm, stack.pid)))
            }
            By::Process => {
                let name = profile.process_name(&stack.cgroup, stack.pid).unwrap_or(&stack.comm);
                Some(frame_text(&format!("{name}-{}", stack.pid)))
            }
            By::Cgroup => Some(frame_text(&profile.cgroup_name(&stack.cgroup))),
        };
        let in_slices = sums.by_slice.of(measure.part()).filter(|_| by == By::Time);
        let in_slices = in_slices.map(|(slice, value)| (Some(&*times[slice as usize]), value));
        for (root, value) in in_slices.chain((by != By::Time).then(|| (root.as_deref(), measure.of(sums)))) {
            let frames = functions.path(stack).map(|function| &*names[function as usize]);
            add(lines.entry(root.into_iter().chain(frames).collect::<Vec<_>>().join(";")).or_default(), value);
        }
    }
    Ok(lines)
}

pub fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> Result<()> {
    for (stack, value) in stacks(profile, view.by, view.measure(profile)?)? {
        writeln!(out, "{stack} {value}")?;
    }
    Ok(())
}
