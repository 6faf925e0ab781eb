//! Each value by cgroup and slice, without stacks. A saved file begins with one, so a day can be drawn without reading it all.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Cell, Figure, Series, Span, Timeline, Window, part};
use crate::profile::{Cgroup, Container, Histogram, Kind, Profile, Status, is_within};

#[derive(Clone, Debug, PartialEq)]
pub struct ChartValue {
    pub key: String,
    pub unit: String,
    /// It is held and not spent, so of several slices the highest counts.
    pub is_level: bool,
}

/// One cgroup in a chart.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Track {
    pub container: Option<Container>,
    /// By the index of the value. Each has only one part.
    pub series: BTreeMap<usize, Series>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chart {
    pub timeline: Timeline,
    pub values: Vec<ChartValue>,
    pub tracks: BTreeMap<Arc<str>, Track>,
}

impl ChartValue {
    pub const SAMPLES: &str = "samples";

    pub fn part(&self) -> u32 {
        if self.is_level { part::HIGHEST } else { part::SUM }
    }
}

impl Chart {
    /// It has the figures of [`Profile::sums_by_cgroup`], and the sums of the histograms that have no column.
    pub fn of(profile: &Profile) -> Self {
        let mut chart = Self { timeline: profile.timeline.clone(), ..Self::default() };
        let mut value = |key: &str, unit: &str, is_level| {
            chart.index_of(&ChartValue { key: key.into(), unit: unit.into(), is_level })
        };
        let counted = |key| profile.status(key) == Status::Counted;
        let columns =
            profile.columns.iter().map(|it| counted(&it.key).then(|| value(&it.key, &it.unit, it.kind != Kind::Sum)));
        let columns = Vec::from_iter(columns);
        profile.cgroups.values().flat_map(Cgroup::sources).for_each(|(key, it)| _ = value(key, &it.unit, false));
        let samples = value(ChartValue::SAMPLES, "count", false);

        for (stack, sums) in &profile.stacks {
            let series = &mut chart.tracks.entry(stack.cgroup.clone()).or_default().series;
            for cell in sums.by_slice.cells() {
                let value =
                    cell.part.checked_sub(part::column(0)).map_or(Some(samples), |index| columns[index as usize]);
                value
                    .into_iter()
                    .for_each(|value| series.entry(value).or_default().add(cell.slice, part::SUM, cell.value));
            }
        }
        for (path, cgroup) in &profile.cgroups {
            let track = chart.tracks.entry(path.clone()).or_default();
            track.container.clone_from(&cgroup.container);
            let mut weighed = Series::default();
            cgroup
                .sources()
                .filter_map(|(key, _)| cgroup.histogram_series(key))
                .flat_map(Series::counts)
                .for_each(|(slice, count)| weighed.add(slice, part::SUM, count));
            raise(track.series.entry(samples).or_default(), weighed.of(part::SUM));
            for (index, value) in chart.values.iter().enumerate() {
                let own = track.series.entry(index).or_default();
                let min_weight = profile.columns.iter().find(|it| it.key == value.key).map_or(0, |it| it.min_weight);
                match (cgroup.by_slice.get(&Figure::Level(value.key.clone())), cgroup.histogram_series(&value.key)) {
                    (Some(level), _) => own.clone_from(level),
                    (_, Some(histogram)) if min_weight > 0 => {
                        let in_rows = BTreeMap::from_iter(own.of(part::SUM));
                        let total = |cells: &[Cell]| {
                            let in_rows = in_rows.get(&cells[0].slice).copied().unwrap_or(0);
                            (cells[0].slice, Histogram::default().of_cells(cells).total_beside(in_rows, min_weight))
                        };
                        raise(own, histogram.by_slice().map(total));
                    }
                    (_, Some(histogram)) if own.cells().is_empty() => raise(own, histogram.of(part::SUM)),
                    _ => {}
                }
            }
            track.series.retain(|_, series| !series.cells().is_empty());
        }
        chart.tracks.retain(|_, track| !track.series.is_empty());
        chart
    }

    /// The index of `value`, which is added if it is new.
    fn index_of(&mut self, value: &ChartValue) -> usize {
        self.values.iter().position(|own| own == value).unwrap_or_else(|| {
            self.values.push(value.clone());
            self.values.len() - 1
        })
    }

    /// Adds `other`, with the longer slices of the two.
    pub fn merge(&mut self, other: Self) {
        self.coarsen(other.timeline.slice_ns);
        let slices = self.timeline.merge(&other.timeline);
        self.timeline.covered = Span::union([&*self.timeline.covered, &other.timeline.covered].concat());
        let values = Vec::from_iter(other.values.iter().map(|value| self.index_of(value)));
        for (path, Track { container, series }) in other.tracks {
            let own = self.tracks.entry(path).or_default();
            own.container = container.or(own.container.take());
            for (value, series) in series {
                own.series
                    .entry(values[value])
                    .or_default()
                    .merge(&series, |it| Some((slices[it.slice as usize], it.part)));
            }
        }
    }

    fn regroup(&mut self, places: &[Option<u32>]) {
        self.tracks.values_mut().flat_map(|track| track.series.values_mut()).for_each(|series| series.regroup(places));
    }

    /// Joins slices, if they are shorter than `slice_ns`.
    pub fn coarsen(&mut self, slice_ns: u64) {
        if self.timeline.slice_ns < slice_ns {
            let places = self.timeline.coarsen(slice_ns);
            self.regroup(&places);
        }
    }

    pub fn cut(&mut self, window: Window) {
        if self.timeline.slices().any(|(_, span)| !window.holds(span.start_ns)) {
            let places = self.timeline.cut(window);
            self.regroup(&places);
        }
    }

    /// A profile that has only its cgroups and their containers, by which they can be found and named.
    pub fn cgroups(&self) -> Profile {
        let cgroup = |track: &Track| Cgroup { container: track.container.clone(), ..Cgroup::default() };
        Profile {
            cgroups: self.tracks.iter().map(|(path, it)| (path.clone(), cgroup(it))).collect(),
            ..Profile::default()
        }
    }

    /// Keeps the cgroups at `paths`, with their descendants.
    pub fn retain_cgroups(&mut self, paths: &[String]) {
        self.tracks.retain(|own, _| paths.iter().any(|path| is_within(own, path)));
    }

    /// One value in each slice, over all cgroups.
    pub fn totals(&self, value: usize) -> Vec<u64> {
        let mut totals = vec![0; self.timeline.len()];
        let cells = self.tracks.values().filter_map(|track| track.series.get(&value)).flat_map(Series::cells);
        cells.for_each(|cell| crate::profile::add(&mut totals[cell.slice as usize], cell.value));
        totals
    }
}

/// Makes `series` at least as high as `least` in each slice.
fn raise(series: &mut Series, least: impl Iterator<Item = (u32, u64)>) {
    let own = BTreeMap::from_iter(series.of(part::SUM));
    least.for_each(|(slice, value)| {
        series.add(slice, part::SUM, value.saturating_sub(own.get(&slice).copied().unwrap_or(0)))
    });
}
