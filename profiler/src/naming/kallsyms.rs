//! The functions in `/proc/kallsyms` or in a copy of it, held compactly. They name the kernel in another tool's recording.
//!
//! The file gives no sizes. A function is taken to reach the next one of the same owner; the last of an owner only
//! reaches the end of its page, for what lies beyond may have been loaded since.

use std::io::{self, BufRead};

const PAGE: u64 = 4096;

#[derive(Default)]
pub struct Kallsyms {
    /// In rising order.
    functions: Vec<Function>,
    /// Each ends in a line feed.
    names: String,
}

#[derive(Clone, Copy)]
struct Function {
    start: u64,
    name: u32,
    /// 0 for the kernel itself, else a number for the module.
    owner: u16,
    /// Only the end of the previous function.
    boundary: bool,
}

pub struct Hit<'a> {
    pub name: &'a str,
    /// Such code never moves or goes away.
    pub built_in: bool,
}

impl Kallsyms {
    /// Fails at once if the addresses are hidden.
    pub fn parse(mut file: impl BufRead) -> io::Result<Self> {
        let mut table = Self::default();
        let (mut line, mut module, mut modules) = (Vec::new(), Vec::new(), 0u16);
        while {
            line.clear();
            file.read_until(b'\n', &mut line)? > 0
        } {
            let mut fields = line.trim_ascii_end().splitn(4, |byte| matches!(byte, b' ' | b'\t'));
            let (Some(start), Some(b"t" | b"T" | b"w" | b"W"), Some(name)) =
                (fields.next(), fields.next(), fields.next())
            else {
                continue;
            };
            let owner = fields.next().unwrap_or_default();
            // Padding before each function doubles the list. Generated code lies among other code that is not listed.
            let padding = name.starts_with(b"__pfx_") || name.starts_with(b"__cfi_") || name.starts_with(b"$");
            if padding || owner == b"[bpf]" || owner.starts_with(b"[__builtin__") {
                continue;
            }
            let Some(start) = str::from_utf8(start).ok().and_then(|it| u64::from_str_radix(it, 16).ok()) else {
                continue;
            };
            if start == 0 {
                return Err(io::Error::new(io::ErrorKind::PermissionDenied, "it hides the addresses"));
            }
            if owner != module {
                (module, modules) = (owner.to_vec(), modules.saturating_add(1));
            }
            table.functions.push(Function {
                start,
                name: table.names.len() as u32,
                owner: if owner.is_empty() { 0 } else { modules },
                boundary: matches!(name, b"_etext" | b"_einittext"),
            });
            table.names.push_str(&String::from_utf8_lossy(name));
            table.names.push('\n');
        }
        // Of several names for one address, the kernel lists the best first.
        table.functions.sort_unstable_by_key(|function| (function.start, function.name));
        table.functions.dedup_by(|alias, kept| {
            let same = alias.start == kept.start;
            kept.boundary |= same && alias.boundary;
            same
        });
        table.functions.shrink_to_fit();
        table.names.shrink_to_fit();
        Ok(table)
    }

    pub fn find(&self, address: u64) -> Option<Hit<'_>> {
        let (before, after) = self.functions.split_at(self.functions.partition_point(|it| it.start <= address));
        let function = before.last().filter(|function| !function.boundary)?;
        let followed = after.first().is_some_and(|next| next.owner == function.owner);
        let name = self.names.get(function.name as usize..)?.split('\n').next()?;
        (followed || address / PAGE == function.start / PAGE).then_some(Hit { name, built_in: function.owner == 0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_that_is_not_listed_gets_no_name() {
        let file = "0000000000000000 A fixed_percpu_data\n\
                    ffffffff81000000 T start\nffffffff81000000 T _stext\nffffffff81002000 t __pfx_next\n\
                    ffffffff81002010 t next\nffffffff81003000 T _etext\nffffffff82000000 D data\n\
                    ffffffffc0003000 t last\t[disk]\nffffffffc0001000 t first\t[disk]\n\
                    ffffffffc0100000 t other\t[net]\nffffffffc0200000 t bpf_prog_0011223344556677\t[bpf]\n";
        let table = Kallsyms::parse(file.as_bytes()).unwrap();
        let name = |low: u64| table.find(0xffff_ffff_0000_0000 | low).map(|hit| (hit.name, hit.built_in));
        assert_eq!(name(0x8100_1fff), Some(("start", true)));
        assert_eq!(name(0x8100_2010), Some(("next", true)));
        assert_eq!(name(0xc000_2fff), Some(("first", false)));
        assert_eq!(name(0xc000_3fff), Some(("last", false)));
        for unlisted in [0x8000_0000, 0x8100_3000, 0xc000_0000, 0xc000_4000, 0xc010_1000, 0xc020_0100] {
            assert_eq!(name(unlisted), None, "{unlisted:x}");
        }
    }

    #[test]
    fn hidden_addresses_are_an_error() {
        assert!(Kallsyms::parse(&b"0000000000000000 T _stext\n0000000000000000 t next\n"[..]).is_err());
    }
}
