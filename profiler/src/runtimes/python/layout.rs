//! The offsets in CPython's structures: from a table up to 3.12, and from the file's own `_Py_DebugOffsets` after that.
//!
//! Here [`Layout::interpreters`] is still an offset in `_PyRuntime`.

use profiler_common::runtimes::python::{Layout, calls};

/// `_Py_DebugOffsets` begins with this, the version, and whether the build is free-threaded. Each member is a word.
pub const COOKIE: &[u8] = b"xdebugpy";

/// The most of each structure that the step reads.
const LARGEST_COPY: u16 = 256;

/// The layout of 3.9, 3.10, 3.11 or 3.12. The members used here have not moved within any of those series.
pub fn of_version(minor: u8) -> Layout {
    let of_3_9 = Layout {
        minor: minor.into(),
        calls: calls::BY_EVALUATOR,
        interpreters: 32,
        interpreter_threads: 8,
        thread_next: 8,
        thread_frame: 24,
        thread_id: 176,
        frame_previous: 24,
        frame_code: 32,
        frame_instruction: 104,
        frame_bytes: 112,
        object_type: 8,
        type_name: 24,
        type_flags: 168,
        code_first_line: 40,
        code_file: 104,
        code_name: 112,
        code_lines: 120,
        code_bytes: 128,
        length: 16,
        ascii_characters: 48,
        wide_characters: 72,
        kind_bit: 2,
        ..Layout::default()
    };
    let of_3_11 = Layout {
        calls: calls::CFRAME_GROUPS,
        interpreters: 40,
        interpreter_threads: 16,
        thread_frame: 0,
        thread_cframe: 56,
        thread_id: 152,
        cframe_frame: 8,
        cframe_previous: 16,
        frame_previous: 48,
        frame_instruction: 56,
        frame_mark: 68,
        frame_bytes: 72,
        code_first_line: 72,
        code_file: 112,
        code_name: 128,
        code_lines: 136,
        code_bytes: 144,
        code_instructions: 184,
        ..of_3_9
    };
    match minor {
        9 => of_3_9,
        10 => Layout {
            calls: calls::CFRAME_EACH,
            thread_cframe: 48,
            cframe_previous: 8,
            frame_depth: 80,
            frame_instruction: 96,
            frame_mark: 108,
            ..of_3_9
        },
        11 => of_3_11,
        _ => Layout {
            calls: calls::ENTRY_FRAMES,
            interpreter_threads: 72,
            thread_id: 136,
            cframe_frame: 0,
            frame_code: 0,
            frame_previous: 8,
            frame_mark: 70,
            code_first_line: 68,
            code_version: 92,
            code_instructions: 192,
            ascii_characters: 40,
            wide_characters: 56,
            ..of_3_11
        },
    }
}

fn word(offsets: &[u8], index: usize) -> Option<u64> {
    offsets.as_chunks().0.get(index).map(|&bytes| u64::from_le_bytes(bytes))
}

pub fn is_free_threaded(offsets: &[u8]) -> bool {
    word(offsets, 2) == Some(1)
}

/// The layout of 3.13 or 3.14.
pub fn from_debug_offsets(minor: u8, offsets: &[u8]) -> Option<Layout> {
    // The word at which the offsets in each structure begin. The first of them is its size.
    let [runtime, interpreter, thread, frame, code, object, type_, unicode] =
        if minor == 13 { [3, 6, 19, 28, 34, 44, 46, 67] } else { [3, 6, 22, 31, 39, 50, 52, 77] };
    let at = |index| u16::try_from(word(offsets, index)?).ok().filter(|&offset| offset < 1 << 15);
    let has_copies = minor >= 14 && is_free_threaded(offsets);
    let layout = Layout {
        minor: minor.into(),
        calls: calls::ENTRY_FRAMES,
        interpreters: at(runtime + 2)?.into(),
        interpreter_next: at(interpreter + 2)?,
        interpreter_threads: at(interpreter + 3)?,
        // 3.13 does not list it.
        interpreter_main: if minor >= 14 { at(interpreter + 4)? } else { at(interpreter + 3)? + 8 },
        interpreter_counter: if minor >= 14 { at(interpreter + 14)? } else { 0 },
        thread_next: at(thread + 2)?,
        thread_frame: at(thread + 4)?,
        thread_id: at(thread + 5)?,
        frame_previous: at(frame + 1)?,
        frame_code: at(frame + 2)?,
        frame_instruction: at(frame + 3)?,
        // The locals come last.
        frame_bytes: at(frame + 4)?,
        frame_mark: at(frame + 5)?,
        frame_copy: if has_copies { at(frame + 7)? } else { 0 },
        code_file: at(code + 1)?,
        code_name: at(code + 3)?,
        code_lines: at(code + 4)?,
        code_bytes: at(code + 4)? + 8,
        code_first_line: at(code + 5)?,
        // Five counts lie between these two.
        code_version: at(code + 5)? + 24,
        code_instructions: at(code + 9)?,
        code_copies: if has_copies { at(code + 10)? } else { 0 },
        object_type: at(object + 1)?,
        type_name: at(type_ + 1)?,
        type_flags: at(type_ + 3)?,
        length: at(unicode + 2)?,
        ascii_characters: at(unicode + 3)?,
        wide_characters: at(unicode + 3)? + 16,
        // There `interned` has a byte to itself.
        kind_bit: if has_copies { 8 } else { 2 },
        ..Layout::default()
    };
    let fits = [layout.thread_id + 8, layout.frame_bytes, layout.code_bytes].iter().all(|&len| len <= LARGEST_COPY);
    (fits && at(unicode + 1)? == layout.length + 16).then_some(layout)
}
