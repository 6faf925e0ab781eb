//! The names that mean the same on every machine: hardware, software and cache events, and raw codes.

use perf_event_open_sys::bindings as abi;

use super::Event;

/// In each table a row's index is the kernel's number for it, and the first spelling is the usual one.
type Table = &'static [&'static [&'static str]];

const HARDWARE: Table = &[
    &["cycles", "cpu-cycles"],
    &["instructions"],
    &["cache-references"],
    &["cache-misses"],
    &["branches", "branch-instructions"],
    &["branch-misses"],
    &["bus-cycles"],
    &["stalled-cycles-frontend", "idle-cycles-frontend"],
    &["stalled-cycles-backend", "idle-cycles-backend"],
    &["ref-cycles"],
];
const SOFTWARE: Table = &[
    &["cpu-clock"],
    &["task-clock"],
    &["page-faults", "faults"],
    &["context-switches", "cs"],
    &["cpu-migrations", "migrations"],
    &["minor-faults"],
    &["major-faults"],
    &["alignment-faults"],
    &["emulation-faults"],
    &["dummy"],
    &["bpf-output"],
    &["cgroup-switches"],
];
const CACHES: Table = &[
    &["L1-dcache", "l1-d", "l1d", "L1-data"],
    &["L1-icache", "l1-i", "l1i", "L1-instruction"],
    &["LLC", "L2"],
    &["dTLB", "d-tlb", "Data-TLB"],
    &["iTLB", "i-tlb", "Instruction-TLB"],
    &["branch", "bpu", "btb", "bpc"],
    &["node"],
];
const OPERATIONS: Table = &[
    &["loads", "load", "read"],
    &["stores", "store", "write"],
    &["prefetches", "prefetch", "speculative-read", "speculative-load"],
];
const RESULTS: Table = &[&["refs", "Reference", "ops", "access"], &["misses", "miss"]];

/// Nothing stores to an instruction cache, and the instruction TLB and the branch predictor are only read.
fn possible(cache: u64, operation: u64) -> bool {
    !matches!((cache, operation), (1, 1) | (4 | 5, 1 | 2))
}

fn spellings(table: Table) -> impl Iterator<Item = (u64, &'static str)> {
    (0..).zip(table).flat_map(|(number, row)| row.iter().map(move |&spelling| (number, spelling)))
}

/// Takes a spelling from `table`, and the dash after it, off the front of `rest`, and adds it to `name`.
fn take(table: Table, rest: &mut &str, name: &mut Vec<&str>) -> Option<u64> {
    let (number, spelling, after) = spellings(table).find_map(|(number, spelling)| {
        let (front, after) = rest.split_at_checked(spelling.len())?;
        let after = if after.is_empty() { after } else { after.strip_prefix('-').filter(|more| !more.is_empty())? };
        front.eq_ignore_ascii_case(spelling).then_some((number, spelling, after))
    })?;
    name.push(spelling);
    *rest = after;
    Some(number)
}

fn cache(mut rest: &str) -> Option<Event> {
    let mut name = Vec::new();
    let cache = take(CACHES, &mut rest, &mut name)?;
    let early = take(RESULTS, &mut rest, &mut name);
    let operation = take(OPERATIONS, &mut rest, &mut name).unwrap_or(0);
    let result = early.or_else(|| take(RESULTS, &mut rest, &mut name)).unwrap_or(0);
    let config = cache | operation << 8 | result << 16;
    (rest.is_empty() && possible(cache, operation)).then(|| Event::new(name.join("-"), abi::PERF_TYPE_HW_CACHE, config))
}

/// The code in `r1a8` or `r0x1a8`.
pub fn raw_code(name: &str) -> Option<u64> {
    let name = name.to_ascii_lowercase();
    let digits = name.strip_prefix('r')?;
    u64::from_str_radix(digits.strip_prefix("0x").unwrap_or(digits), 16).ok()
}

pub fn lookup(name: &str) -> Option<Event> {
    let find = |table, kind| {
        let (config, spelling) = spellings(table).find(|(_, spelling)| spelling.eq_ignore_ascii_case(name))?;
        Some(Event::new(spelling.into(), kind, config))
    };
    find(HARDWARE, abi::PERF_TYPE_HARDWARE)
        .or_else(|| find(SOFTWARE, abi::PERF_TYPE_SOFTWARE))
        .or_else(|| cache(name))
        .or_else(|| Some(Event::new(name.to_ascii_lowercase(), abi::PERF_TYPE_RAW, raw_code(name)?)))
}

/// Each generic event's kind and spellings, the usual one first.
pub fn generic_names() -> Vec<(&'static str, Vec<String>)> {
    let rows = |kind, table: Table| table.iter().map(move |row| (kind, row.iter().map(|&s| s.into()).collect()));
    let mut names: Vec<_> = rows("hardware", HARDWARE).chain(rows("software", SOFTWARE)).collect();
    for (cache, spellings) in (0..).zip(CACHES) {
        for (_, operation) in (0..).zip(OPERATIONS).filter(|&(operation, _)| possible(cache, operation)) {
            names.push(("cache", vec![format!("{}-{}", spellings[0], operation[0])]));
            names.push(("cache", vec![format!("{}-{}-misses", spellings[0], operation[1])]));
        }
    }
    names
}
