//! JSON, for scripts. The same profile always gives the same bytes, in whatever order its rows were added.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::iter::repeat_n;
use std::sync::Arc;

use anyhow::Result;
use profiler_common::bucket;
use serde::{Serialize, Serializer};

use crate::profile::time::{Chart, Span};
use crate::profile::{Cgroup, Container, Functions, Histogram, Memory, OomKill, OpenWaits, Profile, Stack, Sums};

const VERSION: u32 = 1;

#[derive(Serialize)]
struct CgroupRow<'a> {
    path: &'a str,
    container: &'a Option<Container>,
    values: &'a BTreeMap<String, u64>,
    histograms: BTreeMap<&'a str, HistogramRow<'a>>,
    waited_behind: &'a BTreeMap<Arc<str>, u64>,
    block_waited_behind: &'a BTreeMap<Arc<str>, u64>,
    throttled_ns: Option<u64>,
    processes: &'a BTreeMap<u32, Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    memory: &'a Option<Memory>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    oom_kills: &'a Vec<OomKill>,
}

/// A histogram with its percentiles and the bounds of its buckets.
#[derive(Serialize)]
struct HistogramRow<'a> {
    unit: &'a str,
    count: u64,
    unfinished: u64,
    open: u64,
    oldest_open_ns: Option<u64>,
    sum: u64,
    min: Option<u64>,
    max: Option<u64>,
    p50: Option<u64>,
    p90: Option<u64>,
    p99: Option<u64>,
    p999: Option<u64>,
    buckets: Vec<Bucket>,
}

#[derive(Serialize)]
struct Bucket {
    low: u64,
    high: u64,
    count: u64,
}

#[derive(Serialize)]
struct WeightRange {
    low: u64,
    high: u64,
}

#[derive(Serialize)]
struct StackRow<'a> {
    cgroup: &'a str,
    pid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    tid: Option<u32>,
    comm: &'a str,
    frames: Vec<&'a str>,
    kinds: Vec<&'a str>,
    samples: u64,
    #[serde(serialize_with = "as_map")]
    values: Vec<(&'a str, u64)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    weight_range: Option<WeightRange>,
}

fn as_map<S: Serializer>(pairs: &[(&str, u64)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pairs.iter().copied())
}

impl<'a> HistogramRow<'a> {
    fn new(histogram: &'a Histogram, open: Option<&OpenWaits>) -> Self {
        let quantile = |q| (histogram.count > 0).then(|| histogram.quantile(q));
        let [min, p50, p90, p99, p999, max] = [0.0, 0.5, 0.9, 0.99, 0.999, 1.0].map(quantile);
        let buckets = histogram.buckets.iter().map(|(&index, &count)| {
            let (low, high) = bucket::bounds(index);
            Bucket { low, high, count }
        });
        let &Histogram { ref unit, count, unfinished, sum, .. } = histogram;
        let (open, oldest_open_ns) = (open.map_or(0, |open| open.count), open.map(|open| open.oldest_ns));
        Self {
            unit,
            count,
            unfinished,
            open,
            oldest_open_ns,
            sum,
            min,
            max,
            p50,
            p90,
            p99,
            p999,
            buckets: buckets.collect(),
        }
    }
}

fn cgroup_row<'a>((path, cgroup): (&'a Arc<str>, &'a Cgroup)) -> CgroupRow<'a> {
    let Cgroup {
        container,
        values,
        histograms,
        waited_behind,
        block_waited_behind,
        open,
        throttled_ns,
        processes,
        memory,
        oom_kills,
        by_slice: _,
    } = cgroup;
    let histograms =
        histograms.iter().map(|(key, histogram)| (&**key, HistogramRow::new(histogram, open.get(key)))).collect();
    CgroupRow {
        path,
        container,
        values,
        histograms,
        waited_behind,
        block_waited_behind,
        throttled_ns: *throttled_ns,
        processes,
        memory,
        oom_kills,
    }
}

#[derive(Serialize)]
struct SliceRow<'a> {
    #[serde(flatten)]
    span: Span,
    /// The part of that time which was recorded.
    duration_ns: u64,
    values: BTreeMap<&'a str, u64>,
}

fn slice_rows(chart: &Chart) -> Vec<SliceRow<'_>> {
    let totals =
        Vec::from_iter(chart.values.iter().enumerate().map(|(index, value)| (&*value.key, chart.totals(index))));
    let row = |(index, ((_, span), duration_ns))| SliceRow {
        span,
        duration_ns,
        values: totals.iter().map(|(key, totals): &(_, Vec<_>)| (*key, totals[index])).collect(),
    };
    let mut rows = Vec::from_iter(chart.timeline.slices().zip(chart.timeline.recorded_ns()).enumerate().map(row));
    rows.sort_by_key(|row| row.span);
    rows
}

/// Writes the document with one event, cgroup or stack on each line, so that it is small and yet can be searched.
pub fn write(profile: &Profile, by_time: bool, out: &mut dyn Write) -> Result<()> {
    write!(out, "{{\n  \"version\": {VERSION}")?;
    field(out, "start_ns", &profile.start_ns)?;
    field(out, "duration_ns", &profile.duration_ns)?;
    field(out, "covered", &profile.covered())?;
    field(out, "target", &profile.target)?;
    list(out, "events", &profile.events)?;
    list(out, "notes", &profile.notes)?;
    field(out, "samples", &profile.samples)?;
    field(out, "shares", &profile.quality())?;
    list(out, "columns", &profile.columns)?;
    list(out, "cgroups", profile.cgroups.iter().map(cgroup_row))?;
    field(out, "neighbours", &profile.neighbours)?;
    if by_time {
        list(out, "slices", slice_rows(&Chart::of(profile)))?;
    }

    let functions = Functions::of(profile);
    let key = |stack: &'_ Stack| {
        let path: Box<[u32]> = functions.path(stack).collect();
        (stack.cgroup.clone(), stack.pid, stack.tid, stack.comm.clone(), path, stack.weight_page)
    };
    // A kind for each function. They are compared only where all else is the same, so they are not kept in the key.
    let kinds = |stack: &'_ Stack| {
        let frames = stack.frames.iter().map(|&id| profile.frame(id));
        frames.flat_map(|frame| repeat_n(frame.kind(), frame.symbols.len().max(1))).collect::<Vec<_>>()
    };
    let mut rows: Vec<_> = profile.stacks.iter().map(|(stack, sums)| (key(stack), stack, sums)).collect();
    rows.sort_unstable_by(|a, b| a.0.cmp(&b.0).then_with(|| kinds(a.1).cmp(&kinds(b.1))));
    let rows = rows.chunk_by(|a, b| a.0 == b.0 && kinds(a.1) == kinds(b.1)).map(|alike| {
        let mut total = Sums::default();
        alike.iter().for_each(|(.., sums)| total.add(sums));
        let (cgroup, pid, tid, comm, path, page) = &alike[0].0;
        StackRow {
            cgroup,
            pid: *pid,
            tid: (*tid != 0).then_some(*tid),
            comm,
            frames: path.iter().map(|&function| functions.name(function)).collect(),
            kinds: kinds(alike[0].1),
            samples: total.samples,
            values: profile.columns.iter().map(|column| &*column.key).zip(total.values).collect(),
            weight_range: page.map(bucket::page_bounds).map(|(low, high)| WeightRange { low, high }),
        }
    });
    list(out, "stacks", rows)?;
    Ok(out.write_all(b"\n}\n")?)
}

fn field(out: &mut dyn Write, name: &str, value: &impl Serialize) -> io::Result<()> {
    write!(out, ",\n  \"{name}\": ")?;
    out.write_all(&serde_json::to_vec(value)?)
}

fn list(out: &mut dyn Write, name: &str, items: impl IntoIterator<Item: Serialize>) -> io::Result<()> {
    write!(out, ",\n  \"{name}\": [")?;
    let mut line = Vec::new();
    for item in items {
        let before: &[u8] = if line.is_empty() { b"\n    " } else { b",\n    " };
        line.clear();
        line.extend(before);
        serde_json::to_writer(&mut line, &item)?;
        out.write_all(&line)?;
    }
    out.write_all(if line.is_empty() { b"]" } else { b"\n  ]" })
}
