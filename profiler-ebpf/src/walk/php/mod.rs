//! The step for PHP. Its frames are a chain of their own, which is [woven](super::weave) into the native stack.

mod frames;
mod function;

use profiler_common::runtimes::FrameKind;
use profiler_common::runtimes::php::Layout;
use profiler_common::unwind::{Arch, origin};

use super::scratch::Scratch;
use super::weave::{self, Interpreter};
use super::workspace::{Buffer, Recent, Workspace};
use super::{GO_ON, NATIVE, STOP};
use crate::kernel::arch::ARCH;
use crate::kernel::sys;

const PHP: FrameKind = FrameKind::PHP;

/// How far compiled PHP code moves the stack pointer from where the evaluator has it.
const JIT_STACK_BYTES: u64 = match ARCH {
    Arch::X86_64 => 0,
    Arch::Arm64 => 32,
};

#[repr(C)]
pub struct State {
    layout: Layout,
    interpreter: Interpreter,
    recent: Recent,
    chain: frames::Chain,
    /// The function that was last identified, and what is remembered beside its id.
    function: Buffer<256>,
    detail: u64,
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn step_php(scratch: *mut Scratch, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(workspace)) = (unsafe { (scratch.as_mut(), workspace.as_mut()) }) else { return STOP };
    if !scratch.turns.has_begun(PHP) {
        begin_php(scratch, workspace);
    }
    let state = &mut workspace.states.php;
    if !state.interpreter.is_found() {
        return if scratch.turns.has_ended() { STOP } else { NATIVE };
    }
    if !scratch.turns.has_ended() {
        // The opcode cache keeps its compiled code in shared memory. Other generated code is that of a library, such as PCRE.
        return if scratch.mapping.is_shared() { enter_evaluator(scratch, state) } else { NATIVE };
    }
    if state.interpreter.begin_weave(&state.layout.evaluator, &mut workspace.weave) {
        weave::copy_native_frames(scratch, workspace);
        if frames::find_innermost(workspace).is_none() {
            return STOP;
        }
    }
    weave::take_turn(scratch, workspace, |scratch, workspace| {
        frames::take_easy_php_frames(scratch, workspace);
        frames::collect_php_frame(scratch, workspace)
    })
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn begin_php(scratch: *mut Scratch, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(workspace)) = (unsafe { (scratch.as_mut(), workspace.as_mut()) }) else { return 0 };
    workspace.begin(scratch, PHP);
    let state = &mut workspace.states.php;
    if let Some(layout) = state.interpreter.find(scratch, workspace.process, PHP) {
        sys::copy(&mut state.layout, &layout.words);
        state.recent.begin();
        if let Some(time) = request_time(workspace) {
            workspace.states.php.recent.trust_while(workspace.process, time);
        }
    }
    0
}

/// The bits of the `double` that says when the request began, which tell it from all others. PHP sets that only once it is
/// asked for. So this fails unless it is a time between 2004 and 2106, with a fraction of a second.
#[inline(always)]
fn request_time(workspace: &mut Workspace) -> Option<u64> {
    let State { layout, interpreter, .. } = &workspace.states.php;
    (layout.request_time != 0).then_some(())?;
    let time = workspace.read(layout.request_time.wrapping_add(interpreter.bias))?;
    (matches!(time >> 52, 0x41d | 0x41e) && time & 0x1f_ffff != 0).then_some(time)
}

/// Compiled code has no native frame of its own: the evaluator jumps into it. So the walk goes on as if it were there.
#[inline(always)]
fn enter_evaluator(scratch: &mut Scratch, state: &State) -> u64 {
    let registers = &mut scratch.registers;
    registers.pc = state.layout.evaluator_body.wrapping_add(state.interpreter.bias).wrapping_add(1);
    (registers.sp, registers.origin) = (registers.sp.wrapping_add(JIT_STACK_BYTES), origin::TABLE);
    GO_ON
}
