//! Where each thread's open spans are kept.

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::macros::map;
use aya_ebpf::maps::HashMap;
use profiler_common::tables::kind;
use profiler_common::threads::{StackIds, Thread};

use super::maps::{self, Map};
use crate::kernel::sys;
use crate::kernel::task::Task;

/// By the address of the task. No map of open spans is an LRU, which would drop some without a word.
#[map]
pub static THREADS: HashMap<u64, Thread> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);

/// Counts a span that cannot be timed, because its table is full.
#[inline(always)]
pub fn lose_span() {
    if let Some(control) = maps::control() {
        sys::add(&mut control.spans_lost, 1);
    }
}

/// The open spans of `task`. The entry is made on first use and lives until the task is freed.
#[inline(always)]
pub fn thread(task: Task) -> Option<&'static mut Thread> {
    // SAFETY: it is a map value or null.
    THREADS.at(task.0.address()).or_else(|| unsafe { new_thread(task.0.address()).as_mut() })
}

/// The same, unless the thread [is paused](Thread::is_paused).
#[inline(always)]
pub fn unpaused(task: Task) -> Option<&'static mut Thread> {
    thread(task).filter(|thread| thread.is_paused == 0)
}

#[inline(never)]
fn new_thread(address: u64) -> *mut Thread {
    static BLANK: Thread = {
        // SAFETY: it is plain integers.
        let mut blank: Thread = unsafe { core::mem::zeroed() };
        (blank.switches, blank.sleep.switches, blank.stack.kind) = (u64::MAX, u64::MAX, kind::BARE as u64);
        blank
    };
    THREADS.put(address, &BLANK, false);
    if let Some(thread) = THREADS.at(address) {
        thread.is_paused = maps::control().map_or(0, |control| sys::load(&control.waits_paused));
        return thread;
    }
    lose_span();
    core::ptr::null_mut()
}

/// The stack that was found from outside during the wait that `task` is in or has just ended.
#[inline(always)]
pub fn found_stack(task: Task, thread: &Thread) -> Option<&StackIds> {
    let is_found =
        thread.sleep.switches == task.switches() && sys::load(&thread.sleep.stack.kind) == kind::STACK.into();
    is_found.then_some(&thread.sleep.stack)
}
