//! Stacks as outputs show them: lists of function names, with inlined functions spelled out.
//!
//! Many frames share a name, so each name gets a number once, and the work per stack is on numbers alone.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use foldhash::fast::RandomState;
use indexmap::IndexSet;

use super::{Cost, FrameId, Measure, Profile, Stack, Sums, add};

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

/// One function's value, and that of the stacks in which each other function calls it, or is called by it.
#[derive(Default)]
pub struct Neighbours {
    pub function: Cost,
    pub callers: BTreeMap<u32, u64>,
    pub callees: BTreeMap<u32, u64>,
}

impl<'a> Functions<'a> {
    pub fn of(profile: &'a Profile) -> Self {
        let mut names: IndexSet<_, RandomState> = profile.all_frames().flat_map(|frame| frame.names()).collect();
        names.sort_unstable();
        let number = |name: Cow<'_, str>| names.get_index_of(&*name).map(|index| index as u32);
        let by_frame = profile.all_frames().map(|frame| frame.names().filter_map(number).collect()).collect();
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

    /// A stack counts once for each neighbour, however deep the recursion.
    pub fn neighbours(&self, name: &str, measure: Measure) -> Neighbours {
        let mut found = Neighbours::default();
        let Some(function) = self.names.get_index_of(name).map(|index| index as u32) else { return found };
        for (stack, sums) in &self.profile.stacks {
            let (path, value) = (Vec::from_iter(self.path(stack)), measure.of(sums));
            if value == 0 || !path.contains(&function) {
                continue;
            }
            add(&mut found.function.total, value);
            add(&mut found.function.own, if path.last() == Some(&function) { value } else { 0 });
            for (own, other, sums) in [(1, 0, &mut found.callers), (0, 1, &mut found.callees)] {
                let others = path.windows(2).filter(|call| call[own] == function).map(|call| call[other]);
                BTreeSet::from_iter(others).into_iter().for_each(|other| add(sums.entry(other).or_default(), value));
            }
        }
        found
    }

    /// The sums of each function, by number.
    pub fn sums(&self) -> Vec<FunctionSums> {
        let zero = Sums::new(0, vec![0; self.profile.columns.len()]);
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
