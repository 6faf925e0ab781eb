//! Naming the intervals of a capture that is still running: each within a time limit, with the names that are ready.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::cache::Caches;
use super::files::Files;
use super::kernel::Kernel;
use super::reader::{Cutoff, Origin, Reader};
use super::{Names, Piece, Symbolizer, stacks};
use crate::binaries::debug_files::Finder;
use crate::binaries::debuginfod::Debuginfod;
use crate::binaries::{Binary, JitProcess, Notes, image};
use crate::profile::Profile;

/// The longest wait for an interval's files to be opened. After one that was in vain, the next is short, so that a
/// file system that stays hung does not delay every interval.
const OPEN_WAIT: Duration = Duration::from_secs(2);
const SHORT_OPEN_WAIT: Duration = Duration::from_millis(20);

pub struct Namer {
    reader: Reader,
    caches: Caches,
    /// The kernel's names come from no target's file, so this thread reads them itself.
    kernel: Kernel,
    notes: Notes,
    patience: Duration,
    open_wait: Duration,
    /// For the interval that is being named: until when it waits, and whether it has had to go without a name.
    deadline: Instant,
    is_incomplete: bool,
    /// How many intervals had to go without.
    pub incomplete: u64,
}

impl Namer {
    /// An interval waits for names for at most `patience`.
    pub fn start(patience: Duration) -> Result<Self> {
        let (caches, servers) = (Caches::default(), Debuginfod::from_environment().in_background());
        let shared = caches.clone();
        let symbolizer = move || Symbolizer {
            files: Files::new(shared.clone(), Finder::new(servers.clone())),
            ..Default::default()
        };
        Ok(Self {
            reader: Reader::start(patience, symbolizer)?,
            caches,
            kernel: Kernel::default(),
            notes: Notes::default(),
            patience,
            open_wait: OPEN_WAIT,
            deadline: Instant::now(),
            is_incomplete: false,
            incomplete: 0,
        })
    }

    pub fn cutoff(&self) -> Cutoff {
        self.reader.cutoff()
    }

    /// Frees what has been read from files, and ends the child that holds their tables.
    pub fn forget_names(&mut self) {
        let forget = |symbolizer: &mut Symbolizer| symbolizer.files.forget_names();
        self.reader.ask(Origin::Caches, 0, Instant::now() + SHORT_OPEN_WAIT, forget);
    }

    /// The profile of `piece`. The time limit runs from `since`, which is when it was queued or asked for, so the
    /// delays of consecutive pieces do not add up.
    pub fn name(&mut self, piece: Piece, since: Instant) -> Arc<Profile> {
        let mut interval = match piece {
            Piece::Raw(interval) => *interval,
            Piece::Named(profile) => return profile,
        };
        self.deadline = since + self.patience;
        let wait = (since + self.open_wait).saturating_duration_since(Instant::now()).max(SHORT_OPEN_WAIT);
        let are_open = interval.files_opened.take().is_none_or(|files| files.wait(wait));
        self.open_wait = if are_open { OPEN_WAIT } else { SHORT_OPEN_WAIT };
        self.is_incomplete = !are_open && interval.stacks.code.values().any(|code| code.found.get().is_none());
        let mut profile = stacks::name(interval, self);
        if self.is_incomplete {
            self.incomplete += 1;
            profile
                .note("some frames have no names: their files could not be read in time; values are complete".into());
        }
        Arc::new(profile)
    }
}

impl Names for Namer {
    fn name_file(&mut self, binary: &Arc<Binary>, offsets: &[u64]) -> Vec<image::Names> {
        let (own_binary, own_offsets) = (binary.clone(), offsets.to_vec());
        let work = move |symbolizer: &mut Symbolizer| symbolizer.name_file(&own_binary, &own_offsets);
        self.reader.ask(Origin::Device(binary.device), offsets.len(), self.deadline, work).unwrap_or_else(|| {
            self.is_incomplete |= !self.caches.missing(&binary.identity, offsets).is_empty();
            self.caches.names(&binary.identity, offsets)
        })
    }

    fn name_kernel(&mut self, addresses: &[u64]) -> Vec<Option<Arc<str>>> {
        let began = Instant::now();
        let names = self.kernel.name(addresses, &mut self.notes);
        // The first reading of kallsyms is slow on a slow machine, and must not use up the files' time.
        self.deadline += began.elapsed();
        names
    }

    fn name_generated(&mut self, process: &JitProcess, addresses: &[u64]) -> Vec<Option<Arc<str>>> {
        let origin = Origin::PerfMap { start_ns: process.start_ns };
        let (process, own_addresses) = (process.clone(), addresses.to_vec());
        let work = move |symbolizer: &mut Symbolizer| symbolizer.name_generated(&process, &own_addresses);
        let names = self.reader.ask(origin, addresses.len(), self.deadline, work);
        self.is_incomplete |= names.is_none();
        names.unwrap_or_else(|| vec![None; addresses.len()])
    }

    fn take_notes(&mut self) -> Vec<String> {
        self.reader.ask(Origin::Caches, 0, Instant::now(), Symbolizer::sweep);
        [self.notes.take(), self.reader.take_notes()].concat()
    }
}
