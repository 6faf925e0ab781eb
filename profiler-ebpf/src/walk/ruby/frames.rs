//! Reading one control frame, and finding the method that it belongs to.

use profiler_common::frame::{Frame, ObjectId};
use profiler_common::hash;
use profiler_common::runtimes::ruby::function::{C_METHOD, METHOD, OTHER};

use super::RUBY;
use super::function::{self, Function, INVALID};
use crate::kernel::sys::Loop;
use crate::walk::scratch::Scratch;
use crate::walk::weave::{self, chain};
use crate::walk::window::Window;
use crate::walk::workspace::{Met, Workspace};

/// Offsets in an `rb_control_frame_t`.
const PC: u64 = 0;
const ISEQ: u64 = 16;
const ENVIRONMENT: u64 = 32;

/// An environment's address is that of its flags. Before those are its outer environment, and its method entry.
const OUTER: u64 = 8;
const ENTRY: u64 = 16;

/// Bits of those flags.
const IS_OUTERMOST: u64 = 0x2;
const FINISHES: u64 = 0x20;
const BY_DEFINE_METHOD: u64 = 0x40;
const HAS_NO_BYTECODE: u64 = 0x80;
const MAGIC: u64 = 0x7fff_0001;
const MAGIC_METHOD: u64 = 0x1111_0001;
const MAGIC_FILE: u64 = 0x4444_0001;
const MAGIC_C_METHOD: u64 = 0x5555_0001;
const MAGIC_DUMMY: u64 = 0x7999_0001;

/// The bits of an object's flags that say which kind of internal object it is, and their values.
const INTERNAL_KIND: u64 = 0xf01f;
const SPECIAL_VARIABLES: u64 = 0x201a;
const METHOD_ENTRY: u64 = 0x601a;

/// Blocks that can lie around a block.
const MOST_ENVIRONMENTS: u32 = 64;

/// Takes the frames of methods that were met lately, as far as both windows have them.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn take_easy_ruby_frames(scratch: *mut Scratch, values: *mut Window, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(values), Some(workspace)) =
        (unsafe { (scratch.as_mut(), values.as_mut(), workspace.as_mut()) })
    else {
        return 0;
    };
    weave::take_easy_frames(scratch, workspace, |Workspace { window, states, .. }| {
        let state = &mut states.ruby;
        (state.frame < state.end).then_some(())?;
        let [pc, _, _, _, environment] = *window.words(state.frame)?;
        let [own, _, flags] = *values.words(environment.wrapping_sub(ENTRY))?;
        let pc = match flags & MAGIC {
            MAGIC_METHOD => pc,
            MAGIC_C_METHOD => 0,
            _ => return None,
        };
        let met = state.recent.get(hash::of_pair(own, pc))?;
        state.frame += u64::from(state.layout.frame_bytes);
        Some((Frame::new(RUBY, ObjectId(met.id), met.detail), flags & (FINISHES | HAS_NO_BYTECODE) == FINISHES))
    });
    0
}

/// The native walk is over, so its window now serves for the environments, which most often lie together on Ruby's stack.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn collect_ruby_frame(scratch: *mut Scratch, values: *mut Window, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(values), Some(workspace)) =
        (unsafe { (scratch.as_mut(), values.as_mut(), workspace.as_mut()) })
    else {
        return chain::BROKEN;
    };
    let outcome = collect(scratch, values, workspace);
    // Compiled code may make room for the frame of a C method first, and fill it in afterwards.
    let is_unfinished = core::mem::take(&mut workspace.states.ruby.may_be_unfinished) != 0;
    outcome.unwrap_or(if is_unfinished { chain::GOES_ON } else { chain::BROKEN })
}

#[inline(always)]
fn collect(scratch: &Scratch, values: &mut Window, workspace: &mut Workspace) -> Option<u64> {
    let state = &mut workspace.states.ruby;
    let address = state.frame;
    if address >= state.end {
        return Some(chain::ENDED);
    }
    state.frame += u64::from(state.layout.frame_bytes);
    workspace.spend(1)?;
    let environment = workspace.window.read(address + ENVIRONMENT)?;
    let (mut pc, iseq) = (workspace.window.read(address + PC)?, workspace.window.read(address + ISEQ)?);
    values.bring(environment.wrapping_sub(ENTRY), ENTRY + 8)?;
    let flags = values.word_with(environment);
    let kind = match flags & MAGIC {
        magic if magic & 1 == 0 => return None,
        MAGIC_C_METHOD if workspace.states.ruby.may_be_unfinished != 0 => return None,
        MAGIC_C_METHOD => C_METHOD,
        MAGIC_DUMMY => return Some(chain::GOES_ON),
        // It stands for a C extension that is being loaded, and no evaluator runs it.
        MAGIC_FILE if pc == 0 => return Some(chain::GOES_ON),
        _ if flags & HAS_NO_BYTECODE != 0 => return Some(chain::GOES_ON),
        magic if magic == MAGIC_METHOD || flags & BY_DEFINE_METHOD != 0 => METHOD,
        _ => OTHER,
    };
    if kind == C_METHOD || workspace.weave.is_empty() && workspace.states.ruby.has_compiled != 0 {
        pc = 0;
    }
    let function = &mut workspace.states.ruby.function;
    (function.kind, function.pc, function.iseq, function.environment) = (kind, pc, iseq, environment);
    // A method's own environment most often has the entry, and then that and the instruction say all about the frame.
    let own = values.word_with(environment.wrapping_sub(ENTRY));
    // Any other environment's address tells its method only during this walk.
    let key = hash::of_pair(if kind == OTHER { environment } else { own }, pc);
    let met = match workspace.states.ruby.recent.recall(key) {
        Some(met) => met,
        None => {
            find_ruby_method(values, workspace);
            let id = function::identify_ruby_function(workspace);
            let super::State { recent, function, .. } = &workspace.states.ruby;
            recent.keep(key, Met { id, detail: function.line }, function.is_cached != 0 && kind != OTHER)
        }
    };
    (met.id != INVALID).then_some(())?;
    let frame = Frame::new(RUBY, ObjectId(met.id), met.detail);
    workspace.weave.add(scratch, frame, kind != C_METHOD && flags & FINISHES != 0)
}

/// Goes outwards from the function's environment to the first that has a method entry, and takes what that says.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn find_ruby_method(values: *mut Window, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    if let (Some(values), Some(workspace)) = unsafe { (values.as_mut(), workspace.as_mut()) } {
        let Function { definition, is_unreadable, .. } = &mut workspace.states.ruby.function;
        (*definition, *is_unreadable) = (0, 1);
        Environments { values, workspace }.repeat(MOST_ENVIRONMENTS);
    }
    0
}

struct Environments<'a> {
    values: &'a mut Window,
    workspace: &'a mut Workspace,
}

impl Loop for Environments<'_> {
    #[inline(always)]
    fn round(&mut self, _: u32) -> bool {
        match look_at_environment(self.values, self.workspace) {
            Some(false) => return true,
            Some(true) => self.workspace.states.ruby.function.is_unreadable = 0,
            None => {}
        }
        false
    }
}

/// Says whether the search is over.
#[inline(always)]
fn look_at_environment(values: &Window, workspace: &mut Workspace) -> Option<bool> {
    workspace.spend(2)?;
    let environment = workspace.states.ruby.function.environment;
    let start = environment.wrapping_sub(ENTRY);
    let [mut entry, outer, flags] = if values.holds(start, ENTRY + 8) {
        [ENTRY, OUTER, 0].map(|offset| values.word_with(environment.wrapping_sub(offset)))
    } else {
        workspace.buffer.fill(start, ENTRY + 8)?;
        [0, 8, 16].map(|offset| workspace.buffer.u64(offset))
    };
    workspace.states.ruby.function.environment = outer & !3;
    // Once a method has used `$~` or the like, the object with those stands in for its entry, and has that as its first member.
    for _ in 0..2 {
        if entry == 0 {
            break;
        }
        workspace.buffer.fill(entry, 40)?;
        match workspace.buffer.u64(0) & INTERNAL_KIND {
            SPECIAL_VARIABLES => entry = workspace.buffer.u64(8),
            METHOD_ENTRY => {
                let function = &mut workspace.states.ruby.function;
                (function.definition, function.owner) = (workspace.buffer.u64(16), workspace.buffer.u64(32));
                return Some(true);
            }
            _ => break,
        }
    }
    Some(flags & IS_OUTERMOST != 0)
}
