//! Context switches and wake-ups: charging counters, and timing waits for a CPU and time spent blocked.

use core::ffi::c_void;

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use profiler_common::config::NO_SOURCE;
use profiler_common::sources::Cost;
use profiler_common::tables::{Cpu, RowKey, Turn, kind};
use profiler_common::threads::{StackIds, Thread, state};

use super::counters;
use super::spans::{self, Ended};
use super::sweep::Visit;
use super::turns::{self, Blame};
use crate::kernel::sys::{self, Typed};
use crate::kernel::task::{Place, Task};
use crate::settings::{Setting, config};
use crate::tables::maps::{self, Map};
use crate::tables::sums::{self, Series};
use crate::tables::threads::{THREADS, found_stack, unpaused};
use crate::walk::stack::{self, Start};

/// The numbers of the two sources.
#[unsafe(no_mangle)]
static RUNQ: Setting<u8> = Setting(NO_SOURCE);
#[unsafe(no_mangle)]
static OFFCPU: Setting<u8> = Setting(NO_SOURCE);

#[inline(always)]
fn times_runq() -> bool {
    RUNQ.get() != NO_SOURCE
}

#[inline(always)]
fn times_offcpu() -> bool {
    OFFCPU.get() != NO_SOURCE
}

#[inline(always)]
fn takes_stacks() -> bool {
    sums::takes_stacks(RUNQ.get()) || sums::takes_stacks(OFFCPU.get())
}

#[btf_tracepoint(function = "sched_switch")]
pub fn switch(context: BtfTracePointContext) -> i32 {
    maps::run(context.as_ptr(), Cost::Scheduler, || {
        let context = context.as_ptr();
        let (from, to) = (Task(Typed(sys::argument(context, 1))), Task(Typed(sys::argument(context, 2))));
        let (from_place, to_place) = (from.place(), to.place());
        if config!(reads_at_switch) != 0 {
            counters::follow_move(from, from_place);
            if counters::owner_changes(from_place, to_place) {
                counters::charge(from_place, true);
            }
            counters::hand_over(to, to_place);
        }
        let in_target = from_place.in_target() || to_place.in_target();
        // Nobody waits for an idle CPU, so outside the target only a change from one cgroup to another is worth the
        // time that reading the clock takes.
        let handover = from_place != to_place && from_place != Place::NOWHERE && to_place != Place::NOWHERE;
        if !(times_runq() && (in_target || handover) || times_offcpu() && in_target) {
            return None;
        }
        let now = sys::now();
        if to_place.in_target() {
            arrive(to, to_place, from_place, now);
        }
        if times_runq() && from_place.cgroup() != to_place.cgroup() {
            turns::add(&mut maps::this_cpu()?.turns, Turn { end_ns: now, cgroup: from_place.cgroup() });
        }
        if from_place.in_target() {
            leave(context, from, now);
        }
        None
    });
    0
}

/// Whether the task that a `sched_switch` is from could have gone on.
#[inline(always)]
pub fn stays_runnable(context: *mut c_void, task: Task) -> bool {
    sys::argument::<u64>(context, 0) != 0 || task.is_runnable()
}

/// Opens the span of a task that leaves the CPU. Its stack is taken now: when the span ends, another task is current.
#[inline(always)]
fn leave(context: *mut c_void, task: Task, now: u64) -> u64 {
    let runnable = stays_runnable(context, task);
    let wanted = if runnable { times_runq() } else { times_offcpu() || takes_stacks() };
    if !wanted || !maps::is_running() {
        return 0;
    }
    let Some(thread) = unpaused(task) else { return 0 };
    thread.switches = task.switches();
    let (opened, other) = if runnable {
        (&mut thread.runnable, &mut thread.blocked)
    } else {
        (&mut thread.blocked, &mut thread.runnable)
    };
    other.counted_ns = 0;
    spans::open(opened, now, 0);
    if takes_stacks() {
        let mut key = sums::key(0, 0);
        stack::take(context, Start::Kernel, &mut key);
        thread.stack = StackIds { user: key.user, kernel: key.kernel, kind: key.kind.into() };
    }
    0
}

/// Drops what is left of an earlier wait, whose end or whose successor's start was not seen. Says whether there was any to drop.
#[inline(always)]
fn renew(task: Task, thread: &mut Thread) -> bool {
    let (earlier, switches) = (sys::load(&thread.switches), task.switches());
    let is_stale = earlier != switches && sys::replace(&mut thread.switches, earlier, switches) == earlier;
    if is_stale {
        (thread.stack.kind, thread.runnable.counted_ns, thread.blocked.counted_ns) = (kind::BARE.into(), 0, 0);
    }
    is_stale
}

/// Attached to `sched_wakeup` and `sched_wakeup_new`. The current task and CPU are the waker's, so only the
/// argument counts.
#[inline(always)]
fn wake(context: BtfTracePointContext) -> i32 {
    maps::run(context.as_ptr(), Cost::Scheduler, || {
        let task = Task(Typed(sys::argument(context.as_ptr(), 0)));
        let place = task.place();
        if !place.in_target() || !maps::is_running() {
            return None;
        }
        let (thread, now) = (unpaused(task)?, sys::now());
        renew(task, thread);
        // It was preempted on its way to sleep, and has been waiting since.
        if spans::is_open(&thread.runnable) {
            return None;
        }
        if let Some(span) = spans::end(&mut thread.blocked, now)
            && times_offcpu()
            && maps::is_chosen(task.cpu())
        {
            close(task, thread, sums::key(OFFCPU.get(), place.cgroup()), span, 0, now);
        }
        spans::open(&mut thread.runnable, now, 0);
        None
    });
    0
}

#[btf_tracepoint(function = "sched_wakeup")]
pub fn wakeup(context: BtfTracePointContext) -> i32 {
    wake(context)
}

#[btf_tracepoint(function = "sched_wakeup_new")]
pub fn wakeup_new(context: BtfTracePointContext) -> i32 {
    wake(context)
}

/// Closes the wait of a task that gets the CPU from a task at `holder`.
#[inline(never)]
fn arrive(task: Task, place: Place, holder: Place, now: u64) -> u64 {
    if !times_runq() {
        return 0;
    }
    let Some(thread) = THREADS.at(task.0.address()).filter(|thread| thread.is_paused == 0) else { return 0 };
    let Some(span) = spans::end(&mut thread.runnable, now) else { return 0 };
    if thread.switches != task.switches() || maps::running_half().is_none() {
        return 0;
    }
    let Some(Cpu { turns, blamed_turn: turn, idle_ns, .. }) = maps::this_cpu() else { return 0 };
    let (since, waiter) = (now - span.ns, place.cgroup());
    let one_holder = turns::earlier(turns, 0).end_ns <= since;
    *idle_ns = 0;
    if one_holder && holder == Place::NOWHERE {
        *idle_ns = span.ns;
    } else if !one_holder || holder.cgroup() != waiter {
        *turn = Turn { end_ns: now, cgroup: holder.cgroup() };
        Blame { turns, turn, idle_ns, since, waiter, source: RUNQ.get() }.share();
    }
    close(task, thread, sums::key(RUNQ.get(), waiter), span, *idle_ns, now);
    0
}

/// Counts a wait that has just ended, for the source and the cgroup of `key`.
#[inline(always)]
fn close(task: Task, thread: &Thread, mut key: RowKey, span: Ended, idle_ns: u64, now: u64) {
    let half = maps::half();
    key.page = sums::observe(key.cgroup, Series::new(key.source, 0, half), span.ns, idle_ns, now);
    if sums::wants_stack(key.source, span.ns) {
        task.describe(&mut key);
        let found = if thread.stack.kind == kind::BARE.into() { found_stack(task, thread) } else { None };
        let stack = found.unwrap_or(&thread.stack);
        key.kind = stack.kind as u8;
        if key.kind == kind::STACK {
            (key.user, key.kernel) = (stack.user, stack.kernel);
        }
        sums::add_span(&mut key, half, span.rest_ns);
    }
}

/// Voids what is left from before a pause.
#[inline(always)]
pub fn resume(thread: &mut Thread) {
    thread.switches = u64::MAX;
    for span in [&mut thread.runnable, &mut thread.blocked] {
        sys::store(&mut span.counted_ns, 0);
    }
}

/// Opens a wait that began unseen.
#[inline(always)]
pub fn discover(task: Task, thread: &mut Thread, visit: &Visit) {
    if (times_runq() || times_offcpu()) && visit.report.state != state::RUNNING && renew(task, thread) {
        let span = if visit.report.state == state::RUNNABLE { &mut thread.runnable } else { &mut thread.blocked };
        spans::open(span, visit.now, visit.report.state_ns);
    }
}

/// The stack with which the thread has left the CPU, if that was taken.
#[inline(always)]
pub fn stack_at_switch<'a>(thread: &'a Thread, visit: &Visit) -> Option<&'a StackIds> {
    (thread.switches == visit.report.sleeper.switches && thread.stack.kind == kind::STACK.into())
        .then_some(&thread.stack)
}

#[inline(always)]
pub fn count_open(thread: &mut Thread, visit: &mut Visit) {
    if visit.report.state == state::RUNNING || thread.switches != visit.report.sleeper.switches {
        return;
    }
    let kernel = stack_at_switch(thread, visit).map_or(visit.report.key.kernel, |stack| stack.kernel);
    for (source, span) in [(RUNQ.get(), &mut thread.runnable), (OFFCPU.get(), &mut thread.blocked)] {
        if source != NO_SOURCE {
            visit.count(span, source, 1 << (source & 63), kernel);
        }
    }
}
