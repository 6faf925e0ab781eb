//! From a frame to its unwind rule: among this CPU's recent ones, in a cache for all CPUs, or in its file's table.

use profiler_common::config::user_stacks;
use profiler_common::records::{Frame, IS_FILE};
use profiler_common::unwind::Rule;

use crate::maps::{self, ARENAS, CACHED_RULES, Map, RULES, TABLES, config};
use crate::sys::{self, Loop};

/// One word for a frame. File ids are random, so those of different files do not meet.
#[inline(always)]
pub fn code(frame: Frame) -> u64 {
    frame.file.wrapping_add(frame.offset)
}

const RECENT: usize = 128;

/// Pairs of a frame's code and its rule. At a low sampling rate the target has emptied the TLB since the last walk.
/// These lie together, where the larger cache would cost a miss for each frame.
#[repr(C)]
pub struct RecentRules([[u64; 2]; RECENT]);

impl RecentRules {
    #[inline(always)]
    fn entry(&mut self, frame: Frame) -> &mut [u64; 2] {
        let spread = code(frame).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - RECENT.ilog2());
        &mut self.0[sys::opaque(spread) as usize % RECENT]
    }

    #[inline(always)]
    pub fn get(&mut self, frame: Frame) -> Option<Rule> {
        if config!(user_stacks) != user_stacks::TABLES || frame.file & IS_FILE == 0 {
            return Some(Rule::GUESS);
        }
        let [held, rule] = self.entry(frame).each_ref().map(sys::load);
        (held == code(frame)).then_some(Rule(rule))
    }

    /// Looks further, and keeps a rule that comes from a table.
    #[inline(always)]
    pub fn find(&mut self, frame: Frame, search: &mut [u64; 2]) -> Rule {
        let Some(shared) = cache_entry(frame) else { return Rule::LOST };
        let [check, mut rule] = shared.each_ref().map(sys::load);
        if check ^ rule != code(frame) {
            rule = match search_table(frame.file, frame.offset, search) {
                // A guess might skip a frame unnoticed, and the table will be there in a moment.
                NOT_YET => return Rule::LOST,
                NO_TABLE => return Rule::GUESS,
                rule => rule,
            };
            *shared = [code(frame) ^ rule, rule];
        }
        *self.entry(frame) = [code(frame), rule];
        Rule(rule)
    }
}

/// A cache entry holds a rule, and that rule XORed with the code it is for. An entry that two CPUs wrote at once
/// then matches neither. A file's id changes with its content, so no entry goes stale. Code that is close together has
/// entries that are, which spares the TLB.
#[inline(always)]
fn cache_entry(frame: Frame) -> Option<&'static mut [u64; 2]> {
    RULES.at((code(frame) >> 2) as u32 % CACHED_RULES)
}

const NO_TABLE: u64 = u64::MAX;
const NOT_YET: u64 = u64::MAX - 1;

/// A table's rows are sorted. Each has a file offset in its upper half and the index of its rule in the lower.
#[inline(never)]
fn search_table(file: u64, offset: u64, range: &mut [u64; 2]) -> u64 {
    let Some(place) = TABLES.at(file) else { return NOT_YET };
    let arena = maps::lookup(&ARENAS, &place.arena);
    if arena.is_null() || place.rows == 0 || offset >> 32 != 0 {
        return NO_TABLE;
    }
    *range = [place.start.into(), place.rows.into()];
    let mut search = Search { arena, offset, range };
    search.repeat(32);
    let rule = search
        .word(search.range[0])
        .and_then(|row| search.word(u64::from(place.start + place.rows) + (row & 0xffff_ffff)));
    rule.unwrap_or(NO_TABLE)
}

/// A binary search for the last row at or before `offset`. `range` is a first row and a count.
struct Search<'a> {
    arena: *mut core::ffi::c_void,
    offset: u64,
    range: &'a mut [u64; 2],
}

impl Search<'_> {
    #[inline(always)]
    fn word(&self, index: u64) -> Option<u64> {
        // SAFETY: an arena is an array of words.
        unsafe { maps::lookup(self.arena, &(index as u32)).cast::<u64>().as_ref().copied() }
    }
}

impl Loop for Search<'_> {
    #[inline(always)]
    fn round(&mut self, _: u32) -> bool {
        let [first, count] = *self.range;
        let Some(row) = self.word(first + count / 2) else { return false };
        *self.range =
            if row >> 32 <= self.offset { [first + count / 2, count - count / 2] } else { [first, count / 2] };
        self.range[1] > 1
    }
}
