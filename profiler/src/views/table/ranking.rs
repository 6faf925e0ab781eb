//! Cgroups, processes, threads and functions, ranked by one value, with a column for each counter and ratio.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use super::grid::Grid;
use super::{cgroup_label, left_out, memory, status_text, waits, wall};
use crate::profile::{Column, Cost, Functions, Measure, Profile, Ratio, Status, Sums, sum};
use crate::sources;
use crate::units::{amount, percent, share};
use crate::views::{By, Sort, View};

const ROWS: usize = 20;
/// Rows of the cgroup table where it only introduces another.
const INTRODUCING_ROWS: usize = 10;

struct Row {
    name: String,
    sums: Sums,
    /// For a function, its value without and with that of its callees. The `sums` are those that it is ranked by.
    cost: Option<Cost>,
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
        By::Function | By::Line if view.sort == Sort::Total => {
            for &measure in of_samples.iter().take(1).chain(&of_waits).chain(&of_memory) {
                estimates |= Ranking { measure, ratios: profile.ratios(), ..ranking }.functions(out)?;
            }
            memory::explain(profile, &of_memory, out)?;
        }
        By::Function | By::Line => {
            // Whoever opens the profile of an OOM kill has come for the memory.
            let memory_first = profile.cgroups.values().any(|cgroup| cgroup.victims().next().is_some());
            memory::write(profile, view, if memory_first { &of_memory } else { &[] }, out)?;
            if let Some(&measure) = of_samples.first() {
                estimates |= Ranking { measure, ..ranking }.functions(out)?;
            }
            for measure in of_waits {
                let write = if measure.key(profile) == Column::WALL { wall::write } else { waits::write };
                write(profile, view, measure, out)?;
            }
            memory::write(profile, view, if memory_first { &[] } else { &of_memory }, out)?;
        }
        By::Thread => table(By::Thread, threads(profile), ROWS)?,
        By::Process => table(By::Process, processes(profile), ROWS)?,
        By::Cgroup | By::Time => {}
    }
    if estimates {
        let scaled = profile.events.iter().any(|event| event.scaled);
        let why = if scaled { "scaled from part of the time, or read" } else { "read" };
        writeln!(out, "\n~ an estimate: {why} at another event's samples")?;
    }
    if has_wall && view.by.is_of_code() {
        writeln!(out, "\n~ an estimate: each thread's time in a state is exact, and samples divide it among stacks")?;
    }
    Ok(())
}

fn cgroups(profile: &Profile) -> Vec<Row> {
    let row = |(path, sums)| Row { name: cgroup_label(profile, path), sums, cost: None };
    profile.sums_by_cgroup().into_iter().map(row).collect()
}

fn processes(profile: &Profile) -> Vec<Row> {
    let row =
        |((path, _), (name, sums))| Row { name: format!("{name} in {}", profile.cgroup_name(path)), sums, cost: None };
    profile.sums_by_process().into_iter().map(row).collect()
}

/// Threads of one name in one process share a row, unless the profile has their ids.
fn threads(profile: &Profile) -> Vec<Row> {
    let (processes, mut threads) = (profile.sums_by_process(), BTreeMap::<_, Sums>::new());
    for (stack, sums) in &profile.stacks {
        threads.entry((&*stack.cgroup, stack.pid, &*stack.comm, stack.tid)).or_default().add(sums);
    }
    let row = |((path, pid, comm, tid), sums): ((&str, u32, &str, u32), Sums)| {
        let thread = match (comm, tid) {
            ("", _) => "[no thread]".into(),
            (_, 0) => comm.into(),
            _ => format!("{comm} ({tid})"),
        };
        Row {
            name: format!("{thread} of {} in {}", processes[&(path, pid)].0, profile.cgroup_name(path)),
            sums,
            cost: None,
        }
    };
    threads.into_iter().map(row).collect()
}

/// Whether the table of sampled functions leaves this column to a table of its own.
fn has_own_table(column: &Column) -> bool {
    sources::is_of_spans(&column.key) || column.is_memory()
}

impl Ranking<'_> {
    fn functions(&self, out: &mut dyn Write) -> io::Result<bool> {
        let (functions, measure) = (Functions::of(self.profile), self.measure);
        let rows = functions.names().zip(functions.sums()).map(|(name, sums)| {
            let cost = Some(Cost { own: measure.of(&sums.own), total: measure.of(&sums.total), ..Cost::default() });
            (name, cost, if self.view.sort == Sort::Total { sums.total } else { sums.own })
        });
        let rows = rows.filter(|(.., sums)| measure.of(sums) > 0);
        let rows = rows.map(|(name, cost, sums)| Row { name: name.into(), sums, cost }).collect();
        self.table(self.view.by, rows, self.view.limit.unwrap_or(ROWS), out)
    }

    /// Writes one table, and returns whether it marked a column as an estimate.
    fn table(&self, by: By, mut rows: Vec<Row>, limit: usize, out: &mut dyn Write) -> io::Result<bool> {
        let Self { profile, measure, .. } = *self;
        rows.retain(|row| row.sums.samples > 0 || row.sums.values.iter().any(|&value| value > 0));
        if rows.is_empty() {
            return Ok(false);
        }
        rows.sort_by_key(|row| Reverse(measure.of(&row.sums)));
        let own = |row: &Row| row.cost.map_or(measure.of(&row.sums), |cost| cost.own);
        let whole = sum(rows.iter().map(own));

        let is_estimate = |column: &Column| {
            by != By::Cgroup && column.estimate && column.key != Column::WALL && !column.is_memory()
                || profile.event(&column.key).is_some_and(|event| event.scaled)
        };
        let marked = |name: &str, estimate: bool| format!("{}{name}", if estimate { "~" } else { "" });
        let (shares, noun): (&[&str], _) = match by {
            By::Function => (&["self", "total"], "function"),
            By::Line => (&["self", "total"], "line"),
            By::Thread => (&["share"], "thread"),
            By::Process => (&["share"], "process"),
            By::Cgroup => (&["share"], "cgroup"),
            By::Time => (&["share"], "time"),
        };
        // Beside a weight, the count tells few slow samples from many quick ones, unless it mixes several sources.
        let weighted = profile.stacks.keys().any(|stack| stack.weight_page.is_some());
        let one_source = profile.columns.iter().all(|column| column.samples == profile.columns[0].samples);
        let with_samples = measure == Measure::Samples || weighted && one_source && by != By::Cgroup;

        let mut grid = Grid::default();
        let mut header: Vec<String> = shares.iter().map(|&name| name.into()).collect();
        header.extend(with_samples.then(|| "samples".into()));
        let alone =
            profile.columns.iter().find(|it| by.is_of_code() && it.key == measure.key(profile) && has_own_table(it));
        let is_shown = |column: &Column| match alone {
            Some(alone) => column.key == alone.key,
            None => !by.is_of_code() || !has_own_table(column),
        };
        let is_marked = |column| is_estimate(column) || alone.is_some() && measure.is_estimate(profile);
        header.extend(profile.columns.iter().filter(|it| is_shown(it)).map(|it| marked(&it.key, is_marked(it))));
        let ratios = if alone.is_some() { &[] } else { &self.ratios[..] };
        header.extend(ratios.iter().map(|ratio| {
            marked(ratio.name, [ratio.numerator, ratio.denominator].iter().any(|&i| is_estimate(&profile.columns[i])))
        }));
        header.push(match measure {
            _ if by.is_of_code() && self.view.sort == Sort::Total => {
                format!("{noun} with its callees, by {}", measure.key(profile))
            }
            Measure::Column(1..) => format!("{noun}, by {}", measure.key(profile)),
            _ => noun.into(),
        });
        grid.row(header);
        for row in rows.iter().take(limit) {
            let mut cells = vec![share(own(row), whole)];
            cells.extend(row.cost.map(|cost| share(cost.total, whole)));
            cells.extend(with_samples.then(|| amount(row.sums.samples, "count")));
            cells.extend(self.figures(&row.sums.values, is_shown, ratios));
            cells.push(row.name.clone());
            grid.row(cells);
        }
        writeln!(out)?;
        grid.write(self.view.width, out)?;
        left_out(rows.len(), limit, out)?;
        Ok(profile.columns.iter().any(is_estimate))
    }

    fn figures(
        &self,
        values: &[u64],
        is_shown: impl Fn(&Column) -> bool,
        ratios: &[Ratio],
    ) -> impl Iterator<Item = String> {
        let counters = self.profile.columns.iter().zip(values).filter(move |(column, _)| is_shown(column)).map(
            |(column, &value)| match self.profile.status(&column.key) {
                Status::Counted => amount(value, &column.unit),
                status => status_text(status).into(),
            },
        );
        counters.chain(ratios.iter().map(|ratio| match ratio.of(values) {
            Some(value) if ratio.percent => percent(value),
            Some(value) => format!("{value:.2}"),
            None => "-".into(),
        }))
    }
}
