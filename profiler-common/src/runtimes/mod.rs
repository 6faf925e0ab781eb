//! The kinds of frame, and what userspace tells the walk about the files and processes that hold a runtime.

#[cfg(feature = "example-runtime")]
pub mod example;
pub mod java;
pub mod node;
pub mod php;
pub mod python;
pub mod ruby;

use crate::frame::ObjectId;

/// Which runtime a frame belongs to. That decides how the walk steps past it, and how it is named.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FrameKind(pub u8);

impl FrameKind {
    /// There is no object, and the position is an address.
    pub const KERNEL: Self = Self(0);
    /// Machine code in a file. The object is the file, and the position an offset in it.
    pub const NATIVE: Self = Self(1);
    /// Machine code that no file backs, as a JIT compiler writes it. The object is the process, and the position an
    /// address.
    pub const GENERATED: Self = Self(2);
    /// The object is a code object. The position is the offset of an instruction plus 2, or less before the first.
    pub const PYTHON: Self = Self(3);
    /// The object is a method or a stub. The position is the index of a bytecode plus 1, or 0 before the first.
    pub const JAVA: Self = Self(4);
    /// The object is a function. The position is a line, or 0 if that is not known.
    pub const PHP: Self = Self(5);
    /// The object is a method or a block, and the position as for PHP.
    pub const RUBY: Self = Self(6);
    /// The object is a JavaScript function, and the position as for PHP.
    pub const NODE: Self = Self(7);
    #[cfg(feature = "example-runtime")]
    pub const EXAMPLE: Self = Self(8);

    /// All kinds above are below this.
    pub const LIMIT: usize = 16;

    /// It stands for a run of frames that were sent as a stack of their own, whose id is its object: the methods that are
    /// inlined at one address, or a part of a deep stack.
    pub const PART: Self = Self(u8::MAX);

    /// Its bit in a set of kinds.
    #[inline(always)]
    pub const fn bit(self) -> u64 {
        1 << (self.0 as usize % Self::LIMIT)
    }
}

/// The native function that runs an interpreter's bytecode: the position and the length of it, and of its cold part.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Evaluator(pub [[u64; 2]; 2]);

impl Evaluator {
    #[inline(always)]
    pub fn holds(&self, position: u64) -> bool {
        self.0.iter().any(|&[start, len]| position.wrapping_sub(start) < len)
    }
}

/// The most bytes of a name, and of a line table, that go into an object's description.
pub const LONGEST_TEXT: u64 = 1024;
pub const LONGEST_TABLE: u64 = 8192;

/// Pairs of addresses about which each CPU remembers something.
pub const RECENT_PAIRS_PER_CPU: u32 = 2048;

/// Words that a runtime has for the addresses and offsets of one build of it.
pub const LAYOUT_WORDS: usize = 63;
/// Files and processes that can have a layout at once.
pub const LAYOUTS: u32 = 4096;

/// The key of a process's layout. A file's is its id, which is never so small.
#[inline(always)]
pub const fn key_of_process(pid: u32) -> ObjectId {
    ObjectId(pid as u64)
}

/// Says that a file, or the code that a process has generated, belongs to a runtime. That runtime's step is then taken for
/// its frames.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Layout {
    /// A [`FrameKind`].
    pub kind: u64,
    /// The runtime's own layout, in the first of these.
    pub words: [u64; LAYOUT_WORDS],
}
