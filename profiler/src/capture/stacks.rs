//! The stacks that an interval's rows refer to, each frame stored once, and what keeping them costs.

use std::ops::Range;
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
use crate::bpf::KernelSymbols;

/// What a distinct frame takes here and once it has its names, on average.
const BYTES_PER_FRAME: usize = 256;
const BYTES_PER_HALF: usize = 64;
const BYTES_PER_PART: usize = 64;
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
    pub frames: Arc<[u32]>,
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
    pub kernel_symbols: Option<Arc<KernelSymbols>>,
    pub bytes: usize,
    /// By id, where each part has been spelled out. A runtime's stacks share most of their parts.
    parts: HashMap<ObjectId, (Arc<[u32]>, Range<usize>)>,
    /// Room that is used again for the frames and the new parts of each half.
    rooms: (Vec<u32>, Vec<(ObjectId, Range<usize>)>),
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

    /// Makes room for as much as `last` has, up to `most` entries of each kind.
    pub fn reserve_like(&mut self, last: &Self, most: usize) {
        self.halves.reserve(last.halves.len().min(most));
        self.frames.reserve(last.frames.len().min(most));
        self.code.reserve(last.code.len().min(most));
        self.parts.reserve(last.parts.len().min(most));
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
    fn spell_out(&mut self, half: &Half) -> Arc<[u32]> {
        let ((frames, new_parts), mut open) = (&mut self.rooms, Vec::new());
        frames.clear();
        let mut inner = Open::new(half, ObjectId::NONE, 0);
        while frames.len() < MOST_FRAMES {
            match inner.frames.next() {
                Some(frame) if frame.kind() == FrameKind::PART => {
                    match (inner.parts.next(), self.parts.get(&frame.object)) {
                        (_, Some((walk, place))) => frames.extend_from_slice(&walk[place.clone()]),
                        (Some(part), None) => {
                            open.push(std::mem::replace(&mut inner, Open::new(part, frame.object, frames.len())))
                        }
                        (None, None) => {}
                    }
                }
                Some(&frame) => {
                    let (index, is_new) = self.frames.insert_full(frame);
                    frames.push(index as u32);
                    for (object, code) in if is_new { std::mem::take(&mut inner.code) } else { &[] } {
                        self.code.entry(*object).or_insert_with(|| code.clone());
                    }
                }
                None => {
                    let Some(outer) = open.pop() else { break };
                    new_parts.push((inner.id, inner.start..frames.len()));
                    inner = outer;
                }
            }
        }
        let frames = Arc::<[u32]>::from(&frames[..frames.len().min(MOST_FRAMES)]);
        self.bytes += BYTES_PER_PART * new_parts.len();
        self.parts.extend(new_parts.drain(..).map(|(id, place)| (id, (frames.clone(), place))));
        frames
    }
}

/// A half or a part that is being spelled out.
struct Open<'a> {
    id: ObjectId,
    /// How many frames come before it.
    start: usize,
    /// What is left of it. Its code is taken with the first frame that is new.
    frames: Iter<'a, Frame>,
    parts: Iter<'a, Arc<Half>>,
    code: &'a [(ObjectId, Arc<Code>)],
}

impl<'a> Open<'a> {
    fn new(half: &'a Half, id: ObjectId, start: usize) -> Self {
        Self { id, start, frames: half.frames.iter(), parts: half.parts.iter(), code: &half.code }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        /// Each entry is a frame of one of a few objects, or an earlier half as a part.
        #[test]
        fn a_part_is_the_same_wherever_it_is_met(entries in prop::collection::vec(prop::collection::vec(any::<(bool, u8)>(), 0..6), 1..12)) {
            let (mut halves, mut expected) = (Vec::<Arc<Half>>::new(), Vec::<Vec<Frame>>::new());
            for entries in entries {
                let (mut frames, mut code, mut parts, mut flat) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
                for (is_part, number) in entries {
                    if let Some(index) = usize::from(number).checked_rem(halves.len()).filter(|_| is_part) {
                        frames.push(Frame::part(index as u64 + 2));
                        parts.push(halves[index].clone());
                        flat.extend_from_slice(&expected[index]);
                    } else {
                        let frame = Frame::new(FrameKind::PYTHON, ObjectId(u64::from(number % 8)), (number % 3).into());
                        code.push((frame.object, Arc::default()));
                        [&mut frames, &mut flat].into_iter().for_each(|list| list.push(frame));
                    }
                }
                halves.push(Arc::new(Half { frames: frames.into(), flags: 0, code: code.into(), parts: parts.into(), finished: None }));
                flat.truncate(MOST_FRAMES);
                expected.push(flat);
            }
            let mut stacks = Stacks::default();
            for (index, half) in halves.iter().enumerate().rev() {
                stacks.add(index as u64, half);
                let frames = stacks.halves[&(index as u64)].frames.iter().map(|&frame| stacks.frames[frame as usize]);
                prop_assert_eq!(&Vec::from_iter(frames), &expected[index]);
                prop_assert!(stacks.frames.iter().all(|frame| stacks.code.contains_key(&frame.object)));
            }
        }
    }
}
