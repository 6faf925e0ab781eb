//! Narrowing a profile to one cgroup, or to its heavy samples, so that its totals still add up.

use std::collections::BTreeMap;

use profiler_common::bucket;

use super::{Container, Frame, Profile, Stack, Sums, sum};

/// Whether the cgroup `path` is `ancestor` or lies below it. Slashes around `ancestor` do not matter.
pub fn is_within(path: &str, ancestor: &str) -> bool {
    let ancestor = ancestor.trim_matches('/');
    let rest = path.trim_start_matches('/').strip_prefix(ancestor);
    ancestor.is_empty() || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// `value` * `part` / `whole`, or `value` where there is no whole to go by.
fn scaled(value: u64, part: u64, whole: u64) -> u64 {
    (u128::from(value) * u128::from(part)).checked_div(whole.into()).map_or(value, |scaled| scaled as u64)
}

impl Profile {
    /// Keeps the cgroup at `path` and its descendants. What the others counted moves to each event's `outside`.
    pub fn retain_cgroup(&mut self, path: &str) {
        self.retain_cgroups(|own| is_within(own, path));
    }

    /// The paths of the cgroups that a user means by `wanted`: a path, with or without the mount point and the slashes
    /// around it, or a container's name or id.
    pub fn find_cgroups(&self, wanted: &str) -> Vec<String> {
        let wanted = wanted.trim();
        let mounts = ["", "/sys/fs/cgroup", "/sys/fs/cgroup/unified", "/sys/fs/cgroup/perf_event"];
        let mut paths = mounts.iter().filter_map(|mount| wanted.strip_prefix(mount));
        if let Some(path) = paths.find(|path| self.cgroups.keys().any(|own| is_within(own, path))) {
            return vec![path.into()];
        }
        let is_meant = |container: &Container| {
            [&container.name, &container.pod, &container.full_name()].iter().any(|name| name.as_deref() == Some(wanted))
                || wanted.len() >= 4 && container.id.as_ref().is_some_and(|id| id.starts_with(wanted))
        };
        let named = self.cgroups.iter().filter(|(_, cgroup)| cgroup.container.as_ref().is_some_and(is_meant));
        named.map(|(path, _)| path.to_string()).collect()
    }

    /// Keeps the cgroups whose paths `keep` accepts.
    pub fn retain_cgroups(&mut self, keep: impl Fn(&str) -> bool) {
        let measured = self.histogram_count();
        let gone = self.cgroups.extract_if(.., |own, _| !keep(own));
        let mut known: BTreeMap<_, _> = gone.filter_map(|(path, cgroup)| Some((path, cgroup.container?))).collect();
        known.append(&mut self.neighbours);
        self.name_neighbours(|path| known.get(path).cloned());
        for event in &mut self.events {
            let total = sum(self.cgroups.values().filter_map(|cgroup| cgroup.values.get(&event.key).copied()));
            super::add(&mut event.outside, event.total.saturating_sub(total));
            event.total = total;
        }
        if self.stacks.is_empty() {
            self.samples.kept = scaled(self.samples.kept, self.histogram_count(), measured);
        }
        self.retain_stacks(|stack| keep(&stack.cgroup));
    }

    /// Keeps the stacks whose samples may weigh `least` or more, and all of every histogram. Stacks know their weight
    /// only to a power of two, so this returns the threshold that really applied, which is at most `least`.
    pub fn retain_heavy(&mut self, least: u64) -> u64 {
        let page = bucket::page(least);
        self.retain_stacks(|stack| stack.weight_page.is_some_and(|own| own >= page));
        bucket::page_bounds(page).0
    }

    fn histogram_count(&self) -> u64 {
        sum(self.cgroups.values().flat_map(|cgroup| cgroup.sources()).map(|(_, histogram)| histogram.count))
    }

    /// The samples in rows that kept their stack, and in rows that lost it.
    fn samples_in_rows(&self) -> (u64, u64) {
        let lost = sum(self.rows_rooted_at(Frame::TABLE_FULL).map(|sums| sums.samples));
        (sum(self.stacks.values().map(|sums| sums.samples)) - lost, lost)
    }

    fn retain_stacks(&mut self, keep: impl Fn(&Stack) -> bool) {
        let samples_with = |profile: &Self, column: usize| {
            let has_value = |sums: &&Sums| sums.values[column] > 0;
            sum(profile.stacks.values().filter(has_value).map(|sums| sums.samples))
        };
        let by_column: Vec<_> = (0..self.columns.len()).map(|column| samples_with(self, column)).collect();
        let (all_kept, all_lost) = self.samples_in_rows();
        self.stacks.retain(|stack, _| keep(stack));
        let (kept, lost) = self.samples_in_rows();

        // Reasons for drops, skips and each column's own samples are not known by row, so they shrink in proportion.
        for (column, before) in by_column.into_iter().enumerate() {
            self.columns[column].samples = scaled(self.columns[column].samples, samples_with(self, column), before);
        }
        let samples = &mut self.samples;
        samples.dropped.values_mut().for_each(|count| *count = scaled(*count, lost, all_lost));
        samples.dropped.retain(|_, count| *count > 0);
        samples.skipped = scaled(samples.skipped, kept, all_kept);
        samples.kept = scaled(samples.kept, kept, all_kept);
        samples.seen = sum(samples.dropped.values().copied()).saturating_add(samples.kept);
    }
}
