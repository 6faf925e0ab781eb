//! Adding profiles together: across intervals, files and child cgroups.

use std::collections::BTreeMap;

use super::filter::is_within;
use super::{Cgroup, Column, Event, FrameId, Kind, Levels, Profile, Samples, Stack, Status, Sums, Target, add};

impl Profile {
    /// Adds `other`, matching columns and events by key. Takes time in proportion to `other`, unless it brings a new
    /// column or there are levels.
    ///
    /// The duration becomes the time that the two cover: an overlap counts once, and a gap does not count. A profile
    /// records only its start and duration, not its gaps. So the result is exact when profiles are added in the order
    /// of their starts and none overlap after a gap. The same holds for levels. [`time_covered`] and [`Levels`] need neither.
    pub fn merge(&mut self, other: &Profile) {
        let mut levels = Levels::default();
        [&*self, other].into_iter().for_each(|profile| levels.add(profile));
        self.merge_sums(other);
        levels.replace_in(self);
    }

    /// Adds all of `other` but its levels.
    pub fn merge_sums(&mut self, other: &Profile) {
        let columns = self.merge_figures(other);
        self.add_stacks(other, &columns);
    }

    /// Adds the stacks of `other`. `columns` has our index for each of its columns that is wanted.
    pub(super) fn add_stacks(&mut self, other: &Profile, columns: &[Option<usize>]) {
        let mut ids: Vec<Option<FrameId>> = vec![None; other.frames.len()];
        for (stack, sums) in other.stacks.iter().filter(|(_, sums)| sums.has_any_of(columns)) {
            let frames = self.copy_frames(other, stack.frames.iter(), &mut ids);
            self.add_sums(Stack { frames, ..stack.clone() }, sums, columns);
        }
    }

    /// Adds all of `other` but its stacks and its levels, and gives our index for each of its columns that is a sum.
    pub(super) fn merge_figures(&mut self, other: &Profile) -> Vec<Option<usize>> {
        self.merge_time(other);
        self.target.merge(&other.target);
        for event in &other.events {
            match self.events.iter_mut().find(|own| own.key == event.key) {
                Some(own) => own.merge(event),
                None => self.events.push(event.clone()),
            }
        }
        other.notes.iter().for_each(|note| self.note(note.clone()));
        self.samples.merge(&other.samples);
        self.neighbours.extend(other.neighbours.clone());
        for (path, cgroup) in &other.cgroups {
            self.cgroups.entry(path.clone()).or_default().merge_sums(cgroup);
        }
        other
            .columns
            .iter()
            .map(|column| Some(self.merge_column(column)).filter(|_| column.kind == Kind::Sum))
            .collect()
    }

    /// Adds `sums`, whose values are of these `columns`, to the row of `stack`.
    pub(super) fn add_sums(&mut self, stack: Stack, sums: &Sums, columns: &[Option<usize>]) {
        let own = self.sums_mut(stack);
        add(&mut own.samples, sums.samples);
        let wanted = columns.iter().zip(&sums.values).filter_map(|(&column, &value)| Some((column?, value)));
        wanted.for_each(|(column, value)| add(&mut own.values[column], value));
    }

    /// A key whose unit differs between the two profiles, then our unit and that of `other`. Such profiles should not
    /// be added.
    pub fn unit_conflict<'a>(&'a self, other: &'a Profile) -> Option<(&'a str, &'a str, &'a str)> {
        let own: BTreeMap<_, _> = self.units().collect();
        other.units().find_map(|(key, unit)| own.get(key).filter(|&&own| own != unit).map(|&own| (key, own, unit)))
    }

    /// The figures of the cgroup at `path` together with those of all its descendants.
    pub fn subtree(&self, path: &str) -> Cgroup {
        let mut total = Cgroup::default();
        self.cgroups.iter().filter(|(own, _)| is_within(own, path)).for_each(|(_, cgroup)| total.merge(cgroup));
        total.container = self.cgroups.get(path).and_then(|cgroup| cgroup.container.clone());
        total
    }

    fn units(&self) -> impl Iterator<Item = (&str, &str)> {
        let histograms = self.cgroups.values().flat_map(|cgroup| &cgroup.histograms).filter(|(_, h)| h.count > 0);
        let columns = self.columns.iter().map(|column| (&*column.key, &*column.unit));
        histograms.map(|(key, histogram)| (&**key, &*histogram.unit)).chain(columns)
    }

    fn merge_time(&mut self, other: &Profile) {
        let end = |profile: &Profile| profile.start_ns.saturating_add(profile.duration_ns);
        let (first, last) = (self.start_ns.min(other.start_ns), self.start_ns.max(other.start_ns));
        // A start of 0 is unknown, and then nothing is known to overlap.
        let overlap = if first == 0 { 0 } else { end(self).min(end(other)).saturating_sub(last) };
        add(&mut self.duration_ns, other.duration_ns - overlap);
        self.start_ns = if first == 0 { last } else { first };
    }

    fn merge_column(&mut self, column: &Column) -> usize {
        if let Some(index) = self.columns.iter().position(|own| own.key == column.key) {
            self.columns[index].estimate |= column.estimate;
            self.columns[index].min_weight = self.columns[index].min_weight.max(column.min_weight);
            self.columns[index].sample_bytes = self.columns[index].sample_bytes.max(column.sample_bytes);
            add(&mut self.columns[index].samples, column.samples);
            return index;
        }
        self.columns.push(column.clone());
        self.stacks.values_mut().for_each(|sums| sums.values.push(0));
        self.columns.len() - 1
    }
}

/// The time that `spans` cover together, each given by its start and length. An unknown start, 0, overlaps nothing.
pub fn time_covered(mut spans: Vec<(u64, u64)>) -> u64 {
    spans.sort_unstable();
    let mut reached = 0;
    super::sum(spans.into_iter().map(|(start, length)| {
        if start == 0 {
            return length;
        }
        let from = reached.max(start);
        reached = from.max(start.saturating_add(length));
        reached - from
    }))
}

impl Sums {
    /// Whether there is more to this row than values in the columns that are `None`.
    pub(super) fn has_any_of(&self, columns: &[Option<usize>]) -> bool {
        let has =
            |wanted| columns.iter().zip(&self.values).any(|(column, &value)| value > 0 && column.is_some() == wanted);
        self.samples > 0 || has(true) || !has(false)
    }
}

impl Target {
    /// A command that failed in any of the profiles counts as failed.
    fn merge(&mut self, later: &Self) {
        self.is_processes |= later.is_processes;
        self.is_filtered |= later.is_filtered;
        self.has_exited = later.has_exited;
        self.exit_status = self.exit_status.max(later.exit_status);
    }
}

impl Event {
    fn merge(&mut self, other: &Self) {
        if self.status == Status::NotSupported || other.status == Status::Counted {
            self.status = other.status;
        }
        if self.cgroup != other.cgroup {
            self.cgroup = None;
        }
        self.precise_ip = self.precise_ip.min(other.precise_ip);
        self.scaled |= other.scaled;
        add(&mut self.total, other.total);
        add(&mut self.enabled_ns, other.enabled_ns);
        add(&mut self.running_ns, other.running_ns);
        add(&mut self.read, other.read);
        add(&mut self.outside, other.outside);
    }
}

impl Samples {
    fn merge(&mut self, other: &Self) {
        add(&mut self.seen, other.seen);
        add(&mut self.kept, other.kept);
        add(&mut self.skipped, other.skipped);
        add_by_key(&mut self.dropped, &other.dropped);
    }
}

impl Cgroup {
    /// Adds the figures of `other`. Its container, if it has one, replaces ours: a later name is a better one.
    pub fn merge(&mut self, other: &Self) {
        self.merge_sums(other);
        self.merge_levels(other);
    }

    pub(super) fn merge_levels(&mut self, other: &Self) {
        other.open.iter().for_each(|(key, &open)| self.open.entry(key.clone()).or_default().merge(open));
        other.memory.iter().for_each(|memory| self.memory.get_or_insert_default().merge(memory));
    }

    fn merge_sums(&mut self, other: &Self) {
        if other.container.is_some() {
            self.container.clone_from(&other.container);
        }
        self.processes.extend(other.processes.clone());
        add_by_key(&mut self.values, &other.values);
        add_by_key(&mut self.waited_behind, &other.waited_behind);
        add_by_key(&mut self.block_waited_behind, &other.block_waited_behind);
        self.oom_kills.extend(&other.oom_kills);
        for (key, histogram) in &other.histograms {
            self.histograms.entry(key.clone()).or_insert_with(|| histogram.emptied()).merge(histogram);
        }
        if let Some(throttled) = other.throttled_ns {
            add(self.throttled_ns.get_or_insert(0), throttled);
        }
    }
}

fn add_by_key<K: Ord + Clone>(sums: &mut BTreeMap<K, u64>, values: &BTreeMap<K, u64>) {
    values.iter().for_each(|(key, &value)| add(sums.entry(key.clone()).or_default(), value));
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::profile::OpenWaits;
    use crate::profile::testing::{arbitrary, histogram};

    /// Each value above 0, under a key that depends on no order of frames or columns.
    fn figures(profiles: &[&Profile]) -> BTreeMap<String, u64> {
        let mut all = BTreeMap::new();
        for profile in profiles {
            let mut put = |key, value| *all.entry(key).or_default() += value;
            for (stack, sums) in &profile.stacks {
                let frames: Vec<_> = stack.frames.iter().map(|&id| profile.frame(id)).collect();
                let row = format!("{:?}", (&stack.cgroup, stack.pid, &stack.comm, stack.weight_page, frames));
                profile.columns.iter().zip(&sums.values).for_each(|(c, &value)| put(format!("{row} {}", c.key), value));
                put(row, sums.samples);
            }
            for (path, cgroup) in &profile.cgroups {
                cgroup.values.iter().for_each(|(key, &value)| put(format!("{path} {key}"), value));
                cgroup.histograms.iter().for_each(|(key, histogram)| put(format!("{path} {key}"), histogram.sum));
            }
            profile.events.iter().for_each(|event| put(event.key.clone(), event.total));
            put("seen".into(), profile.samples.seen);
        }
        all.retain(|_, value| *value > 0);
        all
    }

    #[test]
    fn time_that_two_profiles_cover_counts_once() {
        let cases = [((100, 10), 20), ((60, 10), 20), ((55, 10), 15), ((52, 3), 10), ((45, 10), 15), ((0, 10), 20)];
        for ((start_ns, duration_ns), expected) in cases {
            let mut profile = Profile { start_ns: 50, duration_ns: 10, ..Profile::default() };
            profile.merge(&Profile { start_ns, duration_ns, ..Profile::default() });
            assert_eq!((profile.start_ns, profile.duration_ns), (if start_ns == 45 { 45 } else { 50 }, expected));
            assert_eq!(time_covered(vec![(50, 10), (start_ns, duration_ns)]), expected);
        }
        assert_eq!(time_covered(vec![(100, 10), (10, 10), (105, 10), (12, 3)]), 25);
    }

    #[test]
    fn the_open_waits_are_those_at_the_end() {
        let profile = |start_ns, count| {
            let mut profile = Profile { start_ns, duration_ns: 10, ..Profile::default() };
            let open = [("offcpu".into(), OpenWaits { count, oldest_ns: 100 * count })].into();
            profile.cgroups.insert("/a".into(), Cgroup { open, ..Cgroup::default() });
            profile
        };
        // Later, earlier, and at the same time on another host.
        for (start_ns, count, oldest_ns) in [(60, 2, 200), (40, 3, 300), (55, 5, 300)] {
            let mut merged = profile(50, 3);
            merged.merge(&profile(start_ns, 2));
            assert_eq!(merged.cgroups["/a"].open["offcpu"], OpenWaits { count, oldest_ns });
        }
    }

    #[test]
    fn a_subtree_holds_descendants_and_no_namesakes() {
        let mut profile = Profile::default();
        for (path, wait) in [("/a", 1), ("/a/b", 20), ("/ab", 300)] {
            profile.add_histogram(path, "runq", [wait]);
        }
        assert_eq!(profile.subtree("a/").histograms["runq"], histogram([1, 20]));
        assert_eq!(profile.subtree("/").histograms["runq"].sum, 321);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn merging_adds_every_figure(first in arbitrary(), second in arbitrary()) {
            let mut merged = Profile::default();
            merged.merge(&first);
            merged.merge(&second);
            prop_assert_eq!(figures(&[&merged]), figures(&[&first, &second]));
            prop_assert!(merged.stacks.values().all(|sums| sums.values.len() == merged.columns.len()));
        }

        #[test]
        fn a_cgroup_and_the_rest_make_the_whole(whole in arbitrary()) {
            let (mut inside, mut outside) = (whole.clone(), whole.clone());
            inside.retain_cgroup("a");
            outside.retain_cgroups(|path| !["/a", "/a/b"].contains(&path));
            prop_assert_eq!(figures(&[&inside, &outside]), figures(&[&whole]));
            prop_assert!(inside.events.iter().all(|event| event.total + event.outside == event.read));
        }
    }
}
