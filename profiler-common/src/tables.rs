//! The tables that the programs write and userspace reads through shared memory.
//!
//! Rows and pages come in two halves. The programs write the half that [`Control::epoch`] names; userspace flips the
//! epoch, waits for running programs, and then has the other half to itself.

use crate::bucket;
use crate::config::{GROUP_SIZE, SOURCES};
use crate::records::Header;
use crate::slices::Period;
use crate::sources::Cost;

/// Slots, after the main ones, for rows that have lost all but their cgroup.
pub const SPILL_ROWS: u32 = 4096;
/// Slots, after those, that are reserved for each source and kind, so that a value always has somewhere to go.
pub const LAST_ROWS: u32 = SOURCES as u32 * kind::COUNT;
/// In place of a cgroup id: there was no room to record which.
pub const UNKNOWN_CGROUP: u64 = u64::MAX;
/// Buckets in the sets of stacks, objects and cgroups that userspace has been told about.
pub const STACK_BUCKETS: u32 = 16384;
pub const OBJECT_BUCKETS: u32 = 8192;
pub const CGROUP_BUCKETS: u32 = 8192;
/// The largest PID that Linux hands out, plus one.
pub const PID_LIMIT: u32 = 1 << 22;
/// Walks that can be under way on one CPU, each interrupting the last.
pub const WALKS_PER_CPU: u32 = 4;

/// Room for the kernel's text about an address. A symbol has at most 512 bytes, and its module's name 56.
pub type SymbolText = [u64; 80];

/// Four ids that userspace has been told about, or zeros.
pub type Bucket = [u64; 4];

/// The bucket for `id` among `buckets`, a power of two.
#[inline(always)]
pub const fn bucket_of(id: u64, buckets: u32) -> u32 {
    (id.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as u32 & (buckets - 1)
}

/// Bits by which a cgroup's id is shifted in its bucket, to make room for its mask of scopes.
pub const CGROUP_SHIFT: u32 = 16;

/// Values of [`RowKey::kind`].
pub mod kind {
    /// Samples with their stack.
    pub const STACK: u8 = 0;
    /// Samples for which no stack was wanted.
    pub const BARE: u8 = 1;
    /// Deltas waiting for their owner's next sample. `user` holds the thread's id, if the owner is a thread.
    pub const PENDING: u8 = 2;
    /// A wait for a CPU or a device, as `weight`, behind the cgroup whose id is in `user`.
    pub const WAITED: u8 = 3;
    /// Samples that lost their stack: the row table was full.
    pub const TABLE_FULL: u8 = 4;
    /// The ring had no room to tell userspace about a new stack.
    pub const RING_FULL: u8 = 5;
    /// The CPU had no free scratch space.
    pub const NESTED: u8 = 6;
    /// Calls of a timed function that never reached one of its exits.
    pub const UNFINISHED: u8 = 7;
    /// Waiting for a lock that is blamed on no release: none has ended it, or that was outside the target.
    pub const NO_RELEASE: u8 = 8;
    pub const OUTSIDE_RELEASE: u8 = 9;
    pub const COUNT: u32 = 10;
}

/// The name of a thread as the kernel holds it: sixteen bytes, padded with zeros.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct TaskName(pub [u64; 2]);

/// What tells one row from another.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct RowKey {
    pub cgroup: u64,
    /// The ids of the stack's two halves; 0 for an empty half.
    pub user: u64,
    pub kernel: u64,
    /// The names of the thread and of its process. Rows are not told apart by the second.
    pub comm: TaskName,
    pub process: TaskName,
    pub pid: u32,
    pub source: u8,
    pub kind: u8,
    /// The histogram page of the weight, plus one; 0 without a weight.
    pub page: u16,
}

/// The sums of one row.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Sums {
    pub samples: u64,
    pub weight: u64,
    pub values: [u64; GROUP_SIZE],
}

/// A slot of the row table.
#[repr(C)]
#[derive(Clone, Copy, Default)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Row {
    /// The hash of `key` and `period`, or 0 while the slot is free.
    pub tag: u64,
    pub key: RowKey,
    pub period: Period,
    pub sums: Sums,
}

/// Slots in one half of the row table.
#[inline(always)]
pub const fn rows_per_half(main: u32) -> u32 {
    main + SPILL_ROWS + LAST_ROWS
}

/// Sixteen buckets of one histogram.
#[repr(C)]
#[derive(Clone, Copy, Default)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Page {
    pub tag: u64,
    pub cgroup: u64,
    pub source: u8,
    pub level: u8,
    pub page: u8,
    pub padding: [u8; 5],
    /// The start of the slice in which its values ended.
    pub slice_ns: u64,
    pub sum: u64,
    /// The complement of the least value, so that zeroed memory is the right start.
    pub not_min: u64,
    pub max: u64,
    /// For run-queue waits, the part of `sum` during which the CPU was idle.
    pub idle: u64,
    pub counts: [u64; bucket::PER_PAGE],
}

/// Slots in one half of the page table: the main ones, then a reserved histogram for each source.
#[inline(always)]
pub const fn pages_per_half(main: u32, sources: u32) -> u32 {
    main + sources * bucket::PAGES as u32
}

/// Switches that userspace can change while the programs run, and answers that they give it.
#[repr(C)]
pub struct Control {
    /// Its low bit is the half of the tables in use.
    pub epoch: u64,
    /// 1 while every event is enabled, and so spans and tracepoint samples are wanted.
    pub running: u64,
    /// The process that joins the target when it calls exec.
    pub awaited_pid: u64,
    /// The depth and address of the profiler's PID namespace.
    pub pid_level: u64,
    pub pid_namespace: u64,
    /// The runtimes whose steps are loaded, as a set of kinds of frame.
    pub runtimes: u64,
    /// The wall clock less the monotonic one, by which slices begin on round times.
    pub clock_offset_ns: u64,
    /// How often the layouts of runtimes have changed. The fields up to here are the cache line that every run reads, so
    /// the counters that are written often come after it.
    pub layouts_added: u64,
    /// Main slots taken in each half.
    pub rows_used: [u64; 2],
    pub pages_used: [u64; 2],
    /// Spans that could not be timed because a table of open spans was full.
    pub spans_lost: u64,
    /// 1 if the ring had no room to report a change to a process.
    pub changes_lost: u64,
    /// What the next sweep is to do: a value of [`crate::threads::sweep`].
    pub sweep: u64,
    /// When the sweep began, or 0 before it has. It counts all threads up to this one moment.
    pub sweep_ns: u64,
    /// 1 if waits were too many for each to get its stack.
    pub waits_sampled: u64,
    /// What [`crate::threads::Thread::is_paused`] is for a new thread, and becomes for the others at the next sweep.
    pub waits_paused: u64,
    /// Of the copies for unfinished walks that userspace has not yet let go of.
    pub unfinished_bytes: u64,
    /// The ids of the file last asked about, and of its inode.
    pub file_id: u64,
    pub inode_id: u64,
}

/// The state of one group on one CPU.
#[repr(C, align(64))]
pub struct GroupState {
    /// 1 while a program is moving `baseline`.
    pub busy: u64,
    /// Each counter's value up to which deltas have been charged.
    pub baseline: [u64; GROUP_SIZE],
    /// What of that was charged outside the target.
    pub outside: [u64; GROUP_SIZE],
    /// Overflows on which the program ran, and, for each half, those of them on the target.
    pub runs: u64,
    pub seen: [u64; 2],
    /// The leader's period; 0 on a CPU that is left out.
    pub period: u64,
    /// For a tracepoint, the hits since the last sample.
    pub hits: u64,
}

/// A stretch of a CPU's or a device's time, which began where the one before it ended.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Turn {
    pub end_ns: u64,
    /// 0 for the idle task.
    pub cgroup: u64,
}

pub const TURNS: usize = 32;

/// The latest turns of a CPU or a device.
#[repr(C)]
pub struct Turns {
    /// Turns ended so far; the latest is at this count modulo [`TURNS`].
    pub count: u64,
    pub all: [Turn; TURNS],
}

/// The state of one CPU.
#[repr(C, align(64))]
pub struct Cpu {
    /// 1 if it is among those that were asked for.
    pub chosen: u64,
    /// Where deltas are charged: the address of the task last seen to get this CPU, and its cgroup and scopes then.
    pub holder: u64,
    pub holder_place: u64,
    /// By [`Cost`]: runs, and the time of those that were timed.
    pub runs: [u64; Cost::ALL.len()],
    pub timed_ns: [u64; Cost::ALL.len()],
    pub turns: Turns,
    /// While a wait is shared out among turns: the turn at hand, and for how much of the wait so far the CPU was idle.
    pub blamed_turn: Turn,
    pub idle_ns: u64,
}

/// The most bytes of user memory that are copied at a time: the smallest page that a CPU has.
pub const WINDOW_BYTES: usize = 4096;

/// A copy of some user memory.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Window {
    /// Room to send it as a record.
    pub header: Header,
    /// The addresses that it holds.
    pub start: u64,
    pub len: u64,
    /// Where the stack that is being walked is thought to end.
    pub stack_top: u64,
    pub words: [u64; WINDOW_BYTES / 8],
}

/// Where a file's unwind table is: `rows` words from `start` in arena number `arena`, and its rules right after.
/// With no rows it says that a table could not be had.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct TablePlace {
    pub arena: u32,
    pub start: u32,
    pub rows: u32,
}

/// Arenas that can hold unwind tables.
pub const ARENAS: usize = 256;
/// Files that can have an unwind table at once.
pub const TABLES: u32 = 8192;
