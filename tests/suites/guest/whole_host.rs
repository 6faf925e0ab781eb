//! `-a`, CPU hotplug, CPU limits and the kernel's throttling.

use std::fs;
use std::process::Command;

use profiler_tests::{Cgroup, Gated, Live, assert_near, capture, wait_until, workload};

#[test]
fn the_whole_host_is_reported_by_cgroup() {
    let cgroups = [(Cgroup::new("one"), 10_000), (Cgroup::new("two"), 20_000)];
    let mut workers = cgroups
        .each_ref()
        .map(|(cgroup, faults)| Gated::start(cgroup.command(workload("paths")).args([&faults.to_string(), "1", "0"])));
    let live = Live::start(["record", "-a", "-e", "{cpu-clock,page-faults}:S"]);
    workers.iter_mut().for_each(|worker| _ = worker.work());
    let profile = live.stop();
    profile.assert_adds_up();
    for (cgroup, faults) in &cgroups {
        assert_near(profile.sum("page-faults", |stack| stack.cgroup == cgroup.path()), *faults, 0.5);
    }
    assert!(profile.stacks().all(|stack| !stack.comm.starts_with("swapper")));
}

#[test]
fn idle_tasks_and_spans_from_before_give_no_absurd_waits() {
    let profile = capture(["latency", "runq,offcpu,syscall", "-a", "--", "sleep", "0.5"]);
    let histograms = profile.cgroup("/")["histograms"].as_object().unwrap();
    assert_eq!(histograms.len(), 3);
    // A sleep from before the capture counts with its whole length. Nothing has been waiting for a CPU for long, or since the boot.
    let uptime: f64 = fs::read_to_string("/proc/uptime").unwrap().split(' ').next().unwrap().parse().unwrap();
    let longest = |source: &str| histograms[source]["max"].as_u64().unwrap();
    assert!(longest("runq") <= profile.json["duration_ns"].as_u64().unwrap(), "{histograms:?}");
    assert!(["offcpu", "syscall"].iter().all(|source| (longest(source) as f64) < uptime * 1e9), "{histograms:?}");
}

#[test]
fn a_cpu_that_goes_and_returns_is_picked_up_again() {
    let set_online = |state| fs::write("/sys/devices/system/cpu/cpu1/online", state).unwrap();
    let cgroup = Cgroup::new("hotplug");
    let fault_on_cpu_1 =
        || Gated::start(cgroup.command("taskset").args(["2", &workload("paths"), "10000", "1", "0"])).work();
    set_online("0");
    let live = Live::start([
        "record",
        "-vv",
        "-e",
        "{cpu-clock,page-faults}:S",
        "-G",
        cgroup.path(),
        "--drain-interval",
        "100ms",
    ]);
    let two_drains = || {
        let before = live.stderr().matches("drained ").count();
        wait_until("two drains have passed", || live.stderr().matches("drained ").count() >= before + 2);
    };
    set_online("1");
    two_drains();
    fault_on_cpu_1();
    // This time the profiler may never see it offline.
    set_online("0");
    set_online("1");
    two_drains();
    fault_on_cpu_1();
    let profile = live.stop();
    profile.assert_adds_up();
    assert_near(profile.total("page-faults"), 20_000, 3.0);
    assert!(profile.stacks().any(|stack| stack.has("leaf")));
    assert!(
        ["CPU 1 came online", "CPU 1 went offline"]
            .iter()
            .all(|text| profile.notes().iter().any(|note| note.contains(text)))
    );
}

#[test]
fn a_cpu_limit_shows_as_throttled_time() {
    // The limit is set in the v2 hierarchy, which a cgroup that exists only there makes the profiler use.
    let mounts = fs::read_to_string("/proc/mounts").unwrap();
    let v2 = mounts.lines().find(|line| line.contains(" cgroup2 ")).unwrap().split(' ').nth(1).unwrap();
    let folder = format!("{v2}/limited");
    fs::write(format!("{v2}/cgroup.subtree_control"), "+cpu").unwrap();
    fs::create_dir(&folder).unwrap();
    fs::write(format!("{folder}/cpu.max"), "20000 100000").unwrap();
    let live = Live::start(["latency", "runq", "-G", "limited"]);
    let script = format!("echo $$ > {folder}/cgroup.procs; exec {} 200", workload("busy"));
    assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success());
    let profile = live.stop();
    let stat = fs::read_to_string(format!("{folder}/cpu.stat")).unwrap();
    let micros: u64 = stat.lines().find_map(|line| line.strip_prefix("throttled_usec ")).unwrap().parse().unwrap();
    fs::remove_dir(folder).unwrap();
    assert!(micros > 0);
    assert_near(profile.cgroup("/limited")["throttled_ns"].as_u64().unwrap(), micros * 1000, 20.0);
}

#[test]
fn throttling_by_the_kernel_is_noted() {
    const LIMIT: &str = "/proc/sys/kernel/perf_event_max_sample_rate";
    let (cgroup, before) = (Cgroup::new("throttled"), fs::read_to_string(LIMIT).unwrap());
    let mut worker = Gated::start(cgroup.command(workload("napper")).arg("1000"));
    let live = Live::start(["record", "-e", "{cpu-clock,context-switches}:S", "-c", "500us", "-G", cgroup.path()]);
    fs::write(LIMIT, "250").unwrap();
    worker.work();
    fs::write(LIMIT, before).unwrap();
    let profile = live.stop();
    profile.assert_adds_up();
    assert!(profile.notes().iter().any(|note| note.contains("throttled")), "{:?}", profile.notes());
}

#[test]
fn every_switch_is_booked_and_timed() {
    let cgroup = Cgroup::new("switches");
    let mut players = Gated::start(cgroup.command(workload("ping_pong")).arg("2000"));
    let counted = [["-G", cgroup.path()], ["-p", &players.pid()]]
        .map(|target| Live::start([&["stat", "-e", "cs"][..], &target].concat()));
    let waits = Live::start(["latency", "runq", "-p", &players.pid()]);
    players.work();
    let [by_cgroup, by_thread] = counted.map(|live| live.stop().total("cs"));
    assert!(by_cgroup >= 4000);
    assert_eq!([by_thread, waits.stop().json["samples"]["seen"].as_u64().unwrap()], [by_cgroup; 2]);
}

#[test]
fn every_thread_of_the_host_has_its_wall_time_and_its_stack() {
    let _stuck = Gated::start(Command::new(workload("locks")).args(["deadlock", "2"]));
    let profile = capture(["record", "-a", "--wall", "--latency", "lock,offcpu,block", "--duration", "2"]);
    profile.assert_adds_up();
    let duration = profile.json["duration_ns"].as_u64().unwrap();
    for comm in ["kthreadd", "refund", "spinner"] {
        assert_near(profile.sum("wall", |stack| stack.comm == comm), duration, 3.0);
    }
    // Idle workers of the kernel are folded. One that runs, or waits for a CPU or a lock, is rightly in the other tables.
    for heading in ["~blocked  function", "offcpu  count  function"] {
        let table = profile.stderr.split("\n\n").find(|table| table.contains(heading)).unwrap();
        assert!(!table.contains("worker_thread"), "{}", profile.stderr);
    }
    let threads = capture(["threads", "-a"]);
    assert_eq!(threads.count(|stack| stack.has("kthreadd_[k]") || stack.has("refund")), 2);
}
