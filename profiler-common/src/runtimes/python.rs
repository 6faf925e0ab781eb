//! Where one build of CPython keeps what a walk reads.

use super::Evaluator;

/// From this minor version on, a code object has its qualified name.
pub const FIRST_QUALIFIED: u16 = 11;

/// Values of [`Layout::calls`]: how the interpreter records which native frame runs which Python frames.
pub mod calls {
    /// 3.9: it does not. Each native frame of the evaluator runs one Python frame.
    pub const BY_EVALUATOR: u16 = 0;
    /// 3.10: each Python frame that runs has a `CFrame` on the native stack.
    pub const CFRAME_EACH: u16 = 1;
    /// 3.11: each `_PyCFrame` on the native stack runs the frames up to one that is marked `is_entry`.
    pub const CFRAME_GROUPS: u16 = 2;
    /// From 3.12: the chain of frames passes through an entry frame on the native stack.
    pub const ENTRY_FRAMES: u16 = 3;
}

/// Offsets are in bytes. One that a version lacks is 0.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Layout {
    /// `_PyRuntime.interpreters.head`. It is given as a position in the file's code, so that adding the bias of that
    /// code's mapping gives an address.
    pub interpreters: u64,
    /// For [`calls::BY_EVALUATOR`], `_PyEval_EvalFrameDefault`.
    pub evaluator: Evaluator,
    /// In 3.12, the count of code objects that have been made. It is a position, like `interpreters`.
    pub code_counter: u64,
    /// The 11 of 3.11.
    pub minor: u16,
    pub calls: u16,

    pub interpreter_next: u16,
    pub interpreter_threads: u16,
    /// From 3.13, the thread that runs the program which `python` was given.
    pub interpreter_main: u16,
    /// How many code objects it has made, in 3.13; or dropped, from 3.14.
    pub interpreter_counter: u16,

    pub thread_next: u16,
    /// The thread's `pthread_t`, which is the last member that is read.
    pub thread_id: u16,
    /// With no such member, the innermost frame is the cframe's.
    pub thread_frame: u16,
    pub thread_cframe: u16,
    pub cframe_frame: u16,
    pub cframe_previous: u16,

    /// The bytes of a frame that hold all of the next members.
    pub frame_bytes: u16,
    pub frame_previous: u16,
    pub frame_code: u16,
    /// A number up to 3.10, and then an address.
    pub frame_instruction: u16,
    /// `f_state` in 3.10, `is_entry` in 3.11, and then `owner`.
    pub frame_mark: u16,
    /// In 3.10 `f_stackdepth`, which is negative while an evaluator runs the frame.
    pub frame_depth: u16,
    /// Which copy of the bytecode the frame runs, where each thread has its own.
    pub frame_copy: u16,

    pub object_type: u16,
    pub type_name: u16,
    pub type_flags: u16,

    /// The bytes of a code object that hold all of the next members.
    pub code_bytes: u16,
    pub code_first_line: u16,
    pub code_version: u16,
    pub code_file: u16,
    pub code_name: u16,
    pub code_lines: u16,
    pub code_copies: u16,
    pub code_instructions: u16,

    /// The `ob_size` of `bytes`, and the `length` of `str`. The members of both follow it in a fixed order.
    pub length: u16,
    /// Where the characters of a compact string begin: if all are ASCII, and otherwise.
    pub ascii_characters: u16,
    pub wide_characters: u16,
    /// The bit of a string's `state` at which `kind` begins. `compact` and `ascii` follow it.
    pub kind_bit: u16,
    pub padding: [u16; 2],
}
