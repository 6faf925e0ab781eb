//! The step for CRuby. Each fiber has an array of control frames, which is [woven](super::weave) into the native stack.

mod class;
mod context;
mod frames;
mod function;
mod jit;
mod objects;

use profiler_common::runtimes::FrameKind;
use profiler_common::runtimes::ruby::Layout;

use super::scratch::Scratch;
use super::weave::{self, Interpreter};
use super::window::Window;
use super::workspace::{Buffer, Recent, Workspace};
use super::{GO_ON, NATIVE, STOP};
use crate::kernel::sys;

const RUBY: FrameKind = FrameKind::RUBY;

#[repr(C)]
pub struct State {
    layout: Layout,
    interpreter: Interpreter,
    recent: Recent,
    /// 1 if the walk has passed compiled code, which does not keep its frame's instruction up to date.
    has_compiled: u64,
    /// 1 until the innermost control frame has been looked at, if the thread was stopped in compiled code.
    may_be_unfinished: u64,
    /// The next control frame, and where they end.
    frame: u64,
    end: u64,
    function: function::Function,
    body: Buffer<256>,
    variables: class::Variables,
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn step_ruby(scratch: *mut Scratch, window: *mut Window, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(window), Some(workspace)) =
        (unsafe { (scratch.as_mut(), window.as_mut(), workspace.as_mut()) })
    else {
        return STOP;
    };
    if !scratch.turns.has_begun(RUBY) {
        begin_ruby(scratch, workspace);
    }
    if !workspace.states.ruby.interpreter.is_found() {
        return if scratch.turns.has_ended() { STOP } else { NATIVE };
    }
    if !scratch.turns.has_ended() {
        let is_generated = scratch.mapping.first.kind() == FrameKind::GENERATED;
        return if is_generated { jit::leave_compiled_ruby(scratch, window, workspace) } else { NATIVE };
    }
    if workspace.states.ruby.interpreter.begin_weave(&workspace.states.ruby.layout.evaluator, &mut workspace.weave) {
        weave::copy_native_frames(scratch, workspace);
        if context::find_ruby_frames(scratch, workspace) != GO_ON {
            return STOP;
        }
    }
    weave::take_turn(scratch, workspace, |scratch, workspace| {
        frames::take_easy_ruby_frames(scratch, window, workspace);
        frames::collect_ruby_frame(scratch, window, workspace)
    })
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn begin_ruby(scratch: *mut Scratch, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(workspace)) = (unsafe { (scratch.as_mut(), workspace.as_mut()) }) else { return 0 };
    workspace.begin(scratch, RUBY);
    let state = &mut workspace.states.ruby;
    if let Some(layout) = state.interpreter.find(scratch, workspace.process, RUBY) {
        sys::copy(&mut state.layout, &layout.words);
        state.recent.begin();
        (state.has_compiled, state.may_be_unfinished) = (0, 0);
        if let Some(collections) = collections(workspace) {
            workspace.states.ruby.recent.trust_while(workspace.process, collections);
        }
    }
    0
}

/// The bits of the collector's flags that say what it has left to do, the value for sweeping, and the bits that are set
/// while it runs and while it compacts. Ruby 3.1 compacts in steps, between which the program runs.
const COLLECTOR_MODE: u64 = 3;
const SWEEPING: u64 = 2;
const IS_COLLECTING: u64 = 0x60;

/// How many collections have begun. Once one has marked and moved all that is in use, no method that runs can be freed
/// or moved until the next. So this fails before then.
#[inline(always)]
fn collections(workspace: &mut Workspace) -> Option<u64> {
    let State { layout, interpreter, .. } = &workspace.states.ruby;
    (layout.vm_collector != 0).then_some(())?;
    let vm = workspace.read(layout.vm.wrapping_add(interpreter.bias))?;
    let collector = workspace.read(vm.wrapping_add(workspace.states.ruby.layout.vm_collector.into()))?;
    // Another thread may begin one meanwhile, so the count is read first.
    let count = workspace.read(collector.wrapping_add(workspace.states.ruby.layout.collector_count.into()))?;
    let flags = workspace.read(collector.wrapping_add(workspace.states.ruby.layout.collector_flags.into()))?;
    [0, SWEEPING].contains(&(flags & (IS_COLLECTING | COLLECTOR_MODE))).then_some(count)
}
