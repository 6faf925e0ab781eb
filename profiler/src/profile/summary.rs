//! What reports say about a profile as a whole: the value to rank by, ratios, how far to trust it, and whose it is.

use std::collections::BTreeMap;

use serde::Serialize;

use super::time::part;
use super::{Cgroup, Container, Frame, FrameId, Histogram, Kind, Profile, Stack, Status, Sums, add, rest, sum};

/// The value that a report ranks and sizes by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    Samples,
    /// An index into [`Profile::columns`].
    Column(usize),
}

impl Measure {
    pub fn of(self, sums: &Sums) -> u64 {
        match self {
            Self::Samples => sums.samples,
            Self::Column(index) => sums.values[index],
        }
    }

    /// Its part in the series of a row.
    pub fn part(self) -> u32 {
        if let Self::Column(index) = self { part::column(index) } else { part::SAMPLES }
    }

    /// Its sum over all stacks.
    pub fn total(self, profile: &Profile) -> u64 {
        sum(profile.stacks.values().map(|sums| self.of(sums)))
    }

    pub fn is_estimate(self, profile: &Profile) -> bool {
        self.why_estimate(profile).is_some()
    }

    /// Why its split among stacks is an estimate, if it is one.
    pub fn why_estimate(self, profile: &Profile) -> Option<&'static str> {
        let Self::Column(index) = self else { return None };
        let column = &profile.columns[index];
        match profile.event(&column.key) {
            Some(event) if event.scaled => Some("its counter ran for only part of the time, and is scaled up"),
            _ if !column.estimate => None,
            Some(_) => Some("it was read at another event's samples"),
            None if column.is_memory() => Some("it is scaled up from a sample of the bytes"),
            None => Some("its total is exact, and samples divide that among stacks"),
        }
    }

    pub fn key(self, profile: &Profile) -> &str {
        match self {
            Self::Samples => "samples",
            Self::Column(index) => &profile.columns[index].key,
        }
    }

    pub fn unit(self, profile: &Profile) -> &str {
        match self {
            Self::Samples => "count",
            Self::Column(index) => &profile.columns[index].unit,
        }
    }
}

/// One column divided by another, such as instructions per cycle.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Ratio {
    pub name: &'static str,
    pub numerator: usize,
    pub denominator: usize,
    /// It reads best as a percentage.
    pub percent: bool,
}

/// Name, numerator, the names that the denominator goes by, and whether it is a percentage.
const RATIOS: &[(&str, &str, &[&str], bool)] = &[
    ("IPC", "instructions", &["cycles", "cpu-cycles"], false),
    ("cache miss", "cache-misses", &["cache-references"], true),
    ("branch miss", "branch-misses", &["branches", "branch-instructions"], true),
    ("L1d miss", "L1-dcache-load-misses", &["L1-dcache-loads"], true),
    ("L1i miss", "L1-icache-load-misses", &["L1-icache-loads"], true),
    ("LLC miss", "LLC-load-misses", &["LLC-loads"], true),
    ("dTLB miss", "dTLB-load-misses", &["dTLB-loads"], true),
    ("iTLB miss", "iTLB-load-misses", &["iTLB-loads"], true),
];

impl Ratio {
    /// The ratio for one row of values, unless its denominator is 0.
    pub fn of(&self, values: &[u64]) -> Option<f64> {
        (values[self.denominator] > 0).then(|| values[self.numerator] as f64 / values[self.denominator] as f64)
    }
}

/// The shares of samples, from 0 to 1, that say less than they should.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Quality {
    /// Of those seen: the stack was lost.
    pub dropped: f64,
    /// Of those with a stack: it does not reach its root.
    pub truncated: f64,
    /// Of those with a stack: its leaf has no name.
    pub unnamed: f64,
}

/// The ways in which one row can say less than it should.
pub struct Flaws {
    pub has_no_stack: bool,
    pub is_truncated: bool,
    pub is_unnamed: bool,
}

impl Profile {
    /// The column called `key` in any letter case, or `samples`. With no key, the first column that was counted.
    pub fn measure(&self, key: Option<&str>) -> Option<Measure> {
        let column = |fits: &dyn Fn(&str) -> bool| self.columns.iter().position(|c| fits(&c.key)).map(Measure::Column);
        let Some(key) = key.map(str::trim) else {
            return column(&|own| self.status(own) == Status::Counted).or(Some(Measure::Samples));
        };
        column(&|own| own == key)
            .or_else(|| column(&|own| own.eq_ignore_ascii_case(key)))
            .or_else(|| key.eq_ignore_ascii_case("samples").then_some(Measure::Samples))
    }

    /// Whether the figures under `key` mean anything. Those that come from no event always do.
    pub fn status(&self, key: &str) -> Status {
        self.event(key).map_or(Status::Counted, |event| event.status)
    }

    /// The ratios that the counted columns allow. Both sides must have counted the same thing: same modifiers for
    /// user and kernel, same cgroup.
    pub fn ratios(&self) -> Vec<Ratio> {
        let named = |names: &[&str]| {
            let events = self.columns.iter().enumerate().filter_map(|(i, column)| Some((i, self.event(&column.key)?)));
            let fits = |name: &str| names.iter().any(|own| own.eq_ignore_ascii_case(name));
            events.filter(|(_, event)| event.status == Status::Counted && fits(&event.name)).collect::<Vec<_>>()
        };
        let levels = |modifiers: &str| ['u', 'k', 'h'].map(|level| modifiers.contains(level));
        let ratio = |&(name, above, below, percent): &(&'static str, &str, &[&str], bool)| {
            let below = named(below);
            let pairs = named(&[above]).into_iter().flat_map(|above| below.iter().map(move |&below| (above, below)));
            let alike =
                pairs.filter(|((_, a), (_, b))| a.cgroup == b.cgroup && levels(&a.modifiers) == levels(&b.modifiers));
            let ((numerator, _), (denominator, _)) = alike.min_by_key(|((_, a), (_, b))| a.group != b.group)?;
            Some(Ratio { name, numerator, denominator, percent })
        };
        RATIOS.iter().filter_map(ratio).collect()
    }

    /// Whether the profile holds only latency sources and no events. Its stacks then say where code waited, not where
    /// it ran.
    pub fn is_latency(&self) -> bool {
        // A filter leaves out the histograms, but the stacks keep their weights.
        let had_histograms = self.target.is_filtered && self.stacks.keys().any(|stack| stack.weight_page.is_some());
        self.events.is_empty() && (had_histograms || self.cgroups.values().any(|cgroup| !cgroup.histograms.is_empty()))
    }

    /// Whether it is a list of threads, as `profiler threads` makes.
    pub fn is_of_threads(&self) -> bool {
        self.stacks.keys().any(|stack| stack.tid != 0)
    }

    /// For wall time, the index in [`Frame::STATES`] of the state that `stack` ends in.
    pub fn state(&self, stack: &Stack) -> Option<usize> {
        let leaf = self.frame(*stack.frames.last()?);
        Frame::STATES.iter().position(|state| leaf.is_marker(state))
    }

    pub fn without_state<'a>(&self, stack: &'a Stack) -> &'a [FrameId] {
        &stack.frames[..stack.frames.len() - usize::from(self.state(stack).is_some())]
    }

    /// The samples in a row. Those of memory that is held come and go, so they are not counted, but follow from its bytes.
    /// Beside an event they are left out, since the shares are then about that.
    fn samples_in(&self, sums: &Sums) -> u64 {
        if !self.events.is_empty() {
            return sums.samples;
        }
        let held =
            self.columns.iter().zip(&sums.values).filter(|(column, _)| column.is_memory() && column.kind != Kind::Sum);
        held.map(|(column, bytes)| bytes.div_ceil(column.sample_bytes)).fold(sums.samples, u64::max)
    }

    pub fn flaws(&self, stack: &Stack) -> Flaws {
        let is_rooted_at = |marker| stack.frames.first().is_some_and(|&root| self.frame(root).is_marker(marker));
        // Of memory, it is not the leaf that is of interest.
        let is_of_memory = self.events.is_empty() && self.columns.iter().any(|column| column.is_memory());
        Flaws {
            has_no_stack: rest::ALL.into_iter().chain([Frame::TABLE_FULL]).any(is_rooted_at),
            is_truncated: is_rooted_at(Frame::TRUNCATED),
            is_unnamed: self.without_state(stack).last().is_some_and(|&leaf| self.frame(leaf).symbols.is_empty())
                && !(is_of_memory && self.askers(stack).next().is_some()),
        }
    }

    pub fn quality(&self) -> Quality {
        let [mut with_stack, mut truncated, mut unnamed] = [0; 3];
        for (stack, sums) in &self.stacks {
            let (flaws, samples) = (self.flaws(stack), self.samples_in(sums));
            add(&mut with_stack, samples * u64::from(!flaws.has_no_stack));
            add(&mut truncated, samples * u64::from(flaws.is_truncated));
            add(&mut unnamed, samples * u64::from(flaws.is_unnamed));
        }
        let share = |part: u64, whole: u64| if whole == 0 { 0.0 } else { part as f64 / whole as f64 };
        Quality {
            dropped: share(sum(self.samples.dropped.values().copied()), self.samples.seen),
            truncated: share(truncated, with_stack),
            unnamed: share(unnamed, with_stack),
        }
    }

    pub(super) fn rows_rooted_at(&self, marker: &str) -> impl Iterator<Item = &Sums> {
        let rooted = move |stack: &Stack| stack.frames.first().is_some_and(|&root| self.frame(root).is_marker(marker));
        self.stacks.iter().filter(move |(stack, _)| rooted(stack)).map(|(_, sums)| sums)
    }

    /// Why the profile holds no samples, if it holds none.
    pub fn why_empty(&self) -> Option<&'static str> {
        let mut histograms = self.cgroups.values().flat_map(|cgroup| cgroup.histograms.values());
        let sampled = |(stack, sums): (&Stack, &Sums)| {
            let unsampled = stack.frames.first().is_some_and(|&root| self.frame(root).is_marker(Frame::UNSAMPLED));
            sums.samples > 0 || !unsampled && sums.values.iter().any(|&value| value > 0)
        };
        if histograms.any(|histogram| histogram.count > 0 || histogram.unfinished > 0)
            || self.cgroups.values().any(|cgroup| !cgroup.open.is_empty())
            || self.stacks.iter().any(sampled)
            || self.target.is_filtered && !self.stacks.is_empty()
        {
            return None;
        }
        let all = |status| self.events.iter().all(|event| event.status == status);
        Some(if self.target.is_filtered {
            "no stack passes the filters"
        } else if self.samples.seen > self.samples.kept {
            "every sample was dropped"
        } else if self.target.has_failed() {
            "the command failed before it had any"
        } else if self.target.exit_status.is_some()
            && !self.events.is_empty()
            && self.events.iter().all(|event| event.total == 0)
        {
            "the command has exited, and was too brief or too idle for a sample; run it for longer, raise -F or lower -c"
        } else if self.target.has_exited && self.events.iter().all(|event| event.total == 0) {
            "the target has exited, or has no process; nothing that was measured happened before that"
        } else if self.events.is_empty() && self.columns.iter().any(|column| column.is_memory()) {
            "the target had no process during the capture"
        } else if self.events.is_empty() {
            "nothing that was measured happened in the target during the capture"
        } else if all(Status::NotSupported) {
            "this machine supports none of the events; `profiler list` shows those that it does"
        } else if self.events.iter().all(|event| event.status != Status::Counted) {
            "nothing was counted: the target did not run, or others held every hardware counter"
        } else if self.events.iter().all(|event| event.total == 0) {
            "the target was idle, too brief, or caused no such event; capture longer, or under load"
        } else {
            "the target ran for less than one sampling period; capture longer, raise -F or lower -c"
        })
    }

    /// The sums of each cgroup. Values come from the cgroup's own totals and histograms where it has them, so they
    /// include what has no stack, such as waits below `--min-weight`.
    pub fn sums_by_cgroup(&self) -> BTreeMap<&str, Sums> {
        let zero = || Sums::new(0, vec![0; self.columns.len()]);
        let mut all: BTreeMap<&str, Sums> = BTreeMap::new();
        self.stacks.iter().for_each(|(stack, sums)| all.entry(&stack.cgroup).or_insert_with(zero).add(sums));
        for (path, cgroup) in &self.cgroups {
            let sums = all.entry(path).or_insert_with(zero);
            sums.samples = sums.samples.max(sum(cgroup.sources().map(|(_, histogram)| histogram.count)));
            for (value, column) in sums.values.iter_mut().zip(&self.columns) {
                // A histogram has whole waits, and rows have their parts in this profile. The rows count, unless some are left out.
                let histogram = cgroup.histograms.get(&column.key).filter(|_| column.min_weight > 0 || *value == 0);
                let measured = histogram
                    .map(|it| if column.min_weight > 0 { it.total_beside(*value, column.min_weight) } else { it.sum });
                *value = cgroup.values.get(&column.key).copied().or(measured).unwrap_or(*value);
            }
        }
        all
    }

    /// The name of a process, if the profile has it. Files from other tools or from older releases have only the names
    /// of threads.
    pub fn process_name(&self, cgroup: &str, pid: u32) -> Option<&str> {
        self.cgroups.get(cgroup)?.processes.get(&pid).map(|name| &**name)
    }

    /// What to call the tasks of a cgroup that held the CPU while that cgroup waited.
    pub fn own_tasks(&self) -> &'static str {
        if self.target.is_processes { "tasks of the same cgroup, in the target or not" } else { "its own tasks" }
    }

    /// The name and sums of each process, by cgroup and PID. One with no name is called after its busiest thread.
    pub fn sums_by_process(&self) -> BTreeMap<(&str, u32), (String, Sums)> {
        let mut threads: BTreeMap<(&str, u32), BTreeMap<&str, Sums>> = BTreeMap::new();
        for (stack, sums) in &self.stacks {
            threads.entry((&stack.cgroup, stack.pid)).or_default().entry(&stack.comm).or_default().add(sums);
        }
        let process = |(cgroup, pid): (&str, u32), threads: BTreeMap<&str, Sums>| {
            let mut sums = Sums::default();
            threads.values().for_each(|thread| sums.add(thread));
            let busiest = threads.iter().max_by_key(|(_, thread)| thread.samples).map_or("", |(comm, _)| comm);
            let name = self.process_name(cgroup, pid).unwrap_or(busiest);
            let fate = if self.process_memory(cgroup, pid).is_some_and(|it| it.has_ended) { " [ended]" } else { "" };
            (if pid == 0 { "[no process]".into() } else { format!("{name} ({pid}){fate}") }, sums)
        };
        threads.into_iter().map(|(key, threads)| (key, process(key, threads))).collect()
    }

    /// What people call the cgroup at `path`: its container's name, or else the path.
    pub fn cgroup_name(&self, path: &str) -> String {
        let container = self.cgroups.get(path).and_then(|cgroup| cgroup.container.as_ref());
        container.or(self.neighbours.get(path)).and_then(Container::full_name).unwrap_or_else(|| path.to_owned())
    }
}

impl Container {
    /// `namespace/pod/name`, or as much of that as is known.
    pub fn full_name(&self) -> Option<String> {
        let parts: Vec<_> = [&self.namespace, &self.pod, &self.name].into_iter().filter_map(Option::as_deref).collect();
        (!parts.is_empty()).then(|| parts.join("/"))
    }
}

impl Cgroup {
    /// The histograms of whole sources, without their parts by memory level.
    pub fn sources(&self) -> impl Iterator<Item = (&str, &Histogram)> {
        // The key of a memory level is `SOURCE/LEVEL`, but a source may hold slashes too, as `fn:/usr/bin/app:main`
        // does. So a key is a level only if the part before its last slash is also a key.
        let is_level = |key: &str| key.rsplit_once('/').is_some_and(|(source, _)| self.histograms.contains_key(source));
        self.histograms.iter().map(|(key, histogram)| (&**key, histogram)).filter(move |(key, _)| !is_level(key))
    }

    /// The parts of `source` by memory level.
    pub fn levels<'a>(&'a self, source: &'a str) -> impl Iterator<Item = (&'a str, &'a Histogram)> {
        let level = move |key: &'a str| key.strip_prefix(source)?.strip_prefix('/');
        self.histograms.iter().filter_map(move |(key, histogram)| Some((level(key)?, histogram)))
    }
}
