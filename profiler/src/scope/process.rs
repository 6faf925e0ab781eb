//! Processes, as `/proc` shows them.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::io::Read;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::time::{ClockId, clock_gettime};

/// The last number on the line of `/proc/PID/status` that begins with `field`. The file is read as bytes because it
/// also holds the process's name, which need not be UTF-8.
fn status(pid: u32, field: &str) -> Option<u32> {
    let text = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    String::from_utf8_lossy(&text)
        .lines()
        .find_map(|line| line.strip_prefix(field))?
        .split_whitespace()
        .last()?
        .parse()
        .ok()
}

/// The process that the thread `tid` belongs to.
pub fn of_thread(tid: u32) -> Result<u32> {
    status(tid, "Tgid:").with_context(|| format!("there is no process {tid}; PIDs are as `ps` shows them here"))
}

/// A process's id in its own PID namespace.
pub fn inner_pid(pid: u32) -> Option<u32> {
    status(pid, "NSpid:")
}

/// When a process began, in clock ticks since the boot.
pub fn start_ticks(pid: u32) -> Option<u64> {
    Some(procfs::process::Process::new(pid as i32).ok()?.stat().ok()?.starttime)
}

/// When a process began, in nanoseconds since 1970.
pub fn start_ns(pid: u32) -> Option<u64> {
    let ticks = start_ticks(pid)?;
    // The time of the boot moves whenever the wall clock is set, so it is worked out each time.
    let since_boot = Duration::try_from(clock_gettime(ClockId::Boottime)).ok()?;
    let boot = SystemTime::UNIX_EPOCH.elapsed().ok()?.saturating_sub(since_boot);
    Some(boot.as_nanos() as u64 + ticks * (1_000_000_000 / procfs::ticks_per_second()))
}

/// Whether a process is gone, or is a zombie.
pub fn has_ended(pid: u32) -> bool {
    match Pid::from_raw(pid as i32).ok_or(Errno::SRCH).and_then(|pid| pidfd_open(pid, PidfdFlags::empty())) {
        Ok(process) => is_over(&process),
        Err(errno) => errno == Errno::SRCH,
    }
}

/// Whether the process behind a [`pidfd`] has ended.
pub fn is_over(process: &OwnedFd) -> bool {
    poll(&mut [PollFd::new(process, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}

/// Every process.
pub fn all() -> Vec<u32> {
    numbered("/proc")
}

/// The threads of a process, beginning with the main thread.
pub fn threads(pid: u32) -> Vec<u32> {
    numbered(&format!("/proc/{pid}/task"))
}

fn numbered(folder: &str) -> Vec<u32> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// `roots` and the processes descended from them.
pub fn with_descendants(roots: &[u32]) -> BTreeSet<u32> {
    let mut children = HashMap::<u32, Vec<u32>>::new();
    for pid in all() {
        children.entry(status(pid, "PPid:").unwrap_or(0)).or_default().push(pid);
    }
    let (mut found, mut next) = (BTreeSet::new(), roots.to_vec());
    while let Some(pid) = next.pop() {
        found.insert(pid);
        next.extend(children.remove(&pid).unwrap_or_default());
    }
    found
}

/// A descriptor that becomes readable when the process has ended.
pub fn pidfd(pid: u32) -> Result<OwnedFd> {
    let id = Pid::from_raw(pid as i32).context("0 is no process")?;
    pidfd_open(id, PidfdFlags::NONBLOCK).with_context(|| format!("cannot watch process {pid}"))
}

/// Where a process has code from a file.
#[derive(Debug, PartialEq)]
pub struct CodeMapping {
    pub addresses: Range<u64>,
    /// In the file.
    pub offset: u64,
    /// The device and the inode, as text.
    pub inode: Vec<u8>,
    /// From the root of the process's mount namespace.
    pub path: PathBuf,
    pub is_deleted: bool,
}

impl CodeMapping {
    /// What turns an offset in the file into an address.
    pub fn bias(&self) -> u64 {
        self.addresses.start.wrapping_sub(self.offset)
    }
}

/// The executable mappings of files in a process. Only the first 16 MiB of `/proc/PID/maps` are read.
pub fn code_mappings(pid: u32) -> Vec<CodeMapping> {
    let mut text = Vec::new();
    // If the process exits during the read, the lines read so far are still right, so the error is ignored.
    let _ =
        std::fs::File::open(format!("/proc/{pid}/maps")).and_then(|maps| maps.take(16 << 20).read_to_end(&mut text));
    text.split(|&byte| byte == b'\n').filter_map(code_mapping).collect()
}

/// Parses one line of `/proc/PID/maps`, if it maps a file's code privately. A path need not be UTF-8, and a parser that
/// works on text would reject the whole file for one such path, so this works on bytes.
fn code_mapping(line: &[u8]) -> Option<CodeMapping> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let (range, [_, _, b'x', b'p']) = (fields.next()?, fields.next()?) else { return None };
    let (offset, device, inode, path) = (fields.next()?, fields.next()?, fields.next()?, fields.next()?);
    let (start, end) = str::from_utf8(range).ok()?.split_once('-')?;
    let path = path.trim_ascii_start();
    let (path, is_deleted) = path.strip_suffix(b" (deleted)").map_or((path, false), |path| (path, true));
    let path = Path::new(OsStr::from_bytes(path));
    let addresses = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
    let offset = u64::from_str_radix(str::from_utf8(offset).ok()?, 16).ok()?;
    let inode = [device, inode].join(&b' ');
    path.is_absolute().then(|| CodeMapping { addresses, offset, inode, path: path.into(), is_deleted })
}

/// The program that runs the script `file`, as its first line gives that, also through `env`.
pub fn interpreter_of(file: &Path) -> Option<PathBuf> {
    let mut start = Vec::new();
    std::fs::File::open(file).and_then(|file| file.take(256).read_to_end(&mut start)).ok()?;
    let line = start.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
    let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    find_program(OsStr::from_bytes(words.find(|word| !word.ends_with(b"/env") && !word.starts_with(b"-"))?)).ok()
}

/// The file that running `program` would execute.
pub fn find_program(program: &OsStr) -> Result<PathBuf> {
    let runs = |path: &PathBuf| path.is_file() && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok();
    let name = program.display();
    if program.as_bytes().contains(&b'/') {
        return Some(program.into())
            .filter(runs)
            .with_context(|| format!("cannot run {name}: it is no executable file"));
    }
    let folders = std::env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    let mut paths = std::env::split_paths(&folders).map(|folder| folder.join(program));
    paths.find(runs).with_context(|| format!("cannot run {name}: it is not in PATH"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_code_from_files_counts() {
        let found = code_mapping(b"1000-2000 r-xp 00026000 fe:00 77     /a b/\xff.so (deleted)").unwrap();
        assert_eq!((found.addresses, found.path.as_os_str().as_bytes()), (0x1000..0x2000, &b"/a b/\xff.so"[..]));
        for line in ["1-2 rw-p 0 fe:00 77  /data", "1-2 r-xp 0 00:00 0  [vdso]", "1-2 rwxp 0 00:00 0 ", ""] {
            assert_eq!(code_mapping(line.as_bytes()), None);
        }
    }
}
