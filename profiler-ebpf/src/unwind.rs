//! The walk up a user stack, by unwind tables where a file has one and by frame pointers elsewhere.

use aya_ebpf::helpers::generated as helper;
use profiler_common::config::user_stacks;
use profiler_common::hash;
use profiler_common::records::{FRAMES, Frame};
use profiler_common::unwind::{self, Step, how};

use crate::arch::ARCH;
use crate::mappings::Mapping;
use crate::maps::config;
use crate::rules::code;
use crate::stack::{Scratch, WINDOW};
use crate::sys::{self, Loop, Typed};

/// Fills `scratch.frames` from `scratch.registers`, and sets the depth, the hash, and whether the root was reached.
#[inline(always)]
pub fn walk(scratch: &mut Scratch, mm: Typed) {
    scratch.mappings.begin(mm);
    (scratch.depth, scratch.hash, scratch.header.detail, scratch.window_start) = (0, config!(seed), 0, u64::MAX);
    Walk(scratch).repeat(FRAMES as u32);
}

struct Walk<'a>(&'a mut Scratch);

/// Easy frames that one round takes after its first. Each round costs a call, and so does each of these to the verifier.
const EASY_FRAMES: usize = 15;

impl Loop for Walk<'_> {
    #[inline(always)]
    fn round(&mut self, _: u32) -> bool {
        let scratch = &mut *self.0;
        // What is not in executable memory is no return address.
        let Some(&mapping) = scratch.mappings.at(scratch.registers.instruction()) else { return false };
        let frame = frame_at(scratch, &mapping);
        let rule =
            scratch.recent_rules.get(frame).unwrap_or_else(|| scratch.recent_rules.find(frame, &mut scratch.search));
        push(scratch, frame);
        let Scratch { registers, window, window_start, .. } = scratch;
        let read = |address: u64| {
            let start = address & !(WINDOW as u64 * 8 - 1);
            (start == *window_start || slide(window, window_start, start)).then_some(())?;
            word(window, start, address)
        };
        match unwind::step(ARCH, rule, registers, read) {
            Step::Caller => {}
            Step::Root => scratch.header.detail = 1,
            Step::Lost => return false,
        }
        if scratch.header.detail != 0 || config!(user_stacks) == user_stacks::LEAF {
            return false;
        }
        for _ in 0..sys::opaque(EASY_FRAMES as u64) {
            if easy_step(scratch, &mapping).is_none() {
                break;
            }
        }
        sys::load(&scratch.depth) < FRAMES as u64
    }
}

/// Takes a frame that needs no call: it is in the same mapping, its rule is a plain one that is recent, and its words
/// are in the window. Otherwise nothing is changed.
#[inline(always)]
fn easy_step(scratch: &mut Scratch, mapping: &Mapping) -> Option<()> {
    let frame = frame_at(scratch, mapping);
    (scratch.registers.instruction().wrapping_sub(mapping.start) < mapping.len
        && sys::load(&scratch.depth) < FRAMES as u64)
        .then_some(())?;
    let rule = scratch.recent_rules.get(frame).filter(|rule| rule.how() <= how::FP)?;
    let Scratch { registers, window, window_start, .. } = scratch;
    (unwind::step(ARCH, rule, registers, |address| word(window, *window_start, address)) == Step::Caller)
        .then(|| push(scratch, frame))
}

#[inline(always)]
fn frame_at(scratch: &Scratch, mapping: &Mapping) -> Frame {
    Frame { file: mapping.file, offset: scratch.registers.instruction().wrapping_add(mapping.bias) }
}

#[inline(always)]
fn push(scratch: &mut Scratch, frame: Frame) {
    let depth = sys::load(&scratch.depth);
    scratch.frames[sys::opaque(depth) as usize % FRAMES] = frame;
    sys::store(&mut scratch.depth, depth + 1);
    scratch.hash = hash::mix(scratch.hash, code(frame));
}

/// The word at `address`, if that is aligned and in a window that was copied from `start`.
#[inline(always)]
fn word(window: &[u64; WINDOW], start: u64, address: u64) -> Option<u64> {
    const INDEX: u64 = (WINDOW as u64 - 1) * 8;
    (address & !INDEX == start).then(|| window[(sys::opaque(address) & INDEX) as usize / 8])
}

#[inline(always)]
fn slide(window: &mut [u64; WINDOW], window_start: &mut u64, start: u64) -> bool {
    *window_start = start;
    // SAFETY: the size is the buffer's.
    unsafe { helper::bpf_probe_read_user(window.as_mut_ptr().cast(), WINDOW as u32 * 8, start as _) == 0 }
}
