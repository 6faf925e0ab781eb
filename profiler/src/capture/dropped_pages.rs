//! Bringing back the pages of a target's files and shared memory that walks need, after the kernel has dropped them.
//!
//! eBPF can read only what is in memory, and the target may never touch such a page again. So a thread of its own reads
//! from it, which may wait for a disk. It starts when the first page is wanted.

use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::Duration;

use crate::sync::spawn;

/// What does not fit is dropped. A walk that still needs it asks again.
const MOST_WAITING: usize = 16;
/// It follows each read, so that a host which is short of memory is not kept busy with reading.
const PAUSE: Duration = Duration::from_millis(1);
/// What a walk failed to read may reach into the next page. It is at most this long.
const BYTES: usize = profiler_common::runtimes::LONGEST_TEXT as usize;

#[derive(Default)]
pub struct DroppedPages {
    wanted: Option<SyncSender<(u32, u64)>>,
}

impl DroppedPages {
    pub fn want(&mut self, pid: u32, address: u64) {
        self.wanted = self.wanted.take().or_else(start);
        self.wanted.iter().for_each(|wanted| _ = wanted.try_send((pid, address)));
    }
}

fn start() -> Option<SyncSender<(u32, u64)>> {
    let (wanted, queue) = mpsc::sync_channel(MOST_WAITING);
    let work = move || {
        for (pid, address) in queue {
            touch(pid, address);
            thread::sleep(PAUSE);
        }
    };
    spawn("dropped-pages", work).ok().map(|_| wanted)
}

/// A read of `/proc/PID/mem` would hold the lock on the target's mappings while it waits for the disk. This call lets go of it.
fn touch(pid: u32, address: u64) {
    let mut bytes = [0u8; BYTES];
    let own = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: BYTES };
    let theirs = libc::iovec { iov_base: address as _, iov_len: BYTES };
    // SAFETY: the kernel writes only to `bytes`, and takes the other address for one in the process `pid`.
    unsafe { libc::process_vm_readv(pid as libc::pid_t, &own, 1, &theirs, 1, 0) };
}
