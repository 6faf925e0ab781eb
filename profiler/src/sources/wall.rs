//! Each thread's elapsed time by state: over a capture for `--wall`, and in its present state for `profiler threads`.

use profiler_common::config::NO_SOURCE;

use super::description::need_threads;
use super::{Description, Part, Request};
use crate::bpf::{self, Needs};
use crate::profile::{Column, Frame};

const SCHEDULER_RETURNS: &str = "sched_exit_tp";

const fn in_state(state: usize) -> Part {
    Part { key: Some(Column::WALL), has_histogram: false, leaf: Some(Frame::STATES[state]), ..Part::TIMED }
}

pub const WALL: Description = Description {
    name: "wall",
    meaning: "elapsed time of threads",
    needs,
    always_takes_stacks: true,
    pauses: true,
    parts: &[in_state(0), in_state(1), in_state(2)],
    ..Description::DEFAULT
};

pub const THREADS: Description =
    Description { name: "threads", needs: |_, needs| _ = need_threads(needs).program("catch_running"), ..WALL };

fn needs(request: &Request, needs: &mut Needs) {
    let after_scheduler = bpf::kernel_types().is_ok_and(|types| types.tracepoint(SCHEDULER_RETURNS).is_ok());
    need_threads(needs)
        .setting("WALL_AFTER_SCHEDULER", &u8::from(after_scheduler))
        .setting("WALL", &request.spans[0].number)
        .setting("WALL_CLOCK", &request.clock.unwrap_or(NO_SOURCE))
        .pausing_tracepoint(if after_scheduler { SCHEDULER_RETURNS } else { "sys_exit" }, "wall_return")
        .pausing_tracepoint("sched_switch", "wall_switch")
        .pausing_tracepoint("sched_wakeup", "wall_wakeup")
        .tracepoint("sched_wakeup_new", "wall_birth")
        .tracepoint("sched_process_exec", "wall_exec")
        .tracepoint("sched_process_exit", "wall_exit");
}
