//! Reading user memory through a window: one copy of many words costs about as much as a copy of one.

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::macros::map;
use aya_ebpf::maps::HashMap;
use profiler_common::tables::{self, WINDOW_BYTES};

use crate::kernel::sys;
use crate::tables::maps::Map;

/// A window for each scratch slot. Userspace makes the entries.
///
/// They are not part of the scratch area because a large array is `vmalloc`ed, and these entries come from the slab.
/// Before Linux commit d319f344561d, a copy from user memory into `vmalloc`ed memory takes `vmap_area_lock`. A sample
/// that interrupts the holder of that lock would hang the machine.
#[map]
static WINDOWS: HashMap<u32, Window> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);

const PAGE: u64 = WINDOW_BYTES as u64;
/// How far below the word that is asked for a copy begins. A frame's saved registers are not read in order.
const SLACK: u64 = 64;
/// In a walk that goes down, words within this many bytes are taken to belong together.
const NEAR: u64 = 512;
/// An address further than this below the top of a stack is taken to be somewhere else.
pub const LARGEST_STACK: u64 = 8 << 20;

/// In place of [`tables::Window::stack_top`]: it is not known, or a copy that relied on it has failed.
const TOP_UNKNOWN: u64 = 0;
const TOP_MISLEADS: u64 = 1;

#[repr(transparent)]
pub struct Window(pub tables::Window);

/// The window of a scratch slot.
#[inline(always)]
pub fn at(slot: u32) -> Option<&'static mut Window> {
    WINDOWS.at(slot)
}

/// Where the last walk of a thread ended.
///
/// A copy that runs into a page which is not in memory costs a page fault, so one that knows no better stops at the end of
/// its page. Up to this address it can go on, and need go no further. Most stacks then take a single copy.
#[repr(C)]
pub struct StackTop {
    thread: u64,
    address: u64,
}

impl Window {
    /// Gets ready for a walk of `thread`. `last` may be about another one.
    #[inline(always)]
    pub fn begin(&mut self, thread: u32, last: &StackTop) {
        (self.0.len, self.0.stack_top) = (0, if last.thread == thread.into() { last.address } else { TOP_UNKNOWN });
    }

    /// What the next walk of `thread` should know, after one that ended at the stack pointer `sp`.
    #[inline(always)]
    pub fn end(&self, thread: u32, sp: u64) -> StackTop {
        let address = if self.0.stack_top == TOP_MISLEADS { TOP_MISLEADS } else { sp };
        StackTop { thread: thread.into(), address }
    }

    /// The word at `address`, if that is aligned and in the window.
    #[inline(always)]
    pub fn word(&self, address: u64) -> Option<u64> {
        let offset = address.wrapping_sub(self.0.start);
        let masked = sys::opaque(offset) & (PAGE - 8);
        (offset < self.0.len && masked == offset).then(|| self.0.words[masked as usize / 8])
    }

    /// The words from `address` on, if that is aligned and they are all in the window.
    #[inline(always)]
    pub fn words<const N: usize>(&self, address: u64) -> Option<&[u64; N]> {
        let offset = sys::opaque(address.wrapping_sub(self.0.start));
        let is_held = offset <= PAGE - 8 * N as u64 && offset + 8 * N as u64 <= self.0.len && offset.is_multiple_of(8);
        // SAFETY: they lie in the array, and are aligned.
        is_held.then(|| unsafe { &*self.0.words.as_ptr().byte_add(offset as usize).cast() })
    }

    /// The word at `address`. If that lies outside, the window is moved there first.
    #[inline(always)]
    pub fn read(&mut self, address: u64) -> Option<u64> {
        if address.wrapping_sub(self.0.start) >= self.0.len {
            slide_window(self, address);
        }
        self.word(address)
    }

    /// Whether the `len` bytes at `address` are in the window.
    #[inline(always)]
    pub fn holds(&self, address: u64, len: u64) -> bool {
        let offset = address.wrapping_sub(self.0.start);
        offset < self.0.len && offset + len <= self.0.len
    }

    /// The word that has the byte at `address`, which the window [holds](Self::holds).
    #[inline(always)]
    pub fn word_with(&self, address: u64) -> u64 {
        self.0.words[(sys::opaque(address.wrapping_sub(self.0.start)) & (PAGE - 8)) as usize / 8]
    }

    /// Has no words in it.
    #[inline(always)]
    pub fn clear(&mut self) {
        self.0.len = 0;
    }

    /// Moves the window onto the `len` bytes at `address`, for a walk that goes down through memory. If they lie just
    /// below the window, then more are likely to, and the rest of their page is taken too.
    #[inline(always)]
    pub fn slide_down(&mut self, address: u64, len: u64) {
        let below = if self.0.start.wrapping_sub(address) < NEAR { PAGE - len } else { NEAR / 2 };
        self.0.start = address - (address % PAGE).min(below & !7);
        self.copy(address.wrapping_add(len + 7).wrapping_sub(self.0.start));
    }

    /// Moves the window onto the `len` bytes at `address`, or as many as fit. It reads whole words.
    #[inline(always)]
    pub fn fill(&mut self, address: u64, len: u64) -> Option<()> {
        self.0.start = address;
        self.copy(len.min(PAGE) + 7).then_some(())
    }

    /// Makes the window hold the `len` bytes at `address`, for a walk that goes down through memory.
    #[inline(always)]
    pub fn bring(&mut self, address: u64, len: u64) -> Option<()> {
        if !self.holds(address, len) {
            self.slide_down(address, len);
        }
        self.holds(address, len).then_some(())
    }

    #[inline(always)]
    fn copy(&mut self, len: u64) -> bool {
        let len = (sys::opaque(len.wrapping_sub(8)) & (PAGE - 8)) + 8;
        // SAFETY: the length is at most the buffer's.
        let is_read = unsafe { sys::copy_user(self.0.words.as_mut_ptr().cast(), len, self.0.start) };
        self.0.len = if is_read { len } else { 0 };
        is_read
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn slide_window(window: *mut Window, address: u64) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(window) = (unsafe { window.as_mut() }) else { return 0 };
    let start = (address & !7) - (address & (PAGE - 8)).min(SLACK);
    let (to_page_end, to_top) = (PAGE - start % PAGE, window.0.stack_top.wrapping_sub(start));
    window.0.start = start;
    if address.saturating_add(8) <= window.0.stack_top && to_top < LARGEST_STACK {
        if window.copy(to_top.min(PAGE)) {
            return 0;
        }
        // As when a large array on the stack was never touched.
        window.0.stack_top = TOP_MISLEADS;
    }
    window.copy(to_page_end);
    0
}
