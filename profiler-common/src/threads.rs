//! What is kept about each thread of the target, and what a *sweep* says about it.
//!
//! A sweep goes through all threads before a drain. It counts the part of each open wait that has passed since the last one.

use crate::sources::{lock, wall};
use crate::tables::RowKey;

/// What a thread is doing.
pub mod state {
    pub const RUNNING: u64 = 0;
    /// It waits for a CPU.
    pub const RUNNABLE: u64 = 1;
    pub const BLOCKED: u64 = 2;
}

/// A wait or a call that has begun.
#[repr(C)]
#[derive(Clone, Copy, Default)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct OpenSpan {
    pub began_ns: u64,
    /// Up to when its time is in a row; 0 if no span is open. Whoever changes it atomically counts the time in between.
    pub counted_ns: u64,
}

/// The outcome of taking a stack.
#[repr(C)]
#[derive(Clone, Copy, Default)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct StackIds {
    pub user: u64,
    pub kernel: u64,
    /// [`crate::tables::kind::STACK`], or why there is none.
    pub kind: u64,
}

/// What has been found out about a thread while it was off the CPU.
#[repr(C)]
#[derive(Clone, Copy, Default)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Sleep {
    /// The thread's count of context switches then. The rest is void once that moves on.
    pub switches: u64,
    /// Its kind is `BARE` while the user half is not known.
    pub stack: StackIds,
    /// How often that half has been walked from outside.
    pub walks: u64,
    /// What its memory says of the futex that it waits on: see [`lock::hint`].
    pub futex_hint: u64,
}

/// The open spans of one thread.
#[repr(C)]
#[derive(Clone, Copy, Default)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Thread {
    /// 1 while `runq`, `offcpu` and wall time leave it alone. What they have kept about it is then void.
    pub is_paused: u64,
    /// The thread's count of context switches when the three fields below were written. They are void once it moves on.
    pub switches: u64,
    pub runnable: OpenSpan,
    pub blocked: OpenSpan,
    /// The stack with which it left the CPU.
    pub stack: StackIds,
    pub syscall: OpenSpan,
    /// The sources that time that call, as a set.
    pub syscall_sources: u64,
    pub syscall_number: i64,
    pub wall: wall::Account,
    pub lock: lock::Wait,
    pub sleep: Sleep,
    /// For `profiler threads`: the user stack with which it was found running, or 0.
    pub running_stack: u64,
}

/// Values of [`crate::tables::Control::sweep`].
pub mod sweep {
    /// Reports every thread, and counts nothing.
    pub const LIST: u64 = 0;
    /// Counts the open waits that have their stacks. The time of the others is left for later.
    pub const COUNT: u64 = 1;
    /// An interval ends, so the time that no sample has carried is counted too, and old waits that have no stack.
    pub const CUT: u64 = 2;
    /// The capture ends, so all waits are counted.
    pub const LAST: u64 = 3;
    /// The same, because the threads are about to be [paused](super::Thread::is_paused).
    pub const PAUSE: u64 = 4;
}

/// Values of [`Part::kind`].
pub mod part {
    /// Of a wait that is still open, at the thread's stack.
    pub const OPEN: u64 = 0;
    /// Time that no sample has carried.
    pub const UNSAMPLED: u64 = 1;
}

/// Time that a sweep has taken from a thread's accounts.
#[repr(C)]
#[derive(Clone, Copy, Default)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Part {
    /// The sources that it counts for, as a set.
    pub sources: u64,
    pub kind: u64,
    pub ns: u64,
    /// How long the wait has been open.
    pub age_ns: u64,
    /// The kernel half of its stack.
    pub kernel: u64,
}

pub const MOST_PARTS: usize = 8;

/// Says which thread a walk from outside is for.
#[repr(C)]
#[derive(Clone, Copy, Default)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Sleeper {
    /// The addresses of its `task_struct` and of its saved registers.
    pub task: u64,
    pub registers: u64,
    pub switches: u64,
}

/// One thread, as a sweep found it.
#[repr(C)]
#[derive(Clone, Copy, Default)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Report {
    /// Who it is, and its stack. The kind is `BARE` while the user half is not known.
    pub key: RowKey,
    pub sleeper: Sleeper,
    /// In the profiler's PID namespace.
    pub tid: u64,
    pub state: u64,
    /// How long it has been in that state, by the scheduler's clocks; 0 if the kernel keeps none.
    pub state_ns: u64,
    pub walks: u64,
    /// 1 if something is left uncounted until the thread has been walked from outside.
    pub wants_walk: u64,
    pub part_count: u64,
    pub parts: [Part; MOST_PARTS],
}
