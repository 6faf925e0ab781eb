//! Why the kernel refused an event, in words that say what to do next.

use anyhow::{Error, anyhow};
use perf_event_open_sys::bindings as abi;
use rustix::io::Errno;

use crate::denial::{self, Call};
use crate::event::Event;

/// Whether `errno` says that this machine lacks the event, not that we lack rights or resources.
pub fn is_unsupported(errno: Errno) -> bool {
    [Errno::NOENT, Errno::NXIO, Errno::NODEV, Errno::OPNOTSUPP, Errno::INVAL, Errno::TOOBIG].contains(&errno)
}

pub fn refusal(event: &Event, errno: Errno) -> Error {
    let breakpoint = event.attr.type_ == abi::PERF_TYPE_BREAKPOINT;
    let is_denied = [Errno::ACCESS, Errno::PERM, Errno::NOSYS].contains(&errno);
    let obstacle = is_denied.then(|| denial::obstacle(Call::PerfEventOpen)).flatten();
    let advice = match errno {
        _ if let Some(obstacle) = &obstacle => obstacle,
        Errno::ACCESS | Errno::PERM => "this needs CAP_PERFMON; run as root or grant it, and see `profiler doctor`",
        Errno::NOSYS => "the kernel lacks CONFIG_PERF_EVENTS, or a seccomp filter hides the call",
        Errno::MFILE | Errno::NFILE => "raise the limit on file descriptors with `ulimit -n`",
        Errno::BUSY => "another program has exclusive use of the PMU; try again when it has finished",
        Errno::NOSPC if breakpoint => "the CPU has no debug register left; watch fewer addresses",
        Errno::INVAL if breakpoint => "the address must be aligned to the length, and x86 cannot watch reads alone",
        Errno::NODATA => "this CPU needs mem-loads-aux first in the group: -e '{mem-loads-aux,mem-loads:P}'",
        Errno::INVAL | Errno::OPNOTSUPP => {
            "its PMU does not support these terms or modifiers, or cannot sample; `profiler stat` may still count it"
        }
        _ if is_unsupported(errno) => "it is not supported on this machine; `profiler list` shows what is",
        _ => "`profiler doctor` may say why",
    };
    anyhow!("cannot open {}: perf_event_open: {errno}; {advice}", event.name)
}

pub fn too_precise(event: &Event, highest: u64) -> Error {
    let (name, asked) = (&event.name, event.attr.precise_ip());
    anyhow!(
        "cannot open {name} with precise level {asked}: the highest here is {highest}; `:P` takes the highest there is"
    )
}

pub fn misfit(events: &[Event], index: usize) -> Error {
    anyhow!(
        "{} (event {} of {}) does not fit in the group of {}: the PMU has too few counters, or cannot combine them; \
         add `:W` to let the group be split and multiplexed",
        events[index].name,
        index + 1,
        events.len(),
        events[0].name
    )
}
