//! The step for HotSpot, whose frames lie on the native stack.
//!
//! Every frame becomes methods and bytecode indices, whichever compiler made its code. So a stack has the same frames in
//! every process, and before and after a method is compiled again.

mod blob;
mod compiled;
mod continuation;
mod easy;
mod guess;
mod interpreted;
mod method;
mod monitor;
mod scopes;

use profiler_common::frame::{Frame, ObjectId};
use profiler_common::runtimes::FrameKind;
use profiler_common::runtimes::java::Layout;
use profiler_common::unwind::{Registers, origin, unsigned};

use super::scratch::Scratch;
use super::window::Window;
use super::workspace::{Recent, Workspace};
use super::{AGAIN, GO_ON, NATIVE, STOP, runtime};
use crate::kernel::arch::ARCH;
use crate::kernel::sys;
pub use monitor::contended_monitor;

const JAVA: FrameKind = FrameKind::JAVA;

/// What the step for one frame gives if the registers describe no valid frame. Otherwise it gives what a step does.
const INVALID: u64 = STOP;

/// Values of [`State::expected`]: what is known of the next frame's address.
mod expected {
    pub const ANYTHING: u64 = 0;
    /// It was guessed, so it must follow a call.
    pub const CALL: u64 = 1;
    /// A Java method returns to it, so compiled code has debug data for exactly this address.
    pub const JAVA_CALL: u64 = 2;
}

#[repr(C)]
pub struct State {
    layout: Layout,
    recent: Recent,
    expected: u64,
    guess: guess::Guess,
    chunk: continuation::Chunk,
    blob: blob::Blob,
    method: method::Method,
    scopes: scopes::Scopes,
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn step_java(scratch: *mut Scratch, window: *mut Window, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(window), Some(workspace)) =
        (unsafe { (scratch.as_mut(), window.as_mut(), workspace.as_mut()) })
    else {
        return STOP;
    };
    if !scratch.turns.has_begun(JAVA) {
        begin_java(scratch, workspace);
    }
    let (layout, pc) = (&workspace.states.java.layout, scratch.registers.pc);
    let outcome = if layout.interpreter.holds(pc) {
        interpreted::take_interpreted_frame(scratch, window, workspace)
    } else if layout.heap_of(pc).is_some() {
        compiled::take_compiled_frame(scratch, window, workspace)
    } else if workspace.states.java.expected == expected::ANYTHING {
        return NATIVE;
    } else {
        INVALID
    };
    if outcome == INVALID {
        if scratch.depth == 0 && workspace.states.java.guess.is_proven() {
            // Otherwise the sample would have no leaf.
            scratch.push(Frame::new(JAVA, ObjectId::NONE, 0));
        }
        return guess::guess_again(scratch, window, workspace);
    }
    workspace.states.java.guess.confirm(outcome == GO_ON);
    if outcome == AGAIN {
        easy::take_easy_java_frames(scratch, window, workspace);
    }
    outcome
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn begin_java(scratch: *mut Scratch, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(workspace)) = (unsafe { (scratch.as_mut(), workspace.as_mut()) }) else { return 0 };
    workspace.begin(scratch, JAVA);
    let state = &mut workspace.states.java;
    scratch.turns.done_with_file(JAVA);
    sys::store(&mut state.expected, expected::ANYTHING);
    state.chunk.end = 0;
    state.guess.confirm(true);
    match runtime::layout_of_process() {
        // Userspace gives a layout of another kind to a process whose tables it cannot read, so as not to be asked again.
        Some(layout) => sys::copy(&mut state.layout, &layout.words),
        None => {
            runtime::ask_for_layout(workspace.process, &scratch.mapping);
            state.layout.heaps.iter_mut().for_each(|heap| sys::store(&mut heap.code.len, 0));
            state.layout.interpreter.len = 0;
            state.layout.changes[0] = 0;
        }
    }
    state.recent.begin();
    let [classes, compilations] = state.layout.changes;
    if classes != 0
        && let Some(classes) = workspace.read(classes)
        && let Some(compilations) = if compilations == 0 { Some(0) } else { workspace.read(compilations) }
    {
        workspace.states.java.recent.trust_while(workspace.process, classes << 32 ^ compilations);
    }
    0
}

/// Moves the registers to the caller, whose stack pointer is `sp`. The frame pointer is saved at `record`, and the return
/// address after it.
#[inline(always)]
fn leave(scratch: &mut Scratch, window: &mut Window, state: &mut State, record: u64, sp: u64) -> Option<u64> {
    let (mut fp, pc) = (window.read(record)?, window.read(record.wrapping_add(8))?);
    // A frame in the Java heap can be moved, so it counts in words from where it is.
    if state.chunk.end != 0 {
        fp = record.wrapping_add(fp << 3);
    }
    sys::assign(&mut scratch.registers, &Registers { pc: unsigned(ARCH, pc), sp, fp, lr: 0, origin: origin::TABLE });
    state.expected = expected::JAVA_CALL;
    Some(AGAIN)
}
