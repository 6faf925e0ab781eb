//! The naming thread. It takes the pieces of the capture in order, names those that somebody wants, and adds them up
//! for the exports, for the clients that wait, and for the page.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use tokio::sync::oneshot;

use super::export::Export;
use super::metrics::Status;
use super::recent::{IntervalStart, Named, Recent, Snapshot};
use super::{Told, lock};
use crate::capture::Tuning;
use crate::naming::queue::{Item, Receiver};
use crate::naming::{Namer, Names, Piece};
use crate::profile::{BoundedSum, Profile};

/// What happens at the end of a piece.
#[derive(Default)]
pub struct Cut {
    /// The clients whose time is up by this moment get their profiles.
    pub answers_until: Option<Instant>,
    pub ends_interval: bool,
    /// A client whose profile begins here.
    pub begins: Option<Client>,
    /// A client that wants the last minute.
    pub page: Option<oneshot::Sender<Snapshot>>,
    /// What the overhead budget has to say about the piece.
    pub notes: Vec<String>,
    /// Nothing is to be kept that the agent can do without.
    pub is_over_memory: bool,
}

/// A client that waits for its profile.
pub struct Client {
    /// The capture thread has a weak reference, by which it sees whether the cut at that time is still wanted.
    pub until: Arc<Instant>,
    pub reply: oneshot::Sender<Profile>,
}

struct Watcher {
    client: Client,
    sum: BoundedSum,
}

/// Most intervals are one piece, which then needs no copy.
#[derive(Clone, Default)]
enum Interval {
    #[default]
    Empty,
    Piece(Arc<Profile>),
    Sum(Box<BoundedSum>),
}

impl Interval {
    fn add(&mut self, piece: &Arc<Profile>, most_bytes: usize) {
        match self {
            Self::Empty => *self = Self::Piece(piece.clone()),
            Self::Piece(first) => {
                let mut sum = Box::<BoundedSum>::default();
                sum.add(first, most_bytes);
                *self = Self::Sum(sum);
                self.add(piece, most_bytes);
            }
            Self::Sum(sum) => {
                sum.follow_clock(piece);
                sum.add(piece, most_bytes);
            }
        }
    }

    fn duration_ns(&self) -> u64 {
        match self {
            Self::Empty => 0,
            Self::Piece(piece) => piece.duration_ns,
            Self::Sum(sum) => sum.duration_ns(),
        }
    }

    fn finish(self) -> Option<Arc<Profile>> {
        match self {
            Self::Empty => None,
            Self::Piece(piece) => Some(piece),
            Self::Sum(sum) => Some(Arc::new(sum.finish())),
        }
    }
}

pub struct Profiles {
    namer: Namer,
    limits: Tuning,
    status: Arc<Mutex<Status>>,
    told: Arc<Told>,
    exports: Vec<Arc<Export>>,
    /// This interval's pieces so far, if there are exports.
    interval: Interval,
    interval_start: IntervalStart,
    watchers: Vec<Watcher>,
    recent: Recent,
}

impl Profiles {
    pub fn new(
        namer: Namer,
        limits: Tuning,
        status: Arc<Mutex<Status>>,
        told: Arc<Told>,
        exports: Vec<Arc<Export>>,
    ) -> Self {
        let (interval, interval_start, watchers, recent) = Default::default();
        Self { namer, limits, status, told, exports, interval, interval_start, watchers, recent }
    }

    /// Works until the capture has ended. Clients that still wait then get what there is.
    pub fn run(mut self, pieces: Receiver<Piece, Cut>) {
        for Item { load: piece, tag: cut, size, queued } in pieces {
            if cut.is_over_memory && cut.ends_interval {
                self.recent = Recent::default();
            }
            self.recent.make_room(&piece, size.stacks, &self.limits);
            let piece = self.add(piece, queued, cut.notes);
            self.recent.push(piece, self.interval_start.clone(), size.stacks);
            // What a large piece has freed goes back before its profiles are encoded, while the next is filling up.
            if size.stacks > self.limits.stack_bytes / 4 {
                crate::heap::trim();
            }
            let is_due = |watcher: &mut Watcher| cut.answers_until.is_some_and(|now| *watcher.client.until <= now);
            self.watchers.extract_if(.., is_due).for_each(Watcher::answer);
            self.watchers.extend(cut.begins.map(|client| Watcher { client, sum: BoundedSum::default() }));
            if let Some(reply) = cut.page.filter(|reply| !reply.is_closed()) {
                let _ = reply.send(self.snapshot(queued));
            }
            lock(&self.status).incompletely_named = self.namer.incomplete;
            if cut.ends_interval {
                let start = std::mem::take(&mut self.interval_start);
                if let Some(interval) = std::mem::take(&mut self.interval).finish() {
                    let _ = start.set(interval.start_ns);
                    self.exports.iter().for_each(|export| export.offer(&interval));
                }
                if cut.is_over_memory {
                    self.namer.forget_names();
                }
                crate::heap::trim();
                crate::heap::release_start_up_code();
            }
        }
        self.watchers.into_iter().for_each(Watcher::answer);
    }

    fn snapshot(&mut self, queued: Instant) -> Snapshot {
        let pieces = self.recent.named(|piece| self.namer.name(piece, queued));
        let is_longer = self.interval.duration_ns() > pieces.iter().map(|piece| piece.profile.duration_ns).sum();
        let profile = is_longer.then(|| self.interval.clone().finish()).flatten();
        Snapshot {
            pieces,
            open_interval: profile.map(|profile| Named { profile, interval: self.interval_start.clone() }),
        }
    }

    /// Adds `piece` to the sums of all who want it, and gives it back, named if anyone did.
    fn add(&mut self, piece: Piece, queued: Instant, notes: Vec<String>) -> Piece {
        self.watchers.retain(|watcher| !watcher.client.reply.is_closed());
        if self.exports.is_empty() && self.watchers.is_empty() {
            // This also lets go of what earlier naming kept for files that are gone.
            self.told.tell(self.namer.take_notes());
            return piece;
        }
        let mut profile = self.namer.name(piece, queued);
        self.told.tell(profile.notes.iter().cloned());
        notes.into_iter().for_each(|note| Arc::make_mut(&mut profile).note(note));
        // Named stacks take about half of what they were allowed. The clients that wait share theirs.
        let (named_bytes, clients) = (self.limits.stack_bytes / 2, self.watchers.len());
        self.watchers.iter_mut().for_each(|watcher| watcher.sum.add(&profile, named_bytes / clients));
        if !self.exports.is_empty() {
            self.interval.add(&profile, named_bytes);
        }
        Piece::Named(profile)
    }
}

impl Watcher {
    fn answer(self) {
        let _ = self.client.reply.send(self.sum.finish());
    }
}
