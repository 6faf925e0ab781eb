//! The tables that the kernel side has, under a cap on their memory.
//!
//! A table outlives its file's last process, for the next one to use, until its room is needed.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indexmap::IndexMap;
use profiler_common::frame::ObjectId;
use profiler_common::runtimes::FrameKind;
use profiler_common::tables::{TABLES, TablePlace};

use super::snapshot::TableInUse;
use super::space::{Run, Space};
use super::table::Table;
use crate::binaries::debug_files::Finder;
use crate::binaries::{Binary, summary};
use crate::bpf::{Arenas, Kernel, Shared};
use crate::runtimes::worker::{Parsed, Worker};
use crate::runtimes::{Chosen, Layouts, Loaded};

struct Entry {
    /// `None` for a file whose table could not be had.
    run: Option<Run>,
    rows: u32,
    /// Alive while samples refer to the file.
    binary: Weak<Binary>,
    /// It was given a runtime's layout, which may have had to make room since.
    is_runtime: bool,
}

pub struct Store {
    arenas: Arenas,
    space: Space,
    layouts: Layouts,
    worker: Worker,
    /// By file id, least recently asked for first.
    entries: IndexMap<ObjectId, Entry>,
}

pub struct TablesInUse<'a> {
    store: &'a Store,
    arenas: Vec<Shared<u64>>,
}

impl TablesInUse<'_> {
    /// There is none for a runtime's file. A stack that went through it would look whole, and lack that runtime's frames.
    pub fn of(&self, file: ObjectId) -> Option<TableInUse<'_>> {
        let entry = self.store.entries.get(&file).filter(|entry| !entry.is_runtime)?;
        let Run { arena, start, len } = entry.run?;
        let (rows, entries) =
            self.arenas[arena as usize].words()[start as usize..][..len as usize].split_at(entry.rows as usize);
        Some(TableInUse { rows, entries })
    }
}

impl Store {
    pub fn new(kernel: &mut Kernel, bytes: u64, runtimes: Chosen) -> Result<Self> {
        let (arenas, layouts) = (Arenas::new(&kernel.object)?, Layouts::new(kernel, runtimes)?);
        Ok(Self { arenas, space: Space::new(bytes), layouts, worker: Worker::default(), entries: IndexMap::new() })
    }

    /// Starts the child that builds tables, and meanwhile makes the first arena, which waits for the kernel. A failure
    /// shows when the first table is loaded.
    pub fn prepare(&mut self) {
        self.worker.start_early();
        if let Ok(Some(run)) = self.find_room(1) {
            self.space.give_back(run);
        }
    }

    /// Makes sure that the kernel side has the table of the file it knows as `id`, or knows to do without. A
    /// trouble that leaves the table usable goes to `note`.
    pub fn load(&mut self, id: ObjectId, binary: Option<&Arc<Binary>>, note: &impl Fn(String)) -> Result<()> {
        if self.entries.len() >= TABLES as usize {
            self.evict(|_, evicted| (evicted >= 64).then_some(()))?.context("too many files have tables")?;
        }
        let known = self.entries.shift_remove(&id);
        let was_runtime = known.as_ref().is_some_and(|entry| entry.is_runtime);
        if let Some(binary) = binary.filter(|_| was_runtime && !self.layouts.has_file(id))
            && let Ok(Some(runtime)) = self.worker.recognise(binary.file())
        {
            self.layouts.add_file(id, binary, runtime, note);
        }
        let built = match (known.and_then(|entry| Some((entry.run?, entry.rows))), binary) {
            (None, Some(binary)) => self.build(id, binary, note).map(Some),
            (run, _) => Ok(run),
        };
        binary.into_iter().for_each(|binary| self.layouts.meet_file(id, binary));
        let (run, rows) = built.as_ref().unwrap_or(&None).map_or((None, 0), |(run, rows)| (Some(run), rows));
        let is_runtime = was_runtime || self.layouts.has_file(id);
        self.entries
            .insert(id, Entry { run, rows, is_runtime, binary: binary.map(Arc::downgrade).unwrap_or_default() });
        if run.is_none() {
            self.arenas.do_without(id)?;
        }
        built.map(drop)
    }

    pub fn holds_runtime(&self, file: ObjectId) -> bool {
        self.layouts.has_file(file)
    }

    /// Maps the tables into this process, for as long as the result lives.
    pub fn tables_in_use(&self) -> Result<TablesInUse<'_>> {
        Ok(TablesInUse { store: self, arenas: self.arenas.map_all()? })
    }

    /// See [`Layouts::meet_process`].
    pub fn meet_process(&mut self, pid: u32, library: Option<Loaded>, note: &impl Fn(String)) {
        self.layouts.meet_process(pid, library, &mut self.worker, note);
    }

    /// Loads the step of a runtime before any of its files has been met. If that fails, the first such file says so.
    pub fn expect_runtime(&mut self, kind: FrameKind) {
        let _ = self.layouts.join(kind);
    }

    /// Ends the children that read files if they have been idle for a while. Gives how soon to call this again.
    pub fn end_idle_worker(&mut self) -> Duration {
        let left = self.worker.end_if_idle();
        if left == Duration::MAX {
            summary::end_child();
        }
        left
    }

    /// Gives the table's place, and the number of its rows.
    fn build(&mut self, id: ObjectId, binary: &Arc<Binary>, note: &impl Fn(String)) -> Result<(Run, u32)> {
        let started = Instant::now();
        let debug = Finder::local_debug_file(binary);
        let Parsed { table, not_derived, runtime } = self.worker.build(binary.file(), debug.as_ref())?;
        // This comes first, so that no walk gets through the file without the runtime's frames.
        runtime.into_iter().for_each(|runtime| self.layouts.add_file(id, binary, runtime, note));
        let Table { rows, words } = table?;
        if let Some(reason) = not_derived {
            note(format!("stacks end at the code of {} that has no unwind table: {reason}", binary.module.path));
        }
        let run =
            self.find_room(words.len() as u32)?.context("there is no room for its table; raise --unwind-memory")?;
        let place = TablePlace { arena: run.arena, start: run.start, rows };
        self.arenas.insert(id, place, &words).inspect_err(|_| self.space.give_back(run))?;
        log::info!("unwind table of {}: {rows} rows in {:.1?}", binary.module.path, started.elapsed());
        Ok((run, rows))
    }

    fn find_room(&mut self, len: u32) -> Result<Option<Run>> {
        if let Some(run) = self.space.take(len) {
            return Ok(Some(run));
        }
        let Some(size) = self.space.next_arena(len) else { return self.evict(|space, _| space.take(len)) };
        self.arenas.grow(size)?;
        self.space.add_arena(size);
        Ok(self.space.take(len))
    }

    /// Drops the tables of unused files, oldest first, until `enough` gives `Some`. It is asked after each one, with
    /// the free space and the number dropped so far.
    fn evict<T>(&mut self, mut enough: impl FnMut(&mut Space, usize) -> Option<T>) -> Result<Option<T>> {
        let (mut found, mut loaded) = (None, Vec::new());
        self.entries.retain(|&id, entry| {
            if found.is_some() || entry.binary.strong_count() > 0 {
                return true;
            }
            if let Some(run) = entry.run {
                self.space.give_back(run);
            }
            loaded.push(id);
            found = enough(&mut self.space, loaded.len());
            false
        });
        if !loaded.is_empty() {
            self.arenas.remove(&loaded)?;
        }
        Ok(found)
    }
}
