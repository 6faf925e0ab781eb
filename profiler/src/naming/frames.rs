//! Naming each distinct frame of an interval.

use std::sync::Arc;

use profiler_common::runtimes::FrameKind;

use super::Names;
use super::earlier::{EarlierFrames, Knowledge};
use super::kernel::KernelName;
use crate::binaries::image;
use crate::capture::{Code, Found, Stacks};
use crate::profile::{Frame, FrameId, Module, Place, Profile, SharedFrame, Symbol};
use crate::runtimes::{self, Description};

struct Named {
    frame: Frame,
    /// Naming it again would give the same, unless more becomes [known](Knowledge) about its object.
    is_final: bool,
}

/// The named frame for each of `stacks.frames`. Those of one object get consecutive ids.
pub fn name(
    stacks: &Stacks,
    symbolizer: &mut impl Names,
    earlier: &mut EarlierFrames,
    profile: &mut Profile,
) -> Vec<FrameId> {
    let mut order = Vec::from_iter(stacks.frames.iter().copied().zip(0usize..));
    order.sort_unstable_by_key(|&(raw, _)| raw);
    let (mut ids, mut new, no_code) = (vec![FrameId(0); order.len()], Vec::new(), Code::default());
    profile.frames.reserve(order.len());
    for of_object in order.chunk_by(|(a, _), (b, _)| (a.object, a.kind()) == (b.object, b.kind())) {
        let first = of_object[0].0;
        let code = stacks.code.get(&first.object).map_or(&no_code, Arc::as_ref);
        let knowledge = Knowledge::of(code);
        for &(raw, index) in of_object {
            match earlier.get(raw, knowledge) {
                Some(frame) => ids[index] = profile.intern(frame),
                None => new.push((raw, index)),
            }
        }
        if new.is_empty() {
            continue;
        }
        let positions = Vec::from_iter(new.iter().map(|(raw, _)| raw.position()));
        let named = match &stacks.kernel_symbols {
            Some(symbols) if first.kind() == FrameKind::KERNEL => {
                symbolizer.in_kernel(symbols, &positions).into_iter().map(in_kernel).collect()
            }
            _ => name_code(first.kind(), code, &positions, symbolizer),
        };
        for ((raw, index), Named { frame, is_final }) in new.drain(..).zip(named) {
            let frame = SharedFrame::from(frame);
            // Another thread may have found out more meanwhile.
            if is_final && Knowledge::of(code) == knowledge {
                earlier.keep(raw, knowledge, &frame);
            }
            ids[index] = profile.intern(frame);
        }
    }
    ids
}

fn symbols(name: Option<Arc<str>>) -> Vec<Symbol> {
    name.map_or_else(Vec::new, |name| vec![Symbol::new(name, None, None)])
}

fn in_kernel(name: Option<KernelName>) -> Named {
    let is_final = name.as_ref().is_some_and(|it| it.is_built_in);
    Named { frame: Frame::new(Place::Kernel, symbols(name.map(|it| it.name))), is_final }
}

fn name_code(kind: FrameKind, code: &Code, offsets: &[u64], symbolizer: &mut impl Names) -> Vec<Named> {
    let in_file =
        |module: &Arc<Module>, offset, symbols| Frame::new(Place::File { module: module.clone(), offset }, symbols);
    let unknown = || {
        let place = runtimes::of_kind(kind).and_then(|runtime| Place::of_plain_kind(runtime.name()));
        (vec![Frame::new(place.unwrap_or(Place::Generated), Vec::new()); offsets.len()], false)
    };
    let (frames, is_final): (Vec<_>, _) = match (code.found.get(), code.path.get()) {
        (Some(Found::File(binary)), _) => {
            let runtime = binary.runtime.get().and_then(|&kind| runtimes::of_kind(kind));
            let frame = |(&offset, image::Names { symbols, function_start })| {
                let frame = Frame { function_start, ..in_file(&binary.module, offset, symbols) };
                Frame { is_runtime: runtime.is_some_and(|runtime| runtime.is_own(&frame)), ..frame }
            };
            let found = symbolizer.in_file(binary, offsets);
            (offsets.iter().zip(found.names).map(frame).collect(), found.are_final)
        }
        (Some(Found::Generated(process)), _) => {
            let names = symbolizer.name_generated(process, offsets);
            (names.into_iter().map(|name| Frame::new(Place::Generated, symbols(name))).collect(), false)
        }
        (Some(Found::Described(bytes)), _) => {
            let description = Description::new(bytes).with(code.supplement.get().map_or("", |it| it));
            let frames = runtimes::of_kind(kind).and_then(|runtime| runtime.name_frames(description, offsets));
            frames.map_or_else(unknown, |frames| (frames, true))
        }
        (None, Some(path)) => {
            let module = Arc::new(Module { path: path.to_string_lossy().into(), build_id: None });
            (offsets.iter().map(|&offset| in_file(&module, offset, Vec::new())).collect(), false)
        }
        (None, None) => unknown(),
    };
    frames.into_iter().map(|frame| Named { frame, is_final }).collect()
}
