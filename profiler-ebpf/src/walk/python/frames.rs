//! Following the interpreter's chain of frames to the end of a group.

use profiler_common::frame::{Frame, ObjectId, USER_FRAMES};
use profiler_common::runtimes::python::calls;

use super::code::{self, HIDDEN, INVALID};
use super::{PYTHON, STEP_GROUPS, thread};
use crate::kernel::sys;
use crate::tables::maps::Map;
use crate::walk::scratch::Scratch;
use crate::walk::window::Window;
use crate::walk::workspace::Workspace;
use crate::walk::{AGAIN, GO_ON};

const COLLECTED_PER_TURN: u64 = 32;
/// An `owner` from this value on is the native stack or the interpreter itself.
const ENTRY_OWNER: u8 = 3;
/// The `f_state` of a frame that runs.
const EXECUTING: u8 = 0;
/// From 3.14 a frame's reference to its code has flags in these bits.
const TAG_BITS: u64 = 3;

/// Adds frames to the group. Gives [`AGAIN`] until that is complete.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn collect_python_frames(scratch: *mut Scratch, stack: *mut Window, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(stack), Some(workspace)) =
        (unsafe { (scratch.as_mut(), stack.as_mut(), workspace.as_mut()) })
    else {
        return GO_ON;
    };
    let Some(group) = STEP_GROUPS.at(scratch.slot as u32) else { return GO_ON };
    for _ in 0..sys::opaque(COLLECTED_PER_TURN) {
        sys::forget_memory(stack, workspace);
        if workspace.states.python.frame == 0 && thread::find_next(workspace).is_none() {
            return GO_ON;
        }
        match collect_one(stack, workspace, group) {
            Some(AGAIN) => {}
            Some(_) => return GO_ON,
            None => {
                (workspace.states.python.frame, scratch.turns.is_broken) = (0, 1);
                return GO_ON;
            }
        }
    }
    AGAIN
}

/// Gives [`GO_ON`] if the frame ends its group, and fails if it is no frame.
#[inline(always)]
fn collect_one(stack: &Window, workspace: &mut Workspace, group: &mut [Frame; USER_FRAMES]) -> Option<u64> {
    let (address, len) = (workspace.states.python.frame, workspace.states.python.layout.frame_bytes.into());
    // An entry frame lies on the native stack.
    let is_on_stack = !workspace.states.python.window.holds(address, len) && stack.holds(address, len);
    if !is_on_stack && !workspace.states.python.window.holds(address, len) {
        workspace.spend(1)?;
        workspace.states.python.window.slide_down(address, len);
        workspace.states.python.window.holds(address, len).then_some(())?;
    }
    let state = &mut workspace.states.python;
    let (layout, window) = (&state.layout, if is_on_stack { stack } else { &state.window });
    let word = |offset: u16| window.word_with(address.wrapping_add(offset.into()));
    let member = |offset: u16| word(offset) >> (offset % 8 * 8);
    let mark = member(layout.frame_mark) as u8;
    state.frame = word(layout.frame_previous);
    if layout.calls == calls::ENTRY_FRAMES && mark >= ENTRY_OWNER {
        state.anchor = address;
        return Some(GO_ON);
    }
    // An exception that is thrown into a generator links the generators that it passes, but no evaluator runs those.
    let is_only_linked =
        layout.calls == calls::CFRAME_EACH && mark == EXECUTING && word(layout.frame_depth) as i32 >= 0;
    let (code, instruction) = (word(layout.frame_code) & !TAG_BITS, word(layout.frame_instruction));
    let copy = if layout.frame_copy == 0 { 0 } else { member(layout.frame_copy) as u32 };
    let offset = match layout.calls {
        calls::BY_EVALUATOR => instruction,
        calls::CFRAME_EACH => instruction << 1,
        _ if copy == 0 => instruction.wrapping_sub(code).wrapping_sub(layout.code_instructions.into()),
        _ => instruction.wrapping_sub(code::python_bytecode_copy(workspace, code, copy)),
    };
    let met = workspace.states.python.recent.get(code);
    let id = met.map_or_else(|| code::identify_python_code(workspace, code), |met| met.id);
    if id == HIDDEN {
        workspace.spend(1)?;
    }
    let state = &mut workspace.states.python;
    let place = sys::opaque(state.collected) as usize;
    if id == INVALID || place >= USER_FRAMES {
        return None;
    }
    if id != HIDDEN {
        group[place] = Frame::new(PYTHON, ObjectId(id), u64::from(offset.wrapping_add(2) as u32));
        state.collected += 1;
    }
    match state.layout.calls {
        calls::ENTRY_FRAMES => Some(AGAIN),
        calls::CFRAME_GROUPS if mark == 0 => Some(AGAIN),
        calls::BY_EVALUATOR => Some(GO_ON),
        _ if is_only_linked => Some(AGAIN),
        _ => leave_cframe(stack, workspace),
    }
}

/// Ends the group at a frame that seems to be the outermost of its cframe.
#[inline(always)]
fn leave_cframe(stack: &Window, workspace: &mut Workspace) -> Option<u64> {
    let member = |workspace: &mut Workspace, cframe: u64, offset: u16| {
        let address = cframe.wrapping_add(offset.into());
        stack.word(address).or_else(|| workspace.read(address))
    };
    let outer = member(workspace, workspace.states.python.cframe, workspace.states.python.layout.cframe_previous)?;
    // In 3.11 a generator that is only linked keeps the mark from when it last ran.
    if workspace.states.python.layout.calls == calls::CFRAME_GROUPS
        && member(workspace, outer, workspace.states.python.layout.cframe_frame)? != workspace.states.python.frame
    {
        return workspace.spend(1).map(|()| AGAIN);
    }
    let state = &mut workspace.states.python;
    state.anchor = core::mem::replace(&mut state.cframe, outer);
    Some(GO_ON)
}
