//! The stacks that an interval's rows refer to, each frame stored once, and what keeping them costs.

use std::slice::Iter;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexSet;
use profiler_common::frame::{DEEP_STACK_PARTS, Frame, ObjectId, USER_FRAMES};
use profiler_common::records::stack;
use profiler_common::runtimes::FrameKind;

use super::catalog::Half;
use super::files::Code;
use super::unfinished::Outcome;

/// What a distinct frame takes here and once it has its names, on average.
const BYTES_PER_FRAME: usize = 256;
const BYTES_PER_HALF: usize = 64;
/// With all inlined methods. A deeper stack is truncated.
const MOST_FRAMES: usize = USER_FRAMES * DEEP_STACK_PARTS as usize;

/// Samples that have a stack, by whether it reaches its root.
#[derive(Clone, Copy, Default)]
pub struct StackSamples {
    pub whole: u64,
    pub truncated: u64,
}

/// One half of a stack.
pub struct Walk {
    /// Indices into [`Stacks::frames`], leaf first.
    pub frames: Box<[u32]>,
    /// Those of `profiler_common::records::stack`.
    pub flags: u32,
}

#[derive(Default)]
pub struct Stacks {
    /// By the kernel side's id.
    pub halves: HashMap<u64, Walk>,
    pub frames: IndexSet<Frame, RandomState>,
    /// What the frames' objects stand for, which stays open for as long as this lives.
    pub code: HashMap<ObjectId, Arc<Code>>,
    pub bytes: usize,
    /// The halves whose walk is being finished.
    unfinished: Vec<(u64, Outcome)>,
}

impl Stacks {
    /// Adds the half known as `id`, unless it is here already.
    pub fn add(&mut self, id: u64, half: &Half) {
        if self.halves.contains_key(&id) {
            return;
        }
        let half = half.finished.as_ref().and_then(|outcome| outcome.get()).unwrap_or(half);
        self.unfinished.extend(half.finished.clone().map(|outcome| (id, outcome)));
        let known = self.frames.len();
        let frames = self.spell_out(half);
        let flags = if frames.len() < MOST_FRAMES { half.flags } else { half.flags & !stack::WHOLE };
        self.bytes += BYTES_PER_HALF + size_of_val(&*frames) + (self.frames.len() - known) * BYTES_PER_FRAME;
        self.halves.insert(id, Walk { frames, flags });
    }

    pub fn has_unfinished(&self) -> bool {
        !self.unfinished.is_empty()
    }

    /// Takes the halves whose walks have been finished since they were added. The others stay as they are.
    pub fn take_finished(&mut self) {
        for (id, outcome) in std::mem::take(&mut self.unfinished) {
            if let Some(half) = outcome.get() {
                self.halves.remove(&id);
                self.add(id, half);
            }
        }
    }

    /// The frames of `half`, with those of each part in its place.
    fn spell_out(&mut self, half: &Half) -> Box<[u32]> {
        let (mut frames, mut open) = (Vec::with_capacity(half.frames.len()), vec![self.open(half)]);
        while let Some((rest, parts)) = open.last_mut().filter(|_| frames.len() < MOST_FRAMES) {
            match rest.next() {
                Some(frame) if frame.kind() == FrameKind::PART => {
                    let part = parts.next();
                    open.extend(part.map(|part| self.open(part)));
                }
                Some(&frame) => frames.push(self.frames.insert_full(frame).0 as u32),
                None => drop(open.pop()),
            }
        }
        frames.into()
    }

    /// Takes the code of `half`, and gives its frames and its parts.
    fn open<'a>(&mut self, half: &'a Half) -> (Iter<'a, Frame>, Iter<'a, Arc<Half>>) {
        for (object, code) in &half.code {
            self.code.entry(*object).or_insert_with(|| code.clone());
        }
        (half.frames.iter(), half.parts.iter())
    }
}
