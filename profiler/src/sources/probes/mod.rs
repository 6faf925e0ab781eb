//! Breakpoints for `fn:` and for allocators, in the target's processes and in no others.
//!
//! ```text
//! a source's Finder -------sites--> tracefs: one uprobe event for all of them --> linked to the eBPF program
//!                                        ^
//! eBPF: a process came or went --> processes: a perf event on each thread, for which the kernel sets the breakpoints
//! ```
//!
//! A perf event on a thread is inherited by its children, so a process that is forked in the target is probed from
//! its first instruction. One that is moved into the target is probed once this thread hears of it, and a note says so.
//!
//! The events are defined in tracefs, and not by the `uprobe` PMU, for that inheritance. The PMU reads its file's path
//! again at each fork, from the memory of whichever process forks, and when that fails the fork fails.

mod events;
mod files;
mod finder;
mod processes;
mod tracefs;
mod watch;

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use profiler_common::config::filter;
use profiler_common::records::change;
use profiler_common::tables::{Control, Row};

use super::description::BeforeExec;
use super::{Members, Request, Tracker};
use crate::bpf::{Identifier, Kernel, Needs, word};
use events::Events;
pub(super) use files::{Files, Placed, replaced_files};
pub(super) use finder::{Finder, Found};
use processes::Processes;
pub use tracefs::{SUBCOMMAND as CLEANER_SUBCOMMAND, clean_up_after_parent};
use watch::Watched;

/// Probed instructions in one capture.
const SITES: u32 = 8192;
/// How long after an exec a program is taken to have loaded its libraries.
const LOADING_TIME: Duration = Duration::from_millis(30);
/// Changes that can wait for the thread.
const MOST_WAITING: usize = 16_384;
/// The longest that a command waits for its breakpoints.
const COMMAND_WAIT: Duration = Duration::from_secs(10);
/// The longest that the end of a capture waits for the thread, which a container's file system can hold up.
const END_WAIT: Duration = Duration::from_secs(1);

const LATE: &str = "a process that joined the target, or ran a setuid program, was probed a moment late; its first calls \
                    may be missing";

enum Job {
    /// A value of `profiler_common::records::change`.
    Changed { pid: u32, change: u64 },
    /// Some changes were missed, and these are the target's processes now.
    Recount(Vec<u32>),
    /// A command will send its PID here before its exec, and wait for a byte.
    Command(UnixStream),
    /// A probed file has a writer.
    Overwritten,
    /// A file may have been replaced, and then loaded without an exec.
    LookForFiles,
    /// Drops the sender once all earlier jobs are done.
    Wait(#[expect(dead_code, reason = "dropping it is the signal")] Sender<()>),
}

/// Asks for what breakpoints need, with the `program` that runs at them.
pub(super) fn need<'a>(request: &Request, needs: &'a mut Needs, program: &'static str) -> &'a mut Needs {
    Identifier::need(needs, request.possible_cpus);
    needs.map("SITES", SITES).program(program).tracepoint("sched_process_exec", "process_executed");
    // On the whole host every process has the breakpoints, so it does not matter who comes and goes.
    if request.config.whole_host == 0 {
        needs.tracepoint("sched_process_exit", "process_ended").tracepoint("sched_process_fork", "process_forked");
        if request.config.filter != filter::PROCESSES {
            needs.tracepoint("cgroup_attach_task", "process_moved");
        }
    }
    needs
}

/// The handle of the thread that keeps the breakpoints where they belong. Dropping it removes them all.
pub(super) struct Probes {
    /// The threads run until this is taken.
    running: Option<(SyncSender<Job>, tokio::sync::oneshot::Sender<()>)>,
    /// It is disconnected once every breakpoint has gone.
    notes: Receiver<String>,
    lasting_notes: Vec<String>,
    follows_libraries: bool,
    /// A change did not fit in the queue.
    missed_changes: bool,
}

struct Prober<F> {
    // In the order in which they must end.
    processes: Processes,
    events: Events<F>,
    note: SyncSender<String>,
    /// The processes that have just begun a program, each with the time at which to look at its libraries.
    loading: VecDeque<(Instant, u32)>,
}

impl Probes {
    /// Probes the target's present processes, or says why that cannot be done.
    pub fn start<F: Finder>(kernel: &Kernel, finder: F, members: &Members) -> Result<Self> {
        let ((jobs, queue), (note, notes)) = (mpsc::sync_channel(MOST_WAITING), mpsc::sync_channel(16));
        let writes = jobs.clone();
        let (watched, watching) =
            Watched::start(move || _ = writes.send(Job::Overwritten)).context("cannot watch files for writes")?;
        let mut events = Events::new(kernel, finder, members.whole_host, watched)?;
        // The programs report each process that comes after this look.
        let pids = (members.pids)();
        let lasting_notes = events.add_first_files(&pids, members.command)?;
        let mut prober = Prober { processes: Processes::default(), events, note, loading: VecDeque::new() };
        pids.iter().for_each(|&pid| prober.probe(pid));
        let thread = std::thread::Builder::new().name("probes".into()).spawn(move || prober.run(&queue));
        thread.context("cannot start a thread")?;
        let follows_libraries = F::FOLLOWS_LIBRARIES;
        Ok(Self { running: Some((jobs, watching)), notes, lasting_notes, follows_libraries, missed_changes: false })
    }

    fn submit(&self, job: Job) -> bool {
        self.running.as_ref().is_some_and(|(jobs, _)| jobs.try_send(job).is_ok())
    }
}

impl Tracker for Probes {
    fn sweep(&mut self, _: &Kernel, _: bool) -> Result<Vec<Row>> {
        self.submit(Job::LookForFiles);
        Ok(Vec::new())
    }

    fn process_changed(&mut self, pid: u32, change: u64) {
        if change != change::MET_FILE || self.follows_libraries {
            self.missed_changes |= !self.submit(Job::Changed { pid, change });
        }
    }

    /// Makes up for missed changes.
    fn after_records(&mut self, kernel: &Kernel, members: &Members) {
        if word!(kernel.control, 0, Control, changes_lost).swap(0, SeqCst) != 0 || self.missed_changes {
            self.missed_changes = !self.submit(Job::Recount((members.pids)()));
        }
    }

    /// The command waits for its breakpoints, so that it is probed from its first instruction.
    fn before_exec(&self) -> io::Result<Option<BeforeExec>> {
        let (ours, mut theirs) = UnixStream::pair()?;
        [&ours, &theirs].into_iter().try_for_each(|end| end.set_read_timeout(Some(COMMAND_WAIT)))?;
        self.submit(Job::Command(ours));
        let wait =
            move || theirs.write_all(&std::process::id().to_ne_bytes()).and_then(|()| theirs.read_exact(&mut [0]));
        Ok(Some(Box::new(wait)))
    }

    fn lasting_notes(&self) -> &[String] {
        &self.lasting_notes
    }

    fn take_notes(&mut self, last: bool) -> Vec<String> {
        if last {
            let (done, signal) = mpsc::channel();
            self.submit(Job::Wait(done));
            let _ = signal.recv_timeout(END_WAIT);
        }
        self.notes.try_iter().collect()
    }
}

impl Drop for Probes {
    /// If this does not see the breakpoints go, they go with the process.
    fn drop(&mut self) {
        self.running = None;
        while self.notes.recv_timeout(END_WAIT).is_ok() {}
    }
}

impl<F: Finder> Prober<F> {
    fn run(mut self, jobs: &Receiver<Job>) {
        loop {
            while let Some((_, pid)) = self.loading.pop_front_if(|(due, _)| *due <= Instant::now()) {
                self.look_for_files(pid, false);
            }
            let loaded =
                self.loading.front().map_or(Duration::MAX, |(due, _)| due.saturating_duration_since(Instant::now()));
            match jobs.recv_timeout(self.processes.tidy().min(loaded)) {
                Ok(job) => self.work(job),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if self.processes.has_leavers() {
                // One pass serves all that left together.
                jobs.try_iter().take(MOST_WAITING).for_each(|job| self.work(job));
                self.probe_all();
                self.processes.hasten_retirement();
            }
        }
    }

    fn work(&mut self, job: Job) {
        match job {
            Job::Changed { pid, change: change::FORKED } => self.probe(pid),
            Job::Changed { pid, change: change::FORKED_OUTSIDE } => self.processes.leave(pid, true),
            Job::Changed { pid, change: change::MOVED_OUTSIDE } => self.processes.leave(pid, false),
            Job::Changed { pid, change: change::JOINED } => self.join(pid),
            Job::Changed { pid, change: change::EXECUTED } => {
                self.look_for_files(pid, false);
                self.probe(pid);
                self.loading.extend(F::FOLLOWS_LIBRARIES.then(|| (Instant::now() + LOADING_TIME, pid)));
            }
            Job::Changed { pid, change: change::MET_FILE } => self.look_for_files(pid, false),
            Job::Changed { pid, change: change::EXECUTED_UNPROBED } => {
                self.probe(pid);
                if !self.events.is_whole_host && !self.events.ids().is_empty() {
                    self.tell(LATE.into());
                }
                self.look_for_files(pid, false);
            }
            Job::LookForFiles => self.processes.pids().into_iter().for_each(|pid| self.look_for_files(pid, false)),
            Job::Changed { pid, .. } => self.processes.retire(pid),
            Job::Recount(pids) => {
                self.tell("processes came and went too fast to follow, so some calls may be missing".into());
                self.processes.keep_only(&pids);
                pids.into_iter().for_each(|pid| self.join(pid));
            }
            Job::Overwritten => self.start_over(),
            Job::Wait(_) => {}
            Job::Command(mut command) => {
                let mut pid = [0; 4];
                // If either fails, the command has not started, and that is reported where it was spawned.
                if command.read_exact(&mut pid).is_ok() {
                    self.probe(u32::from_ne_bytes(pid));
                    let _ = command.write_all(&[1]);
                }
            }
        }
    }

    fn join(&mut self, pid: u32) {
        if !self.events.is_whole_host && !self.processes.has(pid) {
            self.probe(pid);
            self.tell(LATE.into());
            self.look_for_files(pid, true);
        }
    }

    /// A process in another container, or after an upgrade, has another file at the same path.
    fn look_for_files(&mut self, pid: u32, has_joined: bool) {
        let before = self.events.ids().len();
        self.events.add_later_files(pid, has_joined).into_iter().for_each(|note| self.tell(note));
        if self.events.ids().len() > before {
            // Any process that shares its root may run that file next.
            self.probe_all();
        }
    }

    /// Takes every breakpoint out at once, and then probes the files that are still as they were.
    fn start_over(&mut self) {
        if !self.events.has_changed_files() {
            return;
        }
        self.processes.close_all();
        if let Err(error) = self.events.drop_changed_files() {
            self.tell(format!("some files are no longer probed: {error:#}"));
        }
        self.probe_all();
        self.tell(
            "a probed file was overwritten or opened for writing, so its probes went; calls may be missing".into(),
        );
    }

    fn probe_all(&mut self) {
        self.processes.pids().into_iter().for_each(|pid| self.probe(pid));
    }

    fn probe(&mut self, pid: u32) {
        if !self.events.is_whole_host
            && let Err(error) = self.processes.probe(pid, &self.events.ids())
        {
            self.tell(format!("some processes could not be probed in full, so calls may be missing: {error:#}"));
        }
    }

    fn tell(&self, note: String) {
        // The queue is full only of notes that have yet to be shown.
        let _ = self.note.try_send(note);
    }
}
