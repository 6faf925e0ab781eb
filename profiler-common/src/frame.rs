//! One frame of a stack: a kind, an object, and a position in that object.

use crate::runtimes::FrameKind;

/// The most frames in the user half of a stack. A deeper one keeps those nearest to its leaf, and is truncated.
pub const USER_FRAMES: usize = 1024;
/// A stack with a runtime in it may have this many times as many, since an interpreter takes several native frames for
/// each of its own.
pub const DEEP_STACK_PARTS: u64 = 8;
/// The most frames in the kernel half. The kernel's own walker stops sooner, at `kernel.perf_event_max_stack`.
pub const KERNEL_FRAMES: usize = 256;

/// The id of the code that a frame is in. It is a hash, with the capture's seed, of what tells that code from all other.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct ObjectId(pub u64);

impl ObjectId {
    pub const NONE: Self = Self(0);
    /// The vDSO, which is native code that the kernel maps into every process.
    pub const VDSO: Self = Self(0x7664_736f << 32);
}

/// For a caller, the position points into the call instruction.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(
    feature = "userspace",
    derive(PartialOrd, Ord, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)
)]
pub struct Frame {
    pub object: ObjectId,
    /// The kind is in the top byte, which no address needs.
    kind_and_position: u64,
}

const POSITION_BITS: u32 = 56;

impl Frame {
    #[inline(always)]
    pub const fn new(kind: FrameKind, object: ObjectId, position: u64) -> Self {
        Self { object, kind_and_position: (kind.0 as u64) << POSITION_BITS | position & ((1 << POSITION_BITS) - 1) }
    }

    /// The frame that stands for the stack `id`.
    #[inline(always)]
    pub const fn part(id: u64) -> Self {
        Self::new(FrameKind::PART, ObjectId(id), 0)
    }

    /// The frame that lies `distance` further into the same object.
    #[inline(always)]
    pub const fn advanced_by(self, distance: u64) -> Self {
        Self { object: self.object, kind_and_position: self.kind_and_position.wrapping_add(distance) }
    }

    #[inline(always)]
    pub const fn kind(self) -> FrameKind {
        FrameKind((self.kind_and_position >> POSITION_BITS) as u8)
    }

    #[inline(always)]
    pub const fn position(self) -> u64 {
        // The top byte of a kernel address is all ones.
        let top = if self.kind().0 == FrameKind::KERNEL.0 { u64::MAX << POSITION_BITS } else { 0 };
        top | self.kind_and_position & ((1 << POSITION_BITS) - 1)
    }

    /// The frame in one word. It differs for all frames of one object. Objects' ids are random, so two frames of
    /// different objects share it no more often than two random words are equal.
    #[inline(always)]
    pub const fn fingerprint(self) -> u64 {
        self.object.0.wrapping_add(self.kind_and_position)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_frame_gives_back_its_parts(kind in 1..=u8::MAX, object: u64, position in 0..1u64 << 56) {
            let frame = Frame::new(FrameKind(kind), ObjectId(object), position);
            prop_assert_eq!((frame.kind(), frame.object, frame.position()), (FrameKind(kind), ObjectId(object), position));
            prop_assert_eq!(Frame::new(FrameKind::KERNEL, ObjectId::NONE, !position).position(), !position);
        }
    }
}
