//! Where one build of Node.js keeps what a walk reads. The members that no version of V8 has moved are constants of the step.

pub mod newlines;
pub mod positions;
pub mod translation;

/// The first number of a description.
pub mod object {
    /// Then come the line on which it starts, its name and the name of its script.
    pub const FUNCTION: u64 = 1;
    /// The same, but it is anonymous, and has the name that the parser has inferred from where it is assigned.
    pub const INFERRED: u64 = 2;
    pub const REGEXP: u64 = 3;
}

/// A string is described as a list of pieces. Each begins with one of these numbers.
pub mod piece {
    pub const END: u64 = 0;
    pub const LATIN_1: u64 = 1;
    pub const UTF_16: u64 = 2;
}

/// In place of a function's first line: it is the code of a script that is outside any function, or it has no script.
pub const TOP_LEVEL: u64 = u64::MAX;
pub const NO_SCRIPT: u64 = u64::MAX - 1;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Layout {
    /// The position and the length of the *built-ins*: the machine code that V8's own compilers made when V8 was built. It
    /// holds the interpreter too, and has no unwind table.
    pub builtins: u64,
    pub builtins_len: u64,
    pub opcodes: translation::Opcodes,

    /// Where a page of the heap says which `Heap` it is of. If `page_metadata` is not 0, `page_heap` is an offset in the
    /// structure whose address is there.
    pub page_metadata: u16,
    pub page_heap: u16,
    /// Offsets in the `Heap`: `gc_state_`, and `ms_count_`, which counts the major collections. Both are 0 if not known.
    pub heap_state: u16,
    pub heap_collections: u16,

    /// The offset of the `SharedFunctionInfo` in a `JSFunction`, and offsets in that.
    pub function_shared: u16,
    pub shared_name: u16,
    pub shared_script: u16,
    pub shared_flags: u16,

    /// In a `ScopeInfo`: where its flags are in their word, and the offset of the members that vary in number. Its function's
    /// position comes after those if `scope_position` is 0.
    pub scope_flags_shift: u16,
    pub scope_variables: u16,
    pub scope_position: u16,
    pub module_scope: u16,

    /// Offsets in a `BytecodeArray`.
    pub bytecode_positions: u16,
    pub bytecode_start: u16,

    /// The size of the object's header that comes before compiled code, and the offset of the `Code` in that. It is 0 if
    /// the header is the `Code` itself.
    pub header_bytes: u16,
    pub header_code: u16,
    /// Offsets in the `Code`. Its table of positions follows its data.
    pub code_data: u16,
    pub code_flags: u16,
    pub code_len: u16,
    /// The kind of baseline code. The optimised kinds are above it.
    pub baseline_kind: u16,
    /// 1 if the `DeoptimizationData` has one more member near its start, and holds its function in a wrapper.
    pub has_protected_data: u16,
    /// The offset of the length in Maglev's table of safepoints.
    pub safepoints_len: u16,

    /// Instance types. That of `DebugInfo` is 0 if a function never has one in place of its script.
    pub type_of_header: u16,
    pub type_of_shared: u16,
    pub type_of_scope: u16,
    pub type_of_script: u16,
    pub type_of_debug_info: u16,

    /// The marker of the frame by which JavaScript calls a built-in function that is written in C++.
    pub builtin_exit: u16,
}
