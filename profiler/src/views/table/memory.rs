//! Memory: the kernel's figures beside what the stacks explain, and the lines that hold or allocate it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use super::grid::Grid;
use super::{cgroup_label, left_out};
use crate::profile::{Column, Frame, FrameId, Kind, Measure, Profile, Stack, add, rest, sum};
use crate::text::printable;
use crate::units::{amount, share};
use crate::views::View;

const ROWS: usize = 10;
/// The most functions in a row.
const CALLERS: usize = 3;
/// The columns of the account after the kernel's figure and the stacks, each with the named rows in it.
const PARTS: [(&str, &[&str]); 5] = [
    ("before", &[rest::BEFORE]),
    ("files", &[rest::FILE]),
    ("shared", &[rest::SHARED, rest::INHERITED]),
    ("kernel", &[rest::KERNEL]),
    ("other", &[rest::UNATTRIBUTED]),
];

fn bytes(value: u64) -> String {
    amount(value, "bytes")
}

/// A sentence for each of the last few processes that were killed for memory.
pub fn oom_kills(profile: &Profile) -> Vec<String> {
    let mut kills: Vec<_> =
        profile.cgroups.iter().flat_map(|(path, it)| it.oom_kills.iter().map(move |kill| (path, kill))).collect();
    kills.sort_by_key(|(_, kill)| Reverse(kill.time_ns));
    let sentences = kills.iter().take(ROWS).map(|(path, kill)| {
        let time = jiff::Timestamp::from_second((kill.time_ns / 1_000_000_000) as i64).unwrap_or_default();
        let (name, place) = (profile.process_name(path, kill.pid).unwrap_or("a process"), profile.cgroup_name(path));
        let shown = match profile.process_memory(path, kill.pid) {
            Some(_) => "its rows are from just before",
            None => "its rows are in the file of that time",
        };
        format!("OOM kill at {time}: {name} ({}) in {place} held {}; {shown}", kill.pid, bytes(kill.resident))
    });
    sentences.chain((kills.len() > ROWS).then(|| format!("there were {} OOM kills in all", kills.len()))).collect()
}

/// A sentence for the processes that have ended, if their memory is added to that of others.
pub fn ended(profile: &Profile) -> Option<String> {
    let ([running, ended], resident) = (profile.running_and_ended(), profile.measure(Some(Column::RESIDENT))?);
    let held =
        sum(profile.stacks.iter().filter(|(stack, _)| profile.has_ended(stack)).map(|(_, sums)| resident.of(sums)));
    (ended > 0 && running + ended > 1).then(|| {
        let (held, processes) = (bytes(held), if ended == 1 { "a process".into() } else { format!("{ended} processes") });
        format!("totals of resident include {held} of {processes} that ended, each just before its end; not all was held at once")
    })
}

/// Writes the tables of `measures`. The peak gets one only if it says something else than `resident`.
pub fn write(profile: &Profile, view: &View, measures: &[Measure], out: &mut dyn Write) -> io::Result<()> {
    let total = |measure: Measure| measure.total(profile);
    let resident = measures.iter().copied().find(|measure| measure.key(profile) == Column::RESIDENT);
    // Some of the stacks do not add up to the kernel's figures.
    if let Some(resident) = resident.filter(|_| !profile.target.is_filtered) {
        account(profile, view, resident, out)?;
    }
    for &measure in measures {
        let differs = |resident| total(measure).abs_diff(total(resident)) > total(resident) / 10;
        if measure.key(profile) != Column::RESIDENT_PEAK || resident.is_none_or(differs) {
            lines(profile, view, measure, out)?;
        }
    }
    explain(profile, measures, out)
}

/// Says what the mark on these measures means.
pub fn explain(profile: &Profile, measures: &[Measure], out: &mut dyn Write) -> io::Result<()> {
    if measures.iter().any(|measure| measure.key(profile).starts_with(Column::RESIDENT)) {
        writeln!(
            out,
            "\n~ an estimate from samples. A page stays with the code that first touched it, even if an allocator or"
        )?;
        writeln!(out, "  collector has reused it since.")?;
    } else if !measures.is_empty() {
        writeln!(out, "\n~ an estimate from samples")?;
    }
    Ok(())
}

/// A row for each cgroup and process, with the kernel's figure and what it consists of.
fn account(profile: &Profile, view: &View, resident: Measure, out: &mut dyn Write) -> io::Result<()> {
    // By cgroup and PID. The cgroup's own entry has all but the processes that have ended.
    let mut parts = BTreeMap::<(&str, Option<u32>), [u64; PARTS.len() + 1]>::new();
    for (stack, sums) in &profile.stacks {
        let is_in = |markers: &[&str]| {
            stack.frames.first().is_some_and(|&id| markers.iter().any(|it| profile.frame(id).is_marker(it)))
        };
        let column = PARTS.iter().position(|(_, markers)| is_in(markers)).map_or(0, |index| index + 1);
        for pid in [Some(stack.pid)].into_iter().chain((!profile.has_ended(stack)).then_some(None)) {
            add(&mut parts.entry((&stack.cgroup, pid)).or_default()[column], resident.of(sums));
        }
    }
    let (mut cgroups, mut processes) = (Vec::new(), Vec::new());
    for (path, memory) in profile.cgroups.iter().filter_map(|(path, cgroup)| Some((&**path, cgroup.memory.as_ref()?))) {
        if let Some(charged) = memory.charged.filter(|_| !profile.target.is_processes) {
            let limit = charged.limit.map(|limit| format!(", limit {}", bytes(limit))).unwrap_or_default();
            // It may have been read while a process was ending, or a child may hold the pages of one that has.
            if memory.processes.values().any(|process| process.has_ended) {
                let [in_stacks, named @ ..] = parts.entry((path, None)).or_default();
                *in_stacks = charged.total.saturating_sub(sum(*named)).max(*in_stacks);
            }
            cgroups.push((charged.total, (path, None), format!("{}{limit}", cgroup_label(profile, path))));
        }
        for (&pid, process) in &memory.processes {
            let is_victim = profile.cgroups[path].victims().any(|kill| kill.pid == pid);
            let fate = if is_victim {
                ", at the OOM kill"
            } else if process.has_ended {
                ", as it ended"
            } else {
                ""
            };
            let name = format!(
                "{} ({pid}) in {}{fate}",
                profile.process_name(path, pid).unwrap_or("?"),
                profile.cgroup_name(path)
            );
            // Its rows have only its share of the pages that others have too. Its own figure has all.
            let [in_stacks, before, files, shared, _, other] = parts.entry((path, Some(pid))).or_default();
            (*files, *shared) =
                (process.file, process.resident.saturating_sub(sum([*in_stacks, *before, *other, process.file])));
            processes.push((process.resident, (path, Some(pid)), name));
        }
    }
    for (mut rows, [figure, noun]) in [(cgroups, ["charged", "cgroup"]), (processes, ["RSS", "process"])] {
        if rows.is_empty() {
            continue;
        }
        rows.sort_by_key(|&(bytes, ..)| Reverse(bytes));
        let (mut grid, limit) = (Grid::default(), view.limit.unwrap_or(ROWS));
        let of = |key| parts.get(key).copied().unwrap_or_default();
        let shown: Vec<_> =
            (0..=PARTS.len()).filter(|&it| it == 0 || rows.iter().any(|(_, key, _)| of(key)[it] > 0)).collect();
        let title = |&column: &usize| column.checked_sub(1).map_or("in stacks", |index| PARTS[index].0);
        grid.row([figure].into_iter().chain(shown.iter().map(title)).chain([noun]));
        for (figure, key, name) in rows.iter().take(limit) {
            grid.row([*figure].into_iter().chain(shown.iter().map(|&it| of(key)[it])).map(bytes).chain([name.clone()]));
        }
        writeln!(out)?;
        grid.write(view.width, out)?;
        left_out(rows.len(), limit, out)?;
    }
    Ok(())
}

/// The innermost functions of the application in `stack`, the first with its line; or else whatever frames it has.
fn name(profile: &Profile, stack: &Stack) -> String {
    let name = |(depth, (id, index)): (usize, (FrameId, usize))| {
        let Frame { symbols, place, .. } = profile.frame(id);
        if depth == 0 { symbols[index].name_with_line(place) } else { symbols[index].name.to_string() }
    };
    let mut names: Vec<_> = profile.askers(stack).take(CALLERS).enumerate().map(name).collect();
    if names.is_empty() {
        let all = stack.frames.iter().rev().flat_map(|&id| Vec::from_iter(profile.frame(id).names()).into_iter().rev());
        names = all.take(CALLERS).map(String::from).collect();
    }
    names.join(" ← ")
}

fn lines(profile: &Profile, view: &View, measure: Measure, out: &mut dyn Write) -> io::Result<()> {
    let is_level = matches!(measure, Measure::Column(index) if profile.columns[index].kind == Kind::Level);
    let stacks = || profile.stacks.iter().filter(|(_, sums)| measure.of(sums) > 0);
    // Processes that ended one after the other never held their memory together, so it is kept apart from what is held now.
    let [running, ended] = profile.running_and_ended();
    let is_mixed = is_level && ended > 0 && running + ended > 1;
    // Nor does it mean anything to add up the pages that they shared.
    let hides_named = is_level && ended > 1;
    let is_named = |stack: &Stack| {
        stack.frames.first().is_some_and(|&id| rest::ALL.iter().any(|it| profile.frame(id).is_marker(it)))
    };
    let mut tables = BTreeMap::<bool, BTreeMap<String, u64>>::new();
    for (stack, sums) in stacks().filter(|(stack, _)| !(hides_named && profile.has_ended(stack) && is_named(stack))) {
        let rows = tables.entry(is_mixed && profile.has_ended(stack)).or_default();
        add(rows.entry(name(profile, stack)).or_default(), measure.of(sums));
    }
    for (has_ended, rows) in tables {
        let (whole, mut rows) = (sum(rows.values().copied()), Vec::from_iter(rows));
        rows.sort_by_key(|(name, value)| (name == Frame::TABLE_FULL, Reverse(*value)));
        let (mut grid, limit) = (Grid::default(), view.limit.unwrap_or(ROWS));
        let whose = if has_ended { ", in processes that ended" } else { "" };
        grid.row([
            "share".into(),
            format!("~{}", printable(measure.key(profile))),
            format!("function ← its callers{whose}"),
        ]);
        rows.iter().take(limit).for_each(|(name, value)| grid.row([&share(*value, whole), &bytes(*value), name]));
        writeln!(out)?;
        grid.write(view.width, out)?;
        left_out(rows.len(), limit, out)?;
    }
    Ok(())
}
