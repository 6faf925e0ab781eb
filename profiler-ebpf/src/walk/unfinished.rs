//! Sending what userspace needs to finish a walk that stopped at a file whose table is still being built.
//!
//! That is the thread's registers, its executable mappings and a copy of its stack. They go ahead of the stack's own record,
//! under its id, which no other sample has.

use profiler_common::hash;
use profiler_common::records::{CodeRange, Header, MOST_UNFINISHED_BYTES, kind, unfinished};
use profiler_common::tables::WINDOW_BYTES;
use profiler_common::unwind::program::SAVED_WORDS;

use super::publish;
use super::scratch::Scratch;
use super::window::Window;
use crate::kernel::arch::ARCH;
use crate::kernel::sys::{self, Loop};
use crate::kernel::task::Task;
use crate::settings::offset;
use crate::tables::{maps, ring};

const PAGE: u64 = WINDOW_BYTES as u64;
const MOST_PAGES: u32 = 32;
/// A function may keep this much below the stack pointer.
const RED_ZONE: u64 = 128;
/// Mappings of any kind, and the gaps between them.
const MOST_RANGES: u32 = 4096;
/// A program with hundreds of libraries takes long to list. The list holds for this long, if the amount of code stays the same.
const RANGES_HOLD_NS: u64 = 100_000_000;
const RANGES_PER_RECORD: u64 = (WINDOW_BYTES / size_of::<CodeRange>()) as u64;
/// A copy takes some tens of microseconds. After each there is a pause, so that userspace can keep up.
const LEAST_PAUSE_NS: u64 = 100_000;
/// A source that takes stacks very often spends at most a fifth of its time here: each copy is charged five times what it took.
const CHARGE_PER_NS: u64 = 5;
/// The charges may run this far ahead of the clock. A program that starts has its mappings listed again for each library that
/// it loads, and a pause after each list would truncate the samples that follow it.
const BURST_NS: u64 = 40_000_000;
/// A copy seems to take longer than this allows for only if a virtual CPU was held up.
const LARGEST_CHARGE_NS: u64 = 10_000_000;

#[repr(C)]
pub struct Unfinished {
    /// The depth at which the walk has stopped for want of a table, if it has.
    pub depth: u64,
    paused_until_ns: u64,
    /// When the clock will have caught up with the charges.
    charged_until_ns: u64,
    id: u64,
    /// The addresses that are left to do.
    next: u64,
    end: u64,
    /// How many mappings have been listed, when, and a hash of the process and its amount of code then.
    ranges: u64,
    listed_ns: u64,
    listed: u64,
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn send_unfinished(scratch: *mut Scratch, window: *mut Window) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(window)) = (unsafe { (scratch.as_mut(), window.as_mut()) }) else { return 0 };
    let now = sys::now();
    if now < scratch.unfinished.paused_until_ns {
        return 0;
    }
    scratch.hash = hash::mix(hash::mix(scratch.hash, now), scratch.slot);
    scratch.unfinished.id = publish::id_of(scratch);
    send_snapshot(scratch, window, now);
    let (end, unfinished) = (sys::now(), &mut scratch.unfinished);
    let charge = ((end - now) * CHARGE_PER_NS).min(LARGEST_CHARGE_NS);
    unfinished.charged_until_ns = unfinished.charged_until_ns.max(now) + charge;
    unfinished.paused_until_ns = unfinished.charged_until_ns.saturating_sub(BURST_NS).max(end + LEAST_PAUSE_NS);
    0
}

#[inline(always)]
fn send_snapshot(scratch: &mut Scratch, window: &mut Window, now: u64) -> Option<()> {
    scratch.programs.restart();
    let machine = &scratch.programs.machine;
    if let Some(registers) = window.0.words.first_chunk_mut::<SAVED_WORDS>() {
        sys::copy(registers, &machine.registers);
    }
    (window.0.start, window.0.stack_top, window.0.len) = (machine.origin, scratch.slot, 8 * SAVED_WORDS as u64);
    (send_window(window, scratch.unfinished.id, unfinished::REGISTERS) != 0 && list_code(scratch, window, now) != 0)
        .then_some(())?;
    let sp = scratch.programs.machine.tracked(ARCH).sp;
    let stack = scratch.mappings.range_at(sp)?;
    // Above the first thread's frames are its arguments and its environment.
    let first_frame: u64 = Task::current().memory().get(offset!(mm_stack));
    scratch.unfinished.next = sp.wrapping_sub(RED_ZONE) & !7;
    scratch.unfinished.end = if (sp..stack.end).contains(&first_frame) { first_frame } else { stack.end };
    Pages { scratch, window }.repeat(MOST_PAGES);
    Some(())
}

/// Sends the executable mappings, unless userspace has them. Says whether it has them now.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn list_code(scratch: *mut Scratch, window: *mut Window, now: u64) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(window)) = (unsafe { (scratch.as_mut(), window.as_mut()) }) else { return 0 };
    let key = hash::mix(scratch.mappings.process.id().0, Task::current().memory().get(offset!(mm_code_pages)));
    let unfinished = &mut scratch.unfinished;
    if unfinished.listed != key || now.wrapping_sub(unfinished.listed_ns) > RANGES_HOLD_NS {
        (unfinished.listed, unfinished.listed_ns, unfinished.next, unfinished.ranges) = (0, now, 1, 0);
        (window.0.start, window.0.len) = (0, 0);
        Ranges { scratch, window }.repeat(MOST_RANGES);
        if send_window(window, scratch.unfinished.id, unfinished::MAPPINGS) == 0 {
            return 0;
        }
        scratch.unfinished.listed = key;
    }
    1
}

/// Sends what the window holds as one `part` of the stack `id`, unless too much is waiting. Says whether it did.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn send_window(window: *mut Window, id: u64, part: u32) -> u64 {
    // SAFETY: it is a map value or null.
    let (Some(window), Some(control)) = (unsafe { window.as_mut() }, maps::control()) else { return 0 };
    if sys::load(&control.unfinished_bytes) > MOST_UNFINISHED_BYTES || ring::is_nearly_full() {
        return 0;
    }
    window.0.header = Header { kind: kind::UNFINISHED, detail: part, id };
    let len = sys::opaque(window.0.len).min(PAGE);
    let start = core::mem::offset_of!(profiler_common::tables::Window, words) as u64;
    ring::send(&raw const window.0.header, start + len, part == unfinished::REGISTERS).into()
}

/// Gathers the executable mappings in the window, and sends that whenever it is full.
struct Ranges<'a> {
    scratch: &'a mut Scratch,
    window: &'a mut Window,
}

impl Loop for Ranges<'_> {
    #[inline(always)]
    fn round(&mut self, _: u32) -> bool {
        let Scratch { mappings, unfinished, .. } = self.scratch;
        if let Some(mapping) = mappings.look_up(unfinished.next) {
            let at = sys::opaque(unfinished.ranges) % RANGES_PER_RECORD;
            // SAFETY: the window has room for this many, and they are words.
            let room = unsafe { &mut *self.window.0.words.as_mut_ptr().cast::<CodeRange>().add(at as usize) };
            sys::assign(room, &mapping.range());
            unfinished.ranges += 1;
            self.window.0.len += size_of::<CodeRange>() as u64;
        }
        if self.window.0.len == PAGE {
            if send_window(self.window, unfinished.id, unfinished::MAPPINGS) == 0 {
                return false;
            }
            (self.window.0.start, self.window.0.len) = (unfinished.ranges, 0);
        }
        unfinished.next = mappings.next_address();
        unfinished.next > 1
    }
}

/// Sends the stack. A page that was never touched is left out.
struct Pages<'a> {
    scratch: &'a mut Scratch,
    window: &'a mut Window,
}

impl Loop for Pages<'_> {
    #[inline(always)]
    fn round(&mut self, _: u32) -> bool {
        let Unfinished { next, end, id, .. } = &mut self.scratch.unfinished;
        let (start, len) = (*next, PAGE - *next % PAGE);
        *next += len;
        if self.window.fill(start, len.min(end.wrapping_sub(start))).is_some() {
            send_window(self.window, *id, unfinished::STACK);
        }
        *next < *end
    }
}
