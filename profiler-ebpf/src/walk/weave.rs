//! Putting an interpreter's frames among the native ones, where nothing in its memory says which native frame runs them.
//!
//! The interpreter's frames come in *groups*, and each native frame of its evaluator runs one. So the native walk is made
//! first. In its last turn the step [adds](Weave::add) its frames, and the two stacks are then merged by counting.
//!
//! A group is linked just before its evaluator is called, and unlinked just before that returns. So there may be one group
//! or one evaluator too many, which is taken to be the innermost.

use profiler_common::frame::{Frame, ObjectId, USER_FRAMES};
use profiler_common::records::stack;
use profiler_common::runtimes::{Evaluator, FrameKind, Layout};

use super::scratch::Scratch;
use super::workspace::{STEP_GROUPS, Workspace};
use super::{AGAIN, STOP, runtime};
use crate::kernel::sys::{self, Loop};
use crate::tables::maps::Map;

/// A deeper native stack would leave little room for the interpreter's frames, so only its innermost frames are kept.
const MOST_NATIVE: u64 = USER_FRAMES as u64 * 3 / 4;
const KEPT_NATIVE: u64 = USER_FRAMES as u64 / 4;
/// In the position of a group's outermost frame, until that is pushed.
const ENDS_GROUP: u64 = 1 << 55;

/// A copy of the native frames, followed by the interpreter's. Both begin with the innermost.
type Frames = [Frame; USER_FRAMES];

/// Frames that one turn collects.
const COLLECTED_PER_TURN: u64 = 16;

/// What a step says when it has looked at one more frame of its chain.
pub mod chain {
    pub const GOES_ON: u64 = 0;
    pub const ENDED: u64 = 1;
    /// At the first frame of a fiber, whose native stack has no proper root.
    pub const ENDED_IN_FIBER: u64 = 2;
    pub const BROKEN: u64 = 3;
}

/// The file of an interpreter in the current process.
#[repr(C)]
pub struct Interpreter {
    file: ObjectId,
    /// What turns a position in that file into an address.
    pub bias: u64,
}

impl Interpreter {
    /// Is for the runtime's first turn, and gives the file's layout.
    #[inline(always)]
    pub fn find(&mut self, scratch: &mut Scratch, process: u64, kind: FrameKind) -> Option<&'static mut Layout> {
        scratch.turns.done_with_file(kind);
        self.file = ObjectId::NONE;
        let (file, bias) = runtime::find_interpreter(scratch, process, kind)?;
        runtime::layout(file).inspect(|_| (self.file, self.bias) = (file, bias))
    }

    #[inline(always)]
    pub fn is_found(&self) -> bool {
        self.file != ObjectId::NONE
    }

    /// Takes the weave for this interpreter, and says whether it had not done so yet.
    #[inline(always)]
    pub fn begin_weave(&self, evaluator: &Evaluator, weave: &mut Weave) -> bool {
        let is_new = weave.file != self.file;
        if is_new {
            weave.file = self.file;
            sys::assign(&mut weave.evaluator, evaluator);
        }
        is_new
    }
}

#[repr(C)]
pub struct Weave {
    /// The interpreter's file, and the evaluator in it.
    pub file: ObjectId,
    evaluator: Evaluator,
    /// 1 once all frames have been added.
    is_planned: u64,
    /// Where the native frames end in [`Frames`], and where the interpreter's do.
    natives: u64,
    end: u64,
    evaluators: u64,
    groups: u64,
    /// The index of the frame that ended a group last.
    last_end: u64,
    /// The next frame of each kind to push.
    next_native: u64,
    next_managed: u64,
    /// 1 if the next evaluator is to get no more frames.
    is_served: u64,
    /// 1 once a frame marks where the native walk ended.
    has_gap: u64,
}

#[inline(always)]
fn at(frames: &mut Frames, index: u64) -> &mut Frame {
    &mut frames[sys::opaque(index) as usize % USER_FRAMES]
}

#[inline(always)]
fn is_last_of_group(frame: Frame) -> bool {
    frame.position() & ENDS_GROUP != 0
}

impl Weave {
    #[inline(always)]
    fn is_evaluator(&self, frame: Frame) -> bool {
        frame.object == self.file && self.evaluator.holds(frame.position())
    }

    /// Whether the native walk has met the evaluator.
    #[inline(always)]
    pub fn has_evaluator(&self) -> bool {
        self.evaluators != 0
    }

    /// Whether no frame has been added yet.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.end == self.natives
    }

    /// Adds the caller of the frames so far, and gives [`chain::GOES_ON`]. Fails if there is no room.
    #[inline(always)]
    pub fn add(&mut self, scratch: &Scratch, frame: Frame, ends_group: bool) -> Option<u64> {
        (self.end < USER_FRAMES as u64).then_some(())?;
        self.put(frames(scratch)?, frame, ends_group);
        Some(chain::GOES_ON)
    }

    #[inline(always)]
    fn put(&mut self, frames: &mut Frames, mut frame: Frame, ends_group: bool) {
        if ends_group {
            (frame, self.last_end, self.groups) = (frame.advanced_by(ENDS_GROUP), self.end, self.groups + 1);
        }
        *at(frames, self.end) = frame;
        self.end += 1;
    }

    /// Decides which evaluator gets which group, once the chain has come to this `end`. If either stack is not whole, the
    /// groups are dealt out from the innermost on.
    #[inline(always)]
    fn plan(&mut self, scratch: &mut Scratch, frames: &mut Frames, end: u64) {
        self.is_planned = 1;
        if !self.is_empty() && !is_last_of_group(*at(frames, self.end - 1)) {
            // A whole chain can begin with functions in C, as that of an enumerator does. They have no evaluator, and
            // join the group that they call.
            if end != chain::BROKEN && self.groups != 0 {
                let last = at(frames, self.last_end);
                (*last, self.groups) = (last.advanced_by(ENDS_GROUP.wrapping_neg()), self.groups - 1);
            }
            let outermost = at(frames, self.end - 1);
            (*outermost, self.groups) = (outermost.advanced_by(ENDS_GROUP), self.groups + 1);
        }
        if end == chain::ENDED_IN_FIBER && self.has_evaluator() {
            scratch.stack.header.detail |= stack::WHOLE;
        }
        let is_whole = end != chain::BROKEN && scratch.stack.header.detail & stack::WHOLE != 0;
        let is_one_frame = is_last_of_group(*at(frames, self.natives));
        match self.groups.wrapping_sub(self.evaluators) as i64 {
            0 if is_whole => {}
            -1 if is_whole => self.is_served = 1,
            1 if is_whole && is_one_frame => self.next_managed += 1,
            _ => scratch.turns.is_broken = 1,
        }
        scratch.empty();
    }
}

#[inline(always)]
fn frames(scratch: &Scratch) -> Option<&'static mut Frames> {
    STEP_GROUPS.at(scratch.slot as u32)
}

struct Weaving<'a> {
    scratch: &'a mut Scratch,
    weave: &'a mut Weave,
    frames: &'a mut Frames,
}

impl<'a> Weaving<'a> {
    /// # Safety
    ///
    /// Each is a map value or null.
    #[inline(always)]
    unsafe fn of(scratch: *mut Scratch, workspace: *mut Workspace) -> Option<Self> {
        // SAFETY: the caller has said so.
        let (scratch, workspace) = unsafe { (scratch.as_mut()?, workspace.as_mut()?) };
        Some(Self { frames: frames(scratch)?, scratch, weave: &mut workspace.weave })
    }
}

/// Copies the native frames, and counts the evaluators among them.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn copy_native_frames(scratch: *mut Scratch, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let Some(weaving) = (unsafe { Weaving::of(scratch, workspace) }) else { return 0 };
    let depth = sys::load(&weaving.scratch.depth);
    let count = if depth <= MOST_NATIVE { depth } else { KEPT_NATIVE };
    if count != depth {
        weaving.scratch.stack.header.detail &= !stack::WHOLE;
        weaving.scratch.turns.is_broken = 1;
    }
    let Weave { natives, end, evaluators, groups, next_native, next_managed, is_served, has_gap, is_planned, .. } =
        weaving.weave;
    (*natives, *end, *next_managed) = (count, count, count);
    for word in [evaluators, groups, next_native, is_served, has_gap, is_planned] {
        sys::store(word, 0);
    }
    CopyNative(weaving).repeat(count as u32);
    0
}

struct CopyNative<'a>(Weaving<'a>);

impl Loop for CopyNative<'_> {
    #[inline(always)]
    fn round(&mut self, index: u32) -> bool {
        let Weaving { scratch, weave, frames } = &mut self.0;
        let frame = *at(&mut scratch.stack.body, index.into());
        *at(frames, index.into()) = frame;
        weave.evaluators += u64::from(weave.is_evaluator(frame));
        true
    }
}

/// Each saves a call, and costs the verifier one more pass.
const EASY_FRAMES: usize = 32;

/// Adds frames for as long as `recall` gives one, and whether that ends a group. The innermost frame is never easy.
#[inline(always)]
pub fn take_easy_frames(
    scratch: &Scratch,
    workspace: &mut Workspace,
    mut recall: impl FnMut(&mut Workspace) -> Option<(Frame, bool)>,
) {
    let has_room = workspace.weave.end <= (USER_FRAMES - EASY_FRAMES) as u64;
    let Some(frames) = frames(scratch).filter(|_| has_room && !workspace.weave.is_empty()) else { return };
    for _ in 0..sys::opaque(EASY_FRAMES as u64) {
        sys::forget_memory(workspace, frames);
        let Some((frame, ends_group)) = recall(workspace) else { break };
        workspace.weave.put(frames, frame, ends_group);
    }
}

/// Is a last turn, once the native frames have been copied. `collect` looks at one frame, and gives a value of [`chain`].
#[inline(always)]
pub fn take_turn(
    scratch: &mut Scratch,
    workspace: &mut Workspace,
    mut collect: impl FnMut(&mut Scratch, &mut Workspace) -> u64,
) -> u64 {
    if sys::load(&workspace.weave.is_planned) == 0 {
        let mut outcomes = (0..sys::opaque(COLLECTED_PER_TURN)).map(|_| collect(scratch, workspace));
        let Some(end) = outcomes.find(|&outcome| outcome != chain::GOES_ON) else { return AGAIN };
        plan_weave(scratch, workspace, end);
    }
    push_woven(scratch, workspace)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn plan_weave(scratch: *mut Scratch, workspace: *mut Workspace, end: u64) -> u64 {
    // SAFETY: each is a map value or null.
    if let Some(Weaving { scratch, weave, frames }) = unsafe { Weaving::of(scratch, workspace) } {
        weave.plan(scratch, frames, end);
    }
    0
}

/// Pushes both kinds of frame as planned. Gives [`AGAIN`] while the stack is too full for the rest, and then [`STOP`].
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn push_woven(scratch: *mut Scratch, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let Some(mut weaving) = (unsafe { Weaving::of(scratch, workspace) }) else { return STOP };
    weaving.repeat((USER_FRAMES as u64 / PUSHED_PER_ROUND) as u32);
    let Weave { natives, end, next_native, next_managed, .. } = *weaving.weave;
    if next_native < natives || next_managed < end { AGAIN } else { STOP }
}

/// A round of a loop costs a call, which can take longer than a frame.
const PUSHED_PER_ROUND: u64 = 8;

impl Loop for Weaving<'_> {
    #[inline(always)]
    fn round(&mut self, _: u32) -> bool {
        let Weave { natives, next_managed, .. } = *self.weave;
        if next_managed > natives && !is_last_of_group(*at(self.frames, next_managed - 1)) {
            self.push_inside_group();
        }
        (0..sys::opaque(PUSHED_PER_ROUND)).all(|_| self.push_next())
    }
}

impl Weaving<'_> {
    /// Pushes the frames before the last of a group that has begun. Nothing comes between those.
    #[inline(always)]
    fn push_inside_group(&mut self) {
        let Self { scratch, weave, frames } = self;
        if scratch.depth > (USER_FRAMES - EASY_FRAMES) as u64 {
            return;
        }
        for _ in 0..sys::opaque(EASY_FRAMES as u64) {
            sys::forget_memory(*scratch, *weave);
            let frame = *at(frames, weave.next_managed);
            if is_last_of_group(frame) {
                break;
            }
            weave.next_managed += 1;
            scratch.push(frame);
        }
    }

    #[inline(always)]
    fn push_next(&mut self) -> bool {
        let Self { scratch, weave, frames } = self;
        sys::forget_memory(*scratch, *weave);
        let (has_native, has_managed) = (weave.next_native < weave.natives, weave.next_managed < weave.end);
        if scratch.is_full() || !(has_native || has_managed) {
            return false;
        }
        let mut frame = *at(frames, weave.next_native);
        if has_native && !(weave.is_evaluator(frame) && has_managed && weave.is_served == 0) {
            weave.is_served &= u64::from(!weave.is_evaluator(frame));
            weave.next_native += 1;
        } else if !has_native && core::mem::replace(&mut weave.has_gap, 1) == 0 {
            // The native frames between those so far and the rest of the interpreter's are not known.
            frame = Frame::new(FrameKind::GENERATED, ObjectId::NONE, 0);
        } else {
            frame = *at(frames, weave.next_managed);
            let mark = frame.position() & ENDS_GROUP;
            frame = frame.advanced_by(mark.wrapping_neg());
            (weave.next_managed, weave.is_served) = (weave.next_managed + 1, u64::from(mark != 0));
        }
        scratch.push(frame);
        true
    }
}
