//! The summary that people read: what was measured, how far to trust it, who waited, and which code was busy.

pub mod by_time;
mod callers;
pub mod grid;
mod latency;
mod memory;
mod ranking;
#[cfg(test)]
mod tests;
mod threads;
mod waits;
mod wall;

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::Result;

pub use callers::{function_summary, write as write_callers};
pub use latency::{blames, causes, chart, heading, meaning};
pub use memory::oom_kills;

use super::{By, Sort, View};
use crate::clock_time;
use crate::profile::time::Span;
use crate::profile::{Cgroup, Column, OpenWaits, Profile, Status, add, sum};
use crate::text::printable;
use crate::units::{amount, counted, grouped, percent};

pub fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> Result<()> {
    if view.by == By::Time {
        header(profile, out)?;
        by_time::write(profile, view, out)?;
        return Ok(notes(&[oom_kills(profile), all_notes(profile)].concat(), out)?);
    }
    let measure = view.measure(profile)?;
    if profile.is_of_threads() && view.by.is_of_code() && view.sort == Sort::Own {
        threads::write(profile, view, out)?;
        return Ok(notes(&all_notes(profile), out)?);
    }
    header(profile, out)?;
    oom_kills(profile).iter().try_for_each(|kill| writeln!(out, "{}", printable(kill)))?;
    if let Some(reason) = profile.why_empty() {
        writeln!(out, "\nNo samples: {reason}.")?;
    }
    latency::write(profile, view, out)?;
    ranking::write(profile, view, measure, out)?;
    Ok(notes(&all_notes(profile), out)?)
}

/// Writes the first lines of a report.
pub fn header(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let mut lines = [title(profile), trust(profile)].into_iter().chain(covers(&profile.covered()));
    lines.try_for_each(|line| writeln!(out, "{}", printable(&line)))
}

/// The clock times that are `covered`, and the longest gaps in them.
pub fn covers(covered: &[Span]) -> Option<String> {
    const LISTED_GAPS: usize = 3;
    let range = |span: Span| clock_time::range(span.start_ns, span.end_ns);
    let (whole, mut gaps) = (range(Span::around(covered)?), Vec::from_iter(Span::gaps(covered)));
    if gaps.is_empty() {
        return Some(format!("covers {whole}"));
    }
    let (count, missing) =
        (counted(gaps.len() as u64, "gap"), amount(sum(gaps.iter().map(|gap| gap.length_ns())), "ns"));
    let rest = if gaps.len() > LISTED_GAPS { "; and shorter ones" } else { "" };
    gaps.sort_by_key(|gap| std::cmp::Reverse(gap.length_ns()));
    gaps.truncate(LISTED_GAPS);
    gaps.sort();
    Some(format!(
        "covers {whole}, less {missing} in {count}: {}{rest}",
        Vec::from_iter(gaps.into_iter().map(range)).join("; ")
    ))
}

pub fn all_notes(profile: &Profile) -> Vec<String> {
    [profile.notes.clone(), losses(profile)].concat()
}

/// Writes each note on a line of its own, after a blank one.
pub fn notes(notes: &[String], out: &mut dyn Write) -> io::Result<()> {
    if !notes.is_empty() {
        writeln!(out)?;
    }
    notes.iter().try_for_each(|note| writeln!(out, "note: {}", printable(note)))
}

/// What was measured, and for how long.
pub fn title(profile: &Profile) -> String {
    format!("{}{}", measured(profile), over(profile))
}

pub fn measured(profile: &Profile) -> String {
    let columns = profile.columns.iter().map(|column| &*column.key);
    let events = profile.events.iter().map(|event| &*event.key);
    let sources = profile.cgroups.values().flat_map(|cgroup| cgroup.sources()).map(|(key, _)| key);
    let keys: indexmap::IndexSet<_> = columns.chain(events).chain(sources).collect();
    let described = keys.into_iter().map(|key| match profile.status(key) {
        Status::Counted => key.to_owned(),
        status => format!("{key} ({})", status_text(status)),
    });
    let what = described.collect::<Vec<_>>().join(", ");
    if what.is_empty() { "profile".into() } else { what }
}

/// ` over 2.00 s`, if the duration is known.
pub fn over(profile: &Profile) -> String {
    if profile.duration_ns == 0 { String::new() } else { format!(" over {}", amount(profile.duration_ns, "ns")) }
}

/// How many samples there are, and the shares of them that say less than they should.
pub fn trust(profile: &Profile) -> String {
    let quality = profile.quality();
    let [dropped, truncated, unnamed] = [quality.dropped, quality.truncated, quality.unnamed].map(percent);
    format!("{}: {dropped} dropped, {truncated} truncated, {unnamed} unnamed", sample_count(profile))
}

pub fn sample_count(profile: &Profile) -> String {
    let memory = profile.columns.iter().find(|column| column.is_memory());
    match profile.samples.seen {
        0 if let Some(column) = memory => format!("a sample for each {}", amount(column.sample_bytes, "bytes")),
        0 if !profile.stacks.is_empty() && profile.why_empty().is_none() => "samples not counted".into(),
        seen => counted(seen, "sample"),
    }
}

/// A sentence for each way in which the figures or the stacks leave something out.
pub fn losses(profile: &Profile) -> Vec<String> {
    let dropped = profile.samples.dropped.iter().filter(|(_, count)| **count > 0);
    let mut all: Vec<_> = dropped.map(|(why, &count)| format!("{} dropped: {why}", counted(count, "stack"))).collect();
    if profile.samples.skipped > 0 {
        all.push(format!("the kernel skipped about {}", counted(profile.samples.skipped, "sample")));
    }
    for column in profile.columns.iter().filter(|column| column.min_weight > 0) {
        let least = amount(column.min_weight, &column.unit);
        let histogram = if profile.target.is_filtered { "" } else { "; its histogram counts all" };
        all.push(format!("{} has stacks only from {least} up (--min-weight){histogram}", column.key));
    }
    let mut unfinished = std::collections::BTreeMap::new();
    for (source, histogram) in profile.cgroups.values().flat_map(|cgroup| cgroup.sources()) {
        add(unfinished.entry(source).or_default(), histogram.unfinished);
    }
    for (source, calls) in unfinished.into_iter().filter(|&(_, calls)| calls > 0) {
        let why = "left by an exception or a long jump, or still running at the end";
        all.push(format!("{source}: {} unfinished, and in no histogram: {why}", counted(calls, "call")));
    }
    all.extend(open_waits(profile));
    all.extend(memory::ended(profile));
    let mut names = profile.all_frames().flat_map(|frame| &frame.symbols).map(|symbol| &*symbol.name);
    if profile.columns.iter().any(|column| column.key == Column::WALL)
        && names.any(|name| name.starts_with("runtime.mstart"))
    {
        all.push("wall time is that of threads: a goroutine that is parked has none, so its wait does not show".into());
    }
    if let Some(status) = profile.target.exit_status.filter(|_| profile.target.has_failed()) {
        all.push(format!("the command failed with status {status}"));
    }
    all
}

/// A sentence for each source that has open waits. Those are in no chart, and a deadlock has no others.
fn open_waits(profile: &Profile) -> Vec<String> {
    let sentence = |(source, all): (String, OpenWaits)| {
        let oldest = |(_, cgroup): &(_, &Cgroup)| cgroup.open.get(&source).map(|open| open.oldest_ns);
        let place =
            profile.cgroups.iter().max_by_key(oldest).map(|(path, _)| profile.cgroup_name(path)).unwrap_or_default();
        let (waits, age) = (counted(all.count, "wait"), amount(all.oldest_ns, "ns"));
        format!(
            "{source}: {waits} still open, and so in no histogram, sum or count yet; the oldest, in {place}, for {age}"
        )
    };
    let mut all = BTreeMap::<String, OpenWaits>::new();
    for (source, &open) in profile.cgroups.values().flat_map(|cgroup| &cgroup.open) {
        all.entry(source.clone()).or_default().merge(open);
    }
    all.into_iter().map(sentence).collect()
}

pub fn status_text(status: Status) -> &'static str {
    match status {
        Status::Counted => "counted",
        Status::NotCounted => "not counted",
        Status::NotSupported => "not supported",
    }
}

/// A cgroup's container and path, or its path alone.
pub fn cgroup_label(profile: &Profile, path: &str) -> String {
    match profile.cgroup_name(path) {
        name if path.ends_with(&name) => path.to_owned(),
        name => format!("{name} ({path})"),
    }
}

/// Says how many rows a limit left out, if any.
pub fn left_out(rows: usize, limit: usize, out: &mut dyn Write) -> io::Result<()> {
    match rows.saturating_sub(limit) {
        0 => Ok(()),
        more => writeln!(out, "  … and {} more", grouped(more as u64)),
    }
}
