//! Opening the files that targets run, and having their unwind tables built.
//!
//! A file is sure to be within reach only while a process maps it, so one thread does nothing but open them. A second
//! has a confined child build their tables. Neither can hold up a drain, whatever file system a container uses.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::AtomicU32;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use anyhow::Result;
use profiler_common::frame::ObjectId;

use super::kept::Ticket;
use super::opener::Opener;
use super::unfinished::Unfinished;
use crate::binaries::{Binary, JitProcess};
use crate::bpf::{Identifier, KnownSet};
use crate::runtimes::native::Store;
use crate::runtimes::{Chosen, Loaded, Runtime};
use crate::sync::{lock, spawn};

/// Files that are open at once.
pub(super) const MOST_FILES: usize = 4096;

/// What frames with one object id refer to.
#[derive(Default)]
pub struct Code {
    /// As the process saw it. Generated code has none.
    pub path: OnceLock<PathBuf>,
    pub found: OnceLock<Found>,
    /// What its source file adds to the description of a runtime's object.
    pub supplement: OnceLock<String>,
    pub(super) attempts: AtomicU32,
}

pub enum Found {
    File(Arc<Binary>),
    Generated(JitProcess),
    /// An object of a runtime, as its walker described it.
    Described(Box<[u8]>),
}

pub enum Job {
    /// A sample met `code` in a process: at these addresses, or in memory that no file backs.
    Met { id: ObjectId, code: Arc<Code>, pid: u32, addresses: Option<Range<u64>> },
    /// An object in a process needs its source file.
    Source { runtime: &'static dyn Runtime, code: Arc<Code>, pid: u32, path: PathBuf },
    /// An object needs the strings at these places in a file.
    Constants { code: Arc<Code>, file: ObjectId, places: Vec<Range<u64>> },
    /// Gets ready for all that these processes map.
    Processes(Vec<u32>),
    /// A process has a runtime's library, and lacks its own layout.
    Layout(u32, Loaded),
    /// Gets ready for a program of this machine.
    Program(PathBuf),
    /// Finishes the walks that are gathered here, once all earlier files have their tables.
    Finish(Batch),
    /// Drops the sender once all earlier files are open, or also have their tables.
    Wait { done: Sender<()>, tables: bool },
}

pub(super) enum Build {
    /// With no file, the kernel side is told to do without its table.
    Table(ObjectId, Weak<Binary>, Ticket),
    /// A process, with the library of a runtime that needs a layout for each process, if it has one.
    Process(u32, Option<Loaded>),
    Finish(Batch),
    Wait(#[expect(dead_code, reason = "dropping it is the signal")] Sender<()>),
}

/// Unfinished walks that share one place in the queues, so that they leave room for files. More can be added until they are taken.
pub type Batch = Arc<Mutex<Option<Vec<Unfinished>>>>;

/// The handle of the two threads, which end when it is dropped.
pub struct Files {
    jobs: SyncSender<Job>,
    /// That of the last job, if it was one.
    batch: RefCell<Weak<Mutex<Option<Vec<Unfinished>>>>>,
    pub notes: Receiver<String>,
    pub vdso: Arc<Code>,
}

impl Files {
    pub fn start(identifier: Identifier, known: KnownSet, store: Option<Store>, runtimes: Chosen) -> Result<Self> {
        let ((jobs, job_queue), (builds, build_queue)) =
            (mpsc::sync_channel(MOST_FILES), mpsc::sync_channel(MOST_FILES));
        let (note, notes) = mpsc::sync_channel(8);
        let vdso = Arc::<Code>::default();
        let opener = Opener::new(identifier, known, runtimes, builds, note.clone());
        let own_vdso = vdso.clone();
        spawn("unwind-tables", move || build_tables(store, &build_queue, &note))?;
        spawn("open-files", move || opener.run(&own_vdso, &job_queue))?;
        Ok(Self { jobs, batch: RefCell::default(), notes, vdso })
    }

    /// Gives false if too many jobs are waiting.
    pub fn submit(&self, job: Job) -> bool {
        self.batch.take();
        self.jobs.try_send(job).is_ok()
    }

    pub(super) fn finish(&self, mut walks: Vec<Unfinished>) {
        let last = self.batch.borrow().upgrade();
        if last.is_none_or(|batch| lock(&batch).as_mut().map(|waiting| waiting.append(&mut walks)).is_none()) {
            let batch = Arc::new(Mutex::new(Some(walks)));
            self.submit(Job::Finish(batch.clone()));
            self.batch.replace(Arc::downgrade(&batch));
        }
    }

    /// Done once the files of the jobs so far are open.
    pub fn opened(&self) -> Pending {
        self.after_jobs(false)
    }

    /// Done once they also have their tables.
    pub fn tables_built(&self) -> Pending {
        self.after_jobs(true)
    }

    fn after_jobs(&self, tables: bool) -> Pending {
        let (done, signal) = mpsc::channel();
        Pending(self.submit(Job::Wait { done, tables }).then_some(signal))
    }
}

/// Work of the two threads that may not be done yet. `None` if they had no room for the question.
pub struct Pending(Option<Receiver<()>>);

impl Pending {
    /// Says whether the work was done in time.
    pub fn wait(self, most: Duration) -> bool {
        self.0.is_some_and(|signal| signal.recv_timeout(most) != Err(RecvTimeoutError::Timeout))
    }
}

/// The index of the build to do next. A process's generated code has no names until the process has its layout. So that
/// does not wait for the tables of other libraries.
fn most_urgent(waiting: &VecDeque<Build>, holds_runtime: impl Fn(ObjectId) -> bool) -> usize {
    let first_process = waiting.iter().enumerate().find_map(|(index, build)| match build {
        Build::Process(_, library) => Some((index, library)),
        _ => None,
    });
    first_process.filter(|(_, library)| library.is_none_or(|it| holds_runtime(it.file))).map_or(0, |(index, _)| index)
}

fn build_tables(mut store: Option<Store>, queue: &Receiver<Build>, note: &SyncSender<String>) {
    store.iter_mut().for_each(Store::prepare);
    let mut waiting = VecDeque::new();
    loop {
        if waiting.is_empty() {
            match queue.recv_timeout(store.as_mut().map_or(Duration::MAX, Store::end_idle_worker)) {
                Ok(build) => waiting.push_back(build),
                Err(RecvTimeoutError::Timeout) => continue,
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
        waiting.extend(queue.try_iter().take(MOST_FILES - waiting.len()));
        let next = most_urgent(&waiting, |file| store.as_ref().is_some_and(|store| store.holds_runtime(file)));
        let Some(build) = waiting.remove(next) else { continue };
        let note = |text| {
            log::debug!("{text}");
            let _ = note.try_send(text);
        };
        match (build, &mut store) {
            (Build::Table(id, binary, _ticket), Some(store)) => {
                let binary = binary.upgrade();
                if let (Err(error), Some(binary)) = (store.load(id, binary.as_ref(), &note), &binary) {
                    note(format!("{} is walked by frame pointers alone: {error:#}", binary.module.path));
                }
            }
            (Build::Process(pid, library), Some(store)) => store.meet_process(pid, library, &note),
            (Build::Finish(walks), Some(store)) => {
                let walks = lock(&walks).take();
                Unfinished::finish_all(walks.unwrap_or_default(), store);
            }
            (Build::Wait(_), _) => log::info!("the unwind tables are ready"),
            _ => {}
        }
    }
}
