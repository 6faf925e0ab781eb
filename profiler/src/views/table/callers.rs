//! One function: who calls it, and what it calls.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::io::Write;

use anyhow::Result;

use super::grid::Grid;
use super::{all_notes, header, left_out, notes};
use crate::profile::{Cost, Functions, Measure, Neighbours, Profile};
use crate::text::printable;
use crate::units::{amount, share};
use crate::views::View;

const ROWS: usize = 20;

/// A sentence on how much of the profile a function has.
pub fn function_summary(profile: &Profile, function: &str, measure: Measure, cost: Cost) -> String {
    let (whole, estimate) = (measure.total(profile), if measure.is_estimate(profile) { "an estimated " } else { "" });
    let (total, key) = (amount(cost.total, measure.unit(profile)), measure.key(profile));
    let [of_all, own] = [cost.total, cost.own].map(|part| share(part, whole));
    // The tables of waits leave idle threads out of their shares.
    let has_idle = matches!(profile.folding_idle(), Cow::Owned(_));
    let idle = if has_idle { "; all includes idle threads" } else { "" };
    printable(&format!("{function}: {estimate}{total} {key}, {of_all} of all with its callees and {own} without{idle}"))
        .into()
}

pub fn write(profile: &Profile, function: &str, view: &View, out: &mut dyn Write) -> Result<()> {
    let (measure, functions) = (view.measure(profile)?, Functions::of(profile));
    let Neighbours { function: cost, callers, callees } = functions.neighbours(function, measure);
    header(profile, out)?;
    writeln!(out, "\n{}", function_summary(profile, function, measure, cost))?;
    for (title, rows) in [("called by", callers), ("calls", callees)].into_iter().filter(|(_, rows)| !rows.is_empty()) {
        let (mut rows, limit, mut grid) = (Vec::from_iter(rows), view.limit.unwrap_or(ROWS), Grid::default());
        rows.sort_by_key(|&(_, value)| Reverse(value));
        grid.row(["share", measure.key(profile), title]);
        for &(other, value) in rows.iter().take(limit) {
            grid.row([&share(value, cost.total), &amount(value, measure.unit(profile)), functions.name(other)]);
        }
        writeln!(out)?;
        grid.write(view.width, out)?;
        left_out(rows.len(), limit, out)?;
    }
    Ok(notes(&all_notes(profile), out)?)
}
