//! A row for each slice: its values, a bar, and the function that had most of it.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::{Context, Result, ensure};

use super::grid::Grid;
use super::{covers, notes};
use crate::clock_time::Local;
use crate::profile::diff::owner;
use crate::profile::time::{Chart, ChartValue, Resolution, Span};
use crate::profile::{Functions, Profile, add, sum};
use crate::sources;
use crate::text::printable;
use crate::units::{amount, share};
use crate::views::View;

const ROWS: usize = 120;
const BAR: usize = 16;
const SECOND_NS: u64 = 1_000_000_000;
const LISTED_GAPS: usize = 20;

pub fn most_rows(view: &View) -> usize {
    view.limit.unwrap_or(ROWS)
}

/// Gives `profile` as many slices as the view has room for.
pub fn prepare(profile: &mut Profile, view: &View) -> Result<()> {
    profile.ensure_slices();
    ensure!(
        profile.has_slices(),
        "--by time needs profiles that record their time, as those of `record`, `serve` and `perf record -k monotonic` do"
    );
    profile.coarsen_to(Resolution::slices(most_rows(view)));
    Ok(())
}

pub fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> Result<()> {
    let chart = Chart::of(profile);
    let value = chosen(&chart, view)?;
    rows(&chart, value, &busiest(profile, &chart.values[value].key, &chart.totals(value)), view, out)
}

/// The whole report for a `chart` that comes without stacks.
pub fn write_chart(chart: &Chart, note: Option<&str>, view: &View, out: &mut dyn Write) -> Result<()> {
    let value = chosen(chart, view)?;
    let keys = chart.values.iter().map(|value| &*value.key);
    let keys =
        Vec::from_iter(keys.filter(|&key| key != ChartValue::SAMPLES || key == chart.values[value].key)).join(", ");
    let recorded = amount(sum(chart.timeline.covered.iter().map(|span| span.length_ns())), "ns");
    writeln!(out, "{} over {recorded}\n{}", printable(&keys), covers(&chart.timeline.covered).unwrap_or_default())?;
    rows(chart, value, &[], view, out)?;
    let totals = "only the totals of these files were read; a shorter window also shows functions and notes";
    Ok(notes(&Vec::from_iter(note.into_iter().chain([totals]).map(String::from)), out)?)
}

/// The index of the value that the view asks for.
fn chosen(chart: &Chart, view: &View) -> Result<usize> {
    let wanted = view.value.as_deref().map(str::trim);
    let keys = || chart.values.iter().map(|value| &*value.key);
    keys().position(|key| wanted.is_none_or(|wanted| key.eq_ignore_ascii_case(wanted))).with_context(|| {
        format!(
            "the profile has no value called `{}`; it has {}",
            wanted.unwrap_or_default(),
            Vec::from_iter(keys()).join(", ")
        )
    })
}

/// For each slice, the function that has most of the value with this `key`, after its share of the slice's total.
fn busiest(profile: &Profile, key: &str, totals: &[u64]) -> Vec<String> {
    let Some(measure) = profile.measure(Some(key)) else { return Vec::new() };
    let (functions, mut slices) = (Functions::of(profile), vec![BTreeMap::<u32, u64>::new(); profile.timeline.len()]);
    let is_of_waits = profile.is_latency() || sources::is_of_spans(key);
    for (stack, sums) in &profile.stacks {
        let from_leaf = functions.of_frames(profile.without_state(stack)).rev();
        let Some(function) = owner(is_of_waits, from_leaf, |&function| functions.name(function)) else { continue };
        for (slice, value) in sums.by_slice.of(measure.part()) {
            add(slices[slice as usize].entry(function).or_default(), value);
        }
    }
    let text = |values: BTreeMap<u32, u64>, total| {
        let (&function, &most) = values.iter().max_by_key(|(_, value)| **value)?;
        Some(format!("{:>6} {}", share(most, total), functions.name(function)))
    };
    slices.into_iter().zip(totals).map(|(values, &total)| text(values, total).unwrap_or_default()).collect()
}

fn rows(chart: &Chart, chosen: usize, busiest: &[String], view: &View, out: &mut dyn Write) -> Result<()> {
    let totals = Vec::from_iter((0..chart.values.len()).map(|value| chart.totals(value)));
    // A filter leaves no history of levels.
    let is_shown = |&index: &usize| {
        let ChartValue { key, is_level, .. } = &chart.values[index];
        if *is_level {
            totals[index].iter().any(|&total| total > 0)
        } else {
            index == chosen || key != ChartValue::SAMPLES
        }
    };
    let shown = Vec::from_iter((0..chart.values.len()).filter(is_shown));
    ensure!(
        shown.contains(&chosen),
        "memory that is held is kept by time only for whole cgroups; leave out the filters"
    );
    let recorded_ns = chart.timeline.recorded_ns();
    let height = |slice: usize| {
        totals[chosen][slice] as f64
            / if chart.values[chosen].is_level { 1.0 } else { recorded_ns[slice].max(1) as f64 }
    };
    let mut slices = Vec::from_iter(chart.timeline.slices().enumerate());
    slices.sort_by_key(|&(_, (_, span))| span);
    // A sliver of a slice has too few samples to set the scale.
    let longest_ns = recorded_ns.iter().copied().max().unwrap_or(0);
    let highest =
        (0..slices.len()).filter(|&slice| recorded_ns[slice] >= longest_ns / 4).map(height).fold(0.0, f64::max);
    let offsets = foldhash::HashSet::from_iter(slices.iter().map(|&(_, (ns, _))| Local::of(ns).offset));
    let label = |ns: u64| {
        let Local { date, time, offset } = Local::of(ns);
        // Rows stay in line where slices are parts of a second.
        let zeros = if chart.timeline.slice_ns.is_multiple_of(SECOND_NS) || time.contains('.') { "" } else { ".000" };
        if offsets.len() > 1 { format!("{date} {time}{zeros} {offset}") } else { format!("{date} {time}{zeros}") }
    };

    let mut grid = Grid::default();
    let functions = if busiest.iter().any(|text| !text.is_empty()) { " busiest function" } else { "" };
    let keys = shown.iter().map(|&index| chart.values[index].key.clone());
    let last = format!(
        "{:BAR$}{functions}",
        if chosen == shown[0] { String::new() } else { format!("by {}", chart.values[chosen].key) }
    );
    grid.row(["from".into(), "for".into()].into_iter().chain(keys).chain([last]));
    // A few gaps are all listed, also those within a slice.
    let gaps = Span::gaps(&chart.timeline.covered);
    let least_ns = if gaps.len() <= LISTED_GAPS { 0 } else { chart.timeline.slice_ns };
    let mut gaps = gaps.filter(|gap| gap.length_ns() >= least_ns).peekable();
    let mut add_gaps = |grid: &mut Grid, before_ns: u64| {
        while let Some(gap) = gaps.next_if(|gap| gap.start_ns <= before_ns) {
            let (times, blanks) =
                ([label(gap.start_ns), amount(gap.length_ns(), "ns")], shown.iter().map(|_| String::new()));
            grid.row(times.into_iter().chain(blanks).chain(["gap: not recorded".into()]));
        }
    };
    for (slice, (round_ns, span)) in slices {
        add_gaps(&mut grid, span.start_ns);
        let figures = shown.iter().map(|&index| match (totals[index][slice], &chart.values[index]) {
            (0, ChartValue { is_level: true, .. }) => "-".into(),
            (total, value) => amount(total, &value.unit),
        });
        let bar = "█".repeat(((height(slice) / highest * BAR as f64).round() as usize).min(BAR));
        let last = format!("{bar:BAR$} {}", busiest.get(slice).map_or("", String::as_str));
        grid.row(
            [label(span.shown_start(round_ns)), amount(recorded_ns[slice], "ns")]
                .into_iter()
                .chain(figures)
                .chain([last]),
        );
    }
    add_gaps(&mut grid, u64::MAX);
    writeln!(out)?;
    Ok(grid.write(view.width, out)?)
}
