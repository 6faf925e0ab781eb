//! Time as the page's script gets it: the chart, and what it needs to cut a window out of a page by itself.

use std::cmp::Reverse;
use std::sync::Arc;

use serde::Serialize;

use super::data::shown;
use crate::profile::time::{self, Series, Span, Timeline, part};
use crate::profile::{Profile, Stack, Sums, sum};

/// Cgroups that the chart has one by one. The others are one track together.
const MOST_TRACKS: usize = 200;

/// A start and an end in milliseconds since 1970, which the script's numbers hold exactly.
pub fn milliseconds(spans: &[Span]) -> Vec<[u64; 2]> {
    spans.iter().map(|span| [span.start_ns, span.end_ns].map(|ns| ns / 1_000_000)).collect()
}

/// The slice, the part and the value of each cell. The lowest value of a histogram is given as it is.
pub fn cells(series: Option<&Series>) -> Vec<u64> {
    let numbers = |cell: &time::Cell| {
        [cell.slice.into(), cell.part.into(), if cell.part == part::NOT_LOWEST { !cell.value } else { cell.value }]
    };
    series.map_or(&[][..], Series::cells).iter().flat_map(numbers).collect()
}

/// Each slice that has some of `values`, and how much.
pub fn sparse(values: impl IntoIterator<Item = u64>) -> Vec<u64> {
    (0..).zip(values).filter(|&(_, value)| value > 0).flat_map(|(slice, value)| [slice, value]).collect()
}

#[derive(Serialize)]
struct Slice {
    /// Where it would begin if it were whole.
    round_ms: u64,
    start_ms: u64,
    end_ms: u64,
    recorded_ns: u64,
}

fn slices(timeline: &Timeline) -> Vec<Slice> {
    let slice = |((round_ns, span), recorded_ns): ((u64, Span), u64)| {
        let [round_ms, start_ms, end_ms] = [round_ns, span.start_ns, span.end_ns].map(|ns| ns / 1_000_000);
        Slice { round_ms, start_ms, end_ms, recorded_ns }
    };
    timeline.slices().zip(timeline.recorded_ns()).map(slice).collect()
}

#[derive(Serialize)]
pub struct Chart {
    slice_ms: u64,
    slices: Vec<Slice>,
    covered: Vec<[u64; 2]>,
    values: Vec<ChartValue>,
    tracks: Vec<Track>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
struct ChartValue {
    key: String,
    unit: String,
    is_level: bool,
}

#[derive(Serialize)]
struct Track {
    name: String,
    path: String,
    /// For each value, as [`sparse`] gives it.
    values: Vec<Vec<u64>>,
}

impl Chart {
    pub fn new(chart: &time::Chart) -> Self {
        let value =
            |it: &time::ChartValue| ChartValue { key: shown(&it.key), unit: shown(&it.unit), is_level: it.is_level };
        let mut all = Vec::from_iter(&chart.tracks);
        let size =
            |track: &time::Track| sum(track.series.get(&0).into_iter().flat_map(Series::cells).map(|it| it.value));
        all.sort_by_cached_key(|(_, track)| Reverse(size(track)));
        let values = |tracks: &[(&Arc<str>, &time::Track)]| {
            let of_value = |value| {
                let mut totals = vec![0u64; chart.timeline.len()];
                let cells = tracks.iter().filter_map(|(_, track)| track.series.get(&value)).flat_map(Series::cells);
                cells.for_each(|cell| crate::profile::add(&mut totals[cell.slice as usize], cell.value));
                sparse(totals)
            };
            (0..chart.values.len()).map(of_value).collect()
        };
        let (names, (own, others)) = (chart.cgroups(), all.split_at(all.len().min(MOST_TRACKS)));
        let track = |one: &[(&Arc<str>, &time::Track)]| Track {
            name: shown(&names.cgroup_name(one[0].0)),
            path: shown(one[0].0),
            values: values(one),
        };
        let others =
            (!others.is_empty()).then(|| Track { name: "others".into(), path: String::new(), values: values(others) });
        Self {
            slice_ms: chart.timeline.slice_ns / 1_000_000,
            slices: slices(&chart.timeline),
            covered: milliseconds(&chart.timeline.covered),
            values: chart.values.iter().map(value).collect(),
            tracks: own.chunks(1).map(track).chain(others).collect(),
            notes: Vec::new(),
        }
    }
}

/// The page's figures by slice. Those of histograms are with each histogram.
#[derive(Serialize)]
pub struct Time {
    pub chart: Chart,
    /// For each row: the number of its cells, and then those.
    cells: Vec<u64>,
    /// A digit for each row, whose bits say that it has no stack, is truncated, and is unnamed.
    flaws: String,
    seen: Vec<u64>,
    dropped: Vec<u64>,
}

impl Time {
    pub fn new<'a>(profile: &Profile, rows: impl Iterator<Item = (&'a Stack, &'a Sums)>) -> Self {
        let (mut all, mut flaws) = (Vec::new(), String::new());
        for (stack, sums) in rows {
            all.push(sums.by_slice.cells().len() as u64);
            all.extend(cells(Some(&sums.by_slice)));
            let own = profile.flaws(stack);
            flaws.push(char::from(
                b'0' + u8::from(own.has_no_stack) + 2 * u8::from(own.is_truncated) + 4 * u8::from(own.is_unnamed),
            ));
        }
        let samples = profile.samples_by_slice();
        Self {
            chart: Chart::new(&time::Chart::of(profile)),
            cells: all,
            flaws,
            seen: samples.iter().map(|samples| samples.seen).collect(),
            dropped: samples.iter().map(|samples| sum(samples.dropped.values().copied())).collect(),
        }
    }
}
