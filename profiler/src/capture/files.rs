//! Opening the files that targets run, and having their unwind tables built.
//!
//! A file is sure to be within reach only while a process maps it, so one thread does nothing but open them. A second
//! has a confined child build their tables. Neither can hold up a drain, whatever file system a container uses.

use std::cell::RefCell;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::AtomicU32;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use anyhow::Result;
use profiler_common::frame::ObjectId;
use profiler_common::runtimes::FrameKind;

use super::builder;
use super::dropped_pages::DroppedPages;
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
    /// Finishes the walks that are gathered here, once all earlier files are open.
    Finish(Batch),
    /// Drops the sender once all earlier jobs have come so far.
    Wait { done: Sender<()>, until: Until },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Until {
    FilesAreOpen,
    WalksAreFinished,
    TablesAreBuilt,
}

pub(super) enum Build {
    /// With no file, the kernel side is told to do without its table.
    Table(ObjectId, Weak<Binary>, Ticket),
    /// A process, with the library of a runtime that needs a layout for each process, if it has one.
    Process(u32, Option<Loaded>),
    Runtime(FrameKind),
    Finish(Batch),
    Wait(#[expect(dead_code, reason = "dropping it is the signal")] Sender<()>, Until),
}

/// Unfinished walks that share one place in the queues, so that they leave room for files. More can be added until they are taken.
pub type Batch = Arc<Mutex<Option<Vec<Unfinished>>>>;

/// The handle of the threads, which end when it is dropped.
pub struct Files {
    jobs: SyncSender<Job>,
    /// That of the last job, if it was one.
    batch: RefCell<Weak<Mutex<Option<Vec<Unfinished>>>>>,
    /// The last interval takes them along.
    pub notes: Option<Receiver<String>>,
    pub vdso: Arc<Code>,
    pub(super) pages: DroppedPages,
}

impl Files {
    pub fn start(identifier: Identifier, known: KnownSet, store: Option<Store>, runtimes: Chosen) -> Result<Self> {
        let ((jobs, job_queue), (builds, build_queue)) =
            (mpsc::sync_channel(MOST_FILES), mpsc::sync_channel(MOST_FILES));
        let (note, notes) = mpsc::sync_channel(8);
        let vdso = Arc::<Code>::default();
        let opener = Opener::new(identifier, known, runtimes, builds, note.clone());
        let (own_vdso, pages) = (vdso.clone(), DroppedPages::new(note.clone()));
        spawn("unwind-tables", move || builder::run(store, &build_queue, note))?;
        spawn("open-files", move || opener.run(&own_vdso, &job_queue))?;
        Ok(Self { jobs, batch: RefCell::default(), notes: Some(notes), vdso, pages })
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

    /// Done once all jobs up to now have come so far.
    pub fn after_jobs(&self, until: Until) -> Pending {
        let (done, signal) = mpsc::channel();
        Pending(self.submit(Job::Wait { done, until }).then_some(signal))
    }
}

/// Work of the two threads that may not be done yet. `None` if they had no room for the question.
pub struct Pending(Option<Receiver<()>>);

impl Pending {
    /// Says whether the work was done in time.
    pub fn wait(&self, most: Duration) -> bool {
        self.0.as_ref().is_some_and(|signal| signal.recv_timeout(most) != Err(RecvTimeoutError::Timeout))
    }
}
