//! The part that wall time has in a sweep.

use profiler_common::config::NO_SOURCE;
use profiler_common::sources::wall::{Account, Clock, plan};
use profiler_common::threads::state::{BLOCKED, RUNNING};
use profiler_common::threads::{Part, Thread, part, sweep};

use super::{WALL, take_owed};
use crate::kernel::sys;
use crate::sources::sweep::Visit;
use crate::walk::stack::UNSENT;

/// The user stack that a thread's current wait has taken.
#[inline(always)]
pub fn user_stack(thread: &Thread) -> Option<u64> {
    let account = &thread.wall;
    let is_taken = Clock(account.clock).state() != RUNNING && sys::load(&account.plan) <= plan::TAKEN_FOR_OTHERS;
    Some(account.user).filter(|&user| is_taken && thread.is_paused == 0 && user > UNSENT)
}

/// Stops the clock of a thread that has left the target.
#[inline(always)]
pub fn forget(thread: &mut Thread) {
    thread.wall.clock = 0;
}

/// Voids what is left from before a pause. The sweep then starts the clock anew.
#[inline(always)]
pub fn resume(thread: &mut Thread) {
    let Account { clock, blocked_ns, preempted_ns, owed_ns, unseen_ns, .. } = &mut thread.wall;
    for words in [[clock, blocked_ns, preempted_ns], owed_ns.each_mut(), unseen_ns.each_mut()] {
        words.into_iter().for_each(|word| sys::store(word, 0));
    }
}

#[inline(always)]
pub fn count_open(thread: &mut Thread, visit: &mut Visit) {
    if WALL.get() != NO_SOURCE {
        count_open_wall(&mut thread.wall, visit);
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn count_open_wall(account: *mut Account, visit: *mut Visit) -> u64 {
    // SAFETY: each is part of a map value, or null.
    let (Some(account), Some(visit)) = (unsafe { (account.as_mut(), visit.as_mut()) }) else { return 0 };
    let (clock, now, kernel) = (Clock(sys::load(&account.clock)), visit.now, visit.report.key.kernel);
    if clock.0 == 0 {
        account.plan = plan::AT_RETURN;
        return sys::replace(&mut account.clock, 0, Clock::new(visit.report.state, now).0);
    }
    let (state, ns) = (clock.state(), clock.elapsed(now));
    let is_taken = ns != 0
        && (state == RUNNING || visit.takes(ns))
        && sys::replace(&mut account.clock, clock.0, Clock::new(state, now).0) == clock.0;
    let report = |visit: &mut Visit, kind, state: u64, ns| {
        if ns != 0 {
            visit.add(Part { sources: 1 << ((u64::from(WALL.get()) + state) & 63), kind, ns, age_ns: 0, kernel });
        }
    };
    if is_taken && state == RUNNING {
        sys::add(&mut account.owed_ns[RUNNING as usize], ns);
    } else if is_taken {
        report(visit, part::OPEN, state, ns);
        report(visit, part::OPEN, BLOCKED, sys::swap(&mut account.blocked_ns, 0));
    }
    if visit.mode >= sweep::CUT {
        take_owed(account, |state, ns| report(visit, part::UNSAMPLED, state, ns));
    }
    0
}
