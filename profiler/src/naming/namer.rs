//! Naming the intervals of a capture that is still running: each within a time limit, with the names that are ready.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::cache::Caches;
use super::earlier::EarlierFrames;
use super::files::Files;
use super::kernel::{Kernel, KernelName};
use super::reader::{Cutoff, Origin, Reader};
use super::{FileNames, Names, Piece, Symbolizer, stacks};
use crate::binaries::debug_files::Finder;
use crate::binaries::debuginfod::Debuginfod;
use crate::binaries::{Binary, JitProcess, Notes};
use crate::bpf::KernelSymbols;
use crate::profile::Profile;

/// The longest wait for an interval's files to be opened. After one that was in vain, the next is short, so that a
/// file system that stays hung does not delay every interval.
const OPEN_WAIT: Duration = Duration::from_secs(2);
const SHORT_OPEN_WAIT: Duration = Duration::from_millis(20);
/// For the frames of earlier intervals.
const EARLIER_BYTES: usize = 8 << 20;

pub struct Namer {
    reader: Reader,
    caches: Caches,
    earlier: Option<EarlierFrames>,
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
            earlier: None,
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
        self.earlier = None;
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
        let mut earlier = self.earlier.take().unwrap_or_else(|| EarlierFrames::with_room(EARLIER_BYTES));
        let mut profile = stacks::name_after(&mut earlier, interval, self);
        self.earlier.insert(earlier).sweep(since);
        if self.is_incomplete {
            self.incomplete += 1;
            profile
                .note("some frames have no names: their files could not be read in time; values are complete".into());
        }
        Arc::new(profile)
    }
}

impl Names for Namer {
    fn in_file(&mut self, binary: &Arc<Binary>, offsets: &[u64]) -> FileNames {
        let (own_binary, own_offsets) = (binary.clone(), offsets.to_vec());
        let work = move |symbolizer: &mut Symbolizer| symbolizer.in_file(&own_binary, &own_offsets);
        self.reader.ask(Origin::Device(binary.device), offsets.len(), self.deadline, work).unwrap_or_else(|| {
            self.is_incomplete |= !self.caches.missing(&binary.identity, offsets).is_empty();
            FileNames { names: self.caches.names(&binary.identity, offsets), are_final: false }
        })
    }

    fn in_kernel(&mut self, symbols: &KernelSymbols, addresses: &[u64]) -> Vec<Option<KernelName>> {
        self.kernel.name(symbols, addresses, &mut self.notes)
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
        // This is also called while no interval is named, and the frames must go then too.
        self.earlier.iter_mut().for_each(|earlier| earlier.sweep(Instant::now()));
        self.reader.ask(Origin::Caches, 0, Instant::now(), Symbolizer::sweep);
        [self.notes.take(), self.reader.take_notes()].concat()
    }
}
