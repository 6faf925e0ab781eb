//! The perf events that make the kernel keep breakpoints in a process.
//!
//! The kernel sets an event's breakpoints in the memory of every thread that has a perf event for it, counting or not.
//! Children inherit such events, but lose them when the original is closed. So each process gets its own too.

use std::collections::{HashMap, HashSet, VecDeque};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rustix::io::Errno;

use crate::descriptors;
use crate::perf::inherited_tracepoint_on;
use crate::scope::process;

/// How long the events of a process outlive it. A child that it has just forked depends on them until it has its own.
const RETIREMENT: Duration = Duration::from_secs(1);
/// The same where a process outside the target keeps its breakpoints meanwhile.
const SHORT_RETIREMENT: Duration = Duration::from_millis(50);
/// Looks at a process that keeps starting threads. Those that a probed thread starts are probed already.
const MOST_LOOKS: usize = 4;

#[derive(Default)]
pub struct Processes {
    events: HashMap<u32, Vec<OwnedFd>>,
    /// With the time at which to close them, the earliest first.
    retired: VecDeque<(Instant, Vec<OwnedFd>)>,
    has_leavers: bool,
}

impl Processes {
    pub fn has(&self, pid: u32) -> bool {
        self.events.contains_key(&pid)
    }

    /// Gives each thread of `pid` an event for each of `tracepoints`, in place of any that it had. A process that has
    /// ended is no error.
    pub fn probe(&mut self, pid: u32, tracepoints: &[u64]) -> Result<()> {
        self.retire(pid);
        let (mut events, mut seen) = (Vec::new(), HashSet::new());
        let mut open_all = || {
            for _ in 0..MOST_LOOKS {
                let new: Vec<_> = process::threads(pid).into_iter().filter(|&thread| seen.insert(thread)).collect();
                for (&thread, &id) in new.iter().flat_map(|thread| tracepoints.iter().map(move |id| (thread, id))) {
                    events.extend(self.open(id, thread)?);
                }
                if new.is_empty() {
                    break;
                }
            }
            Ok(())
        };
        let result = open_all();
        if !seen.is_empty() {
            self.events.insert(pid, events);
        }
        result
    }

    fn open(&mut self, tracepoint: u64, thread: u32) -> Result<Vec<OwnedFd>> {
        loop {
            match inherited_tracepoint_on(tracepoint, thread) {
                Ok(events) if events.iter().all(descriptors::can_keep) => return Ok(events),
                Ok(_) | Err(Errno::MFILE) if self.retired.pop_front().is_some() => {}
                Ok(_) | Err(Errno::MFILE) => bail!(descriptors::shortage()),
                Err(Errno::SRCH) => return Ok(Vec::new()),
                Err(errno) => bail!("perf_event_open: {errno}"),
            }
        }
    }

    /// Lets go of a process's events in a little while.
    pub fn retire(&mut self, pid: u32) {
        self.retired.extend(self.events.remove(&pid).map(|events| (Instant::now() + RETIREMENT, events)));
    }

    /// Takes a process out of the target. `inherits` says that it has events though it has none of its own.
    pub fn leave(&mut self, pid: u32, inherits: bool) {
        self.has_leavers |= inherits || self.has(pid);
        self.retire(pid);
    }

    pub fn keep_only(&mut self, pids: &[u32]) {
        let kept: HashSet<_> = pids.iter().collect();
        let gone: Vec<u32> = self.events.keys().copied().filter(|pid| !kept.contains(pid)).collect();
        gone.into_iter().for_each(|pid| self.leave(pid, false));
    }

    /// Whether a process outside the target may still hold inherited events. The only way to take those away is to
    /// close the originals, so the others must then be probed anew, followed by [`Self::hasten_retirement`].
    pub fn has_leavers(&self) -> bool {
        self.has_leavers
    }

    pub fn pids(&self) -> Vec<u32> {
        self.events.keys().copied().collect()
    }

    pub fn hasten_retirement(&mut self) {
        let soon = Instant::now() + SHORT_RETIREMENT;
        self.retired.iter_mut().for_each(|(due, _)| *due = soon.min(*due));
        self.has_leavers = false;
    }

    /// Closes every event now, but remembers the processes.
    pub fn close_all(&mut self) {
        self.retired.clear();
        self.events.values_mut().for_each(Vec::clear);
    }

    /// Closes the retired events that are due, and says how long it is until the next are.
    pub fn tidy(&mut self) -> Duration {
        while self.retired.pop_front_if(|(due, _)| *due <= Instant::now()).is_some() {}
        self.retired.front().map_or(Duration::MAX, |(due, _)| due.saturating_duration_since(Instant::now()))
    }
}
