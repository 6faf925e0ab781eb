//! Whose step comes next: the native one, or a runtime's.
//!
//! A runtime gets a turn for a frame in its file or its generated code, and can ask for the next turn too. An interpreter
//! that keeps its frames apart from the native stack has two more ways:
//!
//! - It sets an *anchor*: an address on the native stack, inside the native frame that runs its next frames. When the walk
//!   gets to that frame it holds it back, and the runtime pushes its own frames and then that one.
//! - It gets a *last turn* when the native walk has ended, for the frames that have found no place.

use profiler_common::frame::Frame;
use profiler_common::runtimes::FrameKind;

use super::mappings::Mapping;
use crate::kernel::sys;

/// In [`Turns::next`]: the next frame's mapping decides.
pub const BY_MAPPING: FrameKind = FrameKind::KERNEL;

/// The runtimes that get a last turn after a walk that was lost, even if it never met their code.
const WITH_OWN_STACK: u64 = FrameKind::PYTHON.bit() | WOVEN;
/// Those that put all of their frames in place then.
const WOVEN: u64 = FrameKind::PHP.bit() | FrameKind::RUBY.bit();

#[repr(C)]
pub struct Turns {
    next: u64,
    /// Or 0.
    anchor: u64,
    anchor_owner: u64,
    pub held: Frame,
    /// Sets of kinds: the runtimes that have had a turn, those that want no more for the frames in their file, and those
    /// that want no last turn.
    begun: u64,
    done_with_file: u64,
    finished: u64,
    /// 1 once the native walk has ended.
    has_ended: u64,
    /// 1 if a runtime has frames that it could not follow, so that the stack is not whole.
    pub is_broken: u64,
}

impl Turns {
    #[inline(always)]
    pub fn begin(&mut self) {
        let Self { next, anchor, begun, done_with_file, finished, has_ended, is_broken, .. } = self;
        for word in [next, anchor, begun, done_with_file, finished, has_ended, is_broken] {
            sys::store(word, 0);
        }
    }

    #[inline(always)]
    pub fn next(&self) -> FrameKind {
        FrameKind(sys::load(&self.next) as u8)
    }

    #[inline(always)]
    pub fn give_to(&mut self, kind: FrameKind) {
        sys::store(&mut self.next, kind.0.into());
    }

    /// Whether the frames in `mapping` go to a runtime's step.
    #[inline(always)]
    pub fn is_runtimes(&self, mapping: &Mapping) -> bool {
        mapping.runtime() != mapping.first.kind()
            && (mapping.first.kind() != FrameKind::NATIVE || self.done_with_file & mapping.runtime().bit() == 0)
    }

    #[inline(always)]
    pub fn has_begun(&self, kind: FrameKind) -> bool {
        self.begun & kind.bit() != 0
    }

    #[inline(always)]
    pub fn begin_runtime(&mut self, kind: FrameKind) {
        self.begun |= kind.bit();
    }

    #[inline(always)]
    pub fn has_met_runtime(&self) -> bool {
        self.begun != 0
    }

    /// Whether a runtime needs the native frames to stay in the stack until its last turn.
    #[inline(always)]
    pub fn will_weave(&self) -> bool {
        self.begun & !self.finished & WOVEN != 0
    }

    /// The frames in the runtime's file are native frames like any other from here on.
    #[inline(always)]
    pub fn done_with_file(&mut self, kind: FrameKind) {
        self.done_with_file |= kind.bit();
    }

    /// The runtime has no more frames to push.
    #[inline(always)]
    pub fn finish(&mut self, kind: FrameKind) {
        self.done_with_file(kind);
        self.finished |= kind.bit();
    }

    #[inline(always)]
    pub fn set_anchor(&mut self, kind: FrameKind, address: u64) {
        (self.anchor, self.anchor_owner) = (address, kind.0.into());
    }

    /// If the anchor lies in `frame`, which reaches from `sp` up to `caller_sp`, holds that back and gives its owner a turn.
    #[inline(always)]
    pub fn hold_if_anchored(&mut self, frame: Frame, sp: u64, caller_sp: u64) -> bool {
        let is_anchored = (sp..caller_sp).contains(&self.anchor);
        if is_anchored {
            (self.held, self.next, self.anchor) = (frame, self.anchor_owner, 0);
        }
        is_anchored
    }

    #[inline(always)]
    pub fn has_ended(&self) -> bool {
        self.has_ended != 0
    }

    /// Ends the native walk, and gives a runtime its last turn if one of those that have `joined` is due one.
    #[inline(always)]
    pub fn give_last(&mut self, joined: u64, is_whole: bool) -> bool {
        let due = WITH_OWN_STACK & !self.finished & if is_whole { self.begun } else { joined };
        (self.has_ended, self.finished) = (1, self.finished | due & due.wrapping_neg());
        self.next = (0..FrameKind::LIMIT as u64).find(|kind| (due & WITH_OWN_STACK) >> kind & 1 != 0).unwrap_or(0);
        due != 0
    }
}
