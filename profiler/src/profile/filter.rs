//! Narrowing a profile to some of its cgroups or stacks, so that its totals still add up.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use profiler_common::bucket;

use super::{Cgroup, Container, Frame, Memory, Profile, Samples, Stack, Sums, sum};

/// Whether the cgroup `path` is `ancestor` or lies below it. Slashes around `ancestor` do not matter.
pub fn is_within(path: &str, ancestor: &str) -> bool {
    let ancestor = ancestor.trim_matches('/');
    let rest = path.trim_start_matches('/').strip_prefix(ancestor);
    ancestor.is_empty() || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// `value` * `part` / `whole`, or `value` if `whole` is 0.
fn scaled(value: u64, part: u64, whole: u64) -> u64 {
    (u128::from(value) * u128::from(part)).checked_div(whole.into()).map_or(value, |scaled| scaled as u64)
}

/// How many samples a profile holds, by where they are. Comparing the counts from before and after a filter shows what
/// share of each kind the filter left.
struct Census {
    /// Samples in rows that have a stack, and (`lost`) in `[table full]` rows.
    kept: u64,
    lost: u64,
    /// Timed waits and calls that are counted only in a histogram, because they were below `--min-weight` or no stacks
    /// were asked for.
    without_rows: u64,
    /// For each column, the samples in the rows where its value is not 0.
    by_column: Vec<u64>,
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
        let before = self.census();
        self.remove_other_cgroups(keep);
        self.recount(&before, self.census());
    }

    /// Keeps the rows that `keep` accepts, and makes the totals of cgroups and events theirs. What is measured only for a
    /// whole cgroup, such as a histogram, cannot be divided among rows, and is left out.
    pub fn retain_stacks(&mut self, keep: impl Fn(&Stack) -> bool) {
        let before = self.census();
        self.stacks.retain(|stack, _| keep(stack));
        let mut left = BTreeMap::<Arc<str>, (Sums, BTreeSet<u32>)>::new();
        for (stack, sums) in &self.stacks {
            let (total, pids) = left.entry(stack.cgroup.clone()).or_default();
            total.add(sums);
            pids.insert(stack.pid);
        }
        for (path, (total, pids)) in &left {
            let Some(cgroup) = self.cgroups.get_mut(path) else { continue };
            let Cgroup { container, mut values, mut processes, memory, mut oom_kills, .. } = std::mem::take(cgroup);
            for (key, value) in &mut values {
                *value = self.columns.iter().position(|column| column.key == *key).map_or(0, |it| total.values[it]);
            }
            processes.retain(|pid, _| pids.contains(pid));
            oom_kills.retain(|kill| pids.contains(&kill.pid));
            let memory = memory.map(|Memory { mut processes, .. }| {
                processes.retain(|pid, _| pids.contains(pid));
                Memory { charged: None, processes }
            });
            *cgroup = Cgroup { container, values, processes, memory, oom_kills, ..Cgroup::default() };
        }
        self.remove_other_cgroups(|path| left.contains_key(path));
        self.recount(&before, self.census());
        self.target.is_filtered = true;
    }

    fn remove_other_cgroups(&mut self, keep: impl Fn(&str) -> bool) {
        let gone = self.cgroups.extract_if(.., |own, _| !keep(own));
        let mut known: BTreeMap<_, _> = gone.filter_map(|(path, cgroup)| Some((path, cgroup.container?))).collect();
        known.append(&mut self.neighbours);
        self.name_neighbours(|path| known.get(path).cloned());
        for event in &mut self.events {
            let total = sum(self.cgroups.values().filter_map(|cgroup| cgroup.values.get(&event.key).copied()));
            super::add(&mut event.outside, event.total.saturating_sub(total));
            event.total = total;
        }
        self.stacks.retain(|stack, _| keep(&stack.cgroup));
    }

    /// Keeps the stacks whose samples may weigh `least` or more, and all of every histogram. Stacks know their weight
    /// only to a power of two, so this returns the threshold that really applied, which is at most `least`.
    pub fn retain_heavy(&mut self, least: u64) -> u64 {
        let (page, before) = (bucket::page(least), self.census());
        self.stacks.retain(|stack, _| stack.weight_page.is_some_and(|own| own >= page));
        self.recount(&before, Census { without_rows: 0, ..self.census() });
        let applied = bucket::page_bounds(page).0;
        for column in self.columns.iter_mut().filter(|column| self.events.iter().all(|event| event.key != column.key)) {
            column.min_weight = column.min_weight.max(applied);
        }
        applied
    }

    fn census(&self) -> Census {
        let in_rows = |wanted: &dyn Fn(&Stack, &Sums) -> bool| {
            sum(self.stacks.iter().filter(|(stack, sums)| wanted(stack, sums)).map(|(_, sums)| sums.samples))
        };
        let lost = sum(self.rows_rooted_at(Frame::TABLE_FULL).map(|sums| sums.samples));
        let weighed = sum(self.cgroups.values().flat_map(|cgroup| cgroup.sources()).map(|(_, it)| it.count));
        let by_column = (0..self.columns.len()).map(|column| in_rows(&|_, sums| sums.values[column] > 0));
        Census {
            kept: in_rows(&|_, _| true) - lost,
            lost,
            without_rows: weighed.saturating_sub(in_rows(&|stack, _| stack.weight_page.is_some())),
            by_column: by_column.collect(),
        }
    }

    /// Makes the counts of samples describe what a filter has left.
    fn recount(&mut self, before: &Census, after: Census) {
        // Rows do not record why their samples were dropped, how many were skipped, or which column's source took them.
        // So those counts are scaled by the share of the matching rows that is left.
        for (column, (&before, after)) in self.columns.iter_mut().zip(before.by_column.iter().zip(&after.by_column)) {
            column.samples = scaled(column.samples, *after, before);
        }
        let samples = &mut self.samples;
        let (all_kept, without_rows) =
            (samples.kept, before.without_rows.min(samples.kept.saturating_sub(before.kept)));
        let kept = scaled(all_kept - without_rows, after.kept, before.kept).saturating_add(scaled(
            without_rows,
            after.without_rows,
            before.without_rows,
        ));
        for (reason, count) in &mut samples.dropped {
            let has_rows = reason != Samples::TOO_MANY_SPANS;
            *count = if has_rows { scaled(*count, after.lost, before.lost) } else { scaled(*count, kept, all_kept) };
        }
        samples.dropped.retain(|_, count| *count > 0);
        samples.skipped = scaled(samples.skipped, after.kept, before.kept);
        samples.kept = kept;
        samples.seen = sum(samples.dropped.values().copied()).saturating_add(samples.kept);
    }
}
