//! Waits for the locks of user code, which sleep in `futex`.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use profiler_common::config::NO_SOURCE;
use profiler_common::hash;
use profiler_common::sources::Cost;
use profiler_common::sources::lock::{FUTEX_PRIVATE, Wait, hint, kind};
use profiler_common::threads::{Thread, state, sweep};

use super::{LOCK, begin_lock_wait, cancel, end};
use crate::kernel::futex::{self, is_in_futex};
use crate::kernel::task::Task;
use crate::kernel::{arch, sys};
use crate::settings::{config, offset};
use crate::sources::spans;
use crate::sources::sweep::Visit;
use crate::tables::maps::{self, Map};
use crate::tables::threads::{self, THREADS};
use crate::walk::stack::Start;

/// Says in `wait` what the futex call of `task` waits for, given a value of [`hint`].
#[inline(always)]
fn identify(wait: &mut Wait, task: Task, hint: u64) {
    let call = futex::call(task.user_registers());
    (wait.kind, wait.address) = match hint {
        // A condition variable's counter passes through the values of a lock, but begins below them.
        hint::NONE if call.address == wait.counter && call.kind() != kind::FUTEX => (kind::OTHER, call.address),
        hint::NONE => (call.kind(), call.address),
        hint::NO_LOCK => (kind::OTHER, 0),
        monitor => (kind::FUTEX, monitor),
    };
    if wait.kind == kind::OTHER {
        wait.counter = wait.address;
    }
    // Processes that share a lock have nearly always forked from one, and so have it at one address.
    let process = if call.operation & FUTEX_PRIVATE == 0 { 0 } else { task.0.get::<u32>(offset!(task_tgid)).into() };
    (wait.lock, wait.is_followed) = (hash::mix(hash::mix(config!(seed), process), wait.address), 1);
}

/// Whether the futex of `wait` has a value that no lock has. The current task must be in the waiter's process.
#[inline(always)]
pub fn is_counter(wait: &Wait) -> bool {
    let value = || sys::peek_user::<u32>(wait.address).unwrap_or(0);
    wait.kind == kind::FUTEX_UP_TO_2 && value() > 2 || wait.kind == kind::FUTEX_UP_TO_3 && value() > 3
}

#[btf_tracepoint(function = "sys_enter")]
pub fn futex_entered(context: BtfTracePointContext) -> i32 {
    maps::run(context.as_ptr(), Cost::Lock, || {
        (sys::argument::<i64>(context.as_ptr(), 1) == arch::FUTEX.into()).then_some(())?;
        let task = Task::current();
        let (call, place) = (futex::call(task.user_registers()), task.place());
        if !call.waits() || !place.in_target() || !maps::is_running() || !arch::is_64_bit(task.user_registers()) {
            return None;
        }
        let wait = &mut threads::thread(task)?.lock;
        cancel(wait);
        let hint = futex::hint(&mut wait.java);
        identify(wait, task, hint);
        begin_lock_wait(wait, place.cgroup(), sys::now(), 0);
        None
    });
    0
}

/// Whether a sweep has met the futex wait of a thread that is not followed yet. A wait for a lock of the kernel's leaves a time here too.
#[inline(always)]
fn is_met(wait: &Wait) -> bool {
    wait.joined_ns != 0 && wait.kind != kind::KERNEL
}

/// How long a wait had lasted when a sweep first met it.
#[inline(always)]
fn age_when_met(wait: &Wait) -> u64 {
    wait.joined_ns.saturating_sub(wait.span.began_ns)
}

/// Opens a wait of the current task that a sweep has met, and that is ending before the next could open it. Its release has passed
/// unseen, so it joins no lock: the next release there is not to blame for it.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn open_unwalked_wait(wait: *mut Wait) -> u64 {
    // SAFETY: it is part of a map value, or null.
    let Some(wait) = (unsafe { wait.as_mut() }) else { return 0 };
    let task = Task::current();
    if futex::call(task.user_registers()).waits() && sys::swap(&mut wait.is_followed, 1) == 0 {
        let hint = futex::hint(&mut wait.java);
        identify(wait, task, hint);
        if wait.kind != kind::OTHER {
            let age_ns = age_when_met(wait);
            wait.lock_made_ns = 0;
            spans::open(&mut wait.span, wait.joined_ns, age_ns);
        }
    }
    0
}

#[btf_tracepoint(function = "sys_exit")]
pub fn futex_left(context: BtfTracePointContext) -> i32 {
    const EAGAIN: i64 = 11;
    const ETIMEDOUT: i64 = 110;
    maps::run(context.as_ptr(), Cost::Lock, || {
        let task = Task::current();
        is_in_futex(task.user_registers()).then_some(())?;
        let wait = &mut THREADS.at(task.0.address())?.lock;
        if wait.is_followed == 0 && is_met(wait) {
            open_unwalked_wait(wait);
        }
        spans::is_open(&wait.span).then_some(())?;
        // With the first error the lock had changed before the thread could sleep. What times out is far more often a condition.
        let error = -sys::argument::<i64>(context.as_ptr(), 1);
        let was_no_wait = error == EAGAIN || error == ETIMEDOUT && wait.kind == kind::FUTEX_UP_TO_3 || is_counter(wait);
        // If this call is not one that waits, the kernel has skipped this program at the end of the one that did.
        if was_no_wait || !futex::call(task.user_registers()).waits() {
            cancel(wait);
        }
        spans::close(context.as_ptr(), Start::Entry, LOCK.get(), 1 << (LOCK.get() & 63), end(wait)?)
    });
    0
}

/// Opens a wait for a futex that began unseen.
#[inline(always)]
pub fn discover(task: Task, thread: &mut Thread, visit: &mut Visit) {
    if LOCK.get() == NO_SOURCE || visit.report.state != state::BLOCKED || task.is_kernel_thread() {
        return;
    }
    let (registers, wait) = (task.user_registers(), &mut thread.lock);
    if !is_in_futex(registers) {
        // An earlier sweep has opened it just as it ended.
        if wait.kind != kind::KERNEL {
            cancel(wait);
        }
    } else if wait.is_followed == 0 && arch::is_in_syscall(registers) && futex::call(registers).waits() {
        // Its time counts from the first sweep that met it, however long the walk takes.
        if !is_met(wait) {
            (wait.kind, wait.span.began_ns) = (kind::OTHER, visit.now.saturating_sub(visit.report.state_ns));
            wait.joined_ns = visit.now;
        }
        // The walk gives the hint. The last sweep cannot wait for that, and goes by the call's arguments alone.
        if thread.sleep.walks == 0 && visit.mode != sweep::LAST {
            visit.report.wants_walk = 1;
        } else if sys::swap(&mut wait.is_followed, 1) == 0 {
            identify(wait, task, thread.sleep.futex_hint);
            begin_lock_wait(wait, visit.report.key.cgroup, sys::load(&wait.joined_ns), age_when_met(wait));
        }
    }
}
