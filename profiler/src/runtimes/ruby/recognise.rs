//! Telling whether a file holds CRuby, and which version.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl};
use object::elf::{EM_X86_64, STT_FUNC, STT_OBJECT};
use profiler_common::runtimes::ruby::{Layout, classes};

use crate::binaries::headers::Section;
use crate::binaries::image::{CallFrames, Part, RawSymbol};
use crate::runtimes::{Build, evaluator, native, symbols};

const KNOWN: &str = "Ruby 3.1 to 4.0 is known";

/// The offset of `ids` in `ruby_global_symbols`.
const SYMBOLS_IDS: u64 = 16;

pub fn recognise(file: &Part) -> Option<Build> {
    let [version, level, eval] = symbols::exported(file, ["ruby_version", "ruby_patchlevel", "rb_iseq_eval"]);
    let (version, eval) = (file.at(version?.address)?, eval?);
    let version = version.iter().take(16).take_while(|byte| byte.is_ascii_graphic()).map(|&byte| char::from(byte));
    let version: String = version.collect();
    let is_released = level.and_then(|level| file.at(level.address)?.first_chunk().copied()) != Some([0xff; 4]);
    let layout = match of_version(&version) {
        _ if !native::is_of_this_machine(&file.headers) => Err("it is for another CPU".into()),
        None => Err(KNOWN.into()),
        Some(_) if !is_released => Err(format!("it is a preview; {KNOWN}")),
        Some(layout) => place(file, layout, eval).ok_or("it lacks symbols".into()),
    };
    Some(Build::new(format!("Ruby {version}"), layout))
}

fn of_version(version: &str) -> Option<Layout> {
    let of_3_3 = Layout {
        thread_context: 48,
        frame_bytes: 56,
        body_lines: 112,
        classes: classes::IN_MEMBERS,
        singleton_flag: 0x1000,
        class_name: 152,
        class_attached: 128,
        ..Layout::default()
    };
    // Two mutexes come before the shapes, and glibc's are larger on arm64.
    let vm_shapes = if cfg!(target_arch = "x86_64") { 376 } else { 392 };
    let of_3_2 = Layout { frame_bytes: 64, classes: classes::IN_SHAPE, vm_shapes, ..of_3_3 };
    Some(match version.get(..4)? {
        "3.1." => {
            Layout { thread_context: 40, body_lines: 120, length_in_flags: 1, classes: classes::IN_TABLE, ..of_3_2 }
        }
        "3.2." => of_3_2,
        "3.3." => of_3_3,
        "3.4." => Layout { singleton_flag: 0x2000, ..of_3_3 },
        "4.0." => Layout { singleton_flag: 0x2000, class_attached: 136, ..of_3_3 },
        _ => return None,
    })
}

/// Adds to `layout` the positions in this file.
fn place(file: &Part, layout: Layout, eval: RawSymbol) -> Option<Layout> {
    // The table of symbols has three or four words.
    let may_be = |symbol: &RawSymbol| match symbol.kind {
        STT_FUNC => symbol.size >= 512,
        kind => kind == STT_OBJECT && symbol.size <= 32,
    };
    let [execute, table, vm] =
        symbols::defined(file, ["rb_vm_exec", "ruby_global_symbols", "ruby_current_vm_ptr"], may_be);
    let execute = execute.and_then(range_of).or_else(|| tail_callee(file, range_of(eval)?))?;
    let table = table.map(|table| table.address).or_else(|| {
        let data = file.headers.section(".data")?;
        data.addresses.start.checked_add(symbol_table_in(data.of(file.bytes()))?)
    })?;
    let code = file.headers.segments.iter().find(|segment| segment.executable)?;
    let layout = Layout {
        evaluator: evaluator::place(file, execute),
        code: [code.offset, code.file_size],
        constants: file.headers.section(".rodata").map_or([0; 3], |Section { addresses, offsets, .. }| {
            [symbols::position(file, addresses.start), offsets.end.saturating_sub(offsets.start), offsets.start]
        }),
        symbols: symbols::position(file, table.wrapping_add(SYMBOLS_IDS)),
        vm: vm.map_or(0, |vm| symbols::position(file, vm.address)),
        ..layout
    };
    // Without the collector's count, each walk reads the guard of every method, which takes longer.
    Some(super::collections::place(file, layout).unwrap_or(layout))
}

fn range_of(function: RawSymbol) -> Option<Range<u64>> {
    Some(function.address..function.address.checked_add(function.size)?)
}

/// The one function that `function` ends by jumping to. From 3.3, that is all that leads to a stripped `rb_vm_exec`.
fn tail_callee(file: &Part, function: Range<u64>) -> Option<Range<u64>> {
    let code = file.at(function.start)?.get(..(function.end - function.start) as usize)?;
    let targets: Vec<u64> = if file.headers.machine == EM_X86_64 {
        let instructions = Decoder::with_ip(64, code, function.start, DecoderOptions::NONE).into_iter();
        let jumps = instructions.filter(|it| it.flow_control() == FlowControl::UnconditionalBranch);
        jumps.map(|jump| jump.near_branch_target()).collect()
    } else {
        // A `b` has its distance, in instructions, in its low 26 bits.
        let words = code.as_chunks().0.iter().map(|&word| i32::from_le_bytes(word)).zip(function.clone().step_by(4));
        let jumps = words.filter(|(word, _)| word >> 26 == 0b00_0101);
        jumps.map(|(word, address)| address.wrapping_add_signed((word << 6 >> 4).into())).collect()
    };
    let frames = CallFrames::of(file);
    let is_callee = |target: &u64| !function.contains(target) && frames.has_frame(*target) == Some(false);
    let [callee] = Vec::from_iter(targets.into_iter().filter(is_callee))[..] else { return None };
    frames.range_at(callee)
}

/// The offset of `ruby_global_symbols` in the data of a stripped file. It begins as the number of built-in `ID`s, followed by
/// empty members, and nothing else there looks like that.
fn symbol_table_in(data: &[u8]) -> Option<u64> {
    let words: Vec<u64> = data.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect();
    let mut found = (0..).zip(words.windows(3)).filter(|(_, words)| matches!(words, [0xe0..0x100, 0, 0]));
    found.next().filter(|_| found.next().is_none()).map(|(index, _)| 8 * index)
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn a_stripped_symbol_table_is_taken_only_if_nothing_else_looks_like_it() {
        let find = |words: &[u64]| symbol_table_in(words.as_bytes());
        assert_eq!(find(&[0x101, 0, 0, 0xf1, 7, 0xee, 0, 0, 0]), Some(40));
        assert_eq!((find(&[0xee, 0, 0, 0xf1, 0, 0]), find(&[0xee, 0])), (None, None));
    }
}
