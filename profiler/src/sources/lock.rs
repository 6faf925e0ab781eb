//! `lock`: waits for locks, and as `lock-holder`, the releases that ended them.

use std::sync::atomic::Ordering::SeqCst;

use anyhow::Result;
use profiler_common::sources::lock::{Lock, Unblamed};
use profiler_common::tables::{Control, Row, RowKey, Sums, kind};

use super::description::need_threads;
use super::{Description, Part, Request, Tracker};
use crate::bpf::{HashMap, Kernel, Needs, word};

/// Locks that can have been waited for between two sweeps.
const LOCKS: u32 = 65_536;
/// A lock that nobody has waited for in this long is forgotten.
const UNUSED_NS: u64 = 1_000_000_000;

const UNSEEN: &str = "lock does not see the locks of Python, Ruby, Go or java.util.concurrent, nor all read-write locks; `record --wall` shows threads that wait for those";

pub const LOCK: Description = Description {
    name: "lock",
    help: "locks of pthreads, Rust, the JVM and the kernel, with waiters and holders",
    meaning: "time waiting for a lock",
    needs,
    start: Some(|kernel, spans, _| {
        Ok(Box::new(Locks {
            map: HashMap::open(&kernel.object, "LOCKS")?,
            holders: spans[0].number + 1,
            notes: [UNSEEN.into()],
        }))
    }),
    always_takes_stacks: true,
    parts: &[Part::TIMED, Part { key: Some("lock-holder"), has_histogram: false, ..Part::TIMED }],
    ..Description::DEFAULT
};

fn needs(request: &Request, needs: &mut Needs) {
    need_threads(needs)
        .setting("LOCK", &request.spans[0].number)
        .map("LOCKS", LOCKS)
        .tracepoint("sched_waking", "waiter_woken")
        .tracepoint("sys_exit", "futex_left")
        .tracepoint("sys_enter", "futex_entered")
        .tracepoint("contention_end", "contention_ended")
        .tracepoint("contention_begin", "contention_began");
}

struct Locks {
    map: HashMap<u64, Lock>,
    /// The number of `lock-holder`.
    holders: u8,
    notes: [String; 1],
}

impl Tracker for Locks {
    fn lasting_notes(&self) -> &[String] {
        &self.notes
    }

    /// Gives the waiting that no release has ended, such as that of a deadlock or of a wait that timed out.
    fn sweep(&mut self, kernel: &Kernel, last: bool) -> Result<Vec<Row>> {
        // The waiters' side has been counted up to the last sweep over the threads.
        let now = word!(kernel.control, 0, Control, sweep_ns).load(SeqCst);
        let is_done = |lock: &Lock| last || Unblamed(lock.unblamed).waiters() == 0 && lock.used_ns + UNUSED_NS < now;
        let row = |(_, lock): (u64, Lock)| Row {
            key: RowKey { cgroup: lock.cgroup, source: self.holders, kind: kind::NO_RELEASE, ..RowKey::default() },
            sums: Sums { weight: Unblamed(lock.unblamed).ns(now), ..Sums::default() },
            ..Row::default()
        };
        Ok(self.map.take(is_done)?.into_iter().map(row).collect())
    }
}
