//! Settings that are fixed at load time. They sit in read-only memory, so the verifier removes what is switched off.

use crate::offsets::Offsets;

/// Counters in a group: the leader and eight members.
pub const GROUP_SIZE: usize = 9;
/// Groups in one capture. A group's index is also its number as a source.
pub const GROUPS: usize = 32;
/// Groups and span sources together.
pub const SOURCES: usize = 64;
/// Sets of tasks that one capture can tell apart, each a bit in a mask.
pub const SCOPES: usize = 16;
/// System call numbers that can be timed by name.
pub const SYSCALLS: usize = 1024;
/// In place of a source's number: not in use.
pub const NO_SOURCE: u8 = u8::MAX;

/// In place of a threshold: the source takes no stacks.
pub const NO_STACKS: u64 = u64::MAX;

/// Values of [`Config::filter`].
pub mod filter {
    /// Scope 0 is a set of processes that grows as they fork.
    pub const PROCESSES: u32 = 1;
    /// A task is in the scopes of its cgroup and of that cgroup's ancestors.
    pub const CGROUPS: u32 = 2;
}

/// Values of [`Config::user_stacks`].
pub mod user_stacks {
    /// Only the running function.
    pub const LEAF: u32 = 0;
    pub const FRAME_POINTERS: u32 = 1;
    /// Unwind tables, and frame pointers where there are none.
    pub const TABLES: u32 = 2;
}

/// Values of [`Group::weight`].
pub mod weight {
    pub const NONE: u8 = 0;
    /// `PERF_SAMPLE_WEIGHT`.
    pub const WHOLE: u8 = 1;
    /// `PERF_SAMPLE_WEIGHT_STRUCT`, whose low half is the latency.
    pub const LOW_HALF: u8 = 2;
    /// A tracepoint's field.
    pub const UNSIGNED_FIELD: u8 = 3;
    pub const SIGNED_FIELD: u8 = 4;
}

/// What all programs need to know about one capture. Fields used as flags are 0 or 1. A source keeps the settings that
/// only it reads in its own file.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Config {
    pub seed: u64,
    /// The length of a slice of time, or 0 for none.
    pub slice_ns: u64,
    /// By source: its spans or weighted samples get no stack if they are lighter.
    pub thresholds: [u64; SOURCES],
    pub filter: u32,
    /// Every task is in scope 0.
    pub whole_host: u32,
    /// The idle task belongs to the target if its cgroup does.
    pub count_idle: u32,
    /// Counter deltas belong to threads, not to cgroups.
    pub by_thread: u32,
    /// The profiler is not in the initial PID namespace.
    pub pid_namespace: u32,
    /// Cgroups are those of the v1 `perf_event` hierarchy.
    pub cgroup_v1: u32,
    /// Samples or spans take stacks.
    pub stacks: u32,
    /// Samples of events take stacks.
    pub sample_stacks: u32,
    /// The spans of some source take stacks.
    pub span_stacks: u32,
    /// Only the spans of chosen CPUs count.
    pub some_cpus: u32,
    pub user_stacks: u32,
    /// The programs time a fraction of their own runs.
    pub timed: u32,
    /// Slots in each half of the row table and of the page table; powers of two.
    pub rows: u32,
    pub pages: u32,
    pub group_count: u32,
    /// Groups and span sources together.
    pub source_count: u32,
    /// Some group is [`Group::read_at_switch`].
    pub reads_at_switch: u32,
    /// Some group has a weight.
    pub weighs: u32,
    /// Some group is precise, so its samples may be of an earlier instruction than their interrupts.
    pub precise: u32,
    /// The cgroups of tasks outside the target are looked up too.
    pub places_outsiders: u32,
    pub padding: [u32; PADDING],
    pub groups: [Group; GROUPS],
    pub offsets: Offsets,
}

/// Words that round [`Config`] up to a multiple of eight bytes.
const PADDING: usize = size_of::<Offsets>() / 4 % 2;

/// Counters that are read together.
#[repr(C)]
#[derive(Clone, Copy, Default)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Group {
    /// A mask of the scopes whose tasks are its target.
    pub scopes: u16,
    /// A mask of the counters that count context switches, and so tick just after the switch program ran.
    pub ticks_on_switch: u16,
    pub field_offset: u16,
    pub field_size: u8,
    pub weight: u8,
    pub len: u8,
    /// The switch program charges its deltas.
    pub read_at_switch: u8,
    /// It was opened on a cgroup, so all that it counts is the target's.
    pub on_cgroup: u8,
    /// A sample carries at most one period. A clock that samples only one privilege level still counts all the time.
    pub capped: u8,
    pub padding: [u8; 4],
}
