//! Waits for locks, and the releases that end them.
//!
//! A release that wakes a waiter is blamed for all the waiting since the release before, by every waiter. So in a convoy the slow
//! holder gets the whole queue's time, and the waiters that then pass the lock on get only what that takes.

mod futex_waits;
mod kernel_waits;
mod release;

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::macros::map;
use aya_ebpf::maps::HashMap;
use profiler_common::config::NO_SOURCE;
use profiler_common::sources::lock::{Lock, Unblamed, Wait, kind};
use profiler_common::tables::{RowKey, kind as row};
use profiler_common::threads::Thread;

use super::spans::{self, Ended};
use super::sweep::Visit;
use crate::kernel::sys;
use crate::kernel::task::Task;
use crate::settings::Setting;
use crate::tables::maps::{self, Map};
use crate::tables::sums;
pub use futex_waits::discover;

/// The number of the source for waiters. That for holders follows it.
#[unsafe(no_mangle)]
static LOCK: Setting<u8> = Setting(NO_SOURCE);
/// A lock that has had no waiter for this long begins afresh.
const PAUSE_NS: u64 = 20_000_000;

/// Userspace removes those that are no longer waited for.
#[map]
static LOCKS: HashMap<u64, Lock> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);

/// Opens a wait that has been identified, and has lasted for `age_ns`. If there is no room for its lock, it is blamed on no release.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn begin_lock_wait(wait: *mut Wait, cgroup: u64, now: u64, age_ns: u64) -> u64 {
    // SAFETY: it is part of a map value, or null.
    let Some(wait) = (unsafe { wait.as_mut() }).filter(|wait| wait.kind != kind::OTHER) else { return 0 };
    let made = || {
        LOCKS.put(
            wait.lock,
            &Lock { unblamed: 0, made_ns: now, used_ns: now, woke_all_ns: 0, cgroup, release: sums::key(0, 0) },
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
        sums::add_time(&mut key, half, ns);
    }
    0
}

/// The lock that has `wait` among its waiters. Userspace may have removed it just as the wait began.
#[inline(always)]
fn lock_of(wait: &Wait) -> Option<&'static mut Lock> {
    LOCKS.at(wait.lock).filter(|lock| lock.made_ns == wait.lock_made_ns)
}

/// Ends a wait without counting it. What a sweep has counted already stays in `lock`, and so must stay in `lock-holder` too.
#[inline(always)]
fn cancel(wait: &mut Wait) {
    let counted_ns = sys::swap(&mut wait.span.counted_ns, 0);
    if counted_ns != 0
        && let Some(lock) = lock_of(wait)
    {
        sys::add(&mut lock.unblamed, Unblamed::end(counted_ns));
    }
}

/// A wait that outlasts the capture stays among its lock's waiters, so that both sides count it up to the last sweep.
#[inline(always)]
fn end(wait: &mut Wait) -> Option<Ended> {
    maps::is_running().then_some(())?;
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
    // Once the capture has ended, the time stays with the lock, where userspace finds it.
    // SAFETY: it is a map value or null.
    let Some(lock) = (unsafe { lock.as_mut() }).filter(|_| maps::is_running()) else { return 0 };
    let (ns, mut key) = (take_unblamed(lock, now), sums::key(0, 0));
    sys::assign::<RowKey>(&mut key, &lock.release);
    if key.cgroup != 0
        && let Some(row) = maps::running_half().and_then(|half| sums::row(&mut key, half, ns))
    {
        sys::add(&mut row.sums.samples, samples);
        sys::add(&mut row.sums.weight, ns);
    }
    0
}

#[inline(always)]
pub fn count_open(thread: &mut Thread, visit: &mut Visit) {
    if LOCK.get() != NO_SOURCE {
        let kernel = if thread.lock.kind == kind::KERNEL { visit.report.key.kernel } else { 0 };
        visit.count(&mut thread.lock.span, LOCK.get(), 1 << (LOCK.get() & 63), kernel);
    }
}
