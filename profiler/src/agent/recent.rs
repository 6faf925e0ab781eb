//! The last minute of the capture, kept for the page at `/`. Stacks get their names only if someone looks.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use crate::capture::Tuning;
use crate::naming::Piece;
use crate::profile::Profile;

const SPAN_NS: u64 = 60_000_000_000;
/// Short pieces are joined up to this length, and up to this size of their stacks.
const JOINED_NS: u64 = 16_000_000_000;
const JOINED_BYTES: usize = 8 << 20;
/// Each request for a profile cuts the capture, and each piece has its own figures for every cgroup.
const MOST_PIECES: usize = 64;
const MOST_CGROUPS: usize = 4096;
const MOST_CGROUP_CELLS: usize = 1 << 20;

/// Shared by the pieces of one interval. When that has ended it gets its start, by which its file is named.
pub type IntervalStart = Arc<OnceLock<u64>>;

pub struct Named {
    pub profile: Arc<Profile>,
    pub interval: IntervalStart,
}

/// What the agent has in memory at one moment.
pub struct Snapshot {
    /// The last minute, oldest first.
    pub pieces: Vec<Named>,
    /// The open interval so far, if it reaches further back than the pieces.
    pub open_interval: Option<Named>,
}

impl Snapshot {
    /// All that it has, with no time in it twice.
    pub fn longest(&self) -> impl Iterator<Item = &Named> {
        self.pieces.iter().filter(|_| self.open_interval.is_none()).chain(&self.open_interval)
    }
}

struct Kept {
    piece: Piece,
    interval: IntervalStart,
    stack_bytes: usize,
}

/// Consecutive pieces, oldest first.
#[derive(Default)]
pub struct Recent(VecDeque<Kept>);

impl Recent {
    /// Forgets the old pieces that the span will not need or the limits not allow, once `next` has been pushed. Doing so
    /// before `next` is named lets its names use their memory.
    pub fn make_room(&mut self, next: &Piece, stack_bytes: usize, limits: &Tuning) {
        loop {
            let pieces = || self.0.iter().map(|kept| &kept.piece).chain([next]);
            let is_too_much = pieces().count() > MOST_PIECES
                || pieces().skip(1).map(|piece| piece.figures().duration_ns).sum::<u64>() >= SPAN_NS
                || pieces().map(|piece| piece.figures().cgroups.len()).sum::<usize>() > MOST_CGROUPS
                || pieces().map(|piece| piece.figures().cgroup_cells()).sum::<usize>() > MOST_CGROUP_CELLS
                || pieces().map(Piece::rows).sum::<usize>() > limits.max_stacks
                || self.0.iter().map(|kept| kept.stack_bytes).sum::<usize>() + stack_bytes > limits.stack_bytes;
            if !is_too_much || self.0.pop_front().is_none() {
                return;
            }
        }
    }

    pub fn push(&mut self, piece: Piece, interval: IntervalStart, stack_bytes: usize) {
        self.0.push_back(Kept { piece, interval, stack_bytes });
    }

    /// All pieces as `name` gives them. They are kept that way, so none is named twice.
    pub fn named(&mut self, mut name: impl FnMut(Piece) -> Arc<Profile>) -> Vec<Named> {
        let mut named = Vec::<(Named, usize)>::new();
        for Kept { piece, interval, stack_bytes } in std::mem::take(&mut self.0) {
            let profile = name(piece);
            match named.last_mut() {
                // A live page cuts a piece at each request, and so would crowd out the older ones.
                Some((last, bytes))
                    if Arc::ptr_eq(&last.interval, &interval)
                        && last.profile.duration_ns + profile.duration_ns <= JOINED_NS
                        && *bytes + stack_bytes <= JOINED_BYTES =>
                {
                    Arc::make_mut(&mut last.profile).merge(&profile);
                    *bytes += stack_bytes;
                }
                _ => named.push((Named { profile, interval }, stack_bytes)),
            }
        }
        for &(Named { ref profile, ref interval }, stack_bytes) in &named {
            self.0.push_back(Kept { piece: Piece::Named(profile.clone()), interval: interval.clone(), stack_bytes });
        }
        named.into_iter().map(|(piece, _)| piece).collect()
    }
}
