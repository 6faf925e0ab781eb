//! The agent while cgroups and processes come and go. `cargo xtask soak` runs this for longer.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use profiler_tests::{Agent, Cgroup, Gated, Run, profiler, workload};

/// In 20 minutes, that makes 10,000 cgroups and 100,000 processes.
const MS_PER_CGROUP: u64 = 120;
const PROCESSES_PER_CGROUP: u64 = 10;
const FAULTS: u64 = 3;

/// The agent's resident bytes and open descriptors.
fn held(agent: &Agent) -> [u64; 2] {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", agent.process.id())).unwrap().count();
    [agent.metrics().sum("agent_resident_memory_bytes", &[]) as u64, descriptors as u64]
}

#[test]
fn memory_and_descriptors_are_flat_and_nothing_is_lost() {
    let seconds: u64 = env::var("PROFILER_SOAK_SECONDS").map_or(24, |seconds| seconds.parse().unwrap());
    let cgroups = seconds * 1000 / MS_PER_CGROUP;
    let (parent, folder) = (Cgroup::new("soak"), tempfile::tempdir().unwrap());
    let [processes, faults, count, pause] =
        [cgroups * PROCESSES_PER_CGROUP, FAULTS, cgroups, MS_PER_CGROUP * 1000].map(|number| number.to_string());
    let mut churn = Gated::start(
        parent.command(workload("churn")).args([processes, faults]).arg(parent.dir()).args([count, pause]),
    );
    let directory = format!("--output-dir={}", folder.path().display());
    let flags = ["-e", "page-faults/period=1/,cpu-clock", "--latency=runq", "--interval=2s", "--series-grace=2s"];
    let mut agent = Agent::on(&parent, &[&flags[..], &[&directory]].concat());

    let (began, mut history) = (Instant::now(), Vec::new());
    thread::scope(|scope| {
        let churning = scope.spawn(|| churn.work());
        while !churning.is_finished() {
            history.push(held(&agent));
            thread::sleep(Duration::from_millis(500));
        }
    });
    agent.stop();

    let median = |quarter: &[[u64; 2]], which: usize| {
        let mut values: Vec<_> = quarter.iter().map(|held| held[which]).collect();
        values.sort_unstable();
        values[values.len() / 2]
    };
    let quarters: Vec<_> =
        history.chunks(history.len().div_ceil(4)).map(|quarter| [0, 1].map(|which| median(quarter, which))).collect();
    println!("{cgroups} cgroups in {:.0?}; bytes and descriptors by quarter: {quarters:?}", began.elapsed());
    // The first quarter is the warm-up.
    let ([bytes, descriptors], [last_bytes, last_descriptors]) = (quarters[1], quarters[3]);
    assert!(last_bytes <= bytes + bytes / 20 && last_descriptors <= descriptors + 2, "{quarters:?}");

    // Merged a minute at a time, since all of a long run is more than a JSON reader should hold.
    let mut files: Vec<_> = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    let (mut named, mut faults) = (BTreeSet::new(), 0);
    for files in files.chunks(30) {
        let profile = Run::ok(profiler().arg("report").args(files).args(["-o", "-", "--format=json"])).profile();
        assert_eq!(profile.json["samples"]["dropped"], serde_json::json!({}));
        assert_eq!(profile.sum("page-faults", |_| true), profile.total("page-faults"));
        assert_eq!(profile.json["samples"]["seen"], profile.json["samples"]["kept"]);
        for stack in profile.stacks().filter(|stack| stack.has("short_lived") && stack.value("page-faults") > 0) {
            named.insert(stack.cgroup.to_owned());
            faults += stack.value("page-faults");
        }
    }
    assert_eq!(named, (0..cgroups).map(|index| format!("{}/brief-{index}", parent.path())).collect());
    assert!(faults >= cgroups * PROCESSES_PER_CGROUP * FAULTS, "{faults}");
}
