//! A running capture: from open events to [`RawInterval`]s, by the loop that drains the kernel's sums. It names nothing.

mod builder;
mod catalog;
mod clock;
mod files;
mod finish;
mod interval;
mod kept;
mod layout;
mod meter;
mod opener;
mod plan;
mod scopes;
mod settings;
mod stacks;
mod start;
mod throttling;
mod unfinished;

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use profiler_common::sources::Cost;
use profiler_common::tables::{Control, GroupState, UNKNOWN_CGROUP, kind};

use crate::bpf::{Drained, Kernel, word};
use crate::event_loop::watch;
use crate::profile::{Profile, Samples};
use crate::scope::{Target, container, cpus};
use crate::sources::{Members, Tracker};
use catalog::Catalog;
use clock::Clock;
pub use files::{Code, Found};
use interval::Drain;
pub use interval::{RawInterval, Shown};
use layout::Layout;
use meter::{CounterDelta, Meter};
pub use plan::{Attribute, Plan, Tuning, Unwind, Weight};
use scopes::Scopes;
pub use scopes::processes_in;
pub use stacks::{StackSamples, Stacks, Walk};
use throttling::Throttling;

/// How often unused stacks are aged and throttled time is read.
const SWEEP_EVERY: Duration = Duration::from_secs(10);
/// The least time between drains when a table is filling up.
const EARLIEST_DRAIN: Duration = Duration::from_millis(20);
/// Notes in one profile, past which those about single files and processes are left out.
const MOST_NOTES: usize = 64;

/// Dropping a capture ends it, and leaves nothing in the kernel.
pub struct Capture {
    plan: Plan,
    scopes: Scopes,
    layout: Layout,
    kernel: Kernel,
    meter: Meter,
    catalog: Catalog,
    trackers: Vec<Box<dyn Tracker>>,
    interval: RawInterval,
    containers: container::Names,
    throttling: Option<Throttling>,
    /// Those that hold for every profile of this capture.
    notes: Vec<String>,
    /// By counter: time enabled in drains in which it never ran, which the next one is scaled for too.
    unscaled_enabled_ns: Vec<u64>,
    clock: Clock,
    health: Health,
}

/// How the capture itself is doing.
#[derive(Clone, Debug, Default)]
pub struct Health {
    pub drains: u64,
    /// The time that the last drain took, and the share of the fuller kernel table that it found in use.
    pub drain_time: Duration,
    pub table_fill: f64,
    pub known_stacks: usize,
    /// How long ago the last drain began, or else the capture.
    pub since_drain: Duration,
    /// How old figures may be when they are read.
    pub fresh_for: Duration,
    /// With [`Plan::timed`], the time of the programs since the start, by what they serve.
    pub program_ns: Vec<(&'static str, u64)>,
}

impl Capture {
    /// Starts `command`. If the target is a command, this one is, from its exec on.
    pub fn spawn(&self, mut command: tokio::process::Command) -> std::io::Result<tokio::process::Child> {
        // SAFETY: between fork and exec this only makes a system call.
        unsafe { command.pre_exec(crate::descriptors::restore) };
        if matches!(self.plan.target, Target::Command(_)) {
            for before_exec in self.trackers.iter().filter_map(|tracker| tracker.before_exec().transpose()) {
                // SAFETY: between fork and exec this only makes system calls.
                unsafe { command.pre_exec(before_exec?) };
            }
            let control = self.kernel.control.clone();
            // SAFETY: between fork and exec this only stores to shared memory.
            unsafe {
                command.pre_exec(move || {
                    word!(control, 0, Control, awaited_pid).store(std::process::id().into(), SeqCst);
                    Ok(())
                })
            };
        }
        command.spawn()
    }

    /// Serves the kernel side and drains it regularly, until `end` is ready. Dropping this future loses nothing.
    pub async fn run_until<T>(&mut self, end: impl Future<Output = T>) -> Result<T> {
        let ring_readiness = watch(self.kernel.ring_readiness()?)?;
        let mut end = std::pin::pin!(end);
        loop {
            tokio::select! {
                biased;
                result = &mut end => return Ok(result),
                () = tokio::time::sleep_until(self.clock.due.into()) => self.drain()?,
                ready = ring_readiness.readable() => {
                    ready?.clear_ready();
                    if self.receive() {
                        self.clock.due = self.clock.due.min(self.clock.drained + EARLIEST_DRAIN);
                    }
                }
            }
            // With drains back to back nothing above would wait, and signals would go unnoticed.
            tokio::task::yield_now().await;
        }
    }

    /// Moves the kernel's sums into this process. It blocks for one RCU grace period, some milliseconds.
    pub fn drain(&mut self) -> Result<()> {
        self.follow_cpus()?;
        self.collect(false)
    }

    /// Drains, unless the last drain is recent enough.
    pub fn freshen(&mut self) -> Result<()> {
        if self.clock.drained.elapsed() > self.clock.fresh_for { self.drain() } else { Ok(()) }
    }

    /// Catches up with CPUs that came or went. Every drain does this too.
    pub fn follow_cpus(&mut self) -> Result<()> {
        let online = cpus::online(self.plan.cpus.as_deref())?;
        if let Err(error) = self.meter.follow_cpus(&online, &self.layout, &self.kernel) {
            self.interval.profile.note(format!("a CPU that came online is not counted yet: {error:#}"));
        }
        Ok(())
    }

    /// Disables the events and drains for the last time.
    pub fn stop(&mut self) -> Result<()> {
        self.kernel.set_running(false);
        self.meter.disable()?;
        self.collect(true)
    }

    fn collect(&mut self, last: bool) -> Result<()> {
        let now = Instant::now();
        self.meter.cpus().for_each(|cpu| self.kernel.flush(cpu));
        // Counters are read as near to the flip as can be, but for the last time only when nothing charges any more.
        let early = (!last).then(|| self.meter.take_deltas(false, &self.layout, &self.kernel)).transpose()?;
        self.receive();
        self.catalog.undrained_bytes = 0;
        if last {
            // All that is ever charged must land in the half that is about to be drained.
            self.meter.cpus().for_each(|cpu| meter::withdraw(cpu, &self.layout, &self.kernel));
            self.kernel.wait_for_programs()?;
        }
        let mut drained = self.kernel.drain()?;
        let deltas = early.map_or_else(|| self.meter.take_deltas(true, &self.layout, &self.kernel), Ok)?;
        if last || self.clock.spans_swept.elapsed() >= SWEEP_EVERY {
            self.clock.spans_swept = now;
            for tracker in &mut self.trackers {
                drained.rows.extend(tracker.sweep(&self.kernel, last)?);
            }
        }
        let wants_drain = self.receive_all_of(&drained);
        self.enter(&drained, &deltas);
        self.note_losses(last);

        self.clock.drains_since_sweep += 1;
        if self.clock.drains_since_sweep >= 2
            && (self.clock.swept.elapsed() >= SWEEP_EVERY || self.catalog.is_crowded())
        {
            self.catalog.sweep(&self.kernel)?;
            self.read_throttling();
            (self.clock.swept, self.clock.drains_since_sweep) = (now, 0);
        }
        let wait = self.clock.drain_every;
        (self.clock.drained, self.clock.due) = (now, now + if wants_drain { wait.min(EARLIEST_DRAIN) } else { wait });
        self.health.drains += 1;
        (self.health.drain_time, self.health.table_fill) = (now.elapsed(), drained.fill);
        if last {
            log::info!(
                "the kernel sent {} bytes, with {} new stacks",
                self.kernel.bytes_received,
                self.catalog.whole_stacks
            );
        }
        log::debug!("drained {} rows and {} pages in {:.1?}", drained.rows.len(), drained.pages.len(), now.elapsed());
        Ok(())
    }

    /// Takes in what the ring holds, and says whether a drain is wanted soon.
    fn receive(&mut self) -> bool {
        let wants_drain = self.catalog.receive(&mut self.kernel, |pid, change| {
            self.trackers.iter_mut().for_each(|tracker| tracker.process_changed(pid, change));
        });
        let members =
            Members { pids: &|| self.scopes.processes(&self.plan.target), whole_host: self.scopes.whole_host };
        self.trackers.iter_mut().for_each(|tracker| tracker.after_records(&self.kernel, &members));
        wants_drain
    }

    /// Reads the ring, and says whether the next drain is wanted early. A record that is still being written holds up
    /// those after it, so this may take a second look.
    fn receive_all_of(&mut self, drained: &Drained) -> bool {
        let mut wants_drain = false;
        for _ in 0..3 {
            wants_drain |= self.receive();
            let mut cgroups =
                drained.rows.iter().map(|row| row.key.cgroup).chain(drained.pages.iter().map(|page| page.cgroup));
            let stacks = drained.rows.iter().filter(|row| row.key.kind == kind::STACK);
            if cgroups.all(|id| id == UNKNOWN_CGROUP || self.catalog.cgroup(id).is_some())
                && stacks
                    .flat_map(|row| [row.key.user, row.key.kernel])
                    .all(|id| id == 0 || self.catalog.stack(id).is_some())
            {
                break;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        wants_drain
    }

    fn enter(&mut self, drained: &Drained, deltas: &[CounterDelta]) {
        let counters = &self.meter.counters.counters;
        let mut scales = Vec::new();
        for ((counter, delta), unscaled) in counters.iter().zip(deltas).zip(&mut self.unscaled_enabled_ns) {
            *unscaled += delta.reading.enabled_ns;
            let running = delta.reading.running_ns;
            let enabled = if running > 0 { std::mem::take(unscaled) } else { 0 };
            scales.push(if counter.is_software() || enabled <= running {
                1.0
            } else {
                enabled as f64 / running as f64
            });
        }
        let patterns = if let Target::Matching(patterns) = &self.plan.target { Some(patterns) } else { None };
        let mut entry = Drain {
            interval: &mut self.interval,
            layout: &self.layout,
            catalog: &mut self.catalog,
            patterns,
            scales: &scales,
        };
        drained.pages.iter().for_each(|page| entry.add_page(page));
        drained.rows.iter().for_each(|row| entry.add_row(row));
        for (index, delta) in deltas.iter().enumerate() {
            entry.add_delta(index, delta, counters[index].info.cgroup.as_deref().unwrap_or("/"));
        }
        self.interval.profile.samples.seen += self.meter.take_seen(drained.half, &self.kernel);
        if let Some(throttling) = &mut self.throttling {
            throttling.active.extend(drained.pages.iter().filter_map(|page| self.catalog.cgroup(page.cgroup)));
        }
    }

    fn note_losses(&mut self, last: bool) {
        let profile = &mut self.interval.profile;
        if self.meter.counters.take_throttles() > 0 {
            profile.note(
                "the kernel throttled sampling; lower the rate, or raise kernel.perf_event_max_sample_rate".into(),
            );
        }
        let lost = word!(self.kernel.control, 0, Control, spans_lost).swap(0, SeqCst);
        if lost > 0 {
            profile.note("some spans could not be timed, and are in no histogram: too many were open at once".into());
            profile.samples.seen += lost;
            *profile.samples.dropped.entry(Samples::TOO_MANY_SPANS.into()).or_default() += lost;
        }
        let of_files = self.catalog.files.iter().flat_map(|files| files.notes.try_iter());
        let of_sources = self.trackers.iter_mut().flat_map(|tracker| tracker.take_notes(last));
        for note in of_sources.chain(of_files).chain(self.meter.counters.notes.drain(..)) {
            if profile.notes.len() < MOST_NOTES {
                profile.note(note);
            }
        }
    }

    fn read_throttling(&mut self) {
        if let Some(throttling) = &mut self.throttling {
            throttling.update(&self.scopes.hierarchy, &mut self.interval.profile);
        }
    }

    /// Samples at the planned rate divided by `divisor`. Totals stay right: a sample carries all counts since the last.
    pub fn slow_down(&mut self, divisor: u32) -> Result<()> {
        self.meter.counters.slow_down(divisor).context("cannot change the sampling rate")?;
        self.meter.publish_periods(&self.layout, &self.kernel);
        Ok(())
    }

    /// What has been drained since the last profile was taken, without its stacks.
    pub fn progress(&self) -> &Profile {
        &self.interval.profile
    }

    /// The samples since the last profile was taken, also those that have not been drained.
    pub fn samples_so_far(&self) -> u64 {
        let seen = |group_state| {
            (0..2).map(move |half| word!(self.kernel.group_states, group_state, GroupState, seen[half]).load(SeqCst))
        };
        let group_states = 0..self.kernel.group_state(self.kernel.possible_cpus, 0);
        self.interval.profile.samples.seen + group_states.flat_map(seen).sum::<u64>()
    }

    /// Whether the target was a list of cgroups, and all have been removed.
    pub fn target_is_gone(&self) -> bool {
        matches!(self.plan.target, Target::Cgroups(_)) && !self.scopes.targets.iter().any(|cgroup| cgroup.exists())
    }

    pub fn health(&self) -> Health {
        let program_ns = Cost::ALL.iter().map(|&cost| (cost.name(), self.kernel.time_ns(cost))).collect();
        Health {
            known_stacks: self.catalog.known_stacks(),
            since_drain: self.clock.drained.elapsed(),
            fresh_for: self.clock.fresh_for,
            program_ns,
            ..self.health.clone()
        }
    }
}
