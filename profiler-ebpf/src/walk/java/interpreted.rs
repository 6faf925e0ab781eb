//! The frames of the interpreter, which the frame pointer leads through.

use profiler_common::frame::{Frame, ObjectId};
use profiler_common::runtimes::java::shape::Shape;
use profiler_common::unwind::{Arch, origin};

use super::blob::{find_java_blob, identify_java_stub};
use super::method::{self, Identified};
use super::{INVALID, JAVA, continuation, expected, guess, leave};
use crate::kernel::arch::ARCH;
use crate::walk::scratch::Scratch;
use crate::walk::window::Window;
use crate::walk::workspace::Workspace;

/// How far below the frame pointer a frame has its slots. The VM's tables do not give these.
const SENDER_SP: u64 = 8;
const METHOD: u64 = 24;
const LOCALS: u64 = if matches!(ARCH, Arch::X86_64) { 56 } else { 64 };
const BYTECODE: u64 = LOCALS + 8;

/// A method has at most 65,535 locals, and as many operands.
const LARGEST_FRAME: u64 = 1 << 20;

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

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn take_interpreted_frame(scratch: *mut Scratch, window: *mut Window, workspace: *mut Workspace) -> u64 {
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
    if is_interrupted && let Some(shape) = shape_without_frame(scratch, workspace) {
        push_interpreter(scratch, workspace);
        return Some(guess::begin(scratch, workspace, shape, 0, expected::JAVA_CALL));
    }
    let (fp, height) = (scratch.registers.fp, scratch.registers.fp.wrapping_sub(scratch.registers.sp));
    (height < LARGEST_FRAME).then_some(())?;
    let is_complete = !is_interrupted || height > BYTECODE;
    let state = &workspace.states.java;
    let (running, is_entering) = (state.guess.spare.bytecode, state.layout.method_entries.holds(scratch.registers.pc));
    let mut sender_sp = window.read(fp.wrapping_sub(SENDER_SP))?;
    match is_complete.then(|| read_frame(window, workspace, fp)).flatten() {
        Some((method, saved)) => {
            let position = method.position_of(running).filter(|_| is_interrupted).unwrap_or(saved);
            scratch.push(Frame::new(JAVA, method.id(), position));
        }
        None if is_interrupted && is_entering => {
            push_interpreter(scratch, workspace);
            if height < SENDER_SP || ARCH == Arch::Arm64 {
                sender_sp = workspace.states.java.guess.spare.sender_sp;
            }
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
    (sender_sp.wrapping_sub(fp + 1) < LARGEST_FRAME).then_some(())?;
    leave(scratch, window, state, fp, sender_sp)
}

/// The shape, if a sample came while the frame pointer was not that of the running method.
#[inline(always)]
fn shape_without_frame(scratch: &Scratch, workspace: &mut Workspace) -> Option<Shape> {
    let (at, state) = (&scratch.registers, &mut workspace.states.java);
    guess::read_spare(scratch, state);
    if !state.layout.method_entries.holds(at.pc) {
        return guess::code_at(workspace, at.pc)?.left_interpreter(ARCH);
    }
    // The register has the caller's stack pointer until the frame is built. That frame will lie below it.
    let sender_sp = state.guess.spare.sender_sp;
    let has_no_frame = sender_sp.wrapping_sub(at.sp) < LARGEST_FRAME && !(at.sp..sender_sp).contains(&at.fp);
    has_no_frame.then_some(Shape::ENTERING_INTERPRETER)
}

/// Pushes a frame for the interpreter's own code.
#[inline(always)]
fn push_interpreter(scratch: &mut Scratch, workspace: &mut Workspace) {
    if find_java_blob(workspace, workspace.states.java.layout.interpreter.start) != 0 {
        scratch.push(Frame::new(JAVA, ObjectId(identify_java_stub(workspace)), 0));
    }
}
