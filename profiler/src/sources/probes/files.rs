//! The files that have breakpoints, and the sites in each.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use profiler_common::probe::Site;

use super::watch::{Lease, Watched};
use crate::binaries::Binary;
use crate::bpf::Identifier;
use crate::scope::Root;
use crate::scope::process;

/// Pairs of a source and a file in one capture. Each keeps its file on the disk until the capture ends.
const MOST_FILES: usize = 64;
const MOST_WITHOUT_SITES: usize = 4096;

/// A site in a file.
#[derive(Clone)]
pub struct Placed {
    pub file: Arc<File>,
    pub offset: u64,
    pub site: Site,
}

/// A source, and the id of a file's inode.
type Key = (u8, Option<u64>);
/// What a write to a file changes: its time and its size.
type Version = (SystemTime, u64);

/// A file that has been looked into for a source.
struct Tried {
    /// While this is open, no other file can get the id of its inode.
    file: Arc<File>,
    state: State,
}

enum State {
    /// There are no sites if the function was refused.
    Decoded { version: Option<Version>, lease: Option<Lease>, placed: Vec<Placed> },
    /// It has had a writer since. If it had a lease before, getting one again shows that the writer has finished.
    Overwritten { had_lease: bool },
}

fn version(file: &File) -> Option<Version> {
    file.metadata().and_then(|metadata| Ok((metadata.modified()?, metadata.len()))).ok()
}

impl Tried {
    fn has_changed(&self) -> bool {
        let State::Decoded { version: decoded, lease, .. } = &self.state else { return false };
        lease.as_ref().is_some_and(Lease::is_broken) || version(&self.file) != *decoded
    }
}

pub struct Files {
    tried: HashMap<Key, Tried>,
    /// The files that have nothing to probe. They are not kept open.
    without_sites: HashSet<(Key, Option<Version>)>,
    watched: Watched,
    identifier: Identifier,
}

impl Files {
    pub fn new(identifier: Identifier, watched: Watched) -> Self {
        Self { tried: HashMap::new(), without_sites: HashSet::new(), watched, identifier }
    }

    /// The sites that `find` gives for `file`, which is at `path` under `root`; none if the file has been tried for this `source`.
    pub fn decode(
        &mut self,
        source: u8,
        path: &Path,
        root: &Arc<Root>,
        file: File,
        find: impl FnOnce(&Arc<Binary>) -> Result<Vec<(u64, Site)>>,
    ) -> Result<Vec<Placed>> {
        // Two containers of one image share the inode behind their overlays, and a probe is on the inode.
        let key = (source, self.identifier.inode(&file));
        if self.without_sites.contains(&(key, version(&file))) {
            return Ok(Vec::new());
        }
        let needs_lease = match self.tried.get(&key).map(|tried| &tried.state) {
            Some(State::Decoded { .. }) => return Ok(Vec::new()),
            Some(&State::Overwritten { had_lease }) => had_lease,
            None => {
                ensure!(self.tried.len() < MOST_FILES, "at most {MOST_FILES} files can be probed; narrow the target");
                false
            }
        };
        let binary = Arc::new(Binary::new(file.try_clone()?, path.to_string_lossy().into(), Some(root.clone())));
        let file = Arc::new(file);
        let lease = self.watched.add(&file).context("cannot watch the file for writes, with inotify")?;
        if needs_lease && lease.is_none() {
            return Ok(Vec::new());
        }
        let version = version(&file);
        let place = |(offset, site)| Placed { file: file.clone(), offset, site: Site { source, ..site } };
        let found = find(&binary).map(|sites| Vec::from_iter(sites.into_iter().map(place)));
        let placed = found.as_ref().cloned().unwrap_or_default();
        if found.as_ref().is_ok_and(Vec::is_empty) {
            if self.without_sites.len() >= MOST_WITHOUT_SITES {
                self.without_sites.clear();
            }
            self.without_sites.insert((key, version));
            self.tried.remove(&key);
            return found;
        }
        self.tried.insert(key, Tried { file, state: State::Decoded { version, lease, placed } });
        found
    }

    /// Whether any has a writer, or has had one.
    pub fn have_changed(&self) -> bool {
        self.tried.values().any(Tried::has_changed)
    }

    /// Lets the writers in, so no probe may be left. It gives the sites in the other files.
    pub fn forget_changed(&mut self) -> Vec<Placed> {
        let mut kept = Vec::new();
        for tried in self.tried.values_mut() {
            match &tried.state {
                State::Decoded { lease, .. } if tried.has_changed() => {
                    tried.state = State::Overwritten { had_lease: lease.is_some() };
                }
                State::Decoded { placed, .. } => kept.extend_from_slice(placed),
                State::Overwritten { .. } => {}
            }
        }
        kept
    }
}

/// The deleted files that `pid` runs and that were at `path`, where `present` is now.
pub fn replaced_files(pid: u32, path: &Path, present: Option<&File>) -> Vec<File> {
    let resolved = present.and_then(|file| std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok());
    let resolved = resolved.as_deref().unwrap_or(path);
    let mappings = process::code_mappings(pid).into_iter();
    let replaced = mappings.filter(|mapping| mapping.is_deleted && was_at(&mapping.path, path, resolved));
    replaced.filter_map(|mapping| crate::scope::open_mapped(pid, &mapping.addresses)).collect()
}

/// Whether `path` once led to the file `deleted`, given that it now leads to `resolved`. An upgrade of a library
/// changes the last numbers of its name, and moves a link that has only the first.
fn was_at(deleted: &Path, path: &Path, resolved: &Path) -> bool {
    let [name, link] = [deleted, path].map(|path| path.file_name().unwrap_or_default().as_bytes());
    let is_version = |rest: &[u8]| rest.starts_with(b".") && rest.iter().all(|it| *it == b'.' || it.is_ascii_digit());
    deleted == resolved || deleted.parent() == resolved.parent() && name.strip_prefix(link).is_some_and(is_version)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_earlier_version_of_a_library_is_known_by_its_name() {
        let was = |deleted| was_at(Path::new(deleted), Path::new("/lib/libz.so.1"), Path::new("/usr/lib/libz.so.1.3"));
        assert_eq!(["/usr/lib/libz.so.1.3", "/usr/lib/libz.so.1.2.13"].map(was), [true; 2]);
        assert_eq!(["/usr/lib/libz.so.10", "/usr/lib/libz.so.1.old", "/opt/libz.so.1.2"].map(was), [false; 3]);
    }
}
