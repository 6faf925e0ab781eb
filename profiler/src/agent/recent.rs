//! The last minute of the capture, kept for the page at `/`. Stacks get their names only if someone looks.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::capture::{Capture, Unnamed};
use crate::profile::Profile;

const SPAN_NS: u64 = 60_000_000_000;
/// Each request for a profile cuts the capture, and each piece has its own figures for every cgroup.
const MOST_PIECES: usize = 64;
const MOST_CGROUPS: usize = 4096;

pub enum Piece {
    Unnamed(Box<Unnamed>),
    Named(Arc<Profile>),
}

impl Piece {
    fn figures(&self) -> &Profile {
        match self {
            Self::Unnamed(unnamed) => unnamed.figures(),
            Self::Named(profile) => profile,
        }
    }

    fn rows(&self) -> usize {
        match self {
            Self::Unnamed(unnamed) => unnamed.rows(),
            Self::Named(profile) => profile.stacks.len(),
        }
    }
}

/// Consecutive pieces, oldest first.
#[derive(Default)]
pub struct Recent(VecDeque<Piece>);

impl Recent {
    /// Adds the newest piece, and forgets old ones that the span does not need or the limits do not allow.
    pub fn push(&mut self, piece: Piece, most_rows: usize) {
        self.0.push_back(piece);
        while self.0.len() > 1
            && (self.0.len() > MOST_PIECES
                || self.0.iter().skip(1).map(|piece| piece.figures().duration_ns).sum::<u64>() >= SPAN_NS
                || self.0.iter().map(|piece| piece.figures().cgroups.len()).sum::<usize>() > MOST_CGROUPS
                || self.0.iter().map(Piece::rows).sum::<usize>() > most_rows)
        {
            self.0.pop_front();
        }
    }

    pub fn named(&mut self, capture: &mut Capture) -> Vec<Arc<Profile>> {
        let name = |piece| match piece {
            Piece::Unnamed(unnamed) => Arc::new(capture.name(*unnamed)),
            Piece::Named(profile) => profile,
        };
        let named: Vec<_> = self.0.drain(..).map(name).collect();
        self.0.extend(named.iter().cloned().map(Piece::Named));
        named
    }
}
