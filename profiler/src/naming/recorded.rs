//! Naming the code in another tool's recording, which has only paths, build ids and addresses.
//!
//! It may have been made in a container, before an upgrade, or on another machine. So a file is used only if it is the same one.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::{env, fs};

use super::kallsyms::Kallsyms;
use super::{Names, Symbolizer};
use crate::binaries::headers::{hex, is_build_id};
use crate::binaries::{Binary, JitProcess, image};
use crate::profile::{Frame, Module, Place, Symbol};
use crate::scope::Root;

const LARGEST_KALLSYMS: u64 = 256 << 20;
/// A note only counts the files after this many.
const MOST_LISTED: usize = 3;

#[derive(PartialEq, Eq, Hash)]
pub struct RecordedFile {
    pub module: Arc<Module>,
    pub inode: Option<u64>,
}

#[derive(Default)]
pub struct RecordedKernel {
    pub build_id: Option<String>,
    /// A symbol and the address that it had. The kernel moves at each boot.
    pub anchor: Option<(String, u64)>,
}

#[derive(Default)]
pub struct Recorded {
    symbolizer: Symbolizer,
    missing: Vec<String>,
    /// The files that were used though the recording does not have their build ids.
    unchecked: Vec<String>,
}

/// Where `perf record` and `perf archive` keep the copy called `name` of a file with this build id.
pub(super) fn in_perfs_cache(build_id: Option<&str>, name: &str) -> Option<PathBuf> {
    let id = build_id.filter(|id| id.len() > 2 && is_build_id(id))?;
    let cache = env::var_os("PERF_BUILDID_DIR").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".debug")))?;
    cache.join(".build-id").join(&id[..2]).join(&id[2..]).join(name).canonicalize().ok()
}

/// Older versions of perf pad an id to 20 bytes.
fn is_same_id(recorded: &str, own: Option<&str>) -> bool {
    own.is_some_and(|own| own.trim_end_matches('0') == recorded.trim_end_matches('0'))
}

fn running_kernels_build_id() -> Option<String> {
    /// The note's type, and its owner.
    const HEADER: &[u8] = b"\x03\0\0\0GNU\0";
    let notes = fs::read("/sys/kernel/notes").ok()?;
    let at = memchr::memmem::find(&notes, HEADER)?;
    hex(notes.get(at + HEADER.len()..)?.get(..(*notes.get(at.checked_sub(4)?)?).into())?)
}

fn frames(place: Place, names: impl IntoIterator<Item = Option<Arc<str>>>) -> Vec<Frame> {
    let frame =
        |name: Option<_>| Frame::new(place.clone(), Vec::from_iter(name.map(|name| Symbol::new(name, None, None))));
    names.into_iter().map(frame).collect()
}

impl RecordedFile {
    fn open(&self) -> Option<Binary> {
        let (Module { path, build_id }, root) = (&*self.module, Arc::new(Root::host()));
        let is_vdso = path == crate::bpf::VDSO;
        let cached = in_perfs_cache(build_id.as_deref(), if is_vdso { "vdso" } else { "elf" });
        let open = |at: PathBuf| Some(Binary::new(root.open(&at).ok()?, path.clone(), Some(root.clone())));
        let copies = [PathBuf::from(path)].into_iter().chain(cached).filter_map(open);
        copies.chain(is_vdso.then(Binary::vdso).flatten()).find(|binary| match (build_id, self.inode) {
            (Some(id), _) => is_same_id(id, binary.module.build_id.as_deref()),
            (None, Some(inode)) => binary.file().metadata().is_ok_and(|own| own.ino() == inode),
            (None, None) => true,
        })
    }
}

impl RecordedKernel {
    /// `None` if the recording does not say.
    fn is_running(&self) -> Option<bool> {
        self.build_id.as_deref().map(|id| is_same_id(id, running_kernels_build_id().as_deref()))
    }

    /// The table of this kernel, and how far the kernel had moved when that was made.
    fn symbols(&self) -> Option<(Kallsyms, u64)> {
        let (symbol, recorded) = self.anchor.as_ref()?;
        let read = |file: File, may_have_moved: bool| {
            let mut text = String::new();
            file.take(LARGEST_KALLSYMS).read_to_string(&mut text).ok()?;
            let line = text.lines().find(|line| line.split(' ').nth(2) == Some(symbol))?;
            let moved = u64::from_str_radix(line.split(' ').next()?, 16).ok()?.wrapping_sub(*recorded);
            Some((Kallsyms::parse(text.as_bytes()).ok()?, moved)).filter(|_| may_have_moved || moved == 0)
        };
        let is_running = self.is_running();
        let running = || read(File::open("/proc/kallsyms").ok()?, is_running == Some(true));
        let cached = || read(Root::host().open(&in_perfs_cache(self.build_id.as_deref(), "kallsyms")?).ok()?, true);
        (is_running != Some(false)).then(running).flatten().or_else(cached)
    }
}

impl Recorded {
    pub fn in_file(&mut self, file: &RecordedFile, kernel: &RecordedKernel, offsets: &[u64]) -> Vec<Frame> {
        // The vDSO is part of the kernel, so the kernel's build id can stand in for its own.
        let lacks_id = file.module.build_id.is_none();
        let is_same_vdso = (lacks_id && file.module.path == crate::bpf::VDSO).then(|| kernel.is_running()).flatten();
        let (module, names) = match file.open().filter(|_| is_same_vdso != Some(false)).map(Arc::new) {
            Some(binary) => (binary.module.clone(), self.symbolizer.name_file(&binary, offsets)),
            None => {
                self.missing.push(file.module.path.clone());
                (file.module.clone(), vec![image::Names::default(); offsets.len()])
            }
        };
        if lacks_id && module.build_id.is_some() && is_same_vdso.is_none() {
            self.unchecked.push(module.path.clone());
        }
        let frame = |(&offset, image::Names { symbols, function_start })| Frame {
            function_start,
            ..Frame::new(Place::File { module: module.clone(), offset }, symbols)
        };
        offsets.iter().zip(names).map(frame).collect()
    }

    pub fn in_kernel(&mut self, kernel: &RecordedKernel, addresses: &[u64]) -> Vec<Frame> {
        let table = kernel.symbols();
        if table.is_none() {
            let why = "this is another kernel, or /proc/kallsyms hides its addresses from this user";
            self.symbolizer.notes.add(format!("kernel frames have no names: {why}"));
        }
        // Modules move by other distances than the kernel does.
        let name = |&address: &u64| {
            let (table, moved) = table.as_ref()?;
            Some(table.find(address.wrapping_add(*moved)).filter(|hit| hit.built_in || *moved == 0)?.name.into())
        };
        frames(Place::Kernel, addresses.iter().map(name))
    }

    pub fn generated(&mut self, pid: u32, addresses: &[u64]) -> Vec<Frame> {
        let process = JitProcess::new(Arc::new(Root::host()), pid, 0);
        frames(Place::Generated, self.symbolizer.name_generated(&process, addresses))
    }

    pub fn take_notes(&mut self) -> Vec<String> {
        let mut notes = self.symbolizer.take_notes();
        let missing = "code has no names where its file is gone or has changed; --debug-dir takes copies of";
        let unchecked =
            "names are wrong if their file has changed since; `perf record --buildid-mmap` lets that be checked for";
        for (what, paths) in [(missing, &self.missing), (unchecked, &self.unchecked)] {
            let (listed, others) = paths.split_at(paths.len().min(MOST_LISTED));
            let more = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
            notes.extend((!paths.is_empty()).then(|| format!("{what} {}{more}", listed.join(", "))));
        }
        notes
    }
}
