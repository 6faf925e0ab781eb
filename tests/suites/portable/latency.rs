//! Each latency source, and tracepoint weights, against what the workload or the kernel knows.

use std::process::Command;

use profiler_tests::{Cgroup, Gated, Live, Profile, Run, assert_near, capture, in_guest, profiler, workload};

fn figure(profile: &Profile, cgroup: &Cgroup, source: &str, name: &str) -> u64 {
    let histograms = &profile.cgroup(cgroup.path())["histograms"];
    histograms[source][name].as_u64().unwrap_or_else(|| panic!("no {source} {name} in {histograms}"))
}

/// Checks that `ns` lies between two bounds, give or take the 3.2% of a histogram's bucket.
#[track_caller]
fn assert_between(ns: u64, least: u64, most: u64) {
    assert!((least - least / 31..=most + most / 31).contains(&ns), "{ns} is not between {least} and {most}");
}

fn voluntary_switches(workload: &Gated) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", workload.pid())).unwrap();
    status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:")).unwrap().trim().parse().unwrap()
}

#[test]
fn run_queue_waits_agree_with_schedstat_and_name_the_hogs() {
    let (victims, hogs) = (Cgroup::new("victim"), Cgroup::new("hogs"));
    let _hogs = [0; 3].map(|_| hogs.spawn(hogs.command("taskset").args(["1", &workload("busy")])));
    // schedstat reads the clock before the tracepoints fire, and counts the way from a wake-up to the switch that it
    // causes as no time. On an emulated CPU each takes 50 µs or much more, so there the victim's waits are made long.
    let naps = if in_guest() { &["50", "batch"][..] } else { &["1000"] };
    if in_guest() && !Cgroup::is_v1() {
        std::fs::write(victims.dir().join("cpu.weight"), "2").unwrap();
    }
    for by_pid in [false, true] {
        let mut victim = Gated::start(victims.command(workload("napper")).args(naps));
        let pid = victim.pid();
        let schedstat = || -> Vec<u64> {
            std::fs::read_to_string(format!("/proc/{pid}/schedstat"))
                .unwrap()
                .split_whitespace()
                .map(|n| n.parse().unwrap())
                .collect()
        };
        let live = Live::start(if by_pid {
            ["latency", "runq", "-p", &pid]
        } else {
            ["latency", "runq", "-G", victims.path()]
        });
        let before = schedstat();
        victim.work();
        let (after, profile) = (schedstat(), live.stop());
        let sum = figure(&profile, &victims, "runq", "sum");
        assert_near(figure(&profile, &victims, "runq", "count"), after[2] - before[2], 2.0);
        assert_near(sum, after[1] - before[1], 2.0);
        let behind = profile.cgroup(victims.path())["waited_behind"].as_object().unwrap();
        assert_eq!(behind.values().map(|ns| ns.as_u64().unwrap()).sum::<u64>(), sum);
        assert!(behind[hogs.path()].as_u64().unwrap() > sum / 4, "{behind:?}");
    }
}

#[test]
fn sleeps_have_their_own_percentiles_and_the_tail_names_its_caller() {
    let cgroup = Cgroup::new("sleeps");
    let mut sleeper = Gated::start(&mut cgroup.command(workload("sleeps")));
    let sources = "syscall:nanosleep, OffCPU,syscall";
    let live = Live::start(["latency", sources, "--stacks", "--min-weight", "50ms", "-G", cgroup.path()]);
    let before = voluntary_switches(&sleeper);
    let mut lengths = sleeper.work();
    let (blocks, profile) = (voluntary_switches(&sleeper) - before, live.stop());
    profile.assert_adds_up();
    let (slow, all) = (lengths.iter().skip(10).step_by(20).sum::<u64>(), lengths.iter().sum::<u64>());
    lengths.sort_unstable();
    let of_sleeps = |name| figure(&profile, &cgroup, "syscall:nanosleep", name);
    let in_slow = profile.sum("syscall:nanosleep", |stack| stack.leaf() == "slow" && stack.has("main"));
    for (ours, asked_ms, own) in [
        (of_sleeps("p50"), 5, lengths[49]),
        (of_sleeps("p99"), 60, lengths[98]),
        (of_sleeps("sum"), 775, all),
        (in_slow, 300, slow),
    ] {
        assert_between(ours, asked_ms * 1_000_000, own);
        // An emulated CPU can take any time to get from the workload's clock to the kernel and back.
        if !in_guest() {
            assert_near(ours, own, 5.0);
        }
    }
    assert_eq!(of_sleeps("count"), 100);
    assert!(figure(&profile, &cgroup, "syscall", "count") > 100);
    // The wait at the first gate began before the capture and counts, and the one at the second has not ended.
    assert_near(figure(&profile, &cgroup, "offcpu", "count"), blocks, 2.0);
    assert_eq!(figure(&profile, &cgroup, "offcpu", "open"), 1);
    assert_between(figure(&profile, &cgroup, "offcpu", "p99"), 55_000_000, lengths[99]);
    let blocked_in_slow = profile.sum("offcpu", |stack| stack.has("slow") && stack.leaf().contains("schedule"));
    assert_between(blocked_in_slow, 150_000_000, slow);
}

#[test]
fn a_saved_file_answers_what_is_in_the_tail() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("sleeps.pb.gz");
    Run::ok(
        profiler()
            .args(["latency", "syscall:nanosleep", "--stacks", "--unwind", "fp", "-o"])
            .arg(&file)
            .args(["--", &workload("sleeps")]),
    );
    let report =
        |flags: &[&str]| Run::ok(profiler().arg("report").arg(&file).args(["--format", "json"]).args(flags)).profile();
    let samples = |profile: &Profile, leaf| {
        profile.stacks().filter(|stack| stack.leaf() == leaf).map(|stack| stack.samples).sum::<u64>()
    };
    let (all, tail) = (report(&[]), report(&["--min-weight", "40ms"]));
    assert_eq!([samples(&all, "quick"), samples(&all, "slow"), samples(&tail, "slow")], [95, 5, 5]);
    assert!(samples(&tail, "quick") < 5);
}

#[test]
fn writes_weigh_their_size() {
    let profile =
        capture(["record", "-e", "syscalls:sys_enter_write", "--weight=count", "--", &workload("sized_writes")]);
    profile.assert_adds_up();
    let weights = &profile.json["cgroups"][0]["histograms"]["weight"];
    assert_eq!(["count", "sum", "min", "max"].map(|name| weights[name].as_u64().unwrap()), [1000, 500_500, 1, 1000]);
    assert_eq!(
        (profile.sum("weight", |stack| stack.has("writer")), profile.total("syscalls:sys_enter_write")),
        (500_500, 1000)
    );
    let refused = Run::exits(
        profiler().args(["record", "--dry-run", "-e", "syscalls:sys_enter_write", "--weight=size", "true"]),
        2,
    );
    assert!(refused.stderr.contains("fd") && refused.stderr.contains("count"), "{}", refused.stderr);
}

#[test]
fn block_requests_are_booked_to_the_cgroup_that_made_them() {
    let (ours, theirs) = (Cgroup::new("reader"), Cgroup::new("other-reader"));
    let mut readers = [(&ours, "300"), (&theirs, "70")]
        .map(|(cgroup, count)| Gated::start(cgroup.command(workload("direct_reads")).arg(count)));
    let live = Live::start(["latency", "block", "--stacks", "-G", ours.path()]);
    readers.iter_mut().for_each(|reader| _ = reader.work());
    let profile = live.stop();
    assert_eq!(
        (figure(&profile, &ours, "block", "count"), profile.json["cgroups"].as_array().unwrap().len()),
        (300, 1)
    );
    assert_eq!(profile.sum("block", |stack| stack.has("reader")), figure(&profile, &ours, "block", "sum"));
}

#[test]
fn a_function_is_timed_through_its_recursion() {
    let cgroup = Cgroup::new("timed");
    let (mut ours, mut theirs) =
        (Gated::start(&mut cgroup.command(workload("timed"))), Gated::start(&mut Command::new(workload("timed"))));
    let source = format!("fn:{}:timed", workload("timed"));
    let live = Live::start(["latency", &source, "--stacks", "-G", cgroup.path()]);
    let sum = ours.work()[0];
    theirs.work();
    let profile = live.stop();
    assert_eq!(figure(&profile, &cgroup, &source, "count"), 100);
    assert_near(figure(&profile, &cgroup, &source, "sum"), sum, if in_guest() { 15.0 } else { 5.0 });
    assert!(figure(&profile, &cgroup, &source, "min") >= 5_000_000);
    assert!(
        profile.share(&source, |stack| stack.frames.ends_with(&["main", "caller", "timed"])) > 0.5,
        "{}",
        profile.json["stacks"]
    );
}
