//! A running capture: from open events to [`RawInterval`]s, by the loop that drains the kernel's sums. It names nothing.

mod builder;
mod catalog;
mod clock;
mod collect;
mod dropped_pages;
mod duty_cycle;
mod files;
mod finish;
mod interval;
mod kept;
mod late_tables;
mod layout;
mod memory;
mod meter;
mod opener;
mod pauses;
mod plan;
mod reading;
mod scopes;
mod settings;
mod sleepers;
mod stacks;
mod start;
mod sweep;
mod throttling;
mod unfinished;

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::{Context, Result};
use profiler_common::sources::Cost;
use profiler_common::tables::{Control, GroupState};
use profiler_common::threads::sweep as mode;

use crate::bpf::{Kernel, word};
use crate::event_loop::watch;
use crate::profile::Profile;
use crate::scope::{Target, container, cpus};
use crate::sources::Tracker;
use catalog::Catalog;
use clock::Clock;
pub use files::{Code, Found};
pub use interval::{RawInterval, Shown};
use late_tables::Awaited;
use layout::Layout;
use memory::Memory;
use meter::Meter;
use pauses::Pauses;
pub use plan::{Attribute, Plan, Tuning, Unwind, Weight};
use scopes::Scopes;
pub use scopes::processes_in;
use sleepers::Sleepers;
pub use stacks::{StackSamples, Stacks, Walk};
use sweep::OpenWait;
use throttling::Throttling;

/// The least time between drains when a table is filling up.
const EARLIEST_DRAIN: Duration = Duration::from_millis(20);
/// The least time between the sweeps over all threads that nobody has asked for.
const THREADS_EVERY: Duration = Duration::from_millis(900);

fn random() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0)
}

/// Dropping a capture ends it, and leaves nothing in the kernel.
pub struct Capture {
    plan: Plan,
    scopes: Scopes,
    layout: Layout,
    kernel: Kernel,
    meter: Meter,
    catalog: Catalog,
    trackers: Vec<Box<dyn Tracker>>,
    /// There is one if open waits take stacks.
    sleepers: Option<Sleepers>,
    memory: Option<Memory>,
    awaited: Awaited,
    /// There are some while waits are timed for only a part of the time.
    pauses: Option<Pauses>,
    /// During a pause, the waits that were open when it began.
    open_at_pause: Vec<OpenWait>,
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
    /// Their runs, in the same order.
    pub program_runs: Vec<u64>,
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
            let window_due = self.pauses.as_ref().map(Pauses::due);
            tokio::select! {
                biased;
                result = &mut end => return Ok(result),
                () = tokio::time::sleep_until(window_due.unwrap_or(self.clock.due).into()), if window_due.is_some() => {
                    self.follow_cpus()?;
                    self.switch_window()?;
                }
                () = tokio::time::sleep_until(self.clock.due.into()) => {
                    self.follow_cpus()?;
                    self.collect((self.clock.threads_swept.elapsed() >= THREADS_EVERY).then_some(mode::COUNT))?;
                }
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

    /// Moves the kernel's sums into this process, so that an interval can end. It blocks for one RCU grace period, some milliseconds.
    pub fn drain(&mut self) -> Result<()> {
        self.follow_cpus()?;
        self.collect(Some(mode::CUT))
    }

    /// Drains, unless the last drain is recent enough.
    pub fn freshen(&mut self) -> Result<()> {
        if self.clock.drained.elapsed() <= self.clock.fresh_for {
            return Ok(());
        }
        self.follow_cpus()?;
        self.collect(None)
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
        self.collect(Some(mode::LAST))?;
        self.interval.late_notes = self.catalog.files.as_mut().and_then(|files| files.notes.take());
        Ok(())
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

    /// Ready when a process of the target has been killed for memory. The next interval to end has what it held.
    pub fn oom_kill(&self) -> impl Future<Output = ()> + use<> {
        let signal = self.catalog.oom_kill.clone();
        async move { signal.notified().await }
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
            program_runs: Cost::ALL.iter().map(|&cost| self.kernel.runs(cost)).collect(),
            ..self.health.clone()
        }
    }
}
