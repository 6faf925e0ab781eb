//! Cutting a profile down to a window of time.
//!
//! Rows and histograms are measured by slice. Every other count is divided among the slices by whatever it follows most closely,
//! and with nothing lost to rounding. So each figure of windows that tile a period adds up to that of the period.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Cell, Figure, Series, Span, Window, part};
use crate::profile::{Cgroup, Frame, Histogram, Kind, Profile, Resource, Samples, Sums, add, sum};
use crate::proportion::divide;

/// Divides totals among the slices of one profile.
pub struct Divider {
    recorded_ns: Vec<u64>,
}

impl Divider {
    /// A number for each slice, from pairs of a slice and something to add to it.
    pub fn by_slice(&self, cells: impl Iterator<Item = (u32, u64)>) -> Vec<u64> {
        let mut all = vec![0; self.recorded_ns.len()];
        cells.for_each(|(slice, value)| add(&mut all[slice as usize], value));
        all
    }

    /// `total` in proportion to `weights`, or to time if those are all 0.
    pub fn divide(&self, total: u64, weights: &[u64]) -> Vec<u64> {
        let alike = vec![1; self.recorded_ns.len()];
        let exact_sum = |weights: &[u64]| weights.iter().try_fold(0, |all: u64, &weight| all.checked_add(weight));
        let usable = |weights| Some((weights, exact_sum(weights).filter(|&all| all > 0)?));
        let chosen = [weights, &self.recorded_ns, &alike].into_iter().find_map(usable);
        chosen.map_or_else(Vec::new, |(weights, all)| divide(total, all, weights.iter().copied()).collect())
    }

    /// The time that `cgroup` waited behind `holder`.
    pub fn behind(&self, cgroup: &Cgroup, resource: Resource, holder: &Arc<str>) -> Vec<u64> {
        let series = cgroup.by_slice.get(&Figure::Behind(resource, holder.clone()));
        let weights = self.by_slice(series.into_iter().flat_map(|series| series.of(part::SUM)));
        self.divide(cgroup.behind(resource)[holder], &weights)
    }
}

impl Profile {
    pub fn divider(&self) -> Divider {
        Divider { recorded_ns: self.timeline.recorded_ns() }
    }

    /// The fate of the samples of each slice.
    pub fn samples_by_slice(&self) -> Vec<Samples> {
        let divider = self.divider();
        let lost =
            divider.by_slice(self.rows_rooted_at(Frame::TABLE_FULL).flat_map(|it| it.by_slice.of(part::SAMPLES)));
        // A sample that has a weight is counted by its histogram, whether or not it has a row.
        let unweighted = self.stacks.iter().filter(|(stack, _)| stack.weight_page.is_none());
        let histograms =
            self.cgroups.values().flat_map(|it| it.sources().filter_map(|(key, _)| it.histogram_series(key)));
        let all =
            unweighted.flat_map(|(_, sums)| sums.by_slice.of(part::SAMPLES)).chain(histograms.flat_map(Series::counts));
        let kept = Vec::from_iter(divider.by_slice(all).iter().zip(&lost).map(|(all, &lost)| all.saturating_sub(lost)));

        let whole = &self.samples;
        let mut slices = vec![Samples::default(); kept.len()];
        let mut enter = |total, weights: &[u64], put: &dyn Fn(&mut Samples, u64)| {
            slices.iter_mut().zip(divider.divide(total, weights)).for_each(|(slice, count)| put(slice, count));
        };
        enter(whole.kept, &kept, &|slice, count| slice.kept = count);
        enter(whole.skipped, &kept, &|slice, count| slice.skipped = count);
        for (reason, &total) in &whole.dropped {
            enter(total, &lost, &|slice, count| slice.dropped.extend((count > 0).then(|| (reason.clone(), count))));
        }
        let accounted = |samples: &Samples| sum(samples.dropped.values().copied()).saturating_add(samples.kept);
        match whole.seen.checked_sub(accounted(whole)) {
            Some(rest) => enter(rest, &kept, &|slice, count| slice.seen = accounted(slice) + count),
            None => enter(whole.seen, &kept, &|slice, count| slice.seen = count),
        }
        slices
    }

    /// Keeps the slices that begin in `window`. Levels are not kept by slice, and stay as they are.
    pub fn cut(&mut self, window: Window) {
        self.ensure_slices();
        let is_kept = Vec::from_iter(self.timeline.slices().map(|(_, span)| window.holds(span.start_ns)));
        if !is_kept.contains(&false) {
            return;
        }
        self.note_what_has_no_slices();
        self.cut_counts(&is_kept);
        self.cut_oom_kills(window);
        let places = self.timeline.cut(window);
        self.regroup(&places);
        self.start_ns = self.timeline.covered.first().map_or(self.start_ns, |span| span.start_ns);

        let kinds = self.kinds();
        self.stacks.retain(|_, sums| {
            sums.recount(&kinds);
            sums.samples > 0 || sums.values.iter().any(|&value| value > 0)
        });
        let with_rows = foldhash::HashSet::from_iter(self.stacks.keys().map(|stack| (&*stack.cgroup, stack.pid)));
        for (path, Cgroup { histograms, by_slice, open, processes, memory, .. }) in &mut self.cgroups {
            histograms.retain(|key, histogram| {
                *histogram =
                    histogram.of_cells(by_slice.get(&Figure::Histogram(key.clone())).map_or(&[], Series::cells));
                histogram.count > 0 || histogram.unfinished > 0 || open.contains_key(key)
            });
            processes.retain(|&pid, _| memory.is_some() || with_rows.contains(&(path, pid)));
        }
    }

    fn note_what_has_no_slices(&mut self) {
        let has_open_waits = self.cgroups.values().any(|cgroup| !cgroup.open.is_empty());
        if has_open_waits || self.columns.iter().any(|column| column.kind != Kind::Sum) {
            self.note(
                "held memory and open waits have no slices: they are those at the end of a whole interval".into(),
            );
        }
        if self.cgroups.values().any(|cgroup| cgroup.throttled_ns > Some(0)) {
            self.note("throttled time has no slices: it is spread evenly over each interval".into());
        }
    }

    /// Leaves each count that has no series with its share in the slices that are kept.
    fn cut_counts(&mut self, is_kept: &[bool]) {
        let divider = self.divider();
        let kept = |parts: Vec<u64>| sum(parts.into_iter().zip(is_kept).filter(|(_, kept)| **kept).map(|it| it.0));
        let cut = |total: &mut u64, weights: &[u64]| *total = kept(divider.divide(*total, weights));

        let mut samples = Samples::default();
        self.samples_by_slice().iter().zip(is_kept).filter(|(_, kept)| **kept).for_each(|it| samples.merge(it.0));
        self.samples = samples;
        cut(&mut self.duration_ns, &[]);
        for (index, column) in self.columns.iter_mut().enumerate().filter(|(_, column)| column.kind == Kind::Sum) {
            let rows = self.stacks.values().filter(|sums| sums.values[index] > 0);
            cut(&mut column.samples, &divider.by_slice(rows.flat_map(|sums| sums.by_slice.of(part::SAMPLES))));
        }

        let mut rows = BTreeMap::<&str, Vec<&Sums>>::new();
        self.stacks.iter().for_each(|(stack, sums)| rows.entry(&stack.cgroup).or_default().push(sums));
        let in_column = |key: &str, rows: &mut dyn Iterator<Item = &Sums>| {
            let part = self.columns.iter().position(|column| column.key == key).map_or(u32::MAX, part::column);
            divider.by_slice(rows.flat_map(|sums| sums.by_slice.of(part)))
        };
        for event in &mut self.events {
            let (weights, mut inside) =
                (in_column(&event.key, &mut self.stacks.values()), event.read.saturating_sub(event.outside));
            let mut outside = event.read - inside;
            [&mut event.total, &mut inside].into_iter().for_each(|count| cut(count, &weights));
            let steady = [&mut event.outside, &mut outside, &mut event.enabled_ns, &mut event.running_ns];
            steady.into_iter().for_each(|count| cut(count, &[]));
            event.read = inside + outside;
        }
        for (path, cgroup) in &mut self.cgroups {
            for (key, value) in &mut cgroup.values {
                cut(value, &in_column(key, &mut rows.get(&**path).into_iter().flatten().copied()));
            }
            cgroup.throttled_ns.iter_mut().for_each(|ns| cut(ns, &[]));
            for resource in [Resource::Cpu, Resource::Device] {
                let part = |holder: &Arc<str>| (holder.clone(), kept(divider.behind(cgroup, resource, holder)));
                *cgroup.behind_mut(resource) = cgroup.behind(resource).keys().map(part).filter(|it| it.1 > 0).collect();
            }
        }
    }

    /// A kill belongs to the last slice that began before it.
    fn cut_oom_kills(&mut self, window: Window) {
        let starts = || self.timeline.slices().map(|(_, Span { start_ns, .. })| start_ns);
        let slice_of = |time_ns| starts().filter(|&start_ns| start_ns <= time_ns).max().or(starts().min());
        for cgroup in self.cgroups.values_mut() {
            cgroup.oom_kills.retain(|kill| slice_of(kill.time_ns).is_some_and(|start_ns| window.holds(start_ns)));
        }
    }
}

impl Cgroup {
    pub fn histogram_series(&self, key: &str) -> Option<&Series> {
        self.by_slice.get(&Figure::Histogram(key.into()))
    }
}

impl Sums {
    /// Makes its sums those of its series.
    fn recount(&mut self, kinds: &[Kind]) {
        let total = |part| sum(self.by_slice.of(part).map(|(_, value)| value));
        self.samples = total(part::SAMPLES);
        for (index, value) in self.values.iter_mut().enumerate().filter(|&(index, _)| kinds[index] == Kind::Sum) {
            *value = total(part::column(index));
        }
    }
}

impl Histogram {
    /// A histogram of the same unit with the values in `cells`.
    pub(super) fn of_cells(&self, cells: &[Cell]) -> Self {
        let mut all = Self { min: u64::MAX, ..self.emptied() };
        for cell in cells {
            match cell.part {
                part::SUM => add(&mut all.sum, cell.value),
                part::UNFINISHED => add(&mut all.unfinished, cell.value),
                part::HIGHEST => all.max = all.max.max(cell.value),
                part::NOT_LOWEST => all.min = all.min.min(!cell.value),
                bucket => {
                    add(all.buckets.entry((bucket - part::FIRST_BUCKET) as u16).or_default(), cell.value);
                    add(&mut all.count, cell.value);
                }
            }
        }
        all
    }
}
