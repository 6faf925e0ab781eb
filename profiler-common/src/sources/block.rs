//! What the two sides of the source `block` share.

use crate::tables::RowKey;

/// A block request under way.
#[repr(C)]
#[derive(Clone, Copy, Default)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Request {
    pub key: RowKey,
    pub since: u64,
    /// 1 if it is of the target. The others are followed only to say whose requests were ahead.
    pub in_target: u64,
}
