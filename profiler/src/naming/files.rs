//! Naming offsets in files: what is remembered, what the worker is asked, and what happens when it fails.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};

use super::cache::Caches;
use crate::binaries::debug_files::{self, Finder};
use crate::binaries::image::Names;
use crate::binaries::worker::{Answer, Failure, Question, Worker};
use crate::binaries::{Binary, Identity, Notes};

/// What the answers for all files may take between batches.
const CACHE_BUDGET: usize = 8 << 20;
/// What the answers for one file may take within a batch.
const FILE_BUDGET: usize = 64 << 20;
/// Offsets in one question, which bounds the size of its answer.
pub const CHUNK: usize = 256;
/// Files of split DWARF that the worker may ask for, for each offset. It may have to start anew and ask again.
const SPLIT_FILES_PER_OFFSET: usize = 4;

#[derive(Default)]
pub struct Files {
    known: HashMap<Identity, Known>,
    caches: Caches,
    pub finder: Finder,
    worker: Worker,
    last_id: u64,
}

struct Known {
    /// The number by which the worker knows the file.
    id: u64,
    owners: Vec<Weak<Binary>>,
    depth: Depth,
    /// The build ids of debug files that were still being downloaded when the worker was given this file.
    awaited: HashSet<String>,
}

/// How much of a file is read. Each failure takes it one step down, so no file fails for ever.
#[derive(Clone, Copy, PartialEq)]
enum Depth {
    Dwarf,
    Tables,
    Nothing,
}

impl Files {
    pub fn new(caches: Caches, finder: Finder) -> Self {
        Self { known: HashMap::new(), caches, finder, worker: Worker::default(), last_id: 0 }
    }

    pub fn name(&mut self, binary: &Arc<Binary>, offsets: &[u64], notes: &mut Notes) -> Vec<Names> {
        let file = &binary.identity;
        let known = self.known.entry(file.clone()).or_insert_with(|| {
            self.last_id += 1;
            Known { id: self.last_id, owners: Vec::new(), depth: Depth::Dwarf, awaited: HashSet::new() }
        });
        if !known.owners.iter().any(|owner| owner.as_ptr() == Arc::as_ptr(binary)) {
            known.owners.push(Arc::downgrade(binary));
        }
        let servers = &self.finder.servers;
        let ended: Vec<_> = known.awaited.extract_if(|id| !servers.is_pending(id)).collect();
        if known.depth != Depth::Nothing && ended.iter().any(|id| servers.cached(id).is_some()) {
            // What was found without the debug file is found again with it.
            self.caches.retain(|other| other != file);
            self.worker.forget(known.id);
        }

        let missing = self.caches.missing(file, offsets);
        let (path, depth_before) = (&binary.module.path, known.depth);
        let (mut failure, mut split_files_left) = (None, SPLIT_FILES_PER_OFFSET * missing.len());
        let mut chunks = missing.chunks(CHUNK).peekable();
        while let Some(chunk) = chunks.peek().filter(|_| known.depth != Depth::Nothing) {
            if binary.overwritten() {
                (known.depth, failure) = (Depth::Nothing, Some("it was overwritten while in use".to_owned()));
                break;
            }
            let mut sources = || self.finder.sources(binary, known.depth == Depth::Dwarf, notes);
            let mut answer = self.worker.ask(known.id, &mut sources, Question::Names(chunk.to_vec()), None);
            if let Ok(Answer::Wanted(wanted)) = &answer
                && (1..=split_files_left).contains(&wanted.len())
            {
                split_files_left -= wanted.len();
                let given = wanted.iter().try_for_each(|wanted| {
                    let file = debug_files::split_file(binary, wanted);
                    let question = Question::SplitFile { id: wanted.id, is_attached: file.is_some() };
                    self.worker.ask(known.id, &mut sources, question, file.as_ref()).map(drop)
                });
                let Err(error) = given else { continue };
                answer = Err(error);
            }
            match answer {
                Ok(Answer::Names(_)) if self.caches.bytes(file) > FILE_BUDGET => {
                    (known.depth, failure) = (Depth::Nothing, Some("they take too much memory".to_owned()));
                }
                Ok(Answer::Names(names)) => {
                    self.caches.insert(file, names);
                    chunks.next();
                }
                Err(error @ Failure::Start(_)) => {
                    notes.add(format!("frames in files have no names: {error}"));
                    break;
                }
                Err(error) => {
                    known.depth = if known.depth == Depth::Dwarf { Depth::Tables } else { Depth::Nothing };
                    failure = Some(error.to_string());
                }
                Ok(_) => known.depth = Depth::Nothing,
            }
        }
        match failure.filter(|_| known.depth != depth_before) {
            Some(why) if known.depth == Depth::Tables => {
                notes.add(format!("{path} has no source lines or inlined functions: {why}"));
            }
            Some(why) => notes.add(format!("names could not be read from {path}: {why}")),
            None => {}
        }
        known.awaited.extend(self.finder.take_pending());
        if !known.awaited.is_empty() {
            notes.repeat("debug files are still being downloaded, so some frames lack names or source lines".into());
        }

        let names = self.caches.names(file, offsets);
        if !missing.is_empty() {
            self.caches.shrink(CACHE_BUDGET);
        }
        names
    }

    /// Whether [`Self::name`] has found all that it ever will for these offsets.
    pub fn are_final(&self, binary: &Binary, offsets: &[u64]) -> bool {
        self.known.get(&binary.identity).is_some_and(|known| known.awaited.is_empty())
            && self.caches.missing(&binary.identity, offsets).is_empty()
    }

    /// Asks about the DWARF of a file that [`Self::name`] has been given, along with its files of split DWARF.
    pub fn ask_dwarf(&mut self, binary: &Arc<Binary>, question: Question) -> Option<Answer> {
        let id = self.known.get(&binary.identity).filter(|known| known.depth == Depth::Dwarf)?.id;
        self.worker.ask(id, || self.finder.sources(binary, true, &mut Notes::default()), question, None).ok()
    }

    pub fn forget_names(&mut self) {
        self.worker.end();
        self.caches.retain(|_| false);
    }

    /// Forgets the files that nobody holds any more.
    pub fn sweep(&mut self) {
        self.known.retain(|_, known| {
            known.owners.retain(|owner| owner.strong_count() > 0);
            if known.owners.is_empty() {
                self.worker.forget(known.id);
            }
            !known.owners.is_empty()
        });
        self.caches.retain(|file| self.known.contains_key(file));
        self.worker.reap();
    }

    #[cfg(test)]
    pub fn count(&self) -> usize {
        self.known.len()
    }
}
