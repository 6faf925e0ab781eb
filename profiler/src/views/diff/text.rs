//! A comparison in words and tables, for a terminal or a pull request.

use std::io::{self, Write};

use crate::profile::diff::{Change, Diff, Per, Subject, Verdict, new_failure};
use crate::text::printable;
use crate::units::{fraction, grouped};
use crate::views::View;
use crate::views::table::grid::{Grid, shortened};
use crate::views::table::{self, over, trust};

/// A table has this many rows, and up to `MOST_ROWS` if that many changed.
const ROWS: usize = 12;
const MOST_ROWS: usize = 40;
/// An unchanged function below this share of the total is left out, unless a number of rows was asked for.
const LEAST_SHARE: f64 = 0.01;
/// The longest name in a Markdown table. Code hosts limit the size of a comment on a pull request.
const MARKDOWN_NAME: usize = 120;
const LEGEND: &str = "Ranges cover sampling error at 99% on each side, not a noisy machine.";

struct Section {
    noun: &'static str,
    /// Figures, then a name.
    rows: Vec<[String; 6]>,
    left_out: usize,
}

impl Section {
    fn header(&self) -> [&str; 6] {
        ["base", "new", "change", "range", "verdict", self.noun]
    }
}

pub fn per(diff: &Diff<'_>) -> Option<&'static str> {
    match diff.question.per {
        Per::Capture => None,
        Per::Second => Some("second"),
        Per::Work(_) => Some("unit of work"),
    }
}

/// The name of the figure that gets the verdict.
pub fn subject(diff: &Diff<'_>) -> String {
    let per = per(diff).map(|per| format!(" per {per}")).unwrap_or_default();
    match &diff.question.subject {
        Subject::Total => format!("{}{per}", diff.key),
        Subject::Function(name) => format!("{}{per} in {name}", diff.key),
        Subject::Percentile(percentile) => format!("p{percentile} of {}", diff.key),
    }
}

/// The answer, in one line.
pub fn verdict(diff: &Diff<'_>) -> String {
    let (change, subject) = (&diff.subject, subject(diff));
    let opening = match change.verdict {
        Verdict::Increase => "Increase",
        Verdict::Decrease => "Decrease",
        Verdict::NoDetectableChange => "No detectable change",
    };
    let [base, new] = [change.base, change.new].map(|value| fraction(value, &diff.unit));
    format!("{opening} in {subject}: {base} → {new}, {} ({})", relative(change), range(change))
}

/// What `--fail-above` decided, if it was given.
pub fn gate(diff: &Diff<'_>) -> Option<String> {
    let limit = diff.question.fail_above?;
    if let Some(status) = new_failure(diff.profiles) {
        return Some(failed_command(status));
    }
    Some(match diff.trips() {
        true => format!(
            "Gate failed: the change is at least {}, above the limit of {limit}%.",
            signed(diff.subject.low_percent)
        ),
        false => format!("Gate passed: the change is not surely above the limit of {limit}%."),
    })
}

/// Why the gate fails where the new profile's command ended with `status`.
pub fn failed_command(status: u8) -> String {
    format!("Gate failed: the new command failed with status {status}, and the base's did not.")
}

fn signed(percent: f64) -> String {
    match percent.abs() {
        f64::INFINITY => "+∞".into(),
        9999.5.. => ">+9999%".into(),
        99.95.. => format!("{percent:+.0}%"),
        _ => format!("{percent:+.1}%"),
    }
}

fn relative(change: &Change) -> String {
    if change.percent.is_finite() { signed(change.percent) } else { "new".into() }
}

fn range(change: &Change) -> String {
    format!("{} to {}", signed(change.low_percent), signed(change.high_percent))
}

fn section<'a>(noun: &'static str, view: &View, rows: Vec<(&'a Change, &'a str, String)>) -> Option<Section> {
    let changed = rows.iter().rposition(|(change, ..)| change.verdict != Verdict::NoDetectableChange);
    let limit = view.limit.unwrap_or(changed.map_or(0, |last| last + 1).clamp(ROWS, MOST_ROWS));
    let cells = |(change, unit, name): (&Change, &str, String)| {
        let verdict = match change.verdict {
            Verdict::Increase => "▲ more",
            Verdict::Decrease => "▼ less",
            Verdict::NoDetectableChange => "noise",
        };
        [fraction(change.base, unit), fraction(change.new, unit), relative(change), range(change), verdict.into(), name]
    };
    let left_out = rows.len().saturating_sub(limit);
    (!rows.is_empty()).then(|| Section { noun, rows: rows.into_iter().take(limit).map(cells).collect(), left_out })
}

fn sections(diff: &Diff<'_>, view: &View) -> impl Iterator<Item = Section> {
    let unit = &*diff.unit;
    // One cgroup would only repeat the total, which the verdict may have given already.
    let mut cgroups: Vec<_> = diff.cgroups.iter().map(|row| (&row.change, unit, row.name.clone())).collect();
    if cgroups.len() == 1 {
        cgroups.clear();
    }
    if diff.question.subject != Subject::Total {
        cgroups.insert(0, (&diff.total, unit, format!("all ({})", diff.key)));
    }
    let percentiles = diff.percentiles.iter();
    let percentiles = percentiles
        .map(|row| (&row.change, &*row.unit, format!("p{} {} in {}", row.percentile, row.source, row.cgroup)));
    let least = if view.limit.is_some() { 0.0 } else { diff.total.base.max(diff.total.new) * LEAST_SHARE };
    let matters = |own: &Change| own.base.max(own.new) > least || own.verdict != Verdict::NoDetectableChange;
    let leaves = diff.functions.iter().filter(|row| matters(&row.own));
    let functions = leaves.map(|row| (&row.own, unit, row.name.clone()));
    [("cgroup", cgroups), ("percentile", percentiles.collect()), ("function (self)", functions.collect())]
        .into_iter()
        .filter_map(|(noun, rows)| section(noun, view, rows))
}

fn sources(diff: &Diff<'_>) -> [String; 2] {
    [("base", diff.profiles[0]), ("new", diff.profiles[1])].map(|(name, profile)| {
        let covers = table::covers(&profile.covered()).map(|covers| format!("; {covers}")).unwrap_or_default();
        format!("{name}{}, {}{covers}", over(profile), trust(profile))
    })
}

pub fn table(diff: &Diff<'_>, view: &View, out: &mut dyn Write) -> io::Result<()> {
    [verdict(diff)].into_iter().chain(gate(diff)).try_for_each(|line| writeln!(out, "{}", printable(&line)))?;
    for section in sections(diff, view) {
        let mut grid = Grid::default();
        grid.row(section.header());
        section.rows.iter().for_each(|row| grid.row(row));
        writeln!(out)?;
        grid.write(view.width, out)?;
        table::left_out(section.left_out, 0, out)?;
    }
    let [base, new] = sources(diff);
    writeln!(out, "\n{}\n{}\n{LEGEND}", printable(&base), printable(&new))?;
    table::notes(&diff.notes, out)
}

/// `text` as a code span, in which Markdown sees no markup, links or mentions.
fn code(text: &str) -> String {
    let text = printable(text);
    let fence = "`".repeat(text.split(|c| c != '`').map(str::len).max().unwrap_or(0) + 1);
    let space = if fence.len() > 1 || text.is_empty() { " " } else { "" };
    format!("{fence}{space}{text}{space}{fence}")
}

/// Like [`code`], for a cell of a table. A `|` ends the cell even inside a code span, so it is escaped as `\|`. If the
/// name already has a backslash before the `|`, that would escape our backslash, so a space is put between them.
fn cell(text: &str) -> String {
    code(&shortened(text, MARKDOWN_NAME)).replace("\\|", "\\ |").replace('|', "\\|")
}

pub fn markdown(diff: &Diff<'_>, view: &View, out: &mut dyn Write) -> io::Result<()> {
    let subject = subject(diff);
    writeln!(
        out,
        "**{}**",
        verdict(diff).replacen(&format!(" in {subject}:"), &format!(" in {}:", code(&subject)), 1)
    )?;
    gate(diff).map_or(Ok(()), |gate| writeln!(out, "\n{gate}"))?;
    for section in sections(diff, view) {
        writeln!(out, "\n| {} | {} |", section.noun, section.header()[..5].join(" | "))?;
        writeln!(out, "| --- | ---: | ---: | ---: | ---: | --- |")?;
        for [figures @ .., name] in &section.rows {
            writeln!(out, "| {} | {} |", cell(name), figures.join(" | "))?;
        }
        if section.left_out > 0 {
            writeln!(out, "\n… and {} more", grouped(section.left_out as u64))?;
        }
    }
    writeln!(out, "\n{LEGEND}\n")?;
    sources(diff).iter().chain(&diff.notes).try_for_each(|line| writeln!(out, "- {}", code(line)))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_cannot_leave_its_cell() {
        let names = ["operator|", "a`@all`<img>", "x\\|y\n"];
        assert_eq!(names.map(super::cell), ["`operator\\|`", "`` a`@all`<img> ``", "`x\\ \\|y\\n`"]);
    }
}
