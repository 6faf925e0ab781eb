//! `runq` and `offcpu`, which share their programs.

use super::Description;
use super::description::need_threads;
use crate::bpf::Needs;
use crate::profile::Resource;

pub const RUNQ: Description = Description {
    name: "runq",
    help: "from runnable to running, with who held the CPU meanwhile",
    meaning: "time runnable but waiting for a CPU",
    needs: |request, needs| {
        need_switches(needs).tracepoint("sched_wakeup_new", "wakeup_new").setting("RUNQ", &request.spans[0].number);
    },
    blames: Some(Resource::Cpu),
    pauses: true,
    ..Description::DEFAULT
};

pub const OFFCPU: Description = Description {
    name: "offcpu",
    help: "from blocking to being woken",
    meaning: "time blocked",
    needs: |request, needs| _ = need_switches(needs).setting("OFFCPU", &request.spans[0].number),
    pauses: true,
    ..Description::DEFAULT
};

fn need_switches(needs: &mut Needs) -> &mut Needs {
    need_threads(needs).pausing_tracepoint("sched_switch", "switch").pausing_tracepoint("sched_wakeup", "wakeup")
}
