//! The code behind latency. Every wait ends in the same few kernel functions, so this ranks the callers instead.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use profiler_common::threads::state;

use super::grid::Grid;
use super::left_out;
use crate::profile::{Frame, Functions, Measure, Place, Profile, Stack, add, sum};
use crate::units::{amount, grouped, share};
use crate::views::View;

const ROWS: usize = 10;
/// Functions in a row: at least, and at most if the line has room. Waits for different things often share their innermost few.
const CALLERS: usize = 3;
const MOST_CALLERS: usize = 6;
const FIGURES_WIDTH: usize = 28;
const ARROW: &str = " ← ";

/// Writes a table for one source.
pub fn write(profile: &Profile, view: &View, measure: Measure, out: &mut dyn Write) -> io::Result<()> {
    let callers = Callers::new(profile, view);
    let rows = callers.rank(measure, |_| true);
    let whole = sum(rows.iter().map(|row| row.value));
    callers.write(&rows, (measure.key(profile), measure.unit(profile)), whole, view.limit.unwrap_or(ROWS), out)
}

pub struct Row {
    name: String,
    pub value: u64,
    pub count: Option<u64>,
}

/// Names stacks by their innermost functions.
pub struct Callers<'a> {
    profile: &'a Profile,
    functions: Functions<'a>,
    width: usize,
}

impl<'a> Callers<'a> {
    pub fn new(profile: &'a Profile, view: &View) -> Self {
        Self { profile, functions: Functions::of(profile), width: view.width }
    }

    /// The stacks that are `wanted`, largest first. Those that have the same name are one row.
    pub fn rank(&self, measure: Measure, wanted: impl Fn(&Stack) -> bool) -> Vec<Row> {
        let mut sums: BTreeMap<Vec<&str>, [u64; 2]> = BTreeMap::new();
        for (stack, row) in self.profile.stacks.iter().filter(|(stack, row)| measure.of(row) > 0 && wanted(stack)) {
            let mut names = managed_callers(self.profile, stack).unwrap_or_else(|| callers(&self.functions, stack));
            // Running code differs most at its leaf, so more callers would only split its rows.
            let is_running = self.profile.state(stack) == Some(state::RUNNING as usize);
            let room = if is_running { 0 } else { self.width.saturating_sub(FIGURES_WIDTH) };
            while names.len() > CALLERS && names.iter().map(|name| name.len() + 3).sum::<usize>() > room {
                names.pop();
            }
            let [value, count] = sums.entry(names).or_default();
            add(value, measure.of(row));
            add(count, row.samples);
        }
        let row =
            |(names, [value, count]): (Vec<&str>, [u64; 2])| Row { name: names.join(ARROW), value, count: Some(count) };
        let mut rows: Vec<_> = sums.into_iter().map(row).collect();
        // What stands for idle threads comes last, however large it is.
        rows.sort_by_key(|row| (row.name == Frame::IDLE, Reverse(row.value)));
        rows
    }

    pub fn write(
        &self,
        rows: &[Row],
        (title, unit): (&str, &str),
        whole: u64,
        limit: usize,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let Some(first) = rows.first() else { return Ok(()) };
        let (rows, idle) = rows.split_at(rows.len() - usize::from(rows[rows.len() - 1].name == Frame::IDLE));
        let whole = whole - sum(idle.iter().map(|row| row.value));
        let mut grid = Grid::default();
        grid.row(["share", title].into_iter().chain(first.count.map(|_| "count")).chain(["function ← its callers"]));
        for row in rows.iter().take(limit).chain(idle) {
            let share = if row.name == Frame::IDLE { String::new() } else { share(row.value, whole) };
            grid.row(
                [share, amount(row.value, unit)].into_iter().chain(row.count.map(grouped)).chain([row.name.clone()]),
            );
        }
        writeln!(out)?;
        grid.write(self.width, out)?;
        left_out(rows.len(), limit, out)
    }
}

/// The innermost functions of `stack`: those in user code that have a name, or whatever it has if there are none.
fn callers<'a>(functions: &'a Functions<'_>, stack: &'a Stack) -> Vec<&'a str> {
    let inner_first = || {
        functions
            .path(stack)
            .rev()
            .map(|function| functions.name(function))
            .filter(|name| !Frame::STATES.contains(name))
    };
    let user = || inner_first().filter(|name| !name.ends_with(Frame::KERNEL_SUFFIX));
    let named: Vec<_> = user()
        .filter(|name| !name.starts_with('[') && !name.starts_with("__futex_abstimed"))
        .take(MOST_CALLERS)
        .collect();
    match user().find(|&name| name != Frame::TRUNCATED) {
        _ if !named.is_empty() => named,
        Some(_) => user().take(MOST_CALLERS).collect(),
        None => inner_first().take(MOST_CALLERS).collect(),
    }
}

/// In a stack with managed frames: the innermost functions outside the language's own library, and what they called.
fn managed_callers<'a>(profile: &'a Profile, stack: &Stack) -> Option<Vec<&'a str>> {
    let is_managed = |frame: &&Frame| matches!(frame.place, Place::Managed(_));
    let name = |frame: &'a Frame| frame.symbols.last().map(|symbol| &*symbol.name);
    let user = profile
        .without_state(stack)
        .iter()
        .rev()
        .map(|&id| profile.frame(id))
        .filter(|frame| frame.place != Place::Kernel);
    let frames: Vec<_> = user.filter(|frame| !frame.symbols.is_empty()).collect();
    let first_managed = frames.iter().position(is_managed)?;
    let Some(own) = frames.iter().position(|frame| is_managed(frame) && !frame.is_of_standard_library()) else {
        return Some(frames.into_iter().filter(is_managed).filter_map(name).take(MOST_CALLERS).collect());
    };
    let called = frames[..own].iter().rev().find(|frame| own == first_managed || is_managed(frame));
    let callers = frames[own..].iter().copied().filter(|frame| is_managed(frame) && !frame.is_of_standard_library());
    Some(called.copied().into_iter().chain(callers).filter_map(name).take(MOST_CALLERS).collect())
}
