//! A perf event as a profile records it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// One event's description and totals.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// The event that ran, without modifiers.
    pub name: String,
    /// Its key in `values`: the name, with `#2`, `#3` on repeats.
    pub key: String,
    /// Events with one number were opened together.
    pub group: u32,
    /// The path that `-G` gave it.
    pub cgroup: Option<String>,
    pub precise_ip: u8,
    pub status: Status,
    /// The target's part of the count: the sum of its rows, scaled where the counter was multiplexed.
    pub total: u64,
    /// Summed over CPUs, like `running_ns`.
    pub enabled_ns: u64,
    pub running_ns: u64,
    /// The counter was multiplexed, so `total` is an estimate.
    pub scaled: bool,
    /// What `read(2)` returned, summed over CPUs. Unless scaled, this is `total` + `outside`.
    pub read: u64,
    /// What was counted while something other than the target ran.
    pub outside: u64,
    /// The modifiers as typed, without the colon.
    pub modifiers: String,
    /// The unit of a count once multiplied by `scale`; empty for a plain count.
    pub unit: String,
    /// The factor that sysfs gives for the event, if any. No figure in a profile has it applied.
    pub scale: Option<f64>,
    /// The fields of `perf_event_attr` that are not zero, under perf's names.
    pub attributes: BTreeMap<String, u64>,
}

impl Event {
    /// Whether it is sampled by an interrupt that comes some instructions late, unless it is precise. That is so for the
    /// clocks and for a PMU's events, but a fault or a tracepoint is sampled where it happens.
    pub fn skids(&self) -> bool {
        use perf_event_open_sys::bindings::{PERF_TYPE_BREAKPOINT, PERF_TYPE_SOFTWARE, PERF_TYPE_TRACEPOINT};
        let kind = self.attributes.get("type").copied().unwrap_or(0);
        self.name.ends_with("-clock")
            || ![PERF_TYPE_SOFTWARE, PERF_TYPE_TRACEPOINT, PERF_TYPE_BREAKPOINT].map(u64::from).contains(&kind)
    }
}

/// Whether an event's figures mean anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    #[default]
    #[serde(rename = "counted")]
    Counted,
    /// It opened but never ran.
    #[serde(rename = "not counted")]
    NotCounted,
    #[serde(rename = "not supported")]
    NotSupported,
}
