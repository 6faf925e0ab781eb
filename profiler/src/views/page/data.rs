//! What the page's script is given. `data.d.ts` describes the same types to the script's type checker.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::slices::{Time, cells, milliseconds, sparse};
use super::stacks::{Lines, Paths, origins};
use crate::profile::time::{Divider, Series};
use crate::profile::{Cgroup, Functions, Histogram, Kind, Measure, Profile, Ratio, Resource, Status, Sums};
use crate::text::printable;
use crate::units::percent;
use crate::views::table;

/// A second profile, which the page sets beside the first.
#[derive(Clone, Copy)]
pub struct Comparison<'a> {
    pub base: &'a Profile,
    /// What its sums are multiplied by, to stand for as much time or work as the first.
    pub scale: f64,
}

/// What a page that the agent serves has to know of it.
#[derive(Serialize)]
pub struct Agent {
    /// The longest window whose stacks it serves.
    pub most_window_ms: u64,
    /// It keeps files, so there is more to see than the last minute.
    pub has_files: bool,
}

#[derive(Serialize)]
struct Base {
    covered: Vec<[u64; 2]>,
    duration_ns: u64,
    scale: f64,
    /// Like those of the rows, and those of each cgroup.
    values: Vec<Vec<u64>>,
    cgroups: Vec<Vec<u64>>,
}

#[derive(Serialize)]
pub struct Data {
    measured: String,
    duration_ns: u64,
    covered: Vec<[u64; 2]>,
    /// What `diff` has found.
    verdicts: Vec<String>,
    pub agent: Option<Agent>,
    time: Option<Time>,
    base: Option<Base>,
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

#[derive(Default, Serialize)]
struct Column {
    key: String,
    unit: String,
    status: Status,
    /// Why it is an estimate, if it is one.
    estimate: Option<&'static str>,
    scaled: bool,
    min_weight: u64,
    is_level: bool,
    /// What one sample stands for on average.
    grain: u64,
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
    /// With each holder's total, and then its time by slice.
    waited_behind: Vec<(String, u64, Vec<u64>)>,
    throttled_ns: u64,
    cells: Vec<u64>,
}

#[derive(Serialize)]
struct Process {
    name: String,
    cgroup: usize,
}

/// The stacks, sorted by their functions, as one list for each field.
#[derive(Serialize)]
struct Rows {
    /// The indices of each row's functions.
    paths: Paths,
    process: Vec<usize>,
    /// The histogram page of the row's weights, or -1.
    page: Vec<i16>,
    values: Vec<Vec<u64>>,
}

pub fn shown(text: &str) -> String {
    printable(text).into_owned()
}

fn shares(profile: &Profile) -> [String; 3] {
    let quality = profile.quality();
    [quality.dropped, quality.truncated, quality.unnamed].map(percent)
}

/// Each cgroup's figure for each of `columns`, and then its samples.
fn totals<'a>(profile: &'a Profile, columns: &[Column]) -> BTreeMap<&'a str, Vec<u64>> {
    let measures = Vec::from_iter(columns.iter().map(|column| profile.measure(Some(&column.key))));
    let figures = |sums: Sums| measures.iter().map(|measure| measure.map_or(0, |measure| measure.of(&sums))).collect();
    profile.sums_by_cgroup().into_iter().map(|(path, sums)| (path, figures(sums))).collect()
}

impl Data {
    pub fn new(profile: &Profile, measure: Measure, comparison: Option<Comparison>) -> Self {
        let mut columns: Vec<_> = (0..profile.columns.len()).map(|index| Column::new(profile, index)).collect();
        columns.push(Column { key: "samples".into(), unit: "count".into(), grain: 1, ..Column::default() });
        let both = comparison.map(|comparison| profile.beside(comparison.base));
        let all = both.as_ref().unwrap_or(profile);

        let (paths, by_cgroup) = (Vec::from_iter(all.sums_by_cgroup().into_keys()), profile.sums_by_cgroup());
        let cgroup_numbers: BTreeMap<_, _> = paths.iter().copied().zip(0..).collect();
        let zeros = || vec![0; columns.len()];
        let own = |path| by_cgroup.get(path).map_or_else(zeros, |sums| [&*sums.values, &[sums.samples]].concat());
        let divider = all.divider();
        let cgroups = Vec::from_iter(paths.iter().map(|path| Group::new(all, &divider, path, own(path))));
        let by_process = all.sums_by_process();
        let process_numbers: foldhash::HashMap<_, _> = by_process.keys().copied().zip(0..).collect();
        let processes =
            by_process.iter().map(|((path, _), (name, _))| Process { name: shown(name), cgroup: cgroup_numbers[path] });

        let functions = Functions::of(all);
        let mut sorted: Vec<(Vec<u32>, _)> =
            all.stacks.iter().map(|row| (functions.path(row.0).collect(), row)).collect();
        sorted.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        let stacks = || sorted.iter().map(|&(_, row)| row);
        let values = |index| Vec::from_iter(stacks().map(|(_, sums)| sums.values[index]));
        let count = profile.columns.len();
        let rows = Rows {
            paths: Paths::of(sorted.iter().map(|(path, _)| &path[..])),
            process: stacks().map(|(stack, _)| process_numbers[&(&*stack.cgroup, stack.pid)]).collect(),
            page: stacks().map(|(stack, _)| stack.weight_page.map_or(-1, i16::from)).collect(),
            values: (0..count).map(values).chain([stacks().map(|(_, sums)| sums.samples).collect()]).collect(),
        };
        let base = comparison.map(|Comparison { base, scale }| {
            let mut totals = totals(base, &columns);
            Base {
                covered: milliseconds(&base.covered()),
                duration_ns: base.duration_ns,
                scale,
                values: (count..=2 * count).map(values).collect(),
                cgroups: paths.iter().map(|path| totals.remove(path).unwrap_or_else(zeros)).collect(),
            }
        });

        Self {
            measured: shown(&table::measured(profile)),
            duration_ns: profile.duration_ns,
            covered: milliseconds(&profile.covered()),
            verdicts: Vec::new(),
            agent: None,
            time: all.has_slices().then(|| Time::new(all, stacks())),
            base,
            samples: table::sample_count(profile),
            shares: shares(profile),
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
            cgroups,
            processes: processes.collect(),
            functions: functions.names().map(shown).collect(),
            origins: origins(all, &functions),
            rows,
            lines: Lines::new(all, &functions, stacks().map(|(stack, _)| stack)),
        }
    }

    /// With what `diff` has found, and with its notes in place of the profile's. The shares are those of the `original`, in which
    /// unnamed frames have not yet been given a name to be matched by.
    pub fn with_verdicts(self, verdicts: Vec<String>, notes: &[String], original: &Profile) -> Self {
        let all_shown = |texts: &[String]| texts.iter().map(|text| shown(text)).collect();
        Self { verdicts: all_shown(&verdicts), notes: all_shown(notes), shares: shares(original), ..self }
    }
}

impl Column {
    fn new(profile: &Profile, index: usize) -> Self {
        let column = &profile.columns[index];
        let scaled = profile.event(&column.key).is_some_and(|event| event.scaled);
        let (key, unit) = (shown(&column.key), shown(&column.unit));
        let (status, estimate) = (profile.status(&column.key), Measure::Column(index).why_estimate(profile));
        let mean = Measure::Column(index).total(profile).checked_div(column.samples).unwrap_or(0);
        let grain = if column.is_memory() { column.sample_bytes } else { mean };
        Self {
            key,
            unit,
            status,
            estimate,
            scaled,
            min_weight: column.min_weight,
            is_level: column.kind != Kind::Sum,
            grain,
        }
    }
}

impl Group {
    fn new(profile: &Profile, divider: &Divider, path: &str, values: Vec<u64>) -> Self {
        let none = Cgroup::default();
        let cgroup = profile.cgroups.get(path).unwrap_or(&none);
        let name =
            |other: &str| if other == path { profile.own_tasks().into() } else { shown(&profile.cgroup_name(other)) };
        let histograms = cgroup.sources().filter(|(_, histogram)| histogram.count > 0).map(|(source, histogram)| {
            let level =
                |(name, level)| Distribution::new(name, level, cgroup.histogram_series(&format!("{source}/{name}")));
            let levels = cgroup.levels(source).filter(|(_, level)| level.count > 0).map(level).collect();
            let (resource, mut waited_behind) = (table::blames(source), Vec::new());
            for (resource, (other, &waited)) in
                resource.into_iter().flat_map(|it| cgroup.behind(it).iter().map(move |holder| (it, holder)))
            {
                waited_behind.push((name(other), waited, sparse(divider.behind(cgroup, resource, other))));
            }
            waited_behind.sort_by_key(|&(_, waited, _)| Reverse(waited));
            let throttled_ns = cgroup.throttled_ns.filter(|_| resource == Some(Resource::Cpu)).unwrap_or(0);
            Distribution {
                levels,
                waited_behind,
                throttled_ns,
                ..Distribution::new(source, histogram, cgroup.histogram_series(source))
            }
        });
        Self { name: shown(&profile.cgroup_name(path)), path: shown(path), values, histograms: histograms.collect() }
    }
}

impl Distribution {
    fn new(source: &str, histogram: &Histogram, series: Option<&Series>) -> Self {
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
            cells: cells(series),
        }
    }
}
