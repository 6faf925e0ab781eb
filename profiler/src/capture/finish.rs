//! Closing an interval, with the notes that only the whole of it can give.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::clock::Stretch;
use super::files::Until;
use super::{Capture, RawInterval};
use crate::profile::time::{Figure, Series, part};
use crate::profile::{Cgroup, Container, Resource, Status};
use crate::scope::{Target, process};
use crate::units::amount;

impl Capture {
    pub fn container_of(&mut self, cgroup_path: &str) -> Option<Container> {
        self.containers.of(cgroup_path)
    }

    /// All drains since the last call. Consecutive intervals have no gap and no overlap.
    pub fn take_interval(&mut self) -> RawInterval {
        self.read_throttling();
        self.enter_memory();
        let mut fresh = RawInterval::new(&self.layout, &self.meter.counters.counters, &self.plan);
        fresh.profile.notes.clone_from(&self.notes);
        let mut interval = std::mem::replace(&mut self.interval, fresh);
        self.interval.reserve_like(&interval);
        if let Some(clock) = self.layout.plain_clock().filter(|_| self.plan.wall) {
            interval.divide_running_time(clock);
        }
        let Stretch { span, step_ns } = self.clock.cut();
        interval.close_slices(span, self.plan.slice_ns());
        let profile = &mut interval.profile;
        if step_ns != 0 {
            self.publish_clock();
            profile.shift(step_ns);
            let (way, step) = (if step_ns > 0 { "forward" } else { "back" }, amount(step_ns.unsigned_abs(), "ns"));
            profile.note(format!(
                "the wall clock jumped {way} by {step}, as it was set or after a suspend; times follow it"
            ));
        }
        profile.samples.skipped = self.meter.take_skipped(&self.layout);
        for (path, cgroup) in &mut profile.cgroups {
            cgroup.container = self.containers.of(path);
            for (span, resource) in self.layout.blaming() {
                blame_itself(path, cgroup, &span.source.key, resource);
            }
        }
        profile.name_neighbours(|path| self.containers.of(path));
        self.containers.sweep(self.clock.drained, |path| self.scopes.hierarchy.find(path).is_ok());
        self.explain(&mut interval);
        let until = if interval.stacks.has_unfinished() { Until::WalksAreFinished } else { Until::FilesAreOpen };
        interval.files_opened = self.catalog.files.as_ref().map(|files| files.after_jobs(until));
        interval.stacks.kernel_symbols.clone_from(&self.catalog.kernel_symbols);
        interval
    }

    /// Sets the status of each event, and notes what a reader could not tell from the figures.
    fn explain(&self, interval: &mut RawInterval) {
        let (is_empty, mut notes) = (interval.is_empty(), Vec::new());
        let RawInterval { profile, rows, .. } = interval;
        // Whoever runs a command knows better how it ended.
        if is_empty && !self.scopes.whole_host && !matches!(self.plan.target, Target::Command(_)) {
            profile.target.has_exited = self.scopes.processes(&self.plan.target).into_iter().all(process::has_ended);
        }
        for event in profile.events.iter_mut().filter(|event| event.status == Status::Counted) {
            if event.running_ns == 0 && event.read == 0 && event.total == 0 {
                event.status = Status::NotCounted;
                if event.enabled_ns > 0 {
                    notes.push(format!("{} never got a counter; in a group, :W lets it be split", event.key));
                }
            }
        }
        let scaled: Vec<_> = profile.events.iter().filter(|event| event.scaled).map(|event| &*event.key).collect();
        if !scaled.is_empty() {
            notes.push(format!("counters were multiplexed, so these are scaled estimates: {}", scaled.join(", ")));
        }
        let on_cgroup = self.meter.counters.counters.iter().map(|counter| counter.on_cgroup);
        if profile.events.iter().zip(on_cgroup).any(|(event, on_cgroup)| event.scaled && on_cgroup) {
            notes.push(
                "events had to take turns while on a cgroup, which Linux from 6.2 may mistime; their estimates can \
                 be off severalfold"
                    .into(),
            );
        }
        for (reader, weighed) in self.layout.readers.iter().zip(&self.layout.weights) {
            let Some(key) = weighed.as_ref().map(|weighed| &weighed.key) else { continue };
            if profile.samples.seen > 0 && profile.cgroups.values().all(|cgroup| !cgroup.histograms.contains_key(key)) {
                notes.push(format!(
                    "{} gave no weights; it takes a memory event such as mem-loads",
                    profile.events[reader.counters[0]].key
                ));
                if let Some(column) = profile.columns.iter().position(|column| column.key == *key) {
                    profile.columns.remove(column);
                    rows.values_mut().for_each(|sums| sums.remove_column(column));
                }
            }
        }
        let gone = self.scopes.targets.iter().chain(&self.scopes.of_events).filter(|cgroup| !cgroup.exists());
        notes.extend(gone.take(8).map(|cgroup| format!("the cgroup {} was removed during the capture", cgroup.path)));
        notes.into_iter().for_each(|note| profile.note(note));
    }
}

/// What a cgroup has waited for `resource` behind no other, it has waited behind its own tasks. The waits are those of `source`.
fn blame_itself(path: &Arc<str>, cgroup: &mut Cgroup, source: &str, resource: Resource) {
    let waited = cgroup.histograms.get(source).map_or(0, |waits| waits.sum);
    let rest = waited.saturating_sub(cgroup.behind(resource).values().sum());
    if rest == 0 {
        return;
    }
    *cgroup.behind_mut(resource).entry(path.clone()).or_default() += rest;
    let Some(waits) = cgroup.histogram_series(source) else { return };
    let mut rest = BTreeMap::from_iter(waits.of(part::SUM));
    let others =
        cgroup.by_slice.iter().filter(|(figure, _)| matches!(figure, Figure::Behind(own, _) if *own == resource));
    for (slice, ns) in others.flat_map(|(_, series)| series.of(part::SUM)) {
        rest.entry(slice).and_modify(|rest| *rest = rest.saturating_sub(ns));
    }
    let own: &mut Series = cgroup.by_slice.entry(Figure::Behind(resource, path.clone())).or_default();
    rest.into_iter().for_each(|(slice, ns)| own.add(slice, part::SUM, ns));
}
