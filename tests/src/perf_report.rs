//! perf's own recordings, and what it makes of them.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use crate::{Profile, Run, profiler};

/// Keeps its copies of binaries in `folder` too.
pub fn perf_in(folder: &Path) -> Command {
    let mut perf = Command::new("perf");
    perf.current_dir(folder).env("HOME", folder).env("LC_ALL", "C");
    perf
}

/// What the profiler makes of the perf.data in `folder`.
#[track_caller]
pub fn read_perf_data(folder: &Path) -> Profile {
    Run::ok(profiler().args(["report", "perf.data", "--format", "json"]).current_dir(folder).env("HOME", folder))
        .profile()
}

/// For each event in the perf.data in `folder` that has samples: `perf report`'s `field`, by the `key` that it sorts by.
#[track_caller]
pub fn perf_report(folder: &Path, field: &str, key: &str) -> Vec<BTreeMap<String, u64>> {
    let options =
        ["report", "-i", "perf.data", "--stdio", "--no-children", "--no-group", "--no-inline", "-g", "none", "-t", "|"];
    let shown =
        Run::ok(perf_in(folder).args(options).args(["--sort", key, "--fields", &format!("{field},{key}")])).stdout;
    let table = |text: &str| {
        let mut sums = BTreeMap::new();
        for (value, name) in
            text.lines().skip(1).filter(|line| !line.starts_with('#')).filter_map(|it| it.split_once('|'))
        {
            let name = name.trim();
            let name =
                name.strip_prefix("[k] ").map_or(name.trim_start_matches("[.] ").into(), |it| format!("{it}_[k]"));
            *sums.entry(name).or_default() += value.trim().parse::<u64>().expect("a number");
        }
        sums
    };
    shown.split("# Samples: ").skip(1).map(table).filter(|sums| !sums.is_empty()).collect()
}
