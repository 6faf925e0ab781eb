//! An annotation as tables: one for each source file, and one for each binary.

use std::collections::BTreeSet;
use std::io::{self, Write};

use super::{Annotation, Instruction, heaviest};
use crate::profile::{Cost, Module, SourceLine};
use crate::text::printable;
use crate::units::{amount, share};
use crate::views::View;
use crate::views::table::grid::Grid;
use crate::views::table::{function_summary, header, left_out, notes};

/// Lines or instructions with a value in each table. The heaviest are shown, in their own order.
const ROWS: usize = 30;
/// Lines and instructions that are shown on each side of one that has a value.
const LINES_AROUND: u32 = 2;
const INSTRUCTIONS_AROUND: usize = 3;

pub fn write(annotation: &Annotation, view: &View, out: &mut dyn Write) -> io::Result<()> {
    let Annotation { profile, function, measure, positions, .. } = *annotation;
    header(profile, out)?;
    writeln!(out, "\n{}", function_summary(profile, function, measure, positions.function))?;
    let lines = Vec::from_iter(&positions.lines);
    let hottest = lines.iter().filter(|(it, _)| it.line.is_some()).max_by_key(|(_, cost)| cost.rank());
    if let Some((SourceLine { file, line: Some(line) }, cost)) = hottest {
        let (file, share) =
            (printable(file.as_deref().unwrap_or("?")), share(cost.innermost, positions.function.total));
        writeln!(out, "Its hottest line is {file}:{line}, with {share} of it.")?;
    }
    if hottest.is_some() {
        for in_file in lines.chunk_by(|a, b| a.0.file == b.0.file) {
            write_lines(annotation, in_file, view, out)?;
        }
    }
    for (module, listing) in &annotation.listings {
        write_instructions(annotation, module, listing, view, out)?;
    }
    notes(&annotation.notes, out)
}

/// The first three cells of a row. They are empty for one without a value.
fn figures(annotation: &Annotation, cost: Cost) -> [String; 3] {
    let (whole, unit) = (annotation.positions.function.total, annotation.measure.unit(annotation.profile));
    let cells = || [share(cost.own, whole), share(cost.total, whole), amount(cost.total, unit)];
    if cost.total == 0 { Default::default() } else { cells() }
}

fn titles<'a>(annotation: &'a Annotation, rest: &[&'a str]) -> Vec<&'a str> {
    [&["self", "total", annotation.measure.key(annotation.profile)], rest].concat()
}

fn write_lines(
    annotation: &Annotation,
    lines: &[(&SourceLine, &Cost)],
    view: &View,
    out: &mut dyn Write,
) -> io::Result<()> {
    let (file, limit) = (&lines[0].0.file, view.limit.unwrap_or(ROWS));
    let source = file.as_deref().and_then(|path| annotation.sources.get(path));
    let chosen = heaviest(lines.iter().map(|(position, cost)| (position.line, cost.rank())), limit);
    let around =
        chosen.iter().flatten().flat_map(|it| it.saturating_sub(LINES_AROUND)..=it.saturating_add(LINES_AROUND));
    let around = around.filter(|&line| source.is_some_and(|source| source.line(line).is_some()));
    let shown = BTreeSet::from_iter(around.map(Some).chain(chosen.iter().copied()));

    let origin = source.map(|source| format!(", from {}", source.origin)).unwrap_or_default();
    let mut grid = Grid::default();
    grid.row(titles(annotation, &["line", &format!("{}{origin}", file.as_deref().unwrap_or("no file"))]));
    let mut previous = None;
    for &line in &shown {
        if source.is_some() && previous.zip(line).is_some_and(|(previous, line)| line - previous > 1) {
            grid.row(["", "", "", "…", ""]);
        }
        previous = line;
        let position = SourceLine { file: file.clone(), line };
        let cost = annotation.positions.lines.get(&position).copied().unwrap_or_default();
        let text = if line.is_none() { "[no line]" } else { annotation.source_line(&position).unwrap_or_default() };
        let number = line.map(|line| line.to_string()).unwrap_or_default();
        grid.row(figures(annotation, cost).into_iter().chain([number, text.into()]));
    }
    writeln!(out)?;
    grid.write(view.width, out)?;
    left_out(lines.len(), lines.iter().filter(|(position, _)| shown.contains(&position.line)).count(), out)
}

fn write_instructions(
    annotation: &Annotation,
    module: &Module,
    listing: &[Instruction],
    view: &View,
    out: &mut dyn Write,
) -> io::Result<()> {
    let sampled = || listing.iter().map(|it| it.cost.rank()).enumerate().filter(|&(_, (_, total))| total > 0);
    let follows =
        |index: usize| listing[index - 1].code.as_ref().is_some_and(|it| it.offsets.end == listing[index].offset);
    let mut shown = BTreeSet::new();
    for index in heaviest(sampled(), view.limit.unwrap_or(ROWS)) {
        let before = (1..=index).rev().take_while(|&it| follows(it)).map(|it| it - 1).take(INSTRUCTIONS_AROUND);
        let after = (index + 1..listing.len()).take_while(|&it| follows(it)).take(INSTRUCTIONS_AROUND);
        shown.extend(before.chain([index]).chain(after));
    }
    let has_code = listing.iter().any(|it| it.code.is_some());
    let mut grid = Grid::default();
    grid.row(titles(annotation, &["line", if has_code { "address" } else { "offset" }, &module.path]));
    for &index in &shown {
        if has_code && shown.first() != Some(&index) && !(shown.contains(&(index - 1)) && follows(index)) {
            grid.row(["", "", "", "", "…", ""]);
        }
        let Instruction { offset, code, cost, line } = &listing[index];
        let (place, text) = match code {
            Some(code) => (format!("{:x}", code.address), code.text.clone()),
            None => (format!("+{offset:#x}"), String::new()),
        };
        let line = line.map(|line| line.to_string()).unwrap_or_default();
        grid.row(figures(annotation, *cost).into_iter().chain([line, place, text]));
    }
    writeln!(out)?;
    grid.write(view.width, out)?;
    left_out(sampled().count(), sampled().filter(|(index, _)| shown.contains(index)).count(), out)
}
