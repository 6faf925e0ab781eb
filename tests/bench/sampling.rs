//! The cost of one sample, and of getting to the first and to its unwind tables.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

use profiler_tests::{Cgroup, Live, Run, profiler, profiler_path, wait_until, workload};

use crate::measure::{MB, Objects, Rounds, field, other_build, start_peer, table, time_programs};

pub fn time_per_sample() {
    let (_timing, cgroup) = (time_programs(), Cgroup::new("sample"));
    let baseline = std::env::var("PROFILER_BASELINE").expect("the baseline object, which cargo xtask bench builds");
    let mut ways = vec![
        ("`bpf_get_stack`, the baseline", profiler_path(), ["--ebpf-object", &baseline]),
        ("frame pointers", profiler_path(), ["--unwind", "fp"]),
        ("tables", profiler_path(), ["--unwind", "auto"]),
    ];
    if let Some(other) = other_build() {
        ways.push(("the other build, by frame pointers", other.clone().into(), ["--unwind", "fp"]));
        ways.push(("the other build, by tables", other.into(), ["--unwind", "auto"]));
    }
    let per_run = |pid| {
        let cost = Objects::during(pid, || std::thread::sleep(Duration::from_millis(500)));
        cost.program_ns / cost.runs
    };
    let mut times: Vec<_> = (0..=ways.len()).map(|_| Rounds::default()).collect();
    for _ in 0..15 {
        // Where a stack lies among pages changes its cost, and is random for each process.
        let spinner = cgroup.spawn(cgroup.command("taskset").args(["1", &workload("frames32")]));
        for ((_, program, flags), times) in ways.iter().zip(&mut times) {
            let live = Live::of(Command::new(program).args(["record", "-F", "4999", "-G", cgroup.path()]).args(flags));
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
        times[ways.len()].push(per_run(bpftrace.id()) * std::thread::available_parallelism().unwrap().get() as f64);
    }
    table("Walk of 32 frames | eBPF ns per sample | Of the baseline");
    for (name, rounds) in ways.iter().map(|(name, ..)| *name).chain(["bpftrace's `ustack`"]).zip(&times) {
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
    for _ in 0..15 {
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

/// Has the table of `file` built, by running a program that maps it. Gives the CPU time and the peak memory of the child that does it.
fn build_table(file: &Path) -> [f64; 2] {
    let cgroup = Cgroup::new("derive");
    let live = Live::start(["record", "-G", cgroup.path()]);
    let _mapper = cgroup.spawn(cgroup.command(workload("maps_file")).arg(file));
    wait_until("it has a table", || live.stderr().contains(&format!("{}: ", file.display())));
    let child = Run::ok(Command::new("pgrep").args(["-P", &live.process.id().to_string(), "profiler-unwind"])).stdout;
    let read = |name: &str| fs::read_to_string(format!("/proc/{}/{name}", child.trim())).unwrap();
    assert!(!live.stderr().contains("frame pointers alone"), "{}", live.stderr());
    [field(&read("schedstat"), "").unwrap() / 1e9, field(&read("status"), "VmHWM:").unwrap() * 1024.0 / MB]
}

/// Real programs whose tables are hidden, beside the same programs as they are.
pub fn deriving_rules() {
    let folder = tempfile::tempdir().unwrap();
    let cc1 = Run::ok(Command::new("gcc").arg("-print-prog-name=cc1")).stdout.trim().to_owned();
    let compiler = Path::new(env!("CARGO")).with_file_name("../lib");
    let libraries = fs::read_dir(compiler).unwrap().flatten().map(|entry| entry.path());
    let large = libraries.filter(|path| path.symlink_metadata().unwrap().len() > 100_000_000);
    table("File | MB | MB of code | CPU s from its tables | From its code | Peak MB, with the mapped file");
    for file in [cc1.into(), "/usr/bin/node".into()].into_iter().chain(large) {
        let (whole, bare) = (folder.path().join("whole"), folder.path().join("bare"));
        let mut bytes = fs::read(&file).unwrap();
        fs::write(&whole, &bytes).unwrap();
        let sections = Run::ok(Command::new("readelf").arg("-SW").arg(&file)).stdout;
        let mut code = 0;
        for fields in
            sections.lines().filter_map(|line| Some(Vec::from_iter(line.split_once(']')?.1.split_whitespace())))
        {
            let number = |index: usize| usize::from_str_radix(fields[index], 16).unwrap();
            match fields[..] {
                [".eh_frame", ..] => bytes[number(3)..][..number(4)].fill(0),
                [.., "AX", _, _, _] => code += number(4),
                _ => {}
            }
        }
        fs::write(&bare, &bytes).unwrap();
        let mut rounds = [(); 3].map(|()| Rounds::default());
        for _ in 0..3 {
            let ([with_tables, _], [derived, peak]) = (build_table(&whole), build_table(&bare));
            rounds.iter_mut().zip([with_tables, derived, peak]).for_each(|(rounds, value)| rounds.push(value));
        }
        let (name, [with_tables, derived, peak]) = (file.file_name().unwrap().display(), rounds);
        println!(
            "| {name} | {:.0} | {:.0} | {with_tables:.2} | {derived:.2} | {peak} |",
            bytes.len() as f64 / MB,
            code as f64 / MB
        );
    }
}
