//! The words of one frame, and the way past it.

use profiler_common::frame::ObjectId;
use profiler_common::unwind::{Arch, Registers, origin, unsigned};

use super::heap::is_object;
use super::{NODE, NOTHING, role};
use crate::kernel::arch::ARCH;
use crate::kernel::sys;
use crate::walk::scratch::Scratch;
use crate::walk::window::Window;
use crate::walk::workspace::Workspace;
use crate::walk::{AGAIN, GO_ON, STOP};

/// How far below the frame pointer these words are. Only an interpreted frame is sure to have the last two.
const CONTEXT: u64 = 8;
pub const FUNCTION: u64 = 16;
pub const BYTECODE: u64 = 32;
pub const BYTECODE_OFFSET: u64 = 40;

/// How far above its frame pointer the exit frame of a built-in has that function.
const CALLED_BUILTIN: u64 = 24;

/// A frame that is not of JavaScript has a *marker* in place of the context, which is twice the number of its type.
const ENTRY: u64 = 2;
const CONSTRUCT_ENTRY: u64 = 4;
const WEBASSEMBLY: u64 = 8;

/// What an entry frame on arm64 has between its record and its caller's frame: x19 to x28, and d8 to d15.
const SAVED_AT_ENTRY: u64 = 18 * 8;

/// A word that the frame does not have yet is 0.
#[repr(C)]
pub struct Slots {
    pub bytecode_offset: u64,
    pub bytecode: u64,
    pub function: u64,
    pub context: u64,
    caller_fp: u64,
    caller_pc: u64,
}

impl Slots {
    #[inline(always)]
    pub fn is_javascript(&self) -> bool {
        is_object(self.context) && self.function != 0
    }

    /// Whether its prologue has said what kind of frame it is.
    #[inline(always)]
    pub fn is_complete(&self) -> bool {
        self.context != 0 && (self.function != 0 || !is_object(self.context))
    }

    /// A frame of baseline code has the bytecode too, but an object in place of the offset.
    #[inline(always)]
    pub fn may_be_interpreted(&self) -> bool {
        is_object(self.bytecode) && self.bytecode_offset as u32 == 0
    }

    /// Whether it is the frame by which C++ calls JavaScript.
    #[inline(always)]
    pub fn is_entry(&self) -> bool {
        self.context == ENTRY || self.context == CONSTRUCT_ENTRY
    }

    #[inline(always)]
    pub fn is_webassembly(&self) -> bool {
        self.context == WEBASSEMBLY
    }
}

/// Gives [`STOP`] if the frame pointer leads to no frame.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn read_node_frame(scratch: *mut Scratch, window: *mut Window, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(window), Some(workspace)) =
        (unsafe { (scratch.as_mut(), window.as_mut(), workspace.as_mut()) })
    else {
        return STOP;
    };
    let super::State { layout, slots, .. } = &mut workspace.states.node;
    if read(&scratch.registers, window, slots).is_none() {
        return STOP;
    }
    if slots.context == layout.builtin_exit.into() {
        slots.function = window.read(scratch.registers.fp.wrapping_add(CALLED_BUILTIN)).unwrap_or(0);
    }
    GO_ON
}

#[inline(always)]
fn read(at: &Registers, window: &mut Window, slots: &mut Slots) -> Option<()> {
    let len = at.fp.checked_sub(at.sp)?;
    let mut slot = |below: u64| if len >= below { window.read(at.fp - below) } else { Some(0) };
    slots.bytecode_offset = slot(BYTECODE_OFFSET)?;
    slots.bytecode = slot(BYTECODE)?;
    slots.function = slot(FUNCTION)?;
    slots.context = slot(CONTEXT)?;
    slots.caller_fp = slot(0)?;
    slots.caller_pc = window.read(at.fp.wrapping_add(8))?;
    Some(())
}

/// Pushes what was found, and moves the registers to the caller. Gives [`AGAIN`] unless that is sure to be native code.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn leave_node_frame(scratch: *mut Scratch, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(workspace)) = (unsafe { (scratch.as_mut(), workspace.as_mut()) }) else { return GO_ON };
    let state = &mut workspace.states.node;
    // With no address, the code that has just been pushed would be pushed again.
    if state.found.kind() == NODE || state.role != role::UNKNOWN && state.found.kind() != NOTHING.kind() {
        scratch.push(state.found);
    }
    if state.key != 0 && state.isolate != 0 && state.found.object != ObjectId::NONE {
        state.recent.set_frame(state.key, state.found);
    }
    let is_entry = state.slots.is_entry();
    // On arm64 only an entry frame's size is known. Native code that calls a regular expression finds its own.
    let (saved, origin) = match ARCH {
        Arch::X86_64 => (0, origin::TABLE),
        Arch::Arm64 if is_entry => (SAVED_AT_ENTRY, origin::TABLE),
        Arch::Arm64 => (0, origin::GUESS),
    };
    let (pc, sp) = (unsigned(ARCH, state.slots.caller_pc), scratch.registers.fp.wrapping_add(16 + saved));
    sys::assign(&mut scratch.registers, &Registers { pc, sp, fp: state.slots.caller_fp, lr: 0, origin });
    (state.role, state.sp) = (role::CALLER, sp);
    if is_entry { GO_ON } else { AGAIN }
}
