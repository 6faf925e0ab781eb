//! Building the table of one file, which may hold anything. Only the confined child does that.

use anyhow::{Result, ensure};
use foldhash::HashMap;
use profiler_common::unwind::program::{Operation, opcode};
use profiler_common::unwind::{Arch, Rule, how};

use crate::binaries::Headers;
use crate::binaries::image::unwind::{self, Effort};
use crate::binaries::image::{Layout, Part};

/// Limits on one file.
pub const MOST_ROWS: usize = 16 << 20;
pub const MOST_ENTRY_WORDS: usize = 4 << 20;

pub const ARCH: Arch = if cfg!(target_arch = "x86_64") { Arch::X86_64 } else { Arch::Arm64 };

pub fn is_of_this_machine(headers: &Headers) -> bool {
    headers.is_64 && headers.arch() == Some(ARCH)
}

/// A table as the kernel side searches it. `words` holds the rows, and then the entries.
///
/// A row has a file offset in its upper half. Its lower half is the index of the entry that holds from that offset up to
/// the next row's. An entry is a rule, followed by the operations of its program if it has one.
#[derive(Debug, PartialEq)]
pub struct Table {
    pub rows: u32,
    pub words: Vec<u64>,
}

#[derive(Default)]
struct Builder {
    rows: Vec<u64>,
    entries: Vec<u64>,
    indices: HashMap<Box<[u64]>, u32>,
}

impl Table {
    /// The table of `file`, which may have a `debug` file. It says to guess wherever there is no ELF code for this machine.
    pub fn build(file: &Part, debug: Option<&Part>, effort: Effort) -> Result<Self> {
        let mut builder = Builder::default();
        builder.push(0, &[Rule::GUESS.word()])?;
        for (start, image) in file.images().filter(|(_, image)| image.headers.arch() == Some(ARCH)) {
            let layout = Layout::new(&image.headers.segments);
            let offset = |address| layout.offset(address)?.checked_add(start);
            unwind::describe(&image, debug.filter(|_| start == 0), effort, &mut |address, entry| {
                offset(address).map_or(Ok(()), |offset| builder.push(offset, entry))
            })?;
            // What follows its code may be that of another format.
            let segments = image.headers.segments.iter().filter(|segment| segment.executable);
            let end =
                segments.filter_map(|segment| start.checked_add(segment.offset)?.checked_add(segment.file_size)).max();
            end.map_or(Ok(()), |end| builder.push(end, &[Rule::GUESS.word()]))?;
        }
        Ok(builder.finish())
    }

    /// Whether a search for any offset finds a row, and through it a known kind of rule whose program ends within this table.
    pub fn is_well_formed(&self) -> bool {
        let Some((rows, entries)) = self.words.split_at_checked(self.rows as usize) else { return false };
        let last_end = entries.iter().rposition(|&word| Operation::from_word(word).opcode == opcode::END);
        let is_entry = |index: usize| {
            let rule = entries.get(index).map(|&word| Rule::from_word(word));
            rule.is_some_and(|rule| rule.how < how::PENDING && (!rule.has_program() || last_end > Some(index)))
        };
        rows.first().is_some_and(|first| first >> 32 == 0)
            && rows.is_sorted_by(|a, b| a >> 32 < b >> 32)
            && rows.iter().all(|&row| is_entry(row as u32 as usize))
    }
}

impl Builder {
    fn push(&mut self, offset: u64, entry: &[u64]) -> Result<()> {
        let index = self.indices.get(entry).copied().unwrap_or_else(|| {
            let index = self.entries.len() as u32;
            self.entries.extend(entry);
            self.indices.insert(entry.into(), index);
            index
        });
        self.rows.extend((offset >> 32 == 0).then_some(offset << 32 | u64::from(index)));
        ensure!(self.rows.len() <= MOST_ROWS && self.entries.len() <= MOST_ENTRY_WORDS, "its table is too large");
        Ok(())
    }

    fn finish(mut self) -> Table {
        self.rows.sort_by_key(|row| row >> 32);
        // Of the rows at one offset the last holds, and a row that repeats the entry before it says nothing.
        self.rows.reverse();
        self.rows.dedup_by_key(|row| *row >> 32);
        self.rows.reverse();
        self.rows.dedup_by_key(|row| *row as u32);
        let rows = self.rows.len() as u32;
        self.rows.extend(self.entries);
        Table { rows, words: self.rows }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use proptest::prelude::*;

    use super::*;

    impl Table {
        fn rule_at(&self, offset: u64) -> Rule {
            let (rows, entries) = self.words.split_at(self.rows as usize);
            Rule::from_word(entries[rows[rows.partition_point(|row| row >> 32 <= offset) - 1] as u32 as usize])
        }
    }

    fn table_of(file: &Part) -> Table {
        Table::build(file, None, Effort::AlsoMachineCode).unwrap()
    }

    #[test]
    fn the_entry_point_is_a_root_and_data_has_no_rule() {
        let own = Part::map(&File::open("/proc/self/exe").unwrap()).unwrap();
        let table = table_of(&own);
        let entry = Layout::new(&own.headers.segments).offset(own.headers.entry).unwrap();
        assert_eq!(table.rule_at(entry + 8), Rule::ROOT);
        assert_eq!([0, u32::MAX.into()].map(|offset| table.rule_at(offset)), [Rule::GUESS; 2]);
    }

    #[test]
    fn a_file_without_sections_is_read_through_its_index() {
        let mut own = Part::map(&File::open("/proc/self/exe").unwrap()).unwrap();
        let (whole, text) = (table_of(&own), own.headers.section(".text").unwrap().offsets.clone());
        own.headers.sections.clear();
        let bare = table_of(&own);
        let described = text.step_by(997).filter(|&offset| whole.rule_at(offset).has_program());
        assert!(described.map(|offset| assert_eq!(bare.rule_at(offset), whole.rule_at(offset))).count() > 1000);
    }

    #[test]
    fn damaged_input_still_gives_a_table_that_can_be_searched() {
        let clean = std::fs::read("/bin/true").unwrap();
        let headers = Headers::parse(&clean[..]).unwrap();
        let regions = [".eh_frame", ".text"].map(|name| headers.section(name).unwrap().offsets.clone());
        let place = prop_oneof![regions[0].clone(), regions[1].clone(), 0..1024u64];
        proptest!(crate::seeded(), |(damage in prop::collection::vec((place, any::<u8>()), 1..64))| {
            let mut bytes = clean.clone();
            damage.into_iter().for_each(|(at, byte)| bytes[at as usize] = byte);
            prop_assert!(table_of(&Part::new(bytes)).is_well_formed());
        });
    }
}
