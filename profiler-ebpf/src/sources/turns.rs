//! Sharing a wait among the cgroups that had a CPU or a device meanwhile.

use profiler_common::tables::{TURNS, Turn, Turns, kind};

use crate::kernel::sys::{self, Loop};
use crate::tables::{maps, sums};

/// The turn that ended `back` turns before the latest.
#[inline(always)]
pub fn earlier(turns: &mut Turns, back: u64) -> &mut Turn {
    &mut turns.all[sys::opaque(turns.count.wrapping_sub(back)) as usize % TURNS]
}

#[inline(always)]
pub fn add(turns: &mut Turns, turn: Turn) {
    turns.count += 1;
    *earlier(turns, 0) = turn;
}

/// A wait that has just ended. The waiter's own cgroup gets no row: its share is what is left of the histogram's sum.
pub struct Blame<'a> {
    pub turns: &'a mut Turns,
    /// The turn at hand, which at first is the one that is not yet among `turns`.
    pub turn: &'a mut Turn,
    /// Takes the time for which nobody had a turn.
    pub idle_ns: &'a mut u64,
    pub since: u64,
    pub waiter: u64,
    pub source: u8,
}

impl Blame<'_> {
    /// Shares the wait among the turns that it overlaps, latest first.
    #[inline(always)]
    pub fn share(&mut self) {
        self.repeat(TURNS as u32 + 1);
    }
}

impl Loop for Blame<'_> {
    #[inline(always)]
    fn round(&mut self, back: u32) -> bool {
        let before = *earlier(self.turns, back.into());
        let Turn { end_ns: end, cgroup: holder } = *self.turn;
        let forgotten = back as usize == TURNS;
        let start = if forgotten { self.since } else { before.end_ns.max(self.since).min(end) };
        let share = end.saturating_sub(start);
        *self.turn = Turn { end_ns: start, cgroup: before.cgroup };
        if holder == 0 && !forgotten {
            *self.idle_ns += share;
        }
        if forgotten || holder != 0 && holder != self.waiter {
            let mut key = sums::key(self.source, self.waiter);
            (key.kind, key.user) = (kind::WAITED, if forgotten { 0 } else { holder });
            // The wait is in the histogram of the slice in which it ends, and so is its cause.
            if let Some(row) = sums::row(&mut key, maps::half(), 0) {
                sys::add(&mut row.sums.weight, share);
            }
        }
        start > self.since
    }
}
