//! The last few intervals of a capture, within a bound on their size.

use std::collections::VecDeque;

use crate::profile::{Frame, Place, Profile, Stack};

struct Interval {
    whole: Profile,
    outline: Profile,
}

#[derive(Default)]
pub struct Window {
    intervals: VecDeque<Interval>,
    most_intervals: usize,
    most_rows: usize,
}

impl Window {
    /// It keeps fewer intervals if they have over `most_rows` stacks and cgroups together, but always the newest.
    pub fn new(most_intervals: usize, most_rows: usize) -> Self {
        Self { intervals: VecDeque::new(), most_intervals, most_rows }
    }

    pub fn push(&mut self, whole: Profile) {
        self.intervals.push_back(Interval { outline: outline(&whole), whole });
        while self.intervals.len() > 1 && (self.intervals.len() > self.most_intervals || self.rows() > self.most_rows) {
            self.intervals.pop_front();
        }
    }

    fn rows(&self) -> usize {
        self.intervals.iter().map(|interval| interval.whole.stacks.len() + interval.whole.cgroups.len()).sum()
    }

    pub fn clear(&mut self) {
        self.intervals.clear();
    }

    /// Every figure but those by function. It is far cheaper to add up at each update than the stacks are.
    pub fn outline(&self) -> Profile {
        let mut sum = Profile::default();
        self.intervals.iter().for_each(|interval| sum.merge(&interval.outline));
        sum
    }

    /// Everything, or all of one cgroup without its children.
    pub fn profile(&self, cgroup: Option<&str>) -> Profile {
        let mut sum = Profile::default();
        for Interval { whole, .. } in &self.intervals {
            if let Some(cgroup) = cgroup {
                let mut part = whole.clone();
                part.retain_cgroups(|path| path == cgroup);
                sum.merge(&part);
            } else {
                sum.merge(whole);
            }
        }
        sum
    }
}

/// `whole` with each stack cut down to what says how far to trust it: a marker at its root, and a leaf with no name.
fn outline(whole: &Profile) -> Profile {
    let mut outline = whole.without_stacks();
    let markers =
        [Frame::TRUNCATED, Frame::TABLE_FULL, Frame::UNSAMPLED].map(|name| (name, outline.intern(Frame::marker(name))));
    let nameless = outline.intern(Frame::new(Place::Elsewhere, Vec::new()));
    let comm = std::sync::Arc::<str>::default();
    for (stack, sums) in &whole.stacks {
        let root =
            stack.frames.first().and_then(|&id| markers.iter().find(|(name, _)| whole.frame(id).is_marker(name)));
        let leaf = stack.frames.last().filter(|&&id| whole.frame(id).symbols.is_empty());
        let frames = root.map(|&(_, id)| id).into_iter().chain(leaf.map(|_| nameless)).collect();
        let cut = Stack { cgroup: stack.cgroup.clone(), pid: 0, tid: 0, comm: comm.clone(), frames, weight_page: None };
        outline.sums_mut(cut).add(sums);
    }
    outline
}
