//! What a source that has breakpoints must say: in which files they go, and where.

use std::path::PathBuf;

use anyhow::Result;

use super::files::{Files, Placed};

pub trait Finder: Send + 'static {
    /// The eBPF program that runs at its breakpoints.
    const PROGRAM: &str;
    /// It goes by the files that a process has mapped, so it wants another look when those change.
    const FOLLOWS_LIBRARIES: bool = false;

    /// The sites in the files of `pids`, or of the `command` that is about to run, with the notes that hold for the whole capture. An
    /// error keeps the capture from starting.
    fn first(&self, files: &mut Files, pids: &[u32], command: &[PathBuf]) -> Result<(Vec<Placed>, Vec<String>)>;

    /// The same for the files of `pid` that are new. A process that `has_joined` may also run files that were replaced before the capture.
    fn later(&self, files: &mut Files, pid: u32, has_joined: bool) -> Vec<Found>;
}

/// The sites in a file that turned up during the capture, and what to tell the user.
pub struct Found {
    pub placed: Result<Vec<Placed>>,
    pub if_late: String,
    /// The reason is added to this.
    pub if_failed: String,
    pub notes: Vec<String>,
}
