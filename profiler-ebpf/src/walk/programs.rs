//! The step by a rule's [program](profiler_common::unwind::program).
//!
//! A walk tracks only three registers, so that usual frames stay cheap. When a program needs another, the frames so far
//! are *replayed*: starting from the thread's saved registers, the program of each is run, which restores all of them.

use profiler_common::frame::USER_FRAMES;
use profiler_common::records::stack;
use profiler_common::runtimes::FrameKind;
use profiler_common::unwind::program::{Machine, Operation};
use profiler_common::unwind::{Registers, Step};

use super::scratch::Scratch;
use super::window::Window;
use crate::kernel::arch::{self, ARCH};
use crate::kernel::sys::{self, Loop};
use crate::kernel::task::Task;

/// For one walk. A 32-bit program takes about eight for each frame.
const MOST_OPERATIONS: u64 = 8192;

#[repr(C)]
pub struct Programs {
    /// Where the walk began.
    start: Registers,
    operations_left: u64,
    /// How many frames the machine has left behind. With 0 it holds nothing of use.
    replayed: u64,
    /// 1 while a program runs.
    is_running: u64,
    /// A [`Step`].
    outcome: u64,
    pub machine: Machine,
}

impl Programs {
    #[inline(always)]
    pub fn begin(&mut self, start: &Registers) {
        sys::assign(&mut self.start, start);
        (self.operations_left, self.replayed) = (MOST_OPERATIONS, 0);
    }

    /// Gives the machine all registers as they were where the walk began.
    #[inline(always)]
    pub fn restart(&mut self) {
        if let Some(saved) = self.machine.registers.first_chunk_mut::<{ arch::WORDS }>() {
            sys::copy_kernel(saved, Task::current().user_registers().address());
        }
        self.machine.set_tracked(ARCH, &self.start);
    }
}

/// Moves the registers past the frame that they describe, and gives a [`Step`].
#[inline(always)]
pub fn step(scratch: &mut Scratch, window: &mut Window, replays: bool) -> u64 {
    let programs = &mut scratch.programs;
    if !replays {
        programs.machine.set_tracked(ARCH, &scratch.registers);
        programs.replayed = scratch.depth;
    } else if programs.replayed == 0 {
        programs.restart();
        // The address that a precise event gave is no part of the walk.
        programs.replayed = (scratch.stack.header.detail & stack::SKID != 0).into();
    }
    sys::store(&mut programs.is_running, 0);
    programs.outcome = Step::Lost as u64;
    let rounds = programs.operations_left as u32;
    Run { scratch, window }.repeat(rounds);
    let programs = &mut scratch.programs;
    if !replays {
        programs.replayed = 0;
    }
    sys::load(&programs.outcome)
}

struct Run<'a> {
    scratch: &'a mut Scratch,
    window: &'a mut Window,
}

impl Loop for Run<'_> {
    #[inline(always)]
    fn round(&mut self, _: u32) -> bool {
        self.scratch.programs.operations_left -= 1;
        match self.scratch.programs.is_running {
            0 => find_next_program(self.scratch) != 0,
            _ => run_operation(self.scratch, self.window) != 0,
        }
    }
}

/// Gets ready for the next frame: one that was pushed earlier, or at last the one at hand. Says whether to go on.
#[inline(always)]
fn find_next_program(scratch: &mut Scratch) -> u64 {
    let index = scratch.programs.replayed;
    scratch.programs.replayed += 1;
    let frame = if index < scratch.depth {
        scratch.stack.body[sys::opaque(index) as usize % USER_FRAMES]
    } else if scratch.programs.machine.tracked(ARCH).sp == scratch.registers.sp {
        scratch.mapping.frame_at(scratch.registers.instruction())
    } else {
        // The replay has not come the way of the walk, as when that went through generated code.
        return 0;
    };
    if frame.kind() != FrameKind::NATIVE {
        return (index < scratch.depth).into();
    }
    scratch.programs.is_running = 1;
    scratch.rules.find_program(frame).into()
}

/// Says whether to go on.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn run_operation(scratch: *mut Scratch, window: *mut Window) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(window)) = (unsafe { (scratch.as_mut(), window.as_mut()) }) else { return 0 };
    let Some(operation) = scratch.rules.next_word().map(Operation::from_word) else { return 0 };
    let programs = &mut scratch.programs;
    let Some(step) = programs.machine.execute(ARCH, operation, |address| window.read(address)) else { return 1 };
    programs.is_running = 0;
    if programs.replayed <= scratch.depth {
        return (step == Step::Caller).into();
    }
    programs.outcome = step as u64;
    if step == Step::Caller {
        sys::assign(&mut scratch.registers, &programs.machine.tracked(ARCH));
    }
    0
}
