//! Finding a runtime's functions and variables in its file.

use object::elf::{SHT_DYNSYM, SHT_SYMTAB};

use crate::binaries::image::{Part, RawSymbol};

/// The symbols with these names that the file exports.
pub fn exported<const N: usize>(file: &Part, names: [&str; N]) -> [Option<RawSymbol>; N] {
    find(file, SHT_DYNSYM, names, |_| true)
}

/// Those that it defines in any way, as far as it is not stripped. The full table can be huge, so only the names of the
/// symbols that `may_be` accepts are read.
pub fn defined<const N: usize>(
    file: &Part,
    names: [&str; N],
    may_be: impl Fn(&RawSymbol) -> bool,
) -> [Option<RawSymbol>; N] {
    let (exported, all) = (exported(file, names), find(file, SHT_SYMTAB, names, may_be));
    std::array::from_fn(|index| exported[index].or(all[index]))
}

fn find<const N: usize>(
    file: &Part,
    table: u32,
    names: [&str; N],
    may_be: impl Fn(&RawSymbol) -> bool,
) -> [Option<RawSymbol>; N] {
    let mut found = [None; N];
    for symbol in file.symbols(table).filter(|symbol| symbol.section != 0 && may_be(symbol)) {
        let text = file.bytes().get(symbol.name as usize..).unwrap_or_default();
        let is_it = |name: &&str| text.get(name.len()) == Some(&0) && text.starts_with(name.as_bytes());
        names.iter().position(is_it).into_iter().for_each(|index| found[index] = Some(symbol));
    }
    found
}

/// An address in the file as a position in its code, to which the bias of that code's mapping can be added.
pub fn position(file: &Part, address: u64) -> u64 {
    let code = file.headers.segments.iter().find(|segment| segment.executable).copied().unwrap_or_default();
    address.wrapping_sub(code.address).wrapping_add(code.offset)
}
