//! The cost of one sample, and of getting to the first.

use std::process::Command;
use std::time::{Duration, SystemTime};

use profiler_tests::{Cgroup, Live, Run, profiler, workload};

use crate::measure::{Objects, Rounds, start_peer, table, time_programs};

pub fn time_per_sample() {
    let (_timing, cgroup) = (time_programs(), Cgroup::new("sample"));
    let spinner = cgroup.spawn(cgroup.command("taskset").args(["1", &workload("frames32")]));
    let baseline = std::env::var("PROFILER_BASELINE").expect("the baseline object, which cargo xtask bench builds");
    let ways: [(_, &[&str]); 3] = [
        ("`bpf_get_stack`, the baseline", &["--ebpf-object", &baseline]),
        ("frame pointers", &["--unwind", "fp"]),
        ("tables", &["--unwind", "auto"]),
    ];
    let per_run = |pid| {
        let cost = Objects::during(pid, || std::thread::sleep(Duration::from_secs(1)));
        cost.program_ns / cost.runs
    };
    let mut times = [(); 4].map(|()| Rounds::default());
    for _ in 0..7 {
        for ((_, flags), times) in ways.iter().zip(&mut times) {
            let live = Live::start([&["record", "-F", "4999", "-G", cgroup.path()], *flags].concat());
            times.push(per_run(live.process.id()));
            let profile = live.stop();
            if flags[0] == "--unwind" {
                assert!(profile.share("cpu-clock", |stack| stack.has("f0") && stack.has("main")) > 0.95);
            }
        }
        // It samples every CPU and filters. Only the runs on the spinner's CPU are counted, but the time of all.
        let script = format!("profile:hz:4999 /pid == {}/ {{ @[ustack] = count(); }}", spinner.id());
        let mut bpftrace = Command::new("unshare");
        let bpftrace = start_peer(
            bpftrace.args(["-m", "sh", "-c", crate::measure::WITH_TRACEFS, "bpftrace", "-e", &script]),
            || {},
        );
        times[3].push(per_run(bpftrace.id()) * std::thread::available_parallelism().unwrap().get() as f64);
    }
    table("Walk of 32 frames | eBPF ns per sample | Of the baseline");
    for (name, rounds) in ways.iter().map(|(name, _)| *name).chain(["bpftrace's `ustack`"]).zip(&times) {
        println!("| {name} | {rounds} | {:.2} |", rounds.median() / times[0].median());
    }
}

/// The time until a command starts, which it does once sampling has begun.
fn until_command(tool: &mut Command) -> f64 {
    let before = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    (Run::ok(tool.args(["--", "date", "+%s.%N"])).stdout.trim().parse::<f64>().unwrap() - before) * 1e3
}

pub fn start_up() {
    let redis = crate::servers::Redis::start();
    let (data, group) = (redis.folder.path().join("data"), "{cpu-clock,page-faults,context-switches}:S");
    let cc1 = Run::ok(Command::new("gcc").arg("-print-prog-name=cc1")).stdout.trim().to_owned();
    let mut times = [(); 4].map(|()| Rounds::default());
    for _ in 0..7 {
        times[0].push(until_command(profiler().args(["record", "-o", "/dev/null"])));
        times[1].push(until_command(profiler().args([
            "record",
            "-o",
            "/dev/null",
            "-e",
            group,
            "-G",
            redis.cgroup.path(),
        ])));
        times[2].push(until_command(Command::new("perf").args(["record", "-gN", "-e", "cpu-clock", "-o"]).arg(&data)));
        let log = Run::ok(profiler().args([
            "record",
            "-v",
            "-o",
            "/dev/null",
            "--",
            &cc1,
            "-quiet",
            "-o",
            "/dev/null",
            "/dev/null",
        ]))
        .stderr;
        let time = log.lines().find(|line| line.contains("/cc1:")).and_then(|line| line.rsplit(' ').next()).unwrap();
        times[3].push(crate::measure::milliseconds(time));
    }
    table("Time until | ms");
    let names = [
        "sampling a command",
        "sampling a running redis with three counters, tables loaded",
        "`perf record -g` samples a command",
        "the unwind table of `cc1` is loaded",
    ];
    names.iter().zip(times).for_each(|(name, rounds)| println!("| {name} | {rounds} |"));
}
