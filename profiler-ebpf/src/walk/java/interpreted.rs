//! The frames of the interpreter, which the frame pointer leads through.

use profiler_common::frame::{Frame, ObjectId};
use profiler_common::runtimes::java::shape::{Shape, Spare};
use profiler_common::unwind::{Arch, origin};

use super::blob::{find_java_blob, identify_java_stub};
use super::method::{self, Identified};
use super::{INVALID, JAVA, continuation, expected, guess, leave};
use crate::kernel::arch::ARCH;
use crate::kernel::sys;
use crate::walk::scratch::Scratch;
use crate::walk::window::Window;
use crate::walk::workspace::Workspace;

/// How far below the frame pointer a frame has its slots. The VM's tables do not give these.
pub const SENDER_SP: u64 = 8;
pub const METHOD: u64 = 24;
const LOCALS: u64 = if matches!(ARCH, Arch::X86_64) { 56 } else { 64 };
pub const BYTECODE: u64 = LOCALS + 8;

/// A method has at most 65,535 locals, and as many operands.
const LARGEST_FRAME: u64 = 1 << 20;

/// The stack pointer of the caller of the frame at `fp`, which has saved `sender_sp`. On arm64 the interpreter keeps its stack
/// pointer below all the room that a method may need, and builds the next frame inside that room.
#[inline(always)]
pub fn caller_sp(fp: u64, sender_sp: u64) -> Option<u64> {
    let sp = if ARCH == Arch::Arm64 { sender_sp.max(fp.wrapping_add(16)) } else { sender_sp };
    (sp.wrapping_sub(fp).wrapping_sub(1) < LARGEST_FRAME).then_some(sp)
}

/// The method of the frame at `fp`, and the position that the frame has saved.
#[inline(always)]
fn read_frame(window: &mut Window, workspace: &mut Workspace, fp: u64) -> Option<(Identified, u64)> {
    let bytecode = window.read(fp.wrapping_sub(BYTECODE))?;
    let method = method::identify(workspace, window.read(fp.wrapping_sub(METHOD))?)?;
    Some((method, if method.is_native() { 0 } else { method.position_of(bytecode)? }))
}

/// Whether the interpreter has a frame at `fp`, above `sp`.
#[inline(always)]
pub fn is_frame(window: &mut Window, workspace: &mut Workspace, sp: u64, fp: u64) -> bool {
    (BYTECODE..LARGEST_FRAME).contains(&fp.wrapping_sub(sp))
        && window.read(fp - METHOD).is_some_and(|address| method::read_java_method(workspace, address) != 0)
}

#[inline(always)]
pub fn take_interpreted_frame(scratch: &mut Scratch, window: &mut Window, workspace: &mut Workspace) -> u64 {
    if scratch.registers.origin == origin::INTERRUPT && guess_without_frame(scratch, workspace) != 0 {
        return INVALID;
    }
    take_interpreters_frame(scratch, window, workspace)
}

/// Begins a guess, and gives 1, if the interpreter has no frame for the method that it is entering or leaving.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn guess_without_frame(scratch: *mut Scratch, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(workspace)) = (unsafe { (scratch.as_mut(), workspace.as_mut()) }) else { return 0 };
    let Some(shape) = shape_without_frame(scratch, workspace) else { return 0 };
    push_interpreter(scratch, workspace);
    guess::begin(scratch, workspace, shape, 0, expected::JAVA_CALL);
    1
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn take_interpreters_frame(scratch: *mut Scratch, window: *mut Window, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(window), Some(workspace)) =
        (unsafe { (scratch.as_mut(), window.as_mut(), workspace.as_mut()) })
    else {
        return INVALID;
    };
    take(scratch, window, workspace).unwrap_or(INVALID)
}

#[inline(always)]
fn take(scratch: &mut Scratch, window: &mut Window, workspace: &mut Workspace) -> Option<u64> {
    let is_interrupted = scratch.registers.origin == origin::INTERRUPT;
    let (fp, height) = (scratch.registers.fp, scratch.registers.fp.wrapping_sub(scratch.registers.sp));
    (height < LARGEST_FRAME).then_some(())?;
    let is_complete = !is_interrupted || height > BYTECODE;
    let found = is_complete.then(|| read_frame(window, workspace, fp)).flatten();
    let (mut sender_sp, state) = (window.read(fp.wrapping_sub(SENDER_SP))?, &workspace.states.java);
    let is_interrupted = sys::load(&scratch.registers.origin) == origin::INTERRUPT;
    match found {
        Some((method, saved)) => {
            let position = method.position_of(state.guess.spare.bytecode).filter(|_| is_interrupted).unwrap_or(saved);
            scratch.push(Frame::new(JAVA, method.id(), position));
        }
        None if is_interrupted && state.layout.method_entries.holds(scratch.registers.pc) => {
            if fp.wrapping_sub(scratch.registers.sp) < SENDER_SP || ARCH == Arch::Arm64 {
                sender_sp = state.guess.spare.sender_sp;
            }
            push_interpreter(scratch, workspace);
        }
        None => return None,
    }
    let state = &mut workspace.states.java;
    if state.chunk.end != 0 {
        let absolute = |words: u64| fp.wrapping_add(words << 3);
        if absolute(window.read(fp.wrapping_sub(LOCALS))?).wrapping_add(8) >= state.chunk.end {
            return Some(continuation::take_next_chunk(scratch, workspace));
        }
        sender_sp = absolute(sender_sp);
    }
    leave(scratch, window, state, fp, caller_sp(fp, sender_sp)?)
}

/// The shape, if a sample came while the frame pointer was not that of the running method.
#[inline(always)]
fn shape_without_frame(scratch: &Scratch, workspace: &mut Workspace) -> Option<Shape> {
    let (at, state) = (&scratch.registers, &mut workspace.states.java);
    guess::read_spare(scratch, state);
    if !state.layout.method_entries.holds(at.pc) {
        return guess::code_at(workspace, at.pc)?.left_interpreter(ARCH);
    }
    let Spare { sender_sp, method, .. } = state.guess.spare;
    let has_no_frame = match ARCH {
        // The register has the caller's stack pointer until the frame is built. That frame will lie below it.
        Arch::X86_64 => sender_sp.wrapping_sub(at.sp) < LARGEST_FRAME && !(at.sp..sender_sp).contains(&at.fp),
        // This code makes its calls once it has its frame.
        Arch::Arm64 if state.layout.method_entries.holds(at.lr) => false,
        Arch::Arm64 => at.fp < at.sp || workspace.read(at.fp.wrapping_sub(METHOD)) != Some(method),
    };
    has_no_frame.then_some(Shape::ENTERING_INTERPRETER)
}

/// Pushes a frame for the interpreter's own code.
#[inline(always)]
fn push_interpreter(scratch: &mut Scratch, workspace: &mut Workspace) {
    if find_java_blob(workspace, workspace.states.java.layout.interpreter.start) != 0 {
        scratch.push(Frame::new(JAVA, ObjectId(identify_java_stub(workspace)), 0));
    }
}
