//! From sites to uprobe events, which have the eBPF program run there.

use std::collections::HashSet;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use profiler_common::probe::{Site, site_key};

use super::files::{Files, Placed};
use super::finder::{Finder, Found};
use super::tracefs::Definitions;
use super::watch::Watched;
use crate::bpf::{self, HashMap, Identifier, Kernel};
use crate::perf::tracepoint_on;

struct Event {
    id: u64,
    #[expect(dead_code, reason = "the program stays attached while this is open")]
    link: OwnedFd,
}

pub struct Events<F> {
    finder: F,
    /// The breakpoints go into every process.
    pub is_whole_host: bool,
    program: OwnedFd,
    /// What the program does at each probed instruction.
    sites: HashMap<u64, Site>,
    /// How many events have been defined, or failed to be.
    numbered: u64,
    // The events end first. Only then may a file be written to, and a definition be removed.
    events: Vec<Event>,
    files: Files,
    definitions: Definitions,
}

impl<F: Finder> Events<F> {
    pub fn new(kernel: &Kernel, finder: F, is_whole_host: bool, watched: Watched) -> Result<Self> {
        Ok(Self {
            finder,
            is_whole_host,
            files: Files::new(Identifier::new(kernel)?, watched),
            program: kernel.object.program(F::PROGRAM)?.try_clone_to_owned()?,
            sites: HashMap::open(&kernel.object, "SITES")?,
            numbered: 0,
            events: Vec::new(),
            definitions: Definitions::new()?,
        })
    }

    /// The ids by which perf knows the events.
    pub fn ids(&self) -> Vec<u64> {
        self.events.iter().map(|event| event.id).collect()
    }

    /// Probes what is found in the files of `pids` or of the `command`, and gives what a reader of the figures should know.
    pub fn add_first_files(&mut self, pids: &[u32], command: &[PathBuf]) -> Result<Vec<String>> {
        let (placed, notes) = self.finder.first(&mut self.files, pids, command)?;
        self.add(placed).map(|()| notes)
    }

    /// Probes what is found in the files of `pid` that are new. It gives a note for each.
    pub fn add_later_files(&mut self, pid: u32, has_joined: bool) -> Vec<String> {
        let mut all = Vec::new();
        for Found { placed, if_late, if_failed, notes } in self.finder.later(&mut self.files, pid, has_joined) {
            let is_new = placed.as_ref().is_ok_and(|placed| !placed.is_empty());
            all.extend(notes);
            all.extend(match placed.and_then(|placed| self.add(placed)) {
                Ok(()) => is_new.then_some(if_late),
                Err(error) => Some(format!("{if_failed}: {error:#}")),
            });
        }
        all
    }

    pub fn has_changed_files(&self) -> bool {
        self.files.have_changed()
    }

    /// Replaces all events by ones without the files that have a writer. Their other perf events must be closed.
    pub fn drop_changed_files(&mut self) -> Result<()> {
        self.events.clear();
        let kept = self.files.forget_changed();
        self.definitions.remove_unused()?;
        self.sites.take(|_| true)?;
        self.add(kept)
    }

    /// Makes as few events as the keys of the sites allow, which is nearly always one.
    fn add(&mut self, mut placed: Vec<Placed>) -> Result<()> {
        while !placed.is_empty() {
            let (number, mut keys) = (self.numbered, HashSet::new());
            self.numbered += 1;
            let now: Vec<_> = placed.extract_if(.., |placed| keys.insert(site_key(number, placed.offset))).collect();
            now.iter()
                .try_for_each(|placed| self.sites.insert(site_key(number, placed.offset), placed.site))
                .context("there is no room for more probes")?;
            let places: Vec<_> = now.iter().map(|placed| (&*placed.file, placed.offset)).collect();
            let (id, event) = self.definitions.add(number, &places, |id| open_first(id, &now, self.is_whole_host))?;
            let link = bpf::link(self.program.as_fd(), event.as_fd(), number).context("cannot attach to a uprobe")?;
            self.events.push(Event { id, link });
        }
        Ok(())
    }
}

/// Opens the perf event that the program is linked to: one for all processes, or else for a thread that ends at once,
/// and so for none.
///
/// The kernel checks an instruction only when it sets the breakpoint, and in a process that starts later it fails
/// without a word. So the files are mapped here meanwhile, which has it check them all now.
fn open_first(id: u64, placed: &[Placed], is_whole_host: bool) -> Result<OwnedFd> {
    let files = placed.chunk_by(|a, b| Arc::ptr_eq(&a.file, &b.file)).map(|sites| &*sites[0].file);
    // SAFETY: the mappings are never read.
    let mapped = files.map(|file| unsafe { memmap2::MmapOptions::new().map_copy_read_only(file) });
    let _mapped = mapped.collect::<Result<Vec<_>, _>>().context("cannot map the file")?;
    let this_thread = || Some(rustix::thread::gettid().as_raw_pid() as u32);
    let open = || tracepoint_on(id, this_thread().filter(|_| !is_whole_host));
    let event = std::thread::scope(|scope| scope.spawn(open).join()).map_err(|_| anyhow!("a thread crashed"))?;
    let event = event.context("the kernel refuses a breakpoint at its first instruction or at one of its exits")?;
    // The kernel takes breakpoints out of this process again when it next closes an event of it.
    drop(tracepoint_on(id, this_thread()));
    Ok(event)
}
