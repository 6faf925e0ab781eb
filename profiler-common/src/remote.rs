//! Walking the stack of another thread, which is asleep.
//!
//! A program can read only the memory of the process that runs it. So this walk is run by the profiler, on copies of the
//! thread's pages. When it lacks a page it stops and says which, and userspace copies that and runs it again.

use crate::threads::Sleeper;

/// Memory is copied in pieces of this size, which no CPU's pages are smaller than.
pub const PAGE: u64 = 4096;
/// Copies that the walk can use at once.
pub const MOST_COPIES: u32 = 4096;

/// Where the profiler has a copy of the memory from the start of some page on.
#[repr(C)]
#[derive(Clone, Copy, Default)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Copied {
    pub address: u64,
    /// The bytes that were asked for, and how many of them could be read. The rest of the copy is zeros.
    pub len: u64,
    pub readable: u64,
}

/// The question to the walk, and its answer.
#[repr(C)]
pub struct Exchange {
    pub sleeper: Sleeper,
    /// After [`outcome::LACKS_MEMORY`]: the start of a page, and how many bytes from there are needed.
    pub wanted: u64,
    pub wanted_len: u64,
    /// After [`outcome::WALKED`]: the id of the user stack.
    pub stack: u64,
}

/// What the program gives.
pub mod outcome {
    pub const WALKED: u32 = 0;
    pub const LACKS_MEMORY: u32 = 1;
    /// The thread has run since it was reported, or the ring had no room for its stack.
    pub const FAILED: u32 = 2;
}
