//! Allocations, from breakpoints at the entries of an allocator's functions and at the returns that give an address.

use core::ffi::c_void;

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::{map, uprobe};
use aya_ebpf::maps::LruHashMap;
use aya_ebpf::programs::ProbeContext;
use profiler_common::hash;
use profiler_common::probe::{self, jump};
use profiler_common::sources::Cost;
use profiler_common::sources::memory::{BLOCK_GAP, block_weight, call, event, pool};
use profiler_common::tables::RowKey;
use profiler_common::unwind::Arch;

use super::{add_sample, remove_sample, state};
use crate::kernel::arch;
use crate::kernel::sys::{self, Typed, peek};
use crate::kernel::task::Task;
use crate::sources::function::SITES;
use crate::tables::maps::{self, Map};
use crate::tables::sums;
use crate::walk::objects::Process;
use crate::walk::stack::{self, Start};

/// By thread id. An entry matters only during a call, so the oldest can go.
#[map]
static ALLOCATING: LruHashMap<u32, OpenCall> = LruHashMap::with_max_entries(1, 0);

#[repr(C)]
struct OpenCall {
    /// 0 if no call is open.
    sp: u64,
    /// On x86, the word at `sp`.
    return_address: u64,
    /// The site at which it began.
    pc: u64,
    size: u64,
    /// Where the function puts the address, if it does not return it.
    result_at: u64,
}

/// One function of an allocator that calls another takes less stack than this.
const MOST_NESTED_BYTES: u64 = 2048;

/// It returns 0, so that the kernel's perf events record nothing.
#[uprobe]
pub fn allocator_reached(context: ProbeContext) -> u32 {
    maps::run(context.as_ptr(), Cost::Memory, || {
        let (context, registers) = (context.as_ptr(), Typed(context.as_ptr().cast()));
        let site = SITES.at(probe::site_key(sys::cookie(context), registers.get(arch::PC)))?;
        let [mut address, mut size] = [0, 0];
        match site.call {
            call::NONE if site.jump == jump::OUT => {
                let open =
                    ALLOCATING.at(Task::current().tid()).filter(|open| open.sp == registers.get::<u64>(arch::SP))?;
                // The only tail call that has a site is that of `calloc` to `memset(address, 0, size)`.
                if site.is_tail_call != 0 && registers.get::<u64>(arch::CALL_ARGUMENTS[1]) as u32 != 0 {
                    return None;
                }
                (open.sp, size) = (0, open.size);
                let register = if site.is_tail_call != 0 { arch::CALL_ARGUMENTS[0] } else { arch::RESULT };
                address = result(open.result_at, peek(context as u64, register));
                if address == 0 {
                    return None;
                }
            }
            // The compiler would make one load of these two, at an offset that the verifier does not allow.
            call::GO => size = peek(context as u64, arch::RESULT),
            call::HOTSPOT => size = peek(context as u64, arch::CALL_ARGUMENTS[2]),
            _ => _ = enter(context, site.call),
        }
        // One draw serves both values, so that a block which is followed is always one that has been counted.
        let random = sys::random();
        if block_weight(size, BLOCK_GAP, random) == 0 {
            return None;
        }
        let (task, _) = (Task::current(), maps::running_half()?);
        let place = Some(task.place()).filter(|place| place.in_target())?;
        let mut key = sums::key(site.source, place.cgroup());
        task.describe(&mut key);
        stack::take(context, Start::Return, &mut key);
        count_block(&mut key, address, size, random);
        None
    });
    0
}

#[inline(never)]
fn result(result_at: u64, returned: u64) -> u64 {
    match (result_at, returned as u32) {
        (0, _) => returned,
        (_, 0) => sys::peek_user(result_at).unwrap_or(0),
        _ => 0,
    }
}

#[inline(always)]
fn place_of(address: u64) -> u64 {
    hash::finish(hash::mix(Process::current().id().0, address)) >> 1
}

/// Adds a block to `allocated`, and follows it for `live` unless its `address` is 0. The source of `live` comes next.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn count_block(key: *mut RowKey, address: u64, size: u64, random: u64) -> u64 {
    // SAFETY: it is a key or null.
    let (Some(key), Some(state)) = (unsafe { key.as_mut() }, state()) else { return 0 };
    let held = block_weight(size, sys::load(&state.gaps[pool::BLOCKS]), random);
    if address != 0 && held != 0 {
        key.source += 1;
        add_sample(key, place_of(address), held);
        key.source -= 1;
    }
    sums::add_sample(key, maps::half(), block_weight(size, BLOCK_GAP, random));
    0
}

#[inline(never)]
fn enter(context: *mut c_void, kind: u8) -> u64 {
    let registers = Typed(context.cast());
    let [first, second, third] = arch::CALL_ARGUMENTS.map(|offset| registers.get::<u64>(offset));
    // Once the allocator has the block, another thread may get its address. So it is taken off now, even if `realloc` then fails.
    if matches!(kind, call::FREE | call::REALLOC) && first != 0 {
        remove_sample(place_of(first), event::FREED);
    }
    let (size, result_at) = match kind {
        call::MALLOC => (first, 0),
        call::CALLOC => (first.wrapping_mul(second), 0),
        call::MEMALIGN | call::REALLOC => (second, 0),
        call::POSIX_MEMALIGN => (third, first),
        _ => return 0,
    };
    let (tid, sp) = (Task::current().tid(), registers.get(arch::SP));
    let return_address = |sp| if arch::ARCH == Arch::X86_64 { sys::peek_user(sp).unwrap_or(0) } else { 0 };
    let new = OpenCall { sp, return_address: return_address(sp), pc: registers.get(arch::PC), size, result_at };
    match ALLOCATING.at(tid) {
        // Only the outermost call counts. One that an exception has left is not that, although it still seems open.
        Some(open)
            if (1..MOST_NESTED_BYTES).contains(&open.sp.wrapping_sub(sp))
                && return_address(open.sp) == open.return_address => {}
        Some(open) => {
            let is_tail_call = (open.sp, open.return_address) == (sp, new.return_address) && open.pc != new.pc;
            if let Some(state) = state().filter(|_| open.sp != 0 && !is_tail_call) {
                sys::add(&mut state.unfinished, 1);
            }
            *open = new;
        }
        None => _ = ALLOCATING.put(tid, &new, true),
    }
    0
}
