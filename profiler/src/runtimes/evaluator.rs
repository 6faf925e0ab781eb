//! Where an interpreter's evaluator lies in its file. That is the native function which runs its bytecode.

use std::collections::HashMap;
use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl};
use object::elf::EM_X86_64;
use profiler_common::runtimes::Evaluator;

use super::symbols;
use crate::binaries::image::{CallFrames, Part};

pub fn place(file: &Part, function: Range<u64>) -> Evaluator {
    let parts = [cold_part(file, &function).unwrap_or_default(), function];
    Evaluator(parts.map(|part| [symbols::position(file, part.start), part.end - part.start]))
}

/// An address in `function` at which its frame is as it is for most of its code: not in a prologue or an epilogue, and
/// with no arguments pushed.
pub fn body(file: &Part, function: &Range<u64>) -> Option<u64> {
    let (frames, stride) = (CallFrames::of(file), (function.end - function.start) / 64 * 4);
    let addresses = (1..16).map(|index| function.start + index * stride);
    let rules: Vec<_> = addresses.filter_map(|address| Some((address, frames.cfa_at(address)?))).collect();
    rules
        .iter()
        .max_by_key(|(_, own)| rules.iter().filter(|(_, rule)| rule == own).count())
        .map(|(address, _)| *address)
}

/// The part of a function that the compiler has moved away because it seldom runs. It has no symbol once the file is
/// stripped, but it is where the function jumps to most often while it has its frame. GCC splits only x86 code so.
fn cold_part(file: &Part, function: &Range<u64>) -> Option<Range<u64>> {
    let code = file.at(function.start).filter(|_| file.headers.machine == EM_X86_64)?;
    let code = code.get(..(function.end - function.start) as usize)?;
    let (frames, mut jumps) = (CallFrames::of(file), HashMap::<_, u32>::new());
    for instruction in Decoder::with_ip(64, code, function.start, DecoderOptions::NONE) {
        let target = instruction.near_branch_target();
        if matches!(instruction.flow_control(), FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch)
            && !function.contains(&target)
            && let Some(part) = frames.range_at(target)
            && (jumps.contains_key(&part) || frames.has_frame(target) == Some(true))
        {
            *jumps.entry(part).or_default() += 1;
        }
    }
    jumps.into_iter().max_by_key(|(part, count)| (*count, part.start)).map(|(part, _)| part)
}
