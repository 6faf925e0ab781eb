//! Where one HotSpot process keeps what a walk reads, and the pure parts of that walk.

pub mod shape;
pub mod unsigned5;

/// The code cache has one heap, or one for stubs and two for methods.
pub const HEAPS: usize = 3;

/// The first number in the description of an object.
pub mod object {
    /// Followed by its name.
    pub const STUB: u64 = 0;
    /// Followed by [`super::Layout::excluded_bytes`], the names of its class, of itself and of its source file, and its
    /// line table with whatever comes after that.
    pub const METHOD: u64 = 1;
}

/// Values of [`Layout::debug_data`]: where a compiled method has the tables that name its addresses.
pub mod debug_data {
    /// Up to JDK 22: in its blob, whose header holds some of their places as addresses.
    pub const IN_BLOB: u16 = 0;
    /// JDK 23 and 24: outside it, except for the list of methods.
    pub const METHODS_IN_BLOB: u16 = 1;
    /// JDK 25: all outside it.
    pub const OUTSIDE: u16 = 2;
}

/// Values of [`Continuations::references`]: how a field of an object refers to another.
pub mod references {
    pub const PLAIN: u16 = 0;
    pub const COMPRESSED: u16 = 1;
    /// Generational ZGC keeps colours in the low bits.
    pub const COLOURED: u16 = 2;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Range {
    pub start: u64,
    pub len: u64,
}

impl Range {
    #[inline(always)]
    pub const fn holds(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.len
    }
}

/// A `CodeHeap`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Heap {
    pub code: Range,
    /// A byte for each segment of the code. It is 0 at the start of a block, and otherwise a number of segments to go back.
    pub segment_map: u64,
}

/// What leads to the frames of a virtual thread that are still in the Java heap. All is 0 if the VM does not tell.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Continuations {
    /// The addresses of two variables, which are set late. One has the return address that stands for those frames, and the
    /// other the one into `enterSpecial`, where the carrier's own frames begin.
    pub barrier_variable: u64,
    pub carrier_variable: u64,
    pub compressed_base: u64,
    pub compressed_shift: u16,
    pub references: u16,
    /// `Continuation.tail`, and then the fields of a `StackChunk`.
    pub tail: u16,
    pub chunk_parent: u16,
    pub chunk_pc: u16,
    pub chunk_sp: u16,
    pub chunk_stack: u16,
    /// With no `bottom`, that is `size` less `argsize`.
    pub chunk_bottom: u16,
    pub chunk_size: u16,
    pub chunk_argsize: u16,
    pub padding: [u16; 2],
}

/// Addresses in the process, and offsets in bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Layout {
    pub heaps: [Heap; HEAPS],
    pub interpreter: Range,
    /// The part of the interpreter that builds the frame of a method.
    pub method_entries: Range,
    /// Where Java code returns to the stub through which the VM called it.
    pub call_stub_return: u64,
    /// The addresses of the VM's counts of loaded classes and of compilations, each 0 if it keeps none. While both stay the
    /// same, no address comes to hold another method.
    pub changes: [u64; 2],
    pub continuations: Continuations,

    /// The logarithm of a segment's size.
    pub segment_bits: u16,
    pub block_header_bytes: u16,
    pub debug_data: u16,
    /// How many values of a byte [`unsigned5`] leaves unused.
    pub excluded_bytes: u16,
    /// The offset in `pt_regs` of the register in which the interpreter gets its caller's stack pointer.
    pub sender_sp_register: u16,

    pub blob_name: u16,
    pub blob_header_bytes: u16,
    pub blob_frame_words: u16,
    pub blob_frame_complete: u16,
    pub blob_code: u16,

    /// The header of a blob has this size if it is a compiled method.
    pub nmethod_bytes: u16,
    pub nmethod_id: u16,
    pub nmethod_method: u16,
    pub nmethod_verified_entry: u16,
    pub nmethod_deopt_handlers: [u16; 2],
    /// Between these two lie the trampolines through which some of its calls go.
    pub nmethod_stubs: u16,
    pub nmethod_exception_handler: u16,
    pub nmethod_original_pc: u16,
    pub nmethod_immutable_data: u16,
    pub nmethod_pcs: u16,
    pub nmethod_pcs_end: u16,
    pub nmethod_scopes: u16,
    /// The list of methods lies at the sum of these two members, of which the oldest layout lacks the first.
    pub nmethod_metadata_base: u16,
    pub nmethod_metadata: u16,

    pub method_const: u16,
    pub const_bytes: u16,
    pub const_pool: u16,
    pub const_words: u16,
    pub const_flags: u16,
    pub const_code_bytes: u16,
    pub const_name: u16,
    pub const_signature: u16,
    pub pool_bytes: u16,
    pub pool_class: u16,
    /// One of these two is 0.
    pub pool_source_file: u16,
    pub class_source_file: u16,
    pub class_name: u16,
    pub symbol_length: u16,
    pub symbol_body: u16,

    /// All are 0 if the VM does not tell.
    pub thread_stack_base: u16,
    pub thread_stack_size: u16,
    pub thread_state: u16,
    pub thread_pending_monitor: u16,
}

impl Layout {
    #[inline(always)]
    pub fn heap_of(&self, address: u64) -> Option<&Heap> {
        self.heaps.iter().find(|heap| heap.code.holds(address))
    }
}
