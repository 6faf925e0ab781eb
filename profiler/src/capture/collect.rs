//! One drain: from the kernel's tables, the ring and the counters into the interval.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::Result;
use profiler_common::tables::{Control, UNKNOWN_CGROUP, kind};
use profiler_common::threads::sweep as mode;

use super::interval::Drain;
use super::meter::{self, CounterDelta};
use super::pauses::Pauses;
use super::sweep::{self, Swept};
use super::{Capture, EARLIEST_DRAIN};
use crate::bpf::{Drained, word};
use crate::profile::{Profile, Samples};
use crate::scope::Target;
use crate::sources::Members;

/// How often unused stacks are aged and throttled time is read.
const SWEEP_EVERY: Duration = Duration::from_secs(10);
/// Notes in one profile, past which those about single files and processes are left out.
const MOST_NOTES: usize = 64;

impl Capture {
    /// Drains, after a sweep over the threads if a mode for that is given.
    pub(super) fn collect(&mut self, sweep: Option<u64>) -> Result<()> {
        let (cuts, pauses) = (matches!(sweep, Some(mode::CUT | mode::LAST)), sweep == Some(mode::PAUSE));
        self.follow_memory(cuts)?;
        let (last, sweep) = (sweep == Some(mode::LAST), sweep.filter(|_| self.kernel.wants("sweep")));
        // An agent has only seconds to deliver its last interval.
        let is_patient = last && !self.plan.on_demand;
        if cuts && sweep.is_some() && self.sleepers.is_some() {
            // What this interval is to have of the open waits needs their stacks first. The last cannot wait for tables any more.
            let were_put_off = last && self.awaited.at_start.take().is_some();
            self.count_open_waits(if were_put_off && is_patient { sweep::PATIENTLY } else { sweep::BRIEFLY })?;
        }
        let mut now = Instant::now();
        let mut swept = sweep.map(|mode| self.sweep(mode)).transpose()?;
        if pauses {
            self.kernel.object.pause();
        }
        if last {
            self.kernel.set_running(false);
            self.meter.disable()?;
            // Open waits have been counted up to the sweep.
            now = if swept.is_some() { now } else { Instant::now() };
        }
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
        if let Some(swept) = &mut swept {
            self.clock.threads_swept = now;
            let usually = if pauses { sweep::BRIEFLY } else { Duration::ZERO };
            self.await_stacks(swept, if is_patient { sweep::PATIENTLY } else { usually });
        }
        let wants_drain = self.receive_all_of(&drained);
        let wait_scale = self.pauses.as_mut().map_or(1, |it| it.take_scale(now, pauses));
        self.enter(&drained, &deltas, swept.as_ref(), wait_scale, now);
        match &swept {
            Some(swept) if pauses => self.keep_open_at_pause(swept),
            Some(_) => self.enter_open_at_pause(now),
            None => {}
        }
        self.note_losses(last);

        self.clock.drains_since_sweep += 1;
        if self.clock.drains_since_sweep >= 2
            && (self.clock.swept.elapsed() >= SWEEP_EVERY || self.catalog.is_crowded())
        {
            self.keep_memory_keys();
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
    pub(super) fn receive(&mut self) -> bool {
        let wants_drain = self.catalog.receive(&mut self.kernel, |pid, change| {
            self.trackers.iter_mut().for_each(|tracker| tracker.process_changed(pid, change));
        });
        let members = Members {
            pids: &|| self.scopes.processes(&self.plan.target),
            whole_host: self.scopes.whole_host,
            command: &[],
        };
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

    /// The way into the interval for what has been measured up to `now`.
    pub(super) fn entry<'a>(&'a mut self, scales: &'a [f64], now: Instant) -> Drain<'a> {
        self.interval.limit_slices(self.clock.interval_until(now));
        let slices = self.clock.slices(self.plan.slice_ns(), self.interval.profile.timeline.slice_ns, now);
        let patterns = if let Target::Matching(patterns) = &self.plan.target { Some(patterns) } else { None };
        Drain {
            interval: &mut self.interval,
            layout: &self.layout,
            catalog: &mut self.catalog,
            patterns,
            scales,
            wait_scale: self.pauses.as_ref().map_or(1, Pauses::usual_scale),
            slices,
        }
    }

    fn enter(
        &mut self,
        drained: &Drained,
        deltas: &[CounterDelta],
        swept: Option<&Swept>,
        wait_scale: u64,
        now: Instant,
    ) {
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
        let owners: Vec<_> = counters.iter().map(|counter| counter.info.cgroup.clone()).collect();
        let mut entry = Drain { wait_scale, ..self.entry(&scales, now) };
        drained.pages.iter().for_each(|page| entry.add_page(page));
        drained.rows.iter().for_each(|row| entry.add_row(row, 0, &entry.slices.of_row(row)));
        swept.into_iter().for_each(|swept| swept.enter(&mut entry));
        for (index, delta) in deltas.iter().enumerate() {
            entry.add_delta(index, delta, owners[index].as_deref().unwrap_or("/"));
        }
        self.interval.profile.samples.seen += self.meter.take_seen(drained.half, &self.kernel);
        if let Some(throttling) = &mut self.throttling {
            throttling.active.extend(drained.pages.iter().filter_map(|page| self.catalog.cgroup(page.cgroup)));
        }
    }

    pub(super) fn note_losses(&mut self, last: bool) {
        let profile = &mut self.interval.profile;
        if self.meter.counters.take_throttles() > 0 {
            profile.note(
                "the kernel throttled sampling; lower the rate, or raise kernel.perf_event_max_sample_rate".into(),
            );
        }
        if word!(self.kernel.control, 0, Control, waits_sampled).swap(0, SeqCst) != 0 {
            profile.note(Profile::WAITS_SAMPLED.into());
        }
        if self.kernel.object.has_skipped_syscalls() {
            profile.note("the kernel skipped eBPF at some system calls, so calls and lock waits may be missing".into());
        }
        let lost = word!(self.kernel.control, 0, Control, spans_lost).swap(0, SeqCst);
        if lost > 0 {
            profile.note("some spans could not be timed, and are in no histogram: too many were open at once".into());
            profile.samples.seen += lost;
            *profile.samples.dropped.entry(Samples::TOO_MANY_SPANS.into()).or_default() += lost;
        }
        let of_files = self.catalog.files.iter().flat_map(|files| &files.notes).flat_map(Receiver::try_iter);
        let of_files = of_files.chain(self.sleepers.iter().flat_map(|sleepers| sleepers.notes.try_iter()));
        let of_sources = self.trackers.iter_mut().flat_map(|tracker| tracker.take_notes(last));
        for note in of_sources.chain(of_files).chain(self.meter.counters.notes.drain(..)) {
            if profile.notes.len() < MOST_NOTES {
                profile.note(note);
            }
        }
    }

    pub(super) fn read_throttling(&mut self) {
        if let Some(throttling) = &mut self.throttling {
            throttling.update(&self.scopes.hierarchy, &mut self.interval.profile);
        }
    }
}
