//! The sums of one interval, whose stacks are still ids and offsets.

mod drain;
mod running;
mod slices;

use std::sync::Arc;
use std::sync::mpsc::Receiver;

use foldhash::HashMap;
use profiler_common::config::NO_STACKS;
use profiler_common::records::stack;
use profiler_common::tables::TaskName;

use super::files::Pending;
use super::layout::{Layout, StackEnds, Weighed};
use super::plan::{Plan, Tuning};
use super::stacks::{StackSamples, Stacks};
use crate::perf::Counter;
use crate::profile::time::{Figure, Series, part};
use crate::profile::{Cgroup, Column, Frame, Histogram, Profile, Samples, Status, Sums};
use crate::scope::Target;
use crate::scope::cgroup::ancestors;
pub use drain::Drain;
pub use slices::{Slices, Spread};

/// Cgroups in one profile, and the bytes of their paths. Further ones are counted under an ancestor.
const MOST_CGROUPS: usize = 20_000;
const MOST_PATH_BYTES: usize = 8 << 20;
/// What a row takes here and once it is named, besides its values and frames.
const BYTES_PER_ROW: usize = 384;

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
    pub tid: u32,
    pub comm: TaskName,
    pub shown: Shown,
    /// For wall time, the marker that ends its stack.
    pub state: Option<&'static str>,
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
    /// In a capture's last interval, the notes that this work still gives. Otherwise the next drain takes them.
    pub late_notes: Option<Receiver<String>>,
    /// The stacks that the sources which pause have taken, and those at which memory is held.
    pub wait_stacks: u64,
    pub memory_stacks: u64,
    row_bytes: usize,
    path_bytes: usize,
    /// Of its series.
    cells: usize,
    /// The latest time for which anything was entered.
    reached_ns: u64,
    /// By source: the column of its weight.
    weight_columns: Vec<Option<usize>>,
    /// By counter.
    event_columns: Vec<Option<usize>>,
    max_stacks: usize,
    stack_bytes: usize,
}

impl RawInterval {
    pub fn new(layout: &Layout, counters: &[Counter], plan: &Plan) -> Self {
        let mut profile = Profile::default();
        profile.target.is_processes = matches!(plan.target, Target::Command(_) | Target::Processes(_));
        profile.timeline.slice_ns = plan.slice_ns();
        let mut column = |new: Column| {
            profile.columns.iter().position(|column| column.key == new.key).unwrap_or_else(|| {
                profile.columns.push(new);
                profile.columns.len() - 1
            })
        };
        let of_source = |it: &Weighed| Column {
            key: it.key.clone(),
            unit: it.unit.into(),
            estimate: plan.wall && it.state.is_some() || it.is_memory(),
            min_weight: it.threshold,
            kind: it.kind,
            ..Column::default()
        };
        let with_rows = || layout.weights.iter().map(|weighed| weighed.as_ref().filter(|it| it.threshold != NO_STACKS));
        // Reports rank by the first column.
        let is_early = |source, weighed: &Weighed| {
            source < layout.readers.len() || !plan.events_first && !weighed.is_memory() || weighed.state.is_some()
        };
        let early = with_rows().enumerate().filter_map(|(source, weighed)| weighed.filter(|it| is_early(source, it)));
        early.for_each(|weighed| _ = column(of_source(weighed)));
        let mut event_columns = Vec::new();
        for (index, counter) in counters.iter().enumerate() {
            let estimate = layout.readers.iter().any(|reader| reader.samples && reader.counters[1..].contains(&index));
            let (key, unit) = (counter.info.key.clone(), if counter.is_clock() { "ns" } else { "count" }.into());
            let is_supported = counter.info.status != Status::NotSupported;
            event_columns.push(is_supported.then(|| column(Column { key, unit, estimate, ..Column::default() })));
        }
        let weight_columns = with_rows().map(|weighed| weighed.map(|it| column(of_source(it)))).collect();
        profile.events = counters.iter().map(|counter| counter.info.clone()).collect();
        let Tuning { max_stacks, stack_bytes, .. } = plan.tuning;
        Self {
            profile,
            rows: HashMap::default(),
            stacks: Stacks::default(),
            process_names: HashMap::default(),
            stack_ends: layout.stack_ends(),
            files_opened: None,
            late_notes: None,
            wait_stacks: 0,
            memory_stacks: 0,
            row_bytes: 0,
            path_bytes: 0,
            cells: 0,
            reached_ns: 0,
            weight_columns,
            event_columns,
            max_stacks,
            stack_bytes,
        }
    }

    /// An interval is mostly as large as the `last`, and growing a table step by step costs as much as filling it.
    pub fn reserve_like(&mut self, last: &Self) {
        const MOST_ENTRIES: usize = 8192;
        self.rows.reserve(last.rows.len().min(MOST_ENTRIES));
        self.stacks.reserve_like(&last.stacks, MOST_ENTRIES);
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
            Sums::new(0, vec![0; columns])
        })
    }

    /// Adds `samples`, and each of `values` to its column, to the row of `key`.
    fn add(&mut self, key: Key, spread: &Spread, samples: u64, values: impl IntoIterator<Item = (usize, u64)>) {
        let sums = self.sums(key);
        let before = sums.by_slice.cells().len();
        sums.samples += samples;
        spread.count(&mut sums.by_slice, part::SAMPLES, samples);
        for (column, value) in values {
            sums.values[column] = sums.values[column].saturating_add(value);
            spread.add(&mut sums.by_slice, part::column(column), value);
        }
        self.cells += sums.by_slice.cells().len() - before;
    }

    /// Has `change` add to a series of the cgroup at `path`, if there are slices.
    fn trace(&mut self, path: Arc<str>, figure: impl FnOnce() -> Figure, change: impl FnOnce(&mut Series)) {
        if self.profile.timeline.slice_ns > 0 {
            let series = self.cgroup(path).1.by_slice.entry(figure()).or_default();
            let before = series.cells().len();
            change(series);
            self.cells += series.cells().len() - before;
        }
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
