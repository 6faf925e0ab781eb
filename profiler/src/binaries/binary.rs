//! An executable or library that a target has mapped, held open so that it can be named after the target has gone.

use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, OnceLock};

use profiler_common::runtimes::FrameKind;
use rustix::fs::{MemfdFlags, memfd_create};

use super::held::HeldFile;
use super::summary::Summary;
use crate::bpf::VDSO;
use crate::profile::Module;
use crate::scope::Root;

const LARGEST_VDSO: u64 = 64 << 10;

#[derive(Debug)]
pub struct Binary {
    pub module: Arc<Module>,
    file: HeldFile,
    /// Empty if the file is not ELF.
    pub summary: Summary,
    first_page: Option<u64>,
    /// Where its debug files are looked for first.
    pub root: Option<Arc<Root>>,
    pub identity: Identity,
    /// The number of the file system that it is on.
    pub device: u64,
    /// Set once the file is found to hold a runtime whose frames are shown.
    pub runtime: OnceLock<FrameKind>,
}

/// Equal for two opens of one file, also through the overlays of two containers, which differ in their device numbers.
///
/// The build id alone will not do: a container could copy it, and so put its names on the code of others. It cannot
/// choose a change time.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Identity {
    build_id: Option<String>,
    /// Only where there is no build id.
    device: Option<u64>,
    inode: u64,
    size: u64,
    changed_ns: i128,
}

impl Binary {
    /// `path` is the file's name inside `root`. Anything may be in the file.
    pub fn new(file: File, path: String, root: Option<Arc<Root>>) -> Self {
        let (first_page, summary) = (hash_of_first_page(&file), Summary::of(&file).unwrap_or_default());
        let build_id = summary.build_id.clone();
        let metadata = file.metadata().ok();
        let device = metadata.as_ref().map_or(0, MetadataExt::dev);
        let identity = metadata.map_or_else(Identity::default, |metadata| Identity {
            build_id: build_id.clone(),
            device: build_id.is_none().then_some(device),
            inode: metadata.ino(),
            size: metadata.len(),
            changed_ns: i128::from(metadata.ctime()) * 1_000_000_000 + i128::from(metadata.ctime_nsec()),
        });
        Self {
            module: Arc::new(Module { path, build_id }),
            file: file.into(),
            summary,
            first_page,
            root,
            identity,
            device,
            runtime: OnceLock::new(),
        }
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Whether the file was written to in place, so that it is no longer what was mapped. Its change time would not
    /// tell: deleting the file moves that too.
    pub fn overwritten(&self) -> bool {
        self.file.metadata().is_ok_and(|metadata| metadata.len() != self.identity.size)
            || hash_of_first_page(&self.file) != self.first_page
    }

    /// A copy of our own vDSO, which every 64-bit process on this kernel shares.
    pub fn vdso() -> Option<Self> {
        Self::of_vdso(own_vdso()?)
    }

    /// A copy of the vDSO that a 32-bit process has at `addresses`.
    pub fn vdso_of(pid: u32, addresses: &Range<u64>) -> Option<Self> {
        let mut bytes = vec![0; (addresses.end - addresses.start).min(LARGEST_VDSO) as usize];
        File::open(format!("/proc/{pid}/mem")).ok()?.read_exact_at(&mut bytes, addresses.start).ok()?;
        Self::of_vdso(&bytes)
    }

    fn of_vdso(bytes: &[u8]) -> Option<Self> {
        let mut file = File::from(memfd_create("vdso", MemfdFlags::CLOEXEC).ok()?);
        file.write_all(bytes).ok()?;
        Some(Self::new(file, VDSO.into(), None))
    }
}

/// Linkers put the ELF header, the program headers and the build id there, so that a core dump has them.
fn hash_of_first_page(file: &File) -> Option<u64> {
    let (mut page, mut hasher) = ([0; 4096], DefaultHasher::new());
    let count = file.read_at(&mut page, 0).ok()?;
    hasher.write(&page[..count]);
    Some(hasher.finish())
}

fn own_vdso() -> Option<&'static [u8]> {
    // SAFETY: getauxval takes any number.
    let start = unsafe { libc::getauxval(libc::AT_SYSINFO_EHDR) } as *const libc::Elf64_Ehdr;
    // SAFETY: the kernel gives null, or the address of an ELF header that stays mapped.
    let header = unsafe { start.as_ref() }?;
    let size = header.e_shoff as usize + usize::from(header.e_shnum) * usize::from(header.e_shentsize);
    // SAFETY: the kernel maps the whole file, read-only, and the section headers are its last part.
    Some(unsafe { std::slice::from_raw_parts(start.cast(), size) })
}
