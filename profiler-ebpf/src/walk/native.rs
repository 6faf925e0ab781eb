//! The step past machine code: by unwind tables where a file has one, and by frame pointers elsewhere.

use profiler_common::config::user_stacks;
use profiler_common::frame::{Frame, USER_FRAMES};
use profiler_common::records::stack;
use profiler_common::runtimes::FrameKind;
use profiler_common::short_rule::ShortRule;
use profiler_common::unwind::{self, Step, origin};

use super::rules::{self, Rules};
use super::scratch::Scratch;
use super::window::Window;
use super::{GO_ON, STOP};
use crate::kernel::arch::ARCH;
use crate::kernel::sys;
use crate::settings::config;

/// Easy frames that one step takes after its first. Each saves a call, and costs the verifier one more pass.
const EASY_FRAMES: usize = 16;

#[inline(always)]
pub fn step(scratch: &mut Scratch, window: &mut Window) -> u64 {
    let frame = scratch.mapping.frame_at(scratch.registers.instruction());
    let rule = scratch.rules.find(frame);
    let sp = scratch.registers.sp;
    let step = unwind::step(ARCH, rule, &mut scratch.registers, |address| window.read(address));
    if scratch.turns.hold_if_anchored(frame, sp, scratch.registers.sp) {
        return GO_ON;
    }
    scratch.push(frame);
    match step {
        Step::Caller => {}
        Step::Root => {
            scratch.stack.header.detail |= stack::WHOLE;
            return STOP;
        }
        Step::Lost => return STOP,
    }
    if config!(user_stacks) == user_stacks::LEAF {
        return GO_ON;
    }
    let is_runtimes = scratch.turns.is_runtimes(&scratch.mapping);
    // V8's step wants only its built-ins. Those never come here, so no recent rule leads past one.
    if rules::has_table(frame) && (!is_runtimes || scratch.mapping.runtime() == FrameKind::NODE) {
        easy_steps(scratch, window, Rules::recent);
    } else if !is_runtimes {
        easy_steps(scratch, window, |_, _| Some(&ShortRule::GUESS));
    }
    GO_ON
}

/// Takes the frames that need no call: they are in the same mapping, their rules are at hand, and their words are in the
/// window. Most of a walk is spent here.
#[inline(always)]
fn easy_steps(scratch: &mut Scratch, window: &mut Window, rule_of: impl Fn(&Rules, Frame) -> Option<&ShortRule>) {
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
        if rule.step(ARCH, &mut scratch.registers, |address| window.word(address)).is_none()
            || scratch.turns.hold_if_anchored(frame, sp, scratch.registers.sp)
        {
            break;
        }
        scratch.push(frame);
    }
}
