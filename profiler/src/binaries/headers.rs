//! The headers of an ELF file as plain values, read with bounded effort.
//!
//! Only the confined children do this. The main process gets a [`super::summary`].

use std::cell::Cell;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use object::read::elf::{Dyn, FileHeader, NoteIterator, ProgramHeader, SectionHeader};
use object::read::{ReadCache, ReadCacheOps};
use object::{LittleEndian as Le, ReadRef, elf};
use profiler_common::unwind::Arch;

/// The headers of a real program take a few kilobytes.
const READ_BUDGET: u64 = 1 << 20;
/// Long enough for any hash in use, short enough for a file name.
const LONGEST_BUILD_ID: usize = 64;
/// Of a section that names another file.
pub const LONGEST_LINK: u64 = 4096;

#[derive(Clone, Debug, Default)]
pub struct Headers {
    pub is_64: bool,
    pub machine: u16,
    /// Where a process begins. It is 0 for a library, whatever that claims.
    pub entry: u64,
    /// The address of `.eh_frame_hdr`.
    pub eh_frame_index: Option<u64>,
    pub build_id: Option<String>,
    /// The loadable ones.
    pub segments: Vec<Segment>,
    pub sections: Vec<Section>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Segment {
    pub offset: u64,
    pub address: u64,
    pub file_size: u64,
    pub memory_size: u64,
    pub align: u64,
    pub executable: bool,
    pub writable: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Section {
    pub name: Box<[u8]>,
    pub kind: u32,
    pub link: usize,
    pub executable: bool,
    pub addresses: Range<u64>,
    /// Empty if the section takes no room in the file.
    pub offsets: Range<u64>,
}

impl Section {
    /// The section's part of the whole file's `data`; nothing if it lies outside.
    pub fn of<'a>(&self, data: &'a [u8]) -> &'a [u8] {
        data.get(self.offsets.start as usize..self.offsets.end as usize).unwrap_or_default()
    }
}

impl Headers {
    pub fn parse<'a>(data: impl ReadRef<'a>) -> Option<Self> {
        parse::<elf::FileHeader64<Le>>(data).or_else(|| parse::<elf::FileHeader32<Le>>(data))
    }

    /// Reads without mapping, so a file that shrinks meanwhile is only an error.
    pub fn read(file: &File) -> Option<Self> {
        let cache = ReadCache::new(Positioned { file, position: 0 });
        Self::parse(Budgeted { cache: &cache, left: &Cell::new(READ_BUDGET) })
    }

    /// The architecture whose registers its frames are described in. 32-bit x86 uses those of x86-64.
    pub fn arch(&self) -> Option<Arch> {
        match (self.machine, self.is_64) {
            (elf::EM_X86_64, true) | (elf::EM_386, false) => Some(Arch::X86_64),
            (elf::EM_AARCH64, true) => Some(Arch::Arm64),
            _ => None,
        }
    }

    pub fn word_bytes(&self) -> u8 {
        if self.is_64 { 8 } else { 4 }
    }

    /// The section called `name`, if it has contents.
    pub fn section(&self, name: &str) -> Option<&Section> {
        self.sections.iter().find(|section| *section.name == *name.as_bytes() && !section.offsets.is_empty())
    }

    /// The file name in a section that links to another file, and the bytes after the name's NUL. The name begins after
    /// `skipped` bytes.
    pub fn link(&self, file: &File, section: &str, skipped: u64) -> Option<(Vec<u8>, Vec<u8>)> {
        let Range { start, end } = self.section(section)?.offsets;
        let mut name = vec![0; (end - start).checked_sub(skipped).filter(|size| *size <= LONGEST_LINK)? as usize];
        file.read_exact_at(&mut name, start + skipped).ok()?;
        let rest = name.split_off(name.iter().position(|byte| *byte == 0)?);
        Some((name, rest[1..].to_vec()))
    }
}

/// `File::metadata` would use a system call that also takes paths, which a confined child may not make.
pub fn size_of_file(file: &File) -> std::io::Result<u64> {
    Ok(rustix::fs::fstat(file)?.st_size as u64)
}

/// A build id as text, if it has a believable length.
pub fn hex(id: &[u8]) -> Option<String> {
    (2..=LONGEST_BUILD_ID).contains(&id.len()).then(|| id.iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Whether [`hex`] could have given `text`.
pub fn is_build_id(text: &str) -> bool {
    (4..=2 * LONGEST_BUILD_ID).contains(&text.len())
        && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

fn parse<'a, Elf: FileHeader<Endian = Le>>(data: impl ReadRef<'a>) -> Option<Headers> {
    let header = Elf::parse(data).ok().filter(|header| header.endian().is_ok())?;
    let programs = header.program_headers(Le, data).unwrap_or_default();
    // The loader ignores sections, so a program can run with any rubbish there.
    let sections = header.section_headers(Le, data).ok().filter(|all| all.len() < usize::from(elf::SHN_LORESERVE));
    let sections = sections.unwrap_or_default();
    let names = header.shstrndx(Le, data).ok().and_then(|index| sections.get(index as usize)?.data(Le, data).ok());

    // Separate debug files keep their note sections, but not always a segment that points at them.
    let in_sections = sections.iter().filter_map(|section| section.notes(Le, data).ok()?);
    let in_segments = programs.iter().filter_map(|program| program.notes(Le, data).ok()?);
    let build_id = in_sections.chain(in_segments).take(32).find_map(build_id);

    let segment = |program: &Elf::ProgramHeader| Segment {
        offset: program.p_offset(Le).into(),
        address: program.p_vaddr(Le).into(),
        file_size: program.p_filesz(Le).into(),
        memory_size: program.p_memsz(Le).into(),
        align: program.p_align(Le).into(),
        executable: program.p_flags(Le) & elf::PF_X != 0,
        writable: program.p_flags(Le) & elf::PF_W != 0,
    };
    let section = |section: &Elf::SectionHeader| {
        let span = |start: u64, size: u64| start..start.saturating_add(size);
        let name = names.and_then(|names| names.get(section.sh_name(Le) as usize..)).unwrap_or_default();
        Section {
            name: name.iter().copied().take(32).take_while(|byte| *byte != 0).collect(),
            kind: section.sh_type(Le),
            link: section.sh_link(Le) as usize,
            executable: section.sh_flags(Le).into() & u64::from(elf::SHF_EXECINSTR) != 0,
            addresses: span(section.sh_addr(Le).into(), section.sh_size(Le).into()),
            offsets: section.file_range(Le).map_or(0..0, |(start, size)| span(start, size)),
        }
    };
    // Older linkers give a library the address of its first function. Only the dynamic linker needs no other file.
    let mut dynamic = programs.iter().filter_map(|program| program.dynamic(Le, data).ok()?).take(1).flatten();
    let is_library = !programs.iter().any(|program| program.p_type(Le) == elf::PT_INTERP)
        && dynamic.any(|entry| entry.d_tag(Le).into() == elf::DT_NEEDED);
    Some(Headers {
        is_64: header.is_class_64(),
        machine: header.e_machine(Le),
        entry: if is_library { 0 } else { header.e_entry(Le).into() },
        eh_frame_index: programs
            .iter()
            .find(|program| program.p_type(Le) == elf::PT_GNU_EH_FRAME)
            .map(|program| program.p_vaddr(Le).into()),
        build_id,
        segments: programs.iter().filter(|program| program.p_type(Le) == elf::PT_LOAD).take(256).map(segment).collect(),
        sections: sections.iter().map(section).collect(),
    })
}

fn build_id<Elf: FileHeader<Endian = Le>>(notes: NoteIterator<'_, Elf>) -> Option<String> {
    let mut notes = notes.map_while(Result::ok).take(64);
    hex(notes.find(|note| note.name() == elf::ELF_NOTE_GNU && note.n_type(Le) == elf::NT_GNU_BUILD_ID)?.desc())
}

/// Reads with `pread`, because other threads share the file's own position.
struct Positioned<'a> {
    file: &'a File,
    position: u64,
}

impl ReadCacheOps for Positioned<'_> {
    fn len(&mut self) -> Result<u64, ()> {
        size_of_file(self.file).map_err(drop)
    }

    fn seek(&mut self, position: u64) -> Result<u64, ()> {
        self.position = position;
        Ok(position)
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, ()> {
        let count = self.file.read_at(buffer, self.position).map_err(drop)?;
        self.position += count as u64;
        Ok(count)
    }

    fn read_exact(&mut self, buffer: &mut [u8]) -> Result<(), ()> {
        self.file.read_exact_at(buffer, self.position).map_err(drop)?;
        self.position += buffer.len() as u64;
        Ok(())
    }
}

/// Refuses a read before the cache allocates for it, once the budget is spent.
#[derive(Clone, Copy)]
struct Budgeted<'a> {
    cache: &'a ReadCache<Positioned<'a>>,
    left: &'a Cell<u64>,
}

impl<'a> ReadRef<'a> for Budgeted<'a> {
    fn len(self) -> Result<u64, ()> {
        self.cache.len()
    }

    fn read_bytes_at(self, offset: u64, size: u64) -> Result<&'a [u8], ()> {
        self.left.set(self.left.get().checked_sub(size).ok_or(())?);
        self.cache.read_bytes_at(offset, size)
    }

    fn read_bytes_at_until(self, _: Range<u64>, _: u8) -> Result<&'a [u8], ()> {
        Err(())
    }
}
