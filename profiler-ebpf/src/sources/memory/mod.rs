//! Memory: samples of the pages that processes touch and of the blocks that they allocate, each followed until it is given back.
//!
//! `profiler_common::sources::memory` has the events that userspace gets.

mod allocators;
mod moves;
mod pages;
mod usage;

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::{Array, HashMap};
use aya_ebpf::programs::RawTracePointContext;
use profiler_common::records::{Header, Record, kind};
use profiler_common::sources::memory::{CHECKS, Check, Owner, Sample, State, event, pool, pool_of, verdict};
use profiler_common::tables::RowKey;

use crate::kernel::sys::{self, Loop};
use crate::kernel::task::Task;
use crate::settings::offset;
use crate::tables::maps::Map;
use crate::tables::ring;

#[map]
static MEMORY: Array<State> = Array::with_max_entries(1, BPF_F_MMAPABLE);
/// The id of each sample, by its place. Its entries are made ahead, since the page allocator runs these programs.
#[map]
static SAMPLES: HashMap<u64, u64> = HashMap::with_max_entries(1, 0);
#[map]
static SAMPLE_CHECKS: Array<Check> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[inline(always)]
fn state() -> Option<&'static mut State> {
    MEMORY.at(0)
}

#[inline(always)]
fn owner(task: Task, key: &RowKey, into: &mut Owner) {
    sys::assign(&mut into.key, key);
    into.started_ns = task.0.follow(offset!(task_leader)).get(offset!(task_start));
    into.execs = task.0.get(offset!(task_exec_id));
}

/// Makes the memory at `place` a sample of the current task that stands for `bytes`. Says whether there was room.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_sample(key: *const RowKey, place: u64, bytes: u64) -> u64 {
    // SAFETY: it is a key or null.
    let (Some(key), Some(state)) = (unsafe { key.as_ref() }, state()) else { return 0 };
    // SAFETY: it is plain integers, and each is set below.
    let mut record: Record<Sample> = unsafe { core::mem::zeroed() };
    let id = sys::add(&mut state.last_id, 1) + 1;
    record.header = Header { kind: kind::MEMORY, detail: event::SAMPLED, id };
    (record.body.place, record.body.bytes, record.body.taken_ns) = (place, bytes, sys::now());
    owner(Task::current(), key, &mut record.body.owner);
    // The rest of the ring is kept for saying that samples have gone.
    if !ring::is_nearly_full() && SAMPLES.put(place, &id, true) {
        if ring::send(&raw const record.header, size_of::<Record<Sample>>() as u64, false) {
            return 1;
        }
        SAMPLES.delete(place);
    }
    sys::add(&mut state.lost, 1);
    0
}

/// Stops following the sample at `place`, if there is one, and tells userspace `why`. If the ring has no room, the next check finds out.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn remove_sample(place: u64, why: u32) -> u64 {
    if let Some(id) = SAMPLES.at(place) {
        ring::send(&Header { kind: kind::MEMORY, detail: why, id: *id }, size_of::<Header>() as u64, false);
        forget(place);
    }
    0
}

#[inline(always)]
fn forget(place: u64) {
    SAMPLES.delete(place);
    if pool_of(place) == pool::PAGES {
        pages::mark(place, false);
    }
}

/// Userspace runs this to have its questions about samples answered.
#[raw_tracepoint]
pub fn check_samples(_: RawTracePointContext) -> i32 {
    if let Some(state) = state() {
        Checks.repeat((state.checks as u32).min(CHECKS));
    }
    0
}

struct Checks;

impl Loop for Checks {
    #[inline(always)]
    fn round(&mut self, index: u32) -> bool {
        let Some(check) = SAMPLE_CHECKS.at(index) else { return false };
        if SAMPLES.at(check.place).is_none_or(|id| *id != check.id) {
            check.verdict = verdict::ABSENT;
        } else if check.verdict == verdict::FORGET {
            forget(check.place);
        } else if pool_of(check.place) == pool::PAGES {
            check.verdict = pages::examine(check.place);
        } else {
            check.verdict = verdict::MAPPED;
        }
        true
    }
}
