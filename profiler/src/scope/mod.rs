//! What to profile: commands, processes, cgroups and CPUs.

pub mod cgroup;
mod charged;
pub mod container;
pub mod cpus;
pub mod patterns;
pub mod process;
mod root;

use std::path::PathBuf;

pub use root::{Root, open_mapped};

/// The tasks whose samples count.
#[derive(Clone, Debug)]
pub enum Target {
    /// A command that is yet to be started, from its exec on, with its descendants. The path is that of its program.
    Command(PathBuf),
    /// Processes with their descendants.
    Processes(Vec<u32>),
    /// Cgroups, as typed, with their descendants.
    Cgroups(Vec<String>),
    /// The cgroups that match, also those made later, with their descendants.
    Matching(patterns::Patterns),
    Host,
}
