//! Noticing when a probed file is about to be overwritten in place, as `cp` does it.
//!
//! The kernel keeps a probe at its offset whatever the file then holds. The next process to run that file would get
//! breakpoints in the middle of other instructions. So each file has a read lease: whoever opens it for writing waits
//! until its probes have gone. Where there can be no lease, as on NFS, inotify tells of the write a moment after it.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, mpsc};

use anyhow::Result;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use crate::event_loop::event_loop;

/// Writers of a file wait for as long as this lives, or until the kernel loses patience (`fs.lease-break-time`).
pub struct Lease(Arc<File>);

impl Lease {
    /// Whether a writer is waiting.
    pub fn is_broken(&self) -> bool {
        // SAFETY: this command takes no argument.
        unsafe { libc::fcntl(self.0.as_raw_fd(), libc::F_GETLEASE) != libc::F_RDLCK }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // SAFETY: this command takes a number.
        unsafe { libc::fcntl(self.0.as_raw_fd(), libc::F_SETLEASE, libc::F_UNLCK) };
    }
}

/// The files that are being watched.
pub struct Watched(OwnedFd);

impl Watched {
    /// Starts a thread that calls `written` when one of the files has a writer. It ends when the sender is dropped.
    pub fn start(written: impl Fn() + Send + 'static) -> Result<(Self, oneshot::Sender<()>)> {
        let changes = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let watched = Self(changes.try_clone()?);
        let ((running, mut end), (started, has_started)) = (oneshot::channel(), mpsc::channel());
        let failed = started.clone();
        let watch = async move {
            // The kernel sends SIGIO for a broken lease, and unless that is caught it ends this process.
            let (mut broken, changes) = (signal(SignalKind::io())?, crate::event_loop::watch(changes)?);
            let _ = started.send(Ok(()));
            loop {
                tokio::select! {
                    _ = &mut end => return Ok(()),
                    _ = broken.recv() => {}
                    ready = changes.readable() => {
                        let _ = ready?.try_io(|changes| Ok(rustix::io::read(changes, &mut [0; 4096])?));
                    }
                }
                written();
            }
        };
        std::thread::Builder::new().name("probed-files".into()).spawn(move || {
            let _ = failed.send(event_loop().and_then(|runtime| runtime.block_on(watch)));
        })?;
        has_started.recv()??;
        Ok((watched, running))
    }

    /// Watches `file`. There is no lease on one that has a writer now, or whose file system or owner allows none.
    pub fn add(&self, file: &Arc<File>) -> io::Result<Option<Lease>> {
        inotify::add_watch(&self.0, format!("/proc/self/fd/{}", file.as_raw_fd()), WatchFlags::MODIFY)?;
        // SAFETY: this command takes a number.
        let result = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) };
        Ok((result == 0).then(|| Lease(file.clone())))
    }
}
