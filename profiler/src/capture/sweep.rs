//! Sweeps over the target's threads: the parts of open waits, and the list of `profiler threads`.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::Result;
use profiler_common::bucket;
use profiler_common::records::stack;
use profiler_common::tables::{Row, RowKey, Sums, kind};
use profiler_common::threads::{Report, part, state, sweep};

use super::files::Until;
use super::interval::{Drain, Spread};
use super::sleepers::{Answer, Wanted};
use super::{Capture, RawInterval};
use crate::scope::cpus;

/// How long the stacks of sleeping threads are waited for: while the capture runs, and before and after that.
pub const BRIEFLY: Duration = Duration::from_millis(100);
pub const PATIENTLY: Duration = Duration::from_secs(5);
/// The same for `profiler threads`, which has nothing else to show.
const FOR_A_LIST: Duration = Duration::from_secs(30);
/// A shorter wait may simply have ended before it was walked.
const NOTED_NS: u64 = 100_000_000;
/// A truncated stack may have lacked only a table or a layout that has come since. It is walked this often in all.
const MOST_WALKS: u64 = 3;
/// Tries to catch a thread that is never asleep for long, and how often each interrupts every CPU.
const MOST_LISTS: usize = 50;
const INTERRUPTS: usize = 8;

/// A wait that has not ended, for one of the sources that time it.
#[derive(Clone, Copy)]
pub struct OpenWait {
    cgroup: u64,
    source: u8,
    age_ns: u64,
}

/// What a sweep has found.
#[derive(Default)]
pub struct Swept {
    reports: Vec<Report>,
    /// The user stacks that are being walked, if any are.
    answers: Option<Receiver<Answer>>,
}

impl Capture {
    /// Goes through the threads in a `mode` of [`sweep`], and has the stacks walked that are needed and not known.
    pub(super) fn sweep(&mut self, mode: u64) -> Result<Swept> {
        let mut reports = Vec::new();
        self.kernel.sweep(mode, |report| reports.push(report))?;
        self.receive();
        let mut wanted = Vec::new();
        for (index, report) in reports.iter().enumerate() {
            let is_charged = mode == sweep::LIST || parts(report).any(|it| it.kind == part::OPEN && it.ns > 0);
            if report.state != state::RUNNING && (report.wants_walk != 0 || is_charged && !self.has_final_stack(report))
            {
                wanted.push(Wanted { index, pid: report.key.pid, tid: report.tid as u32, sleeper: report.sleeper });
            }
        }
        let is_repeat = |thread: &Wanted| reports[thread.index].walks > 0;
        if !self.awaited.allows_walks() {
            wanted.clear();
        } else if matches!(mode, sweep::COUNT | sweep::CUT)
            && wanted.iter().any(is_repeat)
            && self.catalog.files.as_ref().is_some_and(|files| !self.awaited.allows_repeats(files))
        {
            wanted.retain(|thread| !is_repeat(thread));
        }
        let sleepers = self.sleepers.as_mut().filter(|_| !wanted.is_empty());
        let answers = sleepers.map(|sleepers| sleepers.walk(wanted));
        Ok(Swept { reports, answers })
    }

    /// Opens the waits that are under way as the capture begins, so that their time counts from here.
    pub(super) fn open_waits(&mut self) -> Result<()> {
        self.count_open_waits(BRIEFLY)?;
        if self.sleepers.is_some() {
            // That sweep walks no young wait. But one that began just before the capture has taken no stack, and may end before the next sweep.
            let mut swept = self.sweep(sweep::LIST)?;
            self.await_stacks(&mut swept, BRIEFLY);
            // A futex wait is known for a lock's only once it has been walked.
            self.count_open_waits(BRIEFLY)?;
        }
        Ok(())
    }

    /// Counts the open waits that have their stacks, and waits at `most` so long for the others to get theirs.
    pub(super) fn count_open_waits(&mut self, most: Duration) -> Result<()> {
        let mut swept = self.sweep(sweep::COUNT)?;
        self.await_stacks(&mut swept, most);
        let now = Instant::now();
        swept.enter(&mut self.entry(&[], now));
        self.enter_open_at_pause(now);
        Ok(())
    }

    /// Keeps the open waits of a sweep that has paused their sources. No other sweep tells of them until the pause ends.
    pub(super) fn keep_open_at_pause(&mut self, swept: &Swept) {
        let pauses = |wait: &OpenWait| self.layout.pauses(wait.source);
        self.open_at_pause = swept.open_waits().filter(pauses).collect();
    }

    /// Adds those to what a sweep during the pause has entered for `now`.
    pub(super) fn enter_open_at_pause(&mut self, now: Instant) {
        let waits = self.open_at_pause.clone();
        let mut entry = self.entry(&[], now);
        waits.into_iter().for_each(|wait| entry.add_open_wait(wait.cgroup, wait.source, wait.age_ns));
    }

    fn has_final_stack(&mut self, report: &Report) -> bool {
        let is_whole = report.key.user == 0
            || self.catalog.stack(report.key.user).is_some_and(|half| half.flags & stack::WHOLE != 0);
        report.key.kind == kind::STACK && (is_whole || report.walks >= MOST_WALKS || report.state == state::RUNNING)
    }

    /// Gives the threads of `swept` the stacks that come in time.
    pub(super) fn await_stacks(&mut self, swept: &mut Swept, most: Duration) {
        let (Some(answers), deadline) = (swept.answers.take(), Instant::now() + most) else { return };
        while Instant::now() < deadline {
            match answers.recv_timeout(Duration::from_millis(2)) {
                Ok(Answer { index, user }) => {
                    let report = &mut swept.reports[index];
                    (report.key.user, report.key.kind, report.walks) = (user, kind::STACK, report.walks + 1);
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            self.receive();
        }
    }

    /// The target's threads by their ids, with the stacks of those that are asleep. With `catches`, the others get theirs too.
    pub(super) fn list_threads(&mut self, catches: bool) -> Result<BTreeMap<u64, Report>> {
        let deadline = Instant::now() + if catches { FOR_A_LIST } else { PATIENTLY };
        let mut threads = BTreeMap::<u64, Report>::new();
        for round in 0..if catches { MOST_LISTS } else { MOST_WALKS as usize } {
            let mut swept = self.sweep(sweep::LIST)?;
            self.await_stacks(&mut swept, deadline.saturating_duration_since(Instant::now()));
            let (mut lacks_tables, mut is_missed) = (false, false);
            for report in swept.reports {
                let known = threads.get(&report.tid);
                if round == 0
                    || known.is_some_and(|known| !self.has_final_stack(known) && report.key.kind == kind::STACK)
                {
                    threads.insert(report.tid, report);
                }
                if let Some(known) = threads.get(&report.tid).filter(|known| !self.has_final_stack(known)) {
                    *(if known.key.kind == kind::STACK { &mut lacks_tables } else { &mut is_missed }) = true;
                }
            }
            // The first walks come only when the walker has been loaded, and a thread may have woken and gone back to sleep by then.
            if !(lacks_tables || is_missed && (catches || round == 0)) || Instant::now() > deadline {
                break;
            }
            if let Some(files) = self.catalog.files.as_ref().filter(|_| lacks_tables) {
                files.after_jobs(Until::TablesAreBuilt).wait(deadline.saturating_duration_since(Instant::now()));
            }
            if is_missed && catches {
                let cpus = Vec::from_iter(cpus::online(self.plan.cpus.as_deref())?.into_keys()).repeat(INTERRUPTS);
                cpus.into_iter().for_each(|cpu| _ = self.kernel.interrupt(cpu, "catch_running"));
            }
        }
        Ok(threads)
    }

    /// A row for each thread of the target, with its time in its present state. The plan's one source must be that for threads.
    /// `say` tells the user of a long wait.
    pub fn threads(mut self, say: impl Fn(&str)) -> Result<RawInterval> {
        if let Some(tables) = self.awaited.at_start.take() {
            say("waiting for the unwind tables of the target's programs, for two minutes at most");
            if !tables.wait() {
                self.interval.profile.note("not all unwind tables were ready, so stacks may be truncated".into());
            }
        }
        let threads = self.list_threads(true)?;
        self.receive();
        self.note_losses(true);
        if threads.values().any(|report| report.key.kind != kind::STACK) {
            let note = "some threads lack their stacks: they never kept still, or their memory was not read in time";
            self.interval.profile.note(note.into());
        }
        let mut entry = self.entry(&[], Instant::now());
        for (tid, report) in threads {
            let key = RowKey { source: report.state as u8, kind: kind::STACK, ..report.key };
            let sums = Sums { samples: 1, weight: report.state_ns, ..Sums::default() };
            entry.add_row(&Row { key, sums, ..Row::default() }, tid as u32, &Spread::default());
        }
        Ok(self.take_interval())
    }
}

fn parts(report: &Report) -> impl Iterator<Item = &profiler_common::threads::Part> {
    report.parts.iter().take(report.part_count as usize)
}

fn sources(part: &profiler_common::threads::Part) -> impl Iterator<Item = u8> {
    (0..u64::BITS as u8).filter(|source| part.sources >> source & 1 != 0)
}

impl Swept {
    fn open_waits(&self) -> impl Iterator<Item = OpenWait> {
        let parts = self.reports.iter().flat_map(|report| parts(report).map(move |part| (report.key.cgroup, part)));
        parts.flat_map(|(cgroup, part)| {
            sources(part).map(move |source| OpenWait { cgroup, source, age_ns: part.age_ns })
        })
    }

    /// Adds the time that was taken to the interval, and puts the open waits in place of those of the last sweep.
    pub fn enter(&self, entry: &mut Drain) {
        entry.interval.profile.cgroups.values_mut().for_each(|cgroup| cgroup.open.clear());
        self.open_waits().for_each(|wait| entry.add_open_wait(wait.cgroup, wait.source, wait.age_ns));
        for (report, part) in self.reports.iter().flat_map(|report| parts(report).map(move |part| (report, part))) {
            let mut key = RowKey { kernel: part.kernel, ..report.key };
            if part.kind == part::OPEN && key.kind != kind::STACK && part.ns >= NOTED_NS {
                let note =
                    "some waits that were still open are [unsampled]: their threads' memory was not read in time";
                entry.interval.profile.note(note.into());
            }
            if part.kind == part::UNSAMPLED || key.kind != kind::STACK {
                (key.user, key.kernel, key.kind) = (0, 0, kind::PENDING);
            }
            key.page = if part.age_ns == 0 { 0 } else { u16::from(bucket::page(part.age_ns)) + 1 };
            let spread =
                if part.kind == part::OPEN { entry.slices.last(part.ns) } else { entry.slices.since_last_drain() };
            for source in sources(part) {
                let sums = Sums { weight: part.ns, ..Sums::default() };
                entry.add_row(&Row { key: RowKey { source, ..key }, sums, ..Row::default() }, 0, &spread);
            }
        }
    }
}
