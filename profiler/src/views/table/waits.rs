//! The code behind latency. Every wait ends in the same few kernel functions, so this ranks the callers instead.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use super::grid::Grid;
use super::left_out;
use crate::profile::{Frame, Functions, Measure, Place, Profile, Stack, add, sum};
use crate::units::{amount, grouped, share};
use crate::views::View;

const ROWS: usize = 10;
const CALLERS: usize = 3;

/// Writes a table for the chosen source, or else for each.
pub fn write(profile: &Profile, view: &View, measure: Measure, out: &mut dyn Write) -> io::Result<()> {
    let functions = Functions::of(profile);
    let all = (0..profile.columns.len()).map(Measure::Column);
    let measures: Vec<_> = if view.value.is_some() { vec![measure] } else { all.collect() };
    for measure in measures {
        let mut sums: BTreeMap<Vec<&str>, [u64; 2]> = BTreeMap::new();
        for (stack, row) in profile.stacks.iter().filter(|(_, row)| measure.of(row) > 0) {
            let [value, count] =
                sums.entry(managed_callers(profile, stack).unwrap_or_else(|| callers(&functions, stack))).or_default();
            add(value, measure.of(row));
            add(count, row.samples);
        }
        let mut rows: Vec<_> = sums.into_iter().collect();
        rows.sort_by_key(|&(_, [value, _])| Reverse(value));
        let (whole, limit) = (sum(rows.iter().map(|&(_, [value, _])| value)), view.limit.unwrap_or(ROWS));
        let mut grid = Grid::default();
        grid.row(["share", measure.key(profile), "count", "function ← its callers"]);
        for (names, [value, count]) in rows.iter().take(limit) {
            grid.row([share(*value, whole), amount(*value, measure.unit(profile)), grouped(*count), names.join(" ← ")]);
        }
        if !rows.is_empty() {
            writeln!(out)?;
            grid.write(view.width, out)?;
            left_out(rows.len(), limit, out)?;
        }
    }
    Ok(())
}

/// The innermost functions of `stack`: those in user code that have a name, or whatever it has if there are none.
fn callers<'a>(functions: &'a Functions<'_>, stack: &'a Stack) -> Vec<&'a str> {
    let inner_first = || functions.path(stack).rev().map(|function| functions.name(function));
    let user = || inner_first().filter(|name| !name.ends_with(Frame::KERNEL_SUFFIX));
    let named: Vec<_> = user().filter(|name| !name.starts_with('[')).take(CALLERS).collect();
    match user().find(|&name| name != Frame::TRUNCATED) {
        _ if !named.is_empty() => named,
        Some(_) => user().take(CALLERS).collect(),
        None => inner_first().take(CALLERS).collect(),
    }
}

/// In a stack with managed frames: the innermost functions outside the language's own library, and what they called.
fn managed_callers<'a>(profile: &'a Profile, stack: &Stack) -> Option<Vec<&'a str>> {
    let is_managed = |frame: &&Frame| matches!(frame.place, Place::Managed(_));
    let name = |frame: &'a Frame| frame.symbols.last().map(|symbol| &*symbol.name);
    let user = stack.frames.iter().rev().map(|&id| profile.frame(id)).filter(|frame| frame.place != Place::Kernel);
    let frames: Vec<_> = user.filter(|frame| !frame.symbols.is_empty()).collect();
    let first_managed = frames.iter().position(is_managed)?;
    let Some(own) = frames.iter().position(|frame| is_managed(frame) && !frame.is_of_standard_library()) else {
        return Some(frames.into_iter().filter(is_managed).filter_map(name).take(CALLERS).collect());
    };
    let called = frames[..own].iter().rev().find(|frame| own == first_managed || is_managed(frame));
    let callers = frames[own..].iter().copied().filter(is_managed);
    Some(called.copied().into_iter().chain(callers).filter_map(name).take(CALLERS).collect())
}
