//! Histograms: for each source a row of percentiles per cgroup, worst first, then a chart of each with its causes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use profiler_common::bucket;

use super::grid::{Grid, shortened};
use super::{cgroup_label, left_out};
use crate::profile::{Cgroup, Histogram, OpenWaits, Profile, Resource, add, sum};
use crate::sources::Source;
use crate::text::printable;
use crate::units::{amount, grouped, share};
use crate::views::View;

const ROWS: usize = 10;
const CULPRITS: usize = 5;
/// The most bars in a chart, and the length of the longest.
const BARS: u16 = 18;
const BAR_WIDTH: usize = 40;

type Row<'a> = (&'a str, &'a Cgroup, &'a Histogram);

pub fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> io::Result<()> {
    let mut sources: BTreeMap<&str, Vec<Row<'_>>> = BTreeMap::new();
    for (path, cgroup) in &profile.cgroups {
        for (source, histogram) in
            cgroup.sources().filter(|(source, it)| it.count > 0 || cgroup.open.contains_key(*source))
        {
            sources.entry(source).or_default().push((path, cgroup, histogram));
        }
    }
    let limit = view.limit.unwrap_or(ROWS);
    let together = profile.subtree("/");
    for (source, rows) in &mut sources {
        rows.sort_by_cached_key(|(_, cgroup, histogram)| {
            Reverse((histogram.quantile(0.99), histogram.max, cgroup.open.get(*source).map(|open| open.oldest_ns)))
        });
        writeln!(out, "\n{}", printable(&heading(source, &rows[0].2.unit)))?;
        let named = rows.iter().take(limit).map(|&(path, cgroup, _)| (cgroup_label(profile, path), cgroup));
        let all = (rows.len() > 1).then(|| (format!("all {} together", rows.len()), &together));
        let figures = named.chain(all).map(|(name, it)| (name, &it.histograms[*source], it.open.get(*source)));
        percentiles("cgroup", figures).write(view.width, out)?;
        left_out(rows.len(), limit, out)?;
    }
    for (source, rows) in &sources {
        rows.iter()
            .take(limit)
            .filter(|row| row.2.count > 0)
            .try_for_each(|&row| details(profile, source, row, view.width, out))?;
    }
    Ok(())
}

/// What the values of a source are, if it is one of ours.
pub fn meaning(source: &str) -> &'static str {
    Source::with_key(source).map_or("", |source| source.description.meaning)
}

/// What the waits of a source are shared among neighbours by, if they are.
pub fn blames(source: &str) -> Option<Resource> {
    Source::with_key(&source.to_ascii_lowercase())?.description.blames
}

/// A source with what its values are.
pub fn heading(source: &str, unit: &str) -> String {
    let what = if meaning(source).is_empty() { source.into() } else { format!("{source}: {}", meaning(source)) };
    if ["ns", "bytes", "count", ""].contains(&unit) { what } else { format!("{what}, in {unit}") }
}

fn percentiles<'a>(noun: &str, rows: impl Iterator<Item = (String, &'a Histogram, Option<&'a OpenWaits>)>) -> Grid {
    let (rows, mut grid) = (Vec::from_iter(rows), Grid::default());
    let open_columns = if rows.iter().any(|(.., open)| open.is_some()) { 2 } else { 0 };
    let titles = ["count", "p50", "p90", "p99", "p99.9", "max", "sum", "open", "oldest"];
    grid.row(titles[..7 + open_columns].iter().chain([&noun]));
    for (name, histogram, open) in rows {
        let values = histogram.summary().into_iter().chain([histogram.sum]);
        let values = values.map(|value| if histogram.count == 0 { "-".into() } else { amount(value, &histogram.unit) });
        let open = open.map_or(["0".into(), "-".into()], |open| [grouped(open.count), amount(open.oldest_ns, "ns")]);
        grid.row(
            [grouped(histogram.count)]
                .into_iter()
                .chain(values)
                .chain(open.into_iter().take(open_columns))
                .chain([name]),
        );
    }
    grid
}

fn details(profile: &Profile, source: &str, row: Row<'_>, width: usize, out: &mut dyn Write) -> io::Result<()> {
    let (path, cgroup, histogram) = row;
    writeln!(out, "\n{}", shortened(&printable(&format!("{source} in {}", cgroup_label(profile, path))), width))?;
    chart(histogram, BARS, BAR_WIDTH).write(usize::MAX, out)?;
    causes(profile, source, (path, cgroup), width, out)
}

/// What lies behind a cgroup's histogram: its memory levels, or who held the CPU or the device.
pub fn causes(
    profile: &Profile,
    source: &str,
    (path, cgroup): (&str, &Cgroup),
    width: usize,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut levels: Vec<_> = cgroup.levels(source).filter(|(_, level)| level.count > 0).collect();
    if !levels.is_empty() {
        levels.sort_by_key(|(_, level)| Reverse(level.sum));
        writeln!(out)?;
        percentiles("memory level", levels.into_iter().map(|(name, level)| (name.into(), level, None)))
            .write(width, out)?;
    }
    let Some(resource) = blames(source) else { return Ok(()) };
    let mut culprits: Vec<_> = cgroup.behind(resource).iter().filter(|(_, waited)| **waited > 0).collect();
    culprits.sort_by_key(|(_, waited)| Reverse(**waited));
    let whole = sum(culprits.iter().map(|(_, waited)| **waited));
    let mut grid = Grid::default();
    for (index, &(other, &waited)) in culprits.iter().take(CULPRITS).enumerate() {
        let name = if &**other == path { profile.own_tasks().into() } else { cgroup_label(profile, other) };
        grid.row([if index == 0 { "waited behind" } else { "" }, &share(waited, whole), &amount(waited, "ns"), &name]);
    }
    grid.write(width, out)?;
    left_out(culprits.len(), CULPRITS, out)?;
    match cgroup.throttled_ns.filter(|_| resource == Resource::Cpu) {
        Some(throttled @ 1..) => writeln!(out, "  throttled by its CPU limit for {}", amount(throttled, "ns")),
        _ => Ok(()),
    }
}

/// One bar for each run of buckets, with runs as short as will fit in `most_bars`, which is above 0.
pub fn chart(histogram: &Histogram, most_bars: u16, bar_width: usize) -> Grid {
    let mut grid = Grid::default();
    let (Some(&first), Some(&last)) = (histogram.buckets.keys().next(), histogram.buckets.keys().next_back()) else {
        return grid;
    };
    let page = bucket::PER_PAGE as u16;
    let mut runs = [2, 4, 8].into_iter().chain((1..).map(|pages| pages * page));
    let run = runs.find(|run| last / run - first / run < most_bars).unwrap_or(page);
    let mut counts = vec![0; usize::from(last / run - first / run) + 1];
    histogram
        .buckets
        .iter()
        .for_each(|(index, &count)| add(&mut counts[usize::from(index / run - first / run)], count));

    let most = counts.iter().copied().max().unwrap_or(0).max(1);
    let (mut position, quiet) = (first / run, |a: &u64, b: &u64| *a == 0 && *b == 0);
    for bars in counts.chunk_by(quiet) {
        let low = bucket::bounds(position * run).0.max(histogram.min);
        position += bars.len() as u16;
        let high = bucket::bounds((position * run).min(bucket::BUCKETS as u16) - 1).1.min(histogram.max);
        let [low, high] = [low, high].map(|bound| amount(bound, &histogram.unit));
        grid.row([
            format!("{low} – {high:>7}"),
            grouped(bars[0]),
            share(bars[0], histogram.count),
            bar(bars[0], most, bar_width),
        ]);
    }
    grid
}

/// A bar in eighths of a column. The tail matters most, so any count above 0 shows.
fn bar(count: u64, most: u64, width: usize) -> String {
    let eighths = (u128::from(count) * 8 * width as u128).div_ceil(most.into()) as usize;
    "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8]
}
