//! Where one build of PHP keeps what a walk reads. The members that no version has moved are constants of the step.

use super::Evaluator;

/// The first number of a function's description.
pub mod function {
    /// It is written in C.
    pub const INTERNAL: u64 = 1;
    pub const USER: u64 = 2;
    /// The code of a file or of an `eval` that is outside any function.
    pub const TOP_LEVEL: u64 = 3;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Layout {
    /// `executor_globals.current_execute_data`. It is given as a position in the file's code, so that adding the bias of
    /// that code's mapping gives an address.
    pub innermost: u64,
    /// `sapi_globals.global_request_time` in the same way, or 0 if two requests may share that.
    pub request_time: u64,
    /// `execute_ex`, and a position in it at which its native frame is complete.
    pub evaluator: Evaluator,
    pub evaluator_body: u64,
    /// Offsets in a `zend_op_array`. The first line follows the file.
    pub function_length: u16,
    pub function_opcodes: u16,
    pub function_file: u16,
    pub padding: u16,
}
