//! Samples: a counter overflowed, or a tracepoint was hit.

use core::ffi::c_void;

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::perf_event;
use aya_ebpf::programs::PerfEventContext;
use profiler_common::config::{Group, weight};
use profiler_common::memory_level;
use profiler_common::sources::Cost;
use profiler_common::tables::GroupState;

use super::{counters, wall};
use crate::kernel::arch;
use crate::kernel::sys::{self, Typed, peek};
use crate::kernel::task::{Place, Task};
use crate::settings::{config, offset};
use crate::tables::maps;
use crate::tables::sums::{self, Series};
use crate::walk::stack::{self, Start};

/// A sample's weight, and the memory level that served it.
#[derive(Clone, Copy)]
struct Weight {
    value: u64,
    level: u8,
}

/// Returns 0, so that the kernel writes no sample of its own.
#[perf_event]
pub fn overflow(context: PerfEventContext) -> u32 {
    maps::run(context.as_ptr(), Cost::Overflow, || {
        let context = context.as_ptr();
        let index = sys::cookie(context) as u32;
        let (group, group_state) = (counters::group(index), counters::group_state(index)?);
        // The kernel lets no other sample interrupt this one, so this CPU's own counts need no atomic additions.
        group_state.runs += 1;
        let place = Task::current().place();
        if !counters::covers(group, place) && sys::load(&group.on_cgroup) == 0 {
            pass_over(index, group, 0);
            return None;
        }
        let start = if arch::in_kernel(Typed(context.cast())) { Start::KernelSample } else { Start::UserSample };
        let weight = if config!(weighs) == 0 { None } else { hardware_weight(context, group) };
        sample(context, index, group_state, place, start, weight, 0)
    });
    0
}

/// Returns 1, so that the tracepoint's events count the hit, ours and everyone else's.
/// aya's `#[tracepoint]` would return 0 whatever this does.
#[unsafe(no_mangle)]
#[unsafe(link_section = "tracepoint")]
pub fn tracepoint_hit(context: *mut c_void) -> u32 {
    maps::run(context, Cost::Tracepoint, || {
        maps::running_half()?;
        let index = sys::cookie(context) as u32;
        let (group, group_state) = (counters::group(index), counters::group_state(index)?);
        // A CPU that is left out has no period.
        if group_state.period == 0 {
            return None;
        }
        let place = Task::current().place();
        // The leader counts this hit only after the program has run.
        let about_to_tick = 1;
        if !counters::covers(group, place) {
            if sys::load(&group.on_cgroup) == 0 {
                group_state.runs += 1;
                pass_over(index, group, about_to_tick);
            }
            return None;
        }
        group_state.runs += 1;
        group_state.hits += 1;
        if group_state.hits < group_state.period {
            return None;
        }
        group_state.hits = 0;
        let weight = if config!(weighs) == 0 { None } else { field_weight(context, group) };
        sample(context, index, group_state, place, Start::Kernel, weight, about_to_tick)
    });
    1
}

/// Keeps what was counted outside the target off the target's next sample, unless the switch program does.
#[inline(always)]
fn pass_over(index: u32, group: &Group, about_to_tick: u64) {
    if sys::load(&group.read_at_switch) == 0 {
        counters::collect(index, core::ptr::null_mut(), about_to_tick);
    }
}

#[inline(always)]
fn sample(
    context: *mut c_void,
    index: u32,
    group_state: &mut GroupState,
    place: Place,
    start: Start,
    weight: Option<Weight>,
    about_to_tick: u64,
) -> Option<()> {
    if config!(reads_at_switch) != 0 {
        counters::follow_move(Task::current(), place);
    }
    let half = maps::half();
    group_state.seen[sys::opaque(half.into()) as usize & 1] += 1;
    let mut key = sums::key(index as u8, place.cgroup());
    let mut value = 0;
    if let Some(weight) = weight {
        value = weight.value;
        key.page =
            sums::observe(key.cgroup, Series::new(key.source, weight.level, half), value, 0, sums::now_for_slices());
    }
    Task::current().describe(&mut key);
    // The threshold is on weights, so it leaves the stacks of an event that has none.
    let is_light = config!(weighs) != 0
        && value < sums::threshold(key.source)
        && sys::load(&counters::group(index).weight) != weight::NONE;
    if config!(sample_stacks) != 0 && !is_light {
        stack::take(context, start, &mut key);
    }
    let row = sums::row(&mut key, half, 0)?;
    sys::add(&mut row.sums.samples, 1);
    if config!(weighs) != 0 {
        sys::add(&mut row.sums.weight, value);
    }
    counters::collect(index, row, about_to_tick);
    if config!(reads_at_switch) != 0 && sys::load(&counters::group(index).read_at_switch) != 0 {
        counters::carry_pending(index, place, half, row);
    }
    wall::sampled(&mut key);
    Some(())
}

/// The context is really a `bpf_perf_event_data_kern`, whose second word points at the sample.
#[inline(always)]
fn hardware_weight(context: *mut c_void, group: &Group) -> Option<Weight> {
    const HAS_WEIGHT: u64 = 1 << 14 | 1 << 24;
    const HAS_SOURCE: u64 = 1 << 15;
    let mask = match sys::load(&group.weight) {
        weight::WHOLE => u64::MAX,
        weight::LOW_HALF => u32::MAX.into(),
        _ => return None,
    };
    let [_, data]: [u64; 2] = peek(context as u64, 0);
    // A field whose flag is clear holds garbage.
    let flags: u64 = peek(data, offset!(sample_flags));
    let value = peek::<u64>(data, offset!(sample_weight)) & mask;
    // The kernel fills in zero where the hardware gave nothing.
    if flags & HAS_WEIGHT == 0 || value == 0 {
        return None;
    }
    let level = if flags & HAS_SOURCE == 0 { 0 } else { level(peek(data, offset!(sample_source))) as u8 };
    Some(Weight { value, level })
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn level(data_source: u64) -> u64 {
    memory_level::of(data_source).into()
}

/// A negative value, such as an error code, weighs nothing.
#[inline(always)]
fn field_weight(context: *mut c_void, group: &Group) -> Option<Weight> {
    let kind = sys::load(&group.weight);
    if kind == weight::NONE {
        return None;
    }
    // The eight bytes that end with the field: it follows the record's header, so they are all there.
    let size = u32::from(sys::load(&group.field_size));
    let word: u64 = peek(context as u64, u32::from(sys::load(&group.field_offset)) + size - 8);
    let negative = kind == weight::SIGNED_FIELD && (word as i64) < 0;
    Some(Weight { value: if negative { 0 } else { word >> ((64 - size * 8) & 63) }, level: 0 })
}
