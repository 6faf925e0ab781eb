//! The step for CPython.
//!
//! The interpreter keeps its frames in a chain of its own. They are taken in *groups*: those that one native frame of the
//! evaluator runs. A group is collected ahead of the native walk, and pushed when that walk gets to its anchor.

mod code;
mod frames;
mod thread;

use profiler_common::frame::{Frame, ObjectId, USER_FRAMES};
use profiler_common::runtimes::FrameKind;
use profiler_common::runtimes::python::{Layout, calls};
use profiler_common::unwind::Registers;

use super::scratch::Scratch;
use super::window::Window;
use super::workspace::{Buffer, Recent, STEP_GROUPS, Workspace};
use super::{AGAIN, GO_ON, NATIVE, STOP, runtime};
use crate::kernel::sys;
use crate::tables::maps::Map;

const PYTHON: FrameKind = FrameKind::PYTHON;

/// Values of [`State::phase`].
mod phase {
    pub const COLLECTING: u64 = 0;
    /// For the native walk to get to the group's place.
    pub const WAITING: u64 = 1;
    pub const PUSHING: u64 = 2;
}

/// Frames that one turn pushes.
const PUSHED_PER_TURN: usize = 64;

#[repr(C)]
pub struct State {
    layout: Layout,
    recent: Recent,
    phase: u64,
    /// What the turn gives once the next group has been collected.
    outcome: u64,
    search: thread::Search,
    /// The next frame to collect, or 0; and the cframe that runs it.
    frame: u64,
    cframe: u64,
    /// The group: its anchor, how many frames it has, and how many of those have been pushed.
    anchor: u64,
    collected: u64,
    pushed: u64,
    /// In 3.9, the registers of a sample that came in the evaluator itself. Otherwise `pc` is 0.
    in_evaluator: Registers,
    /// How often the walk has been made again from those.
    repeats: u64,
    /// 1 once a frame marks where the native walk ended.
    has_gap: u64,
    code: Buffer<256>,
    /// Over the interpreter's frames, which from 3.11 lie one above the other.
    window: Window,
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn step_python(scratch: *mut Scratch, window: *mut Window, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(window), Some(workspace)) =
        (unsafe { (scratch.as_mut(), window.as_mut(), workspace.as_mut()) })
    else {
        return STOP;
    };
    if !scratch.turns.has_begun(PYTHON) && begin_python(scratch, workspace) == STOP {
        scratch.turns.finish(PYTHON);
        return if scratch.turns.has_ended() { STOP } else { NATIVE };
    }
    let state = &mut workspace.states.python;
    if state.phase == phase::WAITING {
        if state.layout.calls == calls::BY_EVALUATOR
            && !scratch.turns.has_ended()
            && let Some(outcome) = wait_for_evaluator(scratch, state)
        {
            return outcome;
        }
        state.phase = phase::PUSHING;
    }
    if sys::load(&state.phase) == phase::PUSHING {
        if push_python_group(scratch, workspace) == AGAIN {
            return AGAIN;
        }
        let state = &mut workspace.states.python;
        state.phase = phase::COLLECTING;
        for word in [&mut state.collected, &mut state.pushed, &mut state.anchor] {
            sys::store(word, 0);
        }
    }
    if frames::collect_python_frames(scratch, window, workspace) == AGAIN {
        return AGAIN;
    }
    wait(scratch, &mut workspace.states.python)
}

/// Finds the interpreter and the thread's innermost frame, or gives [`STOP`].
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn begin_python(scratch: *mut Scratch, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(workspace)) = (unsafe { (scratch.as_mut(), workspace.as_mut()) }) else { return STOP };
    workspace.begin(scratch, PYTHON);
    let Some((file, bias)) = runtime::find_interpreter(scratch, workspace.process, PYTHON) else { return STOP };
    let (Some(layout), state) = (runtime::layout(file), &mut workspace.states.python) else { return STOP };
    sys::copy(&mut state.layout, &layout.words);
    state.window.clear();
    state.recent.begin();
    let State { phase, anchor, collected, pushed, in_evaluator, repeats, has_gap, .. } = state;
    for word in [phase, anchor, collected, pushed, &mut in_evaluator.pc, repeats, has_gap] {
        sys::store(word, 0);
    }
    state.outcome = NATIVE;
    if state.layout.calls != calls::BY_EVALUATOR {
        scratch.turns.done_with_file(PYTHON);
    }
    state.search.interpreters = state.layout.interpreters.wrapping_add(bias);
    thread::find_first(workspace).map_or(STOP, |()| GO_ON)
}

/// Ends a turn in which a group has been collected.
#[inline(always)]
fn wait(scratch: &mut Scratch, state: &mut State) -> u64 {
    state.phase = phase::WAITING;
    let is_over = state.collected == 0 && state.frame == 0;
    // In 3.9 the rest of the stack may yet have an evaluator that is left over.
    if is_over && state.layout.calls != calls::BY_EVALUATOR {
        scratch.turns.finish(PYTHON);
    }
    if scratch.turns.has_ended() {
        return if is_over { STOP } else { AGAIN };
    }
    if !is_over {
        scratch.turns.set_anchor(PYTHON, state.anchor);
    }
    // The first turn of 3.9 has not yet looked at the frame for which it was given.
    let outcome = core::mem::replace(&mut state.outcome, if state.anchor == 0 { NATIVE } else { GO_ON });
    let is_first = state.layout.calls == calls::BY_EVALUATOR && core::mem::replace(&mut state.search.is_new, 0) != 0;
    if is_first { AGAIN } else { outcome }
}

/// In 3.9, gives the turn's outcome unless the native frame is the evaluator's and has a Python frame.
///
/// An evaluator that is just beginning or ending has none. That shows only at the root, where one evaluator is left over,
/// and the walk is then made again without the innermost. If one is still left over, the chain of frames has ended early.
/// The first walk was then the better one, and is made once more.
#[inline(always)]
fn wait_for_evaluator(scratch: &mut Scratch, state: &mut State) -> Option<u64> {
    let position = scratch.mapping.frame_at(scratch.registers.instruction()).position();
    if !state.layout.evaluator.holds(position) {
        return Some(NATIVE);
    }
    if state.collected != 0 {
        if scratch.depth == 0 {
            sys::assign(&mut state.in_evaluator, &scratch.registers);
        }
        return None;
    }
    if state.in_evaluator.pc == 0 || state.repeats == 2 {
        scratch.turns.is_broken = 1;
        scratch.turns.finish(PYTHON);
        return Some(NATIVE);
    }
    sys::assign(&mut scratch.registers, &state.in_evaluator);
    scratch.empty();
    (scratch.parts, state.repeats) = (0, state.repeats + 1);
    (state.frame, state.phase) = (state.search.innermost, phase::COLLECTING);
    // Only the turn that is taken for the first one looks at the innermost frame.
    state.search.is_new = state.repeats / 2;
    Some(AGAIN)
}

/// Pushes the group, and then the native frame that was held back for it. Gives [`AGAIN`] until all are pushed.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn push_python_group(scratch: *mut Scratch, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(workspace)) = (unsafe { (scratch.as_mut(), workspace.as_mut()) }) else { return STOP };
    let (state, Some(group)) = (&mut workspace.states.python, STEP_GROUPS.at(scratch.slot as u32)) else { return STOP };
    if scratch.turns.has_ended() && state.collected != 0 && core::mem::replace(&mut state.has_gap, 1) == 0 {
        // The native frames between those so far and these are not known.
        scratch.push(Frame::new(FrameKind::GENERATED, ObjectId::NONE, 0));
        scratch.turns.is_broken = 1;
    }
    for _ in 0..sys::opaque(PUSHED_PER_TURN as u64) {
        sys::forget_memory(scratch, state);
        if scratch.is_full() {
            break;
        }
        if state.pushed >= state.collected {
            if state.anchor != 0 && !scratch.turns.has_ended() {
                scratch.push(scratch.turns.held);
            }
            return GO_ON;
        }
        scratch.push(group[sys::opaque(state.pushed) as usize % USER_FRAMES]);
        state.pushed += 1;
    }
    AGAIN
}
