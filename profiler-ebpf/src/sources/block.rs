//! Block requests, from their making to their completion.
//!
//! A request is made in the context of the task that asked for it, while it is issued and completed in any. So its
//! owner is noted when it is made, under the address of the bio that it is made for.

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::macros::{btf_tracepoint, map};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::BtfTracePointContext;
use profiler_common::config::{NO_SOURCE, filter};
use profiler_common::sources::Cost;
use profiler_common::sources::block::Request;
use profiler_common::tables::{Turn, Turns};

use super::spans::{self, Ended};
use super::turns::{self, Blame};
use crate::kernel::sys::{self, Loop, peek};
use crate::kernel::task::{self, Place, Task};
use crate::settings::{Setting, config, offset};
use crate::tables::maps::{self, Map};
use crate::tables::{sums, threads};
use crate::walk::stack::{self, Start};

/// The number of this source.
#[unsafe(no_mangle)]
static BLOCK: Setting<u8> = Setting(NO_SOURCE);
/// The open requests, by the address of their first bio. Userspace removes and counts those that will never end.
#[map]
static REQUESTS: HashMap<u64, Request> = HashMap::with_max_entries(1, 0);

/// By the address of a device's queue. CPUs that complete requests of one device at the same moment may lose a turn.
#[map]
static DEVICES: HashMap<u64, Turns> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);

/// The cgroup for which a kernel thread writes back, if the I/O controller is on the hierarchy that we report.
#[inline(always)]
fn on_behalf_of(task: Task, bio: u64) -> Option<Place> {
    if config!(filter) == filter::PROCESSES || offset!(bio_group) == 0 || !task.is_kernel_thread() {
        return None;
    }
    let cgroup: u64 = peek(peek(peek(bio, offset!(bio_group)), offset!(group_css)), offset!(css_cgroup));
    let hierarchy = |cgroup: u64| peek::<u64>(cgroup, offset!(cgroup_root));
    (hierarchy(cgroup) == hierarchy(task.cgroup().address()))
        .then(|| task::place_of_cgroup(peek(peek(cgroup, offset!(cgroup_node)), offset!(node_id)), cgroup))
}

#[btf_tracepoint(function = "block_getrq")]
pub fn request_made(context: BtfTracePointContext) -> i32 {
    maps::run(context.as_ptr(), Cost::Block, || {
        let [bio]: [u64; 1] = peek(context.as_ptr() as u64, 0);
        let task = Task::current();
        let place = on_behalf_of(task, bio).unwrap_or_else(|| task.place());
        if !maps::is_running() {
            return None;
        }
        // A request belongs to the CPU that makes it. The device chooses the one that completes it.
        let in_target = place.in_target() && maps::running_half().is_some();
        let mut request =
            Request { key: sums::key(BLOCK.get(), place.cgroup()), since: 0, in_target: in_target.into() };
        if in_target && sums::takes_stacks(BLOCK.get()) {
            task.describe(&mut request.key);
            stack::take(context.as_ptr(), Start::Kernel, &mut request.key);
        }
        request.since = sys::now();
        if !REQUESTS.put(bio, &request, true) && request.in_target != 0 {
            threads::lose_span();
        }
        None
    });
    0
}

#[btf_tracepoint(function = "block_rq_complete")]
pub fn request_done(context: BtfTracePointContext) -> i32 {
    maps::run(context.as_ptr(), Cost::Block, || {
        let [request]: [u64; 1] = peek(context.as_ptr() as u64, 0);
        Completion { bio: peek(request, offset!(request_bio)), queue: peek(request, offset!(request_queue)) }
            .repeat(1024);
        None
    });
    0
}

/// A walk over a request's bios. Requests that were merged into it end with it, each with its own owner.
struct Completion {
    bio: u64,
    queue: u64,
}

impl Loop for Completion {
    #[inline(always)]
    fn round(&mut self, _: u32) -> bool {
        complete_bio(self.bio, self.queue);
        self.bio = peek(self.bio, offset!(bio_next));
        self.bio != 0
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn complete_bio(bio: u64, queue: u64) -> u64 {
    let Some(request) = REQUESTS.at(bio) else { return 0 };
    let (now, cgroup) = (sys::now(), request.key.cgroup);
    if maps::is_running() {
        let ns = now.saturating_sub(request.since);
        if request.in_target != 0 {
            spans::charge(&mut request.key, Ended { ns, rest_ns: ns });
        }
        take_turn(queue, cgroup, now, ns * request.in_target);
    }
    REQUESTS.delete(bio);
    0
}

/// A device is taken to have worked for a request since it completed the one before. This blames the `waited_ns` of a request
/// on those that were completed meanwhile, and notes its own turn.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn take_turn(queue: u64, cgroup: u64, now: u64, waited_ns: u64) -> u64 {
    // SAFETY: it is plain integers.
    static BLANK: Turns = unsafe { core::mem::zeroed() };
    let Some(turns) = DEVICES.at(queue) else { return DEVICES.put(queue, &BLANK, false).into() };
    let (since, own) = (now - waited_ns, Turn { end_ns: now, cgroup });
    let goes_on = turns::earlier(turns, 0).cgroup == cgroup;
    if waited_ns != 0 && turns::earlier(turns, goes_on.into()).end_ns > since {
        let (mut turn, mut idle_ns) = (own, 0);
        Blame { turns, turn: &mut turn, idle_ns: &mut idle_ns, since, waiter: cgroup, source: BLOCK.get() }.share();
    }
    if goes_on {
        turns::earlier(turns, 0).end_ns = now;
    } else {
        turns::add(turns, own);
    }
    0
}
