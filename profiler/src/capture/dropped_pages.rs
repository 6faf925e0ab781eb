//! Bringing back the pages of a target's files and shared memory that walks need, after the kernel has dropped them.
//!
//! eBPF can read only what is in memory, and the target may never touch such a page again. So a thread of its own reads
//! from it, which may wait for a disk. It starts when the first page is wanted.

use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use super::reading::{MOST_STUCK, Reading};
use crate::sync::spawn;

/// What does not fit is dropped. A walk that still needs it asks again.
const MOST_WAITING: usize = 16;
/// It follows each read, so that a host which is short of memory is not kept busy with reading.
const PAUSE: Duration = Duration::from_millis(1);
/// What a walk failed to read may reach into the next page. It is at most this long.
const BYTES: usize = profiler_common::runtimes::LONGEST_TEXT as usize;

pub struct DroppedPages {
    reader: Option<Reader>,
    stuck: Vec<u32>,
    note: SyncSender<String>,
    /// Reads from a process at an address.
    read: fn(u32, u64),
}

struct Reader {
    wanted: SyncSender<(u32, u64)>,
    reading: Reading,
}

impl DroppedPages {
    pub fn new(note: SyncSender<String>) -> Self {
        Self { reader: None, stuck: Vec::new(), note, read }
    }

    pub fn want(&mut self, pid: u32, address: u64, now: Instant) {
        if let Some(slow) = self.reader.as_ref().and_then(|reader| reader.reading.stuck_process(now)) {
            self.reader = None;
            self.stuck.push(slow);
            let whose = if self.stuck.len() < MOST_STUCK { "its" } else { "its and other processes'" };
            let _ = self.note.try_send(format!(
                "the memory of process {slow} is too slow to read, so {whose} stacks may stay truncated or unnamed"
            ));
        }
        if self.stuck.len() < MOST_STUCK && !self.stuck.contains(&pid) {
            self.reader = self.reader.take().or_else(|| Reader::start(self.read));
            self.reader.iter().for_each(|reader| _ = reader.wanted.try_send((pid, address)));
        }
    }
}

impl Reader {
    fn start(read: fn(u32, u64)) -> Option<Self> {
        let ((wanted, queue), reading) = (mpsc::sync_channel(MOST_WAITING), Reading::default());
        let shared = reading.clone();
        let work = move || {
            for (pid, address) in queue {
                shared.of_process(pid, || read(pid, address));
                thread::sleep(PAUSE);
            }
        };
        spawn("dropped-pages", work).ok().map(|_| Self { wanted, reading })
    }
}

/// A read of `/proc/PID/mem` would hold the lock on the target's mappings while it waits for a file. This call lets go of it,
/// though not while it waits for shared memory that has been swapped out.
fn read(pid: u32, address: u64) {
    let mut bytes = [0u8; BYTES];
    let own = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: BYTES };
    let theirs = libc::iovec { iov_base: address as _, iov_len: BYTES };
    // SAFETY: the kernel writes only to `bytes`, and takes the other address for one in the process `pid`.
    unsafe { libc::process_vm_readv(pid as libc::pid_t, &own, 1, &theirs, 1, 0) };
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;
    use crate::capture::reading::STUCK;
    use crate::sync::lock;

    #[test]
    fn a_process_whose_memory_hangs_is_left_alone_and_others_are_served() {
        const HANGS: u32 = 7;
        static READ: Mutex<Vec<u32>> = Mutex::new(Vec::new());
        fn read(pid: u32, _: u64) {
            lock(&READ).push(pid);
            if pid == HANGS {
                thread::sleep(Duration::MAX);
            }
        }
        let await_reads = |count| {
            while lock(&READ).len() < count {
                thread::sleep(PAUSE);
            }
        };
        let (note, notes) = mpsc::sync_channel(4);
        let mut pages = DroppedPages { read, ..DroppedPages::new(note) };
        pages.want(HANGS, 0, Instant::now());
        await_reads(1);
        pages.want(HANGS, 0, Instant::now() + 2 * STUCK);
        pages.want(8, 0, Instant::now());
        await_reads(2);
        assert_eq!(*lock(&READ), [HANGS, 8]);
        assert!(notes.try_recv().unwrap().contains("process 7 is too slow"));
    }
}
