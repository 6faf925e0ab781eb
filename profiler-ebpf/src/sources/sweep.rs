//! The sweep over all threads, which finds waits that began unseen and counts those that are still open.

use core::ffi::c_void;

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::Array;
use aya_ebpf::programs::RawTracePointContext;
use profiler_common::sources::Cost;
use profiler_common::tables::kind;
use profiler_common::threads::{MOST_PARTS, OpenSpan, Part, Report, Sleeper, Thread, part, state, sweep};

use super::{lock, scheduler, spans, syscall, wall};
use crate::kernel::scheduler_clock::time_in_state;
use crate::kernel::sys::{self, Typed};
use crate::kernel::task::Task;
use crate::settings::config;
use crate::tables::maps::{self, Map};
use crate::tables::sums;
use crate::tables::threads::{self, THREADS};
use crate::walk::stack::{self, UNSENT};

/// A wait that is younger than this is likely to end before its stack could be walked from outside.
const YOUNG_NS: u64 = 10_000_000;
/// One that is this old and still has no stack is counted without, so that its time stays in its interval.
const OLD_NS: u64 = 2_000_000_000;

/// Only one sweep runs at a time.
#[map]
static VISIT: Array<Visit> = Array::with_max_entries(1, 0);

/// The sweep's work on one thread.
#[repr(C)]
pub struct Visit {
    pub now: u64,
    /// A value of [`sweep`].
    pub mode: u64,
    pub report: Report,
}

impl Visit {
    #[inline(always)]
    pub fn add(&mut self, part: Part) {
        self.report.parts[sys::opaque(self.report.part_count) as usize % MOST_PARTS] = part;
        self.report.part_count += 1;
    }

    /// Whether to take the time so far of a wait that is this old. If it lacks only its stack, that is asked for.
    #[inline(always)]
    pub fn takes(&mut self, age_ns: u64) -> bool {
        if self.report.state == state::RUNNING || self.report.key.kind == kind::STACK {
            return self.report.state != state::RUNNING;
        }
        self.report.wants_walk |= u64::from(age_ns >= YOUNG_NS || self.mode >= sweep::LAST);
        self.mode >= sweep::LAST || self.mode == sweep::CUT && age_ns >= OLD_NS
    }

    /// Reports `span` if it is open, for a set of `sources` that all have the threshold of `source`. `kernel` is that half of its stack.
    #[inline(always)]
    pub fn count(&mut self, span: &mut OpenSpan, source: u8, sources: u64, kernel: u64) {
        count_open_span(self, span, source.into(), sources, kernel);
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn count_open_span(visit: *mut Visit, span: *mut OpenSpan, source: u64, sources: u64, kernel: u64) -> u64 {
    // SAFETY: each is part of a map value, or null.
    let (Some(visit), Some(span)) = (unsafe { (visit.as_mut(), span.as_mut()) }) else { return 0 };
    if !spans::is_open(span) {
        return 0;
    }
    let (counted_ns, age_ns) = (sys::load(&span.counted_ns), visit.now.saturating_sub(sys::load(&span.began_ns)));
    let is_taken = (1..visit.now).contains(&counted_ns)
        && sums::wants_stack(source as u8, age_ns)
        && visit.takes(age_ns)
        && sys::replace(&mut span.counted_ns, counted_ns, visit.now) == counted_ns;
    visit.add(Part {
        sources,
        kind: part::OPEN,
        ns: if is_taken { visit.now - counted_ns } else { 0 },
        age_ns,
        kernel,
    });
    0
}

/// The kernel runs it for each task while userspace reads its output. The context has the output, and then the task or null.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
pub fn sweep(context: *mut c_void) -> i32 {
    let task = Task(Typed(sys::argument(context, 1)));
    if !task.0.0.is_null()
        && let Some(report) = visit(task)
    {
        let output = Typed(sys::argument(context, 0)).follow(0).0.cast_mut().cast();
        // SAFETY: the size is the report's.
        unsafe { helper::bpf_seq_write(output, (&raw const *report).cast(), size_of::<Report>() as u32) };
    }
    0
}

#[inline(always)]
fn visit(task: Task) -> Option<&'static Report> {
    let (place, control) = (task.place(), maps::control()?);
    if control.sweep_ns == 0 {
        control.sweep_ns = sys::now();
    }
    if !place.in_target() || task.is_exiting() || !maps::is_chosen(task.cpu()) {
        if !place.in_target() {
            wall::forget(THREADS.at(task.0.address())?);
        }
        return None;
    }
    let (thread, visit) = (threads::thread(task)?, VISIT.at(0)?);
    (visit.now, visit.mode) = (control.sweep_ns, control.sweep);
    let is_paused = sys::load(&control.waits_paused);
    if thread.is_paused != is_paused {
        // Sweeps take the threads in the same order, so each then goes unpaused for as long as the others.
        visit.now = sys::now();
        if is_paused == 0 {
            scheduler::resume(thread);
            wall::resume(thread);
            sys::store(&mut thread.is_paused, 0);
        }
    }
    visit.report.key = sums::key(0, place.cgroup());
    describe(task, &mut visit.report);
    if config!(span_stacks) != 0 {
        find_stack(task, thread, visit);
    }
    if visit.mode != sweep::LIST {
        if thread.is_paused == 0 {
            scheduler::discover(task, thread, visit);
        }
        syscall::discover(task, thread, visit);
        lock::discover(task, thread, visit);
        count_open_spans(thread, visit);
        sys::store(&mut thread.is_paused, is_paused);
    }
    (visit.mode == sweep::LIST || visit.report.part_count | visit.report.wants_walk != 0).then_some(&visit.report)
}

#[inline(always)]
fn describe(task: Task, report: &mut Report) {
    task.describe(&mut report.key);
    let (address, registers) = (task.0.address(), task.user_registers().address());
    report.sleeper = Sleeper { task: address, registers, switches: task.switches() };
    (report.tid, report.part_count, report.walks, report.wants_walk) = (task.visible_tid().into(), 0, 0, 0);
    report.state = match task.is_runnable() {
        _ if task.is_on_cpu() => state::RUNNING,
        true => state::RUNNABLE,
        false => state::BLOCKED,
    };
    report.state_ns = time_in_state(sys::load(&report.sleeper.task), sys::load(&report.state));
}

/// Gives the report as much of the thread's stack as is known without reading its memory.
#[inline(always)]
fn find_stack(task: Task, thread: &mut Thread, visit: &mut Visit) {
    let switches = visit.report.sleeper.switches;
    if visit.report.state != state::RUNNING && thread.sleep.switches != switches {
        let kernel = stack::in_kernel(task);
        let taken = scheduler::stack_at_switch(thread, visit).map(|stack| stack.user).or(wall::user_stack(thread));
        let user = if task.is_kernel_thread() { Some(0) } else { taken };
        let sleep = &mut thread.sleep;
        (sleep.stack.user, sleep.stack.kernel) = (user.unwrap_or(0), if kernel == UNSENT { 0 } else { kernel });
        (sleep.stack.kind, sleep.walks, sleep.futex_hint) = (user.map_or(kind::BARE, |_| kind::STACK).into(), 0, 0);
        sys::store(&mut sleep.switches, switches);
    }
    let Report { key, state, walks, .. } = &mut visit.report;
    if task.is_on_cpu() || task.switches() != switches {
        *state = state::RUNNING;
    }
    if *state != state::RUNNING {
        (key.user, key.kernel, key.kind) =
            (thread.sleep.stack.user, thread.sleep.stack.kernel, thread.sleep.stack.kind as u8);
        *walks = thread.sleep.walks;
    }
    if key.kind != kind::STACK && thread.running_stack != 0 {
        (key.user, key.kernel, key.kind) = (thread.running_stack, 0, kind::STACK);
        if core::mem::replace(state, state::RUNNING) != state::RUNNING {
            visit.report.state_ns = 0;
        }
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn count_open_spans(thread: *mut Thread, visit: *mut Visit) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(thread), Some(visit)) = (unsafe { (thread.as_mut(), visit.as_mut()) }) else { return 0 };
    syscall::count_open(thread, visit);
    lock::count_open(thread, visit);
    if thread.is_paused == 0 {
        scheduler::count_open(thread, visit);
        wall::count_open(thread, visit);
    }
    0
}

/// `profiler threads` has this interrupt each CPU, since the stack of a thread that runs cannot be walked from outside.
#[raw_tracepoint]
pub fn catch_running(context: RawTracePointContext) -> i32 {
    maps::run(context.as_ptr(), Cost::Scheduler, || {
        let task = Task::current();
        let thread = task.place().in_target().then(|| threads::thread(task))??;
        thread.running_stack = Some(stack::at_entry()).filter(|&id| id != UNSENT)?;
        None
    });
    0
}
