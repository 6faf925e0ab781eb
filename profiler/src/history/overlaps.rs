//! Finding time that was recorded twice, as when two agents watch one cgroup or a file is given twice.

use std::hash::{BuildHasher, Hash};

use crate::clock_time::range;
use crate::profile::time::{Chart, Span};
use crate::profile::{Kind, Profile};

#[derive(Default)]
pub struct Overlaps {
    /// The times in which each value of each process or cgroup was recorded, by a hash of both.
    recorded: foldhash::HashMap<u64, Vec<Span>>,
    /// From the first to the last moment that came again.
    twice: Option<Span>,
}

impl Overlaps {
    /// Hosts that run the same services have the same cgroups, but hardly the same PIDs in them.
    pub fn add_profile(&mut self, profile: &Profile) {
        let covered = profile.covered();
        for column in profile.columns.iter().filter(|column| column.kind == Kind::Sum) {
            for (path, cgroup) in &profile.cgroups {
                cgroup.processes.keys().for_each(|pid| self.add((&column.key, path, pid), &covered));
            }
        }
    }

    pub fn add_chart(&mut self, chart: &Chart) {
        for (path, track) in &chart.tracks {
            track.series.keys().for_each(|&value| self.add((&chart.values[value].key, path), &chart.timeline.covered));
        }
    }

    fn add(&mut self, what: impl Hash, covered: &[Span]) {
        let own = self.recorded.entry(self.recorded.hasher().hash_one(what)).or_default();
        let again = covered.iter().flat_map(|span| span.within(own)).filter(|span| span.length_ns() > 0);
        self.twice = Span::around(&Vec::from_iter(again.chain(self.twice)));
        for &span in covered {
            let touched = own.partition_point(|it| it.end_ns < span.start_ns)
                ..own.partition_point(|it| it.start_ns <= span.end_ns);
            let joined = Span::around(&[&own[touched.clone()], &[span]].concat());
            own.splice(touched, joined);
        }
    }

    pub fn note(&self) -> Option<String> {
        let when = self.twice.map(|span| range(span.start_ns, span.end_ns))?;
        Some(format!("files overlap from {when}; if they are of one host, what both have recorded is counted twice"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_the_same_thing_at_the_same_time_overlaps(captures in prop::collection::vec((0..3u8, 0..40u64, 1..9u64), 0..6)) {
            let mut overlaps = Overlaps::default();
            captures.iter().for_each(|&(what, start, length)| overlaps.add(what, &[Span::new(start, length)]));
            let count = |what, ns| captures.iter().filter(|it| it.0 == what && (it.1..it.1 + it.2).contains(&ns)).count();
            let twice = (0..50).filter(|&ns| (0..3).any(|what| count(what, ns) > 1)).map(|ns| Span::new(ns, 1));
            prop_assert_eq!(overlaps.twice, Span::around(&Vec::from_iter(twice)));
        }
    }
}
