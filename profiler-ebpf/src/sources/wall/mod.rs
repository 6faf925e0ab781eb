//! Each thread's elapsed time, by stack and by state.
//!
//! Time is counted exactly at every switch, which is cheap. Stacks are what costs, so only some are taken:
//!
//! - Running time is summed without stacks. Userspace divides it among the thread's samples of the CPU clock.
//! - While waits are few, each takes its user stack as it begins.
//! - When they are many, a wait is judged once it is over and its length is known. The user stack is still the same when the
//!   scheduler returns to the thread, so it is taken then: for every long wait, and for a sample of the short ones.
//! - Before Linux 6.16 no program can run there, and the end of the system call serves instead. A preemption outside a call has
//!   no such moment. Some of those are sampled as they begin, and carry the time of the others.

mod open;
mod waits;

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use profiler_common::config::NO_SOURCE;
use profiler_common::sources::wall::{Account, Clock};
use profiler_common::tables::{RowKey, kind};
use profiler_common::threads::Thread;
use profiler_common::threads::state::{BLOCKED, RUNNABLE, RUNNING};

use crate::kernel::sys::{self, Typed};
use crate::kernel::task::Task;
use crate::settings::{Setting, config};
use crate::tables::maps::{self, Map};
use crate::tables::sums;
use crate::tables::threads::{THREADS, unpaused};
pub use open::{count_open, forget, resume, user_stack};

/// The number of the source for the first state. Those of the others follow it.
#[unsafe(no_mangle)]
static WALL: Setting<u8> = Setting(NO_SOURCE);

/// The group among whose samples running time is divided.
#[unsafe(no_mangle)]
static WALL_CLOCK: Setting<u8> = Setting(NO_SOURCE);

#[inline(always)]
fn is_on_chosen_cpu() -> bool {
    config!(some_cpus) == 0 || maps::is_chosen(sys::cpu())
}

/// The thread of `task`, if its time counts.
#[inline(always)]
fn counted(task: Task) -> Option<&'static mut Thread> {
    (task.place().in_target() && !task.is_exiting() && maps::is_running()).then(|| unpaused(task))?
}

/// Moves a thread's clock on to `next`, and puts the time that has passed where it belongs. Gives that time if it was spent runnable.
#[inline(always)]
fn turn(account: &mut Account, next: Clock, now: u64) -> u64 {
    let before = Clock(sys::swap(&mut account.clock, next.0));
    let ns = before.elapsed(now);
    match before.state() {
        RUNNING if is_on_chosen_cpu() => sys::add(&mut account.owed_ns[RUNNING as usize], ns),
        BLOCKED => sys::add(&mut account.blocked_ns, ns),
        state => return ns * u64::from(state == RUNNABLE),
    };
    0
}

/// The same for the current task. If the end of its last wait was missed, that wait gets no stack.
#[inline(always)]
fn turn_running(account: &mut Account, next: Clock, now: u64) {
    let runnable_ns = turn(account, next, now);
    if runnable_ns | sys::load(&account.blocked_ns) != 0 {
        sys::add(&mut account.unseen_ns[RUNNABLE as usize], runnable_ns);
        sys::add(&mut account.unseen_ns[BLOCKED as usize], sys::swap(&mut account.blocked_ns, 0));
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn charge_state(key: *mut RowKey, state: u64, ns: u64) -> u64 {
    // SAFETY: it is a key or null.
    let Some(key) = (unsafe { key.as_mut() }).filter(|key| ns != 0 && key.cgroup != 0) else { return 0 };
    key.source = WALL.get().wrapping_add(state as u8);
    if key.kind == kind::PENDING {
        sums::add_time(key, maps::half(), ns);
    } else {
        sums::add_span(key, maps::half(), ns);
    }
    0
}

#[inline(always)]
fn start(task: Task, state: u64) -> Option<u64> {
    Some(sys::replace(&mut counted(task)?.wall.clock, 0, Clock::new(state, sys::now()).0))
}

#[btf_tracepoint(function = "sched_wakeup_new")]
pub fn wall_birth(context: BtfTracePointContext) -> i32 {
    start(Task(Typed(sys::argument(context.as_ptr(), 0))), RUNNABLE);
    0
}

/// A command joins the target here.
#[btf_tracepoint(function = "sched_process_exec")]
pub fn wall_exec(_: BtfTracePointContext) -> i32 {
    start(Task::current(), RUNNING);
    0
}

/// A thread's life ends when it begins to exit.
#[btf_tracepoint(function = "sched_process_exit")]
pub fn wall_exit(_: BtfTracePointContext) -> i32 {
    let task = Task::current();
    let place = task.place();
    let Some(Thread { wall: account, is_paused: 0, .. }) = THREADS.at(task.0.address()) else { return 0 };
    if place.in_target() && maps::is_running() {
        turn_running(account, Clock(0), sys::now());
        let mut key = sums::key(0, place.cgroup());
        task.describe(&mut key);
        key.kind = kind::PENDING;
        take_owed(account, |state, ns| _ = charge_state(&mut key, state, ns));
    }
    0
}

/// Gives `each` a state and the time in it that no sample has carried.
#[inline(always)]
fn take_owed(account: &mut Account, mut each: impl FnMut(u64, u64)) {
    sys::add(&mut account.owed_ns[RUNNABLE as usize], sys::swap(&mut account.preempted_ns, 0));
    for state in [RUNNING, RUNNABLE, BLOCKED] {
        let unseen_ns = sys::swap(&mut account.unseen_ns[state as usize], 0);
        each(state, sys::swap(&mut account.owed_ns[state as usize], 0) + unseen_ns);
    }
}

/// Counts the running time so far of the current task, whose sample has the row of `key`. That keeps the time under the name and the
/// cgroup that the samples have, also if those change.
#[inline(always)]
pub fn sampled(key: &mut RowKey) {
    if WALL_CLOCK.get() != NO_SOURCE && key.source == WALL_CLOCK.get() {
        charge_running(key);
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn charge_running(key: *mut RowKey) -> u64 {
    // Before Linux 6.8 a global function is verified even if no call of it can be reached.
    if WALL.get() == NO_SOURCE {
        return 0;
    }
    // SAFETY: it is a key or null.
    let (Some(key), Some(thread)) = (unsafe { key.as_mut() }, counted(Task::current())) else { return 0 };
    let now = sys::now();
    turn_running(&mut thread.wall, Clock::new(RUNNING, now), now);
    (key.user, key.kernel, key.page, key.kind) = (0, 0, 0, kind::PENDING);
    charge_state(key, RUNNING, sys::swap(&mut thread.wall.owed_ns[RUNNING as usize], 0))
}
