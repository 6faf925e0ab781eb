//! The walk up a user stack, by unwind tables where a file has one and by frame pointers elsewhere.

use aya_ebpf::helpers::generated as helper;
use profiler_common::config::user_stacks;
use profiler_common::hash;
use profiler_common::records::{FRAMES, Frame};
use profiler_common::unwind::{self, Rule, Step};

use crate::arch::ARCH;
use crate::maps::{self, ARENAS, CACHED_RULES, Map, RULES, TABLES, config};
use crate::stack::{Scratch, WINDOW};
use crate::sys::{self, Loop};

/// Fills `scratch.frames` from `scratch.registers`, and sets the depth, the hash, and whether the root was reached.
#[inline(always)]
pub fn walk(scratch: &mut Scratch) {
    scratch.mappings.reset();
    (scratch.depth, scratch.hash, scratch.header.detail, scratch.window_start) = (0, config!(seed), 0, u64::MAX);
    Walk(scratch).repeat(if config!(user_stacks) == user_stacks::LEAF { 1 } else { FRAMES as u32 });
}

struct Walk<'a>(&'a mut Scratch);

impl Loop for Walk<'_> {
    #[inline(always)]
    fn round(&mut self, depth: u32) -> bool {
        let scratch = &mut *self.0;
        let address = scratch.registers.instruction();
        // What is not in executable memory is no return address.
        let Some(mapping) = scratch.mappings.at(address) else { return false };
        let frame = Frame { file: mapping.file, offset: address.wrapping_add(mapping.bias) };
        scratch.frames[sys::opaque(depth.into()) as usize % FRAMES] = frame;
        scratch.depth = u64::from(depth) + 1;
        let code = frame.file.wrapping_add(frame.offset);
        scratch.hash = hash::mix(scratch.hash, code);

        let rule = if config!(user_stacks) == user_stacks::TABLES {
            rule_for(frame, code, &mut scratch.search)
        } else {
            Rule::GUESS
        };
        let Scratch { registers, window, window_start, .. } = scratch;
        let read = |address: u64| {
            let start = address & !(WINDOW as u64 * 8 - 1);
            if address % 8 != 0 || start != *window_start && !slide(window, window_start, start) {
                return None;
            }
            Some(window[sys::opaque(address / 8) as usize % WINDOW])
        };
        match unwind::step(ARCH, rule, registers, read) {
            Step::Caller => return true,
            Step::Root => scratch.header.detail = 1,
            Step::Lost => {}
        }
        false
    }
}

#[inline(always)]
fn slide(window: &mut [u64; WINDOW], window_start: &mut u64, start: u64) -> bool {
    *window_start = start;
    // SAFETY: the size is the buffer's.
    unsafe { helper::bpf_probe_read_user(window.as_mut_ptr().cast(), WINDOW as u32 * 8, start as _) == 0 }
}

/// A cache entry holds a rule, and that rule XORed with the code it is for. An entry that two CPUs wrote at once
/// then matches neither. A file's id changes with its content, so no entry goes stale.
#[inline(always)]
fn rule_for(frame: Frame, code: u64, search: &mut [u64; 2]) -> Rule {
    let Some([check, cached]) = RULES.at((hash::mix(0, code) >> 32) as u32 % CACHED_RULES) else { return Rule::GUESS };
    let rule = sys::load(cached);
    if sys::load(check) ^ rule == code {
        return Rule(rule);
    }
    let rule = search_table(frame.file, frame.offset, search);
    if rule == NO_TABLE {
        return Rule::GUESS;
    }
    (*check, *cached) = (code ^ rule, rule);
    Rule(rule)
}

const NO_TABLE: u64 = u64::MAX;

/// A table's rows are sorted. Each has a file offset in its upper half and the index of its rule in the lower.
#[inline(never)]
fn search_table(file: u64, offset: u64, range: &mut [u64; 2]) -> u64 {
    let Some(place) = TABLES.at(file) else { return NO_TABLE };
    let arena = maps::lookup(&ARENAS, &place.arena);
    if arena.is_null() || offset >> 32 != 0 {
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
