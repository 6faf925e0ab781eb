//! Where to probe the allocator that a file has: at the entries of its functions, and at the returns that give an address.

use std::collections::BTreeMap;

use profiler_common::probe::{Site, jump};
use profiler_common::sources::memory::call;
use serde::{Deserialize, Serialize};

use super::file::File;
use super::flow::Code;
use super::instruction::{Flow, Instruction};
use super::{Function, Landing, MOST_SITES, Program, check_is_code, first_probeable};
use crate::binaries::image::{Image, find};
use crate::binaries::text;

/// The beginnings of the names of the libraries that are looked into.
const LIBRARIES: [&str; 6] = ["libc.so", "libc-2.", "ld-musl", "libjemalloc", "libtcmalloc", "libjvm.so"];
/// What allocators put before their functions' names where they are linked into a program.
const PREFIXES: [&str; 3] = ["je_", "_rjem_", "tc_"];

/// The most stubs that a chain of tail calls is followed through. A library calls its own exported functions that way.
const MOST_STUBS: u32 = 2;

#[derive(Default, Serialize, Deserialize)]
pub struct Allocator {
    /// Each with its file offset. There are none in a file that has no allocator.
    pub sites: Vec<(u64, Site)>,
    /// The libraries that the file loads and that [may have one](may_allocate).
    pub libraries: Vec<String>,
    /// Why some of its allocations cannot be seen.
    pub lacks: Vec<String>,
}

/// Whether a library with this file name is known to have an allocator.
pub fn may_allocate(name: &str) -> bool {
    LIBRARIES.iter().any(|library| name.starts_with(library))
}

/// How the function with this mangled name takes its arguments, if it is an allocator's.
fn call_of(name: &[u8]) -> Option<u8> {
    let name = str::from_utf8(name).ok()?;
    // The forms of C++'s operators that take no address of their own to construct in.
    let is_plain = |rest: &str| ["", "RKSt9nothrow_t"].contains(&rest.trim_start_matches("St11align_val_t"));
    let after = |prefixes: [&str; 2]| prefixes.into_iter().find_map(|prefix| name.strip_prefix(prefix));
    Some(match PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name) {
        "malloc" | "valloc" | "pvalloc" | "mallocx" => call::MALLOC,
        "calloc" => call::CALLOC,
        "memalign" | "aligned_alloc" => call::MEMALIGN,
        "posix_memalign" => call::POSIX_MEMALIGN,
        "realloc" | "rallocx" => call::REALLOC,
        "free" | "free_sized" | "free_aligned_sized" | "dallocx" | "sdallocx" => call::FREE,
        _ if after(["_Znwm", "_Znam"]).is_some_and(is_plain) => call::MALLOC,
        _ if after(["_ZdlPv", "_ZdaPv"]).is_some_and(|rest| is_plain(rest.trim_start_matches('m'))) => call::FREE,
        _ if name.contains('.') => return None,
        _ => after(["_ZN11AllocTracer27send_allocation_in_new_tlab", "_ZN11AllocTracer28send_allocation_outside_tlab"])
            .map(|_| call::HOTSPOT)?,
    })
}

/// A file in which a tail call goes on with the function that makes it. Allocators have a fast path, and jump to another function for the rest.
struct ThroughTailCalls<'a>(&'a File<'a>);

impl Program for ThroughTailCalls<'_> {
    fn decode(&self, address: u64) -> Option<Instruction> {
        self.0.decode(address)
    }

    fn landing(&self, target: u64) -> Landing {
        match self.0.landing(target) {
            // Breakpoints in `memset` would slow all its other callers.
            Landing::Function if self.0.is_stub(target) || self.0.name_at(target) == "memset" => Landing::Function,
            Landing::Unnamed(range) | Landing::Part(range) => Landing::Part(range),
            Landing::Function | Landing::Unknown => {
                self.0.function_around(target).map_or(Landing::Unknown, Landing::Part)
            }
        }
    }

    fn has_frame(&self, address: u64) -> Option<bool> {
        self.0.has_frame(address)
    }

    fn takes_addresses_of_cases(&self) -> bool {
        self.0.takes_addresses_of_cases()
    }
}

/// The sites at which a call of the function at `start`, which is of this `kind`, can end with an address. It may go through so many `stubs`.
fn exits(file: &File, start: u64, kind: u8, stubs: u32) -> Result<Vec<(u64, Site)>, String> {
    let (program, end) = (ThroughTailCalls(file), file.function_around(start).ok_or("nothing says where it ends")?.end);
    let code = Code::of(&program, &Function { body: start..end, cold: Vec::new(), on_goroutine: false })?;
    let mut sites = Vec::new();
    for (&address, instruction) in &code.instructions {
        let is_tail_call = match instruction.flow {
            Flow::Return => false,
            Flow::Jump(target) | Flow::Branch(target, _) if let Some(callee) = file.behind_stub(target) => {
                if stubs > 0 && sites.len() < MOST_SITES {
                    sites.extend(exits(file, callee, kind, stubs - 1)?);
                }
                continue;
            }
            // `calloc` may leave it to `memset` to return the address.
            Flow::Jump(target) if kind == call::CALLOC && !code.holds(target) => true,
            Flow::Indirect(_) if kind == call::CALLOC && file.has_frame(address) != Some(true) => true,
            // Another library's allocator has its own sites. If this leads anywhere else, the program counts the call as unfinished.
            _ => continue,
        };
        if !instruction.can_be_probed {
            return Err(format!("the kernel cannot safely probe its exit at {}", code.place(address)));
        }
        check_is_code(address, &code)?;
        sites.push((address, Site { jump: jump::OUT, is_tail_call: is_tail_call.into(), ..Site::BLANK }));
    }
    Ok(sites)
}

pub fn allocator(image: &Image) -> Result<Allocator, String> {
    let binary = &image.parts[0];
    let strings =
        |section| binary.headers.section(section).map_or(&[][..], |it| it.of(binary.bytes())).split(|&byte| byte == 0);
    let names = || strings(".dynstr").chain(strings(".interp"));
    let is_library = |name: &String| may_allocate(name.rsplit('/').next().unwrap_or_default());
    let libraries = names().filter(|name| name.starts_with(b"lib") || name.starts_with(b"/")).map(text);
    // Java's launcher loads the virtual machine itself.
    let libraries = libraries.map(|name| if name == "libjli.so" { "libjvm.so".into() } else { name });
    let mut found = Allocator { libraries: libraries.filter(is_library).take(8).collect(), ..Allocator::default() };

    let mut functions = find::all(&image.parts, call_of);
    // Without `malloc`, a program's own `operator new` only wraps that of a library, and its `free` may be anything.
    if !functions.iter().any(|(_, name, _)| name.ends_with("malloc")) {
        functions.retain(|&(.., kind)| kind == call::HOTSPOT);
    }
    let in_go = |name| image.go.as_ref()?.address_of(binary, name);
    functions.extend(in_go("runtime.mallocgc").map(|address| (address, "runtime.mallocgc".into(), call::GO)));
    if image.go.as_ref().is_some_and(|go| !go.marks_assembly()) {
        return Err("it is a Go program from before Go 1.18".into());
    }
    if in_go("runtime.mallocgcSmallNoScanSC2").is_some() {
        found.lacks.push("this build of Go allocates small objects without `runtime.mallocgc`".into());
    }
    let is_jvm = names().any(|name| name == b"gHotSpotVMStructs");
    if functions.is_empty() && (is_jvm || !names().any(|name| name.starts_with(b"lib") || name.starts_with(b"/"))) {
        found.lacks.push("it has no symbols for its allocator; install its debug symbols".into());
    }
    if functions.is_empty() {
        return Ok(found);
    }

    let (file, mut sites) = (File::new(image)?, BTreeMap::new());
    for (address, name, kind) in functions {
        let exits = if kind < call::FREE { exits(&file, address, kind, MOST_STUBS) } else { Ok(Vec::new()) };
        match first_probeable(&file, address).and_then(|entry| Ok((entry, exits?))) {
            Ok((entry, exits)) => {
                sites.insert(entry, Site { enters: 1, call: kind, ..Site::BLANK });
                exits.into_iter().for_each(|(address, site)| _ = sites.entry(address).or_insert(site));
            }
            // Every block would seem to leak.
            Err(why) if kind == call::FREE => return Err(format!("`{name}` cannot be probed: {why}")),
            Err(why) => found.lacks.push(format!("`{name}` cannot be probed: {why}")),
        }
    }
    if sites.len() > MOST_SITES {
        return Err(format!("it needs {} breakpoints, and at most {MOST_SITES} can be set", sites.len()));
    }
    found.lacks.truncate(8);
    found.sites = file.in_file(sites)?;
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placement_new_and_parts_of_functions_are_no_allocators() {
        let call = |name: &str| call_of(name.as_bytes());
        assert_eq!(
            ["malloc", "_rjem_mallocx", "_Znwm", "_ZnamSt11align_val_tRKSt9nothrow_t"].map(call),
            [Some(call::MALLOC); 4]
        );
        assert_eq!(["je_free", "_ZdlPvm", "_ZdaPvmSt11align_val_t"].map(call), [Some(call::FREE); 3]);
        assert_eq!(["_ZnwmPv", "_ZdlPvS_", "malloc.cold", "_Znwm.cold", "xmalloc", "malloc_trim"].map(call), [None; 6]);
    }
}
