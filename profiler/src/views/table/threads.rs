//! A list of threads, with those that have the same stack together.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use super::left_out;
use crate::profile::{Frame, Functions, Profile, Stack};
use crate::text::printable;
use crate::units::{amount, counted};
use crate::views::View;

/// Threads that are named in each group.
const ROWS: usize = 8;
/// Of the kernel's frames, so many say what the thread waits for. The rest is the way there.
const KERNEL_FRAMES: usize = 3;

pub fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> io::Result<()> {
    let (functions, idleness) = (Functions::of(profile), profile.idleness());
    let mut groups: BTreeMap<Vec<u32>, Vec<(&Stack, u64)>> = BTreeMap::new();
    for (stack, sums) in &profile.stacks {
        groups
            .entry(functions.path(stack).collect())
            .or_default()
            .push((stack, sums.values.first().copied().unwrap_or(0)));
    }
    let in_state = |state: usize| {
        let threads = profile.stacks.keys().filter(|stack| profile.state(stack) == Some(state)).count();
        format!("{threads} {}", Frame::state_name(state))
    };
    let states: Vec<_> = (0..Frame::STATES.len()).map(in_state).collect();
    writeln!(out, "{}: {}", counted(profile.stacks.len() as u64, "thread"), states.join(", "))?;

    let mut groups = Vec::from_iter(groups);
    groups.iter_mut().for_each(|(_, threads)| threads.sort_by_key(|&(stack, ns)| (Reverse(ns), stack.tid)));
    groups.sort_by_cached_key(|(_, threads)| (idleness.of(threads[0].0), Reverse(threads[0].1)));
    let limit = view.limit.unwrap_or(ROWS);
    for (path, threads) in groups {
        let (first, idle) = (threads[0].0, if idleness.of(threads[0].0) { ", waiting for work" } else { "" });
        let state = profile.state(first).map_or("", Frame::state_name);
        writeln!(out, "\n{} {state}{idle}", counted(threads.len() as u64, "thread"))?;
        for &(Stack { cgroup, pid, tid, comm, .. }, ns) in threads.iter().take(limit) {
            let time = if ns == 0 { String::new() } else { format!(" for {}", amount(ns, "ns")) };
            let (process, place) = (profile.process_name(cgroup, *pid).unwrap_or(comm), profile.cgroup_name(cgroup));
            writeln!(out, "  {}", printable(&format!("{comm} ({tid}){time}, of {process} ({pid}) in {place}")))?;
        }
        left_out(threads.len(), limit, out)?;
        let names: Vec<_> = path.iter().rev().skip(1).map(|&function| functions.name(function)).collect();
        let (kernel, user) =
            names.split_at(names.iter().take_while(|name| name.ends_with(Frame::KERNEL_SUFFIX)).count());
        let shown = if user.is_empty() || view.frames.is_some() { kernel.len() } else { KERNEL_FRAMES };
        kernel.iter().take(shown).chain(user).try_for_each(|name| writeln!(out, "      {}", printable(name)))?;
    }
    Ok(())
}
