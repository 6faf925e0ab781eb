//! One ELF file in memory, and the raw entries of its symbol and relocation tables.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;

use bytes::Bytes;
use object::read::elf::Sym;
use object::{LittleEndian as Le, Object, ObjectSection, Pod, elf};
use rustix::mm::{Advice, madvise};

use crate::binaries::headers::{Headers, Section, size_of_file};

/// Ten million symbols. A larger table is a sparse file that is out to fill the page cache.
const LARGEST_TABLE: usize = 256 << 20;
const LARGEST_MINI_DEBUG_INFO: u64 = 64 << 20;
/// Before demangling.
const LONGEST_RAW_NAME: usize = 64 << 10;
/// Limits on the search for libraries inside an archive.
const LARGEST_ARCHIVE: usize = 1 << 30;
const MOST_IMAGES: usize = 256;
const PAGE: usize = 4096;

#[derive(Clone)]
pub struct Part {
    bytes: Bytes,
    /// The bytes are those of a mapped file.
    is_mapped: bool,
    pub headers: Headers,
}

#[derive(Clone, Copy)]
pub struct RawSymbol {
    /// Where in the file the name is. Names are read only when needed, which leaves most of their pages on disk.
    pub name: u64,
    pub address: u64,
    pub size: u64,
    pub kind: u8,
    pub binding: u8,
    pub section: usize,
}

impl Part {
    pub fn map(file: &File) -> Result<Self, String> {
        let len = size_of_file(file).map_err(|error| format!("fstat: {error}"))? as usize;
        // SAFETY: a container can change the file under us. That is why only the confined worker maps files: it
        // holds nothing to corrupt, and is replaced when it dies.
        let bytes =
            unsafe { memmap2::MmapOptions::new().len(len).map(file) }.map_err(|error| format!("mmap: {error}"))?;
        Ok(Self { is_mapped: true, ..Self::new(bytes) })
    }

    /// Unmaps the pages that have been read. They come back when they are next needed.
    pub fn release_pages(&self) {
        if self.is_mapped {
            // SAFETY: it is a whole shared mapping of a file, whose content this leaves as it is.
            let _ = unsafe { madvise(self.bytes.as_ptr().cast_mut().cast(), self.bytes.len(), Advice::LinuxDontNeed) };
        }
    }

    /// What is not ELF has no headers, and so no names.
    pub fn new(bytes: impl AsRef<[u8]> + Send + 'static) -> Self {
        let headers = Headers::parse(bytes.as_ref()).unwrap_or_default();
        Self { headers, bytes: Bytes::from_owner(bytes), is_mapped: false }
    }

    /// The ELF files in this one, each with its offset. That is itself, as a rule. But a library can also be mapped straight from
    /// an archive, or from behind the program that unpacks it, if it begins on a page there.
    pub fn images(&self) -> impl Iterator<Item = (u64, Self)> {
        let mut next = 0;
        let image = move || {
            let mut pages = (next..self.bytes.len().min(LARGEST_ARCHIVE)).step_by(PAGE);
            let start = pages.find(|&start| self.bytes[start..].starts_with(&elf::ELFMAG))?;
            let image = if start == 0 { self.clone() } else { Self::new(self.bytes.slice(start..)) };
            let segments =
                image.headers.segments.iter().map(|segment| segment.offset.saturating_add(segment.file_size));
            let len =
                segments.chain(image.headers.sections.iter().map(|section| section.offsets.end)).fold(1, u64::max);
            next = start + len.min(LARGEST_ARCHIVE as u64).next_multiple_of(PAGE as u64) as usize;
            Some((start as u64, image))
        };
        std::iter::from_fn(image).take(MOST_IMAGES)
    }

    /// The contents of a section of debug information, which may be compressed. They are empty if there is no such section.
    pub fn inflated(&self, name: &str) -> object::Result<Bytes> {
        if self.headers.section(name).or_else(|| self.headers.section(&name.replacen('.', ".z", 1))).is_none() {
            return Ok(Bytes::new());
        }
        let file = object::File::parse(self.bytes())?;
        Ok(
            match file.section_by_name(name).map(|section| section.uncompressed_data()).transpose()?.unwrap_or_default()
            {
                Cow::Borrowed(bytes) => self.bytes.slice_ref(bytes),
                Cow::Owned(bytes) => bytes.into(),
            },
        )
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The file's bytes from `address` to the end of its segment.
    pub fn at(&self, address: u64) -> Option<&[u8]> {
        self.headers.segments.iter().find_map(|segment| {
            let inside = address.checked_sub(segment.address).filter(|inside| *inside < segment.file_size)?;
            self.bytes().get(segment.offset as usize..)?.get(inside as usize..segment.file_size as usize)
        })
    }

    /// The 64-bit pointer stored at `address`. In a position-independent file it may be left to a relocation.
    pub fn pointer(&self, address: u64) -> Option<u64> {
        let relocated =
            || self.relocations().find(|it| it.r_offset.get(Le) == address).map(|it| it.r_addend.get(Le) as u64);
        Some(u64::from_le_bytes(*self.at(address)?.first_chunk()?)).filter(|stored| *stored != 0).or_else(relocated)
    }

    pub fn string(&self, offset: u64) -> &[u8] {
        c_string(self.bytes().get(offset as usize..).unwrap_or_default())
    }

    pub fn is_named(&self, symbol: &RawSymbol, name: &[u8]) -> bool {
        let text = self.bytes().get(symbol.name as usize..).and_then(|text| text.strip_prefix(name));
        text.is_some_and(|rest| rest.starts_with(&[0]))
    }

    /// The whole entries of a table.
    pub fn entries<T: Pod>(&self, section: &Section) -> &[T] {
        let bytes = Some(section.of(self.bytes())).filter(|bytes| bytes.len() <= LARGEST_TABLE).unwrap_or_default();
        object::slice_from_bytes(bytes, bytes.len() / size_of::<T>()).map_or(&[], |(entries, _)| entries)
    }

    pub fn section_of_kind(&self, kind: u32) -> Option<&Section> {
        self.headers.sections.iter().find(|section| section.kind == kind)
    }

    /// The entries of the symbol table of this `kind`, in order.
    pub fn symbols(&self, kind: u32) -> impl Iterator<Item = RawSymbol> {
        let table = self.section_of_kind(kind);
        let strings = table.and_then(|table| self.headers.sections.get(table.link));
        let names = strings.map_or(u64::MAX, |strings| strings.offsets.start);
        let wide = table.filter(|_| self.headers.is_64).map_or(&[][..], |it| self.entries::<elf::Sym64<Le>>(it));
        let narrow = table.filter(|_| !self.headers.is_64).map_or(&[][..], |it| self.entries::<elf::Sym32<Le>>(it));
        wide.iter().map(move |symbol| raw(symbol, names)).chain(narrow.iter().map(move |symbol| raw(symbol, names)))
    }

    /// The section that holds `symbol`, if it marks code.
    pub fn code_section(&self, symbol: &RawSymbol) -> Option<&Section> {
        let callable = matches!(symbol.kind, elf::STT_FUNC | elf::STT_GNU_IFUNC | elf::STT_NOTYPE);
        let section = self.headers.sections.get(symbol.section)?;
        (callable && section.executable && section.addresses.contains(&symbol.address)).then_some(section)
    }

    /// What the dynamic linker fills in, for 64-bit files.
    pub fn relocations(&self) -> impl Iterator<Item = &elf::Rela64<Le>> {
        let tables = [".rela.plt", ".rela.dyn"].into_iter().filter_map(|name| self.headers.section(name));
        tables.filter(|_| self.headers.is_64).flat_map(|table| self.entries(table))
    }

    /// The compressed file of local symbols that Fedora and its kin leave in stripped binaries.
    pub fn mini_debug_info(&self) -> Option<Self> {
        let packed = self.headers.section(".gnu_debugdata")?.of(self.bytes());
        let mut bytes = Vec::new();
        xz2::read::XzDecoder::new(packed).take(LARGEST_MINI_DEBUG_INFO).read_to_end(&mut bytes).ok()?;
        Some(Self::new(bytes))
    }
}

pub fn c_string(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.iter().take(LONGEST_RAW_NAME).take_while(|byte| **byte != 0).count()]
}

fn raw(symbol: &impl Sym<Endian = Le>, names: u64) -> RawSymbol {
    RawSymbol {
        name: names.saturating_add(symbol.st_name(Le).into()),
        address: symbol.st_value(Le).into(),
        size: symbol.st_size(Le).into(),
        kind: symbol.st_type(),
        binding: symbol.st_bind(),
        section: symbol.st_shndx(Le).into(),
    }
}
