//! The frames that were met lately, and so need no read of the heap. Most of a walk is spent here.
//!
//! In compiled code the return address tells all about a frame. The interpreter and the other built-ins serve many
//! functions, so there the key also has words of the frame.

use profiler_common::frame::{Frame, USER_FRAMES};
use profiler_common::hash;
use profiler_common::unwind::unsigned;

use super::frame::{BYTECODE, BYTECODE_OFFSET, FUNCTION};
use super::{State, role};
use crate::kernel::arch::ARCH;
use crate::kernel::sys;
use crate::walk::scratch::Scratch;
use crate::walk::window::Window;
use crate::walk::workspace::{Recent, Workspace};

/// Each saves a call, and costs the verifier one more pass.
const EASY_FRAMES: usize = 24;

#[inline(always)]
pub fn key_of_interpreted(pc: u64, bytecode: u64, offset: u64) -> u64 {
    hash::of_pair(hash::of_pair(pc, offset), bytecode)
}

#[inline(always)]
pub fn key_of_builtin(pc: u64, function: u64) -> u64 {
    hash::of_pair(pc, function)
}

/// `slot` gives the word that is so far below the frame pointer.
#[inline(always)]
fn recall(recent: &Recent, pc: u64, slot: impl Fn(u64) -> Option<u64>) -> Option<Frame> {
    recent
        .frame(pc)
        .or_else(|| recent.frame(key_of_interpreted(pc, slot(BYTECODE)?, slot(BYTECODE_OFFSET)?)))
        .or_else(|| recent.frame(key_of_builtin(pc, slot(FUNCTION)?)))
}

/// Says whether the frame that was last read was met lately, and is now the one found.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn recall_node_frame(scratch: *mut Scratch, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(workspace)) = (unsafe { (scratch.as_mut(), workspace.as_mut()) }) else { return 0 };
    let State { recent, isolate, role, slots, found, key, .. } = &mut workspace.states.node;
    let slot = |below| match below {
        FUNCTION => Some(slots.function),
        BYTECODE => Some(slots.bytecode),
        _ => Some(slots.bytecode_offset),
    };
    let is_usable = *role == role::CALLER && *isolate != 0;
    let Some(frame) = is_usable.then(|| recall(recent, scratch.registers.pc, slot)).flatten() else { return 0 };
    (*found, *key) = (frame, 0);
    1
}

/// The registers are those of a caller of one of V8's frames, and are left so.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn take_easy_node_frames(scratch: *mut Scratch, window: *mut Window, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(window), Some(workspace)) =
        (unsafe { (scratch.as_mut(), window.as_mut(), workspace.as_mut()) })
    else {
        return 0;
    };
    let state = &mut workspace.states.node;
    if scratch.depth > (USER_FRAMES - EASY_FRAMES) as u64 {
        return 0;
    }
    for _ in 0..sys::opaque(EASY_FRAMES as u64) {
        sys::forget_memory(scratch, state);
        if take(scratch, window, &state.recent).is_none() {
            break;
        }
    }
    state.sp = scratch.registers.sp;
    0
}

#[inline(always)]
fn take(scratch: &mut Scratch, window: &Window, recent: &Recent) -> Option<()> {
    let at = &scratch.registers;
    (at.fp >= at.sp).then_some(())?;
    let frame = recall(recent, at.pc, |below| window.word(at.fp.wrapping_sub(below)))?;
    let (fp, pc, sp) = (window.word(at.fp)?, window.word(at.fp.wrapping_add(8))?, at.fp.wrapping_add(16));
    (scratch.registers.pc, scratch.registers.sp, scratch.registers.fp) = (unsigned(ARCH, pc), sp, fp);
    scratch.push(frame);
    Some(())
}
