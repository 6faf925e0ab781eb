//! Defining uprobe events in tracefs, and making sure that the definitions go again.
//!
//! Breakpoints end with this process's descriptors, but a definition stays, and keeps its file on the disk. So a child
//! process waits for this one to end, however it does, and then removes them. If both are killed, the next profiler
//! that times a function does it.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, openat};

/// The hidden subcommand that runs [`clean_up_after_parent`].
pub const SUBCOMMAND: &str = "probe-cleaner";
/// How the name of each of our groups of events begins.
const PREFIX: &str = "profiler_fn_";
/// How often, and for how long at a time, the cleaner waits for the kernel to close the events of a killed parent.
const PATIENCE: (u32, Duration) = (600, Duration::from_millis(50));

struct Tracefs(OwnedFd);

impl Tracefs {
    fn open() -> Result<Self> {
        let root = crate::event::writable_tracefs();
        root.map(Self).context("cannot place a uprobe, which needs CAP_SYS_ADMIN and a kernel with tracefs")
    }

    /// Never truncates: that would remove everyone's definitions.
    fn file(&self, path: &str, access: OFlags) -> io::Result<File> {
        Ok(openat(&self.0, path, access | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    /// The file that takes definitions, locked so that no profiler removes what another has yet to open.
    fn commands(&self) -> Result<File> {
        let commands = self.file("uprobe_events", OFlags::WRONLY | OFlags::APPEND);
        let commands = commands.context("cannot open uprobe_events in tracefs")?;
        commands.lock().context("cannot lock uprobe_events in tracefs")?;
        Ok(commands)
    }

    /// Removes the events whose group begins with `prefix`, and says whether any is left. The kernel keeps those that
    /// are in use.
    fn remove(&self, prefix: &str) -> Result<bool> {
        let mut commands = self.commands()?;
        let mut listed = Vec::new();
        io::copy(&mut self.file("uprobe_events", OFlags::RDONLY)?, &mut listed)?;
        let listed = String::from_utf8_lossy(&listed);
        let names = listed.lines().filter_map(|line| line.strip_prefix("p:")?.split(' ').next());
        let ours: std::collections::BTreeSet<_> = names.filter(|name| name.starts_with(prefix)).collect();
        let kept = ours.into_iter().filter(|name| commands.write_all(format!("-:{name}\n").as_bytes()).is_err());
        Ok(kept.count() > 0)
    }
}

/// One capture's group of events. Dropping it removes them, so close them first.
pub struct Definitions {
    tracefs: Tracefs,
    group: String,
    cleaner: Child,
}

impl Definitions {
    pub fn new() -> Result<Self> {
        let tracefs = Tracefs::open()?;
        tracefs.remove(PREFIX)?;
        let group = format!("{PREFIX}{:016x}", std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0));
        let mut cleaner = Command::new("/proc/self/exe");
        // Its own process group keeps Ctrl-C from it.
        cleaner.arg0("profiler").args([SUBCOMMAND, &group[PREFIX.len()..]]).current_dir("/").process_group(0);
        let cleaner = cleaner.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        Ok(Self { tracefs, group, cleaner: cleaner.context("cannot start a child process")? })
    }

    /// Defines one event for all `places`, each a file and an offset. It gives the event's id, and what `open` makes
    /// of that.
    pub fn add<T>(
        &self,
        number: u64,
        places: &[(&File, u64)],
        open: impl FnOnce(u64) -> Result<T>,
    ) -> Result<(u64, T)> {
        let (name, mut commands) = (format!("{}/sites_{number}", self.group), self.tracefs.commands()?);
        for (file, offset) in places {
            // The path that a container chose never reaches the kernel's parser.
            let definition = format!("p:{name} /proc/self/fd/{}:{offset:#x}\n", file.as_raw_fd());
            commands.write_all(definition.as_bytes()).context("the kernel refuses a uprobe in this file")?;
        }
        let id = self.tracefs.file(&format!("events/{name}/id"), OFlags::RDONLY).and_then(io::read_to_string);
        let id = id.context("cannot read a uprobe's id")?.trim().parse()?;
        Ok((id, open(id)?))
    }

    pub fn remove_unused(&self) -> Result<()> {
        self.tracefs.remove(&self.group).map(drop)
    }
}

impl Drop for Definitions {
    fn drop(&mut self) {
        // Waiting closes its stdin first. It fails only if the child has been reaped.
        let _ = self.cleaner.wait();
    }
}

/// Runs the cleaner of the group whose name ends in `suffix`. Its stdin is a pipe that closes with the parent.
pub fn clean_up_after_parent(suffix: &str) -> Result<()> {
    // A service manager sends this to the parent too, and this process must outlast it.
    // SAFETY: ignoring a signal involves no handler.
    unsafe { libc::signal(libc::SIGTERM, libc::SIG_IGN) };
    let tracefs = Tracefs::open()?;
    io::copy(&mut io::stdin(), &mut io::sink())?;
    for _ in 0..PATIENCE.0 {
        if !tracefs.remove(&format!("{PREFIX}{suffix}"))? {
            break;
        }
        std::thread::sleep(PATIENCE.1);
    }
    Ok(())
}
