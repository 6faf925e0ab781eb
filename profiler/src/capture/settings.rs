//! The settings of the kernel side, with the sizes of its tables.

use profiler_common::config::{self, Config, GROUPS, SOURCES, filter, user_stacks, weight};
use profiler_common::offsets::Offsets;

use super::layout::{Layout, Reader};
use super::plan::{Attribute, Plan, Unwind};
use super::scopes::Scopes;
use crate::bpf::{Needs, Setup};
use crate::perf::Counters;
use crate::sources::Request;

/// What the tables have to be ready for.
pub struct Load {
    /// Samples a second, if there is a bound on that.
    pub rate: Option<u64>,
    /// How many cgroups the target has now.
    pub cgroups: u64,
    pub possible_cpus: u32,
}

/// Samples a second on `cpus` CPUs, if there is a bound on that.
pub fn rate(layout: &Layout, counters: &Counters, cpus: usize) -> Option<u64> {
    let each = |reader: &Reader| {
        let leader = &counters.counters[reader.counters[0]];
        match leader.fixed_period() {
            _ if !reader.samples => Some(0),
            Some(period) => leader.is_clock().then(|| 1_000_000_000 / period),
            // SAFETY: both members of the union are integers.
            None => Some(unsafe { leader.attr.__bindgen_anon_1.sample_freq }),
        }
    };
    Some(layout.readers.iter().map(each).sum::<Option<u64>>().filter(|_| layout.spans.is_empty())? * cpus as u64)
}

pub fn settings(plan: &Plan, scopes: &Scopes, layout: &Layout, load: &Load, offsets: Offsets) -> (Config, Setup) {
    let mut groups = [config::Group::default(); GROUPS];
    groups.iter_mut().zip(&layout.readers).for_each(|(slot, reader)| *slot = reader.settings);
    let mut thresholds = [0; SOURCES];
    for (slot, weighed) in thresholds.iter_mut().zip(&layout.weights) {
        *slot = weighed.as_ref().map_or(0, |weighed| weighed.threshold);
    }
    let reads_at_switch = groups.iter().any(|group| group.read_at_switch != 0);
    let weighed = layout.weights.iter().flatten().filter(|weighed| weighed.has_histogram).count() as u64;
    let slots = |wanted: u64, least: u64| wanted.clamp(least, 1 << 18).next_power_of_two() as u32;
    // A table takes a second's samples before it asks for a drain, even if all differ.
    let rows = slots(
        4 * load.rate.unwrap_or(0).max(load.cgroups),
        if load.rate.is_some() && !reads_at_switch { 2048 } else { 16384 },
    );
    // A histogram has about a dozen pages in use. Cgroups may come later, processes stay in few.
    let pages = slots(48 * weighed * load.cgroups, if scopes.filter == filter::PROCESSES { 8192 } else { 32768 });
    let span_stacks = layout.spans_take_stacks();
    let config = Config {
        seed: super::random(),
        slice_ns: plan.slice_ns(),
        thresholds,
        filter: scopes.filter,
        whole_host: scopes.whole_host.into(),
        count_idle: plan.counts_only.into(),
        by_thread: plan.attribute.map_or(scopes.filter == filter::PROCESSES, |owner| owner == Attribute::Thread).into(),
        pid_namespace: is_in_pid_namespace().into(),
        cgroup_v1: scopes.hierarchy.is_v1.into(),
        stacks: (plan.sample_stacks || span_stacks).into(),
        sample_stacks: plan.sample_stacks.into(),
        span_stacks: span_stacks.into(),
        user_stacks: match plan.tuning.unwind {
            Unwind::Auto => user_stacks::TABLES,
            Unwind::Fp => user_stacks::FRAME_POINTERS,
            Unwind::None => user_stacks::LEAF,
        },
        timed: plan.timed.into(),
        some_cpus: plan.cpus.is_some().into(),
        rows: plan.tuning.table_rows.map_or(rows, u32::next_power_of_two),
        pages: if weighed > 0 { pages } else { 0 },
        group_count: layout.readers.len() as u32,
        source_count: layout.weights.len() as u32,
        reads_at_switch: reads_at_switch.into(),
        weighs: groups.iter().any(|group| group.weight != weight::NONE).into(),
        precise: layout.readers.iter().any(|reader| reader.is_precise).into(),
        places_outsiders: layout.blaming().next().is_some().into(),
        padding: [0; _],
        groups,
        offsets,
    };
    // Room for a quarter of a second in which every stack is new and 64 frames deep.
    // It also has to take the copies of some stacks, while their unwind tables are being built.
    let ring = if config.stacks == 0 {
        0
    } else {
        load.rate.map_or(4 << 20, |rate| (rate * 2048).min(4 << 20).max(rate * 256))
    };
    let setup = Setup {
        possible_cpus: load.possible_cpus,
        ring_bytes: ring.clamp(1 << 20, 64 << 20).next_power_of_two() as u32,
        scopes: scopes.masks(),
        needs: needs(layout, &config, load.possible_cpus, plan.tuning.memory_samples),
        object: plan.tuning.object.clone(),
    };
    (config, setup)
}

/// The programs and maps of this capture. No others are loaded.
fn needs(layout: &Layout, config: &Config, possible_cpus: u32, memory_samples: u32) -> Needs {
    let mut needs = Needs::default();
    for reader in layout.readers.iter().filter(|reader| reader.samples) {
        needs.program(reader.program());
    }
    // These two decide whether a process is in the target, so they run before any source's programs.
    if config.filter == filter::PROCESSES {
        needs.tracepoint("sched_process_fork", "fork");
    }
    if config.filter == filter::PROCESSES || config.stacks != 0 {
        needs.tracepoint("sched_process_exec", "exec");
    }
    if config.reads_at_switch != 0 {
        needs.tracepoint("sched_switch", "switch").tracepoint("cgroup_attach_task", "moved");
    }
    let clock = layout.plain_clock();
    for (kind, spans) in layout.spans_by_kind() {
        (kind.needs)(&Request { spans: &spans, config, possible_cpus, clock, memory_samples }, &mut needs);
    }
    needs
}

/// The kernel gives the initial PID namespace a fixed inode.
fn is_in_pid_namespace() -> bool {
    rustix::fs::stat("/proc/self/ns/pid").map_or(true, |namespace| namespace.st_ino != 0xefff_fffc)
}
