//! What `/metrics` and `/healthz` say. The capture thread writes it, and the server reads it.

mod cgroups;
mod text;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::budget::{Budget, PAGES, SAMPLING, WAITS};
use super::export::Export;
use super::{Settings, usage};
use crate::capture::{Health, RawInterval, StackSamples};
use crate::naming::queue;
use crate::profile::Profile;
use cgroups::Cgroups;
pub use cgroups::owner;
use text::{Seconds, Text, label, labels};

pub struct Status {
    pub cgroups: Cgroups,
    /// The samples and events up to the last cut, and those since.
    closed: Profile,
    open: Profile,
    stack_samples: StackSamples,
    pub health: Health,
    pub naming_queue: queue::Totals,
    /// The pieces of the capture that went out with frames whose names were not ready.
    pub incompletely_named: u64,
    /// The programs' time in captures that have been replaced.
    retired_ns: BTreeMap<&'static str, u64>,
    cpu: Duration,
    pub drained: Instant,
    budget: Budget,
}

fn overall(profile: &Profile) -> Profile {
    Profile { samples: profile.samples.clone(), events: profile.events.clone(), ..Profile::default() }
}

impl Status {
    pub fn new(settings: &Settings) -> Self {
        let sources: Vec<_> = settings.plan.latency.iter().map(|source| &*source.key).collect();
        Self {
            cgroups: Cgroups::new(settings.max_series, &sources, settings.series_grace),
            closed: Profile::default(),
            open: Profile::default(),
            stack_samples: StackSamples::default(),
            health: Health::default(),
            naming_queue: queue::Totals::default(),
            incompletely_named: 0,
            retired_ns: BTreeMap::new(),
            cpu: Duration::ZERO,
            drained: Instant::now(),
            budget: Budget::new(settings.max_overhead, settings.max_memory),
        }
    }

    /// Shows the figures since the last cut. Gives the cgroups that have new series.
    pub fn show_open(&mut self, progress: &Profile) -> Vec<Arc<str>> {
        self.open = overall(progress);
        self.cgroups.show_open(progress, Instant::now())
    }

    pub fn close(&mut self, piece: &RawInterval, exists: impl Fn(&str) -> bool) {
        self.open = Profile::default();
        self.closed.merge(&overall(piece.figures()));
        let StackSamples { whole, truncated } = piece.stack_samples();
        self.stack_samples.whole += whole;
        self.stack_samples.truncated += truncated;
        self.cgroups.close(piece.figures(), Instant::now(), exists);
    }

    pub fn show_health(&mut self, health: Health, budget: Budget) {
        self.cpu = self.cpu.max(usage::cpu());
        (self.drained, self.health, self.budget) = (Instant::now() - health.since_drain, health, budget);
    }

    /// Keeps the time of the programs whose health was shown last, which others are about to replace.
    pub fn retire_programs(&mut self) {
        for (name, ns) in &mut self.health.program_ns {
            *self.retired_ns.entry(name).or_default() += std::mem::take(ns);
        }
    }

    pub fn render(&self, exports: &[Arc<Export>]) -> String {
        let mut text = Text::default();
        self.cgroups.write(&mut text);
        self.write_samples(&mut text);
        self.write_costs(&mut text);
        self.write_naming(&mut text);
        write_exports(exports, &mut text);
        text.gauge("build_info", "The agent's version.").sample(&[&label("version", env!("CARGO_PKG_VERSION"))], 1);
        text.out
    }

    fn write_samples(&self, text: &mut Text) {
        let mut all = self.closed.clone();
        all.merge(&self.open);
        text.counter("samples_total", "Samples and timed waits, by what became of them.");
        let dropped = all.samples.dropped.values().sum();
        for (fate, count) in [("kept", all.samples.kept), ("dropped", dropped), ("skipped", all.samples.skipped)] {
            text.sample(&[&label("fate", fate)], count);
        }
        text.counter("dropped_samples_total", "Samples that lost their stack, by reason.");
        all.samples.dropped.iter().for_each(|(reason, count)| text.sample(&[&label("reason", reason)], count));
        text.counter("stack_samples_total", "Samples with a stack, by whether it reaches its root.");
        for (stack, count) in [("whole", self.stack_samples.whole), ("truncated", self.stack_samples.truncated)] {
            text.sample(&[&label("stack", stack)], count);
        }
        text.counter("event_enabled_seconds_total", "Time for which an event wanted a counter, over all CPUs.");
        all.events.iter().for_each(|event| text.sample(&[&label("event", &event.key)], Seconds(event.enabled_ns)));
        text.counter("event_running_seconds_total", "Time for which an event had a counter, over all CPUs.");
        all.events.iter().for_each(|event| text.sample(&[&label("event", &event.key)], Seconds(event.running_ns)));
    }

    fn write_naming(&self, text: &mut Text) {
        let queue::Totals { held, overflowed_samples } = self.naming_queue;
        text.gauge("naming_queue_bytes", "What waits for names, or is being named.")
            .sample(&[], held.stacks + held.figures);
        text.counter("naming_overflowed_samples_total", "Samples that lost their stack because that queue was full.")
            .sample(&[], overflowed_samples);
        text.counter("naming_timeouts_total", "Times that a profile went on without names that were not ready.")
            .sample(&[], self.incompletely_named);
    }

    fn write_costs(&self, text: &mut Text) {
        let Self { health, budget, .. } = self;
        text.counter("agent_cpu_seconds_total", "CPU time of the agent's processes.")
            .sample(&[], self.cpu.as_secs_f64());
        text.gauge("agent_resident_memory_bytes", "Resident memory of the agent's processes.")
            .sample(&[], usage::resident_bytes());
        text.counter("ebpf_seconds_total", "Time in the eBPF programs, from the runs that they timed.");
        for (name, ns) in &health.program_ns {
            text.sample(&[&label("source", name)], Seconds(ns + self.retired_ns.get(name).unwrap_or(&0)));
        }
        text.gauge("table_fill_ratio", "How full the last drain found the fuller kernel table.")
            .sample(&[], health.table_fill);
        text.gauge("known_stacks", "Halves of stacks that need not cross from the kernel again.")
            .sample(&[], health.known_stacks);
        text.gauge("drain_duration_seconds", "How long the last drain took.")
            .sample(&[], health.drain_time.as_secs_f64());
        text.gauge("drain_age_seconds", "How long ago the last drain began.")
            .sample(&[], self.drained.elapsed().as_secs_f64());
        text.gauge("overhead_ratio", "The agent's share of the watched CPUs in the last interval, eBPF included.")
            .sample(&[], budget.spent);
        text.gauge("overhead_budget_ratio", "The share that --max-overhead allows.").sample(&[], budget.limit);
        text.gauge("sampling_divisor", "What the sampling rate is divided by, to keep within the budget.")
            .sample(&[], budget.divisors[SAMPLING]);
        text.gauge(
            "wait_divisor",
            "runq, offcpu and wall time are timed for one part in this of the time, and scaled up.",
        )
        .sample(&[], budget.divisors[WAITS]);
        text.gauge("memory_divisor", "How many times more thinly pages are sampled, to keep within the budget.")
            .sample(&[], budget.divisors[PAGES]);
        text.gauge("memory_budget_bytes", "What --max-memory allows.").sample(&[], budget.limit_bytes);
        text.gauge("over_budget", "The largest cost, while thinning is not enough.");
        budget.culprit.iter().for_each(|culprit| text.sample(&[&label("source", culprit)], 1));
    }
}

fn write_exports(exports: &[Arc<Export>], text: &mut Text) {
    let all_totals: Vec<_> = exports.iter().map(|export| (export.name, export.totals())).collect();
    let outcomes = || {
        all_totals.iter().flat_map(|(name, totals)| {
            let all = [("sent", totals.sent), ("rejected", totals.rejected), ("overflowed", totals.overflowed)];
            all.map(|(outcome, amount)| (labels([("export", *name), ("outcome", outcome)]), amount))
        })
    };
    text.counter("export_intervals_total", "Intervals that have left an export's queue, by outcome.");
    outcomes().for_each(|(labels, amount)| text.sample(&[&labels], amount.intervals));
    text.counter("export_samples_total", "The samples in those intervals.");
    outcomes().for_each(|(labels, amount)| text.sample(&[&labels], amount.samples));
    text.counter("export_failures_total", "Attempts that failed, whether or not another followed.");
    all_totals.iter().for_each(|(name, totals)| text.sample(&[&label("export", name)], totals.failures));
    text.gauge("export_queue_bytes", "What waits in an export's queue, or is being sent.");
    all_totals.iter().for_each(|(name, totals)| text.sample(&[&label("export", name)], totals.queued_bytes));
}
