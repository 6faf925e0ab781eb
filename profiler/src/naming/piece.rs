//! A stretch of a capture on its way to being named, and what is left of it when there is no room for its stacks.

use std::sync::Arc;

use super::queue::{Load, Size};
use crate::capture::{RawInterval, Shown};
use crate::profile::{Cgroup, Frame, Profile, Stack};

/// The key of `Samples::dropped`.
const QUEUE_FULL: &str = "naming queue full";
/// What the parts of a profile take, on average.
const BYTES_PER_PROFILE: usize = 4096;
const BYTES_PER_CGROUP: usize = 1024;
const BYTES_PER_MAP_ENTRY: usize = 48;
const BYTES_PER_ROW: usize = 192;

pub enum Piece {
    Raw(Box<RawInterval>),
    Named(Arc<Profile>),
}

impl From<RawInterval> for Piece {
    fn from(interval: RawInterval) -> Self {
        Self::Raw(interval.into())
    }
}

impl Piece {
    /// All but the stacks.
    pub fn figures(&self) -> &Profile {
        match self {
            Self::Raw(interval) => interval.figures(),
            Self::Named(profile) => profile,
        }
    }

    pub fn rows(&self) -> usize {
        match self {
            Self::Raw(interval) => interval.rows.len(),
            Self::Named(profile) => profile.stacks.len(),
        }
    }
}

impl Load for Piece {
    fn size(&self) -> Size {
        let figures = self.figures();
        let of_cgroup = |(path, cgroup): (&Arc<str>, &Cgroup)| {
            let buckets: usize = cgroup.histograms.values().map(|histogram| histogram.buckets.len()).sum();
            BYTES_PER_CGROUP
                + path.len()
                + cgroup.by_slice.values().map(|series| size_of_val(series.cells())).sum::<usize>()
                + BYTES_PER_MAP_ENTRY * (buckets + cgroup.waited_behind.len() + cgroup.block_waited_behind.len())
        };
        let of_cgroups: usize = figures.cgroups.iter().map(of_cgroup).sum();
        Size {
            stacks: if let Self::Raw(interval) = self { interval.bytes() } else { 0 },
            figures: BYTES_PER_PROFILE + of_cgroups + BYTES_PER_ROW * figures.stacks.len(),
        }
    }

    /// Each value moves to a `[table full]` row of its cgroup, as it does when any other limit on stacks is reached.
    fn without_stacks(self) -> (Self, u64) {
        let Self::Raw(interval) = self else { return (self, 0) };
        let RawInterval { mut profile, rows, .. } = *interval;
        let (mut lost, no_name) = (0, Arc::<str>::from(""));
        for (key, sums) in rows {
            let marker = if let Shown::Marker(marker) = key.shown {
                marker
            } else {
                lost += sums.samples;
                Frame::TABLE_FULL
            };
            let frames =
                [marker].into_iter().chain(key.state).map(|name| profile.intern(Frame::marker(name))).collect();
            let row =
                Stack { cgroup: key.cgroup, pid: 0, tid: 0, comm: no_name.clone(), frames, weight_page: key.page };
            profile.sums_mut(row).merge(&sums);
        }
        let lost = lost.min(profile.samples.kept);
        if lost > 0 {
            profile.samples.kept -= lost;
            *profile.samples.dropped.entry(QUEUE_FULL.into()).or_default() += lost;
            profile.note("naming fell behind, so stacks were dropped and their values kept; see --stack-memory".into());
        }
        profile.trace_levels();
        (Self::Named(Arc::new(profile)), lost)
    }
}
