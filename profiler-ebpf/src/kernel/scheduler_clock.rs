//! How long a task has been in its state, by what the scheduler keeps. That also answers for a wait that no program saw begin.

use profiler_common::threads::state;

use super::sys::peek;
use super::task::Task;
use crate::settings::offset;

/// The `struct rq` of the CPU that the task at this address belongs to.
#[inline(always)]
fn run_queue(task: u64) -> u64 {
    peek(peek(task, offset!(task_fair_queue)), offset!(fair_queue_cpu))
}

/// It is 0 if the kernel does not keep what this needs.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn time_in_state(task: u64, state: u64) -> u64 {
    if offset!(task_fair_queue) == 0 {
        return 0;
    }
    // The clock of an idle CPU stands still, but that of this one is at most a tick old.
    let now: u64 = peek(run_queue(Task::current().0.address()), offset!(cpu_clock));
    let stamp = |offset| if offset == 0 { 0 } else { peek::<u64>(task, offset) };
    let (since, lag) = match state {
        state::RUNNING => (stamp(offset!(task_arrived)), 0),
        state::RUNNABLE => (stamp(offset!(task_queued)), 0),
        // This stamp is of a second clock, which leaves out the time of interrupts and of a hypervisor.
        _ => {
            let queue = run_queue(task);
            let lag = peek::<u64>(queue, offset!(cpu_clock)).wrapping_sub(peek(queue, offset!(cpu_task_clock)));
            (stamp(offset!(task_ran_until)), lag)
        }
    };
    if since == 0 { 0 } else { now.saturating_sub(since.wrapping_add(lag)) }
}
