//! Everything that one binary and its debug files say about its code. This runs in the worker.
//!
//! Questions and answers are in file offsets. Symbols and DWARF speak of addresses, as the linker assigned them;
//! [`layout`] converts.

mod demangle;
mod dwarf;
mod eh_frame;
mod exits;
mod find;
mod go;
mod layout;
mod part;
mod plt;
mod table;
mod vdso;

use std::fs::File;
use std::ops::Range;

use profiler_common::probe::Site;
use serde::{Deserialize, Serialize};

use self::dwarf::Dwarf;
pub use self::eh_frame::Frames as CallFrames;
use self::layout::Layout;
pub use self::part::{Part, RawSymbol};
use self::table::Table;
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
    /// The path by which the DWARF refers to its `dwz` file.
    pub shared_name: Option<Vec<u8>>,
}

/// The functions, outermost first, at every offset of a range.
#[derive(Debug, Serialize, Deserialize)]
pub struct Named {
    pub range: Range<u64>,
    pub symbols: Vec<Symbol>,
}

/// Open files, each with the ending of the paths that are to lead to it.
pub type AllowedFiles<'a> = &'a [(&'a [u8], &'a File)];
/// Runs an action during which the allowed files can be opened.
pub type WithFiles = fn(AllowedFiles, &mut dyn FnMut());

pub struct Image {
    /// The binary first, then whatever else has symbols for it.
    parts: Vec<Part>,
    layout: Layout,
    table: Table,
    go: Option<go::Tables>,
    dwarf: Option<Dwarf>,
    vdso: bool,
}

impl Image {
    pub fn load(Sources { plan, files }: Sources, with_files: WithFiles) -> Result<Self, String> {
        let [binary, debug, shared, package] = files;
        let binary = binary.ok_or("the file was not sent")?;
        let parts = [Some(&binary), debug.as_ref()].into_iter().flatten().map(Part::map).collect::<Result<_, _>>()?;
        let mut image = Self::new(parts, plan.vdso);
        // Go's own tables say all that its DWARF does, at a fraction of the cost.
        if plan.dwarf && image.go.is_none() {
            let shared = plan.shared_name.as_deref().zip(shared.as_ref());
            image.dwarf = Some(Dwarf::open(debug.as_ref().unwrap_or(&binary), shared, package.as_ref(), with_files)?);
        }
        Ok(image)
    }

    fn new(mut parts: Vec<Part>, vdso: bool) -> Self {
        if !parts.iter().any(|part| part.headers.section(".symtab").is_some()) {
            parts.extend(parts[0].mini_debug_info());
        }
        let layout = Layout::new(&parts[0].headers.segments);
        Self { layout, table: Table::new(&parts, vdso), go: go::Tables::find(&parts[0]), dwarf: None, parts, vdso }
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
        let alone = |symbols| Named { range: offset..offset.saturating_add(1), symbols };
        let Some(address) = self.layout.address(offset) else { return alone(vec![]) };
        if let Some(symbols) = self.go.as_ref().and_then(|go| go.symbols(&self.parts[0], address)) {
            return alone(symbols);
        }
        let (addresses, name) = self.table.lookup(&self.parts, address);
        let name = name.or_else(|| self.vdso.then(|| vdso::INTERNAL.to_owned()));
        if let Some(symbols) = self.dwarf.as_ref().and_then(|dwarf| dwarf.symbols(address, name.as_deref())) {
            return alone(symbols);
        }
        let symbols = name.iter().map(|name| Symbol::named(name)).collect();
        if self.dwarf.is_some() || self.go.is_some() {
            return alone(symbols);
        }
        Named { range: self.layout.offsets_around(offset, addresses), symbols }
    }

    /// The sites at which to probe a function, each with its file offset, or why there are none.
    pub fn find_function(&self, name: &str) -> Result<Vec<(u64, Site)>, String> {
        exits::probes(self, name)
    }
}
