//! Taking the current task's stack, and turning each half of it into an id.

use core::ffi::c_void;

use aya_ebpf::bindings::BPF_F_USER_STACK;
use aya_ebpf::helpers::generated as helper;
use profiler_common::frame::KERNEL_FRAMES;
use profiler_common::hash;
use profiler_common::records;
use profiler_common::tables::{RowKey, kind};
use profiler_common::unwind::Registers;

pub use super::publish::UNSENT;
use super::publish::{publish, publish_frames};
use super::scratch::{self, Scratch};
use crate::kernel::arch;
use crate::kernel::sys::{self, Loop, Typed};
use crate::kernel::task::Task;
use crate::settings::config;

/// Where a stack starts.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u64)]
pub enum Start {
    /// At an overflow in user code, whose registers are the program's context.
    UserSample,
    /// At an overflow in the kernel.
    KernelSample,
    /// At a tracepoint.
    Kernel,
    /// Where the task entered the kernel.
    Entry,
    /// In the caller of the function at whose exit the program's context is.
    Return,
}

/// Sets the stack ids of `key`, and its kind to say whether that worked.
#[inline(always)]
pub fn take(context: *mut c_void, start: Start, key: &mut RowKey) {
    key.kind = kind::NESTED;
    let Some(scratch) = scratch::claim() else { return };
    // With PEBS or IBS, the context has the address of the instruction that was sampled, but the other registers of the
    // interrupt that followed, perhaps in another function or on the other side of a system call. So the walk starts
    // from registers that the kernel saved together, and the precise address goes on top.
    let may_skid = config!(precise) != 0 && matches!(start, Start::UserSample | Start::KernelSample);
    let sampled_pc = if may_skid { Typed(context.cast()).get(arch::PC) } else { 0 };
    if start == Start::Return || start == Start::UserSample && !may_skid {
        arch::start(Typed(context.cast()), &mut scratch.registers);
    } else {
        registers_at_entry(&mut scratch.registers);
    }
    if start == Start::Return {
        arch::leave(&mut scratch.registers);
    }
    if config!(precise) != 0 {
        scratch.precise_pc = sampled_pc;
    }
    if matches!(start, Start::Kernel | Start::KernelSample) {
        key.kernel = helper_stack(context, scratch, 0);
    }
    if config!(precise) != 0 && (start != Start::UserSample || sampled_pc == scratch.registers.pc) {
        scratch.precise_pc = 0;
    }
    key.user = if cfg!(feature = "baseline") {
        helper_stack(context, scratch, BPF_F_USER_STACK.into())
    } else {
        user_stack(scratch.slot as u32)
    };
    scratch.release();
    set_kind(key);
}

/// Sets the kind of a `key` whose ids have been taken.
#[inline(always)]
pub fn set_kind(key: &mut RowKey) {
    key.kind = kind::STACK;
    if sys::load(&key.user) == UNSENT || sys::load(&key.kernel) == UNSENT {
        (key.user, key.kernel, key.kind) = (0, 0, kind::RING_FULL);
    }
}

/// The id of the stack with which the current task entered the kernel, or [`UNSENT`].
#[inline(always)]
pub fn at_entry() -> u64 {
    with_registers_at_entry(|scratch| user_stack(scratch.slot as u32))
}

/// The same with one call fewer, which the walk of a sleeper needs to find its copies.
#[cfg(feature = "remote")]
#[inline(always)]
pub fn of_sleeper() -> u64 {
    with_registers_at_entry(walk_and_publish)
}

#[inline(always)]
fn with_registers_at_entry(take: impl FnOnce(&mut Scratch) -> u64) -> u64 {
    let Some(scratch) = scratch::claim() else { return UNSENT };
    registers_at_entry(&mut scratch.registers);
    scratch.precise_pc = 0;
    let id = take(scratch);
    scratch.release();
    id
}

/// The id of the kernel stack of a task that is off the CPU, or [`UNSENT`]. The kernel leaves the scheduler's functions out of it.
#[inline(always)]
pub fn in_kernel(task: Task) -> u64 {
    let Some(scratch) = scratch::claim() else { return UNSENT };
    scratch.precise_pc = 0;
    let buffer = addresses(scratch);
    // SAFETY: the size is the buffer's.
    let bytes = unsafe {
        helper::bpf_get_task_stack(
            task.0.0.cast_mut().cast(),
            buffer.as_mut_ptr().cast(),
            size_of_val(buffer) as u32,
            0,
        )
    };
    let id = publish_addresses(scratch, bytes);
    scratch.release();
    id
}

/// Copies the registers with which the current task entered the kernel.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn registers_at_entry(registers: *mut Registers) -> u64 {
    // SAFETY: it is part of a map value, or null.
    if let Some(registers) = unsafe { registers.as_mut() } {
        arch::start(Task::current().user_registers(), registers);
    }
    0
}

/// The id of the current task's user stack, which starts at the registers in the scratch area `slot`.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn user_stack(slot: u32) -> u64 {
    scratch::at(slot).map_or(0, walk_and_publish)
}

#[inline(always)]
fn walk_and_publish(scratch: &mut Scratch) -> u64 {
    if super::walk(scratch) { publish_frames(scratch) } else { 0 }
}

/// The kernel's own walker gives bare addresses, which take the place of the frames in the record.
#[inline(always)]
fn addresses(scratch: &mut Scratch) -> &mut [[u64; 2]; KERNEL_FRAMES / 2] {
    // SAFETY: the frames are words, and there are more of them than this.
    unsafe { &mut *scratch.stack.body.as_mut_ptr().cast() }
}

/// The id of the stack that the kernel's own walker finds.
#[inline(always)]
fn helper_stack(context: *mut c_void, scratch: &mut Scratch, flags: u64) -> u64 {
    let buffer = addresses(scratch);
    // SAFETY: the size is the buffer's.
    let bytes =
        unsafe { helper::bpf_get_stack(context, buffer.as_mut_ptr().cast(), size_of_val(buffer) as u32, flags) };
    publish_addresses(scratch, bytes)
}

/// Like [`publish`], for a buffer of which `bpf_get_stack` has filled `bytes`.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn publish_addresses(scratch: *mut Scratch, mut bytes: i64) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(scratch) = (unsafe { scratch.as_mut() }) else { return 0 };
    (scratch.stack.header.kind, scratch.stack.header.detail) = (records::kind::KERNEL_STACK, 0);
    scratch.hash = !config!(seed);
    // For a precise event the helper gives the interrupt's call chain as perf records it: behind a marker, or empty if
    // the interrupt came in user code. The precise address takes the marker's place.
    const PERF_CONTEXT_KERNEL: u64 = -128i64 as u64;
    let (precise_pc, first) = (scratch.precise_pc, &mut addresses(scratch)[0][0]);
    if config!(precise) != 0 && precise_pc != 0 && (bytes <= 0 || *first == PERF_CONTEXT_KERNEL) {
        (*first, bytes) = (precise_pc, bytes.max(8));
        scratch.stack.header.detail = records::stack::SKID;
    }
    if bytes <= 0 {
        return 0;
    }
    // The helper zeroes what it does not fill, so an odd last address is paired with zero.
    HashPairs(scratch).repeat((bytes as u32).div_ceil(16));
    publish(scratch, bytes as u64)
}

struct HashPairs<'a>(&'a mut Scratch);

impl Loop for HashPairs<'_> {
    #[inline(always)]
    fn round(&mut self, index: u32) -> bool {
        let [first, second] = addresses(self.0)[sys::opaque(index.into()) as usize % (KERNEL_FRAMES / 2)];
        self.0.hash = hash::mix(hash::mix(self.0.hash, first), second);
        true
    }
}
