//! The thread that has unwind tables and runtimes' layouts built, the most urgent first.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender};

use profiler_common::frame::ObjectId;

use super::files::{Build, MOST_FILES, Until};
use super::unfinished::Unfinished;
use crate::runtimes::native::Store;
use crate::sync::lock;

struct Builder {
    store: Store,
    waiting: VecDeque<Build>,
    note: SyncSender<String>,
    has_said_ready: bool,
}

/// Works until the queue is closed. With no `store`, all that is done is to drop each build.
pub fn run(store: Option<Store>, queue: &Receiver<Build>, note: SyncSender<String>) {
    let Some(mut store) = store else { return queue.iter().for_each(drop) };
    store.prepare();
    let mut builder = Builder { store, waiting: VecDeque::new(), note, has_said_ready: false };
    loop {
        if builder.waiting.is_empty() {
            match queue.recv_timeout(builder.store.end_idle_worker()) {
                Ok(build) => builder.waiting.push_back(build),
                Err(RecvTimeoutError::Timeout) => continue,
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
        builder.waiting.extend(queue.try_iter().take(MOST_FILES - builder.waiting.len()));
        builder.build(builder.most_urgent());
    }
}

impl Builder {
    /// The index of the build to do next. A process's generated code has no names until the process has its layout. And a
    /// program may have hundreds of libraries, of which its stacks need a few. So neither waits for the tables of the others.
    fn most_urgent(&self) -> usize {
        let first_process = self.waiting.iter().enumerate().find_map(|(index, build)| match build {
            Build::Process(_, library) => Some((index, library)),
            _ => None,
        });
        let ready = first_process.filter(|(_, library)| library.is_none_or(|it| self.store.holds_runtime(it.file)));
        let first_walks = || {
            self.waiting
                .iter()
                .position(|build| matches!(build, Build::Finish(_) | Build::Wait(_, Until::WalksAreFinished)))
        };
        ready.map(|(index, _)| index).or_else(first_walks).unwrap_or(0)
    }

    fn build(&mut self, index: usize) {
        let note = |text| {
            log::debug!("{text}");
            let _ = self.note.try_send(text);
        };
        match self.waiting.remove(index) {
            Some(Build::Table(id, binary, _ticket)) => {
                let binary = binary.upgrade();
                if let (Err(error), Some(binary)) = (self.store.load(id, binary.as_ref(), &note), &binary) {
                    note(format!("{} is walked by frame pointers alone: {error:#}", binary.module.path));
                }
            }
            Some(Build::Process(pid, library)) => self.store.meet_process(pid, library, &note),
            Some(Build::Runtime(kind)) => self.store.expect_runtime(kind),
            Some(Build::Finish(batch)) => {
                let mut walks = lock(&batch).take().unwrap_or_default();
                while let Some(table) = self.finish(&mut walks) {
                    self.build(table);
                }
            }
            Some(Build::Wait(_, Until::TablesAreBuilt)) if !self.has_said_ready => {
                log::info!("the unwind tables are ready");
                self.has_said_ready = true;
            }
            Some(Build::Wait(..)) | None => {}
        }
    }

    /// Finishes `walks` until one needs a table that is waiting to be built. Gives the index of that.
    fn finish(&self, walks: &mut Vec<Unfinished>) -> Option<usize> {
        let tables = self.store.tables_in_use().ok()?;
        let waiting =
            |file: ObjectId| self.waiting.iter().position(|it| matches!(it, Build::Table(id, ..) if *id == file));
        while let Some(walk) = walks.last() {
            let walked = walk.snapshot.walk(|file| tables.of(file));
            let lacking = walked.frames.last().map(|frame| frame.object).filter(|&file| tables.of(file).is_none());
            if let Some(index) = lacking.and_then(waiting) {
                return Some(index);
            }
            walks.pop()?.finish(walked);
        }
        None
    }
}
