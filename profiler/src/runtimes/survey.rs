//! Which runtimes some processes run, without a capture.

use std::collections::HashMap;

use profiler_common::runtimes::FrameKind;

use super::Build;
use super::worker::Worker;
use crate::scope::process::{self, CodeMapping};
use crate::scope::{Root, open_mapped};

/// What one process runs.
pub struct Surveyed {
    pub pid: u32,
    /// Each with the name of its runtime.
    pub builds: Vec<(&'static str, Build)>,
    /// Whether all of its files could be looked at.
    pub is_complete: bool,
}

/// Processes that map no file, such as the kernel's, are left out.
pub fn survey(pids: &[u32]) -> Vec<Surveyed> {
    let (mut worker, mut by_inode) = (Worker::default(), HashMap::new());
    let mut of_process = |pid, mappings: Vec<CodeMapping>| {
        let mut surveyed = Surveyed { pid, builds: Vec::new(), is_complete: true };
        for mapping in mappings {
            if !by_inode.contains_key(&mapping.inode) {
                let by_path = || Root::of_process(pid).ok()?.open(&mapping.path).ok();
                let file = open_mapped(pid, &mapping.addresses).or_else(by_path);
                let found = file.and_then(|file| worker.recognise(&file).ok());
                surveyed.is_complete &= found.is_some();
                by_inode.extend(found.map(|found| (mapping.inode.clone(), found)));
            }
            let Some(Some(found)) = by_inode.get(&mapping.inode) else { continue };
            let Some(runtime) = super::of_kind(FrameKind(found.kind)) else { continue };
            let build = match (&found.build.layout, runtime.reads_process()) {
                (Ok(layout), true) => {
                    let read = worker.read_process(pid, runtime.kind(), layout, mapping.bias());
                    let read = read.map_err(|error| format!("{error:#}"));
                    let read = read.and_then(|build| build.ok_or("it is still starting".into()));
                    read.unwrap_or_else(|reason| Build { layout: Err(reason), ..found.build.clone() })
                }
                _ => found.build.clone(),
            };
            if surveyed.builds.iter().all(|(_, earlier)| earlier.title != build.title) {
                surveyed.builds.push((runtime.name(), build));
            }
        }
        surveyed
    };
    let mapped = pids.iter().map(|&pid| (pid, process::code_mappings(pid))).filter(|(_, it)| !it.is_empty());
    mapped.map(|(pid, mappings)| of_process(pid, mappings)).collect()
}
