//! Questions about memory, for the kernel and for a profile.

use std::fs;

use serde_json::Value;

use crate::{Profile, assert_near};

pub const MB: u64 = 1_000_000;
pub const MIB: u64 = 1 << 20;

/// The resident bytes of a process, from a walk of its page tables.
#[track_caller]
pub fn resident_size(pid: u32) -> u64 {
    let text = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).expect("a running process");
    let kib = text.lines().find_map(|line| line.strip_prefix("Rss:")?.split_whitespace().next()?.parse::<u64>().ok());
    kib.expect("a resident size") << 10
}

impl Profile {
    /// The value `key` in the stacks that have `function`.
    pub fn bytes(&self, key: &str, function: &str) -> u64 {
        self.sum(key, |stack| stack.has(function))
    }

    /// The kernel's figures for a process, as the profile has them.
    #[track_caller]
    pub fn process_memory(&self, pid: u32) -> &Value {
        let cgroups = self.json["cgroups"].as_array().expect("cgroups");
        let found = cgroups.iter().find_map(|cgroup| cgroup["memory"]["processes"].get(pid.to_string()));
        found.unwrap_or_else(|| panic!("no figures for process {pid} in {cgroups:?}"))
    }
}

/// Checks a capture of `allocations` with 40 MB for each function.
pub fn assert_allocations(profile: &Profile) {
    for way in ["malloc", "calloc", "realloc", "memalign", "aligned_alloc", "posix_memalign"] {
        let function = format!("by_{way}");
        eprintln!("{function}");
        assert_near(profile.bytes("allocated", &function), if way == "realloc" { 45 * MB } else { 40 * MB }, 10.0);
        assert_near(profile.bytes("live", &function), 20 * MB, 10.0);
    }
    assert!(profile.notes().iter().all(|note| !note.contains("unseen")), "{}", profile.stderr);
    profile.assert_adds_up();
}
