//! Everything that one binary and its debug files say about its code. This runs in the worker.
//!
//! Questions and answers are in file offsets. Symbols and DWARF speak of addresses, as the linker assigned them;
//! [`layout`] converts.

mod demangle;
mod disassembly;
mod dwarf;
mod eh_frame;
mod exits;
mod find;
mod go;
mod layout;
mod part;
mod plt;
mod table;
pub mod unwind;
mod vdso;

use std::cell::OnceCell;
use std::fs::File;
use std::ops::Range;

use profiler_common::probe::Site;
use serde::{Deserialize, Serialize};

pub use self::disassembly::Disassembled;
use self::dwarf::Dwarf;
pub use self::dwarf::{Position, SplitFile};
pub use self::eh_frame::Frames as CallFrames;
pub use self::exits::{Allocator, may_allocate};
pub use self::layout::Layout;
pub use self::part::{Part, RawSymbol};
use self::table::Table;
use self::unwind::Effort;
use crate::profile::Symbol;

pub const FILES: usize = 4;
/// More functions than this at one address are cut off.
const DEEPEST_INLINING: usize = 64;

pub struct Sources {
    pub plan: Plan,
    /// The binary, its debug file, the `dwz` file that this refers to, and the binary's DWARF package.
    pub files: [Option<File>; FILES],
}

#[derive(Default, Serialize, Deserialize)]
pub struct Plan {
    pub vdso: bool,
    /// There is DWARF, and it is wanted.
    pub dwarf: bool,
}

/// What is known of the code at an offset.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Names {
    /// Its functions, outermost first.
    pub symbols: Vec<Symbol>,
    /// If there are none: the offset at which its function begins.
    pub function_start: Option<u64>,
}

/// What holds at every offset of a range.
#[derive(Debug, Serialize, Deserialize)]
pub struct Named {
    pub range: Range<u64>,
    pub names: Names,
}

pub struct Image {
    /// The binary first, then whatever else has symbols for it.
    parts: Vec<Part>,
    layout: Layout,
    table: Table,
    go: Option<go::Tables>,
    dwarf: Option<Dwarf>,
    vdso: bool,
    /// By its unwind tables, and by its machine code too. Each is read when code without a name first needs it.
    functions: [OnceCell<Vec<Range<u64>>>; 2],
    /// The libraries inside it, each with its offset. Each is read when it is first met.
    embedded: Vec<(u64, Part, OnceCell<Image>)>,
}

impl Image {
    pub fn load(Sources { plan, files }: Sources) -> Result<Self, String> {
        let [binary, debug, shared, package] = files.map(|file| file.as_ref().map(Part::map).transpose());
        let (binary, debug, shared, package) = (binary?.ok_or("the file was not sent")?, debug?, shared?, package?);
        let described = debug.clone().unwrap_or_else(|| binary.clone());
        let embedded =
            binary.images().filter(|&(start, _)| start > 0).map(|(start, part)| (start, part, OnceCell::new()));
        let embedded = embedded.collect();
        let mut image =
            Self { embedded, ..Self::new([Some(binary), debug].into_iter().flatten().collect(), plan.vdso) };
        // Go's own tables say all that its DWARF does, at a fraction of the cost.
        if plan.dwarf && image.go.is_none() {
            let dwarf = Dwarf::open(&described, shared.as_ref(), package.as_ref());
            image.dwarf = Some(dwarf.map_err(|error| format!("its DWARF is damaged ({error})"))?);
        }
        Ok(image)
    }

    fn new(mut parts: Vec<Part>, vdso: bool) -> Self {
        if !parts.iter().any(|part| part.headers.section(".symtab").is_some()) {
            parts.extend(parts[0].mini_debug_info());
        }
        let (layout, go) = (Layout::new(&parts[0].headers.segments), go::Tables::find(&parts[0]));
        let (dwarf, functions, embedded) = Default::default();
        Self { layout, table: Table::new(&parts, vdso), go, dwarf, parts, vdso, functions, embedded }
    }

    fn of_embedded(part: &Part) -> Self {
        let dwarf = part.headers.section(".debug_info").and_then(|_| Dwarf::open(part, None, None).ok());
        Self { dwarf, ..Self::new(vec![part.clone()], false) }
    }

    pub fn release_pages(&self) {
        self.parts.iter().for_each(Part::release_pages);
    }

    /// The files of split DWARF that are needed to name `offsets`, and have not been [added](Self::add_split_file).
    pub fn wanted_files(&self, offsets: &[u64]) -> Vec<SplitFile> {
        let wanted = |&offset: &u64| self.dwarf.as_ref()?.wanted_at(self.layout.address(offset)?);
        let mut files: Vec<_> = offsets.iter().filter_map(wanted).collect();
        files.sort_unstable_by_key(|file| file.id);
        files.dedup();
        files
    }

    pub fn add_split_file(&self, id: u64, file: Option<&File>) {
        self.dwarf.iter().for_each(|dwarf| dwarf.add_split_file(id, file.and_then(|file| Part::map(file).ok())));
    }

    #[cfg(test)]
    pub fn in_memory(bytes: Vec<u8>, vdso: bool) -> Self {
        Self::new(vec![Part::new(bytes)], vdso)
    }

    /// Ranges that cover all `offsets`, which must be in rising order.
    pub fn names(&self, offsets: &[u64]) -> Vec<Named> {
        let mut names: Vec<Named> = Vec::new();
        for &offset in offsets {
            if !names.last().is_some_and(|named| named.range.contains(&offset)) {
                names.push(self.name(offset));
            }
        }
        names
    }

    fn name(&self, offset: u64) -> Named {
        if let Some((start, part, image)) = self.embedded.iter().rfind(|(start, ..)| *start <= offset) {
            let Named { range, names } = image.get_or_init(|| Self::of_embedded(part)).name(offset - start);
            let names = Names { function_start: names.function_start.map(|it| it + start), ..names };
            return Named { range: range.start + start..range.end.saturating_add(*start), names };
        }
        let named = |range, symbols| Named { range, names: Names { symbols, function_start: None } };
        let alone = offset..offset.saturating_add(1);
        let Some(address) = self.layout.address(offset) else { return named(alone, vec![]) };
        if let Some(symbols) = self.go.as_ref().and_then(|go| go.symbols(&self.parts[0], address)) {
            return named(alone, symbols);
        }
        let (addresses, name) = self.table.lookup(&self.parts, address);
        let name = name.or_else(|| self.vdso.then(|| vdso::INTERNAL.to_owned()));
        if let Some(symbols) = self.dwarf.as_ref().and_then(|dwarf| dwarf.symbols(address, name.as_deref())) {
            return named(alone, symbols);
        }
        let has_lines = self.dwarf.is_some() || self.go.is_some();
        let around = |addresses| if has_lines { alone.clone() } else { self.layout.offsets_around(offset, addresses) };
        if let Some(name) = name {
            return named(around(addresses), vec![Symbol::named(&name)]);
        }
        let Some(function) = self.function_around(address) else { return named(alone, vec![]) };
        let unnamed = function.start.max(addresses.start)..function.end.min(addresses.end);
        Named {
            names: Names { symbols: vec![], function_start: self.layout.offset(unnamed.start) },
            range: around(unnamed),
        }
    }

    fn function_around(&self, address: u64) -> Option<&Range<u64>> {
        self.functions.iter().zip([Effort::TablesOnly, Effort::AlsoMachineCode]).find_map(|(functions, effort)| {
            let functions = functions.get_or_init(|| unwind::functions(&self.parts[0], self.parts.get(1), effort));
            let before = &functions[..functions.partition_point(|function| function.start <= address)];
            before.last().filter(|function| address < function.end)
        })
    }

    /// For each offset, its positions for a compiler. There are none without DWARF.
    pub fn positions(&self, offsets: &[u64]) -> Vec<Vec<Position>> {
        let addresses = Vec::from_iter(offsets.iter().map(|&offset| self.layout.address(offset)));
        self.dwarf.as_ref().map_or_else(|| vec![Vec::new(); offsets.len()], |dwarf| dwarf.positions(&addresses))
    }

    /// An offset for each line of the function that holds `offset`.
    pub fn lines_around(&self, offset: u64) -> Vec<u64> {
        let addresses = self.dwarf.as_ref().and_then(|dwarf| dwarf.lines_around(self.layout.address(offset)?));
        addresses.into_iter().flatten().filter_map(|address| self.layout.offset(address)).collect()
    }

    /// The sites at which to probe a function, each with its file offset, or why there are none.
    pub fn find_function(&self, name: &str) -> Result<Vec<(u64, Site)>, String> {
        exits::probes(self, name)
    }

    pub fn find_allocator(&self) -> Result<Allocator, String> {
        exits::allocator(self)
    }
}
