//! Starting and ending a confined child, whatever it is there to parse.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Context;
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

use super::{Failure, sandbox, wire};
use crate::sync::lock;

/// For a child to start and to confine itself.
const START_TIME: Duration = Duration::from_secs(20);

/// The PIDs of the children that have not been reaped.
static CHILDREN: Mutex<Vec<u32>> = Mutex::new(Vec::new());

/// Calls `look` with the PIDs of the confined children. None is reaped meanwhile, so a sum over these and over
/// `RUSAGE_CHILDREN` counts each child exactly once.
pub fn with_children<T>(look: impl FnOnce(&[u32]) -> T) -> T {
    look(&lock(&CHILDREN))
}

/// A child that confines itself before it reads anything. Dropping this kills it.
pub struct Confined {
    child: Child,
    pub socket: UnixStream,
    is_ready: bool,
}

impl Confined {
    /// Runs this program with a hidden `subcommand`, which must begin by calling [`confine`].
    pub fn start(subcommand: &str) -> Result<Self, Failure> {
        Self::spawn(subcommand)?.ready()
    }

    /// The first half of [`Self::start`], for a caller that has other work to do while the child starts.
    pub fn spawn(subcommand: &str) -> Result<Self, Failure> {
        let spawn = || -> io::Result<Self> {
            let (socket, theirs) = UnixStream::pair()?;
            // Its own process group keeps Ctrl-C from it: that is the moment when the names are needed.
            let child = Command::new("/proc/self/exe")
                .arg0("profiler")
                .arg(subcommand)
                .env_clear()
                .process_group(0)
                .stdin(Stdio::piped())
                .stdout(OwnedFd::from(theirs))
                .stderr(Stdio::null())
                .spawn()?;
            lock(&CHILDREN).push(child.id());
            Ok(Self { child, socket, is_ready: false })
        };
        spawn().map_err(|error| Failure::Start(error.to_string()))
    }

    /// Waits until the child has said that it is confined, unless it has said so before.
    pub fn ready(mut self) -> Result<Self, Failure> {
        if !std::mem::replace(&mut self.is_ready, true) {
            let greeting = wire::receive::<Result<(), String>>(&self.socket, Instant::now() + START_TIME);
            greeting.map_err(|error| error.to_string()).and_then(|(confined, _)| confined).map_err(Failure::Start)?;
        }
        Ok(self)
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn has_ended(&self) -> bool {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT | WaitIdOptions::NOHANG;
        !matches!(waitid(WaitId::Pid(self.pid()), options), Ok(None))
    }

    /// Ends the child, and gives the signal of which it died.
    pub fn end(&mut self) -> Option<i32> {
        let id = self.child.id();
        if !with_children(|children| children.contains(&id)) {
            return None;
        }
        let _ = self.child.kill();
        // A child that is inside a hung file system takes long to die, so the list is locked only once it has.
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let _ = rustix::io::retry_on_intr(|| waitid(WaitId::Pid(self.pid()), options));
        let mut children = lock(&CHILDREN);
        children.retain(|&other| other != id);
        self.child.wait().ok()?.signal()
    }
}

impl Drop for Confined {
    fn drop(&mut self) {
        self.end();
    }
}

/// The child's side: confines this process under the `name` that `ps` shows, and gives the socket to its parent.
///
/// Standard output is that socket, and standard input is a pipe that closes with the parent.
pub fn confine(name: &CStr) -> anyhow::Result<UnixStream> {
    let socket = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
    socket.local_addr().context("this subcommand is only for the profiler's own use")?;
    let confined = sandbox::enter(name).map_err(|error| format!("{error:#}"));
    wire::send(&socket, &confined, &[])?;
    confined.map(|()| socket).map_err(anyhow::Error::msg)
}
