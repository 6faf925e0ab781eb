//! Following a sampled page when the kernel copies it: by *migration*, to compact memory or to reach another node, and when it
//! *collapses* small pages into a huge one.
//!
//! Either way one task gets a new page, copies the old one, and frees that at once. So the copy is known by the time of the free.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::Array;
use aya_ebpf::programs::RawTracePointContext;
use profiler_common::records::{Header, Record, kind};
use profiler_common::sources::memory::{MOST_SEARCHES, event};

use super::{SAMPLES, forget, pages, state};
use crate::kernel::page::Page;
use crate::kernel::sys::{self, Loop};
use crate::kernel::task::Task;
use crate::settings::offset;
use crate::tables::maps::Map;
use crate::tables::ring;

const MOST_MOVERS: u32 = 1024;
/// A move that seems to take longer than this has ended unseen.
const LONGEST_MOVE_NS: u64 = 1_000_000_000;
/// No collapse makes a smaller page.
pub const LEAST_COLLAPSED_ORDER: u32 = 2;

/// By thread id, modulo their number.
#[map]
static MOVERS: Array<Mover> = Array::with_max_entries(MOST_MOVERS, 0);

#[repr(C)]
struct Mover {
    tid: u64,
    /// One of the three values below.
    work: u64,
    began_ns: u64,
    /// The large page that the task got last, and its order; or, in a migration, the physical address that it mapped last.
    destination: u64,
    order: u64,
    /// Migrations inside this one. Getting a huge page for a copy can take a compaction.
    nested: u64,
}

const IDLE: u64 = 0;
const MIGRATING: u64 = 1;
const COLLAPSING: u64 = 2;

impl Mover {
    #[inline(always)]
    fn is_at_work(&self) -> bool {
        self.work != IDLE && sys::now() - self.began_ns < LONGEST_MOVE_NS
    }
}

#[inline(always)]
fn slot() -> Option<&'static mut Mover> {
    MOVERS.at(Task::current().tid() % MOST_MOVERS)
}

#[inline(always)]
fn own_slot() -> Option<&'static mut Mover> {
    slot().filter(|mover| mover.tid == u64::from(Task::current().tid()))
}

/// The current task's slot, if it is in the middle of a move.
#[inline(always)]
fn at_work() -> Option<&'static mut Mover> {
    own_slot().filter(|mover| mover.is_at_work())
}

/// Takes the slot, unless a move is under way there.
#[inline(always)]
fn begin(work: u64, destination: u64, order: u64) {
    if let Some(mover) = slot().filter(|mover| !mover.is_at_work()) {
        *mover = Mover { tid: Task::current().tid().into(), work, began_ns: sys::now(), destination, order, nested: 0 };
    }
}

/// The current task has got 2^`order` pages from `first`. Says whether they are for the copies of a migration.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn pages_taken(first: u64, order: u32) -> u64 {
    if at_work().is_some_and(|mover| mover.work == MIGRATING) {
        return 1;
    }
    if order >= LEAST_COLLAPSED_ORDER {
        begin(IDLE, first, order.into());
    }
    0
}

#[raw_tracepoint]
pub fn migration_began(_: RawTracePointContext) -> i32 {
    match at_work() {
        Some(mover) => mover.nested += 1,
        None => begin(MIGRATING, 0, 0),
    }
    0
}

#[raw_tracepoint]
pub fn copy_mapped(context: RawTracePointContext) -> i32 {
    remember_copy(context)
}

#[raw_tracepoint]
pub fn huge_copy_mapped(context: RawTracePointContext) -> i32 {
    remember_copy(context)
}

/// The second argument is the new entry of a page table.
#[inline(always)]
fn remember_copy(context: RawTracePointContext) -> i32 {
    // Both architectures have flags above this, and AMD's memory encryption has its bit there.
    const ADDRESS_BITS: u64 = (1 << 47) - 1;
    if let Some(mover) = own_slot().filter(|mover| mover.work == MIGRATING) {
        (mover.destination, mover.began_ns) = (sys::argument::<u64>(context.as_ptr(), 1) & ADDRESS_BITS, sys::now());
    }
    0
}

/// The small pages are about to be copied into the huge one that the task has just got. That one was therefore no first touch.
#[raw_tracepoint]
pub fn collapse_began(_: RawTracePointContext) -> i32 {
    if let Some(mover) = own_slot().filter(|mover| mover.work == IDLE && mover.destination != 0) {
        (mover.work, mover.began_ns) = (COLLAPSING, sys::now());
        pages::release_pages(mover.destination, mover.order as u32, event::VOID);
    }
    0
}

#[inline(always)]
fn end() -> i32 {
    match own_slot() {
        Some(mover) if mover.nested > 0 => mover.nested -= 1,
        Some(mover) => (mover.work, mover.destination) = (IDLE, 0),
        None => {}
    }
    0
}

#[raw_tracepoint]
pub fn migration_ended(_: RawTracePointContext) -> i32 {
    end()
}

#[raw_tracepoint]
pub fn collapse_ended(_: RawTracePointContext) -> i32 {
    end()
}

/// The copy that the current task has made of the anonymous page `old`, which it is freeing with this `order`; or 0.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn copy_of_page(old: u64, order: u32) -> u64 {
    let (Some(mover), Some(state), old) = (at_work(), state(), Page(old)) else { return 0 };
    if mover.destination == 0 {
        return 0;
    }
    if mover.work == COLLAPSING {
        // The index follows the virtual address, unless the mapping has been moved. Even then no two pages get one place.
        return Page(mover.destination).plus(old.index() & ((1 << (mover.order & 31)) - 1)).0;
    }
    let frame = mover.destination >> offset!(page_shift) >> (order & 31) << (order & 31);
    if state.first_page == 0 && state.searches < MOST_SEARCHES {
        state.searches += 1;
        Search { old, frame }.repeat(SEARCHED_STEPS);
    }
    let copy = Page(state.first_page).plus(frame);
    if state.first_page != 0 && copy.is_copy_of(old) { copy.0 } else { 0 }
}

/// The kernel names the copy only by its frame. Where its array of pages begins is random, and in no variable that a program can
/// find. But it is aligned to the pages of this many bytes at least, so a short search finds it. That starts where it would be if the copy had the old page's frame.
const STEP_BYTES: u64 = 512 << 20;
const SEARCHED_STEPS: u32 = 8192;

struct Search {
    old: Page,
    frame: u64,
}

impl Loop for Search {
    #[inline(always)]
    fn round(&mut self, steps: u32) -> bool {
        let step = Page(0).plus(STEP_BYTES >> offset!(page_shift)).0;
        let start = self.old.plus(self.frame.wrapping_neg()).0 & step.wrapping_neg();
        // Below and above the start in turn: 0, -1, +1, -2, +2 and so on.
        let distance = u64::from(steps / 2) ^ u64::from(steps % 2).wrapping_neg();
        let first = Page(start.wrapping_add(distance.wrapping_mul(step)));
        let is_found = first.plus(self.frame).is_copy_of(self.old);
        if is_found && let Some(state) = state() {
            state.first_page = first.0;
        }
        !is_found
    }
}

/// Moves the sample at the page `old`, if there is one, to `new`. Says whether it did.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn move_sample(old: u64, new: u64) -> u64 {
    let Some(&mut id) = SAMPLES.at(old) else { return 0 };
    if pages::is_marked(Page(new)) || !SAMPLES.put(new, &id, true) {
        return 0;
    }
    pages::mark(new, true);
    let record = Record { header: Header { kind: kind::MEMORY, detail: event::MOVED, id }, body: new };
    ring::send(&raw const record.header, size_of::<Record<u64>>() as u64, false);
    forget(old);
    1
}
