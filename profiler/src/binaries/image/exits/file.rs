//! A function in an ELF file: its extent, and what the symbols and unwind tables say about the code around it.

use std::collections::BTreeMap;
use std::ops::Range;

use object::read::elf::NoteIterator;
use object::{LittleEndian as Le, elf};
use profiler_common::probe::Site;

use super::instruction::{Decoder, Flow, Instruction};
use super::{Function, Landing, Program, arm64, x86};
use crate::binaries::image::eh_frame::Frames;
use crate::binaries::image::part::{Part, RawSymbol};
use crate::binaries::image::table::Class;
use crate::binaries::image::{Image, find};

pub struct File<'a> {
    image: &'a Image,
    decoder: Decoder,
    frames: Frames<'a>,
    may_have_shadow_stack: bool,
}

/// Whether an x86 file is marked as fit for a shadow stack. A process gets one only if all its files are.
fn allows_shadow_stack(binary: &Part) -> Option<bool> {
    let section = binary.headers.section(".note.gnu.property")?.of(binary.bytes());
    let note = NoteIterator::<elf::FileHeader64<Le>>::new(Le, 8, section).ok()?.next().ok()??;
    let mut properties = note.gnu_properties(Le)?.map_while(Result::ok);
    let features = properties.find(|property| property.pr_type() == elf::GNU_PROPERTY_X86_FEATURE_1_AND)?;
    Some(features.data_u32(Le).ok()? & elf::GNU_PROPERTY_X86_FEATURE_1_SHSTK != 0)
}

/// The sites of the function `name`, each with its file offset, or why there are none.
pub fn probes(image: &Image, name: &str) -> Result<Vec<(u64, Site)>, String> {
    let binary = &image.parts[0];
    let found = find::function(&image.parts, image.go.as_ref(), name)?;
    let file = File::new(image)?;
    let go = image.go.as_ref().and_then(|go| go.function_at(binary, found.address));
    let unwound = || file.frames.range_at(found.address).filter(|range| range.start == found.address);
    let body = match found.size {
        0 => go.as_ref().map(|go| go.addresses.clone()).or_else(unwound).ok_or("nothing says where it ends")?,
        size => found.address..found.address.saturating_add(size),
    };
    let function = Function { body, cold: found.cold, on_goroutine: go.is_some_and(|go| !go.is_assembly) };
    let sites =
        super::sites(&file, &function).map_err(|why| format!("its exits cannot be found for certain: {why}"))?;
    file.in_file(sites)
}

impl<'a> File<'a> {
    pub fn new(image: &'a Image) -> Result<Self, String> {
        let binary = &image.parts[0];
        let decoder = match binary.headers.machine {
            elf::EM_X86_64 if binary.headers.is_64 => x86::decode,
            elf::EM_AARCH64 if binary.headers.is_64 => arm64::decode,
            _ => return Err("only x86-64 and arm64 code can be decoded to find its exits".into()),
        };
        let may_have_shadow_stack = allows_shadow_stack(binary) == Some(true);
        Ok(Self { image, decoder, frames: Frames::of(binary), may_have_shadow_stack })
    }

    /// The `sites`, with file offsets in place of their addresses.
    pub fn in_file(&self, sites: BTreeMap<u64, Site>) -> Result<Vec<(u64, Site)>, String> {
        let in_file = |(address, site)| Some((self.image.layout.offset(address)?, site));
        sites.into_iter().map(in_file).collect::<Option<_>>().ok_or_else(|| "its code is not in this file".into())
    }

    pub fn is_stub(&self, address: u64) -> bool {
        let is_in = |name| self.image.parts[0].headers.section(name).is_some_and(|it| it.addresses.contains(&address));
        [".plt", ".plt.sec", ".plt.got", ".iplt"].into_iter().any(is_in)
    }

    /// The function of this same file that the stub at `address` stands for, if there is one.
    pub fn behind_stub(&self, address: u64) -> Option<u64> {
        let stub = self.image.table.find(address).ok().filter(|entry| entry.class == Class::Stub)?;
        let (binary, name) = (&self.image.parts[0], self.image.parts[usize::from(stub.part)].string(stub.name));
        let is_it =
            |it: &RawSymbol| it.kind == elf::STT_FUNC && binary.code_section(it).is_some() && binary.is_named(it, name);
        binary.symbols(elf::SHT_DYNSYM).find(is_it).map(|symbol| symbol.address)
    }

    /// The name of the function or stub at `address`, or an empty one.
    pub fn name_at(&self, address: u64) -> String {
        self.image.table.lookup(&self.image.parts, address).1.unwrap_or_default()
    }

    /// The extent of the function that `address` is in: by its symbol, or else by unwind tables or the machine code.
    pub fn function_around(&self, address: u64) -> Option<Range<u64>> {
        let symbol = self.image.table.find(address).ok().map(|symbol| symbol.start..symbol.end);
        symbol.or_else(|| self.image.function_around(address).cloned())
    }
}

impl Program for File<'_> {
    fn decode(&self, address: u64) -> Option<Instruction> {
        let mut instruction = (self.decoder)(self.image.parts[0].at(address)?, address)?;
        // Most kernels forget the shadow stack when they make a call in place of a breakpoint. The return then kills.
        instruction.can_be_probed &= !(self.may_have_shadow_stack && matches!(instruction.flow, Flow::Call(_)));
        Some(instruction)
    }

    fn landing(&self, target: u64) -> Landing {
        let Image { parts, table, go, .. } = self.image;
        // Go has no parts, so any jump out of a function is a tail call, even one into the middle of another.
        let is_go = go.as_ref().is_some_and(|go| go.function_at(&parts[0], target).is_some());
        if is_go || self.is_stub(target) {
            return Landing::Function;
        }
        if let Ok(symbol) = table.find(target) {
            let is_cold = find::is_cold(parts[usize::from(symbol.part)].string(symbol.name));
            let is_entry = symbol.start == target && !is_cold || symbol.class == Class::Stub;
            return if is_entry { Landing::Function } else { Landing::Part(symbol.start..symbol.end) };
        }
        match self.frames.range_at(target) {
            Some(range @ Range { start, .. }) if start == target && self.has_frame(target) == Some(false) => {
                Landing::Unnamed(range)
            }
            Some(range) => Landing::Part(range),
            None => Landing::Unknown,
        }
    }

    fn has_frame(&self, address: u64) -> Option<bool> {
        self.frames.has_frame(address)
    }

    fn takes_addresses_of_cases(&self) -> bool {
        self.image.parts[0].headers.machine == elf::EM_AARCH64
    }
}
