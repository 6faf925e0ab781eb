//! Cgroups, processes and functions, ranked by one value, with a column for each counter and ratio.

use std::cmp::Reverse;
use std::io::{self, Write};

use super::grid::Grid;
use super::{cgroup_label, left_out, memory, status_text, waits, wall};
use crate::profile::{Column, Functions, Measure, Profile, Ratio, Status, Sums, sum};
use crate::sources;
use crate::units::{amount, percent, share};
use crate::views::{By, View};

const ROWS: usize = 20;
/// Rows of the cgroup table where it only introduces another.
const INTRODUCING_ROWS: usize = 10;

struct Row {
    name: String,
    sums: Sums,
    /// For a function, its value with that of its callees.
    total: Option<u64>,
}

struct Ranking<'a> {
    profile: &'a Profile,
    view: &'a View,
    measure: Measure,
    ratios: Vec<Ratio>,
}

pub fn write(profile: &Profile, view: &View, measure: Measure, out: &mut dyn Write) -> io::Result<()> {
    let ranking = Ranking { profile, view, measure, ratios: profile.ratios() };
    let mut estimates = false;
    let mut table = |by, rows, limit| ranking.table(by, rows, view.limit.unwrap_or(limit), out).map(|e| estimates |= e);
    let is_only_memory = profile.columns.first().is_some_and(Column::is_memory) && profile.events.is_empty();
    // The tables of latency and memory have a row for each cgroup already, and another tool's profile has no cgroups.
    if view.by == By::Cgroup {
        table(By::Cgroup, cgroups(profile), 5 * ROWS)?;
    } else if !profile.is_latency() && !is_only_memory && profile.cgroups.keys().any(|path| path.starts_with('/')) {
        table(By::Cgroup, cgroups(profile), INTRODUCING_ROWS)?;
    }
    // Stacks of waits are ranked by their callers. With no --value, each such column has its table after that of the samples.
    let is_of_waits = |measure: &Measure| profile.is_latency() || sources::is_of_spans(measure.key(profile));
    let all =
        (0..profile.columns.len()).map(Measure::Column).filter(|it| profile.status(it.key(profile)) == Status::Counted);
    let measures = if view.value.is_some() || profile.columns.is_empty() { vec![measure] } else { all.collect() };
    let is_of_memory =
        |measure: &Measure| matches!(*measure, Measure::Column(index) if profile.columns[index].is_memory());
    let (of_memory, others): (Vec<_>, Vec<_>) = measures.into_iter().partition(is_of_memory);
    let (of_waits, mut of_samples): (Vec<_>, Vec<_>) = others.into_iter().partition(is_of_waits);
    let has_wall = of_waits.iter().any(|measure| measure.key(profile) == Column::WALL);
    of_samples.retain(|measure| !has_wall || measure.key(profile) != "cpu-clock");
    match view.by {
        By::Function => {
            // Whoever opens the profile of an OOM kill has come for the memory.
            let memory_first = profile.cgroups.values().any(|cgroup| cgroup.victims().next().is_some());
            memory::write(profile, view, if memory_first { &of_memory } else { &[] }, out)?;
            if let Some(&measure) = of_samples.first() {
                let ranking = Ranking { measure, ..ranking };
                estimates |=
                    ranking.table(By::Function, functions(profile, measure), view.limit.unwrap_or(ROWS), out)?;
            }
            for measure in of_waits {
                let write = if measure.key(profile) == Column::WALL { wall::write } else { waits::write };
                write(profile, view, measure, out)?;
            }
            memory::write(profile, view, if memory_first { &[] } else { &of_memory }, out)?;
        }
        By::Process => table(By::Process, processes(profile), ROWS)?,
        By::Cgroup => {}
    }
    if estimates {
        let scaled = profile.events.iter().any(|event| event.scaled);
        let why = if scaled { "scaled from part of the time, or read" } else { "read" };
        writeln!(out, "\n~ an estimate: {why} at another event's samples")?;
    }
    if has_wall && view.by == By::Function {
        writeln!(out, "\n~ an estimate: each thread's time in a state is exact, and samples divide it among stacks")?;
    }
    Ok(())
}

fn cgroups(profile: &Profile) -> Vec<Row> {
    let row = |(path, sums)| Row { name: cgroup_label(profile, path), sums, total: None };
    profile.sums_by_cgroup().into_iter().map(row).collect()
}

fn processes(profile: &Profile) -> Vec<Row> {
    let row =
        |((path, _), (name, sums))| Row { name: format!("{name} in {}", profile.cgroup_name(path)), sums, total: None };
    profile.sums_by_process().into_iter().map(row).collect()
}

fn functions(profile: &Profile, measure: Measure) -> Vec<Row> {
    let functions = Functions::of(profile);
    let leaves = functions.names().zip(functions.sums()).filter(|(_, sums)| measure.of(&sums.own) > 0);
    leaves.map(|(name, sums)| Row { name: name.into(), total: Some(measure.of(&sums.total)), sums: sums.own }).collect()
}

impl Ranking<'_> {
    /// Writes one table, and returns whether it marked a column as an estimate.
    fn table(&self, by: By, mut rows: Vec<Row>, limit: usize, out: &mut dyn Write) -> io::Result<bool> {
        let Self { profile, measure, .. } = *self;
        rows.retain(|row| row.sums.samples > 0 || row.sums.values.iter().any(|&value| value > 0));
        if rows.is_empty() {
            return Ok(false);
        }
        rows.sort_by_key(|row| Reverse(measure.of(&row.sums)));
        let whole = sum(rows.iter().map(|row| measure.of(&row.sums)));

        let is_estimate = |column: &Column| {
            by != By::Cgroup && column.estimate && column.key != Column::WALL && !column.is_memory()
                || profile.event(&column.key).is_some_and(|event| event.scaled)
        };
        let marked = |name: &str, estimate: bool| format!("{}{name}", if estimate { "~" } else { "" });
        let (shares, noun): (&[&str], _) = match by {
            By::Function => (&["self", "total"], "function"),
            By::Process => (&["share"], "process"),
            By::Cgroup => (&["share"], "cgroup"),
        };
        // Beside a weight, the count tells few slow samples from many quick ones, unless it mixes several sources.
        let weighted = profile.stacks.keys().any(|stack| stack.weight_page.is_some());
        let one_source = profile.columns.iter().all(|column| column.samples == profile.columns[0].samples);
        let with_samples = measure == Measure::Samples || weighted && one_source && by != By::Cgroup;

        let mut grid = Grid::default();
        let mut header: Vec<String> = shares.iter().map(|&name| name.into()).collect();
        header.extend(with_samples.then(|| "samples".into()));
        let is_shown =
            |column: &Column| by != By::Function || !sources::is_of_spans(&column.key) && !column.is_memory();
        header.extend(
            profile.columns.iter().filter(|it| is_shown(it)).map(|column| marked(&column.key, is_estimate(column))),
        );
        header.extend(self.ratios.iter().map(|ratio| {
            marked(ratio.name, [ratio.numerator, ratio.denominator].iter().any(|&i| is_estimate(&profile.columns[i])))
        }));
        header.push(match measure {
            Measure::Column(1..) => format!("{noun}, by {}", measure.key(profile)),
            _ => noun.into(),
        });
        grid.row(header);
        for row in rows.iter().take(limit) {
            let mut cells = vec![share(measure.of(&row.sums), whole)];
            cells.extend(row.total.map(|total| share(total, whole)));
            cells.extend(with_samples.then(|| amount(row.sums.samples, "count")));
            cells.extend(self.figures(&row.sums.values, is_shown));
            cells.push(row.name.clone());
            grid.row(cells);
        }
        writeln!(out)?;
        grid.write(self.view.width, out)?;
        left_out(rows.len(), limit, out)?;
        Ok(profile.columns.iter().any(is_estimate))
    }

    fn figures(&self, values: &[u64], is_shown: impl Fn(&Column) -> bool) -> impl Iterator<Item = String> {
        let counters = self.profile.columns.iter().zip(values).filter(move |(column, _)| is_shown(column)).map(
            |(column, &value)| match self.profile.status(&column.key) {
                Status::Counted => amount(value, &column.unit),
                status => status_text(status).into(),
            },
        );
        counters.chain(self.ratios.iter().map(|ratio| match ratio.of(values) {
            Some(value) if ratio.percent => percent(value),
            Some(value) => format!("{value:.2}"),
            None => "-".into(),
        }))
    }
}
