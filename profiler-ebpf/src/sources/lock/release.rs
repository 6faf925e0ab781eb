//! The releases that wake waiters.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use profiler_common::bucket;
use profiler_common::sources::Cost;
use profiler_common::sources::lock::{FUTEX_PRIVATE, Unblamed, kind};
use profiler_common::tables::kind as row;

use super::futex_waits::is_counter;
use super::{LOCK, blame_release, lock_of};
use crate::kernel::futex::{self, is_in_futex};
use crate::kernel::sys::{self, Typed};
use crate::kernel::task::Task;
use crate::settings::offset;
use crate::sources::spans;
use crate::tables::maps::{self, Map};
use crate::tables::sums;
use crate::tables::threads::THREADS;
use crate::walk::stack::{self, Start};

/// Whether `holder` is in a call that can wake the futex of `waiter`, and was not merely interrupted by the timer that does.
#[inline(always)]
fn may_release(holder: Task, waiter: Task) -> bool {
    let process = |task: Task| task.0.get::<u32>(offset!(task_tgid));
    let call = |task: Task| futex::call(task.user_registers());
    is_in_futex(holder.user_registers())
        && !call(holder).waits()
        && if process(holder) == process(waiter) {
            call(holder).address == call(waiter).address
        } else {
            // Another process may have the futex at another address.
            call(waiter).operation & FUTEX_PRIVATE == 0
        }
}

/// Unlike `sched_wakeup`, this always comes on the CPU of the task that wakes.
#[btf_tracepoint(function = "sched_waking")]
pub fn waiter_woken(context: BtfTracePointContext) -> i32 {
    maps::run(context.as_ptr(), Cost::Lock, || {
        let (waiter, holder) = (Task(Typed(sys::argument(context.as_ptr(), 0))), Task::current());
        let wait = &mut THREADS.at(waiter.0.address())?.lock;
        // A timer or a signal ends a wait too, and is no release. The kernel's own locks seldom have either, and cannot tell.
        let is_release = spans::is_open(&wait.span)
            && holder.tid() != 0
            && (wait.kind == kind::KERNEL || may_release(holder, waiter) && !is_counter(wait));
        let lock = is_release.then(|| lock_of(wait))??;
        let wakes_all = match wait.kind {
            kind::KERNEL => wait.is_kernel_reader != 0,
            _ => futex::call(holder.user_registers()).wakes_all(),
        };
        wait.is_woken = 1;
        // The first waiter of this release has taken its stack. One more for each of the others would hold them all up.
        if wakes_all && wait.joined_ns <= lock.woke_all_ns {
            return None;
        }
        let now = sys::now();
        lock.woke_all_ns = if wakes_all { now } else { 0 };
        let (place, ns) = (holder.place(), Unblamed(sys::load(&lock.unblamed)).ns(now));
        let mut key = sums::key(LOCK.get() + 1, if place.in_target() { place.cgroup() } else { lock.cgroup });
        (key.kind, key.page) = (row::OUTSIDE_RELEASE, u16::from(bucket::page(ns)) + 1);
        if !sums::wants_stack(LOCK.get(), ns) {
            key.cgroup = 0;
        } else if place.in_target() {
            holder.describe(&mut key);
            stack::take(
                context.as_ptr(),
                if wait.kind == kind::KERNEL { Start::Kernel } else { Start::Entry },
                &mut key,
            );
        }
        sys::assign(&mut lock.release, &key);
        blame_release(lock, sys::now(), 1);
        None
    });
    0
}
