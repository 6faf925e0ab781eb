//! A distribution with exact count, sum and extremes, and log-linear buckets between them.

use std::collections::BTreeMap;

use profiler_common::bucket;
use serde::{Deserialize, Serialize};

/// The values of one source in one cgroup.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Histogram {
    pub unit: String,
    pub count: u64,
    pub sum: u64,
    /// Meaningless while `count` is 0, like `max`.
    pub min: u64,
    pub max: u64,
    /// Counts by index in `profiler_common::bucket`; empty buckets are left out.
    pub buckets: BTreeMap<u16, u64>,
    /// Calls of a timed function that began and never reached an exit. They are in none of the figures above.
    #[serde(default)]
    pub unfinished: u64,
}

impl Histogram {
    /// The quantile `q`, from 0 to 1. The result is the middle of the bucket that holds it, after that bucket is
    /// narrowed to `min` and `max`. The smallest and the largest value are exact. An empty histogram gives 0.
    pub fn quantile(&self, q: f64) -> u64 {
        // In floating point, 0.07 * 100 is slightly above 7 and would round up to rank 8. Shrinking the product by a
        // few units in the last place prevents that.
        let rank = (q * self.count as f64 * (1.0 - 4.0 * f64::EPSILON)).ceil() as u64;
        let (low, high) = self.bounds_at(if q >= 1.0 { self.count } else { rank });
        low + (high - low) / 2
    }

    /// What tables show: p50, p90, p99, p99.9 and the maximum.
    pub fn summary(&self) -> [u64; 5] {
        [0.5, 0.9, 0.99, 0.999, 1.0].map(|q| self.quantile(q))
    }

    /// The range in which the `rank`th smallest value lies, counting from 1.
    pub fn bounds_at(&self, rank: u64) -> (u64, u64) {
        if self.count == 0 {
            return (0, 0);
        }
        if rank <= 1 {
            return (self.min, self.min);
        }
        let mut below = 0;
        let reached = self.buckets.iter().find(|&(_, &count)| {
            super::add(&mut below, count);
            below >= rank
        });
        let within = |value: u64| value.max(self.min).min(self.max);
        match reached.map(|(&index, _)| bucket::bounds(index)) {
            Some((low, high)) if rank < self.count => (within(low), within(high)),
            _ => (self.max, self.max),
        }
    }

    /// The total of a source whose rows have `in_rows`, and lack the values below `min_weight`.
    ///
    /// That is its sum, unless a long wait lies partly in another stretch of time. The histogram then has all of that wait or none, and
    /// only the rows have the right part. So the result is kept within what the buckets allow for the values that the rows lack.
    pub fn total_beside(&self, in_rows: u64, min_weight: u64) -> u64 {
        let (mut least, mut most) = (in_rows, in_rows);
        for (&index, &count) in &self.buckets {
            let (low, high) = bucket::bounds(index);
            super::add(&mut least, if high < min_weight { low.saturating_mul(count) } else { 0 });
            super::add(&mut most, if low < min_weight { high.saturating_mul(count) } else { 0 });
        }
        self.sum.clamp(least, most)
    }

    /// One that holds only `value`.
    pub fn of_one(value: u64, unit: &str) -> Self {
        let buckets = [(bucket::index(value), 1)].into();
        Self { unit: unit.into(), count: 1, sum: value, min: value, max: value, buckets, unfinished: 0 }
    }

    /// A histogram of the same unit with no values.
    pub fn emptied(&self) -> Self {
        Self { unit: self.unit.clone(), ..Self::default() }
    }

    /// Adds the values of `other`.
    pub fn merge(&mut self, other: &Self) {
        self.unfinished = self.unfinished.saturating_add(other.unfinished);
        if other.count == 0 {
            return;
        }
        if self.count == 0 {
            *self = Self { unfinished: self.unfinished, ..other.clone() };
            return;
        }
        self.count = self.count.saturating_add(other.count);
        self.sum = self.sum.saturating_add(other.sum);
        self.min = self.min.min(other.min);
        self.max = self.max.max(other.max);
        for (&index, &count) in &other.buckets {
            let bucket = self.buckets.entry(index).or_default();
            *bucket = bucket.saturating_add(count);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use crate::profile::testing::histogram;

    fn values() -> impl Strategy<Value = Vec<u64>> {
        proptest::collection::vec((any::<u64>(), 0..64u32).prop_map(|(bits, shift)| bits >> shift), 1..300)
    }

    #[test]
    fn ranks_are_not_lost_to_rounding() {
        let small = histogram((1..=25).flat_map(|value| [value; 4]));
        assert_eq!([0.0, 0.04, 0.05, 0.28, 0.56, 1.0].map(|q| small.quantile(q)), [1, 1, 2, 7, 14, 25]);
        assert_eq!([0.5, 0.9].map(|q| histogram([1000, 2000]).quantile(q)), [1000, 2000]);
        assert_eq!(histogram([]).quantile(0.5), 0);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn quantiles_are_within_a_32nd_of_the_truth(mut values in values(), thousandths in 0..=1000usize) {
            let histogram = histogram(values.clone());
            values.sort_unstable();
            let truth = values[(values.len() * thousandths).div_ceil(1000).max(1) - 1];
            prop_assert!(histogram.quantile(thousandths as f64 / 1000.0).abs_diff(truth) <= truth / 32);
            prop_assert_eq!([0.0, 1.0].map(|q| histogram.quantile(q)), [values[0], values[values.len() - 1]]);
        }

        #[test]
        fn a_total_has_the_rows_part_of_long_waits_and_all_short_ones(
            waits in proptest::collection::vec(0..1u64 << 30, 0..20), min_weight in 1..1u64 << 30, part in 0..1u64 << 32,
        ) {
            let (all, short) = (histogram(waits.clone()), waits.iter().filter(|&&ns| ns < min_weight).sum::<u64>());
            prop_assert_eq!(all.total_beside(all.sum - short, min_weight), all.sum);
            let near_the_threshold: u64 = waits.iter().filter(|ns| ns.abs_diff(min_weight) <= min_weight / 16).sum();
            prop_assert!(all.total_beside(part, min_weight).abs_diff(part + short) <= short / 16 + 2 * near_the_threshold);
        }

        #[test]
        fn merging_equals_counting_together(first in values(), second in values()) {
            let mut merged = histogram(second.clone());
            merged.merge(&histogram(first.clone()));
            prop_assert_eq!(merged, histogram([first, second].concat()));
        }
    }
}
