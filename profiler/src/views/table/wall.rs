//! Wall time: how it divides among the states, and the code behind each.

use std::cmp::Reverse;
use std::io::{self, Write};

use super::waits::Callers;
use crate::profile::{Frame, Measure, Profile, Stack, sum};
use crate::units::{amount, share};
use crate::views::View;

const ROWS: usize = 10;
/// A state with less than one part in this many gets no table, and so small a row is left out.
const LEAST_PART: u64 = 200;

pub fn write(profile: &Profile, view: &View, measure: Measure, out: &mut dyn Write) -> io::Result<()> {
    let callers = Callers::new(profile, view);
    let total = |is_in: &dyn Fn(&Stack) -> bool| {
        sum(profile.stacks.iter().filter(|(it, _)| is_in(it)).map(|(_, sums)| measure.of(sums)))
    };
    let whole = total(&|stack| profile.state(stack).is_some());
    let mut states: Vec<_> =
        (0..Frame::STATES.len()).map(|state| (state, total(&|it| profile.state(it) == Some(state)))).collect();
    states.sort_by_key(|&(_, ns)| Reverse(ns));
    let part = |&(state, ns): &(usize, u64)| format!(", {} {}", share(ns, whole), Frame::state_name(state));
    let parts = String::from_iter(states.iter().filter(|_| whole > 0).map(part));
    let idle = match total(&|stack| profile.state(stack).is_none()) {
        0 => String::new(),
        ns => format!("; and {} {}", amount(ns, "ns"), Frame::IDLE),
    };
    writeln!(out, "\nwall: {} of threads' time{parts}{idle}", amount(whole, "ns"))?;
    for (state, _) in states.into_iter().filter(|&(_, ns)| ns > whole / LEAST_PART) {
        let mut rows = callers.rank(measure, |stack| profile.state(stack) == Some(state));
        rows.iter_mut().for_each(|row| row.count = None);
        let large = rows.iter().take(ROWS).filter(|row| row.value > whole / LEAST_PART).count().max(1);
        callers.write(
            &rows,
            (&format!("~{}", Frame::state_name(state)), "ns"),
            whole,
            view.limit.unwrap_or(large),
            out,
        )?;
    }
    Ok(())
}
