//! The thread that walks the stacks of threads which are asleep. Reading a target's memory can hang, so the drain leaves it to this one.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::time::Instant;

use anyhow::Result;
use profiler_common::tables::Control;
use profiler_common::threads::Sleeper;

use super::reading::{MOST_STUCK, Reading};
use crate::bpf::{self, Kernel, RemoteSetup, RemoteWalker, Shared, word};
use crate::runtimes::Chosen;
use crate::sync::spawn;

/// A thread whose stack is wanted.
pub struct Wanted {
    /// The caller's number for it.
    pub index: usize,
    pub pid: u32,
    pub tid: u32,
    pub sleeper: Sleeper,
}

pub struct Answer {
    pub index: usize,
    /// The id of its user stack.
    pub user: u64,
}

type Job = (Vec<Wanted>, Sender<Answer>);

pub struct Sleepers {
    worker: Worker,
    jobs: SyncSender<Job>,
    pub notes: Receiver<String>,
    stuck: Vec<u32>,
}

#[derive(Clone)]
struct Worker {
    setup: RemoteSetup,
    control: Arc<Shared<Control>>,
    note: SyncSender<String>,
    reading: Reading,
}

impl Sleepers {
    pub fn start(kernel: &Kernel, times_locks: bool) -> Result<Self> {
        let (note, notes) = mpsc::sync_channel(4);
        let mut worker = Worker {
            setup: RemoteSetup::new(kernel, times_locks),
            control: kernel.control.clone(),
            note,
            reading: Reading::default(),
        };
        Ok(Self { jobs: worker.start()?, worker, notes, stuck: Vec::new() })
    }

    /// Each stack is kept with its thread in the kernel, whether or not its answer is awaited. The answers end when all is done, or
    /// at once if earlier jobs are still waiting.
    pub fn walk(&mut self, mut wanted: Vec<Wanted>) -> Receiver<Answer> {
        if let Some(pid) = self.worker.reading.stuck_process(Instant::now())
            && self.stuck.len() < MOST_STUCK
            && let Ok(jobs) = self.worker.start()
        {
            self.jobs = jobs;
            self.stuck.push(pid);
            let _ = self.worker.note.try_send(format!(
                "the memory of process {pid} is too slow to read, so its open waits may lack stacks"
            ));
        }
        wanted.retain(|thread| !self.stuck.contains(&thread.pid));
        let (answer, answers) = mpsc::channel();
        let _ = self.jobs.try_send((wanted, answer));
        answers
    }
}

impl Worker {
    /// Starts a thread, which takes the place of any earlier one.
    fn start(&mut self) -> Result<SyncSender<Job>> {
        self.reading = Reading::default();
        let (worker, (jobs, queue)) = (self.clone(), mpsc::sync_channel(2));
        spawn("sleeper-stacks", move || {
            if let Err(error) = worker.run(queue) {
                let _ =
                    worker.note.try_send(format!("waits that are still open may lack their user stacks: {error:#}"));
            }
        })?;
        Ok(jobs)
    }

    fn run(&self, jobs: Receiver<Job>) -> Result<()> {
        let mut walker = self.setup.load()?;
        for (mut wanted, answer) in jobs {
            let joined = word!(self.control, 0, Control, runtimes).load(SeqCst);
            let runtimes = Chosen::ALL.iter().filter(|runtime| joined & runtime.kind().bit() != 0);
            // The example runtime is in an object of its own.
            let steps = runtimes.map(|runtime| runtime.name()).filter(|&name| name != "example");
            walker.use_steps(steps.map(|name| format!("{}{name}", bpf::OPTIONAL)).collect())?;
            wanted.sort_by_key(|thread| thread.pid);
            for threads in wanted.chunk_by(|a, b| a.pid == b.pid) {
                let walked =
                    self.reading.of_process(threads[0].pid, || self.walk_process(&mut walker, threads, &answer));
                walker.forget_copies();
                walked?;
            }
        }
        Ok(())
    }

    fn walk_process(&self, walker: &mut RemoteWalker, threads: &[Wanted], answer: &Sender<Answer>) -> Result<()> {
        // The first thread of a process may have ended, and has no memory then.
        let memory = File::open(format!("/proc/{}/mem", threads[0].tid));
        if memory.as_ref().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied) {
            let note = "the stack of a thread that was already asleep is truncated: reading it needs CAP_SYS_PTRACE";
            let _ = self.note.try_send(note.into());
        }
        // This brings in a page that the kernel has dropped. A thread that has been stuck for long needs just such pages.
        let read =
            |bytes: &mut [u8], address| memory.as_ref().map_or(0, |memory| memory.read_at(bytes, address).unwrap_or(0));
        for &Wanted { index, sleeper, .. } in threads {
            walker.walk(sleeper, read)?.into_iter().for_each(|user| _ = answer.send(Answer { index, user }));
        }
        Ok(())
    }
}
