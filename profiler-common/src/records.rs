//! What crosses the ring: each stack, file and cgroup when it is first met. A sample crosses only while one of its files
//! lacks its unwind table, or if it is a sample of memory.

use crate::frame::Frame;

/// Bytes of a file's path that are sent. One more name may run past this.
pub const PATH_BYTES: usize = 1024;
/// Bytes in a directory entry's name, with its terminator.
pub const NAME_BYTES: usize = 256;
/// Ancestors of a cgroup that are followed.
pub const CGROUP_DEPTH: u32 = 64;

/// Values of [`Header::kind`].
pub mod kind {
    /// Followed by [`crate::frame::Frame`]s, leaf first. `detail` holds the flags of [`super::stack`].
    pub const USER_STACK: u32 = 0;
    /// Followed by addresses, leaf first. `detail` holds the flags of [`super::stack`].
    pub const KERNEL_STACK: u32 = 1;
    /// Followed by a [`super::FileMapping`]. `detail` is a process that maps it.
    pub const FILE: u32 = 2;
    /// The generated code of the process in `detail`.
    pub const GENERATED: u32 = 3;
    /// Followed by a [`super::CgroupName`]. `detail` counts the steps up from the cgroup in `id`.
    pub const CGROUP: u32 = 4;
    /// A table is filling up.
    pub const DRAIN_SOON: u32 = 5;
    /// The process in `detail` went through the [`super::change`] in `id`.
    pub const PROCESS: u32 = 6;
    /// An object of a runtime, such as a function. It is followed by whatever that runtime needs to name it: numbers, each
    /// in a word, and strings, each a word with its length and then its bytes, padded with zeros to whole words.
    /// `detail` has its kind of frame in the top byte, and below that a process that runs it.
    pub const OBJECT: u32 = 7;
    /// The process in `detail` runs a runtime that needs a layout for each process, and has none. `id` is the runtime's
    /// library, and is followed by the bias of its code.
    pub const LAYOUT_WANTED: u32 = 8;
    /// What is needed to finish the walk of the user stack `id`, which follows. The record is the used part of a
    /// [`crate::tables::Window`], and `detail` says what its words are: see [`super::unfinished`].
    pub const UNFINISHED: u32 = 9;
    /// Like [`FILE`], for the vDSO of a 32-bit program.
    pub const VDSO: u32 = 10;
    /// `detail` is a value of [`crate::sources::memory::event`].
    pub const MEMORY: u32 = 11;
    /// A walk of the process in `detail` needs what is at the address `id`, in a page of a file or of shared memory that it lacks.
    pub const PAGE_WANTED: u32 = 12;
}

/// The parts that are sent for an unfinished walk, in their order.
pub mod unfinished {
    /// The registers at its start, as in `struct pt_regs`. The window's start is their origin, and its top the scratch slot.
    pub const REGISTERS: u32 = 0;
    /// [`super::CodeRange`]s, after as many others as the window's start says. Without any, the last ones of that slot hold.
    pub const MAPPINGS: u32 = 1;
    /// Some of the stack.
    pub const STACK: u32 = 2;
}

/// The most that may be waiting for unwind tables.
pub const MOST_UNFINISHED_BYTES: u64 = 32 << 20;

/// One executable mapping.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct CodeRange {
    pub start: u64,
    pub len: u64,
    /// The frame at `start`.
    pub first: Frame,
}

/// Flags of a stack.
pub mod stack {
    /// The last frame is the root.
    pub const WHOLE: u32 = 1;
    /// The first frame is the address that a precise event gave. The others are the stack of its interrupt, which came
    /// a few instructions later.
    pub const SKID: u32 = 2;
}

/// What happened to a process, as far as it decides whether it should have breakpoints.
pub mod change {
    /// It was born in the target, to a parent there.
    pub const FORKED: u64 = 0;
    /// It was born outside the target, to a parent inside.
    pub const FORKED_OUTSIDE: u64 = 1;
    /// It was moved to a cgroup of the target, or born there to a parent outside.
    pub const JOINED: u64 = 2;
    /// It was moved to a cgroup outside the target, from anywhere.
    pub const MOVED_OUTSIDE: u64 = 3;
    /// It is in the target, and began to run another program.
    pub const EXECUTED: u64 = 4;
    /// It was in the target, and its last thread is ending.
    pub const ENDED: u64 = 5;
    /// Like [`EXECUTED`], but it has no perf events, and so no breakpoints. The kernel takes a process's events away
    /// when it runs a program that is setuid, or that it may not read.
    pub const EXECUTED_UNPROBED: u64 = 6;
    /// One of its stacks has met a file that none had before. Userspace tells this from the file's record.
    pub const MET_FILE: u64 = 7;
}

/// The start of every record.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Header {
    pub kind: u32,
    pub detail: u32,
    pub id: u64,
}

/// Where a process maps a file. It is followed by the names on the file's path, last first, each ending in a zero byte.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct FileMapping {
    pub start: u64,
    pub end: u64,
}

/// One name on a cgroup's path. They are sent last first, ending with the root's, which is empty.
#[repr(C)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct CgroupName {
    /// The id of the cgroup that has this name.
    pub id: u64,
    pub name: [u8; NAME_BYTES],
}

/// A record as it lies in the ring.
#[repr(C)]
pub struct Record<Body> {
    pub header: Header,
    pub body: Body,
}
