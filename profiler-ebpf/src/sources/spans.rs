//! What the sources that time spans have in common: how a span is opened and closed.

use core::ffi::c_void;

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use profiler_common::tables::RowKey;
use profiler_common::threads::OpenSpan;

use crate::kernel::sys::{self, Loop};
use crate::kernel::task::Task;
use crate::settings::config;
use crate::tables::maps::{self, Map};
use crate::tables::sums::{self, Series};
use crate::tables::threads::THREADS;
use crate::walk::stack::{self, Start};

#[btf_tracepoint(function = "sched_process_free")]
pub fn task_freed(context: BtfTracePointContext) -> i32 {
    THREADS.delete(sys::argument(context.as_ptr(), 0));
    0
}

/// Opens a span that has lasted for `age_ns` already. Only its time from `now` on goes into rows.
#[inline(always)]
pub fn open(span: &mut OpenSpan, now: u64, age_ns: u64) {
    sys::store(&mut span.began_ns, now.saturating_sub(age_ns));
    sys::store(&mut span.counted_ns, now);
}

#[inline(always)]
pub fn is_open(span: &OpenSpan) -> bool {
    sys::load(&span.counted_ns) != 0
}

/// A span that has ended.
#[derive(Clone, Copy)]
pub struct Ended {
    /// Its length, which its histogram takes.
    pub ns: u64,
    /// What no sweep has counted of that, which its row takes.
    pub rest_ns: u64,
}

/// Ends `span`, if it is open.
#[inline(always)]
pub fn end(span: &mut OpenSpan, now: u64) -> Option<Ended> {
    let counted_ns = sys::swap(&mut span.counted_ns, 0);
    (counted_ns != 0).then(|| Ended { ns: now.saturating_sub(span.began_ns), rest_ns: now.saturating_sub(counted_ns) })
}

/// Charges a span of the current task to a set of `sources`, which all have the threshold of `source`.
#[inline(always)]
pub fn close(context: *mut c_void, start: Start, source: u8, sources: u64, span: Ended) -> Option<()> {
    let task = Task::current();
    let (place, _) = (task.place(), maps::running_half()?);
    if !place.in_target() {
        return None;
    }
    let mut key = sums::key(source, place.cgroup());
    if sums::wants_stack(source, span.ns) {
        task.describe(&mut key);
        stack::take(context, start, &mut key);
    }
    charge_sources(&mut key, sources, span.ns, span.rest_ns);
    Some(())
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn charge_sources(key: *mut RowKey, sources: u64, ns: u64, rest_ns: u64) -> u64 {
    // SAFETY: it is a key or null.
    let Some(key) = (unsafe { key.as_mut() }) else { return 0 };
    if sources == 1 << (key.source & 63) {
        charge(key, Ended { ns, rest_ns });
    } else {
        EachSource { key, sources, span: Ended { ns, rest_ns } }.repeat(config!(source_count));
    }
    0
}

/// Adds a span to the histogram and the row of `key`.
#[inline(always)]
pub fn charge(key: &mut RowKey, span: Ended) {
    let half = maps::half();
    key.page = sums::observe(key.cgroup, Series::new(key.source, 0, half), span.ns, 0, sums::now_for_slices());
    if sums::wants_stack(key.source, span.ns) {
        sums::add_span(key, half, span.rest_ns);
    }
}

struct EachSource<'a> {
    key: &'a mut RowKey,
    sources: u64,
    span: Ended,
}

impl Loop for EachSource<'_> {
    #[inline(always)]
    fn round(&mut self, source: u32) -> bool {
        if self.sources >> (source & 63) & 1 != 0 {
            self.key.source = source as u8;
            charge(self.key, self.span);
        }
        true
    }
}
