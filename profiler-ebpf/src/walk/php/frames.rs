//! Following the chain of `zend_execute_data`.

use profiler_common::frame::{Frame, ObjectId};
use profiler_common::hash;

use super::PHP;
use super::function::{self, HIDDEN, INVALID, IS_USER, STAND_IN};
use crate::kernel::task::Task;
use crate::walk::scratch::Scratch;
use crate::walk::weave::{self, chain};
use crate::walk::window::LARGEST_STACK;
use crate::walk::workspace::{Met, Workspace};

/// The words at the start of a `zend_execute_data`: its instruction, its next call, its generator if it has one, its function,
/// `$this`, its call info, and its caller's frame.
type Words = [u64; 7];

/// Bits of the call info: it runs code that is outside any function; it was called from C.
const CALL_CODE: u64 = 1 << 16;
const CALL_TOP: u64 = 1 << 17;

/// Offsets in a `zend_generator`: its frame, the generator that it yields from, and the frame that stands in for it.
const GENERATOR_FRAME: u64 = 56;
const GENERATOR_SOURCE: u64 = 152;
const GENERATOR_PLACEHOLDER: u64 = 184;

#[repr(C)]
pub struct Chain {
    /// The next frame, or 0.
    frame: u64,
    /// The generator whose frame was added last.
    generator: u64,
    /// While the generators that yield from that one are added: the outermost of them, and how far the search for the next
    /// has got. Otherwise `cursor` is 0.
    outermost: u64,
    cursor: u64,
}

/// Fails if the thread does not run PHP.
#[inline(always)]
pub fn find_innermost(workspace: &mut Workspace) -> Option<()> {
    // The process has only one chain, which says nothing about a thread that some extension has started.
    (workspace.weave.has_evaluator() || Task::current().tid() == Task::current().pid()).then_some(())?;
    let super::State { layout, interpreter, .. } = &workspace.states.php;
    let frame = workspace.read(layout.innermost.wrapping_add(interpreter.bias)).unwrap_or(u64::MAX);
    (workspace.states.php.chain.frame, workspace.states.php.chain.cursor) = (frame, 0);
    workspace.window.clear();
    Some(())
}

/// Takes the frames of functions that were met lately, as far as the window has them.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn take_easy_php_frames(scratch: *mut Scratch, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(workspace)) = (unsafe { (scratch.as_mut(), workspace.as_mut()) }) else { return 0 };
    if workspace.states.php.chain.cursor != 0 {
        return 0;
    }
    weave::take_easy_frames(scratch, workspace, |Workspace { window, states, .. }| {
        let super::State { chain, recent, .. } = &mut states.php;
        let [opline, _, generator, function, _, call_info, previous]: Words = *window.words(chain.frame)?;
        let met = recent.get(hash::of_pair(function, opline))?;
        (chain.frame, chain.generator) = (previous, generator);
        Some((frame_of(met), ends_group(met, call_info)))
    });
    0
}

#[inline(always)]
fn frame_of(met: Met) -> Frame {
    Frame::new(PHP, ObjectId(met.id), u64::from(met.detail as u32))
}

#[inline(always)]
fn ends_group(met: Met, call_info: u64) -> bool {
    call_info & CALL_TOP != 0 && met.detail & IS_USER != 0
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn collect_php_frame(scratch: *mut Scratch, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(workspace)) = (unsafe { (scratch.as_mut(), workspace.as_mut()) }) else {
        return chain::BROKEN;
    };
    collect(scratch, workspace).unwrap_or(chain::BROKEN)
}

#[inline(always)]
fn collect(scratch: &Scratch, workspace: &mut Workspace) -> Option<u64> {
    let (mut address, cursor) = (workspace.states.php.chain.frame, workspace.states.php.chain.cursor);
    if address == 0 && cursor == 0 {
        return Some(chain::ENDED);
    }
    workspace.spend(1)?;
    // Generators that `yield from` the running one are not in the chain. Their links lead inwards, from the outermost.
    let is_delegating = cursor != 0;
    if is_delegating {
        let source = workspace.read(cursor.wrapping_add(GENERATOR_SOURCE)).filter(|&source| source != 0)?;
        let chain = &mut workspace.states.php.chain;
        if source != chain.generator {
            chain.cursor = source;
            return Some(chain::GOES_ON);
        }
        (chain.generator, chain.cursor) = (cursor, if cursor == chain.outermost { 0 } else { chain.outermost });
        address = workspace.read(cursor.wrapping_add(GENERATOR_FRAME))?;
    }
    workspace.window.bring(address, size_of::<Words>() as u64)?;
    let [opline, _, generator, function, this, call_info, previous]: Words = *workspace.window.words(address)?;
    let chain = &mut workspace.states.php.chain;
    if !is_delegating {
        chain.frame = previous;
        if function == 0 {
            (this.wrapping_add(GENERATOR_PLACEHOLDER) == address).then_some(())?;
            (chain.outermost, chain.cursor) = (this, this);
            return Some(chain::GOES_ON);
        }
        chain.generator = generator;
    }
    // The innermost frame's instruction is in a register, and what the frame has may be long out of date.
    let opline = if workspace.weave.is_empty() { 0 } else { opline };
    let (key, is_top_level) = (hash::of_pair(function, opline), call_info & CALL_CODE != 0);
    let met = match workspace.states.php.recent.recall(key) {
        Some(met) => met,
        None => {
            let id = function::identify_php_function(workspace, function, opline, is_top_level.into());
            // Some releases run `Closure::call` on a copy on the native stack, which looks like any other function.
            let is_copy = function.abs_diff(scratch.registers.sp) < LARGEST_STACK;
            let state = &workspace.states.php;
            state.recent.keep(key, Met { id, detail: state.detail }, !is_copy && function::is_lasting(state, id))
        }
    };
    match met.id {
        INVALID => None,
        STAND_IN => Some(chain::GOES_ON),
        // The other such function takes the place of a missing constructor, and calls nothing.
        HIDDEN => Some(if workspace.weave.is_empty() { chain::GOES_ON } else { chain::ENDED_IN_FIBER }),
        _ => workspace.weave.add(scratch, frame_of(met), !is_delegating && ends_group(met, call_info)),
    }
}
