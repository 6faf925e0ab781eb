//! From a native frame to its unwind rule: among this CPU's recent ones, in a cache for all CPUs, or in its file's table.

use core::ffi::c_void;

use aya_ebpf::bindings::{BPF_F_INNER_MAP, BPF_F_MMAPABLE, BPF_F_NO_PREALLOC};
use aya_ebpf::btf_maps::{self, ArrayOfMaps};
use aya_ebpf::macros::{btf_map, map};
use aya_ebpf::maps::{Array, HashMap};
use profiler_common::config::user_stacks;
use profiler_common::frame::{Frame, ObjectId};
use profiler_common::runtimes::FrameKind;
use profiler_common::tables::{self, TablePlace};
use profiler_common::unwind::Rule;

use crate::kernel::sys::{self, Loop};
use crate::settings::config;
use crate::tables::maps::{self, Map};

#[map]
static TABLES: HashMap<ObjectId, TablePlace> = HashMap::with_max_entries(tables::TABLES, BPF_F_NO_PREALLOC);
#[btf_map]
static ARENAS: ArrayOfMaps<Arena, { tables::ARENAS }> = ArrayOfMaps::new();
type Arena = btf_maps::Array<u64, 1, { (BPF_F_INNER_MAP | BPF_F_MMAPABLE) as usize }>;

const SHARED_RULES: u32 = 32768;
#[map]
static RULES: Array<CachedRule> = Array::with_max_entries(SHARED_RULES, 0);

const RECENT_RULES: usize = 512;

/// A file's id changes with its content, so no entry goes stale.
#[repr(C)]
struct CachedRule {
    /// The rule XORed with the fingerprint of its frame. An entry that two CPUs wrote at once then matches neither.
    check: u64,
    rule: u64,
}

impl CachedRule {
    #[inline(always)]
    fn new(frame: Frame, rule: u64) -> Self {
        Self { check: frame.fingerprint() ^ rule, rule }
    }

    #[inline(always)]
    fn rule_for(&self, frame: Frame) -> Option<u64> {
        let (check, rule) = (sys::load(&self.check), sys::load(&self.rule));
        (check ^ rule == frame.fingerprint()).then_some(rule)
    }
}

#[repr(C)]
struct RecentRule {
    fingerprint: u64,
    rule: Rule,
}

/// The part of a scratch area that serves to find rules.
#[repr(C)]
pub struct Rules {
    /// The rows of a table that a binary search has left.
    first_row: u64,
    row_count: u64,
    /// The word of an arena that was last read.
    arena: u64,
    index: u64,
    /// At a low sampling rate the target has emptied the CPU's caches and TLB since the last walk. These entries lie
    /// together, where the shared cache would cost a miss for each frame.
    recent: [RecentRule; RECENT_RULES],
}

impl Rules {
    #[inline(always)]
    fn index(frame: Frame) -> usize {
        sys::opaque(frame.fingerprint() >> 2) as usize % RECENT_RULES
    }

    /// The rule of a frame that [`has_table`], if it was used lately.
    #[inline(always)]
    pub fn recent(&self, frame: Frame) -> Option<&Rule> {
        let entry = &self.recent[Self::index(frame)];
        (entry.fingerprint == frame.fingerprint()).then_some(&entry.rule)
    }

    #[inline(always)]
    pub fn find(&mut self, frame: Frame) -> Rule {
        if !has_table(frame) {
            return Rule::GUESS;
        }
        self.recent(frame)
            .copied()
            .unwrap_or_else(|| Rule::from_word(find_rule(self, frame.object.0, frame.position())))
    }

    /// Says whether the rule of `frame` has a program, which [`Self::next_word`] then gives.
    #[inline(always)]
    pub fn find_program(&mut self, frame: Frame) -> bool {
        Rule::from_word(search_table(self, frame.object.0, frame.position())).has_program()
    }

    #[inline(always)]
    pub fn next_word(&mut self) -> Option<u64> {
        self.index += 1;
        let arena = maps::lookup(&ARENAS, &(self.arena as u32));
        if arena.is_null() { None } else { word(arena, self.index) }
    }
}

/// Whether a table is to be asked for the frame's rule. Any other frame is taken to have a frame pointer.
#[inline(always)]
pub fn has_table(frame: Frame) -> bool {
    config!(user_stacks) == user_stacks::TABLES && frame.kind() == FrameKind::NATIVE
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn find_rule(rules: *mut Rules, file: u64, offset: u64) -> u64 {
    let frame = Frame::new(FrameKind::NATIVE, ObjectId(file), offset);
    // Code that is close together has entries that are, which spares the TLB.
    let shared = RULES.at((frame.fingerprint() >> 2) as u32 % SHARED_RULES);
    // SAFETY: it is part of a map value, or null.
    let (Some(rules), Some(shared)) = (unsafe { rules.as_mut() }, shared) else { return Rule::LOST.word() };
    let rule = match shared.rule_for(frame) {
        Some(rule) => rule,
        None => match search_table(rules, file, offset) {
            // Neither is kept, since the table may yet come.
            NO_TABLE => return Rule::GUESS.word(),
            PENDING => return PENDING,
            rule => {
                *shared = CachedRule::new(frame, rule);
                rule
            }
        },
    };
    let recent = &mut rules.recent[Rules::index(frame)];
    // SAFETY: a rule is one word, and any bits are valid.
    (recent.fingerprint, recent.rule) = (frame.fingerprint(), unsafe { core::mem::transmute::<u64, Rule>(rule) });
    rule
}

const PENDING: u64 = Rule::PENDING.word();
/// In place of a rule: the file's table could not be had.
const NO_TABLE: u64 = Rule::only(u16::MAX).word();

/// A table's rows are sorted. Each has a file offset in its upper half and the index of its rule in the lower.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn search_table(rules: *mut Rules, file: u64, offset: u64) -> u64 {
    // SAFETY: it is part of a map value, or null.
    let (Some(rules), Some(place)) = (unsafe { rules.as_mut() }, TABLES.at(ObjectId(file))) else { return PENDING };
    let arena = maps::lookup(&ARENAS, &place.arena);
    if arena.is_null() || place.rows == 0 || offset >> 32 != 0 {
        return NO_TABLE;
    }
    (rules.first_row, rules.row_count, rules.arena) = (place.start.into(), place.rows.into(), place.arena.into());
    Search { arena, offset, rules }.repeat(32);
    let Some(row) = word(arena, rules.first_row) else { return NO_TABLE };
    rules.index = u64::from(place.start + place.rows) + (row & 0xffff_ffff);
    word(arena, rules.index).unwrap_or(NO_TABLE)
}

#[inline(always)]
fn word(arena: *mut c_void, index: u64) -> Option<u64> {
    // SAFETY: an arena is an array of words.
    unsafe { maps::lookup(arena, &(index as u32)).cast::<u64>().as_ref().copied() }
}

/// A binary search for the last row at or before `offset`.
struct Search<'a> {
    arena: *mut c_void,
    offset: u64,
    rules: &'a mut Rules,
}

impl Loop for Search<'_> {
    #[inline(always)]
    fn round(&mut self, _: u32) -> bool {
        let (first, count) = (self.rules.first_row, self.rules.row_count);
        let Some(row) = word(self.arena, first + count / 2) else { return false };
        (self.rules.first_row, self.rules.row_count) =
            if row >> 32 <= self.offset { (first + count / 2, count - count / 2) } else { (first, count / 2) };
        self.rules.row_count > 1
    }
}
