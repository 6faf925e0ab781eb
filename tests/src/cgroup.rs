//! Temporary cgroups, in the hierarchy that holds the `perf_event` controller.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::Duration;

use crate::Guard;

/// A new cgroup. Dropping it kills the processes in and below it, and removes it with its descendants.
#[derive(Debug)]
pub struct Cgroup {
    path: String,
    dir: PathBuf,
}

impl Cgroup {
    /// A cgroup below the root, with a name of its own that ends in `label`.
    pub fn new(label: &str) -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        Self::create(format!("/profiler-test-{}-{}-{label}", process::id(), MADE.fetch_add(1, Ordering::Relaxed)))
    }

    /// A cgroup called `name` below this one.
    pub fn child(&self, name: &str) -> Self {
        Self::create(format!("{}/{name}", self.path))
    }

    fn create(path: String) -> Self {
        let dir = Self::mount().join(&path[1..]);
        fs::create_dir(&dir).unwrap_or_else(|error| panic!("cannot make {} (tests need root): {error}", dir.display()));
        Self { path, dir }
    }

    /// Where the hierarchy is mounted.
    pub fn mount() -> PathBuf {
        v1_mount().or_else(|| find_mount(|kind, _| kind == "cgroup2")).expect("a cgroup2 or perf_event mount")
    }

    /// Whether `perf_event` is on a cgroup v1 mount.
    pub fn is_v1() -> bool {
        v1_mount().is_some()
    }

    /// As in `/proc/PID/cgroup` and in profiles, with a leading slash.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// Its folder under the mount.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// A command whose process joins this cgroup before it executes `program`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        self.enter(&mut command);
        command
    }

    /// Makes the process of `command` join this cgroup before it executes.
    pub fn enter<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let mut procs = File::options().write(true).open(self.dir.join("cgroup.procs")).expect("cgroup.procs");
        // SAFETY: between fork and exec the closure only calls write(2); it neither allocates nor locks.
        unsafe { command.pre_exec(move || procs.write_all(b"0")) }
    }

    /// Starts `command` in this cgroup.
    #[track_caller]
    pub fn spawn(&self, command: &mut Command) -> Guard {
        Guard::spawn(self.enter(command))
    }

    /// Moves a running process here.
    pub fn add(&self, pid: u32) {
        fs::write(self.dir.join("cgroup.procs"), pid.to_string()).expect("a move to the cgroup");
    }

    /// The processes in this cgroup itself.
    pub fn pids(&self) -> Vec<u32> {
        pids(&self.dir)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // A killed process takes a moment to leave, and may fork before the signal arrives.
        for _ in 0..2000 {
            if remove(&self.dir) {
                return;
            }
            thread::sleep(Duration::from_millis(5));
        }
        assert!(thread::panicking(), "cannot remove {}", self.dir.display());
    }
}

/// One attempt to empty and remove a tree of cgroups. True if it is gone.
fn remove(dir: &Path) -> bool {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            remove(&entry.path());
        }
    }
    // A process of another PID namespace is listed as 0, which kill would take for our whole process group.
    for pid in pids(dir).into_iter().filter(|&pid| pid != 0 && pid != process::id()) {
        // SAFETY: kill takes no pointers.
        unsafe { libc::kill(pid as i32, libc::SIGKILL) };
    }
    fs::remove_dir(dir).is_ok() || !dir.exists()
}

fn pids(dir: &Path) -> Vec<u32> {
    let listed = fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
    listed.lines().filter_map(|line| line.parse().ok()).collect()
}

fn v1_mount() -> Option<PathBuf> {
    find_mount(|kind, options| kind == "cgroup" && options.split(',').any(|option| option == "perf_event"))
}

/// The first mount whose file system type and options `wanted` accepts.
fn find_mount(wanted: impl Fn(&str, &str) -> bool) -> Option<PathBuf> {
    fs::read_to_string("/proc/self/mounts").expect("the mount table").lines().find_map(|line| {
        let [_, point, kind, options, ..] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
        wanted(kind, options).then(|| point.into())
    })
}
