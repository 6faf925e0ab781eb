//! The thread that opens the files of a target's processes while those are within reach.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use indexmap::IndexMap;
use profiler_common::frame::ObjectId;
use rustix::fs::{AtFlags, CWD, StatxFlags};

use super::files::{Build, Code, Found, Job, MOST_FILES, Until};
use super::kept::{KEPT_FOR, Kept, Ticket};
use crate::binaries::{Binary, JitProcess, held, summary};
use crate::bpf::{Identifier, KnownSet, VDSO};
use crate::descriptors;
use crate::runtimes::{Chosen, Loaded, SourceFiles};
use crate::scope::{Root, open_mapped, process};

/// After a new program's exec, its libraries are looked for at these times.
const RESCANS_MS: [u64; 3] = [2, 20, 200];
const ATTEMPTS: u32 = 8;

pub struct Opener {
    identifier: Identifier,
    known: KnownSet,
    runtimes: Chosen,
    builds: SyncSender<Build>,
    note: SyncSender<String>,
    /// By the kernel side's id.
    files: HashMap<ObjectId, Weak<Binary>>,
    /// By mount and inode, the latest last.
    roots: IndexMap<(u64, u64), Weak<Root>>,
    /// The ids of `kept` files, by their inodes as `/proc` spells them.
    scanned: HashMap<Vec<u8>, ObjectId>,
    kept: Kept<Arc<Binary>>,
    rescans: BTreeSet<(Instant, u32)>,
    sources: SourceFiles,
}

impl Opener {
    pub fn new(
        identifier: Identifier,
        known: KnownSet,
        runtimes: Chosen,
        builds: SyncSender<Build>,
        note: SyncSender<String>,
    ) -> Self {
        let (files, roots, scanned, kept, rescans, sources) = Default::default();
        Self { identifier, known, runtimes, builds, note, files, roots, scanned, kept, rescans, sources }
    }

    pub fn run(mut self, vdso: &Code, jobs: &Receiver<Job>) {
        held::close_on_this_thread();
        if let Some(binary) = Binary::vdso().map(Arc::new) {
            let _ = self.builds.send(Build::Table(ObjectId::VDSO, Arc::downgrade(&binary), Ticket::default()));
            let _ = vdso.found.set(Found::File(binary));
        }
        loop {
            let idle = if summary::reap() { summary::IDLE } else { KEPT_FOR };
            let next = self.rescans.first().map_or(idle, |(due, _)| due.saturating_duration_since(Instant::now()));
            match jobs.recv_timeout(next) {
                Ok(job) => self.work(job),
                Err(RecvTimeoutError::Timeout) => {
                    self.rescans.pop_first().into_iter().for_each(|(_, pid)| _ = self.scan(pid))
                }
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if self.kept.expire(Instant::now()) {
                self.scanned.clear();
                self.files.retain(|_, binary| binary.strong_count() > 0);
            }
        }
    }

    fn work(&mut self, job: Job) {
        match job {
            Job::Met { id, code, pid, addresses } => {
                let is_generated = addresses.is_none() || code.path.get().is_none();
                let found = match addresses.zip(code.path.get()) {
                    Some((addresses, path)) => {
                        let binary = self.find(id, pid, &addresses, path);
                        let file = binary.as_ref().map(Arc::downgrade).unwrap_or_default();
                        let _ = self.builds.try_send(Build::Table(id, file, Ticket::default()));
                        binary.map(Found::File)
                    }
                    None => {
                        if !self.scan(pid) {
                            let _ = self.builds.try_send(Build::Process(pid, None));
                        }
                        self.generated(pid).map(Found::Generated)
                    }
                };
                match found {
                    Some(found) => drop(code.found.set(found)),
                    // The next process to run it may last longer.
                    None if code.attempts.fetch_add(1, Relaxed) < ATTEMPTS => self.known.forget(id.0),
                    None => {}
                }
                if self.rescans.len() < 256 && self.rescans.iter().all(|&(_, waiting)| waiting != pid) {
                    if !is_generated {
                        self.scan(pid);
                    }
                    self.rescans.extend(RESCANS_MS.map(|ms| (Instant::now() + Duration::from_millis(ms), pid)));
                }
            }
            Job::Source { runtime, code, pid, path } => {
                if let (Some(Found::Described(bytes)), Some(root)) = (code.found.get(), self.root_of(pid)) {
                    self.sources.supplement(runtime, &root, &path, bytes).map(|text| code.supplement.set(text));
                }
            }
            Job::Constants { code, file, places } => {
                let Some(binary) = self.files.get(&file).and_then(Weak::upgrade) else { return };
                let read = |place: Range<u64>| {
                    let mut bytes = vec![0; (place.end - place.start) as usize];
                    binary.file().read_exact_at(&mut bytes, place.start).ok()?;
                    Some(String::from_utf8_lossy(&bytes).replace('\0', "") + "\0")
                };
                places.into_iter().map(read).collect::<Option<String>>().map(|text| code.supplement.set(text));
            }
            Job::Layout(pid, library) => drop(self.builds.try_send(Build::Process(pid, Some(library)))),
            Job::Processes(pids) => pids.into_iter().for_each(|pid| _ = self.scan(pid)),
            Job::Program(path) => {
                // A version manager puts a script in the runtime's place, which leaves only the name to go by.
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                let name = name.trim_end_matches(|it: char| it.is_ascii_digit() || it == '.');
                let named = self.runtimes.iter().filter(|runtime| runtime.name() == name);
                named.for_each(|runtime| _ = self.builds.try_send(Build::Runtime(runtime.kind())));
                let root = self.root_of(std::process::id());
                let Ok(program) = process::interpreter_of(&path).unwrap_or(path).canonicalize() else { return };
                let libraries = self.runtimes.iter().flat_map(|runtime| runtime.files_of(&program));
                for path in libraries.filter_map(|path| path.canonicalize().ok()).chain([program.clone()]) {
                    Root::host().open(&path).ok().and_then(|file| self.adopt(file, &path, root.clone(), None));
                }
            }
            Job::Finish(walks) => drop(self.builds.try_send(Build::Finish(walks))),
            Job::Wait { until: Until::FilesAreOpen, .. } => {}
            Job::Wait { done, until } => drop(self.builds.try_send(Build::Wait(done, until))),
        }
    }

    fn root_of(&mut self, pid: u32) -> Option<Arc<Root>> {
        let stat = rustix::fs::statx(
            CWD,
            format!("/proc/{pid}/root"),
            AtFlags::STATX_DONT_SYNC,
            StatxFlags::INO | StatxFlags::MNT_ID,
        )
        .ok()?;
        let key = (stat.stx_mnt_id, stat.stx_ino);
        let known = self.roots.shift_remove(&key).and_then(|root| root.upgrade());
        let root = known.or_else(|| Root::of_process(pid).ok().map(Arc::new))?;
        self.roots.retain(|_, root| root.strong_count() > 0);
        self.roots.insert(key, Arc::downgrade(&root));
        Some(root)
    }

    fn generated(&mut self, pid: u32) -> Option<JitProcess> {
        // Its own root, since a container may have mounted its `/tmp` since another process's was opened.
        let root = Root::of_process(pid).ok().filter(|_| self.has_room(true))?;
        Some(JitProcess::new(Arc::new(root), process::inner_pid(pid)?, process::start_ns(pid)?))
    }

    /// Whether more can be kept open. For code that a sample has met, the files that none has met yet make room.
    fn has_room(&mut self, is_met: bool) -> bool {
        let lacking = |files: &HashMap<_, _>| match files.len() {
            MOST_FILES.. => Some(format!("over {MOST_FILES} files are running")),
            _ => (!descriptors::has_room()).then(descriptors::shortage),
        };
        if is_met && lacking(&self.files).is_some() {
            self.kept = Kept::default();
            self.files.retain(|_, binary| binary.strong_count() > 0);
        }
        let Some(reason) = lacking(&self.files) else { return true };
        if is_met {
            let _ = self.note.try_send(format!("{reason}, so code in further files has no names"));
        }
        false
    }

    /// The file known as `id`. If its process has gone, it is looked for under the roots of others. Only the very same
    /// inode is accepted.
    fn find(&mut self, id: ObjectId, pid: u32, addresses: &Range<u64>, path: &Path) -> Option<Arc<Binary>> {
        if let Some(binary) = self.files.get(&id).and_then(Weak::upgrade) {
            return Some(binary);
        }
        if !self.has_room(true) {
            return None;
        }
        if path == Path::new(VDSO) {
            return Binary::vdso_of(pid, addresses).map(|vdso| self.keep(id, vdso));
        }
        let own = self.root_of(pid);
        if let Some((_, binary)) =
            open_mapped(pid, addresses).and_then(|file| self.adopt(file, path, own.clone(), Some(id)))
        {
            return Some(binary);
        }
        let ours = self.root_of(std::process::id());
        let recent: Vec<_> = self.roots.values().rev().filter_map(Weak::upgrade).take(32).collect();
        own.into_iter()
            .chain(ours)
            .chain(recent)
            .find_map(|root| self.adopt(root.open(path).ok()?, path, Some(root), Some(id)))
            .map(|(_, binary)| binary)
    }

    /// Gets ready for all that a process maps. Says whether that process needs a layout of its own.
    fn scan(&mut self, pid: u32) -> bool {
        let (mut root, mut library, mut largest) = (None, None, 0);
        for mapping in process::code_mappings(pid).into_iter().take(1024) {
            let is_own_program =
                pid == std::process::id() && std::env::current_exe().is_ok_and(|own| own == mapping.path);
            if !is_own_program && self.scanned.len() < 4 * MOST_FILES && !self.scanned.contains_key(&mapping.inode) {
                if !self.has_room(false) {
                    break;
                }
                root = root.or_else(|| self.root_of(pid));
                let file = open_mapped(pid, &mapping.addresses).or_else(|| root.as_ref()?.open(&mapping.path).ok());
                let adopted = file.and_then(|file| self.adopt(file, &mapping.path, root.clone(), None));
                self.scanned.extend(adopted.map(|(id, _)| (mapping.inode.clone(), id)));
            }
            let name = mapping.path.file_name().unwrap_or_default().to_string_lossy();
            // A small program that only starts the runtime's library may have such a name too.
            let len = mapping.addresses.end - mapping.addresses.start;
            if len > largest && self.runtimes.iter().any(|runtime| runtime.generates_code(&name)) {
                largest = len;
                library = self.scanned.get(&mapping.inode).map(|&file| Loaded { file, bias: mapping.bias() });
            }
        }
        library.inspect(|_| _ = self.builds.try_send(Build::Process(pid, library))).is_some()
    }

    /// Takes `file` into use, unless it is not the `expected` one.
    fn adopt(
        &mut self,
        file: File,
        path: &Path,
        root: Option<Arc<Root>>,
        expected: Option<ObjectId>,
    ) -> Option<(ObjectId, Arc<Binary>)> {
        let id = self.identifier.identify(&file).filter(|&id| expected.is_none_or(|expected| id == expected))?;
        if let Some(binary) = self.files.get(&id).and_then(Weak::upgrade) {
            return Some((id, binary));
        }
        Some((id, self.keep(id, Binary::new(file, path.to_string_lossy().into(), root))))
    }

    fn keep(&mut self, id: ObjectId, binary: Binary) -> Arc<Binary> {
        let binary = Arc::new(binary);
        self.files.insert(id, Arc::downgrade(&binary));
        let ticket = self.kept.add(binary.clone(), Instant::now());
        let _ = self.builds.try_send(Build::Table(id, Arc::downgrade(&binary), ticket));
        binary
    }
}
