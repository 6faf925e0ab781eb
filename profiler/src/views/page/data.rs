//! What the page's script is given. `data.d.ts` describes the same types to the script's type checker.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::stacks::{Lines, Paths, origins};
use crate::profile::{Cgroup, Functions, Histogram, Measure, Profile, Ratio, Resource, Status};
use crate::text::printable;
use crate::units::percent;
use crate::views::table;

#[derive(Serialize)]
pub struct Page {
    title: String,
    start_ms: u64,
    samples: String,
    /// Dropped, truncated and unnamed, in words.
    shares: [String; 3],
    notes: Vec<String>,
    why_empty: Option<&'static str>,
    /// The profile's columns, then the number of samples.
    columns: Vec<Column>,
    /// The column to size by at first.
    column: usize,
    ratios: Vec<Ratio>,
    cgroups: Vec<Group>,
    processes: Vec<Process>,
    functions: Vec<String>,
    origins: String,
    rows: Rows,
    lines: Lines,
}

#[derive(Serialize)]
struct Column {
    key: String,
    unit: String,
    status: Status,
    /// Why it is an estimate, if it is one.
    estimate: Option<&'static str>,
    scaled: bool,
    min_weight: u64,
}

#[derive(Serialize)]
struct Group {
    name: String,
    path: String,
    values: Vec<u64>,
    histograms: Vec<Distribution>,
}

#[derive(Serialize)]
struct Distribution {
    source: String,
    meaning: &'static str,
    unit: String,
    count: u64,
    sum: u64,
    /// p50, p90, p99, p99.9 and the maximum.
    quantiles: [u64; 5],
    buckets: Vec<(u16, u64)>,
    levels: Vec<Distribution>,
    waited_behind: Vec<(String, u64)>,
    throttled_ns: u64,
}

#[derive(Serialize)]
struct Process {
    name: String,
    cgroup: usize,
}

/// The stacks, sorted by their functions, as one list for each field.
#[derive(Default, Serialize)]
struct Rows {
    /// The indices of each row's functions.
    paths: Paths,
    process: Vec<usize>,
    /// The histogram page of the row's weights, or -1.
    page: Vec<i16>,
    values: Vec<Vec<u64>>,
}

fn shown(text: &str) -> String {
    printable(text).into_owned()
}

impl Page {
    pub fn new(profile: &Profile, measure: Measure) -> Self {
        let mut columns: Vec<_> = (0..profile.columns.len()).map(|index| Column::new(profile, index)).collect();
        let (key, unit) = ("samples".into(), "count".into());
        columns.push(Column { key, unit, status: Status::Counted, estimate: None, scaled: false, min_weight: 0 });

        let by_cgroup = profile.sums_by_cgroup();
        let cgroup_numbers: BTreeMap<_, _> = by_cgroup.keys().copied().zip(0..).collect();
        let cgroups = by_cgroup
            .into_iter()
            .map(|(path, sums)| Group::new(profile, path, [sums.values, vec![sums.samples]].concat()));
        let by_process = profile.sums_by_process();
        let process_numbers: foldhash::HashMap<_, _> = by_process.keys().copied().zip(0..).collect();
        let processes =
            by_process.iter().map(|((path, _), (name, _))| Process { name: shown(name), cgroup: cgroup_numbers[path] });

        let functions = Functions::of(profile);
        let mut sorted: Vec<(Vec<u32>, _)> =
            profile.stacks.iter().map(|row| (functions.path(row.0).collect(), row)).collect();
        sorted.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        let paths = Paths::of(sorted.iter().map(|(path, _)| &path[..]));
        let mut rows = Rows { paths, values: vec![Vec::new(); columns.len()], ..Rows::default() };
        for (_, (stack, sums)) in &sorted {
            rows.process.push(process_numbers[&(&*stack.cgroup, stack.pid)]);
            rows.page.push(stack.weight_page.map_or(-1, i16::from));
            rows.values
                .iter_mut()
                .zip(sums.values.iter().chain([&sums.samples]))
                .for_each(|(all, &value)| all.push(value));
        }

        let quality = profile.quality();
        Self {
            title: shown(&table::title(profile)),
            start_ms: profile.start_ns / 1_000_000,
            samples: table::sample_count(profile),
            shares: [quality.dropped, quality.truncated, quality.unnamed].map(percent),
            notes: table::oom_kills(profile)
                .iter()
                .chain(&profile.notes)
                .chain(&table::losses(profile))
                .map(|note| shown(note))
                .collect(),
            why_empty: profile.why_empty(),
            column: if let Measure::Column(index) = measure { index } else { profile.columns.len() },
            columns,
            ratios: profile.ratios(),
            cgroups: cgroups.collect(),
            processes: processes.collect(),
            functions: functions.names().map(shown).collect(),
            origins: origins(profile, &functions),
            rows,
            lines: Lines::new(profile, &functions, sorted.iter().map(|(_, (stack, _))| *stack)),
        }
    }
}

impl Column {
    fn new(profile: &Profile, index: usize) -> Self {
        let column = &profile.columns[index];
        let scaled = profile.event(&column.key).is_some_and(|event| event.scaled);
        let (key, unit) = (shown(&column.key), shown(&column.unit));
        let (status, estimate) = (profile.status(&column.key), Measure::Column(index).why_estimate(profile));
        Self { key, unit, status, estimate, scaled, min_weight: column.min_weight }
    }
}

impl Group {
    fn new(profile: &Profile, path: &str, values: Vec<u64>) -> Self {
        let none = Cgroup::default();
        let cgroup = profile.cgroups.get(path).unwrap_or(&none);
        let name =
            |other: &str| if other == path { profile.own_tasks().into() } else { shown(&profile.cgroup_name(other)) };
        let histograms = cgroup.sources().filter(|(_, histogram)| histogram.count > 0).map(|(source, histogram)| {
            let levels = cgroup.levels(source).filter(|(_, level)| level.count > 0).map(Distribution::new).collect();
            let resource = table::blames(source);
            let holders = resource.into_iter().flat_map(|resource| cgroup.behind(resource));
            let mut waited_behind: Vec<_> = holders.map(|(other, &waited)| (name(other), waited)).collect();
            waited_behind.sort_by_key(|&(_, waited)| Reverse(waited));
            let throttled_ns = cgroup.throttled_ns.filter(|_| resource == Some(Resource::Cpu)).unwrap_or(0);
            Distribution { levels, waited_behind, throttled_ns, ..Distribution::new((source, histogram)) }
        });
        Self { name: shown(&profile.cgroup_name(path)), path: shown(path), values, histograms: histograms.collect() }
    }
}

impl Distribution {
    fn new((source, histogram): (&str, &Histogram)) -> Self {
        Self {
            source: shown(source),
            meaning: table::meaning(source),
            unit: shown(&histogram.unit),
            count: histogram.count,
            sum: histogram.sum,
            quantiles: histogram.summary(),
            buckets: histogram.buckets.iter().map(|(&index, &count)| (index, count)).collect(),
            levels: Vec::new(),
            waited_behind: Vec::new(),
            throttled_ns: 0,
        }
    }
}
