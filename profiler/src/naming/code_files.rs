//! Finding the source text and the machine code of a saved profile's function, neither of which the profile holds.
//!
//! Its paths come from containers, or from whoever made the file. The same path on this machine may be another program's
//! source, or a secret. So a container's path is opened only inside that container, or inside a folder that the user has named.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use super::recorded::in_perfs_cache;
use super::{later, positions};
use crate::binaries::image::{Disassembled, Position};
use crate::binaries::{Binary, disassemble};
use crate::profile::{Module, Profile};
use crate::scope::{Root, process};

const LARGEST_SOURCE: u64 = 16 << 20;
/// How many running processes, and how many of a path's last parts, are tried.
const MOST_PROCESSES: usize = 8;
const MOST_PARTS: usize = 32;
const SOURCE_ENDINGS: &[&str] = &[
    "c", "h", "cc", "cpp", "cxx", "hh", "hpp", "hxx", "tcc", "inl", "s", "rs", "go", "zig", "py", "pyx", "rb", "erb",
    "php", "js", "mjs", "cjs", "ts", "java", "kt", "scala",
];

pub struct SourceText {
    /// Where it was found, in words.
    pub origin: String,
    pub text: String,
    /// It was written after the capture began.
    pub has_changed: bool,
}

/// A process of the profile that still runs.
struct Running {
    pid: u32,
    root: Arc<Root>,
    working_directory: PathBuf,
}

pub struct CodeFiles<'a> {
    source_dirs: Vec<(&'a Path, Root)>,
    debug_dirs: &'a [PathBuf],
    running: Vec<Running>,
    /// None of the function's processes was in a container.
    ran_on_host: bool,
    capture_start: Option<SystemTime>,
}

impl Running {
    /// PIDs are reused, and the profile may be another machine's. So the process must be old enough, and in the same cgroup.
    fn find(profile: &Profile, cgroup: &str, pid: u32) -> Option<Self> {
        let root = Arc::new(Root::of_process(pid).ok()?);
        let process = procfs::process::Process::new(pid as i32).ok()?;
        let is_same = process::start_ns(pid)? <= profile.start_ns.saturating_add(profile.duration_ns)
            && process.cgroups().ok()?.into_iter().any(|it| it.pathname == cgroup);
        is_same.then(|| Self { pid, root, working_directory: process.cwd().unwrap_or_default() })
    }
}

impl<'a> CodeFiles<'a> {
    /// For code that ran in these `processes`, each with its cgroup.
    pub fn new(
        profile: &Profile,
        processes: &BTreeSet<(Arc<str>, u32)>,
        source_dirs: &'a [PathBuf],
        debug_dirs: &'a [PathBuf],
    ) -> Result<Self> {
        let open = |dir: &'a PathBuf| {
            Ok((&**dir, Root::at(dir).with_context(|| format!("cannot read --source-dir {}", dir.display()))?))
        };
        let running = processes.iter().filter_map(|(cgroup, pid)| Running::find(profile, cgroup, *pid));
        let mut containers = processes.iter().filter_map(|(cgroup, _)| profile.cgroups.get(cgroup)?.container.as_ref());
        Ok(Self {
            source_dirs: source_dirs.iter().map(open).collect::<Result<_>>()?,
            debug_dirs,
            running: running.take(MOST_PROCESSES).collect(),
            ran_on_host: containers.all(|container| container.runtime == "systemd"),
            capture_start: (profile.start_ns > 0)
                .then(|| SystemTime::UNIX_EPOCH + Duration::from_nanos(profile.start_ns)),
        })
    }

    /// The text of the source file that a frame has at `path`.
    pub fn source(&self, path: &str) -> Option<SourceText> {
        let (file, origin) = self.in_source_dirs(Path::new(path)).or_else(|| self.where_it_ran(Path::new(path)))?;
        let metadata = file.metadata().ok().filter(|it| it.len() <= LARGEST_SOURCE)?;
        let mut bytes = Vec::new();
        file.take(LARGEST_SOURCE).read_to_end(&mut bytes).ok()?;
        let has_changed =
            self.capture_start.zip(metadata.modified().ok()).is_some_and(|(start, written)| written > start);
        Some(SourceText { origin, text: String::from_utf8_lossy(&bytes).into(), has_changed })
    }

    /// A checkout is seldom where the program was built, so ever shorter ends of the path are tried.
    fn in_source_dirs(&self, path: &Path) -> Option<(File, String)> {
        let parts: Vec<_> = path.iter().filter(|&part| part != "/").collect();
        (parts.len().saturating_sub(MOST_PARTS)..parts.len()).find_map(|first| {
            let end = PathBuf::from_iter(&parts[first..]);
            self.source_dirs
                .iter()
                .find_map(|(dir, root)| Some((root.open(&end).ok()?, dir.join(&end).display().to_string())))
        })
    }

    /// A process can call any file its source. So that it cannot have root print a secret, the file must be one that all may read.
    fn where_it_ran(&self, path: &Path) -> Option<(File, String)> {
        let open = |root: &Root, path: &Path| {
            root.open(path).ok().filter(|file| file.metadata().is_ok_and(|it| it.mode() & libc::S_IROTH != 0))
        };
        let in_process =
            |it: &Running| Some((open(&it.root, &it.working_directory.join(path))?, format!("process {}", it.pid)));
        self.running.iter().find_map(in_process).or_else(|| {
            let is_source =
                path.extension().is_some_and(|own| SOURCE_ENDINGS.iter().any(|it| own.eq_ignore_ascii_case(it)));
            let path = std::path::absolute(path).ok().filter(|_| self.may_use_host() && is_source)?;
            Some((open(&Root::host(), &path)?, "this machine".into()))
        })
    }

    /// A process that still runs has been asked, and may have another root than ours.
    fn may_use_host(&self) -> bool {
        self.ran_on_host && self.running.is_empty()
    }

    /// The instructions at and around `offsets`. There are none if no file has them.
    pub fn instructions(&self, module: &Module, offsets: &[u64]) -> Vec<Disassembled> {
        // A debug file has the build id too, but no code.
        let mut listings = self.binaries(module).filter_map(|binary| disassemble(&binary, offsets).ok());
        listings.find(|listing| !listing.is_empty()).unwrap_or_default()
    }

    /// The positions for a compiler at the offsets that have `samples`, and at the other lines of their functions. `None` unless
    /// a file with DWARF is found.
    pub fn positions(&self, module: &Module, samples: &BTreeMap<u64, u64>) -> Option<BTreeMap<u64, Vec<Position>>> {
        self.binaries(module).find_map(|binary| positions::read(&binary, self.debug_dirs, samples))
    }

    /// The files with the build id of `module`.
    fn binaries(&self, module: &Module) -> impl Iterator<Item = Arc<Binary>> {
        let (path, has_id) = (Path::new(&module.path), module.build_id.is_some());
        let in_processes = self.running.iter().filter_map(move |it| {
            Some(Binary::new(it.root.open(path).ok()?, module.path.clone(), Some(it.root.clone())))
        });
        let on_host = (has_id || self.may_use_host()).then(|| path.to_owned());
        let in_debug_dirs = self.debug_dirs.iter().filter(move |_| has_id).flat_map(|dir| later::walk(dir));
        let elsewhere = on_host
            .into_iter()
            .chain(in_perfs_cache(module.build_id.as_deref(), "elf"))
            .chain(in_debug_dirs)
            .filter_map(|path| later::open(&path));
        in_processes.chain(elsewhere).filter(|binary| binary.module.build_id == module.build_id).map(Arc::new)
    }
}
