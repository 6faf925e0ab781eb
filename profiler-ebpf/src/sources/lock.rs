//! Waits for locks, and the releases that end them.
//!
//! A release that wakes a waiter is blamed for all the waiting since the release before, by every waiter. So in a convoy the slow
//! holder gets the whole queue's time, and the waiters that then pass the lock on get only what that takes.

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::macros::{btf_tracepoint, map};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::BtfTracePointContext;
use profiler_common::config::NO_SOURCE;
use profiler_common::sources::Cost;
use profiler_common::sources::lock::{FUTEX_PRIVATE, Lock, Unblamed, Wait, hint, kind};
use profiler_common::tables::{RowKey, kind as row};
use profiler_common::threads::{Thread, state};
use profiler_common::{bucket, hash};

use super::spans::{self, Ended};
use super::sweep::Visit;
use crate::kernel::arch;
use crate::kernel::futex::{self, is_in_futex};
use crate::kernel::sys::{self, Typed};
use crate::kernel::task::Task;
use crate::settings::{Setting, config, offset};
use crate::tables::maps::{self, Map};
use crate::tables::sums;
use crate::tables::threads::{self, THREADS};
use crate::walk::stack::{self, Start};

/// The number of the source for waiters. That for holders follows it.
#[unsafe(no_mangle)]
static LOCK: Setting<u8> = Setting(NO_SOURCE);
/// A lock that has had no waiter for this long begins afresh.
const PAUSE_NS: u64 = 20_000_000;

/// Userspace removes those that are no longer waited for.
#[map]
static LOCKS: HashMap<u64, Lock> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);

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

/// Opens a wait that has been identified, and has lasted for `age_ns`. If there is no room for its lock, it is blamed on no release.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn begin_lock_wait(wait: *mut Wait, cgroup: u64, now: u64, age_ns: u64) -> u64 {
    // SAFETY: it is part of a map value, or null.
    let Some(wait) = (unsafe { wait.as_mut() }).filter(|wait| wait.kind != kind::OTHER) else { return 0 };
    let made = || {
        LOCKS.put(
            wait.lock,
            &Lock { unblamed: 0, made_ns: now, used_ns: now, cgroup, release: sums::key(0, 0) },
            false,
        );
        LOCKS.at(wait.lock)
    };
    let lock = LOCKS.at(wait.lock).or_else(made);
    (wait.lock_made_ns, wait.joined_ns, wait.is_woken) = (0, now, 0);
    if let Some(lock) = lock {
        // The last waiters gave up, or got it by spinning, so their time is not the next release's. A JVM gives up too, but
        // comes back at once.
        if Unblamed(sys::load(&lock.unblamed)).waiters() == 0
            && (wait.kind == kind::KERNEL || now > lock.used_ns + PAUSE_NS)
        {
            blame_no_release(lock.cgroup, take_unblamed(lock, now));
        }
        (lock.used_ns, lock.cgroup, wait.lock_made_ns) = (now, cgroup, lock.made_ns);
        sys::add(&mut lock.unblamed, Unblamed::begin(now));
    }
    spans::open(&mut wait.span, now, age_ns);
    0
}

#[inline(always)]
fn take_unblamed(lock: &mut Lock, now: u64) -> u64 {
    let ns = Unblamed(sys::load(&lock.unblamed)).ns(now);
    sys::add(&mut lock.unblamed, Unblamed::blamed(ns));
    ns
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn blame_no_release(cgroup: u64, ns: u64) -> u64 {
    if let Some(half) = maps::running_half().filter(|_| ns != 0) {
        let mut key = sums::key(LOCK.get() + 1, cgroup);
        key.kind = row::NO_RELEASE;
        sums::add_weight(&mut key, half, ns);
    }
    0
}

/// The lock that has `wait` among its waiters. Userspace may have removed it just as the wait began.
#[inline(always)]
fn lock_of(wait: &Wait) -> Option<&'static mut Lock> {
    LOCKS.at(wait.lock).filter(|lock| lock.made_ns == wait.lock_made_ns)
}

/// Ends a wait as if it had never begun.
#[inline(always)]
fn cancel(wait: &mut Wait) {
    if spans::end(&mut wait.span, 0).is_some()
        && let Some(lock) = lock_of(wait)
    {
        sys::add(&mut lock.unblamed, Unblamed::end(wait.joined_ns));
    }
}

#[inline(always)]
fn end(wait: &mut Wait) -> Option<Ended> {
    let now = sys::now();
    let span = spans::end(&mut wait.span, now)?;
    if let Some(lock) = lock_of(wait) {
        sys::add(&mut lock.unblamed, Unblamed::end(now));
        lock.used_ns = now;
        // Until the thread that was woken runs, the others are still waiting because of that release.
        if wait.is_woken != 0 {
            blame_release(lock, now, 0);
        }
    } else {
        blame_no_release(Task::current().place().cgroup(), now - wait.joined_ns);
    }
    Some(span)
}

/// Blames the waiting so far on the latest release, as so many `samples`.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn blame_release(lock: *mut Lock, now: u64, samples: u64) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(lock) = (unsafe { lock.as_mut() }) else { return 0 };
    let (ns, mut key) = (take_unblamed(lock, now), sums::key(0, 0));
    sys::assign::<RowKey>(&mut key, &lock.release);
    if key.cgroup != 0
        && let Some(row) = maps::running_half().and_then(|half| sums::row(&mut key, half))
    {
        sys::add(&mut row.sums.samples, samples);
        sys::add(&mut row.sums.weight, ns);
    }
    0
}

/// Whether the futex of `wait` has a value that no lock has. The current task must be in the waiter's process.
#[inline(always)]
fn is_counter(wait: &Wait) -> bool {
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
        if error == EAGAIN || error == ETIMEDOUT && wait.kind == kind::FUTEX_UP_TO_3 || is_counter(wait) {
            cancel(wait);
        }
        spans::close(context.as_ptr(), Start::Entry, LOCK.get(), 1 << (LOCK.get() & 63), end(wait)?)
    });
    0
}

/// Spinlocks are left out. Their waits wake nobody, and the kernel takes some on behalf of this very program.
#[btf_tracepoint(function = "contention_begin")]
pub fn contention_began(context: BtfTracePointContext) -> i32 {
    const SPINS: u32 = 1;
    const MUTEX: u32 = 32;
    (sys::argument::<u64>(context.as_ptr(), 1) as u32 & (SPINS | MUTEX) != SPINS).then(|| {
        maps::run(context.as_ptr(), Cost::Lock, || {
            let (task, [address]) = (Task::current(), sys::peek::<[u64; 1]>(context.as_ptr() as u64, 0));
            let place = Some(task.place()).filter(|place| place.in_target() && maps::is_running())?;
            // A mutex says so twice, when it spins and when it sleeps. And a futex may wait on a lock of the kernel's.
            let wait = &mut threads::thread(task).filter(|thread| !spans::is_open(&thread.lock.span))?.lock;
            (wait.kind, wait.address, wait.lock) = (kind::KERNEL, address, address);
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

/// Whether `holder` is in a call that can wake the futex of `waiter`, and was not merely interrupted by the timer that does.
#[inline(always)]
fn may_release(holder: Task, waiter: Task) -> bool {
    let process = |task: Task| task.0.get::<u32>(offset!(task_tgid));
    let is_shared = || futex::call(waiter.user_registers()).operation & FUTEX_PRIVATE == 0;
    is_in_futex(holder.user_registers())
        && !futex::call(holder.user_registers()).waits()
        && (process(holder) == process(waiter) || is_shared())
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
        let (place, ns) = (holder.place(), Unblamed(sys::load(&lock.unblamed)).ns(sys::now()));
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
        wait.is_woken = 1;
        blame_release(lock, sys::now(), 1);
        None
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
        if thread.sleep.walks == 0 {
            visit.report.wants_walk = 1;
        } else if sys::swap(&mut wait.is_followed, 1) == 0 {
            identify(wait, task, thread.sleep.futex_hint);
            begin_lock_wait(wait, visit.report.key.cgroup, sys::load(&wait.joined_ns), age_when_met(wait));
        }
    }
}

#[inline(always)]
pub fn count_open(thread: &mut Thread, visit: &mut Visit) {
    if LOCK.get() != NO_SOURCE {
        let kernel = if thread.lock.kind == kind::KERNEL { visit.report.key.kernel } else { 0 };
        visit.count(&mut thread.lock.span, LOCK.get(), 1 << (LOCK.get() & 63), kernel);
    }
}
