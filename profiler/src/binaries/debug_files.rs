//! Finding the separate files that hold a binary's names.
//!
//! A path that comes out of a container's file is only ever opened inside that container. The host is asked by build
//! id alone, in the directories meant for that.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::debuginfod::{Debuginfod, Fetched};
use super::image::{Plan, Sources, SplitFile};
use super::summary::{DebugLink, SharedLink, Summary};
use super::{Binary, Notes};
use crate::scope::Root;

const SYSTEM: &str = "/usr/lib/debug";
/// A file without a build id is matched by its checksum, which means reading all of it.
const LARGEST_CHECKSUMMED: u64 = 1 << 30;

pub struct Finder {
    /// Directories on the host to try besides the system's.
    pub directories: Vec<PathBuf>,
    pub servers: Debuginfod,
    pending: Vec<String>,
}

impl Default for Finder {
    fn default() -> Self {
        Self::new(Debuginfod::from_environment())
    }
}

/// An ELF file, with the root and path under which it was found.
struct Found<'a> {
    file: File,
    summary: Summary,
    place: Option<(&'a Root, PathBuf)>,
}

impl Finder {
    pub fn new(servers: Debuginfod) -> Self {
        Self { directories: Vec::new(), servers, pending: Vec::new() }
    }

    /// The build ids of the files that [`Self::sources`] has left out since the last call, because they were still
    /// being downloaded.
    pub fn take_pending(&mut self) -> Vec<String> {
        std::mem::take(&mut self.pending)
    }

    /// The files from which the worker names `binary`.
    pub fn sources(&mut self, binary: &Binary, dwarf: bool, notes: &mut Notes) -> io::Result<Sources> {
        let (own, root, path) = (Found::of(binary)?, binary.root.as_deref(), path_of(binary));
        let vdso = binary.module.path == crate::bpf::VDSO;
        let debug = if vdso { None } else { self.debug_file(&own, notes) };
        let described = debug.as_ref().unwrap_or(&own);
        let dwarf = dwarf && described.summary.has_dwarf;
        let shared = dwarf.then(|| self.shared_file(described, root, notes)).flatten();
        let package = root.filter(|_| dwarf).and_then(|root| open(root, path.with_added_extension("dwp")));
        Ok(Sources {
            plan: Plan { vdso, dwarf },
            files: [Some(own.file), debug.map(|found| found.file), shared, package.map(|found| found.file)],
        })
    }

    /// The debug file of `binary`, if that is on this machine and can be told by its build id. A checksum might take long.
    pub fn local_debug_file(binary: &Binary) -> Option<File> {
        binary.summary.build_id.as_ref()?;
        let mut finder = Self::new(Debuginfod::new("", PathBuf::new()));
        Some(finder.debug_file(&Found::of(binary).ok()?, &mut Notes::default())?.file)
    }

    fn debug_file<'a>(&mut self, own: &Found<'a>, notes: &mut Notes) -> Option<Found<'a>> {
        if own.summary.has_dwarf {
            return None;
        }
        let id = own.summary.build_id.as_deref();
        let inside = own.place.as_ref().and_then(|(root, path)| in_root(root, id).or_else(|| linked(own, root, path)));
        inside.or_else(|| self.outside(id?, notes))
    }

    /// The file into which `dwz` moved what several debug files have in common.
    fn shared_file(&mut self, debug: &Found, root: Option<&Root>, notes: &mut Notes) -> Option<File> {
        let SharedLink { name, build_id: id } = debug.summary.shared_link.clone()?;
        let named = Path::new(OsStr::from_bytes(&name));
        let beside = || {
            let (root, path) = debug.place.as_ref()?;
            open(root, path.parent()?.join(named)).filter(|found| found.has_id(&id))
        };
        // Debian links by absolute path, and has no build id entry for these files.
        let in_directories = || {
            let relative = named.strip_prefix(SYSTEM).ok().filter(|_| debug.place.is_none())?;
            self.host_directories().find_map(|directory| {
                let directory = Root::at(directory).ok()?;
                let paths = [relative, named].into_iter();
                paths.filter_map(|path| open(&directory, path.into())).find(|it| it.has_id(&id)).map(|it| it.file)
            })
        };
        let near = beside().or_else(|| in_root(root?, Some(&id))).map(|found| found.file).or_else(in_directories);
        near.or_else(|| Some(self.outside(&id, notes)?.file))
    }

    fn host_directories(&self) -> impl Iterator<Item = &Path> {
        self.directories.iter().map(PathBuf::as_path).chain([Path::new(SYSTEM)])
    }

    fn outside(&mut self, id: &str, notes: &mut Notes) -> Option<Found<'static>> {
        let found = |file| Some(Found { summary: Summary::of(&file)?, file, place: None }).filter(|it| it.has_id(id));
        let local = self.host_directories().find_map(|directory| {
            found(Root::host().open(&std::path::absolute(by_build_id(directory, id)).ok()?).ok()?)
        });
        local.or_else(|| match self.servers.fetch(id, notes) {
            Fetched::File(file) => found(file),
            Fetched::Pending => {
                self.pending.push(id.into());
                None
            }
            Fetched::Missing => None,
        })
    }
}

/// Opens a file of split DWARF inside the container: where the compiler left it, or else beside the binary.
pub fn split_file(binary: &Binary, wanted: &SplitFile) -> Option<File> {
    let [directory, path] = [&wanted.directory, &wanted.path].map(|bytes| Path::new(OsStr::from_bytes(bytes)));
    let beside = path_of(binary).parent()?;
    let places = [beside.join(directory).join(path), beside.join(path), beside.join(path.file_name()?)];
    places.iter().find_map(|place| binary.root.as_ref()?.open(place).ok())
}

fn path_of(binary: &Binary) -> &Path {
    Path::new(binary.module.path.trim_end_matches(" (deleted)"))
}

impl<'a> Found<'a> {
    fn of(binary: &'a Binary) -> io::Result<Self> {
        let place = binary.root.as_deref().map(|root| (root, path_of(binary).into()));
        Ok(Self { file: binary.file().try_clone()?, summary: binary.summary.clone(), place })
    }

    fn has_id(&self, id: &str) -> bool {
        self.summary.build_id.as_deref() == Some(id)
    }
}

/// `id` must be lower-case hex of at least two digits.
pub fn by_build_id(directory: &Path, id: &str) -> PathBuf {
    directory.join(format!(".build-id/{}/{}.debug", &id[..2], &id[2..]))
}

fn open(root: &Root, path: PathBuf) -> Option<Found<'_>> {
    let file = root.open(&path).ok()?;
    Some(Found { summary: Summary::of(&file)?, file, place: Some((root, path)) })
}

fn in_root<'a>(root: &'a Root, id: Option<&str>) -> Option<Found<'a>> {
    let id = id?;
    open(root, by_build_id(Path::new(SYSTEM), id)).filter(|found| found.has_id(id))
}

/// Follows `.gnu_debuglink` to the three places where GDB looks.
fn linked<'a>(own: &Found, root: &'a Root, path: &Path) -> Option<Found<'a>> {
    let DebugLink { name, checksum: expected } = own.summary.debug_link.clone()?;
    let directory = path.parent()?;
    let system = Path::new(SYSTEM).join(directory.strip_prefix("/").unwrap_or(directory));
    let candidates = [directory.into(), directory.join(".debug"), system].into_iter();
    let mut candidates = candidates.filter_map(|place: PathBuf| open(root, place.join(OsStr::from_bytes(&name))));
    candidates.find(|found| {
        // The link may bear the binary's own name, and then the first candidate is the binary again.
        let (theirs, ours) = (&found.summary, &own.summary);
        (theirs.has_dwarf && !ours.has_dwarf || theirs.has_symbol_table && !ours.has_symbol_table)
            && match &own.summary.build_id {
                Some(id) => found.has_id(id),
                None => checksum(&found.file) == Some(expected),
            }
    })
}

fn checksum(file: &File) -> Option<u32> {
    let size = Some(file.metadata().ok()?.len()).filter(|size| *size <= LARGEST_CHECKSUMMED)?;
    let mut reader = flate2::CrcReader::new(file.take(size));
    io::copy(&mut reader, &mut io::sink()).ok()?;
    Some(reader.crc().sum())
}
