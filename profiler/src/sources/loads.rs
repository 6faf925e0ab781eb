//! `mem`: the latency of sampled loads, which the CPU gives as the weight of each sample.

use super::{Check, Description, Lack};
use crate::event::{Machine, memory_latency};

pub const MEM: Description = Description {
    name: "mem",
    help: "sampled loads, where the CPU reports their latency",
    meaning: "time for a load",
    unit: "cycles",
    events: Some(memory_latency),
    check: Some(Check { name: "load latency", run: check }),
    ..Description::DEFAULT
};

fn check(machine: &Machine) -> Result<String, Lack> {
    let lack =
        Lack { detail: "`latency mem` has no event to use", fix: "use bare metal with Intel's mem-loads or AMD's IBS" };
    let groups = memory_latency(machine).map_err(|_| lack)?;
    let names: Vec<_> = groups.iter().filter_map(|group| Some(&*group.events.last()?.name)).collect();
    Ok(format!("`latency mem` will use {}", names.join(" and ")))
}
