//! Building the table of one file, which may hold anything. Only the confined child does that.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};
use gimli::{BaseAddresses, CieOrFde, EhFrame, EhFrameHdr, LittleEndian, UnwindContext, UnwindSection};
use indexmap::IndexSet;
use profiler_common::unwind::{Arch, Rule, how};

use super::rules;
use crate::binaries::Headers;

/// Limits on one file.
const MOST_BYTES: u64 = 64 << 20;
pub const MOST_ROWS: usize = 16 << 20;
pub const MOST_RULES: usize = 1 << 20;

const ARCH: Arch = if cfg!(target_arch = "x86_64") { Arch::X86_64 } else { Arch::Arm64 };
const MACHINE: u16 = if cfg!(target_arch = "x86_64") { object::elf::EM_X86_64 } else { object::elf::EM_AARCH64 };

pub fn is_of_this_machine(headers: &Headers) -> bool {
    headers.is_64 && headers.machine == MACHINE
}

/// A table as the kernel side searches it. `words` holds the rows, and then the rules.
///
/// A row has a file offset in its upper half. Its lower half is the index of the rule that holds from that offset up to
/// the next row's.
#[derive(Debug, PartialEq)]
pub struct Table {
    pub rows: u32,
    pub words: Vec<u64>,
}

/// Collects rows in any order. The rule with index 0 is [`Rule::GUESS`], and a row with it marks the end of a function.
/// Where the next function begins at that very offset, the index makes the end sort first, so the beginning prevails.
struct Builder<'a> {
    headers: &'a Headers,
    rules: IndexSet<Rule, foldhash::fast::RandomState>,
    rows: Vec<u64>,
}

impl Table {
    /// The table of `file`. Without call frame information for this machine, it says to guess everywhere.
    pub fn build(file: &File) -> Result<Self> {
        let guess = || Ok(Self { rows: 1, words: vec![0, Rule::GUESS.0] });
        let Some(headers) = Headers::read(file).filter(is_of_this_machine) else {
            return guess();
        };
        let Some(addresses) = find_eh_frame(file, &headers) else { return guess() };
        ensure!(addresses.end - addresses.start <= MOST_BYTES, "its .eh_frame is over {} MiB", MOST_BYTES >> 20);
        let Some(bytes) = read(file, &headers, addresses.clone()) else { return guess() };
        Self::from_eh_frame(&headers, addresses.start, &bytes)
    }

    /// Whether a search for any offset finds a row, and through it a known kind of rule within this table.
    pub fn is_well_formed(&self) -> bool {
        let Some((rows, rules)) = self.words.split_at_checked(self.rows as usize) else { return false };
        rows.first().is_some_and(|first| first >> 32 == 0)
            && rows.is_sorted_by(|a, b| a >> 32 < b >> 32)
            && rows.iter().all(|&row| (row as u32 as usize) < rules.len())
            && rules.iter().all(|&rule| Rule(rule).how() <= how::LOST)
    }

    fn from_eh_frame(headers: &Headers, address: u64, bytes: &[u8]) -> Result<Self> {
        let mut builder = Builder { headers, rules: [Rule::GUESS].into_iter().collect(), rows: vec![0] };
        let mut section = EhFrame::new(bytes, LittleEndian);
        section.set_address_size(8);
        if ARCH == Arch::Arm64 {
            section.set_vendor(gimli::Vendor::AArch64);
        }
        let bases = BaseAddresses::default().set_eh_frame(address);
        let mut context = UnwindContext::new();
        let mut entries = section.entries(&bases);
        // What was read before any damage is still good.
        while let Ok(Some(entry)) = entries.next() {
            let CieOrFde::Fde(partial) = entry else { continue };
            let Ok(function) = partial.parse(EhFrame::cie_from_offset) else { continue };
            let Ok(mut rows) = function.rows(&section, &bases, &mut context) else { continue };
            let mut last = Rule::GUESS;
            while let Ok(Some(row)) = rows.next_row() {
                let rule =
                    if function.is_signal_trampoline() { Rule::SIGNAL } else { rules::rule(ARCH, row, &section) };
                if row.start_address() < row.end_address().min(function.end_address())
                    && std::mem::replace(&mut last, rule) != rule
                {
                    builder.push(row.start_address(), rule);
                }
                ensure!(builder.rows.len() <= MOST_ROWS && builder.rules.len() <= MOST_RULES, "its table is too large");
            }
            builder.push(function.end_address(), Rule::GUESS);
        }
        builder.fill_gaps();
        Ok(builder.finish())
    }
}

impl Builder<'_> {
    fn offset(&self, address: u64) -> Option<u64> {
        let mut code = self.headers.segments.iter().filter(|segment| segment.executable);
        let segment = code.find(|segment| address.wrapping_sub(segment.address) <= segment.file_size)?;
        segment.offset.checked_add(address.wrapping_sub(segment.address)).filter(|offset| offset >> 32 == 0)
    }

    fn push(&mut self, address: u64, rule: Rule) {
        if let Some(offset) = self.offset(address) {
            self.rows.push(offset << 32 | self.rules.insert_full(rule).0 as u64);
        }
    }

    /// Gives rules to code that often has none: an entry point, and the PLT that some linkers leave out.
    fn fill_gaps(&mut self) {
        self.rows.sort_unstable();
        let headers = self.headers;
        let is_bare = |address: u64| {
            let row = |offset: u64| self.rows[self.rows.partition_point(|row| row >> 32 <= offset) - 1];
            self.offset(address).is_some_and(|offset| row(offset) as u32 == 0)
        };
        let mut added = Vec::new();
        for name in [".plt", ".plt.sec", ".plt.got", ".iplt"] {
            let Some(Range { start, end }) = headers.section(name).map(|section| section.addresses.clone()) else {
                continue;
            };
            if is_bare(start) {
                let binds_lazily = name == ".plt" && ARCH == Arch::X86_64;
                added.extend([
                    (start, if binds_lazily { Rule::new(how::PLT, 11, 0, -8) } else { rules::entry(ARCH) }),
                    (end, Rule::GUESS),
                ]);
            }
        }
        // The code at an entry point is a few instructions. Where it runs on into more code without rows, as in Go or a
        // program built without them, its end is unknown.
        const ENTRY_BYTES: u64 = 256;
        let end = (0..ENTRY_BYTES).map(|bytes| headers.entry.saturating_add(bytes)).find(|&address| !is_bare(address));
        if let Some(end) = end.filter(|&end| headers.entry != 0 && end > headers.entry) {
            added.extend([(headers.entry, Rule::ROOT), (end, Rule::GUESS)]);
        }
        added.into_iter().for_each(|(address, rule)| self.push(address, rule));
    }

    fn finish(mut self) -> Table {
        self.rows.sort_unstable();
        // Of the rows at one offset the last holds, and a row that repeats the rule before it says nothing.
        self.rows.reverse();
        self.rows.dedup_by_key(|row| *row >> 32);
        self.rows.reverse();
        self.rows.dedup_by_key(|row| *row as u32);
        let rows = self.rows.len() as u32;
        self.rows.extend(self.rules.iter().map(|rule| rule.0));
        Table { rows, words: self.rows }
    }
}

/// Where an address is in the file.
struct Location {
    offset: u64,
    /// The bytes that its segment has from there on.
    rest: u64,
}

fn locate(headers: &Headers, address: u64) -> Option<Location> {
    let segment = headers.segments.iter().find(|segment| address.wrapping_sub(segment.address) < segment.file_size)?;
    let within = address.wrapping_sub(segment.address);
    Some(Location { offset: segment.offset.checked_add(within)?, rest: segment.file_size - within })
}

fn read(file: &File, headers: &Headers, addresses: Range<u64>) -> Option<Vec<u8>> {
    let mut bytes = vec![0; (addresses.end - addresses.start) as usize];
    file.read_exact_at(&mut bytes, locate(headers, addresses.start)?.offset).ok()?;
    Some(bytes)
}

/// The addresses of `.eh_frame`. A file without section headers points at its start from its index.
fn find_eh_frame(file: &File, headers: &Headers) -> Option<Range<u64>> {
    if let Some(section) = headers.section(".eh_frame") {
        return Some(section.addresses.clone());
    }
    let index = headers.eh_frame_index?;
    let mut bytes = read(file, headers, index..index.checked_add(12)?)?;
    // Only the pointer is wanted. With its count of functions marked as left out, the index may end there.
    bytes[2] = gimli::DW_EH_PE_omit.0;
    let parsed =
        EhFrameHdr::new(&bytes, LittleEndian).parse(&BaseAddresses::default().set_eh_frame_hdr(index), 8).ok()?;
    let start = parsed.eh_frame_ptr().direct().ok()?;
    Some(start..start.checked_add(locate(headers, start)?.rest.min(MOST_BYTES))?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    impl Table {
        fn rule_at(&self, offset: u64) -> Rule {
            let (rows, rules) = self.words.split_at(self.rows as usize);
            Rule(rules[rows[rows.partition_point(|row| row >> 32 <= offset) - 1] as u32 as usize])
        }
    }

    /// This test program's headers, and the address and the first bytes of its `.eh_frame`.
    fn own(len: u64) -> (Headers, u64, Vec<u8>) {
        let file = File::open("/proc/self/exe").unwrap();
        let headers = Headers::read(&file).unwrap();
        let addresses = find_eh_frame(&file, &headers).unwrap();
        let bytes = read(&file, &headers, addresses.start..addresses.end.min(addresses.start + len)).unwrap();
        (headers, addresses.start, bytes)
    }

    #[test]
    fn the_entry_point_is_a_root_and_data_has_no_rule() {
        let (headers, address, bytes) = own(MOST_BYTES);
        let table = Table::from_eh_frame(&headers, address, &bytes).unwrap();
        assert_eq!(table.rule_at(locate(&headers, headers.entry).unwrap().offset + 8), Rule::ROOT);
        assert_eq!([0, u32::MAX.into()].map(|offset| table.rule_at(offset)), [Rule::GUESS; 2]);
    }

    #[test]
    fn a_file_without_sections_is_read_through_its_index() {
        let (headers, address, _) = own(0);
        let bare = Headers { sections: Vec::new(), ..headers };
        assert_eq!(find_eh_frame(&File::open("/proc/self/exe").unwrap(), &bare).unwrap().start, address);
    }

    #[test]
    fn damaged_input_still_gives_a_table_that_can_be_searched() {
        let (headers, address, clean) = own(4096);
        proptest!(crate::seeded(), |(damage in prop::collection::vec((0..clean.len(), any::<u8>()), 1..64))| {
            let mut bytes = clean.clone();
            damage.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            let table = Table::from_eh_frame(&headers, address, &bytes).unwrap();
            let (rows, rules) = table.words.split_at(table.rows as usize);
            prop_assert!(rows[0] >> 32 == 0 && rows.is_sorted_by(|a, b| a >> 32 < b >> 32));
            prop_assert!(rows.iter().all(|&row| (row as u32 as usize) < rules.len()));
            prop_assert!(table.is_well_formed());
        });
    }
}
