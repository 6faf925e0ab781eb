//! A profile as viewers want it: for each thread, its samples in the order of time.
//!
//! A profile knows only what each stack had in each slice. That becomes one weighted sample, and the samples of a slice share its
//! time out by their weights.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use crate::profile::time::Span;
use crate::profile::{Kind, Measure, Profile, Stack, sum};
use crate::proportion::divide;

pub struct Thread<'a> {
    /// Any of its rows, for its cgroup, ids and name.
    pub identity: &'a Stack,
    pub samples: Vec<Sample<'a>>,
}

pub struct Sample<'a> {
    pub stack: &'a Stack,
    /// When its share of the slice ends, since the profile began.
    pub time_ns: u64,
    pub weight: u64,
}

impl Thread<'_> {
    pub fn total(&self) -> u64 {
        sum(self.samples.iter().map(|sample| sample.weight))
    }

    pub fn name(&self) -> &str {
        if self.identity.comm.is_empty() { "all" } else { &self.identity.comm }
    }

    /// What its process is called, with its container if that is known.
    pub fn process(&self, profile: &Profile) -> String {
        let Stack { cgroup, pid, .. } = self.identity;
        let name = profile.process_name(cgroup, *pid).unwrap_or(self.name());
        if cgroup.starts_with('/') && &**cgroup != "/" {
            format!("{name} in {}", profile.cgroup_name(cgroup))
        } else {
            name.into()
        }
    }
}

/// The threads that have any of `measure`, those with most first. Viewers refuse a file that has none.
pub fn of(profile: &Profile, measure: Measure) -> Result<Vec<Thread<'_>>> {
    let slices = Vec::from_iter(profile.timeline.slices().map(|(_, span)| span));
    let is_level = matches!(measure, Measure::Column(index) if profile.columns[index].kind != Kind::Sum);
    let mut threads = BTreeMap::<_, Vec<_>>::new();
    for (stack, sums) in profile.stacks.iter().filter(|(_, sums)| measure.of(sums) > 0) {
        let cells = threads.entry((&stack.cgroup, stack.pid, stack.tid, &stack.comm)).or_default();
        if is_level || slices.is_empty() {
            cells.push((Span::new(profile.start_ns, profile.duration_ns), stack, measure.of(sums)));
        } else {
            cells.extend(sums.by_slice.of(measure.part()).map(|(slice, value)| (slices[slice as usize], stack, value)));
        }
    }
    let mut threads = Vec::from_iter(threads.into_values().filter_map(|cells| in_order(cells, profile.start_ns)));
    threads.sort_by_cached_key(|thread| Reverse(thread.total()));
    let why = profile.why_empty().unwrap_or("`latency` keeps stacks only with --stacks");
    ensure!(!threads.is_empty(), "no stack has any {}, so a viewer would show nothing: {why}", measure.key(profile));
    Ok(threads)
}

fn in_order(mut cells: Vec<(Span, &Stack, u64)>, start_ns: u64) -> Option<Thread<'_>> {
    cells.sort_by_key(|&(span, stack, _)| (span, &stack.frames));
    let mut samples = Vec::with_capacity(cells.len());
    for of_slice in cells.chunk_by(|a, b| a.0 == b.0) {
        let (span, weights) = (of_slice[0].0, || of_slice.iter().map(|&(.., weight)| weight));
        // Slices of several files may overlap.
        let last_ns = samples.last().map_or(0, |last: &Sample| last.time_ns);
        let mut time_ns = span.start_ns.saturating_sub(start_ns).max(last_ns);
        for (&(_, stack, weight), length_ns) in of_slice.iter().zip(divide(span.length_ns(), sum(weights()), weights()))
        {
            time_ns = time_ns.saturating_add(length_ns);
            samples.push(Sample { stack, time_ns: time_ns.saturating_sub(1).max(last_ns), weight });
        }
    }
    Some(Thread { identity: samples.first()?.stack, samples })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::profile::testing;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn samples_are_in_order_and_lose_no_value(profile in testing::arbitrary()) {
            let measure = profile.measure(None).unwrap();
            let threads = of(&profile, measure).unwrap_or_default();
            prop_assert_eq!(sum(threads.iter().map(Thread::total)), measure.total(&profile));
            prop_assert!(threads.iter().all(|thread| thread.samples.is_sorted_by_key(|sample| sample.time_ns)));
        }
    }
}
