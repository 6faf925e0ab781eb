//! Waits for the kernel's own mutexes and semaphores.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use profiler_common::sources::Cost;
use profiler_common::sources::lock::kind;

use super::{LOCK, begin_lock_wait, end};
use crate::kernel::sys;
use crate::kernel::task::Task;
use crate::sources::spans;
use crate::tables::maps::{self, Map};
use crate::tables::threads::{self, THREADS};
use crate::walk::stack::Start;

/// Spinning is left out, for a spinlock and for a mutex. It wakes nobody, and the kernel takes some spinlocks on behalf of this very
/// program. Besides, a wait's stack is taken with the lock held, which would take longer than most spins and so cause more of them.
#[btf_tracepoint(function = "contention_begin")]
pub fn contention_began(context: BtfTracePointContext) -> i32 {
    const SPINS: u32 = 1;
    const READS: u32 = 2;
    let flags = sys::argument::<u64>(context.as_ptr(), 1) as u32;
    (flags & SPINS == 0).then(|| {
        maps::run(context.as_ptr(), Cost::Lock, || {
            let (task, [address]) = (Task::current(), sys::peek::<[u64; 1]>(context.as_ptr() as u64, 0));
            let place = Some(task.place()).filter(|place| place.in_target() && maps::is_running())?;
            // A mutex says so each time that it goes back to sleep. And a futex may wait on a lock of the kernel's.
            let wait = &mut threads::thread(task).filter(|thread| !spans::is_open(&thread.lock.span))?.lock;
            (wait.kind, wait.address, wait.lock) = (kind::KERNEL, address, address);
            wait.is_kernel_reader = (flags & READS != 0).into();
            begin_lock_wait(wait, place.cgroup(), sys::now(), 0);
            None
        });
    });
    0
}

#[btf_tracepoint(function = "contention_end")]
pub fn contention_ended(context: BtfTracePointContext) -> i32 {
    maps::run(context.as_ptr(), Cost::Lock, || {
        let wait = &mut THREADS.at(Task::current().0.address())?.lock;
        let [address]: [u64; 1] = sys::peek(context.as_ptr() as u64, 0);
        (wait.kind == kind::KERNEL && wait.address == address).then_some(())?;
        spans::close(context.as_ptr(), Start::Kernel, LOCK.get(), 1 << (LOCK.get() & 63), end(wait)?)
    });
    0
}
