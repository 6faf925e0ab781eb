//! The call of `futex` that a task is in.

use profiler_common::sources::lock::{Futex, JavaThread, hint};
use profiler_common::unwind::Arch;

use super::arch;
use super::sys::{Typed, peek_user};
use super::task::Task;
use crate::walk::contended_monitor;

/// Where musl's `struct pthread`, which begins with its own address, has the word that `pthread_join` waits on.
const MUSL_DETACH_STATE: u64 = if matches!(arch::ARCH, Arch::X86_64) { 56 } else { 40 };

#[inline(always)]
pub fn is_in_futex(registers: Typed) -> bool {
    arch::syscall(registers) == arch::FUTEX
}

#[inline(always)]
pub fn call(registers: Typed) -> Futex {
    let [address, operation, expected, timeout] = arch::ARGUMENTS.map(|offset| registers.get::<u64>(offset));
    let (operation, expected, sp) = (operation as u32, expected as u32, registers.get(arch::SP));
    Futex { address, operation, expected, has_timeout: timeout != 0, sp }
}

/// A value of [`hint`] for the wait of the current task.
#[inline(always)]
pub fn hint(java: &mut JavaThread) -> u64 {
    let call = call(Task::current().user_registers());
    let thread = call.address.wrapping_sub(MUSL_DETACH_STATE);
    if call.may_be_join() && peek_user(thread) == Some(thread) { hint::NO_LOCK } else { contended_monitor(java) }
}
