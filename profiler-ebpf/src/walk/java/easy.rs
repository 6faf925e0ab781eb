//! The frames that need no call: their methods were met lately, and their words are in the window. Most of a walk is spent
//! here.

use profiler_common::frame::{Frame, USER_FRAMES};
use profiler_common::unwind::unsigned;

use super::interpreted::{BYTECODE, METHOD, SENDER_SP, caller_sp};
use super::method::Identified;
use super::{JAVA, State};
use crate::kernel::arch::ARCH;
use crate::kernel::sys;
use crate::walk::scratch::Scratch;
use crate::walk::window::Window;
use crate::walk::workspace::Workspace;

/// Each saves a call, and costs the verifier one more pass.
const EASY_FRAMES: usize = 24;

/// The registers are those of a caller of a Java method, and are left so.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn take_easy_java_frames(scratch: *mut Scratch, window: *mut Window, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(window), Some(workspace)) =
        (unsafe { (scratch.as_mut(), window.as_mut(), workspace.as_mut()) })
    else {
        return 0;
    };
    let state = &mut workspace.states.java;
    if scratch.depth > (USER_FRAMES - EASY_FRAMES) as u64 || state.chunk.end != 0 {
        return 0;
    }
    for _ in 0..sys::opaque(EASY_FRAMES as u64) {
        sys::forget_memory(scratch, state);
        if take(scratch, window, state).is_none() {
            break;
        }
        state.guess.confirm(false);
    }
    0
}

#[inline(always)]
fn take(scratch: &mut Scratch, window: &Window, state: &State) -> Option<()> {
    let at = &scratch.registers;
    let (frame, record, sp) = if state.layout.interpreter.holds(at.pc) {
        (at.fp >= at.sp).then_some(())?;
        let slot = |below: u64| window.word(at.fp.wrapping_sub(below));
        let method = Identified(state.recent.get(slot(METHOD)?)?);
        let frame = Frame::new(JAVA, method.id(), method.position_of(slot(BYTECODE)?)?);
        (frame, at.fp, caller_sp(at.fp, slot(SENDER_SP)?)?)
    } else {
        let site = state.recent.get(!at.pc)?;
        let sp = at.sp.wrapping_add(site.detail);
        (Frame::part(site.id), sp.wrapping_sub(16), sp)
    };
    let (fp, pc) = (window.word(record)?, window.word(record.wrapping_add(8))?);
    (scratch.registers.pc, scratch.registers.sp, scratch.registers.fp) = (unsigned(ARCH, pc), sp, fp);
    scratch.push(frame);
    Some(())
}
