//! Wall time, open waits and the list of threads, against what the workloads know.

use std::process::Command;

use profiler_tests::waits::{capture_work, check_deadlock, threads_of, within};
use profiler_tests::{
    Agent, Cgroup, Gated, Live, Profile, Run, Stack, assert_near, in_guest, profiler, wait_until, workload,
};

const PARTS: [&str; 4] = ["parse", "ask_cache", "render", "ask_database"];

pub fn locks(scene: &str, count: &str) -> Command {
    let mut command = Command::new(workload("locks"));
    command.args([scene, count]);
    command
}

fn check_parts(args: [&str; 3], functions: &[&str]) -> Profile {
    let (profile, own) = capture_work(Command::new(workload("request_parts")).args(args), &["record", "--wall"]);
    let wall = |chosen: &dyn Fn(&Stack) -> bool| profile.sum("wall", |stack| stack.comm == "requests" && chosen(stack));
    eprintln!("life: {} of {} ns", wall(&|_| true), own[0]);
    assert_near(wall(&|_| true), own[0], 1.0);
    for (part, &spent) in PARTS.iter().zip(&own[1..]).filter(|(part, _)| functions.contains(part)) {
        eprintln!("{part}: {} of {spent} ns", wall(&|stack| stack.has(part)));
        assert_near(wall(&|stack| stack.has(part)), spent, 5.0);
    }
    let states = ["[running]", "[runnable]", "[blocked]"];
    assert_eq!(profile.sum("wall", |stack| !states.contains(&stack.leaf())), 0);
    let is_blocked_in_parse = |stack: &Stack| stack.has("parse") && stack.leaf() == "[blocked]";
    assert!(profile.count(is_blocked_in_parse) <= own[5] && (own[5] > 0 || wall(&is_blocked_in_parse) == 0), "{own:?}");
    profile
}

#[test]
fn wall_time_agrees_with_a_programs_own_clock() {
    // An emulated CPU takes a third of a millisecond to switch, and longer on a busy host. No sample falls in that, so the
    // functions that compute are given it. A guest therefore has few rounds, and long ones.
    let profile = check_parts(if in_guest() { ["calm", "70", "24"] } else { ["calm", "1000", "1"] }, &PARTS);
    assert!(profile.stderr.contains("ask_database") && profile.stderr.contains("~blocked"), "{}", profile.stderr);
}

/// A CPU samples about 500 waits a second. These rounds give 20,000 samples, with which the standard error for `ask_cache` is 1%.
/// Sampling by count, and not by length, would be wrong by 20%.
#[test]
fn many_waits_are_sampled_without_bias_and_a_long_one_is_kept() {
    let profile = check_parts(
        if in_guest() { ["busy", "30000", "5"] } else { ["busy", "200000", "1"] },
        &["ask_cache", "ask_database"],
    );
    let long = profile.sum("wall", |stack| stack.has("render") && stack.leaf() == "[blocked]");
    assert!(long >= 299_000_000, "{long}");
    assert!(profile.notes().iter().any(|note| note.contains("were sampled")), "{:?}", profile.notes());
    let waits = profile.count(|stack| stack.comm == "requests" && stack.leaf() == "[blocked]");
    assert!(in_guest() || waits < 200_000, "{waits} of 400,000 waits took a stack");
}

/// The first sweep comes just as the sleep ends.
#[test]
fn a_command_that_sleeps_for_longer_fails_the_gate() {
    let folder = tempfile::tempdir().unwrap();
    let files = [1, 2].map(|seconds| {
        let file = folder.path().join(format!("{seconds}.pb.gz"));
        let script = format!("sleep {seconds} | cat; true");
        let run = Run::ok(
            profiler()
                .args(["record", "--wall", "-o-", "--format=json", "-o"])
                .arg(&file)
                .args(["--", "sh", "-c", &script]),
        );
        let profile = run.profile();
        let slept = profile.sum("wall", |stack| within("nanosleep")(stack) && stack.leaf() == "[blocked]");
        assert!(slept > seconds * 990_000_000, "{slept}\n{}", profile.json["stacks"]);
        assert!(profile.share("wall", |stack| stack.has("[unsampled]") && stack.leaf() == "[blocked]") < 0.01);
        file
    });
    let compared = Run::exits(profiler().arg("diff").args(files).arg("--fail-above=20"), 3).stdout;
    assert!(!compared.contains("[blocked]"), "{compared}");
}

#[test]
fn a_deadlock_from_before_the_capture_has_its_frames() {
    let (profile, threads) = check_deadlock(&Gated::start(&mut locks("deadlock", "3")), ["reserve", "refund"]);
    // They have been stuck for 0.3 s at the workload's gate.
    let lock = &profile.json["cgroups"][0]["histograms"]["lock"];
    assert!(lock["count"] == 0 && lock["oldest_open_ns"].as_u64() > Some(3_200_000_000), "{lock}");
    assert_eq!(threads.count(|stack| stack.has("refund") && stack.value("wall") > 3_200_000_000), 1);
}

#[test]
fn threads_are_grouped_and_the_idle_ones_come_last() {
    let process = Gated::start(&mut locks("deadlock", "50"));
    let switches = || {
        let tasks = std::fs::read_dir(format!("/proc/{}/task", process.pid())).unwrap();
        let statuses = tasks.map(|task| std::fs::read_to_string(task.unwrap().path().join("status")).unwrap());
        Vec::from_iter(
            statuses.filter(|it| it.contains("pool")).map(|it| it.split_once("voluntary").unwrap().1.to_owned()),
        )
    };
    let (before, threads) = (switches(), threads_of(&process));
    assert_eq!(switches(), before, "the threads were woken");
    assert_eq!(
        (threads.stacks().count(), threads.count(|stack| stack.has("take_work") && !stack.has("[truncated]"))),
        (54, 50)
    );
    assert_eq!(
        threads.count(|stack| stack.has("spinner") && stack.leaf() != "[blocked]"),
        1,
        "{}",
        threads.json["stacks"]
    );

    let folder = tempfile::tempdir().unwrap();
    let saved = folder.path().join("threads.pb.gz");
    let printed = Run::ok(profiler().args(["threads", "-o", "-", "-p", &process.pid(), "-o"]).arg(&saved)).stdout;
    for text in [printed, Run::ok(profiler().arg("report").arg(&saved)).stdout] {
        let place = |word| text.find(word).unwrap_or_else(|| panic!("no {word} in {text}"));
        assert!(
            place("  refund\n").max(place("  reserve\n")) < place("50 threads blocked, waiting for work"),
            "{text}"
        );
    }
    assert!(Run::exits(profiler().arg("threads"), 2).stderr.contains("-p PID"));
    let refused = Run::exits(profiler().args(["latency", "lock", "--wall", "-p", &process.pid()]), 2);
    assert!(refused.stderr.contains("record --wall --latency lock"), "{}", refused.stderr);
}

#[test]
fn idle_threads_fold_in_tables_and_stay_in_files() {
    let (process, folder) = (Gated::start(&mut locks("deadlock", "50")), tempfile::tempdir().unwrap());
    let saved = folder.path().join("wall.pb.gz");
    Run::ok(profiler().args(["record", "--wall", "--duration=1", "-p", &process.pid(), "-o"]).arg(&saved));
    for (flags, is_folded) in [
        (&[][..], true),
        (&["--format=html"], true),
        (&["--idle"], false),
        (&["--idle", "--format=html"], false),
        (&["--format=json"], false),
        (&["--format=folded"], false),
    ] {
        let text = Run::ok(profiler().arg("report").arg(&saved).args(flags)).stdout;
        assert_eq!([text.contains("[idle]"), !text.contains("take_work")], [is_folded; 2], "{flags:?}: {text:.3000}");
        assert!(text.contains("refund"), "{flags:?}");
    }
    let agent = Agent::start(profiler().args(["serve", "--wall", "-p", &process.pid()]));
    wait_until("the agent's page has them", || agent.get("/?idle").text().contains("take_work"));
    for page in ["/", "/?idle=0", "/?idle=False"] {
        assert!(!agent.get(page).text().contains("take_work"), "{page}");
    }
}

/// The workload waits at its gate before the agent starts, and for `seconds` more.
fn check_one_wait_over_intervals(seconds: u64, interval: &str) {
    let (cgroup, folder) = (Cgroup::new("long-wait"), tempfile::tempdir().unwrap());
    let began = std::time::Instant::now();
    let mut process = Gated::start(cgroup.enter(&mut locks("convoy", "0")));
    let directory = format!("--output-dir={}", folder.path().display());
    let mut agent = Agent::on(&cgroup, &["--wall", "--latency=offcpu,syscall:read", "--stacks", interval, &directory]);
    std::thread::sleep(std::time::Duration::from_secs(seconds));
    wait_until("there are some intervals", || folder.path().read_dir().unwrap().count() >= 3);
    process.work();
    let longest = began.elapsed().as_nanos() as u64;
    agent.stop();
    let report = |path| Run::ok(profiler().arg("report").arg(path).arg("--format=json")).profile();
    let mut files: Vec<_> = folder.path().read_dir().unwrap().map(|file| file.unwrap().path()).collect();
    files.sort();
    let (second, all) = (report(files[1].clone()), report(folder.path().into()));
    let duration = |profile: &Profile| profile.json["duration_ns"].as_u64().unwrap();
    let of_main = |profile: &Profile, key| profile.sum(key, |stack| stack.comm == "locks");
    // Between its gates it starts some threads, which takes an emulated CPU a while.
    let working = all.sum("wall", |stack| stack.comm == "locks" && !stack.has("read") && !within("_read")(stack));
    assert!(working < 1_000_000_000, "{}", all.json["stacks"]);
    for (key, left_out) in [("wall", 0), ("offcpu", working), ("syscall:read", working)] {
        eprintln!("{key}: {} of {} ns", of_main(&all, key), duration(&all) - left_out);
        assert_near(of_main(&all, key), duration(&all) - left_out, if in_guest() { 3.0 } else { 1.0 });
        assert_near(of_main(&second, key), duration(&second), 5.0);
    }
    let reads = |profile: &Profile| profile.cgroup(cgroup.path())["histograms"]["syscall:read"].clone();
    assert!(reads(&second)["count"] == 0 && reads(&second)["open"] == 1, "{}", reads(&second));
    let reads = reads(&all);
    assert!(reads["max"].as_u64().unwrap() < longest + longest / 100, "{reads}");
    assert!(
        reads["count"] == 1 && reads["open"] == 1 && reads["max"].as_u64() > Some(seconds * 1_000_000_000),
        "{reads}"
    );
}

#[test]
fn a_wait_over_intervals_is_neither_lost_nor_counted_twice() {
    check_one_wait_over_intervals(6, "--interval=2s");
}

#[test]
#[ignore = "it takes a minute"]
fn nor_is_a_wait_of_a_minute() {
    check_one_wait_over_intervals(60, "--interval=15s");
}

#[test]
fn a_cgroup_that_floods_a_device_is_named() {
    // A loop device has a worker for each cgroup of the I/O controller. These two share one, and so queue as on a disk.
    let parent = Cgroup::new("disk");
    let (ours, theirs) = (parent.child("reader"), parent.child("flood"));
    let mut reader =
        Gated::start(ours.command(workload("shared_disk")).arg(theirs.dir().join("cgroup.procs")).arg("200"));
    wait_until("the flood has begun", || !theirs.pids().is_empty());
    let live = Live::start(["latency", "block", "-G", ours.path()]);
    reader.work();
    let profile = live.stop();
    let cgroup = profile.cgroup(ours.path());
    let (behind, sum) =
        (cgroup["block_waited_behind"].as_object().unwrap(), cgroup["histograms"]["block"]["sum"].as_u64().unwrap());
    assert_eq!(behind.values().map(|ns| ns.as_u64().unwrap()).sum::<u64>(), sum);
    eprintln!("{behind:?}");
    assert!(behind[theirs.path()].as_u64().unwrap() > sum / 2, "{behind:?}");
    assert!(
        profile.stderr.lines().any(|line| line.contains("waited behind") && line.contains("flood")),
        "{}",
        profile.stderr
    );
}

#[test]
fn several_calls_share_a_histogram_and_leave_others_alone() {
    let sources = "syscall:nanosleep+ Write,syscall:*sleep,syscall:write";
    let (profile, _) = capture_work(&mut Command::new(workload("sleeps")), &["record", "--latency", sources]);
    let count = |key: &str| profile.json["cgroups"][0]["histograms"][key]["count"].as_u64().unwrap();
    assert_eq!(["syscall:nanosleep+write", "syscall:*sleep"].map(count), [100 + count("syscall:write"), 100]);
    assert_eq!(profile.json["columns"][0]["key"], "cpu-clock");
    assert!(profile.sum("syscall:*sleep", |stack| stack.leaf() == "slow") >= 300_000_000);
}

/// Only a kernel that can preempt the programs at system calls skips any.
#[test]
fn a_call_whose_end_was_skipped_is_noted_and_takes_no_later_calls_time() {
    let mut command = Command::new(workload("overtaking"));
    let (profile, rounds) = capture_work(command.arg("300"), &["latency", "syscall:*sleep", "--stacks"]);
    let naps = profile.json["cgroups"][0]["histograms"]["syscall:*sleep"]["count"].as_u64().unwrap();
    let is_noted = profile.notes().iter().any(|note| note.contains("skipped"));
    eprintln!("{naps} of {} naps, noted: {is_noted}", rounds[0]);
    assert_eq!(profile.sum("syscall:*sleep", |stack| stack.has("linger")), 0);
    assert_eq!(profile.count(|stack| stack.has("nap")), naps);
    assert!(naps == rounds[0] || naps > 0 && naps < rounds[0] && is_noted, "{}", profile.stderr);
}
