//! One function by source line and by instruction, as `annotate` shows it.

mod text;

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Result;
use serde_json::json;

use super::{View, table};
use crate::binaries::image::Disassembled;
use crate::naming::{CodeFiles, SourceText};
use crate::profile::{Cost, Language, Measure, Module, Place, Positions, Profile, SourceLine, add, sum};
use crate::units::share;

/// The most files of each kind that are looked for, and the most instructions that are read from each, heaviest first.
const MOST_FILES: usize = 16;
const MOST_INSTRUCTIONS: usize = 10_000;
/// A longer line, as minified code has, is cut.
const LONGEST_LINE: usize = 200;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum AnnotationFormat {
    /// Source and instructions, to read
    Table,
    /// Every line and instruction that has a value, for scripts
    Json,
}

pub struct Annotation<'a> {
    profile: &'a Profile,
    function: &'a str,
    measure: Measure,
    positions: &'a Positions,
    /// By the path that the frames have.
    sources: BTreeMap<&'a str, Source>,
    listings: Vec<(&'a Module, Vec<Instruction>)>,
    notes: Vec<String>,
}

struct Source {
    origin: String,
    lines: Vec<String>,
}

struct Instruction {
    offset: u64,
    /// There is none if the file was not found.
    code: Option<Disassembled>,
    /// It is zero for an instruction that is only a neighbour.
    cost: Cost,
    line: Option<u32>,
}

impl Source {
    fn line(&self, number: u32) -> Option<&str> {
        self.lines.get((number as usize).checked_sub(1)?).map(String::as_str)
    }
}

/// The `most` keys with the largest totals, in their own order.
fn heaviest<K: Ord, Total: Ord + Copy>(totals: impl IntoIterator<Item = (K, Total)>, most: usize) -> Vec<K> {
    let mut totals = Vec::from_iter(totals);
    totals.sort_by_key(|&(_, total)| std::cmp::Reverse(total));
    let mut keys = Vec::from_iter(totals.into_iter().take(most).map(|(key, _)| key));
    keys.sort();
    keys
}

impl<'a> Annotation<'a> {
    pub fn new(
        profile: &'a Profile,
        function: &'a str,
        measure: Measure,
        positions: &'a Positions,
        files: &CodeFiles,
    ) -> Self {
        let (sources, listings, notes) = (BTreeMap::new(), Vec::new(), table::all_notes(profile));
        let mut annotation = Self { profile, function, measure, positions, sources, listings, notes };
        annotation.read_sources(files);
        annotation.read_instructions(files);
        annotation.explain();
        annotation
    }

    fn read_sources(&mut self, files: &CodeFiles) {
        let mut totals = BTreeMap::new();
        for (position, cost) in self.positions.lines.iter().filter(|(position, _)| position.line.is_some()) {
            position.file.iter().for_each(|path| add(totals.entry(&**path).or_default(), cost.total));
        }
        for path in heaviest(totals, MOST_FILES) {
            let Some(SourceText { origin, text, has_changed }) = files.source(path) else {
                self.notes.push(format!("the text of {path} was not found; --source-dir names a folder that has it"));
                continue;
            };
            let sampled = self.positions.lines.keys().filter(|it| it.file.as_deref() == Some(path));
            if let Some(last) =
                sampled.filter_map(|it| it.line).max().filter(|&last| last as usize > text.lines().count())
            {
                self.notes.push(format!("the file from {origin} has no line {last}, so it is not the {path} that ran"));
                continue;
            }
            if has_changed {
                self.notes.push(format!("{path} was written after the capture began, so its lines may have moved"));
            }
            let shown = |line: &str| String::from_iter(line.chars().take(LONGEST_LINE)).replace('\t', "    ");
            let lines = text.trim_start_matches('\u{feff}').lines().map(shown).collect();
            self.sources.insert(path, Source { origin, lines });
        }
    }

    fn read_instructions(&mut self, files: &CodeFiles) {
        let modules = &self.positions.instructions;
        let totals = modules.values().map(|offsets| sum(offsets.values().map(|(cost, _)| cost.total))).enumerate();
        let read = heaviest(totals, MOST_FILES);
        for (index, (module, sampled)) in modules.iter().enumerate() {
            let offsets = heaviest(sampled.iter().map(|(&offset, (cost, _))| (offset, cost.total)), MOST_INSTRUCTIONS);
            let found = if read.contains(&index) { files.instructions(module, &offsets) } else { Vec::new() };
            let path = &module.path;
            if found.is_empty() {
                let advice = "--debug-dir names a folder that has that build";
                self.notes.push(format!("the code of {path} was not found, so only offsets in it are shown; {advice}"));
            } else if module.build_id.is_none() {
                self.notes.push(format!("{path} has no build id, so its instructions are wrong if it was built again"));
            }
            let new = |offset, code| Instruction { offset, code, cost: Cost::default(), line: None };
            let mut listing =
                BTreeMap::from_iter(found.into_iter().map(|it| (it.offsets.start, new(it.offsets.start, Some(it)))));
            for (&offset, (cost, position)) in sampled {
                // A caller's offset is inside its call instruction.
                let before = listing.range(..=offset).next_back().and_then(|(_, it)| it.code.as_ref());
                let start =
                    before.filter(|code| code.offsets.contains(&offset)).map_or(offset, |code| code.offsets.start);
                let instruction = listing.entry(start).or_insert_with(|| new(offset, None));
                add(&mut instruction.cost.own, cost.own);
                add(&mut instruction.cost.innermost, cost.innermost);
                instruction.cost.total =
                    instruction.cost.total.saturating_add(cost.total).min(self.positions.function.total);
                instruction.line = position.line;
            }
            self.listings.push((module, listing.into_values().collect()));
        }
    }

    /// Says why lines are missing, and how exact the positions are.
    fn explain(&mut self) {
        let Positions { function, lines, place, .. } = self.positions;
        let without_line = sum(lines.iter().filter(|(it, _)| it.line.is_none()).map(|(_, cost)| cost.total));
        let why = match place {
            Some(Place::File { .. }) => "build with -g, or give the debug files with --debug-dir",
            Some(Place::Kernel) => "a profile keeps no address in the kernel",
            Some(Place::Managed(Language::Php)) => "PHP records the line of a caller, but not of the running function",
            Some(Place::Managed(Language::Ruby)) => {
                "YJIT's code records none while it runs, and a method in C has none"
            }
            Some(Place::Managed(Language::Node)) => {
                "V8 records none in baseline code, or for the function that it interprets"
            }
            _ => "its frames record none",
        };
        if without_line > 0 {
            self.notes
                .push(format!("{} of it has no line: {why}", share(without_line.min(function.total), function.total)));
        }
        let key = self.measure.key(self.profile);
        let is_precise = self.profile.event(key).is_none_or(|event| event.precise_ip > 0 || !event.skids());
        if !self.listings.is_empty() && !is_precise {
            let advice = "with a PMU, `-e cycles:P` is exact";
            self.notes.push(format!(
                "{key} is not precise: a sample tends to land just after the slow instruction; {advice}"
            ));
        }
        if *place == Some(Place::Managed(Language::Java)) {
            let advice = "unless the VM has -XX:+UnlockDiagnosticVMOptions -XX:+DebugNonSafepoints";
            self.notes.push(format!("in compiled Java a sample gets the line of the next call or safepoint, {advice}"));
        }
    }

    fn source_line(&self, position: &SourceLine) -> Option<&str> {
        self.sources.get(position.file.as_deref()?)?.line(position.line?)
    }

    pub fn write(&self, format: AnnotationFormat, view: &View, out: &mut dyn Write) -> Result<()> {
        if format == AnnotationFormat::Table {
            return Ok(text::write(self, view, out)?);
        }
        let lines = self.positions.lines.iter().map(|(it, cost)| {
            json!({"file": it.file, "line": it.line, "self": cost.own, "total": cost.total, "source": self.source_line(it)})
        });
        let sampled = self.listings.iter().flat_map(|(module, listing)| listing.iter().map(move |it| (module, it)));
        let instructions = sampled.filter(|(_, it)| it.cost.total > 0).map(|(module, it)| {
            let (address, text) = it.code.as_ref().map(|code| (code.address, &code.text)).unzip();
            json!({
                "file": module.path, "build_id": module.build_id, "offset": it.offset, "address": address, "instruction": text,
                "line": it.line, "self": it.cost.own, "total": it.cost.total,
            })
        });
        let Self { profile, measure, .. } = *self;
        let document = json!({
            "function": self.function, "value": measure.key(profile), "unit": measure.unit(profile),
            "estimate": measure.is_estimate(profile), "self": self.positions.function.own, "total": self.positions.function.total,
            "lines": Vec::from_iter(lines), "instructions": Vec::from_iter(instructions), "notes": self.notes,
        });
        Ok(writeln!(out, "{document:#}")?)
    }
}
