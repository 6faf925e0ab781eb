//! The eBPF object in the kernel: its maps, and its loaded and attached programs. Nothing is pinned, so it all ends with
//! this process's descriptors.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use anyhow::{Context, Result};

use super::loader::{Linked, Loader, Map};
use super::successors::{Loaded, Successors};
use super::{Needs, Program, sys};

pub struct Object {
    pub(super) loader: Arc<Loader>,
    /// The programs' instructions, which are large, until [`Self::done_loading`].
    code: Option<Linked>,
    programs: HashMap<&'static str, Arc<Loaded>>,
    /// By program. Each stays on its tracepoint while its link is open.
    links: HashMap<&'static str, OwnedFd>,
    to_successors: Option<Sender<Vec<Arc<Loaded>>>>,
    /// As of the last [`Self::has_skipped_syscalls`].
    skipped_syscalls: u64,
}

impl Object {
    /// Makes the maps, with the sizes and settings of `needs`. `other` replaces the built-in object.
    pub(super) fn new(needs: &Needs, other: Option<&Path>) -> Result<Self> {
        Loader::new(needs, other).map(Self::from_loader)
    }

    pub(super) fn from_loader((loader, code): (Loader, Linked)) -> Self {
        Self {
            loader: Arc::new(loader),
            code: Some(code),
            programs: HashMap::new(),
            links: HashMap::new(),
            to_successors: None,
            skipped_syscalls: 0,
        }
    }

    pub fn map(&self, name: &str) -> Result<&Map> {
        self.loader.map(name)
    }

    /// A program that has been loaded.
    pub fn program(&self, name: &str) -> Result<BorrowedFd<'_>> {
        Ok(self.programs.get(name).with_context(|| format!("the program {name} is not loaded"))?.fd.as_fd())
    }

    /// Has the verifier check `programs` side by side. Then attaches, in order, those that name a tracepoint.
    pub fn load(&mut self, programs: &[Program]) -> Result<()> {
        let (loader, code) = (&self.loader, self.code.as_ref().context("programs are loaded only at the start")?);
        let mut seen: HashSet<_> = self.programs.keys().copied().collect();
        let new = programs.iter().filter(|program| seen.insert(program.name));
        let all = std::thread::scope(|scope| {
            let spawn = |program| std::thread::Builder::new().spawn_scoped(scope, move || loader.verify(code, program));
            let threads = new.map(spawn).collect::<Result<Vec<_>, _>>().context("cannot start a thread")?;
            threads.into_iter().map(|thread| thread.join().expect("loading panicked")).collect::<Result<Vec<_>>>()
        })?;
        for loaded in all {
            self.links.extend(attach(&loaded)?);
            self.programs.insert(loaded.program.name, Arc::new(loaded));
        }
        Ok(())
    }

    /// Takes the programs that [pause](Needs::pausing_tracepoint) off their tracepoints, so that no task pays for them.
    pub fn pause(&mut self) {
        self.links.retain(|name, _| !self.programs[name].program.pauses);
    }

    /// Undoes [`Self::pause`].
    pub fn resume(&mut self) -> Result<()> {
        for loaded in self.programs.values() {
            if !self.links.contains_key(loaded.program.name) {
                self.links.extend(attach(loaded)?);
            }
        }
        Ok(())
    }

    /// Whether the kernel has skipped a program at the beginning or the end of a system call since this was last asked.
    ///
    /// Recent kernels can preempt those programs. Until the task that was in one runs again, the other tasks on its CPU skip it.
    pub fn has_skipped_syscalls(&mut self) -> bool {
        let at_syscalls =
            self.programs.values().filter(|it| matches!(it.program.tracepoint, Some("sys_enter" | "sys_exit")));
        let skipped =
            at_syscalls.flat_map(|it| sys::program_info(it.fd.as_fd())).map(|info| info.recursion_misses).sum();
        std::mem::replace(&mut self.skipped_syscalls, skipped) < skipped
    }

    /// The means to add functions to the programs that will have been loaded by [`Self::done_loading`].
    pub fn successors(&mut self) -> Successors {
        let (sender, coming) = mpsc::channel();
        self.to_successors = Some(sender);
        Successors { loader: self.loader.clone(), coming, programs: None, added: Vec::new() }
    }

    pub fn done_loading(&mut self) {
        self.code = None;
        if let Some(sender) = self.to_successors.take() {
            let _ = sender.send(self.programs.values().cloned().collect());
        }
    }
}

/// Gives the program's name and its link, if it names a tracepoint.
fn attach(Loaded { program, fd, .. }: &Loaded) -> Result<Option<(&'static str, OwnedFd)>> {
    let Some(tracepoint) = program.tracepoint else { return Ok(None) };
    let link = sys::attach(fd.as_fd(), program.is_raw.then_some(tracepoint));
    Ok(Some((program.name, link.with_context(|| format!("cannot attach to the tracepoint {tracepoint}"))?)))
}
