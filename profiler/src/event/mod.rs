//! perf's event language: from the text of `-e` and `-G` to groups of attributes that are ready to open.
//!
//! `syntax` parses, `resolve` looks the names up in a [`Machine`], and nothing here calls `perf_event_open`.

mod cgroups;
#[cfg(test)]
pub mod fixtures;
mod generic;
mod machine;
mod memory;
mod modifiers;
mod pmu;
mod resolve;
mod syntax;
mod terms;
#[cfg(test)]
mod tests;
mod tracepoint;
mod vendor;

use perf_event_open_sys::bindings::{self as abi, perf_event_attr};

pub use cgroups::assign_cgroups;
pub use generic::generic_names;
pub use machine::{Machine, wildcard, writable_tracefs};
pub use memory::memory_latency;
pub use resolve::resolve;
pub use tracepoint::Tracepoint;

/// Events that are opened together, the leader first. A lone event is a group of one.
#[derive(Clone, Debug, Default)]
pub struct Group {
    pub events: Vec<Event>,
    /// The name that `-G` gave it, as typed.
    pub cgroup: Option<String>,
    /// `:S`: only the leader samples, and the others are read with it.
    pub leader_samples: bool,
    /// `:W`: the group may be split if it does not fit.
    pub weak: bool,
    /// The positions on the command line of the events that this group came from, counted over all `-e` arguments. `-G`
    /// assigns cgroups by these positions. One item may expand to several groups, as a tracepoint pattern does, and
    /// those all have the same range.
    pub typed: std::ops::Range<usize>,
}

/// One event, as the user asked for it. Its final sampling attributes are chosen when `perf` opens it.
#[derive(Clone, Debug, Default)]
pub struct Event {
    /// Without modifiers.
    pub name: String,
    /// Its own modifiers, then its group's.
    pub modifiers: String,
    pub attr: perf_event_attr,
    /// From a `period=` or `freq=` term.
    pub rate: Option<Rate>,
    /// `:P`: use the highest precise level that the kernel accepts.
    pub most_precise: bool,
    /// Its samples have the precise address at any precise level, as those of AMD's IBS do.
    pub always_precise: bool,
    /// `:G` or `:H` was given. Otherwise `exclude_guest` is only a default, which may be cleared for a PMU that refuses
    /// it.
    pub chose_guest: bool,
    pub unit: String,
    pub scale: Option<f64>,
    pub tracepoint: Option<Tracepoint>,
    /// The name of the event's PMU, where the machine has several of a kind, such as `cpu_core` and `cpu_atom`. The
    /// kernel cannot group events of different instances, so a group is opened once for each.
    pub instance: Option<String>,
    /// The CPUs that it can be opened on, if not all.
    pub cpus: Option<Vec<u32>>,
    /// It counts for a socket or a device, not for the task that runs.
    pub uncore: bool,
    pub role: Role,
    /// Terms that perf knows and that mean nothing here.
    pub ignored_terms: Vec<String>,
}

/// How often an event samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rate {
    /// Samples a second.
    Frequency(u64),
    /// Events a sample.
    Period(u64),
}

/// What the hardware demands of an event's place in a group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Free,
    /// Intel's `mem-loads-aux`: it never samples, and the event after it cannot be opened without it.
    Auxiliary,
    /// Intel's top-down metrics, which exist only in a group that `slots` leads.
    Metric,
}

impl Event {
    fn new(name: String, kind: u32, config: u64) -> Self {
        Self { name, attr: perf_event_attr { type_: kind, config, ..Default::default() }, ..Self::default() }
    }
}

/// Whether the event is `cpu-clock` or `task-clock`.
pub fn is_clock(attr: &perf_event_attr) -> bool {
    let clocks = [abi::PERF_COUNT_SW_CPU_CLOCK, abi::PERF_COUNT_SW_TASK_CLOCK].map(u64::from);
    attr.type_ == abi::PERF_TYPE_SOFTWARE && clocks.contains(&attr.config)
}

/// Whether the event needs no counter of a PMU, and so is never multiplexed.
pub fn is_software(attr: &perf_event_attr) -> bool {
    [abi::PERF_TYPE_SOFTWARE, abi::PERF_TYPE_TRACEPOINT, abi::PERF_TYPE_BREAKPOINT].contains(&attr.type_)
}

/// What is wrong with an event list, and at which byte of it.
#[derive(Debug, PartialEq)]
struct Mistake {
    at: usize,
    message: String,
}

impl Mistake {
    fn new(at: usize, message: impl Into<String>) -> Self {
        Self { at, message: message.into() }
    }

    /// The message, followed by the part of `list` around the mistake, with a caret under the place.
    fn show(&self, list: &str) -> String {
        const REACH: usize = 60;
        let column = list[..self.at].chars().count();
        let skipped = column.saturating_sub(REACH);
        let flat = |c: char| if c.is_control() { ' ' } else { c };
        let shown: String = list.chars().skip(skipped).take(2 * REACH).map(flat).collect();
        format!("{} (column {})\n  {shown}\n  {}^", self.message, column + 1, " ".repeat(column - skipped))
    }
}

/// `; did you mean X?` for the candidate nearest to `typed`, or nothing if none is near.
pub fn suggestion<S: AsRef<str>>(typed: &str, candidates: impl IntoIterator<Item = S>) -> String {
    let typed = typed.to_ascii_lowercase();
    let distance = |name: &S| strsim::osa_distance(&typed, &name.as_ref().to_ascii_lowercase());
    let nearest = candidates.into_iter().map(|name| (distance(&name), name)).min_by_key(|(distance, _)| *distance);
    match nearest {
        Some((distance, name)) if distance <= typed.len().div_ceil(3) => format!("; did you mean `{}`?", name.as_ref()),
        _ => String::new(),
    }
}
