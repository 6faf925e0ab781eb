//! Turning an interval's rows into named stacks.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use profiler_common::records::stack;
use profiler_common::tables::TaskName;

use super::earlier::EarlierFrames;
use super::{Names, frames, skid};
use crate::capture::{RawInterval, Shown, Walk};
use crate::profile::{Frame, FrameId, Place, Profile, Stack};

/// The longest that naming waits for files to be opened, which a container's file system can hold up.
const OPEN_WAIT: Duration = Duration::from_secs(2);
/// The same for the unwind tables that some stacks are waiting for.
const TABLES_WAIT: Duration = Duration::from_secs(10);

/// The kernel's way from a tracepoint into a program, which is no part of what is being profiled.
const PLUMBING: [&str; 10] = [
    "bpf_prog_",
    "bpf_get_stack",
    "bpf_trace_run",
    "__bpf_trace_",
    "__traceiter_",
    "trace_call_bpf",
    "perf_trace_",
    "perf_call_bpf_",
    "perf_syscall_",
    "trace_syscall_",
];

/// Adds one half of a stack to `frames`, from its root to its leaf.
fn append(frames: &mut Vec<FrameId>, half: &Walk, named: &[FrameId], profile: &mut Profile) {
    let first = frames.len();
    frames.extend(half.frames.iter().rev().map(|&index| named[index as usize]));
    if let Some(precise) = frames.pop_if(|_| half.flags & stack::SKID != 0) {
        skid::put_on_top(frames, first, precise, profile);
    }
}

/// The name of a thread or process, as the kernel holds it.
fn task_name(TaskName(words): TaskName) -> Arc<str> {
    let bytes = words.map(u64::to_ne_bytes).concat();
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}

/// The whole profile of `interval`.
pub fn name(interval: RawInterval, symbolizer: &mut impl Names) -> Profile {
    name_after(&mut EarlierFrames::with_room(0), interval, symbolizer)
}

/// The same for one of many intervals.
pub(super) fn name_after(earlier: &mut EarlierFrames, interval: RawInterval, symbolizer: &mut impl Names) -> Profile {
    let RawInterval { mut profile, rows, mut stacks, process_names, stack_ends, files_opened, late_notes, .. } =
        interval;
    files_opened.map(|files| files.wait(if stacks.has_unfinished() { TABLES_WAIT } else { OPEN_WAIT }));
    late_notes.iter().flat_map(|notes| notes.try_iter()).for_each(|note| profile.note(note));
    stacks.take_finished();
    let named = frames::name(&stacks, symbolizer, earlier, &mut profile);
    // The name under which a process had most samples is entered last, and stays.
    let mut process_names = Vec::from_iter(process_names);
    process_names.sort_unstable_by_key(|&((_, _, name), samples)| (samples, name));
    for ((path, pid, name), _) in process_names {
        profile.cgroups.entry(path).or_default().processes.insert(pid, task_name(name));
    }
    profile.stacks.reserve(rows.len());
    let mut comms = HashMap::<TaskName, Arc<str>>::default();
    let mut markers = HashMap::<&str, FrameId>::default();
    let mut marker =
        |name, profile: &mut Profile| *markers.entry(name).or_insert_with(|| profile.intern(Frame::marker(name)));
    let mut frames = Vec::new();
    for (key, sums) in rows {
        frames.clear();
        match key.shown {
            Shown::Marker(name) => frames.push(marker(name, &mut profile)),
            Shown::Stack(user, kernel, source) => {
                let ends = &stack_ends[usize::from(source)];
                if let Some(half) = stacks.halves.get(&user) {
                    let is_whole = half.flags & stack::WHOLE != 0;
                    frames.extend((!is_whole).then(|| marker(Frame::TRUNCATED, &mut profile)));
                    // Where no walk was wanted, the precise address is all that there is.
                    match half.frames[..] {
                        [leaf] => frames.push(named[leaf as usize]),
                        _ => append(&mut frames, half, &named, &mut profile),
                    }
                }
                if let Some(half) = stacks.halves.get(&kernel) {
                    append(&mut frames, half, &named, &mut profile);
                    if ends.in_program {
                        trim_plumbing(&mut frames, &profile);
                    }
                    trim_half_restored(&mut frames, &profile);
                }
                frames.extend(ends.leaf.iter().map(|leaf| marker(leaf, &mut profile)));
            }
        }
        frames.extend(key.state.map(|state| marker(state, &mut profile)));
        let comm = comms.entry(key.comm).or_insert_with(|| task_name(key.comm));
        let stack = Stack {
            cgroup: key.cgroup,
            pid: key.pid,
            tid: key.tid,
            comm: comm.clone(),
            frames: frames[..].into(),
            weight_page: key.page,
        };
        profile.stacks.entry(stack).and_modify(|total| total.merge(&sums)).or_insert(sums);
    }
    profile.trace_levels();
    symbolizer.take_notes().into_iter().for_each(|note| profile.note(note));
    profile
}

/// Cuts the leaf end from its outermost frame of plumbing on, which also takes programs that have no name.
fn trim_plumbing(frames: &mut Vec<FrameId>, profile: &Profile) {
    let name = |id: &FrameId| {
        Some(profile.frame(*id))
            .filter(|frame| frame.place == Place::Kernel)
            .map(|frame| frame.symbols.first().map(|symbol| &*symbol.name))
    };
    let is_plumbing = |name: &str| PLUMBING.iter().any(|prefix| name.starts_with(prefix));
    let suspects = frames.iter().rev().map_while(|id| name(id).filter(|name| name.is_none_or(is_plumbing)));
    let cut = suspects.enumerate().filter(|(_, name)| name.is_some()).last().map_or(0, |(index, _)| index + 1);
    frames.truncate(frames.len() - cut);
}

/// While a thread returns from a signal's handler, the kernel restores its registers one by one. A walk from some old and some
/// new ones ends early, and the callers that it has found may not be true.
fn trim_half_restored(frames: &mut Vec<FrameId>, profile: &Profile) {
    if !frames.first().is_some_and(|&root| profile.frame(root).is_marker(Frame::TRUNCATED)) {
        return;
    }
    let in_kernel = frames.iter().rev().map(|&id| profile.frame(id)).take_while(|frame| frame.place == Place::Kernel);
    if in_kernel.clone().flat_map(|frame| &frame.symbols).any(|symbol| symbol.name.ends_with("sys_rt_sigreturn")) {
        let first_in_kernel = frames.len() - in_kernel.count();
        frames.drain(1..first_in_kernel);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::Symbol;

    #[test]
    fn a_walk_that_fails_in_the_return_from_a_signal_keeps_no_user_frame() {
        let mut profile = Profile::default();
        let [truncated, caller, trampoline] =
            [Frame::TRUNCATED, "caller", "trampoline"].map(|name| profile.intern(Frame::marker(name)));
        let [returns, reads] = ["__arm64_sys_rt_sigreturn", "__arm64_sys_read"]
            .map(|name| profile.intern(Frame::new(Place::Kernel, vec![Symbol::named(name)])));
        let trimmed = |mut frames: Vec<_>| {
            trim_half_restored(&mut frames, &profile);
            frames
        };
        assert_eq!(trimmed(vec![truncated, caller, trampoline, returns]), [truncated, returns]);
        for kept in [vec![caller, trampoline, returns], vec![truncated, caller, reads]] {
            assert_eq!(trimmed(kept.clone()), kept);
        }
    }
}
