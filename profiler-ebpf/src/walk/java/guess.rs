//! Leaving a frame whose [`Shape`] is not certain: each is tried until one leads on to valid frames.
//!
//! If none does, the stack ends at that frame. So a wrong guess leaves no frame behind.
//!
//! Once a shape has led to one valid frame, only those that give the same return address are tried. What went wrong may
//! then lie further on, and a search would find the return address of some outer frame and skip those between.

use profiler_common::runtimes::java::shape::{self, Code, Shape, Spare};
use profiler_common::unwind::{Registers, origin};

use super::{INVALID, expected, interpreted};
use crate::kernel::arch::{self, ARCH};
use crate::kernel::sys;
use crate::kernel::task::Task;
use crate::walk::scratch::Scratch;
use crate::walk::window::Window;
use crate::walk::workspace::Workspace;
use crate::walk::{AGAIN, STOP};

/// A guess stands once this many frames after it have been valid.
const PROOF: u64 = 4;

#[repr(C)]
pub struct Guess {
    /// Frames until it stands; 0 if there is no guess to take back.
    unproven: u64,
    /// The frame, and the stack with that frame pushed.
    at: Registers,
    frame_bytes: u64,
    depth: u64,
    hash: u64,
    parts: u64,
    /// The stack at the first of the guesses that have followed each other unproven.
    sure_depth: u64,
    sure_hash: u64,
    /// What is known of its caller's address.
    expected: u64,
    /// The shape to try first, and how many have been tried.
    likely: Shape,
    tried: u64,
    /// The return address that the last one gave, and the one that has led to a valid frame or else 0.
    last_pc: u64,
    valid_pc: u64,
    pub spare: Spare,
}

impl Guess {
    #[inline(always)]
    pub fn is_proven(&self) -> bool {
        self.unproven == 0
    }

    /// One more frame was valid. `is_last` says that it ends the Java frames.
    #[inline(always)]
    pub fn confirm(&mut self, is_last: bool) {
        self.unproven = if is_last { 0 } else { self.unproven.saturating_sub(1) };
    }
}

/// Reads the spare registers, which are known only for the frame that the sample came in.
#[inline(always)]
pub fn read_spare(scratch: &Scratch, state: &mut super::State) {
    let (saved, spare) = (Task::current().user_registers(), &mut state.guess.spare);
    let mask = u64::from(saved.get::<u64>(arch::PC) == scratch.registers.pc).wrapping_neg();
    spare.sender_sp = mask & sys::peek::<u64>(saved.address(), state.layout.sender_sp_register.into());
    spare.return_address = mask & saved.get::<u64>(arch::JAVA_RETURN);
    spare.restored_sp = mask & saved.get::<u64>(arch::JAVA_RESTORED_SP);
    spare.bytecode = mask & saved.get::<u64>(arch::JAVA_BYTECODE);
    spare.method = mask & saved.get::<u64>(arch::JAVA_METHOD);
}

#[inline(always)]
pub fn code_at(workspace: &mut Workspace, pc: u64) -> Option<Code> {
    workspace.buffer.fill(pc.wrapping_sub(16), 32)?;
    Some(Code([0, 8, 16, 24].map(|offset| workspace.buffer.u64(offset))))
}

#[inline(always)]
pub fn shape_at(workspace: &mut Workspace, pc: u64, is_early: bool) -> Shape {
    Shape(java_shape_at(workspace, pc, is_early.into()))
}

/// A stub does not say where its prologue ends.
#[inline(always)]
pub fn shape_of_stub(workspace: &mut Workspace, at: &Registers) -> Shape {
    if at.origin != origin::INTERRUPT {
        return Shape::WHOLE;
    }
    Some(shape_at(workspace, at.pc, false))
        .filter(|&it| it != Shape::WHOLE)
        .unwrap_or_else(|| shape_at(workspace, at.pc, true))
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn java_shape_at(workspace: *mut Workspace, pc: u64, is_early: u64) -> u64 {
    // SAFETY: it is a map value or null.
    let code = unsafe { workspace.as_mut() }.and_then(|workspace| code_at(workspace, pc));
    code.map_or(Shape::WHOLE, |code| code.shape(ARCH, is_early != 0)).0
}

/// Checks what is expected of an address that has no debug data.
#[inline(always)]
pub fn check_address(workspace: &mut Workspace, pc: u64) -> Option<()> {
    match workspace.states.java.expected {
        expected::ANYTHING => Some(()),
        expected::CALL => code_at(workspace, pc)?.follows_call(ARCH).then_some(()),
        _ => None,
    }
}

/// Gets ready to leave the frame that has just been pushed. An earlier guess is then not tried further. The step that gets this result
/// goes on with [`guess_again`], as after a wrong guess.
#[inline(always)]
pub fn begin(scratch: &mut Scratch, workspace: &mut Workspace, likely: Shape, frame_bytes: u64, expected: u64) -> u64 {
    let guess = &mut workspace.states.java.guess;
    (guess.likely, guess.frame_bytes, guess.expected) = (likely, frame_bytes, expected);
    begin_java_guess(scratch, workspace);
    INVALID
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn begin_java_guess(scratch: *mut Scratch, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(workspace)) = (unsafe { (scratch.as_mut(), workspace.as_mut()) }) else { return 0 };
    read_spare(scratch, &mut workspace.states.java);
    let guess = &mut workspace.states.java.guess;
    sys::assign(&mut guess.at, &scratch.registers);
    if guess.unproven == 0 || guess.parts != scratch.parts {
        (guess.sure_depth, guess.sure_hash) = (scratch.depth, scratch.hash);
    }
    (guess.depth, guess.hash, guess.parts) = (scratch.depth, scratch.hash, scratch.parts);
    (guess.unproven, guess.tried, guess.valid_pc) = (PROOF, 0, 0);
    0
}

/// Takes back the frames since the guess, and moves the registers to the caller that the next shape gives.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn guess_again(scratch: *mut Scratch, window: *mut Window, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(workspace)) = (unsafe { (scratch.as_mut(), workspace.as_mut()) }) else { return STOP };
    let super::State { guess, chunk, .. } = &mut workspace.states.java;
    if guess.unproven == 0 || guess.parts != scratch.parts || chunk.end != 0 {
        return STOP;
    }
    if guess.unproven < PROOF {
        guess.valid_pc = guess.last_pc;
    }
    (scratch.depth, scratch.hash, guess.unproven) = (guess.depth, guess.hash, PROOF);
    for _ in 0..=sys::opaque(Shape::TRIED) {
        match try_java_shape(scratch, window, workspace) {
            NO_CALLER => {}
            AGAIN => return AGAIN,
            _ => break,
        }
    }
    let guess = &mut workspace.states.java.guess;
    (scratch.depth, scratch.hash, guess.unproven) = (guess.sure_depth, guess.sure_hash, 0);
    STOP
}

const NO_CALLER: u64 = 0;

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn try_java_shape(scratch: *mut Scratch, window: *mut Window, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(window), Some(workspace)) =
        (unsafe { (scratch.as_mut(), window.as_mut(), workspace.as_mut()) })
    else {
        return STOP;
    };
    // Its reads may each cost a page fault.
    if workspace.spend(4).is_none() {
        return STOP;
    }
    let guess = &mut workspace.states.java.guess;
    guess.tried += 1;
    let shape = match guess.tried {
        1 => guess.likely,
        tried if tried - 2 == guess.likely.0 => return NO_CALLER,
        tried if tried - 2 < Shape::TRIED => Shape(tried - 2),
        _ => return STOP,
    };
    // Code that links no frame can leave that of an older, interpreted one in the register.
    let Registers { sp, fp, .. } = guess.at;
    if shape == Shape::LINKED && interpreted::is_frame(window, workspace, sp, fp) {
        return NO_CALLER;
    }
    let state = &mut workspace.states.java;
    let Guess { at, frame_bytes, spare, .. } = &state.guess;
    let caller = shape::caller(ARCH, shape, at, *frame_bytes, spare, |address| window.read(address));
    let is_plausible = |caller: &Registers| match state.guess.valid_pc {
        0 => state.layout.heap_of(caller.pc).is_some(),
        pc => caller.pc == pc && shape.0 < Shape::PUSHED_MORE.0,
    };
    let Some(caller) = caller.filter(is_plausible) else { return NO_CALLER };
    sys::assign(&mut scratch.registers, &caller);
    state.guess.last_pc = caller.pc;
    state.expected =
        if state.guess.tried == 1 { state.guess.expected } else { state.guess.expected.max(expected::CALL) };
    AGAIN
}
