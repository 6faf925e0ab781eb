//! Working memory for walks.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use profiler_common::frame::{Frame, USER_FRAMES};
use profiler_common::hash;
use profiler_common::records::Record;
use profiler_common::tables::WALKS_PER_CPU;
use profiler_common::unwind::Registers;

use super::mappings::{Mapping, Mappings};
use super::programs::Programs;
use super::publish::SEGMENT_FRAMES;
use super::rules::Rules;
use super::turns::Turns;
use super::unfinished::Unfinished;
use super::window::StackTop;
use crate::kernel::sys;
use crate::settings::config;
use crate::tables::maps::Map;

/// By *slot*: by CPU, and then by how many walks on that CPU were interrupted for this one.
#[map]
static SCRATCH: Array<Scratch> = Array::with_max_entries(1, 0);

/// The state of one walk. What changes from frame to frame lives here, where the verifier does not track it.
#[repr(C)]
pub struct Scratch {
    busy: u64,
    pub slot: u64,
    /// The user address that a precise event gave, if that is not where `registers` are; or else 0.
    pub precise_pc: u64,
    /// Those of the next frame.
    pub registers: Registers,
    /// The mapping that holds its instruction.
    pub mapping: Mapping,
    /// The number and the hash of the frames so far.
    pub depth: u64,
    pub hash: u64,
    pub turns: Turns,
    /// How many times the frames have been sent off as a part, to make room for more.
    pub parts: u64,
    /// The id of the segment that was last taken off the stack, or 0.
    pub last_segment: u64,
    pub unfinished: Unfinished,
    pub programs: Programs,
    pub mappings: Mappings,
    /// By thread id, modulo their number.
    stack_tops: [StackTop; 64],
    pub rules: Rules,
    /// The record to send. It is last, so that a walk touches no more of it than its own frames.
    pub stack: Record<[Frame; USER_FRAMES]>,
    /// Lets the verifier see that a segment of the record is in bounds wherever it starts.
    slack: [Frame; SEGMENT_FRAMES + 2],
}

impl Scratch {
    /// Adds a frame at the root end of the stack, which must not be full.
    #[inline(always)]
    pub fn push(&mut self, frame: Frame) {
        let depth = sys::load(&self.depth);
        self.stack.body[sys::opaque(depth) as usize % USER_FRAMES] = frame;
        sys::store(&mut self.depth, depth + 1);
        self.hash = hash::mix(self.hash, frame.fingerprint());
    }

    /// It may be about another thread.
    #[inline(always)]
    pub fn stack_top(&mut self, thread: u32) -> &mut StackTop {
        &mut self.stack_tops[sys::opaque(thread.into()) as usize % self.stack_tops.len()]
    }

    /// Drops all frames.
    #[inline(always)]
    pub fn empty(&mut self) {
        (self.depth, self.hash) = (0, config!(seed));
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        sys::load(&self.depth) >= USER_FRAMES as u64
    }

    #[inline(always)]
    pub fn release(&mut self) {
        sys::store(&mut self.busy, 0);
    }
}

#[inline(always)]
pub fn at(slot: u32) -> Option<&'static mut Scratch> {
    SCRATCH.at(slot)
}

/// A scratch area that no other program on this CPU is using, until [`Scratch::release`].
#[inline(always)]
pub fn claim() -> Option<&'static mut Scratch> {
    let first = sys::cpu() * WALKS_PER_CPU;
    claim_slot(first).or_else(|| at(claim_nested(first) as u32))
}

#[inline(always)]
fn claim_slot(slot: u32) -> Option<&'static mut Scratch> {
    let scratch = at(slot)?;
    (sys::swap(&mut scratch.busy, 1) == 0).then_some(())?;
    scratch.slot = slot.into();
    Some(scratch)
}

/// Claims one of the slots after a CPU's `first`. Gives that slot, or a number that is none.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn claim_nested(first: u32) -> u64 {
    (1..WALKS_PER_CPU).find_map(|depth| claim_slot(first + depth)).map_or(u64::MAX, |scratch| scratch.slot)
}
