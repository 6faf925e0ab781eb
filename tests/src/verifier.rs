//! What the verifier had to do for a profiler's programs.

use std::fs;

/// The verifier's steps for the largest program that a process has loaded.
pub fn most_steps(pid: u32) -> u64 {
    let infos = fs::read_dir(format!("/proc/{pid}/fdinfo")).unwrap();
    let infos: String = infos.filter_map(|entry| fs::read_to_string(entry.ok()?.path()).ok()).collect();
    let steps = infos.lines().filter_map(|line| line.strip_prefix("verified_insns:"));
    steps.map(|steps| steps.trim().parse().unwrap()).max().expect("a loaded program")
}
