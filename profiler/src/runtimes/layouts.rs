//! Having the walk take a runtime's step in the files and processes that hold that runtime.

use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use profiler_common::frame::ObjectId;
use profiler_common::runtimes::{self, FrameKind, LAYOUT_WORDS, LAYOUTS, Layout};
use profiler_common::tables::Control;

use super::worker::{Recognised, Worker};
use super::{Build, Chosen};
use crate::binaries::Binary;
use crate::bpf::{self, Kernel, Shared, Slots, Successors, word};
use crate::scope::process;

/// The longest that a runtime may take to start.
const LONGEST_START: Duration = Duration::from_secs(120);

/// The library of a runtime, in a process that needs a layout of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Loaded {
    pub file: ObjectId,
    /// What turns a position in it into an address.
    pub bias: u64,
}

struct File {
    /// Alive while samples refer to the file. Its layout stays until room is short.
    binary: Weak<Binary>,
    kind: FrameKind,
    layout: Vec<u64>,
}

struct Process {
    library: Loaded,
    /// It tells the process from a later one with its PID.
    start_ticks: Option<u64>,
    met: Instant,
    /// When it is next asked for its layout; `None` once it has one.
    due: Option<Instant>,
}

pub struct Layouts {
    chosen: Chosen,
    in_kernel: bpf::HashMap<ObjectId, Layout>,
    files: HashMap<ObjectId, File>,
    processes: HashMap<u32, Process>,
    control: Arc<Shared<Control>>,
    successors: Successors,
    /// The steps' working memory, until it is made.
    workspaces: Option<Slots>,
    /// The runtimes that have been met, each with the reason if its step could not be loaded.
    joined: HashMap<FrameKind, Result<(), String>>,
}

impl Layouts {
    pub fn new(kernel: &mut Kernel, chosen: Chosen) -> Result<Self> {
        Ok(Self {
            chosen,
            in_kernel: bpf::HashMap::open(&kernel.object, "LAYOUTS")?,
            files: HashMap::new(),
            processes: HashMap::new(),
            control: kernel.control.clone(),
            successors: kernel.object.successors(),
            workspaces: Some(Slots::open(&kernel.object, "WORKSPACES")?),
            joined: HashMap::new(),
        })
    }

    /// Loads the runtime's step if this is its first file, and then gives the file its layout. A trouble goes to `note`.
    pub fn add_file(&mut self, id: ObjectId, binary: &Arc<Binary>, found: Recognised, note: &impl Fn(String)) {
        let kind = FrameKind(found.kind);
        if self.chosen.has(kind) {
            let place = format!("in {}", binary.module.path);
            let layout = self.apply(id, kind, found.build, &place, note);
            self.files.extend(layout.map(|layout| (id, File { binary: Weak::new(), kind, layout })));
            self.meet_file(id, binary);
        }
    }

    pub fn has_file(&self, id: ObjectId) -> bool {
        self.files.contains_key(&id)
    }

    /// Marks a file that has a layout. It may have been closed and opened again since it got that.
    pub fn meet_file(&mut self, id: ObjectId, binary: &Arc<Binary>) {
        if let Some(file) = self.files.get_mut(&id) {
            file.binary = Arc::downgrade(binary);
            let _ = binary.runtime.set(file.kind);
        }
    }

    /// Gives the process `pid` the layout that goes with its `library`. If it has none, takes away the layout of an earlier
    /// process with that PID.
    pub fn meet_process(&mut self, pid: u32, library: Option<Loaded>, worker: &mut Worker, note: &impl Fn(String)) {
        let (key, start_ticks) = (runtimes::key_of_process(pid), library.and_then(|_| process::start_ticks(pid)));
        let is_stale = |known: &Process| (Some(known.library), known.start_ticks) != (library, start_ticks);
        if self.processes.get(&pid).is_some_and(is_stale) {
            self.processes.remove(&pid);
            let _ = self.in_kernel.remove(key);
            word!(self.control, 0, Control, layouts_added).fetch_add(1, SeqCst);
        }
        let Some((library, file)) = library.and_then(|it| Some((it, self.files.get(&it.file)?))) else { return };
        let now = Instant::now();
        let process = self.processes.entry(pid).or_insert(Process { library, start_ticks, met: now, due: Some(now) });
        if process.due.is_none_or(|due| now < due) {
            return;
        }
        let kind = file.kind;
        let found = match super::of_kind(kind).is_some_and(|runtime| runtime.reads_process()) {
            true => worker.read_process(pid, kind, &file.layout, library.bias),
            false => Ok(Some(Build::new("generated code".into(), Ok([library.file.0, library.bias])))),
        };
        process.due = Some(now + process.met.elapsed() / 4);
        let failed = |reason| Build { title: "a runtime".into(), layout: Err(reason), lacks: None };
        let build = match found {
            Ok(Some(build)) => build,
            _ if process::has_ended(pid) => {
                self.processes.remove(&pid);
                return;
            }
            Ok(None) if process.met.elapsed() < LONGEST_START => return,
            Ok(None) => failed("its tables are never ready".into()),
            Err(error) => failed(format!("{error:#}")),
        };
        process.due = None;
        if self.apply(key, kind, build, &format!("in process {pid}"), note).is_none() {
            // So that the step stops asking.
            let _ = self.insert(key, FrameKind::GENERATED, &[]);
        }
    }

    /// Gives `key` the layout of `build`, and gives that too. `place` says where the build is, for a note.
    fn apply(
        &mut self,
        key: ObjectId,
        kind: FrameKind,
        build: Build,
        place: &str,
        note: &impl Fn(String),
    ) -> Option<Vec<u64>> {
        let Build { title, layout, lacks } = build;
        let applied = layout.map_err(|reason| anyhow!(reason)).and_then(|layout| {
            self.join(kind)?;
            self.insert(key, kind, &layout).map(|()| layout)
        });
        lacks.into_iter().for_each(|lacks| note(format!("{title}: {lacks}")));
        applied.inspect_err(|error| note(format!("{title} {place} shows only native frames: {error:#}"))).ok()
    }

    pub fn join(&mut self, kind: FrameKind) -> Result<()> {
        let name = super::of_kind(kind).context("it is of no known runtime")?.name();
        let joined = self.joined.entry(kind).or_insert_with(|| {
            let began = Instant::now();
            let room = self.workspaces.as_ref().map_or(Ok(()), Slots::fill).map(|()| self.workspaces = None);
            let added = room.and_then(|()| self.successors.add(format!("{}{name}", bpf::OPTIONAL)));
            added
                .map(|()| log::info!("the step for {name} has joined in {:.1?}", began.elapsed()))
                .map_err(|it| format!("{it:#}"))
        });
        joined.as_ref().map_err(|reason| anyhow!("the step for {name} cannot be loaded: {reason}"))?;
        word!(self.control, 0, Control, runtimes).fetch_or(kind.bit(), SeqCst);
        Ok(())
    }

    fn insert(&mut self, key: ObjectId, kind: FrameKind, words: &[u64]) -> Result<()> {
        let mut layout = Layout { kind: kind.0.into(), words: [0; LAYOUT_WORDS] };
        layout.words.get_mut(..words.len()).context("its layout is too long")?.copy_from_slice(words);
        if self.files.len() + self.processes.len() >= LAYOUTS as usize {
            let in_kernel = &self.in_kernel;
            self.processes.retain(|&pid, process| {
                let is_alive = process::start_ticks(pid) == process.start_ticks;
                if !is_alive {
                    let _ = in_kernel.remove(runtimes::key_of_process(pid));
                }
                is_alive
            });
        }
        if self.files.len() + self.processes.len() >= LAYOUTS as usize {
            self.files.retain(|&id, file| file.binary.strong_count() > 0 || self.in_kernel.remove(id).is_err());
        }
        self.in_kernel.insert(key, layout).context("too many files and processes hold runtimes")?;
        word!(self.control, 0, Control, layouts_added).fetch_add(1, SeqCst);
        Ok(())
    }
}
