//! How to leave the frame at each address of a binary.
//!
//! There are four sources, and each has only the code that those before it have left: `.eh_frame`, Go's own tables,
//! `.debug_frame`, and the machine code itself.

mod call_frames;
mod go;
mod machine_code;
mod recipe;
#[cfg(test)]
mod tests;

use std::ops::Range;

use anyhow::{Result, ensure};
use object::elf;
use profiler_common::unwind::program::{CFA, RETURN, TEMPORARY, ZERO, opcode};
use profiler_common::unwind::{Arch, Rule, origin};
use serde::{Deserialize, Serialize};

use self::machine_code::{Code, Finding, Flow};
use self::recipe::Recipe;
use super::{Part, find};

const MOST_FUNCTIONS: usize = 4 << 20;
const STUBS: [&str; 4] = [".plt", ".plt.sec", ".plt.got", ".iplt"];

/// Takes an address and the entry that holds from there on: a rule, and its program if it has one. They come in any order.
/// Of two at one address the later holds.
pub type Sink<'a> = &'a mut dyn FnMut(u64, &[u64]) -> Result<()>;

/// How far to go for the code of a file. Following machine code takes many times as long as reading tables.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Effort {
    TablesOnly,
    AlsoMachineCode,
}

/// Gives `sink` the entries for all code of `binary`.
pub fn describe(binary: &Part, debug: Option<&Part>, effort: Effort, sink: Sink) -> Result<()> {
    read(binary, debug, effort, Some(sink)).map(drop)
}

/// The addresses of each function, or of each part of one, in rising order.
pub fn functions(binary: &Part, debug: Option<&Part>, effort: Effort) -> Vec<Range<u64>> {
    read(binary, debug, effort, None).unwrap_or_default()
}

fn read(binary: &Part, debug: Option<&Part>, effort: Effort, sink: Option<Sink>) -> Result<Vec<Range<u64>>> {
    let Some(mut rows) = Rows::new(binary, sink) else { return Ok(Vec::new()) };
    rows.stage(call_frames::add_eh_frame)?;
    rows.stage(go::add)?;
    for file in [Some(binary), debug].into_iter().flatten() {
        rows.stage(|rows| call_frames::add_debug_frame(rows, file))?;
    }
    if !binary.headers.is_64 {
        rows.add_for_the_rest(Rule::GUESS)?;
        return Ok(rows.functions);
    }
    rows.stage(Rows::add_stubs)?;
    match effort {
        Effort::TablesOnly => rows.add_for_the_rest(Rule::LOST)?,
        Effort::AlsoMachineCode => rows.stage(|rows| rows.add_derived(&symbols_of_functions(binary)))?,
    }
    if rows.sink.is_some() {
        rows.add_fiber_roots()?;
    }
    Ok(rows.functions)
}

struct Rows<'a, 'sink> {
    binary: &'a Part,
    sink: Option<Sink<'sink>>,
    recipe: Recipe,
    /// The code that earlier stages have left, in rising order.
    bare: Vec<Range<u64>>,
    functions: Vec<Range<u64>>,
    /// Addresses that a library for fibers may plant as a return address.
    fiber_roots: Vec<u64>,
}

impl<'a, 'sink> Rows<'a, 'sink> {
    fn new(binary: &'a Part, sink: Option<Sink<'sink>>) -> Option<Self> {
        let headers = &binary.headers;
        let sections = headers.sections.iter().filter(|section| section.executable);
        let mut code: Vec<_> = sections.map(|section| section.addresses.clone()).collect();
        if code.is_empty() {
            let segments = headers.segments.iter().filter(|segment| segment.executable);
            code.extend(segments.map(|segment| segment.address..segment.address.saturating_add(segment.file_size)));
        }
        code.sort_unstable_by_key(|range| range.start);
        code.dedup_by(|next, kept| next.start < kept.end);
        let recipe = Recipe::new(headers.arch()?);
        Some(Self { binary, sink, recipe, bare: code, functions: Vec::new(), fiber_roots: Vec::new() })
    }

    fn add(&mut self, address: u64, entry: impl FnOnce(&mut Recipe) -> &[u64]) -> Result<()> {
        self.sink.as_mut().map_or(Ok(()), |sink| sink(address, entry(&mut self.recipe)))
    }

    fn add_for_the_rest(&mut self, rule: Rule) -> Result<()> {
        self.bare.clone().into_iter().try_for_each(|gap| self.add(gap.start, |recipe| recipe.only(rule)))
    }

    fn is_bare(&self, address: u64) -> bool {
        self.bare[..self.bare.partition_point(|gap| gap.start <= address)].last().is_some_and(|gap| address < gap.end)
    }

    /// Says whether the function is new. If so, the caller has to add its rows.
    fn add_function(&mut self, function: Range<u64>) -> Result<bool> {
        ensure!(self.functions.len() < MOST_FUNCTIONS, "it has over {MOST_FUNCTIONS} functions");
        // The code that a signal handler returns to is described from one byte earlier.
        let is_new =
            !function.is_empty() && self.is_bare(function.start + u64::from(function.end - function.start > 1));
        self.functions.extend(is_new.then_some(function));
        Ok(is_new)
    }

    /// Runs one source, and then takes its functions out of the code that is left.
    fn stage(&mut self, add: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let known = self.functions.len();
        if !self.bare.is_empty() {
            add(self)?;
        }
        if self.functions.len() > known {
            self.functions.sort_by_key(|function| function.start);
            self.bare = without(&self.bare, &self.functions);
        }
        Ok(())
    }

    /// Some linkers do not describe the stubs through which a binary calls other libraries.
    fn add_stubs(&mut self) -> Result<()> {
        for name in STUBS {
            let Some(stubs) = self.binary.headers.section(name).map(|section| section.addresses.clone()) else {
                continue;
            };
            if !self.add_function(stubs.clone())? {
                continue;
            }
            match (self.recipe.arch, name) {
                (Arch::X86_64, ".plt") => self.add(stubs.start, |recipe| recipe.entry(lazy_x86_stub))?,
                _ => self.add(stubs.start, Recipe::frameless)?,
            }
        }
        Ok(())
    }

    fn add_derived(&mut self, entries: &[u64]) -> Result<()> {
        let mut ranges = Vec::new();
        for gap in self.bare.clone() {
            // Most gaps only align the next function. Reading them would bring the whole file into memory.
            let is_padding = gap.end - gap.start < 16 && gap.end % 16 == 0 && !self.starts_section(gap.start);
            self.add(gap.start, |recipe| recipe.only(if is_padding { Rule::PLANTED } else { Rule::LOST }))?;
            let bytes = self.binary.at(gap.start).and_then(|bytes| bytes.get(..(gap.end - gap.start) as usize));
            ranges.extend(bytes.filter(|_| !is_padding).map(|bytes| (gap.start, bytes)));
        }
        let code = Code { arch: self.recipe.arch, ranges: &ranges, entries, root: self.binary.headers.entry };
        let functions = code.derive(&mut |address, finding| self.add_finding(address, finding))?;
        self.functions.extend(functions);
        Ok(())
    }

    fn add_finding(&mut self, address: u64, finding: Finding) -> Result<()> {
        self.add(address, |recipe| match finding {
            Finding::Frame(state) if state.is_root() => recipe.only(Rule::ROOT),
            Finding::Frame(state) => recipe.entry(|recipe| state.write(recipe)),
            Finding::SignalReturn => recipe.signal(),
            Finding::NoCall => recipe.only(Rule::PLANTED),
            Finding::InFrameChain => recipe.only(Rule::GUESS),
            Finding::Unsure => recipe.only(Rule::LOST),
        })
    }

    fn starts_section(&self, address: u64) -> bool {
        self.binary.headers.sections.iter().any(|section| section.addresses.start == address)
    }

    /// A return address is looked up one byte earlier. For one that is planted, that byte is of whatever code comes before.
    fn add_fiber_roots(&mut self) -> Result<()> {
        let (binary, arch) = (self.binary, self.recipe.arch);
        let mut roots = std::mem::take(&mut self.fiber_roots);
        // On x86 that byte may be a whole instruction, and nothing tells where the one before it begins.
        let follows_call = |&root: &u64| {
            let before = binary.at(root.wrapping_sub(4)).and_then(|code| code.get(..4)).unwrap_or_default();
            machine_code::instructions(arch, before, 0).iter().any(|it| matches!(it.flow, Flow::Call(_)))
        };
        roots.retain(|root| arch == Arch::Arm64 && !follows_call(root));
        // glibc does not always say that the code which `makecontext` plants has no caller.
        let mut symbols = [elf::SHT_DYNSYM, elf::SHT_SYMTAB].into_iter().flat_map(|table| binary.symbols(table));
        let is_wanted = |symbol: &super::RawSymbol| symbol.size > 0 && binary.is_named(symbol, b"makecontext");
        if let Some(function) = symbols.find(is_wanted) {
            let code = binary.at(function.address).and_then(|code| code.get(..function.size.min(4096) as usize));
            let taken = machine_code::instructions(arch, code.unwrap_or_default(), function.address);
            let is_function = |address: &u64| self.functions.binary_search_by_key(address, |it| it.start).is_ok();
            let taken = taken.iter().filter_map(|it| it.takes_address).take(16);
            roots.extend(
                taken.flat_map(|address| [Some(address), binary.pointer(address)]).flatten().filter(is_function),
            );
        }
        roots.into_iter().try_for_each(|root| self.add(root.wrapping_sub(1), |recipe| recipe.only(Rule::ROOT_OF_FIBER)))
    }
}

/// A stub that binds lazily has pushed one more word from its eleventh byte on.
fn lazy_x86_stub(recipe: &mut Recipe) -> Option<u64> {
    recipe.push(opcode::AND, TEMPORARY, Arch::X86_64.pc(), (ZERO, 15))?;
    recipe.push(opcode::AT_LEAST, TEMPORARY, TEMPORARY, (ZERO, 11))?;
    recipe.push(opcode::MULTIPLY, TEMPORARY, TEMPORARY, (ZERO, 8))?;
    recipe.push(opcode::ADD, CFA, Arch::X86_64.sp(), (TEMPORARY, 8))?;
    recipe.load(RETURN, CFA, -8).map(|()| origin::TABLE)
}

/// The addresses that symbols give as those of functions. The cold part of a function is entered with its frame.
fn symbols_of_functions(binary: &Part) -> Vec<u64> {
    let symbols = [elf::SHT_DYNSYM, elf::SHT_SYMTAB].into_iter().flat_map(|table| binary.symbols(table));
    let is_function = |symbol: &super::RawSymbol| {
        matches!(symbol.kind, elf::STT_FUNC | elf::STT_GNU_IFUNC)
            && (symbol.binding != elf::STB_LOCAL || !find::is_cold(binary.string(symbol.name)))
    };
    symbols.filter(is_function).map(|symbol| symbol.address).collect()
}

/// What is left of `ranges` without `holes`. Both are in rising order.
fn without(ranges: &[Range<u64>], holes: &[Range<u64>]) -> Vec<Range<u64>> {
    let (mut left, mut holes, mut done) = (Vec::new(), holes.iter().peekable(), 0);
    for range in ranges {
        done = range.start.max(done);
        while let Some(hole) = holes.next_if(|hole| hole.start < range.end) {
            left.extend((done < hole.start).then_some(done..hole.start));
            done = hole.end.max(done);
        }
        left.extend((done < range.end).then_some(done..range.end));
    }
    left
}
