//! The walk up a user stack: one loop over its frames, and one step for each kind of frame.

mod dropped_pages;
#[cfg(feature = "example-runtime")]
mod example;
mod fiber;
mod java;
mod mappings;
mod native;
mod node;
pub mod objects;
mod php;
mod programs;
mod publish;
mod python;
mod ruby;
mod rules;
mod runtime;
pub mod scratch;
pub mod stack;
mod turns;
mod unfinished;
mod weave;
mod window;
mod workspace;

use profiler_common::config::user_stacks;
use profiler_common::frame::{DEEP_STACK_PARTS, USER_FRAMES};
use profiler_common::records::{kind, stack as flags};
use profiler_common::runtimes::FrameKind;

use crate::kernel::sys::{self, Loop};
use crate::kernel::task::Task;
use crate::settings::{config, offset};
pub use java::contended_monitor;
use scratch::Scratch;
use turns::BY_MAPPING;
use window::Window;
use workspace::Workspace;

/// What a step gives. Either the registers now describe a caller, or the walk ends, or the step has left the registers
/// alone for the native step to take, or it wants another turn.
const GO_ON: u64 = 0;
const STOP: u64 = 1;
const NATIVE: u64 = 2;
const AGAIN: u64 = 3;

/// What the runtimes keep during a walk.
#[repr(C)]
struct States {
    python: python::State,
    java: java::State,
    node: node::State,
    php: php::State,
    ruby: ruby::State,
    #[cfg(feature = "example-runtime")]
    example: example::State,
}

/// Takes the step of the runtime whose turn it is.
#[inline(always)]
fn step_of_runtime(scratch: &mut Scratch, window: &mut Window, workspace: *mut Workspace) -> u64 {
    match scratch.turns.next() {
        FrameKind::PYTHON => python::step_python(scratch, window, workspace),
        FrameKind::JAVA => java::step_java(scratch, window, workspace),
        FrameKind::NODE => node::step_node(scratch, window, workspace),
        FrameKind::RUBY => ruby::step_ruby(scratch, window, workspace),
        FrameKind::PHP => php::step_php(scratch, workspace),
        #[cfg(feature = "example-runtime")]
        FrameKind::EXAMPLE => example::step_example(scratch, window, workspace),
        _ => STOP,
    }
}

/// Fills the stack in `scratch` from its registers, which are those of the current task. Says whether that task has a user
/// stack.
///
/// All calls below a program share 512 bytes of stack, and the deepest are below the loop. So what comes before and after
/// that has functions of its own.
#[inline(always)]
fn walk(scratch: &mut Scratch) -> bool {
    let Some(window) = window::at(scratch.slot as u32) else { return false };
    if begin_walk(scratch, window) == STOP {
        return false;
    }
    // Most native stacks need only these steps, which then take no loop.
    let mut outcome = GO_ON;
    for _ in 0..STEPS_PER_ROUND {
        outcome = take_step(scratch, window);
        if outcome != GO_ON {
            break;
        }
    }
    if outcome != STOP || end_of_native_walk(scratch) != STOP {
        let workspace = workspace::at(scratch.slot as u32);
        Steps { scratch, window, workspace }.repeat(MOST_STEPS / STEPS_PER_ROUND);
        // A walk from outside brings its pages in as it copies them.
        if !cfg!(feature = "remote") {
            dropped_pages::ask_for_page(scratch, workspace);
        }
    }
    if scratch.turns.is_broken != 0 {
        scratch.stack.header.detail &= !flags::WHOLE;
    }
    let thread = Task::current().tid();
    *scratch.stack_top(thread) = window.end(thread, scratch.registers.sp);
    // If there are more frames, a runtime has added its own. A thread that is asleep can simply be walked again later.
    if scratch.unfinished.depth == scratch.depth && !cfg!(feature = "remote") {
        unfinished::send_unfinished(scratch, window);
    }
    true
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn begin_walk(scratch: *mut Scratch, window: *mut Window) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(window)) = (unsafe { (scratch.as_mut(), window.as_mut()) }) else { return STOP };
    let task = Task::current();
    // While `execve` loads a program, the memory is already the new one's and has no code yet. The registers are the old one's.
    if task.is_kernel_thread() || task.memory().get::<u64>(offset!(mm_code)) == 0 {
        return STOP;
    }
    scratch.mappings.begin(task.memory());
    scratch.empty();
    scratch.turns.begin();
    scratch.programs.begin(&scratch.registers);
    scratch.unfinished.depth = u64::MAX;
    (scratch.parts, scratch.stack.header.kind, scratch.stack.header.detail) = (0, kind::USER_STACK, 0);
    window.begin(task.tid(), scratch.stack_top(task.tid()));
    GO_ON
}

/// A round of a loop costs a call, which the mitigations of some CPUs make as slow as two frames.
const STEPS_PER_ROUND: u32 = 8;
const MOST_STEPS: u32 = 2 * USER_FRAMES as u32 * DEEP_STACK_PARTS as u32;

struct Steps<'a> {
    scratch: &'a mut Scratch,
    window: &'a mut Window,
    /// Null until a runtime has joined.
    workspace: *mut Workspace,
}

impl Steps<'_> {
    #[inline(always)]
    fn step(&mut self) -> u64 {
        if self.scratch.is_full() && make_room(self.scratch) == STOP {
            return STOP;
        }
        let outcome = match self.scratch.turns.next() {
            BY_MAPPING | FrameKind::NATIVE => take_step(self.scratch, self.window),
            _ => match step_of_runtime(self.scratch, self.window, self.workspace) {
                outcome @ (GO_ON | NATIVE) => {
                    self.scratch.turns.give_to(if outcome == GO_ON { BY_MAPPING } else { FrameKind::NATIVE });
                    GO_ON
                }
                outcome => outcome,
            },
        };
        if outcome == STOP { end_of_native_walk(self.scratch) } else { outcome }
    }
}

impl Loop for Steps<'_> {
    #[inline(always)]
    fn round(&mut self, _: u32) -> bool {
        (0..sys::opaque(STEPS_PER_ROUND.into())).all(|_| self.step() != STOP)
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn make_room(scratch: *mut Scratch) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(scratch) = (unsafe { scratch.as_mut() }) else { return STOP };
    if scratch.turns.will_weave() && !scratch.turns.has_ended() {
        scratch.depth -= 1;
        return end_of_native_walk(scratch);
    }
    if publish::make_room(scratch) {
        return GO_ON;
    }
    scratch.turns.is_broken = 1;
    STOP
}

/// Goes on if a runtime is due its last turn.
#[inline(always)]
fn end_of_native_walk(scratch: &mut Scratch) -> u64 {
    let is_whole = scratch.stack.header.detail & flags::WHOLE != 0;
    if scratch.turns.give_last(runtime::joined(), is_whole) { AGAIN } else { STOP }
}

/// Pushes the native frame that the registers describe, and perhaps some of its callers, and moves the registers past
/// them. Gives [`AGAIN`] if the stack is full or it is a runtime's turn.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn take_step(scratch: *mut Scratch, window: *mut Window) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(window)) = (unsafe { (scratch.as_mut(), window.as_mut()) }) else { return STOP };
    let skidded = || config!(precise) != 0 && sys::load(&scratch.precise_pc) != 0;
    let address = if skidded() { scratch.precise_pc } else { scratch.registers.instruction() };
    // What is not in executable memory is no return address.
    let Some(mapping) = scratch.mappings.at(address) else {
        scratch.stack.header.detail |= flags::WHOLE * fiber::is_root_of_fiber(scratch, window, 0) as u32;
        return STOP;
    };
    sys::assign(&mut scratch.mapping, mapping);
    let outcome = if skidded() {
        scratch.push(scratch.mapping.frame_at(address));
        (scratch.precise_pc, scratch.stack.header.detail) = (0, flags::SKID);
        GO_ON
    } else if scratch.turns.is_runtimes(&scratch.mapping) && scratch.turns.next() == BY_MAPPING {
        scratch.turns.give_to(scratch.mapping.runtime());
        return AGAIN;
    } else {
        scratch.turns.give_to(BY_MAPPING);
        native::step(scratch, window)
    };
    match outcome {
        _ if config!(user_stacks) == user_stacks::LEAF => STOP,
        GO_ON if scratch.is_full() || scratch.turns.next() != BY_MAPPING => AGAIN,
        outcome => outcome,
    }
}
