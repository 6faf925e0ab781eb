//! Stacks as outputs show them: lists of function names, with inlined functions spelled out.
//!
//! Many frames share a name, so each name gets a number once, and the work per stack is on numbers alone.

use std::borrow::Cow;

use foldhash::fast::RandomState;
use indexmap::IndexSet;

use super::{FrameId, Profile, Stack, Sums};

/// The function names of one profile. They are numbered in sorted order, so numbers compare as names do.
pub struct Functions<'a> {
    profile: &'a Profile,
    names: IndexSet<Cow<'a, str>, RandomState>,
    by_frame: Vec<Box<[u32]>>,
}

/// What one function accounts for.
#[derive(Clone, Debug, Default)]
pub struct FunctionSums {
    /// Of the stacks that end in it.
    pub own: Sums,
    /// Of the stacks that it is in, each counted once however deep the recursion.
    pub total: Sums,
}

impl<'a> Functions<'a> {
    pub fn of(profile: &'a Profile) -> Self {
        let mut names: IndexSet<_, RandomState> = profile.frames.iter().flat_map(|frame| frame.names()).collect();
        names.sort_unstable();
        let number = |name: Cow<'_, str>| names.get_index_of(&*name).map(|index| index as u32);
        let by_frame = profile.frames.iter().map(|frame| frame.names().filter_map(number).collect()).collect();
        Self { profile, names, by_frame }
    }

    pub fn name(&self, function: u32) -> &str {
        &self.names[function as usize]
    }

    /// Every name, in the order of their numbers.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.names.iter().map(|name| &**name)
    }

    /// The functions of `stack`, from root to leaf.
    pub fn path<'s>(&'s self, stack: &'s Stack) -> impl DoubleEndedIterator<Item = u32> + 's {
        self.of_frames(&stack.frames)
    }

    pub fn of_frames<'s>(&'s self, frames: &'s [FrameId]) -> impl DoubleEndedIterator<Item = u32> + 's {
        frames.iter().flat_map(|id| self.by_frame[id.0 as usize].iter().copied())
    }

    /// The sums of each function, by number.
    pub fn sums(&self) -> Vec<FunctionSums> {
        let zero = Sums { samples: 0, values: vec![0; self.profile.columns.len()] };
        let mut all = vec![FunctionSums { own: zero.clone(), total: zero }; self.names.len()];
        let mut last_row = vec![usize::MAX; self.names.len()];
        for (row, (stack, sums)) in self.profile.stacks.iter().enumerate() {
            for function in self.path(stack).map(|function| function as usize) {
                if std::mem::replace(&mut last_row[function], row) != row {
                    all[function].total.add(sums);
                }
            }
            if let Some(leaf) = self.path(stack).next_back() {
                all[leaf as usize].own.add(sums);
            }
        }
        all
    }
}
