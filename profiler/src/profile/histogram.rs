//! A distribution with exact count, sum and extremes, and log-linear buckets between them.

use std::collections::BTreeMap;

/// The values of one source in one cgroup.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Histogram {
    pub unit: String,
    pub count: u64,
    pub sum: u64,
    /// Meaningless while `count` is 0, like `max`.
    pub min: u64,
    pub max: u64,
    /// Counts by index in `profiler_common::bucket`; empty buckets are left out.
    pub buckets: BTreeMap<u16, u64>,
}

impl Histogram {
    /// Adds the values of `other`.
    pub fn merge(&mut self, other: &Self) {
        if other.count == 0 {
            return;
        }
        if self.count == 0 {
            return self.clone_from(other);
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
