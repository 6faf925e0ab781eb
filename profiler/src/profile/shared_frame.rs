//! A frame that several profiles can have at once.
//!
//! An agent's intervals have mostly the same frames. Entering one into a profile then copies nothing, and reads none of its names.

use std::hash::{BuildHasher, Hash, Hasher};
use std::ops::Deref;
use std::sync::{Arc, LazyLock};

use foldhash::fast::RandomState;

use super::Frame;

#[derive(Clone, Debug)]
pub struct SharedFrame(Arc<Hashed>);

#[derive(Clone, Debug)]
struct Hashed {
    hash: u64,
    frame: Frame,
}

impl From<Frame> for SharedFrame {
    fn from(frame: Frame) -> Self {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);
        Self(Arc::new(Hashed { hash: HASHER.hash_one(&frame), frame }))
    }
}

impl From<SharedFrame> for Frame {
    fn from(shared: SharedFrame) -> Self {
        Arc::unwrap_or_clone(shared.0).frame
    }
}

impl Deref for SharedFrame {
    type Target = Frame;

    fn deref(&self) -> &Frame {
        &self.0.frame
    }
}

impl Hash for SharedFrame {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0.hash);
    }
}

impl PartialEq for SharedFrame {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0.frame == other.0.frame
    }
}

impl Eq for SharedFrame {}
