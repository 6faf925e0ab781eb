//! Time in a saved file: from timelines, series and charts to their messages, and back.
//!
//! What is read is checked here, so that no other code meets a slice or a part that does not exist.

use anyhow::{Result, bail, ensure};
use profiler_common::bucket;

use super::proto;
use super::read::damaged;
use crate::formats::load::{self, MOST_COLUMNS, MOST_SLICES};
use crate::profile::time::{Chart, ChartValue, Figure, Series, Span, Timeline, Track, part};
use crate::profile::{Kind, Resource, Sums};

/// The slice at this `distance` from the one before, which it then replaces.
fn next_slice(before: &mut u32, distance: u64, slices: usize) -> Result<u32> {
    let slice = u64::from(*before).saturating_add(distance);
    ensure!(slice < slices as u64, damaged("a slice is missing"));
    *before = slice as u32;
    Ok(*before)
}

fn distance(before: &mut u32, slice: u32) -> u64 {
    (slice - std::mem::replace(before, slice)).into()
}

pub fn write_timeline(timeline: &Timeline) -> proto::Timeline {
    let (mut slices, mut end_ns) = (Vec::new(), 0);
    for (round_ns, span) in timeline.slices() {
        let numbers = [round_ns.wrapping_sub(end_ns), span.start_ns.wrapping_sub(round_ns), span.length_ns()];
        slices.extend(numbers.map(u64::cast_signed));
        end_ns = span.end_ns;
    }
    let covered = timeline.covered.iter().flat_map(|span| [span.start_ns, span.length_ns()]).collect();
    proto::Timeline { slice_ns: timeline.slice_ns, slices, covered }
}

pub fn read_timeline(proto::Timeline { slice_ns, slices, covered }: proto::Timeline) -> Result<Timeline> {
    load::limit(slices.len() / 3, MOST_SLICES, "slices")?;
    let covered = covered.as_chunks().0.iter().map(|&[start_ns, length_ns]| Span::new(start_ns, length_ns));
    let (mut timeline, mut end_ns) = (Timeline::new(slice_ns, Span::union(covered.collect())), 0u64);
    for &[gap_ns, late_ns, length_ns] in slices.as_chunks().0 {
        let round_ns = end_ns.wrapping_add_signed(gap_ns);
        let span = Span::new(round_ns.wrapping_add_signed(late_ns), length_ns.cast_unsigned());
        timeline.add_at(round_ns, span);
        end_ns = span.end_ns;
    }
    ensure!(3 * timeline.len() == slices.len(), damaged("a slice is cut short or repeated"));
    Ok(timeline)
}

pub fn write_row(sums: &Sums, kinds: &[Kind]) -> Vec<u64> {
    let (mut numbers, mut before) = (Vec::new(), 0);
    let mut slices = sums.by_slice.by_slice().peekable();
    while let Some(cells) = slices.next() {
        numbers.push(distance(&mut before, cells[0].slice));
        if slices.peek().is_some() {
            let value = |(part, _)| cells.iter().find(|cell| cell.part == part).map_or(0, |cell| cell.value);
            numbers.extend(sums.parts(kinds).map(value));
        }
    }
    numbers
}

/// The series of a row that has these `sums`, in a profile with so many `slices`.
pub fn read_row(numbers: &[u64], sums: &Sums, kinds: &[Kind], slices: usize) -> Result<Series> {
    let (mut series, mut before) = (Series::default(), 0);
    if slices == 0 {
        return Ok(series);
    }
    let mut left = Vec::from_iter(sums.parts(kinds));
    for numbers in numbers.chunks(1 + left.len()) {
        let slice = next_slice(&mut before, numbers[0], slices)?;
        for (index, (part, left)) in left.iter_mut().enumerate() {
            let value = numbers.get(1 + index).copied().unwrap_or(*left);
            *left = left.checked_sub(value).ok_or_else(|| damaged("the slices of a sample exceed its value"))?;
            series.add(slice, *part, value);
        }
    }
    ensure!(left.iter().all(|&(_, left)| left == 0), damaged("the slices of a sample fall short of its value"));
    Ok(series)
}

pub fn write_figure(cgroup: &str, figure: &Figure, series: &Series) -> proto::Figure {
    let (kind, name) = match figure {
        Figure::Histogram(key) => ("histogram", &**key),
        Figure::Level(key) => ("level", &**key),
        Figure::Behind(Resource::Cpu, holder) => ("waited_behind", &**holder),
        Figure::Behind(Resource::Device, holder) => ("block_waited_behind", &**holder),
    };
    let (mut cells, mut slice, mut part) = (Vec::new(), 0, 0);
    for cell in series.cells() {
        part = if cell.slice == slice { part } else { 0 };
        // The lowest value is a short number, and its complement a long one.
        let value = if cell.part == part::NOT_LOWEST { !cell.value } else { cell.value };
        cells.extend([distance(&mut slice, cell.slice), distance(&mut part, cell.part), value]);
    }
    proto::Figure { cgroup: cgroup.into(), kind: kind.into(), name: name.into(), cells }
}

pub fn read_figure(saved: &proto::Figure, slices: usize) -> Result<(Figure, Series)> {
    let figure = match &*saved.kind {
        "histogram" => Figure::Histogram(saved.name.clone()),
        "level" => Figure::Level(saved.name.clone()),
        "waited_behind" => Figure::Behind(Resource::Cpu, (*saved.name).into()),
        "block_waited_behind" => Figure::Behind(Resource::Device, (*saved.name).into()),
        _ => bail!(damaged("a series is of no known kind")),
    };
    let (mut series, mut before, mut part) = (Series::default(), 0, 0u32);
    for &[distance, step, value] in saved.cells.as_chunks().0 {
        let slice = next_slice(&mut before, distance, slices)?;
        part = if distance == 0 { part } else { 0 }.saturating_add(step.try_into().unwrap_or(u32::MAX));
        let is_known = part < part::bucket(bucket::BUCKETS as u16) || [part::HIGHEST, part::NOT_LOWEST].contains(&part);
        ensure!(is_known, damaged("a bucket is out of range"));
        series.add(slice, part, if part == part::NOT_LOWEST { !value } else { value });
    }
    Ok((figure, series))
}

pub fn write_chart(chart: &Chart) -> Result<proto::Chart> {
    let value = |ChartValue { key, unit, is_level }| proto::ChartValue { key, unit, is_level };
    let mut tracks = Vec::new();
    for (cgroup, track) in &chart.tracks {
        let mut numbers = Vec::new();
        for (&value, series) in &track.series {
            let mut before = 0;
            numbers.extend([value as u64, series.cells().len() as u64]);
            numbers.extend(series.cells().iter().flat_map(|cell| [distance(&mut before, cell.slice), cell.value]));
        }
        let container = track.container.as_ref().map(serde_json::to_vec).transpose()?.unwrap_or_default();
        tracks.push(proto::Track { cgroup: cgroup.to_string(), container, series: numbers });
    }
    Ok(proto::Chart { values: chart.values.iter().cloned().map(value).collect(), tracks })
}

pub fn read_chart(saved: proto::Chart, timeline: Timeline) -> Result<Chart> {
    load::limit(saved.values.len(), 2 * MOST_COLUMNS, "kinds of value")?;
    let values =
        saved.values.into_iter().map(|proto::ChartValue { key, unit, is_level }| ChartValue { key, unit, is_level });
    let mut chart = Chart { timeline, values: values.collect(), ..Chart::default() };
    for proto::Track { cgroup, container, series } in saved.tracks {
        let container =
            (!container.is_empty()).then(|| serde_json::from_slice(&container)).transpose().map_err(damaged)?;
        let (mut track, mut pairs) = (Track { container, ..Track::default() }, series.as_chunks().0.iter());
        while let Some(&[value, cells]) = pairs.next() {
            let part = chart.values.get(value as usize).ok_or_else(|| damaged("its chart lacks a value"))?.part();
            let (mut series, mut before) = (Series::default(), 0);
            for &[distance, value] in pairs.by_ref().take(cells as usize) {
                series.add(next_slice(&mut before, distance, chart.timeline.len())?, part, value);
            }
            track.series.insert(value as usize, series);
        }
        chart.tracks.insert(cgroup.into(), track);
    }
    Ok(chart)
}
