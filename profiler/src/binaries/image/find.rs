//! From a function's name to its address, for probes.

use std::collections::BTreeSet;
use std::ops::Range;

use object::read::elf::{FileHeader, VersionTable};
use object::{LittleEndian as Le, SymbolIndex, elf};

use super::demangle::{demangle, signature};
use super::go;
use super::part::{Part, RawSymbol};
use super::table::unversioned;
use crate::binaries::text;

const MOST_LISTED: usize = 6;

struct Function<'a> {
    symbol: RawSymbol,
    /// Mangled, and without the version.
    name: &'a [u8],
    version: &'a [u8],
    /// Kept only for programs that were linked against an older library.
    superseded: bool,
    /// From the dynamic symbol table, the only one in which every linker records versions.
    exported: bool,
}

/// Where a function's code is.
pub struct Found {
    pub address: u64,
    /// 0 if no symbol gives it.
    pub size: u64,
    pub cold: Vec<Range<u64>>,
}

/// Whether a symbol is that of the rarely run part of a function, which is jumped to and not called.
pub fn is_cold(name: &[u8]) -> bool {
    // Some compilers number the parts, as in `parse.cold.7`.
    let digits = name.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
    name.ends_with(b".cold") || name[..name.len() - digits].ends_with(b".cold.")
}

/// The one function that `wanted` means, or what the user should know.
pub fn function(parts: &[Part], go: Option<&go::Tables>, wanted: &str) -> Result<Found, String> {
    if parts[0].headers.segments.is_empty() {
        return Err("it is not an ELF program or library".into());
    }
    if go::is_go(&parts[0]) && !go.is_some_and(go::Tables::marks_assembly) {
        return Err("it is a Go program from before Go 1.18, or its table of functions cannot be read".into());
    }
    let functions: Vec<Function> = parts.iter().flat_map(functions).collect();
    let (name, version) = wanted.split_once('@').map_or((wanted, ""), |(name, it)| (name, it.trim_start_matches('@')));
    let mut found: Vec<&Function> = functions.iter().filter(|function| function.is_called(name)).collect();
    if found.is_empty() {
        let in_go = go.and_then(|go| go.address_of(&parts[0], wanted));
        let found = in_go.map(|address| Found { address, size: 0, cold: Vec::new() });
        return found.ok_or_else(|| missing(parts, &functions, go, name));
    }
    if !version.is_empty() {
        let versions = list(found.iter().filter(|it| !it.version.is_empty()).map(|it| text(it.version)));
        found.retain(|function| function.version == version.as_bytes());
        if found.is_empty() {
            return Err(format!("it has no such version; leave the version out, or choose from: {versions}"));
        }
    }
    // Callers get the current version of an exported function, whatever else bears its name.
    let rank =
        |function: &Function| (!function.exported, function.symbol.binding == elf::STB_LOCAL, function.superseded);
    let best = found.iter().map(|function| rank(function)).min();
    found.retain(|function| Some(rank(function)) == best);
    found.sort_by_key(|function| function.symbol.address);
    found.dedup_by_key(|function| function.symbol.address);
    match found[..] {
        [function] if function.symbol.kind == elf::STT_GNU_IFUNC => Err(indirect(&functions, name)),
        [function] if function.name.ends_with(b".cold") => Err("it is a part of a function, and never called".into()),
        [Function { symbol, name, .. }] => {
            let cold = functions.iter().filter(|it| it.name.strip_suffix(b".cold") == Some(name));
            let cold = cold.map(|it| it.symbol.address..it.symbol.address.saturating_add(it.symbol.size));
            Ok(Found { address: symbol.address, size: symbol.size, cold: cold.collect() })
        }
        _ if found.iter().all(|function| function.spelled() == found[0].spelled()) => {
            Err(format!("{} static functions have that name; probe a caller or callee instead", found.len()))
        }
        _ => {
            Err(format!("several functions have that name; choose from: {}", list(found.iter().map(|it| it.spelled()))))
        }
    }
}

/// The address and the mangled name of each function that `wanted` has something to say about. Of aliases, one is given.
pub fn all<T>(parts: &[Part], wanted: impl Fn(&[u8]) -> Option<T>) -> Vec<(u64, String, T)> {
    let callable = parts.iter().flat_map(functions).filter(|function| function.symbol.kind == elf::STT_FUNC);
    let mut found: Vec<_> =
        callable.filter_map(|it| wanted(it.name).map(|said| (it.symbol.address, text(it.name), said))).collect();
    found.sort_by_key(|(address, name, _)| (*address, name.starts_with("_Z")));
    found.dedup_by_key(|&mut (address, ..)| address);
    found
}

impl Function<'_> {
    fn is_called(&self, name: &str) -> bool {
        let dense = |name: &str| name.replace(' ', "");
        self.name == name.as_bytes()
            || self.name.starts_with(b"_")
                && dense(&if name.ends_with(')') || name.ends_with("const") && name.contains(')') {
                    signature(self.name)
                } else {
                    demangle(self.name)
                }) == dense(name)
                && !is_cold(self.name)
    }

    /// A name that tells this function from its namesakes.
    fn spelled(&self) -> String {
        let readable = signature(self.name);
        match self.version {
            _ if readable.contains('(') => readable,
            [] => text(self.name),
            version => format!("{}@{}", text(self.name), text(version)),
        }
    }
}

fn functions(part: &Part) -> impl Iterator<Item = Function<'_>> {
    let versions = versions(part);
    let exported = part.symbols(elf::SHT_DYNSYM).enumerate().map(move |(index, symbol)| {
        let index = versions.version_index(Le, SymbolIndex(index));
        let version = versions.version(index).ok().flatten().map_or(&[][..], |version| version.name());
        Function { symbol, name: part.string(symbol.name), version, superseded: index.is_hidden(), exported: true }
    });
    let all = part.symbols(elf::SHT_SYMTAB).map(|symbol| {
        let full = part.string(symbol.name);
        let (name, suffix) = full.split_at(unversioned(full).len());
        let current = suffix.strip_prefix(b"@@");
        let version = current.or(suffix.get(1..)).unwrap_or_default();
        Function { symbol, name, version, superseded: current.is_none() && !version.is_empty(), exported: false }
    });
    exported.chain(all).filter(|function| part.code_section(&function.symbol).is_some())
}

fn versions(part: &Part) -> VersionTable<'_, elf::FileHeader64<Le>> {
    let data = part.bytes();
    let read = || elf::FileHeader64::<Le>::parse(data)?.sections(Le, data)?.versions(Le, data);
    read().ok().flatten().unwrap_or_default()
}

fn missing(parts: &[Part], functions: &[Function], go: Option<&go::Tables>, name: &str) -> String {
    let imported = |symbol: RawSymbol| symbol.section == 0 && parts[0].string(symbol.name) == name.as_bytes();
    if parts[0].symbols(elf::SHT_DYNSYM).any(imported) {
        return "this file only calls it; give the path of the library that defines it".into();
    }
    let wanted = name.to_lowercase();
    let likeness = |candidate: &str| {
        let candidate = candidate.to_lowercase();
        // The same function under its full path, or as a clone such as `parse.isra.0`.
        let within = ["::", ".", "/"].iter().any(|separator| candidate.ends_with(&format!("{separator}{wanted}")))
            || candidate.starts_with(&format!("{wanted}."));
        let comparable = candidate.len().abs_diff(wanted.len()) <= wanted.len();
        if within {
            1.0
        } else if comparable {
            strsim::normalized_damerau_levenshtein(&candidate, &wanted)
        } else {
            0.0
        }
    };
    let of_go = go.into_iter().flat_map(|go| go.functions(&parts[0])).map(|function| text(function.name));
    let scored =
        functions.iter().map(|function| demangle(function.name)).chain(of_go).map(|name| (likeness(&name), name));
    let nearest = scored.filter(|(score, _)| *score >= 0.6).max_by(|a, b| a.0.total_cmp(&b.0));
    let stripped = go.is_none() && parts.iter().all(|part| part.headers.section(".symtab").is_none());
    format!(
        "there is no such function{}{}",
        if stripped { " among the exported ones, and the file is stripped of the others" } else { "" },
        nearest.map(|(_, name)| format!("; did you mean `{name}`?")).unwrap_or_default()
    )
}

fn indirect(functions: &[Function], name: &str) -> String {
    let prefix = format!("__{name}_");
    let variants =
        functions.iter().filter(|it| it.symbol.kind == elf::STT_FUNC && it.name.starts_with(prefix.as_bytes()));
    let variants = list(variants.map(|function| text(function.name)));
    format!(
        "it is an indirect function (IFUNC), which runs once to choose an implementation for this CPU. Probe the \
         implementation that `profiler record` shows{}{variants}",
        if variants.is_empty() { "; the file's debug symbols have their names" } else { ", such as: " }
    )
}

fn list(names: impl Iterator<Item = String>) -> String {
    let names: BTreeSet<String> = names.collect();
    let more = (names.len() > MOST_LISTED).then(|| format!("and {} more", names.len() - MOST_LISTED));
    names.into_iter().take(MOST_LISTED).chain(more).collect::<Vec<_>>().join(", ")
}
