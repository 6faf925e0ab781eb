//! Which monitor a Java thread is waiting to enter.
//!
//! Such a thread sleeps on a condition variable of its own, just as one that waits for work does. Only its `JavaThread` tells them apart.

use profiler_common::runtimes::java::Layout;
use profiler_common::sources::lock::JavaThread;

use super::JAVA;
use crate::kernel::arch;
use crate::kernel::sys::{self, Loop, peek_user};
use crate::kernel::task::Task;
use crate::walk::runtime;

/// HotSpot stores the address with `pthread_setspecific`, whose values glibc and musl keep this near to the thread pointer.
const NEAR: u64 = 2048;
/// A thread that has none may be attached to the VM later.
const SEARCH_EVERY_NS: u64 = 1_000_000_000;
/// `_thread_blocked`.
const BLOCKED: u32 = 10;

#[inline(always)]
fn layout() -> Option<&'static Layout> {
    let layout = runtime::layout_of_process().filter(|layout| layout.kind == JAVA.0.into())?;
    // SAFETY: the words hold this runtime's layout, and any bits are one.
    Some(unsafe { &*layout.words.as_ptr().cast::<Layout>() }).filter(|layout| layout.thread_state != 0)
}

#[inline(always)]
fn member<T: Copy>(object: u64, offset: u16) -> Option<T> {
    peek_user(object.wrapping_add(offset.into()))
}

/// Whether `candidate` is a thread of the VM whose stack the current task is on.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn is_own_java_thread(candidate: u64) -> u64 {
    let Some(layout) = layout().filter(|_| candidate.is_multiple_of(8) && (1 << 16..1 << 56).contains(&candidate))
    else {
        return 0;
    };
    let base: u64 = member(candidate, layout.thread_stack_base).unwrap_or(0);
    let depth = base.wrapping_sub(Task::current().user_registers().get(arch::SP));
    let is_size = |size: u64| depth < size && size < 1 << 32 && (base | size).is_multiple_of(4096);
    (depth < 1 << 32 && member(candidate, layout.thread_stack_size).is_some_and(is_size)).into()
}

struct Search<'a>(&'a mut JavaThread);

impl Loop for Search<'_> {
    #[inline(always)]
    fn round(&mut self, index: u32) -> bool {
        // Upwards from the thread pointer first, and then downwards.
        let offset = 8 * u64::from(index);
        let place =
            Task::current().thread_pointer().wrapping_add(if offset < NEAR { offset } else { NEAR - 8 - offset });
        let candidate = peek_user(place).unwrap_or(0);
        self.0.address = candidate * (is_own_java_thread(candidate) & 1);
        self.0.address == 0
    }
}

/// The address of the monitor that the current task waits for, or 0. `thread` keeps what was found for the next call.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn contended_monitor(thread: *mut JavaThread) -> u64 {
    // SAFETY: it is plain memory or null.
    let (Some(thread), Some(layout)) = (unsafe { thread.as_mut() }, layout()) else { return 0 };
    if is_own_java_thread(thread.address) == 0 {
        let now = sys::now();
        if now < thread.searched_ns + SEARCH_EVERY_NS {
            return 0;
        }
        thread.searched_ns = now;
        Search(thread).repeat(2 * NEAR as u32 / 8);
    }
    // The VM's own threads are smaller, and have something else in these places.
    if thread.address == 0 || member(thread.address, layout.thread_state) != Some(BLOCKED) {
        return 0;
    }
    member(thread.address, layout.thread_pending_monitor).unwrap_or(0)
}
