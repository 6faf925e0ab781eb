//! Asking userspace to bring back a page that a runtime's step could not read.
//!
//! Some runtimes describe their functions in a mapped file or in shared memory, as in the JVM's class archive and PHP's opcode
//! cache. Compiled code runs without those descriptions. So once the kernel has taken such a page from the process, or a fork has
//! left it out, nothing else would bring it back. A program cannot do that itself, since it may mean waiting for a disk.

use profiler_common::records::{Header, kind};
use profiler_common::runtimes::FrameKind;

use super::scratch::Scratch;
use super::workspace::Workspace;
use crate::kernel::sys;
use crate::kernel::task::Task;
use crate::tables::ring;

impl Workspace {
    /// Runs `read`, which reads the target at `address`. If it fails, that page is asked for when the walk is over.
    #[inline(always)]
    pub fn needing<T>(&mut self, address: u64, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        read(self).or_else(|| {
            self.unread = address;
            None
        })
    }

    /// The same for one word.
    #[inline(always)]
    pub fn read_needed(&mut self, address: u64) -> Option<u64> {
        self.needing(address, |it| it.read(address))
    }
}

/// Asks for the last page that the walk has lacked, if any. A CPU asks at most about once a millisecond.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ask_for_page(scratch: *mut Scratch, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(workspace)) = (unsafe { (scratch.as_mut(), workspace.as_mut()) }) else { return 0 };
    let address = core::mem::take(&mut workspace.unread);
    // Java's step tries addresses that it has guessed. One in a shared mapping is of the program's own data.
    if address == 0 || !scratch.mappings.has_file_at(address, !scratch.turns.has_begun(FrameKind::JAVA)) {
        return 0;
    }
    let time = sys::now() >> 20;
    if core::mem::replace(&mut workspace.asked_at, time) != time {
        let header = Header { kind: kind::PAGE_WANTED, detail: Task::current().pid(), id: address };
        ring::send(&header, size_of_val(&header) as u64, true);
    }
    0
}
