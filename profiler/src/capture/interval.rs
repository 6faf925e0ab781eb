//! The sums of one interval, whose stacks are still ids and offsets, and adding each drain to them.

use std::sync::Arc;

use foldhash::HashMap;
use profiler_common::records::stack;
use profiler_common::tables::{Page, Row, TaskName, kind};
use profiler_common::{bucket, memory_level};

use super::catalog::Catalog;
use super::files::Pending;
use super::layout::{Layout, StackEnds};
use super::meter::CounterDelta;
use super::plan::{Plan, Tuning};
use super::stacks::{StackSamples, Stacks};
use crate::perf::Counter;
use crate::profile::{Cgroup, Column, Frame, Histogram, Profile, Samples, Status, Sums};
use crate::scope::Target;
use crate::scope::cgroup::ancestors;
use crate::scope::patterns::Patterns;

/// Cgroups in one profile, and the bytes of their paths. Further ones are counted under an ancestor.
const MOST_CGROUPS: usize = 20_000;
const MOST_PATH_BYTES: usize = 8 << 20;
/// What a row takes here and once it is named, besides its values and frames.
const BYTES_PER_ROW: usize = 320;
/// Cgroups that one cgroup is shown to have waited behind.
const MOST_HOLDERS: usize = 32;
/// In place of a cgroup's path: there was no room to record which.
const UNKNOWN: &str = "[unknown]";

/// What a row shows for its stack.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Shown {
    /// The ids of the user and kernel halves, and the source.
    Stack(u64, u64, u8),
    Marker(&'static str),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key {
    pub cgroup: Arc<str>,
    pub pid: u32,
    pub comm: TaskName,
    pub shown: Shown,
    pub page: Option<u8>,
}

/// A stretch of a capture whose stacks have no names yet. It keeps their files open.
pub struct RawInterval {
    /// All but its stacks.
    pub profile: Profile,
    pub rows: HashMap<Key, Sums>,
    pub stacks: Stacks,
    /// Samples by cgroup, PID and the name that the process had. An exec changes that name.
    pub process_names: HashMap<(Arc<str>, u32, TaskName), u64>,
    /// By source.
    pub stack_ends: Vec<StackEnds>,
    /// Done once the files that its stacks met are open, and all unfinished walks are finished.
    pub files_opened: Option<Pending>,
    row_bytes: usize,
    path_bytes: usize,
    /// By source: the column of its weight.
    weight_columns: Vec<Option<usize>>,
    /// By counter.
    event_columns: Vec<Option<usize>>,
    max_stacks: usize,
    stack_bytes: usize,
}

/// One drain on its way into a [`RawInterval`].
pub struct Drain<'a> {
    pub interval: &'a mut RawInterval,
    pub layout: &'a Layout,
    pub catalog: &'a mut Catalog,
    /// Only these cgroups are the target.
    pub patterns: Option<&'a Patterns>,
    /// By counter: what makes up for the time it was not running.
    pub scales: &'a [f64],
}

impl RawInterval {
    pub fn new(layout: &Layout, counters: &[Counter], plan: &Plan) -> Self {
        let mut profile = Profile::default();
        profile.target.is_processes = matches!(plan.target, Target::Command(_) | Target::Processes(_));
        let mut column = |key: &str, unit: &str, estimate: bool, min_weight: u64| {
            profile.columns.iter().position(|column| column.key == key).unwrap_or_else(|| {
                profile.columns.push(Column { key: key.into(), unit: unit.into(), estimate, samples: 0, min_weight });
                profile.columns.len() - 1
            })
        };
        let mut weight_columns = Vec::new();
        for (source, weighed) in layout.weights.iter().enumerate() {
            let has_rows = source < layout.readers.len() || plan.span_stacks;
            weight_columns.push(
                weighed
                    .as_ref()
                    .filter(|_| has_rows)
                    .map(|weighed| column(&weighed.key, weighed.unit, false, weighed.threshold)),
            );
        }
        let mut event_columns = Vec::new();
        for (index, counter) in counters.iter().enumerate() {
            let is_member = layout.readers.iter().any(|reader| reader.samples && reader.counters[1..].contains(&index));
            let unit = if counter.is_clock() { "ns" } else { "count" };
            event_columns.push(
                (counter.info.status != Status::NotSupported).then(|| column(&counter.info.key, unit, is_member, 0)),
            );
        }
        profile.events = counters.iter().map(|counter| counter.info.clone()).collect();
        let Tuning { max_stacks, stack_bytes, .. } = plan.tuning;
        Self {
            profile,
            rows: HashMap::default(),
            stacks: Stacks::default(),
            process_names: HashMap::default(),
            stack_ends: layout.stack_ends(),
            files_opened: None,
            row_bytes: 0,
            path_bytes: 0,
            weight_columns,
            event_columns,
            max_stacks,
            stack_bytes,
        }
    }

    /// All but the stacks.
    pub fn figures(&self) -> &Profile {
        &self.profile
    }

    /// The samples in its rows.
    pub fn samples(&self) -> u64 {
        self.rows.values().map(|sums| sums.samples).sum()
    }

    pub fn stack_samples(&self) -> StackSamples {
        let mut samples = StackSamples::default();
        for (key, sums) in &self.rows {
            if let Shown::Stack(user, ..) = key.shown {
                let is_truncated = self.stacks.halves.get(&user).is_some_and(|half| half.flags & stack::WHOLE == 0);
                *(if is_truncated { &mut samples.truncated } else { &mut samples.whole }) += sums.samples;
            }
        }
        samples
    }

    /// Whether nothing was sampled or timed.
    pub fn is_empty(&self) -> bool {
        let is_sampled = |(key, sums): (&Key, &Sums)| {
            sums.samples > 0 || key.shown != Shown::Marker(Frame::UNSAMPLED) && sums.values.iter().any(|&sum| sum > 0)
        };
        self.profile.why_empty().is_some() && !self.rows.iter().any(is_sampled)
    }

    /// About what the rows and their stacks take, here and once they are named.
    pub fn bytes(&self) -> usize {
        self.row_bytes + self.stacks.bytes
    }

    /// Why there is no room for another row, if there is none.
    fn limit_reached(&self) -> Option<&'static str> {
        let by_count = (self.rows.len() >= self.max_stacks).then_some("over --max-stacks");
        by_count.or((self.bytes() >= self.stack_bytes).then_some(Samples::OVER_MEMORY))
    }

    fn histogram(&mut self, path: Arc<str>, key: &str, unit: &str) -> &mut Histogram {
        let histograms = &mut self.cgroup(path).1.histograms;
        histograms.entry(key.into()).or_insert_with(|| Histogram {
            unit: unit.into(),
            min: u64::MAX,
            ..Histogram::default()
        })
    }

    /// The figures of the cgroup at `path`, and the path that they are kept under.
    fn cgroup(&mut self, mut path: Arc<str>) -> (Arc<str>, &mut Cgroup) {
        let cgroups = &self.profile.cgroups;
        // In twentieths of whichever limit is nearer. One more is kept for parents.
        let used = usize::max(20 * cgroups.len() / MOST_CGROUPS, 20 * self.path_bytes / MOST_PATH_BYTES);
        if used >= 20 && !cgroups.contains_key(&path) {
            let parent = ancestors(&path).nth(1).unwrap_or("/");
            let nearest = ancestors(parent).find(|path| cgroups.contains_key(*path)).unwrap_or("/");
            path = if used < 21 { parent } else { nearest }.into();
            self.profile.note(format!(
                "there were over {MOST_CGROUPS} cgroups, or over {} MiB of their paths; further ones are counted under an \
                 ancestor",
                MOST_PATH_BYTES >> 20
            ));
        }
        let cgroup = self.profile.cgroups.entry(path.clone()).or_insert_with(|| {
            self.path_bytes += path.len();
            Cgroup::default()
        });
        (path, cgroup)
    }

    fn sums(&mut self, key: Key) -> &mut Sums {
        let columns = self.profile.columns.len();
        self.rows.entry(key).or_insert_with_key(|key| {
            let ids = if let Shown::Stack(user, kernel, _) = key.shown { [user, kernel] } else { [0, 0] };
            let halves = ids.iter().filter_map(|id| self.stacks.halves.get(id));
            self.row_bytes +=
                BYTES_PER_ROW + 8 * columns + halves.map(|half| size_of_val(&*half.frames)).sum::<usize>();
            Sums { samples: 0, values: vec![0; columns] }
        })
    }

    /// Adds a count of `counter` to the event's total and its cgroup's, and gives the column for it.
    fn count(&mut self, counter: usize, cgroup: &str, value: u64) -> Option<usize> {
        let event = &mut self.profile.events[counter];
        event.total += value;
        let values = &mut self.profile.cgroups.get_mut(cgroup)?.values;
        match values.get_mut(&event.key) {
            Some(total) => *total += value,
            None => _ = values.insert(event.key.clone(), value),
        }
        self.event_columns[counter]
    }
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

    pub fn add_row(&mut self, row: &Row) {
        let (source, samples) = (usize::from(row.key.source), row.sums.samples);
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
            return add_holder(self.interval.cgroup(path).1, holder, row.sums.weight);
        }
        if let (kind::UNFINISHED, Some(Some(weighed))) = (row.key.kind, self.layout.weights.get(source)) {
            self.interval.histogram(path, &weighed.key, weighed.unit).unfinished += samples;
            return;
        }
        let cgroup = self.interval.cgroup(path).0;
        let (key, dropped) = self.key(row, cgroup.clone());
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
        let fates = &mut self.interval.profile.samples;
        match dropped.filter(|_| samples > 0) {
            Some(reason) => *fates.dropped.entry(reason.into()).or_default() += samples,
            None => fates.kept += samples,
        }
        // Spans were counted as seen and kept with their histogram.
        if counters.is_empty() {
            fates.kept = fates.kept.saturating_sub(samples);
        }
        let weight =
            self.interval.weight_columns.get(source).copied().flatten().map(|column| (column, row.sums.weight));
        let mut values = Vec::from_iter(weight);
        for (&counter, value) in counters.iter().zip(row.sums.values) {
            let value = self.scaled(counter, value);
            values.extend(self.interval.count(counter, &cgroup, value).map(|column| (column, value)));
        }
        values.iter().for_each(|&(column, _)| self.interval.profile.columns[column].samples += samples);
        let sums = self.interval.sums(key);
        sums.samples += samples;
        values.into_iter().for_each(|(column, value)| sums.values[column] = sums.values[column].saturating_add(value));
    }

    /// Where a row's sums go, and why its samples lost their stack if they did.
    fn key(&mut self, row: &Row, cgroup: Arc<str>) -> (Key, Option<&'static str>) {
        let ids = [row.key.user, row.key.kernel];
        let page = row.key.page.checked_sub(1).map(|page| page as u8);
        let key = |shown| Key { cgroup: cgroup.clone(), pid: row.key.pid, comm: row.key.comm, shown, page };
        let cut =
            |marker, reason| (Key { pid: 0, comm: TaskName::default(), ..key(Shown::Marker(marker)) }, Some(reason));
        let key = match row.key.kind {
            kind::STACK if ids != [0, 0] => key(Shown::Stack(ids[0], ids[1], row.key.source)),
            kind::STACK | kind::BARE => key(Shown::Marker("[no stack]")),
            kind::PENDING => key(Shown::Marker(Frame::UNSAMPLED)),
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
        let first = u16::from(page.page) * bucket::PER_PAGE as u16;
        let count: u64 = page.counts.iter().sum();
        if source >= self.layout.readers.len() {
            self.interval.profile.samples.seen += count;
            self.interval.profile.samples.kept += count;
        }
        let path = self.path(page.cgroup);
        let level = memory_level::describe(page.level)
            .map(|(name, remote)| format!("{}/{}{name}", weighed.key, if remote { "remote-" } else { "" }));
        for key in std::iter::once(&weighed.key).chain(&level) {
            let histogram = self.interval.histogram(path.clone(), key, weighed.unit);
            histogram.count += count;
            histogram.sum = histogram.sum.saturating_add(page.sum);
            (histogram.min, histogram.max) = (histogram.min.min(!page.not_min), histogram.max.max(page.max));
            for (index, count) in (first..).zip(page.counts).filter(|&(_, count)| count > 0) {
                *histogram.buckets.entry(index).or_default() += count;
            }
        }
        if page.idle > 0 {
            add_holder(self.interval.cgroup(path).1, "[idle]".into(), page.idle);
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
                    comm: TaskName::default(),
                    shown: Shown::Marker(Frame::UNSAMPLED),
                    page: None,
                };
                self.interval.sums(key).values[column] += value;
            }
        }
    }
}

/// Adds to the time that `cgroup` waited behind `holder`. Past the limit, the least holders lose their names.
fn add_holder(cgroup: &mut Cgroup, holder: Arc<str>, ns: u64) {
    let behind = &mut cgroup.waited_behind;
    *behind.entry(holder).or_default() += ns;
    if behind.len() > 2 * MOST_HOLDERS {
        let mut holders: Vec<_> = std::mem::take(behind).into_iter().collect();
        holders.sort_unstable_by_key(|&(_, ns)| std::cmp::Reverse(ns));
        let rest: u64 = holders.drain(MOST_HOLDERS..).map(|(_, ns)| ns).sum();
        behind.extend(holders);
        *behind.entry(UNKNOWN.into()).or_default() += rest;
    }
}
