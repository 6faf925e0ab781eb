//! Adding profiles together: across intervals, files and child cgroups.

use std::collections::BTreeMap;

use super::filter::is_within;
use super::time::{Span, part};
use super::{Cgroup, Column, Event, FrameId, Kind, Levels, Profile, Samples, Stack, Status, Sums, Target, add};

/// Where the columns and the slices of another profile go, by their indices there.
pub(super) struct Places {
    /// `None` for those that are not wanted.
    pub columns: Vec<Option<usize>>,
    /// Empty if the sum has no slices.
    pub slices: Vec<u32>,
}

impl Profile {
    /// Adds `other`, matching columns and events by key. Takes time in proportion to `other`, unless it brings a new
    /// column or there are levels.
    ///
    /// The duration becomes the time that the two cover: an overlap counts once, and a gap does not count. The sum has slices
    /// only if both have. Its levels are right if profiles are added in the order of their starts; [`Levels`] takes any order.
    pub fn merge(&mut self, other: &Profile) {
        let mut levels = Levels::default();
        [&*self, other].into_iter().for_each(|profile| levels.add(profile));
        self.merge_sums(other);
        levels.replace_in(self);
    }

    /// Adds all of `other` but its levels.
    pub fn merge_sums(&mut self, other: &Profile) {
        let places = self.merge_figures(other);
        self.add_stacks(other, &places);
    }

    pub(super) fn add_stacks(&mut self, other: &Profile, places: &Places) {
        let mut ids: Vec<Option<FrameId>> = vec![None; other.frames.len()];
        for (stack, sums) in other.stacks.iter().filter(|(_, sums)| sums.has_any_of(&places.columns)) {
            let frames = self.copy_frames(other, stack.frames.iter(), &mut ids);
            self.add_sums(Stack { frames, ..stack.clone() }, sums, places);
        }
    }

    /// Adds all of `other` but its stacks and its levels. The places are those of its columns that are sums.
    pub(super) fn merge_figures(&mut self, other: &Profile) -> Places {
        let slices = self.merge_slices(other);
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
            let own = self.cgroups.entry(path.clone()).or_default();
            own.merge_sums(cgroup);
            for (figure, series) in cgroup.by_slice.iter().filter(|_| !slices.is_empty()) {
                own.by_slice
                    .entry(figure.clone())
                    .or_default()
                    .merge(series, |it| Some((slices[it.slice as usize], it.part)));
            }
        }
        let place = |column: &Column| Some(self.merge_column(column)).filter(|_| column.kind == Kind::Sum);
        Places { columns: other.columns.iter().map(place).collect(), slices }
    }

    fn merge_slices(&mut self, other: &Profile) -> Vec<u32> {
        let is_blank = self.start_ns == 0 && self.stacks.is_empty() && self.cgroups.is_empty();
        if other.has_slices() && (self.has_slices() || is_blank) {
            self.coarsen(other.timeline.slice_ns);
            return self.timeline.merge(&other.timeline);
        }
        self.forget_slices();
        Vec::new()
    }

    /// Adds `sums`, which are from another profile, to the row of `stack`.
    pub(super) fn add_sums(&mut self, stack: Stack, sums: &Sums, Places { columns, slices }: &Places) {
        let own = self.sums_mut(stack);
        add(&mut own.samples, sums.samples);
        let wanted = columns.iter().zip(&sums.values).filter_map(|(&column, &value)| Some((column?, value)));
        wanted.for_each(|(column, value)| add(&mut own.values[column], value));
        let own_part = |part: u32| match part.checked_sub(part::column(0)) {
            Some(index) => columns[index as usize].map(part::column),
            None => Some(part),
        };
        own.by_slice.merge(&sums.by_slice, |cell| Some((*slices.get(cell.slice as usize)?, own_part(cell.part)?)));
    }

    /// Its stacks and those of `base` in one profile. After its own columns come the same again with the values of `base`, and then one with
    /// the samples of `base`.
    pub fn beside(&self, base: &Profile) -> Profile {
        let (mut both, count) = (self.clone(), self.columns.len());
        both.forget_slices();
        both.columns.extend(self.columns.iter().cloned().chain([Column::default()]));
        both.stacks.values_mut().for_each(|sums| sums.values.resize(2 * count + 1, 0));
        for (path, cgroup) in &base.cgroups {
            let own = both
                .cgroups
                .entry(path.clone())
                .or_insert_with(|| Cgroup { container: cgroup.container.clone(), ..Cgroup::default() });
            own.processes.extend(cgroup.processes.clone());
        }
        let columns =
            Vec::from_iter(self.columns.iter().map(|own| base.columns.iter().position(|it| it.key == own.key)));
        let mut ids = vec![None; base.frames.len()];
        for (stack, sums) in &base.stacks {
            let frames = both.copy_frames(base, stack.frames.iter(), &mut ids);
            let values =
                columns.iter().map(|column| column.map_or(0, |index| sums.values[index])).chain([sums.samples]);
            let own = &mut both.sums_mut(Stack { frames, ..stack.clone() }).values[count..];
            own.iter_mut().zip(values).for_each(|(own, value)| add(own, value));
        }
        both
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
        let length = |spans: &[Span]| super::sum(spans.iter().map(|span| span.length_ns()));
        let (ours, theirs) = (self.covered(), other.covered());
        let overlap_ns = length(&Vec::from_iter(theirs.iter().flat_map(|span| span.within(&ours))));
        add(&mut self.duration_ns, other.duration_ns.saturating_sub(overlap_ns));
        self.timeline.covered = Span::union([ours, theirs].concat());
        self.start_ns = self.timeline.covered.first().map_or(0, |span| span.start_ns);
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
    pub(super) fn merge(&mut self, other: &Self) {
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
    use crate::profile::testing::{arbitrary, figures, histogram};

    #[test]
    fn time_that_two_profiles_cover_counts_once() {
        let cases = [((100, 10), 20), ((60, 10), 20), ((55, 10), 15), ((52, 3), 10), ((45, 10), 15), ((0, 10), 20)];
        for ((start_ns, duration_ns), expected) in cases {
            let mut profile = Profile { start_ns: 50, duration_ns: 10, ..Profile::default() };
            profile.merge(&Profile { start_ns, duration_ns, ..Profile::default() });
            assert_eq!((profile.start_ns, profile.duration_ns), (if start_ns == 45 { 45 } else { 50 }, expected));
        }
        let mut sum = Profile::default();
        for (start_ns, duration_ns) in [(100, 10), (10, 10), (105, 10), (12, 3)] {
            sum.merge(&Profile { start_ns, duration_ns, ..Profile::default() });
        }
        assert_eq!((sum.duration_ns, sum.covered()), (25, vec![Span::new(10, 10), Span::new(100, 15)]));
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
