//! The choice of a machine's own event for the latency of loads.

use anyhow::{Result, bail};

use super::pmu::Pmu;
use super::{Group, Machine, resolve};

/// Loads that take fewer cycles than this hit the first-level cache, and would crowd out the rest.
const SHORTEST_LOAD: u32 = 30;

fn load_event(pmu: &Pmu) -> Option<String> {
    let name = &pmu.name;
    if name == "ibs_op" {
        return Some(format!("{name}//"));
    }
    pmu.alias("mem-loads")?;
    let threshold = pmu.format("ldlat").map(|_| format!(",ldlat={SHORTEST_LOAD}")).unwrap_or_default();
    let loads = format!("{name}/mem-loads{threshold}/P");
    Some(if pmu.alias("mem-loads-aux").is_some() { format!("{{{name}/mem-loads-aux/,{loads}}}") } else { loads })
}

/// The groups that sample loads with their latency as the weight: one for each PMU that can.
pub fn memory_latency(machine: &Machine) -> Result<Vec<Group>> {
    let lists: Vec<_> = machine.pmus.iter().filter_map(load_event).collect();
    if lists.is_empty() {
        bail!(
            "this machine has no load-latency event: it takes Intel's mem-loads or AMD's IBS, which most virtual \
             machines hide; the other latency sources need no PMU"
        );
    }
    resolve(&lists, machine)
}
