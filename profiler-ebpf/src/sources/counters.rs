//! Reading counters, and charging their deltas to whoever ran.

use core::ffi::c_void;

use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use profiler_common::config::{GROUP_SIZE, GROUPS, Group};
use profiler_common::tables::{GroupState, Row, RowKey, kind};

use crate::kernel::sys::{self, Loop};
use crate::kernel::task::{Place, Task};
use crate::settings::{config, settings};
use crate::tables::maps::{self, COUNTERS, GROUP_STATES, Map};
use crate::tables::sums;

#[inline(always)]
pub fn group(index: u32) -> &'static Group {
    &settings().groups[sys::opaque(index.into()) as usize % GROUPS]
}

#[inline(always)]
pub fn group_state(group: u32) -> Option<&'static mut GroupState> {
    GROUP_STATES.at(sys::cpu() * config!(group_count) + group)
}

/// Whether what a group counts at `place` is the target's.
#[inline(always)]
pub fn covers(group: &Group, place: Place) -> bool {
    sys::load(&group.scopes) & place.scopes() != 0
}

/// Moves what a group has counted on this CPU since its baseline to `row`, or outside the target if that is null.
/// The counters in the mask `about_to_tick` are taken as one higher. Gives 0 if it interrupted another move.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn collect(index: u32, row: *mut Row, about_to_tick: u64) -> u64 {
    let Some(group_state) = group_state(index) else { return 0 };
    let events = maps::lookup(&COUNTERS, &0u32);
    // Only an interrupt on this CPU can get in between, and it finishes before this run goes on.
    if events.is_null() || sys::load(&group_state.busy) != 0 {
        return 0;
    }
    sys::store(&mut group_state.busy, 1);
    let group = group(index);
    let first = u64::from(sys::cpu() * config!(group_count) + index) * GROUP_SIZE as u64;
    for counter in 0..GROUP_SIZE {
        if counter >= sys::load(&group.len).into() {
            break;
        }
        // SAFETY: the verifier knows `events` as a perf event array. Some kernels refuse the newer helper.
        let read = unsafe { helper::bpf_perf_event_read(events, first + counter as u64) } as i64;
        let value = read + (about_to_tick >> counter & 1) as i64;
        let mut delta = value - sys::load(&group_state.baseline[counter]) as i64;
        // Errors are negative: a CPU may lack this event.
        if read < 0 || delta <= 0 {
            continue;
        }
        sys::store(&mut group_state.baseline[counter], value as u64);
        // SAFETY: it is a map value or null.
        if let Some(row) = unsafe { row.as_mut() } {
            let capped = counter == 0 && sys::load(&group.capped) != 0;
            let kept = if capped { group_state.period.min(delta as u64) } else { delta as u64 };
            sys::add(&mut row.sums.values[counter], kept);
            delta -= kept as i64;
        }
        group_state.outside[counter] += delta as u64;
    }
    sys::store(&mut group_state.busy, 0);
    1
}

/// The key of the row where deltas wait for the next sample of `task` or of its cgroup.
#[inline(always)]
fn pending_key(source: u32, task: Task, place: Place) -> RowKey {
    let mut key = sums::key(source as u8, place.cgroup());
    key.kind = kind::PENDING;
    if config!(by_thread) != 0 {
        task.describe(&mut key);
        key.user = task.tid().into();
    }
    key
}

/// Moves the deltas that wait for the current task's next sample to that sample's `row`.
#[inline(never)]
pub fn carry_pending(index: u32, place: Place, half: u32, row: &mut Row) -> u64 {
    let Some(pending) = sums::existing_row(&pending_key(index, Task::current(), place), half) else { return 0 };
    for counter in 0..GROUP_SIZE {
        if counter >= sys::load(&group(index).len).into() {
            break;
        }
        sys::add(&mut row.sums.values[counter], sys::swap(&mut pending.sums.values[counter], 0));
    }
    0
}

/// Charges every group's deltas to the current task, which is at `place`.
struct Charging {
    place: Place,
    /// All ones if a context switch is under way.
    switching: u64,
    interrupted: u64,
}

impl Loop for Charging {
    #[inline(always)]
    fn round(&mut self, index: u32) -> bool {
        let group = group(index);
        let covered = covers(group, self.place);
        // A group on a cgroup counts nothing while others run.
        if sys::load(&group.read_at_switch) == 0 || !covered && sys::load(&group.on_cgroup) != 0 {
            return true;
        }
        let mut row = core::ptr::null_mut();
        if covered {
            let Some(pending) = sums::timeless_row(&mut pending_key(index, Task::current(), self.place), maps::half())
            else {
                return true;
            };
            row = pending;
        }
        if collect(index, row, u64::from(sys::load(&group.ticks_on_switch)) & self.switching) == 0 {
            self.interrupted = 1;
        }
        true
    }
}

/// Charges what was counted since the last charging to the current task. Gives 1 if some of it could not be read.
#[inline(always)]
pub fn charge(place: Place, switching: bool) -> u64 {
    charge_groups(place.0, switching.into())
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn charge_groups(place: u64, switching: u64) -> u64 {
    let running = maps::control().map_or(0, |control| sys::load(&control.running));
    let mut charging =
        Charging { place: Place(place), switching: (switching & running).wrapping_neg(), interrupted: 0 };
    charging.repeat(config!(group_count));
    charging.interrupted
}

/// Whether a switch between two places changes who owns the deltas.
#[inline(always)]
pub fn owner_changes(from: Place, to: Place) -> bool {
    (from.in_target() || to.in_target()) && (config!(by_thread) != 0 || from != to)
}

/// Notes that from now on this CPU counts for `task`, at `place`.
#[inline(always)]
pub fn hand_over(task: Task, place: Place) {
    if let Some(cpu) = maps::this_cpu() {
        // The task comes first, so that a sample in between does not take the one that is leaving for moved.
        sys::store(&mut cpu.holder, task.0.address());
        sys::store(&mut cpu.holder_place, place.0);
    }
}

/// If `task`, the current one, has changed cgroup since it got the CPU, charges what has been counted to its old place.
/// That can be far more than its own time slice, since nothing is read at switches that keep the owner.
#[inline(always)]
pub fn follow_move(task: Task, place: Place) {
    let Some(cpu) = maps::this_cpu() else { return };
    let before = Place(sys::load(&cpu.holder_place));
    if before.cgroup() != place.cgroup() && before != Place::NOWHERE && sys::load(&cpu.holder) == task.0.address() {
        charge(before, false);
        sys::store(&mut cpu.holder_place, place.0);
    }
}

/// Catches a task that moves itself at once. One that runs on another CPU is caught at its next switch, sample or flush.
#[btf_tracepoint(function = "cgroup_attach_task")]
pub fn moved(_: BtfTracePointContext) -> i32 {
    let task = Task::current();
    follow_move(task, task.place());
    0
}

/// Userspace runs this on each CPU before a drain, so that a task that never switches is counted too. It gives 1 if it must be run
/// again, which aya's `#[raw_tracepoint]` would not pass on.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
pub fn flush(_: *mut c_void) -> i32 {
    let task = Task::current();
    let place = task.place();
    follow_move(task, place);
    hand_over(task, place);
    charge(place, false) as i32
}
