//! The step past machine code: by unwind tables where a file has one, and by frame pointers elsewhere.

use profiler_common::config::user_stacks;
use profiler_common::frame::{Frame, USER_FRAMES};
use profiler_common::records::stack;
use profiler_common::runtimes::FrameKind;
use profiler_common::unwind::{self, Arch, Rule, Step, how, origin};

use super::rules::{self, Rules};
use super::scratch::Scratch;
use super::window::Window;
use super::{GO_ON, STOP, fiber, programs};
use crate::kernel::arch::{self, ARCH};
use crate::kernel::sys;
use crate::kernel::task::Task;
use crate::settings::config;

/// Easy frames that one step takes after its first. Each saves a call, and costs the verifier one more pass.
const EASY_FRAMES: usize = 16;

#[inline(always)]
pub fn step(scratch: &mut Scratch, window: &mut Window) -> u64 {
    let frame = scratch.mapping.frame_at(scratch.registers.instruction());
    let rule = scratch.rules.find(frame);
    let sp = scratch.registers.sp;
    // Only a program with its stack below 4 GiB can be a 32-bit one.
    if rule.how >= how::PROGRAM || ARCH == Arch::X86_64 && rule.how == how::GUESS && sp >> 32 == 0 {
        let step = take_unusual_step(scratch, window, rule.word());
        return if step == Step::Caller as u64 { GO_ON } else { end_walk(scratch, window, step) };
    }
    match rule.step(ARCH, &mut scratch.registers, |address| window.read(address)) {
        Step::Caller => {}
        end => return end_walk(scratch, window, end as u64),
    }
    if scratch.turns.hold_if_anchored(frame, sp, scratch.registers.sp) {
        return GO_ON;
    }
    scratch.push(frame);
    if config!(user_stacks) == user_stacks::LEAF {
        return GO_ON;
    }
    let is_runtimes = scratch.turns.is_runtimes(&scratch.mapping);
    // V8's step wants only its built-ins. Those never come here, so no recent rule leads past one.
    if rules::has_table(frame) && (!is_runtimes || scratch.mapping.runtime() == FrameKind::NODE) {
        easy_steps(scratch, window, Rules::recent);
    } else if !is_runtimes {
        easy_steps(scratch, window, |_, _| Some(&Rule::GUESS));
    }
    GO_ON
}

/// Like [`step`], for a rule that cannot take the step by itself. Gives a [`Step`], and pushes the frame if it has a caller.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn take_unusual_step(scratch: *mut Scratch, window: *mut Window, rule: u64) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(window)) = (unsafe { (scratch.as_mut(), window.as_mut()) }) else {
        return Step::Lost as u64;
    };
    let (sp, pc, address) = (scratch.registers.sp, scratch.registers.pc, scratch.registers.instruction());
    let step = match Rule::from_word(rule).how {
        how::GUESS => guess_on_low_stack(scratch, window),
        how::PENDING => {
            // Userspace could not add a runtime's frames.
            scratch.unfinished.depth = if scratch.turns.has_met_runtime() { u64::MAX } else { scratch.depth + 1 };
            Step::Lost as u64
        }
        how => programs::step(scratch, window, how == how::REPLAY),
    };
    if step != Step::Caller as u64 {
        return step;
    }
    // A signal handler returns to the very start of the code that resumes the thread.
    let frame = scratch.mapping.frame_at(if scratch.registers.origin == origin::INTERRUPT { pc } else { address });
    if !scratch.turns.hold_if_anchored(frame, sp, scratch.registers.sp) {
        scratch.push(frame);
    }
    step
}

/// Gives a [`Step`].
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn guess_on_low_stack(scratch: *mut Scratch, window: *mut Window) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(window)) = (unsafe { (scratch.as_mut(), window.as_mut()) }) else {
        return Step::Lost as u64;
    };
    let (at, read) = (&mut scratch.registers, |address| window.read(address));
    let is_64_bit = arch::is_64_bit(Task::current().user_registers());
    (if is_64_bit { Rule::GUESS.step(ARCH, at, read) } else { unwind::guess_32_bit(at, read) }) as u64
}

/// Pushes the last frame, whose `step` has found no caller.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn end_walk(scratch: *mut Scratch, window: *mut Window, step: u64) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(window)) = (unsafe { (scratch.as_mut(), window.as_mut()) }) else { return STOP };
    let mut address = scratch.registers.instruction();
    if step == Step::Planted as u64 {
        let is_known = scratch.rules.find(scratch.mapping.frame_at(address)) == Rule::ROOT_OF_FIBER;
        if !is_known && fiber::is_root_of_fiber(scratch, window, 1) == 0 {
            return STOP;
        }
        address = scratch.registers.pc;
    }
    scratch.push(scratch.mapping.frame_at(address));
    if step != Step::Lost as u64 {
        scratch.stack.header.detail |= stack::WHOLE;
    }
    STOP
}

/// Takes the frames that need no call: they are in the same mapping, their rules are at hand, and their words are in the
/// window. Most of a walk is spent here.
#[inline(always)]
fn easy_steps(scratch: &mut Scratch, window: &mut Window, rule_of: impl Fn(&Rules, Frame) -> Option<&Rule>) {
    if scratch.depth > (USER_FRAMES - EASY_FRAMES) as u64 || scratch.registers.origin == origin::INTERRUPT {
        return;
    }
    for _ in 0..sys::opaque(EASY_FRAMES as u64) {
        sys::forget_memory(scratch, window);
        let address = scratch.registers.pc.wrapping_sub(1);
        if !scratch.mapping.holds(address) {
            break;
        }
        let frame = scratch.mapping.frame_at(address);
        let Some(rule) = rule_of(&scratch.rules, frame) else { break };
        let sp = scratch.registers.sp;
        if rule.quick_step(ARCH, &mut scratch.registers, |address| window.word(address)).is_none()
            || scratch.turns.hold_if_anchored(frame, sp, scratch.registers.sp)
        {
            break;
        }
        scratch.push(frame);
    }
}
