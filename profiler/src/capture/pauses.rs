//! Pausing the sources that run at every context switch, for all but the windows of a [duty cycle](super::duty_cycle).
//!
//! A window is like a short capture. The sweep that opens it finds the waits that are under way, with their true age, and the one
//! that closes it counts the waits that are still open. So a long wait is as likely to be counted as a short one.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyhow::Result;
use profiler_common::config::{Config, NO_STACKS};
use profiler_common::tables::Control;
use profiler_common::threads::sweep as mode;

use super::duty_cycle::DutyCycle;
use super::{Capture, random};
use crate::bpf::word;

pub struct Pauses {
    cycle: DutyCycle,
    /// The cycle's clock is the wall clock as it was at this moment, so that no window lies across two slices.
    began: Instant,
    began_ns: u64,
}

impl Pauses {
    fn ns(&self, moment: Instant) -> u64 {
        self.began_ns + moment.saturating_duration_since(self.began).as_nanos() as u64
    }

    /// When [`Capture::switch_window`] is to be called.
    pub fn due(&self) -> Instant {
        self.began + Duration::from_nanos(self.cycle.due_ns.saturating_sub(self.began_ns))
    }

    pub fn usual_scale(&self) -> u64 {
        self.cycle.usual_scale()
    }

    /// What the figures of a drain at `now` are multiplied by.
    pub fn take_scale(&mut self, now: Instant, closes: bool) -> u64 {
        let now_ns = self.ns(now);
        if closes { self.cycle.close(now_ns, random()) } else { self.cycle.take_scale(now_ns) }
    }
}

impl Capture {
    /// Whether [`Self::thin_waits`] would save anything, and keep the figures unbiased.
    pub fn can_thin_waits(&self) -> bool {
        let Config { reads_at_switch, pid_namespace, some_cpus, offsets, .. } = *self.kernel.config;
        let mut pausing = self.layout.weights.iter().flatten().filter(|weighed| weighed.pauses).peekable();
        // The switches must serve nothing else, and the sweeps must reach every thread and know how old its wait is.
        reads_at_switch | pid_namespace | some_cpus == 0
            && ![offsets.task_fair_queue, offsets.task_queued, offsets.task_ran_until].contains(&0)
            && pausing.peek().is_some()
            // `runq` and `offcpu` take a stack as a wait begins, so those that began in a pause would have none.
            && pausing.all(|weighed| !weighed.has_histogram || weighed.threshold == NO_STACKS)
    }

    /// Times `runq`, `offcpu` and wall time for one part in `divisor` of the time, and scales them up.
    ///
    /// It gives false, and keeps the last divisor, if the kernel has refused to attach the programs again.
    pub fn thin_waits(&mut self, divisor: u32, longest_cycle: Duration) -> Result<bool> {
        let longest_cycle_ns = longest_cycle.as_nanos() as u64;
        match &mut self.pauses {
            Some(pauses) if divisor > 1 => pauses.cycle.set_divisor(divisor, longest_cycle_ns),
            Some(pauses) => {
                if pauses.cycle.is_open() {
                    // What the window has so far still needs its scale.
                    self.collect(None)?;
                } else if self.resume_waits()?.is_none() {
                    return Ok(false);
                }
                self.pauses = None;
            }
            None if divisor > 1 => {
                self.pause_waits()?;
                let (began, began_ns) = (self.clock.drained, self.clock.interval_until(self.clock.drained).end_ns);
                let cycle = DutyCycle::new(divisor, longest_cycle_ns, began_ns, random());
                self.pauses = Some(Pauses { cycle, began, began_ns });
            }
            None => {}
        }
        Ok(true)
    }

    /// If waits are thinned, for how long they have been timed since the last call.
    pub fn take_time_in_windows(&mut self) -> Option<Duration> {
        Some(Duration::from_nanos(std::mem::take(&mut self.pauses.as_mut()?.cycle.open_ns)))
    }

    /// Opens the window that is due, or closes the one that is open.
    pub(super) fn switch_window(&mut self) -> Result<()> {
        if self.pauses.as_ref().is_some_and(|pauses| pauses.cycle.is_open()) {
            return self.pause_waits();
        }
        let opened = self.resume_waits()?;
        match (&mut self.pauses, opened) {
            (Some(pauses), Some(opened)) => pauses.cycle.open(pauses.ns(opened)),
            (Some(pauses), None) => pauses.cycle.plan_window(pauses.ns(Instant::now()), random()),
            (None, _) => {}
        }
        Ok(())
    }

    fn pause_waits(&mut self) -> Result<()> {
        word!(self.kernel.control, 0, Control, waits_paused).store(1, SeqCst);
        self.collect(Some(mode::PAUSE))
    }

    /// Attaches the programs, and gives the moment from which waits are timed. If the kernel refuses, the pause goes on with a note.
    fn resume_waits(&mut self) -> Result<Option<Instant>> {
        if let Err(error) = self.kernel.object.resume() {
            self.kernel.object.pause();
            self.interval.profile.note(format!("waits were not timed for a while: {error:#}"));
            return Ok(None);
        }
        self.open_at_pause.clear();
        word!(self.kernel.control, 0, Control, waits_paused).store(0, SeqCst);
        let opened = Instant::now();
        self.clock.threads_swept = opened;
        self.count_open_waits(Duration::ZERO).map(|()| Some(opened))
    }
}
