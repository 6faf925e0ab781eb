//! Which slices of an interval the values of a drain belong to.

use profiler_common::slices::{CROSSING_SPANS, IN_LAST_SLICE, NO_SLICE, Slicing};
use profiler_common::tables::Row;

use super::RawInterval;
use crate::profile::time::{Cell, MOST_SLICES, Series, Span, Timeline, longer_slice};
use crate::proportion::divide;
use crate::units::amount;

/// The times that matter to one drain, on the wall clock as it was when the interval began.
#[derive(Clone, Copy, Debug)]
pub struct Slices {
    /// How the kernel side slices its rows.
    pub kernel: Slicing,
    /// The length of the interval's slices: that of the kernel side, or a multiple.
    pub slice_ns: u64,
    pub start_ns: u64,
    pub drained_ns: u64,
    pub now_ns: u64,
}

/// Where a value goes. A count of samples goes to the last of its slices.
#[derive(Debug, Default)]
pub struct Spread {
    /// `None` if there are no slices.
    last: Option<u32>,
    /// If it has several slices, a weight for each.
    weights: Vec<u64>,
}

impl Spread {
    pub fn count(&self, series: &mut Series, part: u32, count: u64) {
        self.last.into_iter().for_each(|last| series.add(last, part, count));
    }

    pub fn add(&self, series: &mut Series, part: u32, value: u64) {
        let all = self.weights.iter().sum();
        let Some(last) = self.last.filter(|_| all > 0) else { return self.count(series, part, value) };
        let slices = last + 1 - self.weights.len() as u32..;
        slices
            .zip(divide(value, all, self.weights.iter().copied()))
            .for_each(|(slice, it)| series.add(slice, part, it));
    }
}

impl Slices {
    /// The index of the slice that holds `time_ns`, or that is nearest to it.
    fn index(&self, time_ns: u64) -> u32 {
        let time_ns = time_ns.min(self.now_ns.saturating_sub(1)).max(self.start_ns);
        (time_ns / self.slice_ns - self.start_ns / self.slice_ns) as u32
    }

    /// A slice of the kernel side. Its start is rounded, since the offset between the clocks is read anew when the capture begins.
    fn of_kernel(&self, start_ns: u64) -> Span {
        let Slicing { length_ns, offset_ns } = self.kernel;
        Span::new(start_ns.wrapping_add(offset_ns).wrapping_add(length_ns / 2) / length_ns * length_ns, length_ns)
    }

    /// Spreads over `spans`, each with the weight of one of its nanoseconds. The first is the earliest, and the last the latest.
    /// What lies before the interval is made up for by the rest.
    fn over(&self, spans: &[(Span, f64)]) -> Spread {
        let (first, last) =
            (self.index(spans[0].0.start_ns), self.index(spans[spans.len() - 1].0.end_ns.saturating_sub(1)));
        let interval = [Span { start_ns: self.start_ns, end_ns: self.now_ns }];
        let weight = |index: u32| {
            let slice = Span::new((self.start_ns / self.slice_ns + u64::from(index)) * self.slice_ns, self.slice_ns);
            let slice = Vec::from_iter(slice.within(&interval));
            let common = |span: Span| span.within(&slice).map(Span::length_ns).sum::<u64>() as f64;
            spans.iter().map(|&(span, each)| (common(span) * each).round() as u64).sum()
        };
        Spread {
            last: Some(last),
            weights: if first < last { (first..=last).map(weight).collect() } else { Vec::new() },
        }
    }

    /// For time that ends now.
    pub fn last(&self, ns: u64) -> Spread {
        if self.slice_ns == 0 {
            return Spread::default();
        }
        self.over(&[(Span { start_ns: self.now_ns.saturating_sub(ns), end_ns: self.now_ns }, 1.0)])
    }

    /// For what arose at no known time.
    pub fn since_last_drain(&self) -> Spread {
        self.last(self.now_ns.saturating_sub(self.drained_ns))
    }

    /// For the slice that the kernel side knows by `start_ns`.
    pub fn at(&self, start_ns: u64) -> Spread {
        if self.slice_ns == 0 || start_ns == NO_SLICE {
            return self.since_last_drain();
        }
        Spread { last: Some(self.index(self.of_kernel(start_ns).start_ns)), weights: Vec::new() }
    }

    pub fn of_row(&self, row: &Row) -> Spread {
        if self.slice_ns == 0 || row.period.first_ns == row.period.last_ns {
            return self.at(row.period.last_ns);
        }
        let (first, last) = (self.of_kernel(row.period.first_ns), self.of_kernel(row.period.last_ns));
        let between = Span { start_ns: first.end_ns, end_ns: last.start_ns.max(first.end_ns) };
        let (spans, in_last) = (row.sums.values[CROSSING_SPANS], row.sums.values[IN_LAST_SLICE]);
        let in_first =
            row.sums.weight.saturating_sub(in_last).saturating_sub(spans.saturating_mul(between.length_ns()));
        // On average the spans began this long before the end of the first slice, and ended this long into the last.
        let [before, into] = [in_first, in_last].map(|ns| (ns / spans.max(1)).max(1));
        self.over(&[
            (Span { start_ns: first.end_ns.saturating_sub(before), ..first }, in_first as f64 / before as f64),
            (between, spans as f64),
            (Span::new(last.start_ns, into), in_last as f64 / into as f64),
        ])
    }
}

impl RawInterval {
    /// Makes its slices longer if there would be too many by `whole`'s end, or if their cells take too much memory.
    pub fn limit_slices(&mut self, whole: Span) {
        const LEAST_CELLS: usize = 1 << 16;
        let most_cells = (self.stack_bytes / 4 / size_of::<Cell>()).max(LEAST_CELLS);
        self.reached_ns = whole.end_ns;
        let short_ns = self.profile.timeline.slice_ns;
        let count = |slice_ns: u64| (whole.end_ns / slice_ns - whole.start_ns / slice_ns + 1) as usize;
        if short_ns == 0 || count(short_ns) <= MOST_SLICES && (self.cells <= most_cells || count(short_ns) <= 2) {
            return;
        }
        let mut long_ns = longer_slice(short_ns);
        while count(long_ns) > MOST_SLICES {
            long_ns = longer_slice(long_ns);
        }
        let first_ns = whole.start_ns / short_ns * short_ns;
        let place = |index: u64| Some(((first_ns + index * short_ns) / long_ns - first_ns / long_ns) as u32);
        let places = Vec::from_iter((0..MOST_SLICES as u64).map(place));
        self.rows.values_mut().for_each(|sums| sums.by_slice.regroup(&places));
        self.profile.regroup(&places);
        self.profile.timeline.slice_ns = long_ns;
        self.cells = self.profile.cells() + self.rows.values().map(|sums| sums.by_slice.cells().len()).sum::<usize>();
    }

    /// Gives it its times, once it has ended. `asked_ns` is the length that its slices began with.
    pub fn close_slices(&mut self, whole: Span, asked_ns: u64) {
        let (slice_ns, profile) = (self.profile.timeline.slice_ns, &mut self.profile);
        (profile.start_ns, profile.duration_ns) = (whole.start_ns, whole.length_ns());
        if slice_ns == 0 {
            return;
        }
        // A drain that failed half-way has entered values after the last one that ended.
        profile.timeline = Timeline::of_capture(slice_ns, Span { end_ns: whole.end_ns.max(self.reached_ns), ..whole });
        if slice_ns > asked_ns {
            let length = amount(slice_ns, "ns");
            profile
                .note(format!("slices are {length} long, to keep them within {MOST_SLICES} and within --stack-memory"));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        /// Each span has its end and its length. The kernel side gives those with one period one row.
        #[test]
        fn each_slice_has_the_time_that_spans_spent_in_it(
            spans in prop::collection::vec((0..3000u64, 0..3000u64), 1..30),
            offset_ns in 1..1u64 << 40,
            times in 1..4u64,
        ) {
            let (kernel, booted_ns) = (Slicing { length_ns: 500, offset_ns }, 10_000);
            let start_ns = booted_ns + offset_ns;
            let slices = Slices { kernel, slice_ns: 500 * times, start_ns, drained_ns: start_ns, now_ns: start_ns + 6001 };
            let (mut rows, mut expected, mut series) = (Vec::<Row>::new(), Series::default(), Series::default());
            for (end_ns, ns) in spans.into_iter().map(|(end_ns, ns)| (booted_ns + 3000 + end_ns, ns)) {
                let period = kernel.period(end_ns, ns);
                let index = rows.iter().position(|row| row.period == period).unwrap_or(rows.len());
                rows.resize(rows.len().max(index + 1), Row { period, ..Row::default() });
                let sums = &mut rows[index].sums;
                sums.weight += ns;
                sums.values[CROSSING_SPANS] += 1;
                sums.values[IN_LAST_SLICE] += end_ns - period.last_ns;
                (end_ns - ns..end_ns).for_each(|time_ns| expected.add(slices.index(time_ns + offset_ns), 0, 1));
            }
            rows.iter().for_each(|row| slices.of_row(row).add(&mut series, 0, row.sums.weight));
            prop_assert_eq!(series, expected);
        }
    }
}
