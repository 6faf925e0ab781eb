//! Adding one drain's rows, pages and counts to an interval.

use std::sync::Arc;

use profiler_common::config::GROUP_SIZE;
use profiler_common::tables::{Page, Row, RowKey, TaskName, kind};
use profiler_common::{bucket, memory_level};

use super::{BYTES_PER_ROW, Key, RawInterval, Shown, Slices, Spread};
use crate::capture::catalog::Catalog;
use crate::capture::layout::{Layout, Weighed};
use crate::capture::meter::CounterDelta;
use crate::profile::time::{Figure, part};
use crate::profile::{Cgroup, Frame, OpenWaits, Resource};
use crate::scope::patterns::Patterns;

/// Cgroups that one cgroup is shown to have waited behind.
const MOST_HOLDERS: usize = 32;
/// In place of a cgroup's path: there was no room to record which.
const UNKNOWN: &str = "[unknown]";

/// One drain on its way into a [`RawInterval`].
pub struct Drain<'a> {
    pub interval: &'a mut RawInterval,
    pub layout: &'a Layout,
    pub catalog: &'a mut Catalog,
    /// Only these cgroups are the target.
    pub patterns: Option<&'a Patterns>,
    /// By counter: what makes up for the time it was not running.
    pub scales: &'a [f64],
    /// The same for the sources that pause.
    pub wait_scale: u64,
    pub slices: Slices,
}

impl Drain<'_> {
    fn path(&mut self, id: u64) -> Arc<str> {
        self.catalog.cgroup(id).unwrap_or_else(|| {
            self.interval
                .profile
                .note(format!("a kernel table was full, so some values are under the cgroup {UNKNOWN}"));
            UNKNOWN.into()
        })
    }

    fn scaled(&self, counter: usize, value: u64) -> u64 {
        if self.scales[counter] == 1.0 { value } else { (value as f64 * self.scales[counter]).round() as u64 }
    }

    /// What makes up for the pauses of `source`.
    fn scale_of(&self, source: u8) -> u64 {
        if self.layout.pauses(source) { self.wait_scale } else { 1 }
    }

    /// Counts one more wait of `source` that is open in the cgroup `id`.
    pub fn add_open_wait(&mut self, id: u64, source: u8, age_ns: u64) {
        let path = self.path(id);
        if let Some(Some(weighed)) = self.layout.weights.get(usize::from(source))
            && weighed.has_histogram
            && self.patterns.is_none_or(|patterns| patterns.covers(&path))
        {
            self.interval.histogram(path.clone(), &weighed.key, weighed.unit);
            let open = &mut self.interval.cgroup(path).1.open;
            open.entry(weighed.key.clone()).or_default().merge(OpenWaits { count: 1, oldest_ns: age_ns });
        }
    }

    /// `tid` is 0 unless the row is one of a list of threads.
    pub fn add_row(&mut self, row: &Row, tid: u32, spread: &Spread) {
        let (source, scale) = (usize::from(row.key.source), self.scale_of(row.key.source));
        // The samples of a source with a histogram are its count of waits. Those of any other say only how sure its values are.
        let counts_waits = matches!(self.layout.weights.get(source), Some(Some(Weighed { has_histogram: true, .. })));
        let (samples, weight) =
            (row.sums.samples * if counts_waits { scale } else { 1 }, row.sums.weight.saturating_mul(scale));
        let counters = self.layout.readers.get(source).map_or(&[][..], |reader| &reader.counters);
        if samples == 0 && row.sums.weight == 0 && row.sums.values.iter().all(|&value| value == 0) {
            return;
        }
        let path = self.path(row.key.cgroup);
        if self.patterns.is_some_and(|patterns| !patterns.covers(&path)) {
            return counters
                .iter()
                .zip(row.sums.values)
                .for_each(|(&counter, value)| self.interval.profile.events[counter].outside += value);
        }
        if row.key.kind == kind::WAITED {
            let holder = self.catalog.cgroup(row.key.user).unwrap_or_else(|| UNKNOWN.into());
            let mut blaming = self.layout.blaming().filter(|(span, _)| span.number == row.key.source);
            let Some((_, resource)) = blaming.next() else { return };
            return self.add_holder(path, resource, holder, weight, spread);
        }
        if let (kind::UNFINISHED, Some(Some(weighed))) = (row.key.kind, self.layout.weights.get(source)) {
            self.interval.histogram(path.clone(), &weighed.key, weighed.unit).unfinished += samples;
            let figure = || Figure::Histogram(weighed.key.clone());
            return self.interval.trace(path, figure, |series| spread.count(series, part::UNFINISHED, samples));
        }
        let cgroup = self.interval.cgroup(path).0;
        let (key, dropped) = self.key(row, tid, cgroup.clone());
        if key.pid != 0 {
            let names = self.interval.process_names.entry((cgroup.clone(), key.pid, row.key.process));
            // A process can rename itself without end.
            if matches!(names, std::collections::hash_map::Entry::Occupied(_))
                || self.interval.row_bytes < self.interval.stack_bytes
            {
                *names.or_insert_with(|| {
                    self.interval.row_bytes += BYTES_PER_ROW;
                    0
                }) += samples;
            }
        }
        self.interval.wait_stacks += if self.layout.pauses(row.key.source) { row.sums.samples } else { 0 };
        let fates = &mut self.interval.profile.samples;
        match dropped.filter(|_| samples > 0) {
            Some(reason) => *fates.dropped.entry(reason.into()).or_default() += samples,
            None => fates.kept += samples,
        }
        match self.layout.weights.get(source).filter(|_| counters.is_empty()) {
            Some(Some(Weighed { has_histogram: false, .. })) => fates.seen += samples,
            // These spans were counted as seen and kept with their histogram.
            Some(_) => fates.kept = fates.kept.saturating_sub(samples),
            None => {}
        }
        let column = self.interval.weight_columns.get(source).copied().flatten();
        let mut values = [None; 1 + GROUP_SIZE];
        values[0] = column.map(|column| (column, weight));
        for ((&counter, value), place) in counters.iter().zip(row.sums.values).zip(&mut values[1..]) {
            let value = self.scaled(counter, value);
            *place = self.interval.count(counter, &cgroup, value).map(|column| (column, value));
        }
        let values = values.into_iter().flatten();
        values.clone().for_each(|(column, _)| self.interval.profile.columns[column].samples += row.sums.samples);
        self.interval.add(key, spread, samples, values);
    }

    /// The figures of the cgroup `id`, if that is in the target.
    pub fn cgroup(&mut self, id: u64) -> Option<&mut Cgroup> {
        let path = Some(self.path(id)).filter(|path| self.patterns.is_none_or(|patterns| patterns.covers(path)))?;
        Some(self.interval.cgroup(path).1)
    }

    /// Gives the process of `key` the name that it has there, whatever others it has had.
    pub fn name_process(&mut self, key: &RowKey) {
        let path = self.path(key.cgroup);
        let cgroup = self.interval.cgroup(path).0;
        self.interval.process_names.insert((cgroup, key.pid, key.process), u64::MAX);
    }

    /// Adds `bytes` that are held at the stack of `key`, or under a `marker`. The levels of one stack share the row of `first_source`.
    pub fn add_level(&mut self, key: RowKey, first_source: u8, marker: Option<&'static str>, bytes: u64) {
        let Some(&Some(column)) = self.interval.weight_columns.get(usize::from(key.source)) else { return };
        let path = self.path(key.cgroup);
        let cgroup = self.interval.cgroup(path).0;
        let row = Row { key: RowKey { source: first_source, ..key }, ..Row::default() };
        let (key, dropped) = match marker {
            // The limits are for stacks. There are only a few of these rows for each process.
            Some(marker) => {
                let (pid, comm, shown) = (key.pid, key.comm, Shown::Marker(marker));
                (Key { cgroup, pid, tid: 0, comm, shown, state: None, page: None }, None)
            }
            None => self.key(&row, 0, cgroup),
        };
        if let Some(reason) = dropped {
            self.interval.profile.note(format!("some memory is under {}: {reason}", Frame::TABLE_FULL));
        }
        self.interval.memory_stacks += u64::from(marker.is_none());
        self.interval.sums(key).values[column] += bytes;
    }

    /// Where a row's sums go, and why its samples lost their stack if they did.
    fn key(&mut self, row: &Row, tid: u32, cgroup: Arc<str>) -> (Key, Option<&'static str>) {
        let ids = [row.key.user, row.key.kernel];
        let page = row.key.page.checked_sub(1).map(|page| page as u8);
        let state = self.layout.weights.get(usize::from(row.key.source)).and_then(|weighed| weighed.as_ref()?.state);
        let key = |shown| Key { cgroup: cgroup.clone(), pid: row.key.pid, tid, comm: row.key.comm, shown, state, page };
        let cut =
            |marker, reason| (Key { pid: 0, comm: TaskName::default(), ..key(Shown::Marker(marker)) }, Some(reason));
        let key = match row.key.kind {
            kind::STACK if ids != [0, 0] => key(Shown::Stack(ids[0], ids[1], row.key.source)),
            kind::STACK | kind::BARE => key(Shown::Marker("[no stack]")),
            kind::PENDING => key(Shown::Marker(Frame::UNSAMPLED)),
            kind::NO_RELEASE => key(Shown::Marker("[no release]")),
            kind::OUTSIDE_RELEASE => key(Shown::Marker("[outside the target]")),
            kind::RING_FULL => return cut(Frame::TABLE_FULL, "ring full"),
            kind::NESTED => return cut(Frame::TABLE_FULL, "nested too deeply"),
            _ => return cut(Frame::TABLE_FULL, "table full"),
        };
        if self.interval.rows.contains_key(&key) {
            // Looking its halves up keeps the catalog from forgetting them.
            ids.into_iter().for_each(|id| _ = self.catalog.stack(id));
            return (key, None);
        }
        if let Some(reason) = self.interval.limit_reached() {
            return cut(if row.key.kind == kind::PENDING { Frame::UNSAMPLED } else { Frame::TABLE_FULL }, reason);
        }
        for id in ids.into_iter().filter(|&id| id != 0 && row.key.kind == kind::STACK) {
            let Some(half) = self.catalog.stack(id) else { return cut(Frame::TABLE_FULL, "stack forgotten") };
            self.interval.stacks.add(id, half);
        }
        (key, None)
    }

    pub fn add_page(&mut self, page: &Page) {
        let source = usize::from(page.source);
        let Some(Some(weighed)) = self.layout.weights.get(source) else { return };
        let scaled = |value: u64| value.saturating_mul(self.scale_of(page.source));
        let page = Page { counts: page.counts.map(scaled), sum: scaled(page.sum), idle: scaled(page.idle), ..*page };
        let first = u16::from(page.page) * bucket::PER_PAGE as u16;
        let count: u64 = page.counts.iter().sum();
        if source >= self.layout.readers.len() {
            self.interval.profile.samples.seen += count;
            self.interval.profile.samples.kept += count;
        }
        let path = self.path(page.cgroup);
        let (spread, counts) =
            (self.slices.at(page.slice_ns), (first..).zip(page.counts).filter(|&(_, count)| count > 0));
        let level = memory_level::describe(page.level)
            .map(|(name, remote)| format!("{}/{}{name}", weighed.key, if remote { "remote-" } else { "" }));
        for key in std::iter::once(&weighed.key).chain(&level) {
            let histogram = self.interval.histogram(path.clone(), key, weighed.unit);
            histogram.count += count;
            histogram.sum = histogram.sum.saturating_add(page.sum);
            (histogram.min, histogram.max) = (histogram.min.min(!page.not_min), histogram.max.max(page.max));
            counts.clone().for_each(|(index, count)| *histogram.buckets.entry(index).or_default() += count);
            let buckets = counts.clone().map(|(index, count)| (part::bucket(index), count));
            let parts =
                buckets.chain([(part::SUM, page.sum), (part::HIGHEST, page.max), (part::NOT_LOWEST, page.not_min)]);
            let figure = || Figure::Histogram(key.clone());
            self.interval
                .trace(path.clone(), figure, |series| parts.for_each(|(part, it)| spread.count(series, part, it)));
        }
        if page.idle > 0 {
            self.add_holder(path, Resource::Cpu, "[idle]".into(), page.idle, &spread);
        }
    }

    /// Adds to the time that the cgroup at `path` waited behind `holder`. Past the limit, the least holders lose their names.
    fn add_holder(&mut self, path: Arc<str>, resource: Resource, holder: Arc<str>, ns: u64, spread: &Spread) {
        let figure = |holder: &Arc<str>| Figure::Behind(resource, holder.clone());
        self.interval.trace(path.clone(), || figure(&holder), |series| spread.count(series, part::SUM, ns));
        let cgroup = self.interval.cgroup(path).1;
        *cgroup.behind_mut(resource).entry(holder).or_default() += ns;
        if cgroup.behind(resource).len() <= 2 * MOST_HOLDERS {
            return;
        }
        let mut holders = Vec::from_iter(cgroup.behind(resource).clone());
        holders.sort_unstable_by_key(|&(_, ns)| std::cmp::Reverse(ns));
        for (holder, _) in holders.split_off(MOST_HOLDERS) {
            let ns = cgroup.behind_mut(resource).remove(&holder).unwrap_or(0);
            *cgroup.behind_mut(resource).entry(UNKNOWN.into()).or_default() += ns;
            if let Some(series) = cgroup.by_slice.remove(&figure(&holder)) {
                cgroup
                    .by_slice
                    .entry(figure(&UNKNOWN.into()))
                    .or_default()
                    .merge(&series, |it| Some((it.slice, it.part)));
            }
        }
    }

    /// Adds what `read(2)` said of a counter. What no program charged goes to the cgroup at `owner`.
    pub fn add_delta(&mut self, counter: usize, delta: &CounterDelta, owner: &str) {
        let event = &mut self.interval.profile.events[counter];
        event.read += delta.reading.value;
        event.outside += delta.outside;
        event.enabled_ns += delta.reading.enabled_ns;
        event.running_ns += delta.reading.running_ns;
        event.scaled |= self.scales[counter] != 1.0;
        if delta.uncharged > 0 {
            let (cgroup, value) = (self.interval.cgroup(owner.into()).0, self.scaled(counter, delta.uncharged));
            if let Some(column) = self.interval.count(counter, &cgroup, value) {
                let key = Key {
                    cgroup,
                    pid: 0,
                    tid: 0,
                    comm: TaskName::default(),
                    shown: Shown::Marker(Frame::UNSAMPLED),
                    state: None,
                    page: None,
                };
                self.interval.add(key, &self.slices.since_last_drain(), 0, [(column, value)]);
            }
        }
    }
}
