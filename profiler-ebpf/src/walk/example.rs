//! The step for the runtime of `tests/workloads/toy_vm.c`, which shows how one is added.

use profiler_common::frame::Frame;
use profiler_common::runtimes::FrameKind;
use profiler_common::runtimes::example::Layout;

use super::scratch::Scratch;
use super::window::Window;
use super::workspace::Workspace;
use super::{NATIVE, STOP, runtime};
use crate::kernel::sys;

/// Offsets in the VM's `struct call`, and the length of its name.
const CALLER: u16 = 0;
const LINE: u16 = 8;
const NAME: u64 = 16;
const NAME_BYTES: u64 = 16;

#[repr(C)]
pub struct State {
    layout: Layout,
    /// The address of the next call to push.
    call: u64,
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn step_example(scratch: *mut Scratch, window: *mut Window, workspace: *mut Workspace) -> u64 {
    // The verifier checks every argument, but the compiler does not pass one that goes unused.
    if window.is_null() {
        return STOP;
    }
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(workspace)) = (unsafe { (scratch.as_mut(), workspace.as_mut()) }) else { return STOP };
    push_call(scratch, workspace).map_or(STOP, |()| NATIVE)
}

/// In the interpreter's function, pushes the call that it is running. The native frame then goes below that.
#[inline(always)]
fn push_call(scratch: &mut Scratch, workspace: &mut Workspace) -> Option<()> {
    if !scratch.turns.has_begun(FrameKind::EXAMPLE) {
        workspace.begin(scratch, FrameKind::EXAMPLE);
        sys::copy(&mut workspace.states.example.layout, &runtime::layout(scratch.mapping.first.object)?.words);
        let variable = workspace.states.example.layout.innermost_call.wrapping_add(scratch.mapping.bias());
        workspace.states.example.call = workspace.read(variable)?;
    }
    let State { layout, call } = workspace.states.example;
    let position = scratch.mapping.frame_at(scratch.registers.instruction()).position();
    if !(layout.interpreter_start..layout.interpreter_end).contains(&position) {
        return Some(());
    }
    workspace.buffer.fill(call, NAME)?;
    workspace.states.example.call = workspace.buffer.u64(CALLER);
    workspace.description.begin();
    workspace.add_bytes(call + NAME, NAME_BYTES)?;
    scratch.push(Frame::new(FrameKind::EXAMPLE, workspace.announce(FrameKind::EXAMPLE)?, workspace.buffer.u64(LINE)));
    Some(())
}
