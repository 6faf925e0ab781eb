//! What the stacks of each process in a target will show.

use anyhow::Result;
use serde::Serialize;

use super::{Finding, fine, warning};
use crate::capture::processes_in;
use crate::runtimes::{self, Build, Surveyed};
use crate::scope::Target;

/// A process that has several runtimes has one of these for each.
#[derive(Serialize)]
pub struct Process {
    pub pid: u32,
    name: String,
    /// As `--runtimes` calls it, or `native`.
    runtime: &'static str,
    version: Option<String>,
    #[serde(flatten)]
    pub finding: Finding,
}

pub fn examine(target: &Target) -> Result<Vec<Process>> {
    let mut pids = processes_in(target)?;
    pids.sort_unstable();
    pids.dedup();
    Ok(runtimes::survey(&pids).into_iter().flat_map(describe).collect())
}

fn describe(Surveyed { pid, builds, is_complete }: Surveyed) -> Vec<Process> {
    let name = std::fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
    let name = String::from_utf8_lossy(name.trim_ascii_end());
    let process = |runtime, version, finding| Process { pid, name: name.to_string(), runtime, version, finding };
    if builds.is_empty() {
        let finding = match is_complete {
            true => fine(format!("{name}: no Python, Java, Node.js, Ruby or PHP; its stacks show native frames")),
            false => warning(format!("{name}: some of its files cannot be read"), "run as root"),
        };
        return vec![process("native", None, finding)];
    }
    let of_build = |(runtime, Build { title, layout, lacks }): (&'static str, Build)| {
        let shows = format!("{name}: {title}; its stacks show {runtime} and native frames");
        let finding = match (layout, lacks) {
            (Ok(_), None) => fine(shows),
            (Ok(_), Some(lacks)) => warning(format!("{shows}, but {lacks}"), "run a build that has its symbols"),
            (Err(reason), _) => warning(
                format!("{name}: {title}; its stacks show only native frames: {reason}"),
                "run a release that is known, and the profiler as root",
            ),
        };
        process(runtime, Some(title), finding)
    };
    builds.into_iter().map(of_build).collect()
}
