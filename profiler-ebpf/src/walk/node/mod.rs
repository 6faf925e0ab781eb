//! The step for V8 in Node.js, whose frames lie on the native stack and are linked by frame pointers.
//!
//! A JavaScript frame holds its function, whichever compiler made its code. It becomes that function and a line, after the
//! functions that are inlined there. Any other frame is of a built-in, of a regular expression or of WebAssembly.

mod code;
mod easy;
mod frame;
mod function;
mod heap;
mod lines;
mod maglev;
mod optimised;
mod positions;
mod strings;

use profiler_common::frame::{Frame, ObjectId};
use profiler_common::runtimes::FrameKind;
use profiler_common::runtimes::node::{Layout, object};
use profiler_common::unwind::{Arch, origin, unsigned};

use super::scratch::Scratch;
use super::window::Window;
use super::workspace::{Recent, Workspace};
use super::{AGAIN, GO_ON, NATIVE, STOP, runtime};
use crate::kernel::arch::ARCH;
use crate::kernel::sys;

const NODE: FrameKind = FrameKind::NODE;

/// In place of what was found: no frame is pushed.
const NOTHING: Frame = Frame::new(FrameKind::KERNEL, ObjectId::NONE, 0);

/// Values of [`State::role`]: how the walk has come by the address in its registers.
mod role {
    /// The thread was interrupted there, or has called native code from there. That code may have no frame of its own, in
    /// which case the frame pointer is still its caller's.
    pub const FIRST: u64 = 0;
    /// It is the return address in the last frame's record.
    pub const CALLER: u64 = 1;
    /// It is where code with no frame has its return address, as a rule.
    pub const GUESSED: u64 = 2;
    /// No such address was found, so only the frame pointer is of use.
    pub const UNKNOWN: u64 = 3;
}

#[repr(C)]
pub struct State {
    layout: Layout,
    /// The file that holds V8, or none if that is not known yet.
    file: ObjectId,
    recent: Recent,
    /// It tells one instance of V8 from all others. Each worker thread has its own.
    isolate: u64,
    /// The role holds while the stack pointer is `sp`. If that has moved on, native frames have come between.
    role: u64,
    sp: u64,
    /// What is pushed if the code is no JavaScript, and whether it is a built-in.
    own: Frame,
    is_builtin: u64,
    /// What is to be pushed, and its key among the recent frames, or 0 if it must not be kept.
    found: Frame,
    key: u64,
    slots: frame::Slots,
    code: code::Code,
    function: function::Function,
    site: optimised::Site,
    frames: maglev::Frames,
    table: positions::Table,
    text: strings::Text,
    lines: lines::Lines,
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn step_node(scratch: *mut Scratch, window: *mut Window, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(window), Some(workspace)) =
        (unsafe { (scratch.as_mut(), window.as_mut(), workspace.as_mut()) })
    else {
        return STOP;
    };
    if place_node_code(scratch, workspace) == NATIVE {
        return NATIVE;
    }
    if frame::read_node_frame(scratch, window, workspace) == STOP {
        if workspace.states.node.role != role::UNKNOWN && scratch.mapping.len() != 0 {
            scratch.push(workspace.states.node.own);
        }
        return STOP;
    }
    if easy::recall_node_frame(scratch, workspace) == 0 {
        heap::find_node_isolate(workspace);
        match name_node_frame(scratch, workspace) {
            FRAMELESS => return guess_node_caller(scratch, window, workspace),
            STOP => return STOP,
            _ => {}
        }
    }
    if frame::leave_node_frame(scratch, workspace) == GO_ON {
        return GO_ON;
    }
    if workspace.states.node.isolate != 0 {
        easy::take_easy_node_frames(scratch, window, workspace);
    }
    claim_node_caller(scratch)
}

/// Keeps the turn unless the caller is in a file. Its code is V8's even if the process has no layout yet, or if it is not
/// executable for the moment, as while Node.js 18 compiles or collects.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn claim_node_caller(scratch: *mut Scratch) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(scratch) = (unsafe { scratch.as_mut() }) else { return STOP };
    match scratch.mappings.at(scratch.registers.instruction()) {
        Some(mapping) if mapping.first.kind() == FrameKind::NATIVE => return GO_ON,
        Some(mapping) => sys::assign(&mut scratch.mapping, mapping),
        None => scratch.mapping.clear(),
    }
    AGAIN
}

/// Finds out what kind of code the registers are in. Gives [`NATIVE`] for what a C++ compiler made.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn place_node_code(scratch: *mut Scratch, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(workspace)) = (unsafe { (scratch.as_mut(), workspace.as_mut()) }) else { return NATIVE };
    if !scratch.turns.has_begun(NODE) || workspace.states.node.file == ObjectId::NONE {
        begin(scratch, workspace);
    }
    let (state, mapping) = (&mut workspace.states.node, &scratch.mapping);
    // The deoptimiser makes frames that return to the very start of a built-in, which is aligned.
    let pc = scratch.registers.pc;
    let mut own = mapping.frame_at(if pc % code::ALIGNMENT == 0 { pc } else { scratch.registers.instruction() });
    let Layout { builtins, builtins_len, .. } = state.layout;
    // V8 wants its built-ins near the code that it generates. It maps them there again, or older versions copy them.
    if own.kind() == FrameKind::GENERATED && mapping.len().abs_diff(builtins_len) < 4096 {
        own = Frame::new(FrameKind::NATIVE, state.file, builtins + own.position() - mapping.first.position());
    }
    let is_builtin = own.kind() == FrameKind::NATIVE;
    if state.file == ObjectId::NONE || is_builtin && own.position().wrapping_sub(builtins) >= builtins_len {
        return NATIVE;
    }
    if scratch.registers.sp != state.sp {
        (state.role, state.isolate) = (role::FIRST, 0);
    }
    (state.own, state.is_builtin) = (own, is_builtin.into());
    GO_ON
}

#[inline(always)]
fn begin(scratch: &mut Scratch, workspace: &mut Workspace) {
    workspace.begin(scratch, NODE);
    let file = match runtime::layout_of_process() {
        Some(layout) if scratch.mapping.first.kind() != FrameKind::NATIVE => ObjectId(layout.words[0]),
        Some(_) => scratch.mapping.first.object,
        None => {
            // As for a program that has Node.js built in, under another name.
            runtime::ask_for_layout(workspace.process, &scratch.mapping);
            scratch.mapping.first.object
        }
    };
    let state = &mut workspace.states.node;
    (state.file, state.sp) = (ObjectId::NONE, 0);
    if let Some(layout) = runtime::layout(file) {
        sys::copy(&mut state.layout, &layout.words);
        state.file = file;
    }
}

/// The code has no frame. What was found is pushed, and the frame pointer is left for the next turn.
const FRAMELESS: u64 = AGAIN;

/// Decides what stands for the code that the registers are in. Gives [`STOP`] if there is no code.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn name_node_frame(scratch: *mut Scratch, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(workspace)) = (unsafe { (scratch.as_mut(), workspace.as_mut()) }) else { return GO_ON };
    let state = &mut workspace.states.node;
    (state.found, state.key, state.code.kind) = (state.own, 0, code::NOT_FOUND);
    if state.is_builtin == 0 && state.role != role::UNKNOWN && !state.slots.is_webassembly() {
        code::find_node_code(workspace, scratch.registers.instruction());
    }
    let (has_budget, state) = (workspace.budget_left() > 0, &mut workspace.states.node);
    let (is_first, is_optimised) = (state.role == role::FIRST, state.code.is_optimised(&state.layout));
    if state.code.kind == code::NOT_FOUND && scratch.mapping.len() == 0 {
        return STOP;
    } else if state.code.kind == code::REGEXP {
        workspace.description.begin();
        workspace.description.add_number(object::REGEXP);
        workspace.states.node.found = Frame::new(NODE, workspace.announce(NODE).unwrap_or_default(), 0);
    } else if is_first && state.slots.is_javascript() && state.code.kind == code::NOT_FOUND {
        return FRAMELESS;
    } else if state.slots.is_javascript() {
        let shared = function::shared_of_frame(workspace);
        if is_optimised && shared == workspace.states.node.code.shared {
            return optimised::name_site(scratch, workspace);
        } else if is_optimised && is_first {
            // It is in a prologue or an epilogue.
            function::name(workspace, workspace.states.node.code.shared);
            return FRAMELESS;
        }
        function::name(workspace, shared);
        if workspace.states.node.role == role::CALLER {
            function::complete_node_caller(workspace, scratch.registers.pc);
        }
    } else if is_optimised {
        function::name(workspace, workspace.states.node.code.shared);
        return if workspace.states.node.slots.is_complete() && is_first { FRAMELESS } else { GO_ON };
    } else if state.slots.context == state.layout.builtin_exit.into() {
        function::name_called_builtin(workspace);
    } else if state.code.is_unoptimised(&state.layout) {
        // Only a whole frame tells its function. Until then the time is its caller's, and no perf map is asked.
        state.found = NOTHING;
    } else if state.role == role::CALLER && !state.slots.is_entry() && has_budget {
        state.key = scratch.registers.pc;
    }
    GO_ON
}

/// Pushes the code that has no frame, and takes the address that it will return to. That only tells which functions are
/// inlined in the caller, and it is checked against the caller's frame.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn guess_node_caller(scratch: *mut Scratch, window: *mut Window, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(window), Some(workspace)) =
        (unsafe { (scratch.as_mut(), window.as_mut(), workspace.as_mut()) })
    else {
        return STOP;
    };
    let state = &mut workspace.states.node;
    scratch.push(state.found);
    (state.role, state.sp) = (role::UNKNOWN, scratch.registers.sp);
    let at = &scratch.registers;
    let pc = match ARCH {
        Arch::Arm64 => unsigned(ARCH, at.lr),
        // A prologue has pushed the frame pointer first.
        Arch::X86_64 => {
            window.read(at.sp).filter(|&word| word != at.fp).or_else(|| window.word(at.sp + 8)).unwrap_or(0)
        }
    };
    if let Some(mapping) = scratch.mappings.at(pc.wrapping_sub(1)).filter(|mapping| mapping.runtime() == NODE)
        && (mapping.first.kind() != FrameKind::NATIVE
            || mapping.frame_at(pc).position().wrapping_sub(state.layout.builtins) < state.layout.builtins_len)
    {
        sys::assign(&mut scratch.mapping, mapping);
        (scratch.registers.pc, scratch.registers.origin, state.role) = (pc, origin::TABLE, role::GUESSED);
    }
    AGAIN
}
