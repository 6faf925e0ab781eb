//! The functions that are inlined at one address of compiled code. They are sent as a stack of their own, for which one
//! [`Frame::part`] then stands.

use profiler_common::frame::{Frame, ObjectId};
use profiler_common::hash;
use profiler_common::records::{Record, kind};

use crate::kernel::sys;
use crate::settings::config;
use crate::walk::publish;

/// HotSpot's compilers inline 15 deep, and more for method handles.
pub const MOST_INLINED: usize = 128;

#[repr(C)]
pub struct Inlined {
    depth: u64,
    unnamed: u64,
    hash: u64,
    record: Record<[Frame; MOST_INLINED]>,
}

impl Inlined {
    #[inline(always)]
    pub fn begin(&mut self) {
        // The hash starts apart from that of any walk, so a part never has the id of a whole stack.
        (self.depth, self.unnamed, self.hash) = (0, 0, hash::mix(config!(seed), MOST_INLINED as u64));
    }

    /// The innermost comes first.
    #[inline(always)]
    pub fn add(&mut self, frame: Frame) {
        self.record.body[sys::opaque(self.depth) as usize % MOST_INLINED] = frame;
        (self.depth, self.hash) = (self.depth + 1, hash::mix(self.hash, frame.fingerprint()));
        self.unnamed += u64::from(frame.object == ObjectId::NONE);
    }

    /// Whether all of the functions could be described.
    #[inline(always)]
    pub fn is_named(&self) -> bool {
        self.unnamed == 0
    }

    /// Gives the id of the part, or [`publish::UNSENT`].
    #[inline(always)]
    pub fn send(&mut self) -> u64 {
        (self.record.header.kind, self.record.header.detail) = (kind::USER_STACK, 0);
        let bytes = sys::opaque(self.depth).min(MOST_INLINED as u64) * size_of::<Frame>() as u64;
        publish::send(hash::finish(self.hash), &mut self.record.header, bytes)
    }
}
