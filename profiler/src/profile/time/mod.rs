//! Time in a profile.
//!
//! A profile's [`Timeline`] lists its *slices*. Each row keeps, beside its sums, a [`Series`] of what it had in each slice, so a stack
//! is stored once however many slices it is in. A cgroup has a series for each [`Figure`] that is in no row.
//!
//! Either a profile has no slices and no series, or each series of a row or a histogram adds up to its total.

mod chart;
mod cut;
mod series;
#[cfg(test)]
mod tests;
mod timeline;

use std::sync::Arc;

pub use chart::{Chart, ChartValue, Track};
pub use cut::Divider;
pub use series::{Cell, Series, part};
pub use timeline::{Span, Timeline, Window, longer_slice};

use super::{Histogram, Kind, Profile, Resource, Sums};

/// The most slices in a capture, or in a file that is made of several.
pub const MOST_SLICES: usize = 4096;

/// What a cgroup's series is of.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Figure {
    /// By its key.
    Histogram(String),
    /// The time waited behind this cgroup.
    Behind(Resource, Arc<str>),
    /// The total of a column that is no sum, by its key. Each slice has the figure of the interval that it is part of.
    Level(String),
}

/// How finely a profile keeps its time.
#[derive(Clone, Copy, Debug)]
pub struct Resolution {
    pub most_slices: usize,
    /// In all series together.
    pub most_cells: usize,
}

impl Resolution {
    pub fn slices(most_slices: usize) -> Self {
        Self { most_slices, most_cells: 8_000_000 }
    }
}

impl Histogram {
    /// Adds all of it to one `slice` of a series.
    pub fn add_to(&self, series: &mut Series, slice: u32) {
        series.add(slice, part::SUM, self.sum);
        series.add(slice, part::UNFINISHED, self.unfinished);
        self.buckets.iter().for_each(|(&index, &count)| series.add(slice, part::bucket(index), count));
        if self.count > 0 {
            series.add(slice, part::HIGHEST, self.max);
            series.add(slice, part::NOT_LOWEST, !self.min);
        }
    }
}

impl Sums {
    /// Each part of a row's series with its total. Columns that are no sums have none.
    pub fn parts<'a>(&'a self, kinds: &'a [Kind]) -> impl Iterator<Item = (u32, u64)> + 'a {
        let columns = self.values.iter().zip(kinds).enumerate().filter(|(_, (_, kind))| **kind == Kind::Sum);
        [(part::SAMPLES, self.samples)]
            .into_iter()
            .chain(columns.map(|(index, (&value, _))| (part::column(index), value)))
    }
}

impl Profile {
    pub fn has_slices(&self) -> bool {
        !self.timeline.is_empty()
    }

    pub fn kinds(&self) -> Vec<Kind> {
        self.columns.iter().map(|column| column.kind).collect()
    }

    /// The stretches of clock time that it covers, in order. There are none if its time is unknown.
    pub fn covered(&self) -> Vec<Span> {
        match &self.timeline.covered[..] {
            [] => Vec::from_iter((self.start_ns > 0).then(|| Span::new(self.start_ns, self.duration_ns))),
            covered => covered.into(),
        }
    }

    /// Makes one slice of a profile that has a time and no slices.
    pub fn ensure_slices(&mut self) {
        let covered = self.covered();
        let Some(whole) = Span::around(&covered).filter(|_| !self.has_slices()) else { return };
        self.timeline = Timeline::new(0, covered);
        self.timeline.add(whole);
        let kinds = self.kinds();
        for sums in self.stacks.values_mut() {
            let mut series = Series::default();
            sums.parts(&kinds).for_each(|(part, total)| series.add(0, part, total));
            sums.by_slice = series;
        }
        for cgroup in self.cgroups.values_mut() {
            for (key, histogram) in &cgroup.histograms {
                histogram.add_to(cgroup.by_slice.entry(Figure::Histogram(key.clone())).or_default(), 0);
            }
        }
        self.trace_levels();
    }

    /// Enters the levels of one interval in each of its slices. A sum of intervals keeps only the last levels, but all of these.
    pub fn trace_levels(&mut self) {
        let slices = self.timeline.len() as u32;
        for (index, column) in self.columns.iter().enumerate().filter(|(_, it)| it.kind != Kind::Sum && slices > 0) {
            // Once all processes have ended, as a command's do, they are all there is.
            let skips_gone = column.kind == Kind::Level && self.running_and_ended()[0] > 0;
            let mut totals = std::collections::BTreeMap::<_, u64>::new();
            for (stack, sums) in self.stacks.iter().filter(|(stack, _)| !(skips_gone && self.is_gone(stack))) {
                super::add(totals.entry(&stack.cgroup).or_default(), sums.values[index]);
            }
            for (path, total) in totals {
                let by_slice = &mut self.cgroups.entry(path.clone()).or_default().by_slice;
                let series = by_slice.entry(Figure::Level(column.key.clone())).or_default();
                (0..slices).for_each(|slice| series.add(slice, part::HIGHEST, total));
            }
        }
    }

    /// Leaves only the totals, and the times that they cover.
    pub fn forget_slices(&mut self) {
        if self.has_slices() {
            self.timeline = Timeline::new(0, self.covered());
            self.stacks.values_mut().for_each(|sums| sums.by_slice = Series::default());
            self.cgroups.values_mut().for_each(|cgroup| cgroup.by_slice.clear());
        }
    }

    /// The cells of all its series.
    pub fn cells(&self) -> usize {
        self.stacks.values().map(|sums| sums.by_slice.cells().len()).sum::<usize>() + self.cgroup_cells()
    }

    pub fn cgroup_cells(&self) -> usize {
        self.cgroups.values().flat_map(|cgroup| cgroup.by_slice.values()).map(|series| series.cells().len()).sum()
    }

    /// Moves what each series has in a slice to the slice that `places` gives for it, or drops it.
    pub fn regroup(&mut self, places: &[Option<u32>]) {
        let of_cgroups = self.cgroups.values_mut().flat_map(|cgroup| cgroup.by_slice.values_mut());
        let all = self.stacks.values_mut().map(|sums| &mut sums.by_slice).chain(of_cgroups);
        all.for_each(|series| series.regroup(places));
    }

    /// Joins slices, if they are shorter than `slice_ns`.
    pub fn coarsen(&mut self, slice_ns: u64) {
        if self.has_slices() && self.timeline.slice_ns < slice_ns {
            let places = self.timeline.coarsen(slice_ns);
            self.regroup(&places);
        }
    }

    /// Joins slices until there are no more of them, and no more cells, than `resolution` allows.
    pub fn coarsen_to(&mut self, resolution: Resolution) {
        /// Each row has some cells however long the slices are, so their limit cannot be insisted on.
        const ENOUGH_SLICES: usize = 60;
        self.coarsen(self.timeline.slice_for(resolution.most_slices));
        while self.timeline.len() > ENOUGH_SLICES
            && self.timeline.slice_ns < u64::MAX
            && self.cells() > resolution.most_cells
        {
            self.coarsen(longer_slice(self.timeline.slice_ns));
        }
    }

    /// Moves all its times by as much as the wall clock was set.
    pub fn shift(&mut self, step_ns: i64) {
        self.start_ns = self.start_ns.saturating_add_signed(step_ns);
        self.timeline.shift(step_ns);
    }
}
