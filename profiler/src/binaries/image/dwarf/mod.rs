//! Source lines and inlined functions, from DWARF through addr2line.

mod positions;
mod units;

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::ops::{Deref, Range};
use std::sync::Arc;

use addr2line::{LookupContinuation, LookupResult, SplitDwarfLoad};
use anyhow::Result;
use gimli::{DwarfPackage, EndianReader, LittleEndian, Reader as _, SectionId};
use serde::{Deserialize, Serialize};

pub use self::positions::Position;
use self::units::Units;
use super::demangle::demangle;
use super::{DEEPEST_INLINING, Part};
use crate::binaries::text;
use crate::profile::Symbol;

/// The contents of a section, in the form that gimli can share.
#[derive(Clone, Debug)]
struct Contents(bytes::Bytes);

impl Deref for Contents {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

// SAFETY: `Bytes` points to a buffer elsewhere, which stays where it is when the handle is moved.
unsafe impl gimli::StableDeref for Contents {}
// SAFETY: a clone points to that same buffer.
unsafe impl gimli::CloneStableDeref for Contents {}

type Reader = EndianReader<LittleEndian, Contents>;

/// A `.dwo` file, in which a compiler has left the functions of one source file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SplitFile {
    pub id: u64,
    /// The compiler's working directory, and the file's path from there.
    pub directory: Vec<u8>,
    pub path: Vec<u8>,
}

pub struct Dwarf {
    units: Units,
    discriminators: OnceCell<Vec<(Range<u64>, u64)>>,
    package: Option<DwarfPackage<Reader>>,
    /// By id: those that have been looked for, until the context takes them over.
    split_files: RefCell<HashMap<u64, Option<Part>>>,
}

fn section(file: &Part, name: Option<&str>) -> Result<Reader> {
    Ok(Reader::new(Contents(name.map_or(Ok(Default::default()), |name| file.inflated(name))?), LittleEndian))
}

/// The sections that only describe variables, types or macros are large, and are not inflated.
fn name_if_needed(id: SectionId) -> Option<&'static str> {
    use SectionId::{DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro, DebugNames, DebugTypes};
    (!matches!(id, DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro | DebugNames | DebugTypes)).then(|| id.name())
}

impl Dwarf {
    /// `shared` is the file into which `dwz` has moved a part of it.
    pub fn open(file: &Part, shared: Option<&Part>, package: Option<&Part>) -> Result<Self> {
        let load = |file| gimli::Dwarf::load(|id| section(file, name_if_needed(id)));
        let mut dwarf = load(file)?;
        if let Some(shared) = shared {
            dwarf.set_sup(load(shared)?);
        }
        let empty = section(file, None)?;
        let package = package.map(|package| DwarfPackage::load(|id| section(package, id.dwo_name()), empty));
        Ok(Self {
            units: Units::new(dwarf)?,
            discriminators: OnceCell::new(),
            package: package.transpose()?,
            split_files: RefCell::default(),
        })
    }

    /// The file that has to be [added](Self::add_split_file) before `address` can be named.
    pub fn wanted_at(&self, address: u64) -> Option<SplitFile> {
        let mut lookup = self.units.context_at(address)?.find_frames(address);
        while let LookupResult::Load { load, continuation } = lookup {
            let unit = self.split_unit(&load);
            if unit.is_none() && !self.split_files.borrow().contains_key(&load.dwo_id.0) {
                let bytes = |text: Option<Reader>| text.map(|text| text.bytes().to_vec()).unwrap_or_default();
                return Some(SplitFile { id: load.dwo_id.0, directory: bytes(load.comp_dir), path: bytes(load.path) });
            }
            lookup = continuation.resume(unit);
        }
        None
    }

    /// With `None` the file could not be had.
    pub fn add_split_file(&self, id: u64, file: Option<Part>) {
        self.split_files.borrow_mut().insert(id, file);
    }

    fn split_unit(&self, load: &SplitDwarfLoad<Reader>) -> Option<Arc<gimli::Dwarf<Reader>>> {
        let loose = || {
            let file = self.split_files.borrow_mut().get_mut(&load.dwo_id.0)?.take()?;
            let mut dwarf = gimli::Dwarf::load(|id| section(&file, id.dwo_name())).ok()?;
            dwarf.make_dwo(&load.parent);
            // The source file may have been compiled again since.
            (dwarf.unit(dwarf.units().next().ok()??).ok()?.dwo_id == Some(load.dwo_id)).then_some(dwarf)
        };
        let packed = self.package.as_ref().and_then(|package| package.find_cu(load.dwo_id, &load.parent).ok()?);
        packed.or_else(loose).map(Arc::new)
    }

    /// Functions that the linker discarded are all said to be at 0, from where a long one reaches into real code.
    fn is_discarded(&self, address: u64, function: gimli::UnitOffset) -> Option<bool> {
        let unit = self.units.context_at(address)?.find_dwarf_and_unit(address).skip_all_loads()?;
        Some(unit.die_ranges(&unit.entry(function).ok()?).ok()?.next().ok()??.begin == 0)
    }

    /// The functions at `address`, outermost first. `listed` is the symbol table's name for the outermost.
    pub fn symbols(&self, address: u64, listed: Option<&str>) -> Option<Vec<Symbol>> {
        let mut found = self.units.context_at(address)?.find_frames(address).skip_all_loads().ok()?;
        let mut frames = Vec::from_iter(std::iter::from_fn(|| found.next().ok()?));
        let outermost = frames.pop().filter(|_| !listed.is_some_and(|name| name.ends_with("@plt")))?;
        if outermost.dw_die_offset.and_then(|function| self.is_discarded(address, function)) == Some(true) {
            return None;
        }
        // The table has the public one of several aliases, but also the compiler's suffixes, as in `parse.isra.0`.
        let name = match (listed, name_of(&outermost)) {
            (Some(listed), Some(name)) if listed.strip_prefix(&name).is_some_and(|it| it.starts_with('.')) => name,
            (Some(listed), _) => listed.to_owned(),
            (None, described) => described?,
        };
        let inlined =
            frames.iter().rev().filter_map(|frame| Some(symbol(name_of(frame)?, frame))).take(DEEPEST_INLINING);
        Some([symbol(name, &outermost)].into_iter().chain(inlined).collect())
    }
}

fn name_of(frame: &addr2line::Frame<Reader>) -> Option<String> {
    Some(demangle(&frame.function.as_ref()?.name.to_slice().ok()?)).filter(|name| !name.is_empty())
}

fn symbol(name: String, frame: &addr2line::Frame<Reader>) -> Symbol {
    let source = frame.location.as_ref();
    let file = source.and_then(|source| source.file).map(|file| text(file.as_bytes()).into());
    Symbol::new(name.into(), file, source.and_then(|source| source.line))
}
