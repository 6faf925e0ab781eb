//! Telling the root of a fiber from a walk that has gone wrong.
//!
//! Nothing calls a fiber's first function. Where its return address would be, the fiber's library has put zero, the address of
//! a function, or nothing at all. But a wrong rule finds such words too, so they are believed only where a fiber can be.

use profiler_common::unwind::origin;

use super::scratch::Scratch;
use super::window::Window;
use crate::kernel::task::Task;
use crate::settings::offset;

/// A library keeps no more than this between a fiber's first frame and the end of a stack that it has mapped.
const TOP_BYTES: u64 = 256;

/// Says whether the walk has reached a root. Its registers have a return address that is no code, or one that `is_planted`.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn is_root_of_fiber(scratch: *mut Scratch, window: *mut Window, is_planted: u64) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(window)) = (unsafe { (scratch.as_mut(), window.as_mut()) }) else { return 0 };
    let sp = scratch.registers.sp;
    // A rule that is off by one word, as where hand-written code has made a call, stops just short of the return address.
    if scratch.registers.origin != origin::TABLE
        || is_planted == 0 && window.read(sp).is_some_and(|word| scratch.mappings.is_code(word))
    {
        return 0;
    }
    let Some(stack) = scratch.mappings.range_at(sp.wrapping_sub(1)) else { return 0 };
    if stack.end.wrapping_sub(sp) <= TOP_BYTES {
        return 1;
    }
    // C libraries put a thread's local data just above its stack.
    let task = Task::current();
    let own_top = if task.is_leader() { task.memory().get(offset!(mm_stack)) } else { task.thread_pointer() };
    ((is_planted != 0 || scratch.registers.pc == 0) && !(sp..stack.end).contains(&own_top)).into()
}
