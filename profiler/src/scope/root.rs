//! Opening files as an untrusted process sees them.
//!
//! The process controls its own file system. It could use a symbolic link to point the profiler at a file of the host,
//! or put a FIFO or a device where a binary is expected.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

/// As in the kernel.
const MOST_LINKS: usize = 40;
/// Each folder on a path that is resolved by steps takes a descriptor.
const DEEPEST_STEPS: usize = 128;

/// The magic numbers of the kernel's pseudo file systems. Their files claim to be regular, but reading one can expose
/// the host's state, block, or never end.
const KERNEL_WINDOWS: [u32; 8] = [
    0x9fa0,      // proc
    0x6265_6572, // sysfs
    0x6462_6720, // debugfs
    0x7472_6163, // tracefs
    0x7363_6673, // securityfs
    0x0027_e0eb, // cgroup
    0x6367_7270, // cgroup2
    0xcafe_4a11, // bpf
];

const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// A process's root directory. It stays usable after the process has gone.
#[derive(Debug)]
pub struct Root {
    /// `None` stands for our own root.
    directory: Option<OwnedFd>,
    /// The process's `/tmp`, where JITs write their perf maps. It is often a mount of its own, and mounts are detached
    /// from the root when the last process of their namespace exits. This handle keeps it reachable. Holding the whole
    /// mount namespace would too, but would keep all of the container's volumes busy.
    tmp: Option<OwnedFd>,
}

impl Root {
    pub fn of_process(pid: u32) -> io::Result<Self> {
        Self::at(Path::new(&format!("/proc/{pid}/root")))
    }

    /// The profiler's own root.
    pub fn host() -> Self {
        Self { directory: None, tmp: None }
    }

    /// A trusted `directory`, taken as the root of what lies in it.
    pub fn at(directory: &Path) -> io::Result<Self> {
        let directory = fs::open(directory, HANDLE | OFlags::DIRECTORY, Mode::empty())?;
        let tmp = resolve(&directory, Path::new("tmp")).ok();
        Ok(Self { directory: Some(directory), tmp })
    }

    /// Opens a regular file for reading. Links and `..` stay inside the root, and nothing else is ever opened.
    pub fn open(&self, path: &Path) -> io::Result<File> {
        let handle = match (&self.directory, &self.tmp, path.strip_prefix("/tmp")) {
            (None, ..) => resolve(fs::open("/", HANDLE, Mode::empty())?, path)?,
            (Some(root), Some(tmp), Ok(rest)) => resolve(root, path).or_else(|_| resolve(tmp, rest))?,
            (Some(root), ..) => resolve(root, path)?,
        };
        open_regular(&handle)
    }
}

/// Resolves `path` inside `root` to an `O_PATH` handle. That does not open the file, so a FIFO cannot block it and a
/// device's driver is not called.
fn resolve(root: impl AsFd, path: &Path) -> io::Result<OwnedFd> {
    let attempt =
        || fs::openat2(&root, path, HANDLE, Mode::empty(), ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS);
    // With `RESOLVE_IN_ROOT`, a path that holds `..` fails with `EAGAIN` if anything on the host was renamed or mounted
    // during the lookup, since the kernel cannot then rule out an escape. So try again.
    let settled = std::iter::repeat_with(attempt).take(16).find(|result| !matches!(result, Err(Errno::AGAIN)));
    match settled.unwrap_or(Err(Errno::AGAIN)) {
        // A seccomp filter cannot see this call's flags, so systemd's `DynamicUser` and `RestrictSUIDSGID` refuse it altogether.
        Err(Errno::NOSYS | Errno::PERM) => resolve_by_steps(root.as_fd(), path),
        resolved => Ok(resolved?),
    }
}

/// The same, one name at a time. The kernel follows no link and no `..` here, so neither can lead out of `root`.
fn resolve_by_steps(root: BorrowedFd, path: &Path) -> io::Result<OwnedFd> {
    let names = |path: &Path| Vec::from_iter(path.iter().rev().map(OsStr::to_owned));
    let (mut entered, mut left, mut links) = (Vec::<OwnedFd>::new(), names(path), 0);
    while let Some(name) = left.pop() {
        match name.as_bytes() {
            b"/" => entered.clear(),
            b".." => drop(entered.pop()),
            b"." => {}
            _ if entered.len() >= DEEPEST_STEPS || links > MOST_LINKS => return Err(Errno::LOOP.into()),
            _ => {
                let folder = entered.last().map_or(root, AsFd::as_fd);
                let next = fs::openat(folder, &name, HANDLE | OFlags::NOFOLLOW, Mode::empty())?;
                if FileType::from_raw_mode(fs::fstat(&next)?.st_mode) == FileType::Symlink {
                    left.extend(names(OsStr::from_bytes(fs::readlinkat(&next, "", Vec::new())?.as_bytes()).as_ref()));
                    links += 1;
                } else {
                    entered.push(next);
                }
            }
        }
    }
    entered.pop().map_or_else(|| root.try_clone_to_owned(), Ok)
}

/// Opens for reading what an `O_PATH` handle refers to, if that is a regular file.
fn open_regular(handle: &OwnedFd) -> io::Result<File> {
    let regular = FileType::from_raw_mode(fs::fstat(handle)?.st_mode) == FileType::RegularFile;
    if !regular || KERNEL_WINDOWS.contains(&(fs::fstatfs(handle)?.f_type as u32)) {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file"));
    }
    // Reopening the handle, not the path, ensures that this is the file that was just checked. Without `O_NONBLOCK`, a
    // process that holds a lease on the file could make the open wait.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
    Ok(fs::open(format!("/proc/self/fd/{}", handle.as_raw_fd()), flags, Mode::empty())?.into())
}

/// The file behind a mapping, even if it has been deleted. This needs `CAP_CHECKPOINT_RESTORE`.
pub fn open_mapped(pid: u32, addresses: &Range<u64>) -> Option<File> {
    let link = format!("/proc/{pid}/map_files/{:x}-{:x}", addresses.start, addresses.end);
    open_regular(&fs::open(link, HANDLE, Mode::empty()).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn links_stay_inside() {
        let outside = tempfile::tempdir().unwrap();
        let inside = outside.path().join("root");
        std::fs::create_dir(&inside).unwrap();
        std::fs::write(outside.path().join("file"), "host").unwrap();
        std::fs::write(inside.join("file"), "container").unwrap();
        symlink("../../file", inside.join("up")).unwrap();
        symlink(outside.path().join("file"), inside.join("absolute")).unwrap();
        let root = Root::at(&inside).unwrap();
        for path in ["/file", "../file", "/up"] {
            assert_eq!(io::read_to_string(root.open(Path::new(path)).unwrap()).unwrap(), "container");
        }
        assert_eq!(root.open(Path::new("/absolute")).unwrap_err().kind(), io::ErrorKind::NotFound);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn steps_lead_where_the_kernel_does(path in "/?((a|b|up|top|out|loop|[.][.])/){0,5}(file|a|out)") {
            let outside = tempfile::tempdir().unwrap();
            let inside = outside.path().join("root");
            std::fs::create_dir_all(inside.join("a/b")).unwrap();
            for folder in ["..", "", "a", "a/b"].map(|folder| inside.join(folder)) {
                std::fs::write(folder.join("file"), "").unwrap();
                for (link, to) in [("up", Path::new("../..")), ("top", "/a".as_ref()), ("out", outside.path()), ("loop", "loop".as_ref())] {
                    symlink(to, folder.join(link)).unwrap();
                }
            }
            let root = File::open(inside).unwrap();
            let inode = |found: io::Result<OwnedFd>| found.map(|it| fs::fstat(it).unwrap().st_ino).map_err(|it| it.kind());
            prop_assert_eq!(inode(resolve_by_steps(root.as_fd(), path.as_ref())), inode(resolve(&root, path.as_ref())));
        }
    }

    #[test]
    fn opens_nothing_but_regular_files() {
        let directory = tempfile::tempdir().unwrap();
        let fifo = directory.path().join("fifo");
        fs::mknodat(fs::CWD, &fifo, FileType::Fifo, Mode::RWXU, 0).unwrap();
        let root = Root::of_process(std::process::id()).unwrap();
        for path in [&fifo, directory.path(), Path::new("/dev/zero"), Path::new("/proc/self/status")] {
            assert_eq!(root.open(path).unwrap_err().kind(), io::ErrorKind::InvalidInput, "{path:?}");
        }
        assert!(root.open(Path::new("/proc/self/exe")).is_err(), "a magic link was followed");
    }
}
