//! Finding the execution context of the current thread, whether or not it holds the lock.
//!
//! Its address is in a thread-local variable, which newer versions do not export. A C library keeps such variables beside
//! the thread pointer, at the same distance in every thread. So the distance is found once, by trying each word there.

use profiler_common::unwind::Arch;

use super::RUBY;
use crate::kernel::arch::ARCH;
use crate::kernel::sys::Loop;
use crate::kernel::task::Task;
use crate::walk::scratch::Scratch;
use crate::walk::workspace::Workspace;
use crate::walk::workspace::cache::Key;
use crate::walk::{GO_ON, STOP};

/// The variables of a preloaded allocator come first, and take some kilobytes.
const MOST_WORDS: u32 = 1024;

/// Offsets in an `rb_execution_context_t`.
const STACK: u16 = 0;
const STACK_WORDS: u16 = 8;
const FRAME: u16 = 16;
const THREAD: u16 = 48;

/// Sets the bounds of the thread's control frames, or gives [`STOP`] if it has none.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn find_ruby_frames(scratch: *mut Scratch, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(workspace)) = (unsafe { (scratch.as_mut(), workspace.as_mut()) }) else { return STOP };
    let (key, thread_pointer) = (Key::new(workspace.process, !RUBY.bit()), Task::current().thread_pointer());
    workspace.states.ruby.frame = 0;
    workspace.window.clear();
    match key.get() {
        Some(distance) => {
            if let Some(context) = workspace.read(thread_pointer.wrapping_add(distance)) {
                take_context(workspace, context);
            }
        }
        None if workspace.weave.has_evaluator() => Search { workspace, thread_pointer, key }.repeat(MOST_WORDS),
        None => {}
    }
    workspace.window.clear();
    let is_found = workspace.states.ruby.frame != 0;
    scratch.turns.is_broken |= u64::from(!is_found && workspace.weave.has_evaluator());
    if is_found { GO_ON } else { STOP }
}

/// Succeeds if `context` is one whose thread runs it.
#[inline(always)]
fn take_context(workspace: &mut Workspace, context: u64) -> Option<()> {
    // A read of what is no address would cost a fault.
    (context > 1 << 16 && context & (0xffff << 48 | 7) == 0).then_some(())?;
    workspace.buffer.fill(context, u64::from(THREAD) + 8)?;
    let [stack, words, frame, thread] = [STACK, STACK_WORDS, FRAME, THREAD].map(|offset| workspace.buffer.u64(offset));
    let end = stack.wrapping_add(words << 3);
    (stack != 0 && (stack..=end).contains(&frame)).then_some(())?;
    let running = workspace.read(thread.wrapping_add(workspace.states.ruby.layout.thread_context.into()))?;
    (running == context).then(|| (workspace.states.ruby.frame, workspace.states.ruby.end) = (frame, end))
}

struct Search<'a> {
    workspace: &'a mut Workspace,
    thread_pointer: u64,
    key: Key,
}

impl Loop for Search<'_> {
    #[inline(always)]
    fn round(&mut self, index: u32) -> bool {
        let distance = 8 * (u64::from(index) + 1);
        let distance = if ARCH == Arch::X86_64 { distance.wrapping_neg() } else { distance };
        let address = self.thread_pointer.wrapping_add(distance);
        let Some(word) = self.workspace.spend(2).and_then(|()| self.workspace.read(address)) else { return false };
        take_context(self.workspace, word).map(|()| self.key.set(distance)).is_none()
    }
}
