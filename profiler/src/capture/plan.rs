//! What a capture is asked to do.

use std::path::PathBuf;
use std::time::Duration;

use crate::event;
use crate::perf::Rate;
use crate::runtimes::Chosen;
use crate::scope::Target;
use crate::sources::{RESIDENT, Source};

/// Everything that decides a capture.
#[derive(Clone, Debug)]
pub struct Plan {
    pub target: Target,
    /// If that is a command: other files that its words name, and that it may run or preload.
    pub named_files: Vec<PathBuf>,
    /// `None` is every CPU.
    pub cpus: Option<Vec<u32>>,
    pub groups: Vec<event::Group>,
    /// The events are only counted, and the idle task's share counts too.
    pub counts_only: bool,
    pub rate: Option<Rate>,
    pub weight: Option<Weight>,
    /// Sources of latency and memory. Some add events of their own.
    pub latency: Vec<Source>,
    /// Each thread's elapsed time is counted too.
    pub wall: bool,
    /// Events count on each CPU all the time, and are filtered in eBPF, even if the target is one cgroup. A clock on a cgroup sets
    /// the CPU's timer anew at each switch if its period is short, which can cost a busy server a third of its speed.
    pub filters_events: bool,
    /// The columns of events come before those of latency sources, so that reports rank by an event.
    pub events_first: bool,
    /// Whether samples of events take stacks, and whether spans do.
    pub sample_stacks: bool,
    pub span_stacks: bool,
    /// Spans and weighted samples that weigh less take no stack. `None` leaves each source its own threshold.
    pub min_weight: Option<u64>,
    pub attribute: Option<Attribute>,
    /// The programs time themselves, for [`super::Health`].
    pub timed: bool,
    /// Whoever reads figures calls [`super::Capture::freshen`] first, so other drains can be rarer.
    pub on_demand: bool,
    /// The length of a slice of time, if values are kept by slice.
    pub slice: Option<Duration>,
    pub tuning: Tuning,
}

impl Plan {
    /// A plan with no events and no sources.
    pub fn new(target: Target, tuning: Tuning) -> Self {
        Self {
            target,
            named_files: Vec::new(),
            cpus: None,
            groups: Vec::new(),
            counts_only: false,
            rate: None,
            weight: None,
            latency: Vec::new(),
            wall: false,
            filters_events: false,
            events_first: false,
            sample_stacks: false,
            span_stacks: false,
            min_weight: None,
            attribute: None,
            timed: false,
            on_demand: false,
            slice: None,
            tuning,
        }
    }

    /// The command's program and the files that its words name. It is empty for any other target.
    pub fn command_files(&self) -> Vec<PathBuf> {
        let Target::Command(program) = &self.target else { return Vec::new() };
        [program].into_iter().chain(&self.named_files).cloned().collect()
    }

    /// 0 if there are no slices.
    pub fn slice_ns(&self) -> u64 {
        self.slice.map_or(0, |slice| slice.as_nanos() as u64)
    }

    pub fn samples_memory(&self) -> bool {
        self.latency.iter().any(|source| source.key == RESIDENT.name)
    }
}

/// How stacks are walked, and the bounds on memory.
#[derive(Clone, Debug)]
pub struct Tuning {
    pub unwind: Unwind,
    pub runtimes: Chosen,
    pub unwind_bytes: u64,
    /// Rows that the kernel can hold between two drains; by default fitted to the rate.
    pub table_rows: Option<u32>,
    /// Rows in one profile, and the memory for them and their stacks.
    pub max_stacks: usize,
    pub stack_bytes: usize,
    /// Samples of memory that are followed at once.
    pub memory_samples: u32,
    /// The longest time between drains, if not the default.
    pub drain_every: Option<Duration>,
    /// An eBPF object to load instead of the built-in one.
    pub object: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Unwind {
    /// By unwind tables, which are derived from the machine code where a file has none
    Auto,
    /// By frame pointers alone
    Fp,
    /// Only the function that was running
    None,
}

/// Who owns what a counter counts between two samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Attribute {
    Thread,
    Cgroup,
}

/// Where the weight of an event's samples comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Weight {
    Hardware,
    Field(String),
}
