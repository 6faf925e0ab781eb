//! Go's own table of functions and lines, the pclntab. The runtime needs it, so stripping leaves it in.
//!
//! Layouts are those of `runtime/symtab.go` from Go 1.16 on, for 64-bit little-endian programs.

use std::ops::Range;

use object::LittleEndian as Le;

use super::DEEPEST_INLINING;
use super::part::{Part, c_string};
use crate::binaries::text;
use crate::profile::Symbol;

const LARGEST_SEARCHED: usize = 256 << 20;
/// `PCDATA_InlTreeIndex` and `FUNCDATA_InlTree`.
const INLINE_INDEX: usize = 2;
const INLINE_TREE: usize = 3;

/// Named after the first release that wrote it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Format {
    Go116,
    Go118,
    Go120,
}

/// Where the sub-tables are, as file offsets.
pub struct Tables {
    format: Format,
    /// Instructions are multiples of this long.
    quantum: u64,
    count: usize,
    /// The address from which functions are measured.
    text: u64,
    names: usize,
    units: usize,
    files: usize,
    values: usize,
    functions: usize,
    /// The address from which the trees of inlined calls are measured.
    trees: Option<u64>,
}

/// One entry of the table.
pub struct Function<'a> {
    pub name: &'a [u8],
    /// With the padding after it.
    pub addresses: Range<u64>,
    /// Assembly need not keep the goroutine in its register.
    pub is_assembly: bool,
    /// It sets the stack pointer in a way that its list of frame sizes does not follow.
    pub writes_sp: bool,
    frame_sizes: u32,
}

pub fn is_go(binary: &Part) -> bool {
    [".go.buildinfo", ".note.go.buildid", ".gopclntab"].iter().any(|name| binary.headers.section(name).is_some())
}

fn u32_at(data: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*data.get(at..)?.first_chunk()?))
}

fn u64_at(data: &[u8], at: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*data.get(at..)?.first_chunk()?))
}

/// The addresses and values of a section's aligned words.
fn words<'a>(binary: &'a Part, section: &str) -> impl Iterator<Item = (u64, u64)> + use<'a> {
    let found = binary.headers.section(section).map(|section| (section.addresses.start, section.of(binary.bytes())));
    let (start, bytes) = found.unwrap_or_default();
    let words = bytes.as_chunks().0.iter().take(LARGEST_SEARCHED / 8).enumerate();
    words.map(move |(index, word)| (start.wrapping_add(index as u64 * 8), u64::from_le_bytes(*word)))
}

impl Tables {
    pub fn find(binary: &Part) -> Option<Self> {
        if !is_go(binary) {
            return None;
        }
        // An external linker folds the table into a larger section.
        let words = [".gopclntab", ".data.rel.ro.gopclntab", ".data.rel.ro"].map(|section| words(binary, section));
        let headers = words.into_iter().flatten().filter_map(|(address, word)| {
            let [magic, 0xff, 0xff, 0xff, 0, 0, quantum @ (1 | 4), 8] = word.to_le_bytes() else { return None };
            let formats = [(0xfa, Format::Go116), (0xf0, Format::Go118), (0xf1, Format::Go120)];
            Some((address, formats.into_iter().find(|(known, _)| *known == magic)?.1, quantum))
        });
        headers.take(8).find_map(|(address, format, quantum)| Self::at(binary, address, format, quantum.into()))
    }

    fn at(binary: &Part, address: u64, format: Format, quantum: u64) -> Option<Self> {
        let header = binary.at(address)?;
        let start = header.as_ptr().addr() - binary.bytes().as_ptr().addr();
        let first = if format == Format::Go116 { 3 } else { 4 };
        let offset = |index: usize| Some(u64_at(header, (first + index) * 8)? as usize).filter(|it| *it < header.len());
        let table = |index| Some(start + offset(index)?);

        // The runtime's `moduledata` begins with pointers to the header and to the names.
        let names = address.checked_add(offset(0)? as u64)?;
        let stored = [".go.module", ".noptrdata", ".data"].into_iter().flat_map(|section| words(binary, section));
        let relocated = binary.relocations().map(|it| (it.r_offset.get(Le), it.r_addend.get(Le) as u64));
        let mut pointers = stored.chain(relocated).filter(|(_, value)| *value == address).take(8).map(|(at, _)| at);
        let module = pointers.find(|at| binary.pointer(at.wrapping_add(8)) == Some(names));
        let field = |index: u64| binary.pointer(module?.checked_add(index * 8)?);
        let (text, trees) = match format {
            Format::Go116 => (0, None),
            _ => {
                let text = field(22).or_else(|| binary.pointer(address.checked_add(24)?))?;
                (text, field(if format == Format::Go118 { 38 } else { 40 }))
            }
        };
        Some(Self {
            format,
            quantum,
            count: u32::try_from(u64_at(header, 8)?).ok()? as usize,
            text,
            names: table(0)?,
            units: table(1)?,
            files: table(2)?,
            values: table(3)?,
            functions: table(4)?,
            trees,
        })
    }

    /// The functions at `address`, outermost first.
    pub fn symbols(&self, binary: &Part, address: u64) -> Option<Vec<Symbol>> {
        let data = binary.bytes();
        let (Range { start: entry, .. }, record) = self.row_at(data, address.checked_sub(self.text)?)?;
        // After the entry: name, args, deferreturn, pcsp, pcfile, pcln, npcdata, cuOffset, and from 1.20 startLine.
        let field = |index: usize| u32_at(record, index * 4);
        let string = |table: usize, offset: u32| {
            Some(text(c_string(data.get(table + offset as usize..)?))).filter(|string| !string.is_empty())
        };
        let symbol = |name: u32, start_line: Option<u32>, pc: u64| {
            let file = || {
                let index = field(7)?.checked_add(self.value(data, field(4)?, pc)?)?;
                string(self.files, u32_at(data, self.units + index as usize * 4)?)
            };
            let line = self.value(data, field(5)?, pc);
            let start_line = start_line.filter(|_| self.format == Format::Go120).unwrap_or(0);
            Some(Symbol { name: string(self.names, name)?.into(), file: file().map(Into::into), line, start_line })
        };
        // Then a word that ends in nfuncdata, the pcdata offsets, and the funcdata offsets.
        let counts = self.counts_field();
        let inlined_call = |pc: u64| {
            let pcdata = Some(field(6)? as usize).filter(|count| *count > INLINE_INDEX)?;
            let index = self.value(data, field(counts + 1 + INLINE_INDEX)?, pc)? as usize;
            field(counts).filter(|word| (word >> 24) as usize > INLINE_TREE)?;
            let tree = field(counts + 1 + pcdata + INLINE_TREE).filter(|offset| *offset != u32::MAX)?;
            let tree = binary.at(self.trees?.checked_add(tree.into())?)?;
            // Its name is followed by the call's place, and from 1.20 by its first line.
            let name = if self.format == Format::Go120 { index * 16 + 4 } else { index * 20 + 12 };
            Some((symbol(u32_at(tree, name)?, u32_at(tree, name + 8), pc)?, u32_at(tree, name + 4)?))
        };

        let mut pc = address - self.text - entry;
        let mut symbols = Vec::new();
        while let Some((callee, call_site)) = inlined_call(pc).filter(|_| symbols.len() < DEEPEST_INLINING) {
            symbols.push(callee);
            pc = call_site.into();
        }
        symbols.push(symbol(field(0)?, field(8), pc)?);
        symbols.reverse();
        Some(symbols)
    }

    /// The index of a record's word that holds its function id, its flags and its count of funcdata.
    fn counts_field(&self) -> usize {
        if self.format == Format::Go120 { 9 } else { 8 }
    }

    pub fn marks_assembly(&self) -> bool {
        self.format >= Format::Go118
    }

    pub fn function_at<'a>(&self, binary: &'a Part, address: u64) -> Option<Function<'a>> {
        self.function(binary.bytes(), self.row_at(binary.bytes(), address.checked_sub(self.text)?)?)
    }

    pub fn functions<'a>(&self, binary: &'a Part) -> impl Iterator<Item = Function<'a>> {
        (0..self.count).map_while(|index| self.function(binary.bytes(), self.row(binary.bytes(), index)?))
    }

    fn function<'a>(&self, data: &'a [u8], (range, record): (Range<u64>, &[u8])) -> Option<Function<'a>> {
        const FLAG_WRITES_SP: u32 = 2 << 8;
        const FLAG_ASSEMBLY: u32 = 4 << 8;
        let flags = u32_at(record, self.counts_field() * 4)?;
        Some(Function {
            name: c_string(data.get(self.names + u32_at(record, 0)? as usize..)?),
            addresses: self.text.checked_add(range.start)?..self.text.checked_add(range.end)?,
            is_assembly: flags & FLAG_ASSEMBLY != 0,
            writes_sp: flags & FLAG_WRITES_SP != 0,
            frame_sizes: u32_at(record, 3 * 4)?,
        })
    }

    /// Each address of a function at which the size of its frame changes, and that size.
    pub fn frame_sizes(&self, binary: &Part, function: &Function) -> impl Iterator<Item = (u64, i64)> {
        let Range { start, end } = function.addresses;
        let sizes = self.values(binary.bytes(), function.frame_sizes);
        sizes.map_while(move |(pcs, size)| Some((start.checked_add(pcs.start).filter(|&it| it < end)?, size.into())))
    }

    /// The address of the function called `wanted`. A wrapper between calling conventions has the same name.
    pub fn address_of(&self, binary: &Part, wanted: &str) -> Option<u64> {
        let is_wrapper = |address: &u64| {
            self.symbols(binary, *address).is_some_and(|symbols| symbols[0].file.as_deref() == Some("<autogenerated>"))
        };
        let named = self.functions(binary).filter(|function| function.name == wanted.as_bytes());
        named.map(|function| function.addresses.start).min_by_key(is_wrapper)
    }

    /// The code of function number `index`, measured from `text`, and its record after its start.
    fn row<'a>(&self, data: &'a [u8], index: usize) -> Option<(Range<u64>, &'a [u8])> {
        let record = data.get(self.functions..)?.get(self.cell(data, index * 2 + 1)? as usize..)?;
        Some((self.cell(data, index * 2)?..self.cell(data, index * 2 + 2)?, record.get(self.cell_width()..)?))
    }

    /// The row of the function that holds `pc`.
    fn row_at<'a>(&self, data: &'a [u8], pc: u64) -> Option<(Range<u64>, &'a [u8])> {
        let (mut low, mut high) = (0, self.count);
        while high - low > 1 {
            let middle = low.midpoint(high);
            if self.cell(data, middle * 2)? <= pc { low = middle } else { high = middle }
        }
        self.row(data, low).filter(|(range, _)| range.contains(&pc))
    }

    /// Rows are two cells: a start, and a record's offset. One more start marks the end of the last function.
    fn cell(&self, data: &[u8], index: usize) -> Option<u64> {
        let at = self.functions + index * self.cell_width();
        if self.cell_width() == 8 { u64_at(data, at) } else { u32_at(data, at).map(u64::from) }
    }

    fn cell_width(&self) -> usize {
        if self.format == Format::Go116 { 8 } else { 4 }
    }

    /// A list of value and length deltas, as ranges that are measured from their function's start, each with its value.
    fn values(&self, data: &[u8], list: u32) -> impl Iterator<Item = (Range<u64>, i32)> {
        let list = data.get(self.values + list as usize..).filter(|_| list != 0).unwrap_or_default();
        let mut list = gimli::EndianSlice::new(list, gimli::LittleEndian);
        let (mut value, mut end) = (-1i32, 0u64);
        (0..1 << 20).map_while(move |step| {
            let mut next = || gimli::leb128::read::unsigned(&mut list).ok();
            let (delta, start) = (next().filter(|delta| *delta != 0 || step == 0)? as u32, end);
            value = value.wrapping_add((delta >> 1) as i32 ^ -((delta & 1) as i32));
            end = end.checked_add(next()?.checked_mul(self.quantum)?)?;
            Some((start..end, value))
        })
    }

    fn value(&self, data: &[u8], list: u32, pc: u64) -> Option<u32> {
        self.values(data, list).find(|(pcs, _)| pc < pcs.end)?.1.try_into().ok()
    }
}
