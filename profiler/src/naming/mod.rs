//! From a raw interval to a profile: addresses become functions, files and lines.
//!
//! Code is of three kinds: in a file ([`files`]), in the kernel ([`kernel`]), or generated at run time
//! ([`perf_map`]).
//!
//! After a capture has ended, [`name`] with a [`Symbolizer`] takes as long as the names do. While one runs, nothing
//! may wait that long, and each step has a thread of its own:
//!
//! ```text
//! drain --queue--> Namer --jobs--> reader --> the confined child, perf maps
//!                    |                 `----> downloads from debuginfod
//!                    `--> a Profile, on time, with the names that were ready
//! ```

mod bpf_code;
mod cache;
mod code_files;
mod earlier;
mod files;
mod frames;
mod kallsyms;
mod kernel;
mod later;
mod namer;
mod perf_map;
mod piece;
mod positions;
pub mod queue;
mod reader;
mod recorded;
mod skid;
mod stacks;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use code_files::{CodeFiles, SourceText};
pub use kernel::shows_kernel_addresses;
pub use later::{Detail, name_later};
pub use namer::Namer;
pub use piece::Piece;
pub use recorded::{Recorded, RecordedFile, RecordedKernel};
pub use stacks::name;

use crate::binaries::{Binary, JitProcess, Notes, image, summary};
use crate::bpf::KernelSymbols;
use kernel::KernelName;

pub struct FileNames {
    names: Vec<image::Names>,
    /// None is missing for lack of time, and no debug file is on its way.
    are_final: bool,
}

/// Names code in batches.
pub trait Names {
    fn in_file(&mut self, binary: &Arc<Binary>, offsets: &[u64]) -> FileNames;

    fn in_kernel(&mut self, symbols: &KernelSymbols, addresses: &[u64]) -> Vec<Option<KernelName>>;

    /// Names code that lies in no file, from the perf map that its process wrote.
    fn name_generated(&mut self, process: &JitProcess, addresses: &[u64]) -> Vec<Option<Arc<str>>>;

    /// What went wrong since the last call, each thing once. This ends a batch, so what was kept for files that are
    /// gone is dropped here.
    fn take_notes(&mut self) -> Vec<String>;
}

/// Waits for every name, and remembers the answers within a fixed budget of memory.
#[derive(Default)]
pub struct Symbolizer {
    files: files::Files,
    kernel: kernel::Kernel,
    perf_maps: perf_map::PerfMaps,
    notes: Notes,
}

impl Symbolizer {
    fn name_file(&mut self, binary: &Arc<Binary>, offsets: &[u64]) -> Vec<image::Names> {
        self.files.name(binary, offsets, &mut self.notes)
    }

    fn sweep(&mut self) {
        self.files.sweep();
        self.perf_maps.sweep();
        summary::reap();
        self.files.finder.servers.report(&mut self.notes);
    }
}

impl Names for Symbolizer {
    fn in_file(&mut self, binary: &Arc<Binary>, offsets: &[u64]) -> FileNames {
        FileNames { names: self.name_file(binary, offsets), are_final: self.files.are_final(binary, offsets) }
    }

    fn in_kernel(&mut self, symbols: &KernelSymbols, addresses: &[u64]) -> Vec<Option<KernelName>> {
        self.kernel.name(symbols, addresses, &mut self.notes)
    }

    fn name_generated(&mut self, process: &JitProcess, addresses: &[u64]) -> Vec<Option<Arc<str>>> {
        self.perf_maps.name(process, addresses, &mut self.notes)
    }

    fn take_notes(&mut self) -> Vec<String> {
        self.sweep();
        self.notes.take()
    }
}
