//! Timing functions, from breakpoints at their entries and exits. `profiler_common::probe` says why there.

use core::ffi::c_void;

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::macros::{map, uprobe};
use aya_ebpf::maps::{HashMap, LruHashMap};
use aya_ebpf::programs::ProbeContext;
use profiler_common::probe::{self, Call, CallKey, Site, jump};
use profiler_common::sources::Cost;
use profiler_common::tables::kind;

use super::spans::{self, Ended};
use crate::kernel::arch;
use crate::kernel::sys::{self, Typed, peek};
use crate::kernel::task::Task;
use crate::tables::maps::{self, Map};
use crate::tables::{sums, threads};
use crate::walk::objects::Process;
use crate::walk::stack::Start;

/// By [`probe::site_key`].
#[map]
pub static SITES: HashMap<u64, Site> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
#[map]
static CALLS: HashMap<CallKey, Call> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
/// The bounds of a goroutine's stack when it last met a breakpoint.
#[map]
static GOROUTINE_STACKS: LruHashMap<Goroutine, StackBounds> = LruHashMap::with_max_entries(1, 0);

#[repr(C)]
#[derive(Clone, Copy)]
struct Goroutine {
    process: u64,
    /// That of its `g`.
    address: u64,
}

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
struct StackBounds {
    low: u64,
    high: u64,
}

/// Runs at every site. It returns 0, so that the kernel's perf events record nothing.
#[uprobe]
pub fn site_reached(context: ProbeContext) -> u32 {
    maps::run(context.as_ptr(), Cost::Function, || {
        let context = context.as_ptr();
        let site = SITES.at(probe::site_key(sys::cookie(context), Typed(context.cast()).get(arch::PC)))?;
        let key = call_key(context, site);
        if site.enters != 0 {
            enter(&key);
        }
        if site.jump == jump::NONE {
            return None;
        }
        let (effect, call) = (effect(context, site) as u8, CALLS.at(key)?);
        if effect == jump::TO_ENTRY {
            call.restarts = 1;
        } else if effect == jump::OUT {
            let (since, cgroup) = (call.since, call.cgroup);
            CALLS.delete(key);
            if Task::current().place().in_target() {
                let ns = sys::now().saturating_sub(since);
                spans::close(context, Start::Return, site.source, 1 << (site.source & 63), Ended { ns, rest_ns: ns });
            } else {
                count_unfinished(site.source, cgroup);
            }
        }
        None
    });
    0
}

/// Names the call that a thread is in by where its return address is. That is the same at its entry and its exits, and
/// whichever thread resumes a coroutine.
#[inline(always)]
fn call_key(context: *mut c_void, site: &Site) -> CallKey {
    let registers = Typed(context.cast());
    let (process, mut stack, mut depth) = (Process::current().id().0, 0, registers.get(arch::SP));
    if site.on_goroutine != 0 {
        // When a goroutine's stack moves, distances from its top stay.
        let goroutine = registers.get(arch::GOROUTINE);
        let top = stack_top(process, goroutine, depth);
        if top != 0 {
            (stack, depth) = (goroutine, top - depth);
        }
    }
    CallKey { process, stack, depth, source: site.source.into() }
}

/// The top of a goroutine's stack, or 0 if `sp` is not on it. Its `g` begins with the bounds.
///
/// A program cannot wait for a page, and the kernel takes pages away for a moment when it splits, joins or moves them.
/// The bounds that were last read serve then. If the stack has moved since, a second try is all that is left.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn stack_top(process: u64, goroutine: u64, sp: u64) -> u64 {
    const UNKNOWN: StackBounds = StackBounds { low: 0, high: 0 };
    let holds_sp = |bounds: StackBounds| (bounds.low..=bounds.high).contains(&sp);
    let read = || sys::peek_user(goroutine).unwrap_or(UNKNOWN);
    let key = Goroutine { process, address: goroutine };
    let last = GOROUTINE_STACKS.at(key).map_or(UNKNOWN, |bounds| *bounds);
    let mut bounds = read();
    if bounds.high == 0 {
        bounds = if holds_sp(last) { last } else { read() };
    }
    if !holds_sp(bounds) {
        return 0;
    }
    if bounds != last {
        GOROUTINE_STACKS.put(key, &bounds, true);
    }
    bounds.high
}

#[inline(never)]
fn effect(context: *mut c_void, site: &Site) -> u64 {
    let registers = Typed(context.cast());
    let flags = probe::flags_index(arch::ARCH, registers.get(arch::FLAGS));
    let register = |name: u8| peek(context as u64, u32::from(name) * 8);
    site.effect(registers.get(arch::PC), flags, register, sys::peek_user).into()
}

#[inline(never)]
fn enter(key: &CallKey) -> u64 {
    if let Some(earlier) = CALLS.at(*key) {
        if core::mem::take(&mut earlier.restarts) != 0 {
            return 0;
        }
        // Its frame has been given to this call, so it was left by an exception or a long jump.
        count_unfinished(key.source as u8, earlier.cgroup);
        CALLS.delete(*key);
    }
    let task = Task::current();
    let place = task.place();
    if place.in_target() && maps::is_running() {
        let cgroup = if maps::is_chosen(sys::cpu()) { place.cgroup() } else { 0 };
        if !CALLS.put(*key, &Call { cgroup, pid: task.pid(), restarts: 0, since: sys::now() }, true) {
            threads::lose_span();
        }
    }
    0
}

#[inline(never)]
fn count_unfinished(source: u8, cgroup: u64) -> u64 {
    if cgroup != 0 {
        let mut key = sums::key(source, cgroup);
        key.kind = kind::UNFINISHED;
        sums::add_sample(&mut key, maps::half(), 0);
    }
    0
}
