//! A real server's hottest functions, beside perf's.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};

use profiler_tests::{Cgroup, Guard, Run, assert_same_share, capture, free_port, wait_for_port};

#[test]
fn the_top_ten_leaves_of_redis_agree_with_perf() {
    let (cgroup, folder, port) = (Cgroup::new("top-ten"), tempfile::tempdir().unwrap(), free_port());
    let (data, number) = (folder.path().join("perf.data").display().to_string(), port.to_string());
    let mut server = cgroup.command("redis-server");
    let _server = cgroup.spawn(
        server
            .args(["--bind", "127.0.0.1", "--port", &number, "--save", ""])
            .current_dir(&folder)
            .stdout(Stdio::null()),
    );
    wait_for_port(port);
    // At each context switch the two tools' timers start one after the other, so the first sees the second start.
    // Long pipelines make switches rare, and the function that starts the timers is not compared.
    let load = ["-p", &number, "-P", "256", "-r", "10000", "-t", "set", "-n", "1000000000", "-q"];
    let _load = Guard::spawn(Command::new("redis-benchmark").args(load).stdout(Stdio::null()));

    let ours = ["record", "-F", "1999", "-e", "{cpu-clock,page-faults,context-switches}:S", "-G", cgroup.path(), "--"];
    let perf =
        ["perf", "record", "-qNB", "-a", "-F", "1777", "-e", "cpu-clock", "-G", &cgroup.path()[1..], "-o", &data];
    let profile = capture([&ours[..], &perf, &["--", "sleep", "4"]].concat());
    profile.assert_adds_up();
    assert!(profile.total("context-switches") > 0);

    // perf has no inlined frames here, and names the C library's internals differently.
    let script = Run::ok(Command::new("perf").args(["script", "-F", "ip,sym,dso", "-i", &data])).stdout;
    let mut counts = BTreeMap::<String, f64>::new();
    for (name, file) in script.lines().filter_map(|line| line.trim().split_once(' ')?.1.rsplit_once(" (")) {
        if name != "[unknown]" && !file.contains("/libc.so") && !name.contains("@plt") {
            *counts.entry(format!("{name}{}", if file.starts_with("[kernel") { "_[k]" } else { "" })).or_default() +=
                1.0;
        }
    }
    let mut top: Vec<_> = counts.into_iter().filter(|(name, _)| !name.starts_with("finish_task_switch")).collect();
    top.sort_by(|a, b| b.1.total_cmp(&a.1));
    let (theirs, ours) = (script.lines().count() as f64, profile.json["samples"]["kept"].as_f64().unwrap());
    assert!(top.len() >= 10 && theirs >= 1000.0, "perf gave too little to compare: {top:?}");
    for (name, count) in &top[..10] {
        let found =
            profile.stacks().filter(|stack| stack.leaf() == name).map(|stack| stack.samples).sum::<u64>() as f64;
        assert_same_share(name, [found, ours], [*count, theirs]);
    }
}
