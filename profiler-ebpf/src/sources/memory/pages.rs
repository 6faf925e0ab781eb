//! Resident memory: pages are sampled as the kernel hands them out, and taken off as it gets them back.
//!
//! A sample belongs to a physical page. So it needs to know nothing of `munmap`, `mremap` or fork, and a page that a system call or
//! `MAP_POPULATE` brings in counts like any other. Whether a page is anonymous shows only later, and userspace asks then.
//!
//! These programs run for every page of every process on the host. For most, they read one word of a bitmap and return.

use core::ffi::c_void;

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::{Array, PerCpuArray};
use aya_ebpf::programs::RawTracePointContext;
use profiler_common::sources::Cost;
use profiler_common::sources::memory::{
    Backlog, FILTER_WORDS, IN_HUGE_PAGE, STORM_GAP, event, next_gap, pool, verdict,
};
use profiler_common::tables::RowKey;

use super::{add_sample, moves, remove_sample, state};
use crate::kernel::page::Page;
use crate::kernel::sys::{self, Loop};
use crate::kernel::task::{Place, Task};
use crate::settings::{Setting, offset};
use crate::tables::maps::{self, Map};
use crate::tables::sums;
use crate::walk::stack::{self, Start};

/// The number of the source.
#[unsafe(no_mangle)]
static RESIDENT: Setting<u8> = Setting(1);

/// A bit for each page, which is set if that page, or one that shares the bit, is a sample.
#[map]
static SAMPLED_PAGES: Array<u64> = Array::with_max_entries(1, 0);
#[map]
static COUNTDOWNS: PerCpuArray<Countdown> = PerCpuArray::with_max_entries(1, 0);

/// All pages that a CPU hands out count down, whoever gets them. So only a page that is due needs a look at its task.
#[repr(C)]
struct Countdown {
    bytes_left: u64,
    /// The mean with which that was drawn, and so what the next sample stands for.
    gap: u64,
    /// The last pages that had a sample: the first of them, the thread that got them, and `bytes_left` just after.
    last_sampled: [u64; 3],
    backlog: Backlog,
}

/// Whether an allocation with these `flags` is for a process or the page cache. Their pages are movable, unless they are about to be
/// pinned for a device. The kernel's own data is not.
#[inline(always)]
fn is_for_userspace(flags: u64) -> bool {
    const GFP_HIGHMEM: u64 = 2;
    const GFP_MOVABLE: u64 = 8;
    const PF_MEMALLOC_PIN: u32 = 0x1000_0000;
    flags & GFP_MOVABLE != 0
        || flags & GFP_HIGHMEM != 0 && Task::current().0.get::<u32>(offset!(task_flags)) & PF_MEMALLOC_PIN != 0
}

/// The bits of `page` and of the pages after it in the same word.
#[inline(always)]
fn bits_from(page: Page) -> u64 {
    SAMPLED_PAGES
        .at((page.number() / 64) as u32 % FILTER_WORDS)
        .map_or(0, |word| sys::load(word) >> (page.number() % 64))
}

#[inline(always)]
pub fn is_marked(page: Page) -> bool {
    bits_from(page) & 1 != 0
}

#[inline(always)]
pub fn mark(page: u64, on: bool) {
    let number = Page(page).number();
    if let Some(word) = SAMPLED_PAGES.at((number / 64) as u32 % FILTER_WORDS) {
        sys::set_bits(word, 1 << (number % 64), on);
    }
}

/// Whether there may be a sample among the 2^`order` pages from `first`.
#[inline(always)]
fn may_have_samples(first: Page, order: u32) -> bool {
    order >= 6 || bits_from(first) & ((1 << (1u64 << order)) - 1) != 0
}

#[raw_tracepoint]
pub fn page_allocated(context: RawTracePointContext) -> i32 {
    let context = context.as_ptr();
    let (page, order) = (Page(sys::argument(context, 0)), sys::argument::<u64>(context, 1) as u32 & 31);
    if !maps::timed(Cost::Pages, || passes(page, order, sys::argument(context, 2))) {
        maps::run(context, Cost::Memory, || sample(context, page, order));
    }
    0
}

/// Whether an allocation needs no more than to be counted down, which is then done.
#[inline(always)]
fn passes(page: Page, order: u32, flags: u64) -> bool {
    if !is_for_userspace(flags) || page.0 == 0 {
        return true;
    }
    let (Some(countdown), bytes) = (COUNTDOWNS.at(0), Page::bytes() << order) else { return true };
    let passes =
        countdown.bytes_left >= bytes && order < moves::LEAST_COLLAPSED_ORDER && !may_have_samples(page, order);
    if passes {
        countdown.bytes_left -= bytes;
    }
    passes
}

#[inline(always)]
fn sample(context: *mut c_void, page: Page, order: u32) -> Option<()> {
    // The kernel skips a program that is already running on the CPU, so it may have freed a sample unseen.
    if may_have_samples(page, order) {
        release_pages(page.0, order, event::FREED);
    }
    let (task, countdown) = (Task::current(), COUNTDOWNS.at(0)?);
    let is_due = countdown.bytes_left < Page::bytes() << order;
    let is_first_touch = moves::pages_taken(page.0, order) == 0 && task.memory().address() != 0;
    let place = if is_due && is_first_touch { task.place() } else { Place::NOWHERE };
    if !(place.in_target() && maps::running_half().is_some()) {
        count_down(core::ptr::null(), page.0, order);
        return None;
    }
    let mut key = sums::key(RESIDENT.get(), place.cgroup());
    task.describe(&mut key);
    key.page = if order > 0 { IN_HUGE_PAGE } else { 0 };
    stack::take(context, Start::Entry, &mut key);
    count_down(&key, page.0, order);
    None
}

/// Counts down the 2^`order` pages from `first`. Those that are due become samples of `key`, unless that is null.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn count_down(key: *const RowKey, first: u64, order: u32) -> u64 {
    let Some(countdown) = COUNTDOWNS.at(0) else { return 0 };
    let bytes = Page::bytes() << (order & 31);
    // One round is enough for a small page, and costs less without the loop's calls.
    let mut due = DuePages { key, first: Page(first), bytes };
    if due.round(0) && countdown.bytes_left < bytes {
        due.repeat(1 << 16);
    }
    countdown.bytes_left = countdown.bytes_left.saturating_sub(bytes);
    countdown.last_sampled = [first, Task::current().tid().into(), countdown.bytes_left];
    0
}

struct DuePages {
    key: *const RowKey,
    first: Page,
    bytes: u64,
}

impl Loop for DuePages {
    #[inline(always)]
    fn round(&mut self, _: u32) -> bool {
        let (Some(countdown), Some(state)) = (COUNTDOWNS.at(0), state()) else { return false };
        if countdown.bytes_left >= self.bytes {
            return false;
        }
        let page = self.first.plus(countdown.bytes_left >> offset!(page_shift));
        if !self.key.is_null() && countdown.gap != 0 {
            // Its bit is taken, so the next page stands in for it.
            if is_marked(page) {
                countdown.bytes_left += Page::bytes();
                return true;
            }
            if add_sample(self.key, page.0, countdown.gap) != 0 {
                mark(page.0, true);
            }
            if countdown.gap > sys::load(&state.gaps[pool::PAGES]) && countdown.backlog.is_storm() {
                sys::store(&mut state.has_had_storm, 1);
            }
            countdown.backlog.add(countdown.gap, sys::now());
        } else if countdown.backlog.is_storm() {
            countdown.backlog.add(0, sys::now());
        }
        countdown.gap = sys::load(&state.gaps[pool::PAGES]);
        if countdown.backlog.is_storm() {
            countdown.gap = countdown.gap.max(STORM_GAP);
        }
        countdown.bytes_left += next_gap(countdown.gap, sys::random());
        countdown.gap != 0
    }
}

#[raw_tracepoint]
pub fn page_freed(context: RawTracePointContext) -> i32 {
    let context = context.as_ptr();
    let (page, order) = (Page(sys::argument(context, 0)), sys::argument::<u64>(context, 1) as u32 & 31);
    if maps::timed(Cost::Pages, || may_have_samples(page, order)) {
        maps::run(context, Cost::Memory, || {
            // An anonymous page keeps its mapping until just after this. Any other has lost it, or never had one.
            release_pages(page.0, order, if page.is_anonymous() { event::MOVED } else { why_unused(page) });
            None
        });
    }
    0
}

/// The event for a page that is freed and is not anonymous. One that its thread gives back before this CPU has handed out another was
/// for a fault that another thread has served first.
#[inline(always)]
fn why_unused(page: Page) -> u32 {
    let is_last = |it: &mut Countdown| {
        let [first, tid, bytes_left] = it.last_sampled;
        first == page.0 && tid == u64::from(Task::current().tid()) && bytes_left == it.bytes_left
    };
    if COUNTDOWNS.at(0).is_some_and(is_last) { event::LOST_RACE } else { event::VOID }
}

/// Takes off the samples among the 2^`order` pages from `first`, for the reason `why`. If that is `MOVED`, those that the kernel has
/// copied go on in their copies, and the others count as freed.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn release_pages(first: u64, order: u32, why: u32) -> u64 {
    let (first, pages) = (Page(first), 1u64 << (order & 31));
    if may_have_samples(first, order & 31) {
        let copy = if why == event::MOVED { moves::copy_of_page(first.0, order) } else { 0 };
        let why = if why == event::MOVED { event::FREED } else { why };
        Released { first, pages, next: 0, copy, why }.repeat(pages as u32);
    }
    0
}

struct Released {
    first: Page,
    pages: u64,
    next: u64,
    /// The copy of the first page, or 0.
    copy: u64,
    why: u32,
}

impl Loop for Released {
    #[inline(always)]
    fn round(&mut self, _: u32) -> bool {
        // Read back as a number that the verifier knows nothing about, so that it need not follow each round.
        let next: u64 = sys::untyped(self.next);
        let page = self.first.plus(next);
        let bits = bits_from(page);
        if bits & 1 != 0 && (self.copy == 0 || moves::move_sample(page.0, Page(self.copy).plus(next).0) == 0) {
            remove_sample(page.0, self.why);
        }
        self.next = next + if bits >> 1 == 0 { 64 - page.number() % 64 } else { lowest_bit(bits >> 1) + 1 };
        self.next < self.pages
    }
}

/// The number of the lowest bit that is set, without a branch.
#[inline(always)]
fn lowest_bit(bits: u64) -> u64 {
    sys::opaque(!bits & bits.wrapping_sub(1)).count_ones().into()
}

/// The verdict on the sampled page at this address.
#[inline(always)]
pub fn examine(page: u64) -> u64 {
    let (page, head) = (Page(page), Page(page).head());
    match head.mapping() {
        0 => verdict::UNMAPPED,
        _ if !head.is_anonymous() => verdict::NOT_ANONYMOUS,
        _ if page.is_mapped(head) => verdict::MAPPED,
        _ => verdict::UNMAPPED,
    }
}
