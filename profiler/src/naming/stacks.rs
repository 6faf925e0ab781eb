//! Turning an interval's rows into named stacks.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use profiler_common::records::stack;
use profiler_common::runtimes::FrameKind;
use profiler_common::tables::TaskName;

use super::{Names, skid};
use crate::binaries::image;
use crate::capture::{Code, Found, RawInterval, Shown, Stacks, Walk};
use crate::profile::{Frame, FrameId, Module, Place, Profile, Stack, Symbol};
use crate::runtimes::{self, Description};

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

/// The named frame for each of `stacks.frames`.
fn name_frames(stacks: &Stacks, symbolizer: &mut impl Names, profile: &mut Profile) -> Vec<FrameId> {
    let mut order: Vec<usize> = (0..stacks.frames.len()).collect();
    let object = |index: usize| (stacks.frames[index].object, stacks.frames[index].kind());
    order.sort_unstable_by_key(|&index| (object(index), stacks.frames[index].position()));
    let mut ids = vec![FrameId(0); order.len()];
    for of_object in order.chunk_by(|&a, &b| object(a) == object(b)) {
        let first = stacks.frames[of_object[0]];
        let positions: Vec<u64> = of_object.iter().map(|&index| stacks.frames[index].position()).collect();
        let frames = if first.kind() == FrameKind::KERNEL {
            let in_kernel = |name| Frame::new(Place::Kernel, symbols(name));
            symbolizer.name_kernel(&positions).into_iter().map(in_kernel).collect()
        } else {
            name_code(
                first.kind(),
                stacks.code.get(&first.object).map_or(&Code::default(), Arc::as_ref),
                &positions,
                symbolizer,
            )
        };
        of_object.iter().zip(frames).for_each(|(&index, frame)| ids[index] = profile.intern(frame));
    }
    ids
}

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

fn symbols(name: Option<Arc<str>>) -> Vec<Symbol> {
    Vec::from_iter(name.map(|name| Symbol::new(name, None, None)))
}

fn name_code(kind: FrameKind, code: &Code, offsets: &[u64], symbolizer: &mut impl Names) -> Vec<Frame> {
    let in_file =
        |module: &Arc<Module>, offset, symbols| Frame::new(Place::File { module: module.clone(), offset }, symbols);
    let unknown = || {
        let place = runtimes::of_kind(kind).and_then(|runtime| Place::of_plain_kind(runtime.name()));
        vec![Frame::new(place.unwrap_or(Place::Generated), Vec::new()); offsets.len()]
    };
    match (code.found.get(), code.path.get()) {
        (Some(Found::File(binary)), _) => {
            let runtime = binary.runtime.get().and_then(|&kind| runtimes::of_kind(kind));
            let frame = |(&offset, image::Names { symbols, function_start })| {
                let frame = Frame { function_start, ..in_file(&binary.module, offset, symbols) };
                Frame { is_runtime: runtime.is_some_and(|runtime| runtime.is_own(&frame)), ..frame }
            };
            offsets.iter().zip(symbolizer.name_file(binary, offsets)).map(frame).collect()
        }
        (Some(Found::Generated(process)), _) => {
            let names = symbolizer.name_generated(process, offsets);
            names.into_iter().map(|name| Frame::new(Place::Generated, symbols(name))).collect()
        }
        (Some(Found::Described(bytes)), _) => runtimes::of_kind(kind)
            .and_then(|runtime| {
                runtime.name_frames(Description::new(bytes).with(code.supplement.get().map_or("", |it| it)), offsets)
            })
            .unwrap_or_else(unknown),
        (None, Some(path)) => {
            let module = Arc::new(Module { path: path.to_string_lossy().into(), build_id: None });
            offsets.iter().map(|&offset| in_file(&module, offset, Vec::new())).collect()
        }
        (None, None) => unknown(),
    }
}

/// The whole profile of `interval`.
pub fn name(interval: RawInterval, symbolizer: &mut impl Names) -> Profile {
    let RawInterval { mut profile, rows, mut stacks, process_names, stack_ends, files_opened, late_notes, .. } =
        interval;
    files_opened.map(|files| files.wait(if stacks.has_unfinished() { TABLES_WAIT } else { OPEN_WAIT }));
    late_notes.iter().flat_map(|notes| notes.try_iter()).for_each(|note| profile.note(note));
    stacks.take_finished();
    let named = name_frames(&stacks, symbolizer, &mut profile);
    // The name under which a process had most samples is entered last, and stays.
    let mut process_names = Vec::from_iter(process_names);
    process_names.sort_unstable_by_key(|&((_, _, name), samples)| (samples, name));
    for ((path, pid, name), _) in process_names {
        profile.cgroups.entry(path).or_default().processes.insert(pid, task_name(name));
    }
    profile.stacks.reserve(rows.len());
    let mut comms = HashMap::<TaskName, Arc<str>>::default();
    let mut frames = Vec::new();
    for (key, sums) in rows {
        frames.clear();
        match key.shown {
            Shown::Marker(marker) => frames.push(profile.intern(Frame::marker(marker))),
            Shown::Stack(user, kernel, source) => {
                let ends = &stack_ends[usize::from(source)];
                if let Some(half) = stacks.halves.get(&user) {
                    let is_whole = half.flags & stack::WHOLE != 0;
                    frames.extend((!is_whole).then(|| profile.intern(Frame::marker(Frame::TRUNCATED))));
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
                frames.extend(ends.leaf.iter().map(|leaf| profile.intern(Frame::marker(leaf))));
            }
        }
        frames.extend(key.state.map(|state| profile.intern(Frame::marker(state))));
        let comm = comms.entry(key.comm).or_insert_with(|| task_name(key.comm));
        let total = profile.sums_mut(Stack {
            cgroup: key.cgroup,
            pid: key.pid,
            tid: key.tid,
            comm: comm.clone(),
            frames: frames[..].into(),
            weight_page: key.page,
        });
        total.merge(&sums);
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
