//! Turning a ledger's rows into named stacks.

use std::sync::Arc;

use foldhash::HashMap;
use profiler_common::records;

use super::catalog::Half;
use super::files::{Code, Found};
use super::layout::Layout;
use super::ledger::{Ledger, Shown};
use super::plan::Latency;
use crate::profile::{Frame, FrameId, Module, Place, Profile, Stack, Symbol};
use crate::symbols::Symbolizer;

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

/// The addresses of a kernel stack, with those of callers moved into their call instructions.
fn instructions(addresses: &[u64]) -> impl DoubleEndedIterator<Item = u64> {
    addresses.iter().enumerate().map(|(depth, address)| address.wrapping_sub((depth > 0).into()))
}

/// The frame of every address in a ledger.
struct Frames {
    user: HashMap<records::Frame, FrameId>,
    kernel: HashMap<u64, FrameId>,
}

impl Frames {
    fn name(halves: &HashMap<u64, Arc<Half>>, symbolizer: &mut Symbolizer, profile: &mut Profile) -> Self {
        let mut frames = Self { user: HashMap::default(), kernel: HashMap::default() };
        let mut by_file = HashMap::<u64, (&Code, Vec<u64>)>::default();
        for half in halves.values() {
            match &**half {
                Half::Kernel(addresses) => {
                    frames.kernel.extend(instructions(addresses).map(|address| (address, FrameId(0))))
                }
                Half::User { frames: walked, code, .. } => {
                    for frame in walked.iter().filter(|&&frame| frames.user.insert(frame, FrameId(0)).is_none()) {
                        if let Some((file, code)) = code.iter().find(|(file, _)| *file == frame.file) {
                            by_file.entry(*file).or_insert((code, Vec::new())).1.push(frame.offset);
                        }
                    }
                }
            }
        }
        for (file, (code, mut offsets)) in by_file {
            offsets.sort_unstable();
            for (offset, frame) in offsets.iter().zip(name_code(code, &offsets, symbolizer)) {
                frames.user.insert(records::Frame { file, offset: *offset }, profile.intern(frame));
            }
        }
        let addresses: Vec<_> = frames.kernel.keys().copied().collect();
        if !addresses.is_empty() {
            for (address, name) in addresses.iter().zip(symbolizer.name_kernel(&addresses)) {
                frames.kernel.insert(*address, profile.intern(Frame { place: Place::Kernel, symbols: symbols(name) }));
            }
        }
        frames
    }
}

fn symbols(name: Option<Arc<str>>) -> Vec<Symbol> {
    Vec::from_iter(name.map(|name| Symbol { name, file: None, line: None }))
}

fn name_code(code: &Code, offsets: &[u64], symbolizer: &mut Symbolizer) -> Vec<Frame> {
    let in_file = |module: &Arc<Module>, offset, symbols| Frame {
        place: Place::File { module: module.clone(), offset },
        symbols,
    };
    let elsewhere = |name| Frame { place: Place::Elsewhere, symbols: symbols(name) };
    match (code.found.get(), code.path.get()) {
        (Some(Found::File(binary)), _) => {
            let names = symbolizer.name_file(binary, offsets);
            offsets.iter().zip(names).map(|(&offset, symbols)| in_file(&binary.module, offset, symbols)).collect()
        }
        (Some(Found::Generated(process)), _) => {
            symbolizer.name_generated(process, offsets).into_iter().map(elsewhere).collect()
        }
        (None, Some(path)) => {
            let module = Arc::new(Module { path: path.to_string_lossy().into(), build_id: None });
            offsets.iter().map(|&offset| in_file(&module, offset, Vec::new())).collect()
        }
        (None, None) => vec![elsewhere(None); offsets.len()],
    }
}

/// The whole profile of `ledger`.
pub fn name(ledger: Ledger, layout: &Layout, symbolizer: &mut Symbolizer) -> Profile {
    let Ledger { mut profile, rows, halves, .. } = ledger;
    let named = Frames::name(&halves, symbolizer, &mut profile);
    let mut comms = HashMap::<[u64; 2], Arc<str>>::default();
    let mut frames = Vec::new();
    for (key, sums) in rows {
        frames.clear();
        match key.shown {
            Shown::Marker(marker) => frames.push(profile.intern(Frame::marker(marker))),
            Shown::Stack(user, kernel, source) => {
                if let Some(Half::User { frames: walked, whole, .. }) = halves.get(&user).map(|half| &**half) {
                    frames.extend((!whole).then(|| profile.intern(Frame::marker(Frame::TRUNCATED))));
                    frames.extend(walked.iter().rev().map(|frame| named.user[frame]));
                }
                if let Some(Half::Kernel(addresses)) = halves.get(&kernel).map(|half| &**half) {
                    frames.extend(instructions(addresses).rev().map(|address| named.kernel[&address]));
                    if layout.starts_at_tracepoint(source) {
                        trim_plumbing(&mut frames, &profile);
                    }
                }
                // The stack was taken when the function had returned.
                if let Some((_, Latency::Function { symbol, .. })) =
                    layout.spans.iter().find(|(number, _)| *number == source)
                {
                    frames.push(profile.intern(Frame::marker(symbol)));
                }
            }
        }
        let comm = comms.entry(key.comm).or_insert_with(|| {
            let bytes = key.comm.map(u64::to_ne_bytes).concat();
            String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into()
        });
        let total = profile.sums_mut(Stack {
            cgroup: key.cgroup,
            pid: key.pid,
            comm: comm.clone(),
            frames: frames[..].into(),
            weight_page: key.page,
        });
        total.samples += sums.samples;
        total.values.iter_mut().zip(sums.values).for_each(|(total, value)| *total = total.saturating_add(value));
    }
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
