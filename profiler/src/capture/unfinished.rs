//! Stacks whose walk stopped at a file that had no unwind table yet.
//!
//! The kernel side sends a snapshot of the thread with each. The thread that builds tables walks that once it has built those
//! that were asked for earlier. Naming then takes the new frames in place of the first.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use profiler_common::frame::{Frame, ObjectId};
use profiler_common::records::stack;
use profiler_common::tables::Control;

use super::catalog::Half;
use super::files::Code;
use crate::bpf::{Shared, word};
use crate::runtimes::native::{Snapshot, Store};

/// Where the finished stack will be.
pub type Outcome = Arc<OnceLock<Half>>;

pub struct Unfinished {
    pub snapshot: Snapshot,
    /// What the snapshot's mappings stand for.
    pub code: Vec<(ObjectId, Arc<Code>)>,
    /// The frames that the kernel side found, and their flags.
    pub frames: Box<[Frame]>,
    pub flags: u32,
    pub outcome: Outcome,
    /// The kernel side sends no more while the sum of these is too large.
    bytes: u64,
    control: Arc<Shared<Control>>,
}

impl Unfinished {
    pub fn new(control: Arc<Shared<Control>>) -> Self {
        let (snapshot, code, frames, flags, outcome, bytes) = Default::default();
        Self { snapshot, code, frames, flags, outcome, bytes, control }
    }

    pub fn add(&mut self, part: u32, start: u64, words: Box<[u64]>) {
        self.bytes += size_of_val(&*words) as u64;
        self.snapshot.add(part, start, words);
    }

    /// Walks each of `stacks`, and keeps the result if it has got further than the kernel side did.
    pub fn finish_all(stacks: Vec<Self>, store: &Store) {
        let Ok(tables) = store.tables_in_use() else { return };
        for mut stack in stacks {
            let (walked, is_whole) = stack.snapshot.walk(|file| tables.of(file));
            let precise = stack.frames.first().filter(|_| stack.flags & stack::SKID != 0);
            let frames: Box<[Frame]> = precise.copied().into_iter().chain(walked).collect();
            if frames.len() >= stack.frames.len() {
                stack.code.retain(|(object, _)| frames.iter().any(|frame| frame.object == *object));
                let flags = stack.flags | if is_whole { stack::WHOLE } else { 0 };
                let code = std::mem::take(&mut stack.code).into();
                let _ = stack.outcome.set(Half { frames, flags, code, parts: Box::default(), finished: None });
            }
        }
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        word!(self.control, 0, Control, unfinished_bytes).fetch_sub(self.bytes, SeqCst);
    }
}
