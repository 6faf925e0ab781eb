//! The runtime of `tests/workloads/toy_vm.c`, which shows how one is added.

/// Where one build of the VM has its parts. Each is given as a position in the file's code, so that subtracting the bias
/// of that code's mapping gives an address.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Layout {
    /// The interpreter's function, which has one native frame for each call of the VM.
    pub interpreter_start: u64,
    pub interpreter_end: u64,
    /// The variable that points at the innermost call.
    pub innermost_call: u64,
}
