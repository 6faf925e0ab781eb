//! One side of a comparison: a profile's figures for one value, each with its sampling error. Functions and cgroups are
//! keyed by the names from `identity`, which survive rebuilds and restarts.

use std::collections::BTreeMap;

use profiler_common::bucket;

use super::identity;
use super::interval::Estimate;
use crate::profile::{
    Column, Frame, FrameId, Functions, Histogram, Kind, Measure, Place, Profile, Stack, Sums, rest, sum,
};

#[derive(Default)]
pub struct Side {
    pub total: Estimate,
    pub cgroups: BTreeMap<String, Estimate>,
    /// Each function's own value, and its value with that of its callees.
    pub functions: BTreeMap<String, [Estimate; 2]>,
    /// By source, then by cgroup.
    pub histograms: BTreeMap<String, BTreeMap<String, Histogram>>,
}

impl Side {
    /// The figures under `key`, with sums multiplied by `factor`. If `one_cgroup` is given, every cgroup is counted
    /// under that name.
    pub fn of(profile: &Profile, key: &str, factor: f64, one_cgroup: Option<&str>) -> Self {
        let mut side = Self::default();
        let mut in_stacks = BTreeMap::new();
        if let Some(measure) = profile.measure(Some(key)) {
            let estimate = estimator(profile, measure);
            let memory = profile.columns.iter().find(|column| column.key == key && column.is_memory());
            let is_running = profile.running_and_ended()[0] > 0;
            let row = |(stack, sums): (&Stack, &Sums)| match memory {
                // A job that happened to end in the last interval is no growth. Once all have ended, as a command's do, they are all there is.
                Some(column) if column.kind == Kind::Level && is_running && profile.is_gone(stack) => {
                    Estimate::default()
                }
                Some(column) => of_memory(profile, stack, measure.of(sums), column).times(factor),
                None => estimate(sums).times(factor),
            };
            let rows: Vec<_> = profile.stacks.iter().map(row).collect();
            side.functions = functions(profile, &rows, memory.is_some());
            for (stack, &row) in profile.stacks.keys().zip(&rows) {
                in_stacks.entry(&stack.cgroup).or_insert_with(Estimate::default).add(row);
            }
        }
        for (path, cgroup) in &profile.cgroups {
            let name = one_cgroup.map_or_else(|| identity::cgroup(profile, path), String::from);
            // Prefer the histogram, which also counts the waits that were too short to get a stack. Next come the
            // stacks. A counter with neither, as from `stat`, was not sampled and so has no sampling error.
            let measured = cgroup.histograms.get(key).map(|histogram| of_histogram(histogram).times(factor));
            // A wait that began before the profile or outlasts it has its part in the stacks, but all or nothing in the histogram.
            let has_all_stacks = profile.columns.iter().any(|column| column.key == key && column.min_weight == 0);
            let differs = |all: &Estimate| {
                in_stacks.get(path).is_some_and(|it: &Estimate| (it.value - all.value).abs() > 1e-6 * all.value)
            };
            let measured = measured.filter(|all| !(has_all_stacks && differs(all)));
            let counted = || Estimate::of(cgroup.values.get(key).copied().unwrap_or(0) as f64 * factor, 0.0);
            let estimate = measured.or(in_stacks.get(path).copied()).unwrap_or_else(counted);
            side.total.add(estimate);
            side.cgroups.entry(name.clone()).or_default().add(estimate);
            for (source, histogram) in cgroup.sources() {
                side.histograms.entry(source.into()).or_default().entry(name.clone()).or_default().merge(histogram);
            }
        }
        side
    }

    /// The histogram of `source` over all cgroups.
    pub fn histogram(&self, source: &str) -> Histogram {
        let mut all = Histogram::default();
        self.histograms.get(source).into_iter().flat_map(BTreeMap::values).for_each(|histogram| all.merge(histogram));
        all
    }
}

fn estimator(profile: &Profile, measure: Measure) -> impl Fn(&Sums) -> Estimate {
    let rows = || profile.stacks.values().filter(|sums| measure.of(sums) > 0);
    let in_rows = sum(rows().map(|sums| sums.samples));
    let own = match measure {
        Measure::Column(index) => profile.columns[index].samples,
        Measure::Samples => in_rows,
    };
    let mean = sum(rows().map(|sums| measure.of(sums))) as f64 / own as f64;
    let (mixed, is_wall) = (in_rows > own, measure.key(profile) == Column::WALL);
    // About the most wall time that one sample of a wait stands for. While waits are few, all but the very shortest are exact.
    let has_note = |start: &str| profile.notes.iter().any(|note| note.starts_with(start));
    let bounds = [(Profile::WAITS_THINNED, 1e9), (Profile::WAITS_SAMPLED, 1e8)];
    let wait_ns = bounds.into_iter().find(|(note, _)| has_note(note)).map_or(1e6, |(_, ns)| ns);
    move |sums| {
        let (value, samples) = (measure.of(sums) as f64, sums.samples as f64);
        match sums.samples {
            // Running time has the error of the usual rate of samples. A long wait is exact, and so counts as many.
            0 if is_wall => Estimate::of(value, value / 1e7),
            _ if is_wall => Estimate::of(value, samples.max(value / wait_ns)),
            _ if own == 0 => Estimate::of(value, samples),
            // A row with a value but no samples, such as `[unsampled]`, is given the error of as many average samples
            // as its value is worth.
            0 => Estimate::of(value, value / mean),
            // Several sources share the rows, so this row's count may include another source's samples. Its value
            // divided by the mean sample estimates how many were this source's.
            _ if mixed => Estimate::of(value, samples.min(value / mean)),
            _ => Estimate::of(value, samples),
        }
    }
}

/// A named row comes from the kernel's own figures, which count whole pages.
fn of_memory(profile: &Profile, stack: &Stack, bytes: u64, column: &Column) -> Estimate {
    let is_exact = |marker| stack.frames.first().is_some_and(|&root| profile.frame(root).is_marker(marker));
    let each = if rest::ALL.into_iter().filter(|&marker| marker != rest::UNATTRIBUTED).any(is_exact) {
        4096
    } else {
        column.sample_bytes
    };
    Estimate::of(bytes as f64, bytes as f64 / each as f64)
}

fn of_histogram(histogram: &Histogram) -> Estimate {
    let square = |(&index, &count): (&u16, &u64)| (bucket::bounds(index).1 as f64).powi(2) * count as f64;
    Estimate { value: histogram.sum as f64, variance: histogram.buckets.iter().map(square).sum() }
}

/// The function that gets a stack's value as its `self` value. That is normally the leaf. In a latency profile every
/// wait ends in the scheduler, so it is the innermost function in user code, if there is one.
pub fn owner<'a, F>(
    is_latency: bool,
    mut from_leaf: impl Iterator<Item = F>,
    name: impl Fn(&F) -> &'a str,
) -> Option<F> {
    let fits = |function: &F| !is_latency || !name(function).ends_with(Frame::KERNEL_SUFFIX);
    let leaf = from_leaf.next()?;
    if fits(&leaf) { Some(leaf) } else { from_leaf.find(fits).or(Some(leaf)) }
}

/// The frames of `stack`. For wall time they end in the function that ran, or in the application's own that waited.
fn up_to_waiter<'a>(profile: &Profile, stack: &'a Stack) -> &'a [FrameId] {
    let frames = profile.without_state(stack);
    let has_managed = frames.iter().any(|&id| matches!(profile.frame(id).place, Place::Managed(_)));
    let is_own = |&id: &FrameId| match &profile.frame(id).place {
        Place::Managed(_) => !profile.frame(id).is_of_standard_library(),
        Place::File { module, .. } => {
            !has_managed && !["libc.", "ld-musl"].iter().any(|it| module.file_name().starts_with(it))
        }
        _ => false,
    };
    let own = frames.iter().rposition(is_own).filter(|_| profile.state(stack).is_some_and(|state| state > 0));
    own.map_or(frames, |own| &frames[..=own])
}

/// `rows` has an entry for each stack.
fn functions(profile: &Profile, rows: &[Estimate], is_memory: bool) -> BTreeMap<String, [Estimate; 2]> {
    let functions = Functions::of(profile);
    let mut names = indexmap::IndexSet::new();
    let lasting: Vec<_> = functions.names().map(|name| names.insert_full(identity::function(name)).0).collect();
    let mut sums = vec![[Estimate::default(); 2]; names.len()];
    let is_latency = profile.is_latency();
    let mut last_row = vec![usize::MAX; names.len()];
    for (row, (stack, &estimate)) in profile.stacks.keys().zip(rows).enumerate() {
        let path = functions.of_frames(up_to_waiter(profile, stack));
        let asker = is_memory.then(|| profile.askers(stack).next()).flatten();
        let asker = asker.and_then(|(frame, symbol)| functions.of_frames(&[frame]).nth(symbol));
        if let Some(own) = asker.or_else(|| owner(is_latency, path.rev(), |&function| functions.name(function))) {
            sums[lasting[own as usize]][0].add(estimate);
        }
        for function in functions.path(stack).map(|function| lasting[function as usize]) {
            if std::mem::replace(&mut last_row[function], row) != row {
                sums[function][1].add(estimate);
            }
        }
    }
    names.into_iter().zip(sums).filter(|(_, [_, total])| total.value > 0.0).collect()
}
