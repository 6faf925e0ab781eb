//! Reading only those units of a file's DWARF that are asked about.
//!
//! addr2line parses the head of every unit before it answers, and keeps them all. For the 2,000 units of glibc that takes 20 MB,
//! where a profile meets some dozens. So where `.debug_aranges` says which unit has an address, addr2line gets that unit alone.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use addr2line::Context;
use gimli::{AbbreviationsCacheStrategy, Reader as _, Section, UnitHeader};

use super::Reader;

type Sections = gimli::Dwarf<Reader>;
/// Code, with the index of its unit, in rising order.
type UnitRanges = Vec<(Range<u64>, usize)>;

/// The forms by which an entry refers to one in another unit.
const FOREIGN_REFERENCES: [gimli::DwForm; 6] = [
    gimli::DW_FORM_ref_addr,
    gimli::DW_FORM_ref_sig8,
    gimli::DW_FORM_ref_sup4,
    gimli::DW_FORM_ref_sup8,
    gimli::DW_FORM_GNU_ref_alt,
    gimli::DW_FORM_indirect,
];

struct Unit {
    header: UnitHeader<Reader>,
    /// `None` if it cannot be read without the others.
    alone: OnceCell<Option<Box<Context<Reader>>>>,
}

pub struct Units {
    pub sections: Arc<Sections>,
    units: Vec<Unit>,
    /// It is empty unless every unit is listed.
    ranges: UnitRanges,
    together: OnceCell<gimli::Result<Context<Reader>>>,
}

impl Units {
    pub fn new(mut sections: Sections) -> gimli::Result<Self> {
        let (units, ranges) = index(&sections).unwrap_or_default();
        sections.populate_abbreviations_cache(AbbreviationsCacheStrategy::Duplicates);
        let new = Self { sections: Arc::new(sections), units, ranges, together: OnceCell::new() };
        if new.ranges.is_empty() {
            new.together()?;
        }
        Ok(new)
    }

    /// What answers for `address`, if anything does.
    pub fn context_at(&self, address: u64) -> Option<&Context<Reader>> {
        if self.ranges.is_empty() {
            return self.together().ok();
        }
        let before = &self.ranges[..self.ranges.partition_point(|(code, _)| code.start <= address)];
        let Unit { header, alone } = &self.units[before.last().filter(|(code, _)| address < code.end)?.1];
        alone.get_or_init(|| self.read_alone(header).map(Box::new)).as_deref().or_else(|| self.together().ok())
    }

    fn together(&self) -> gimli::Result<&Context<Reader>> {
        let read = || Context::from_arc_dwarf(self.sections.clone());
        self.together.get_or_init(read).as_ref().map_err(|&error| error)
    }

    fn read_alone(&self, header: &UnitHeader<Reader>) -> Option<Context<Reader>> {
        let abbreviations = self.sections.abbreviations(header).ok()?;
        let mut entries = header.entries_raw(&abbreviations, None).ok()?;
        while !entries.is_empty() {
            let attributes = entries.read_abbreviation().ok()?.map_or(&[][..], |entry| entry.attributes());
            attributes.iter().all(|attribute| !FOREIGN_REFERENCES.contains(&attribute.form())).then_some(())?;
            entries.skip_attributes(attributes).ok()?;
        }
        let mut rest = self.sections.debug_info.reader().clone();
        rest.skip(header.debug_info_offset()?.0).ok()?;
        let own = rest.split(header.length_including_self()).ok()?;
        let Sections {
            debug_abbrev,
            debug_addr,
            debug_line,
            debug_line_str,
            debug_str,
            debug_str_offsets,
            ranges,
            sup,
            ..
        } = &*self.sections;
        let empty = own.range(0..0);
        let mut alone = Sections {
            debug_info: own.into(),
            debug_abbrev: debug_abbrev.clone(),
            debug_addr: debug_addr.clone(),
            debug_line: debug_line.clone(),
            debug_line_str: debug_line_str.clone(),
            debug_str: debug_str.clone(),
            debug_str_offsets: debug_str_offsets.clone(),
            ranges: ranges.clone(),
            // Its strings are needed, but addr2line would parse all of its units.
            sup: match sup {
                Some(shared) => {
                    Some(Arc::new(Sections { debug_str: shared.debug_str.clone(), ..with_nothing(&empty)? }))
                }
                None => None,
            },
            ..with_nothing(&empty)?
        };
        alone.abbreviations_cache.set::<Reader>(header.debug_abbrev_offset(), abbreviations);
        Context::from_dwarf(alone).ok()
    }
}

fn with_nothing(empty: &Reader) -> Option<Sections> {
    Sections::load(|_| Ok::<_, ()>(empty.clone())).ok()
}

/// The compilation units and their code, if `.debug_aranges` lists each and no two have the same code. clang writes no such list.
fn index(sections: &Sections) -> Option<(Vec<Unit>, UnitRanges)> {
    let (mut units, mut unlisted, mut headers) = (Vec::new(), HashMap::new(), sections.units());
    while let Some(header) = headers.next().ok()? {
        if matches!(header.type_(), gimli::UnitType::Compilation | gimli::UnitType::Skeleton(_)) {
            unlisted.insert(header.debug_info_offset()?, units.len());
            units.push(Unit { header, alone: OnceCell::new() });
        }
    }
    let (mut ranges, mut lists) = (Vec::new(), sections.debug_aranges.headers());
    while let Some(list) = lists.next().ok()? {
        let (unit, mut entries) = (unlisted.remove(&list.debug_info_offset())?, list.entries());
        while let Some(entry) = entries.next().ok()? {
            let code = entry.range().begin..entry.range().end;
            // What the linker has discarded is said to be at 0.
            ranges.extend((code.start != 0 && !code.is_empty()).then_some((code, unit)));
        }
    }
    ranges.sort_unstable_by_key(|(code, _)| code.start);
    let are_apart = ranges.windows(2).all(|pair| pair[0].0.end <= pair[1].0.start);
    (unlisted.is_empty() && are_apart).then_some((units, ranges))
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::process::Command;

    use super::super::{Dwarf, Part};

    #[test]
    fn a_unit_alone_gives_the_names_that_all_together_do() {
        let folder = tempfile::tempdir().unwrap();
        let helper = "static inline int twice(volatile int *n) { return *n + *n; }";
        std::fs::write(
            folder.path().join("a.c"),
            format!("{helper}\nint other(volatile int *n) {{ return twice(n); }}"),
        )
        .unwrap();
        let main = format!("{helper}\nint other(volatile int *);\nint main(int n) {{ return twice(&n) * other(&n); }}");
        std::fs::write(folder.path().join("b.c"), main).unwrap();
        for flags in ["-gdwarf-4", "-gdwarf-5", "-flto"] {
            let mut gcc = Command::new("gcc");
            assert!(gcc.args(["-g", "-O2", flags, "a.c", "b.c"]).current_dir(&folder).status().unwrap().success());
            let file = Part::map(&File::open(folder.path().join("a.out")).unwrap()).unwrap();
            let [lazy, mut eager] = [(); 2].map(|()| Dwarf::open(&file, None, None).unwrap());
            eager.units.ranges.clear();
            let code = file.headers.section(".text").unwrap().addresses.clone();
            let names = |dwarf: &Dwarf| Vec::from_iter(code.clone().map(|address| dwarf.symbols(address, None)));
            assert_eq!(names(&lazy), names(&eager), "{flags}");
            assert!(names(&lazy).iter().flatten().flatten().any(|symbol| &*symbol.name == "twice"), "{flags}");
            assert_eq!(lazy.units.together.get().is_some(), flags == "-flto", "{flags}");
        }
    }
}
