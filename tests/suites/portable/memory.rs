//! Resident memory by stack, against workloads that know what they hold and against the kernel's own counts.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

use profiler_tests::memory::{MB, MIB, assert_allocations, resident_size};
use profiler_tests::{
    Agent, Cgroup, Gated, Live, Profile, Run, assert_near, capture, in_guest, profiler, wait_until, workload,
};

#[test]
fn a_leak_has_its_bytes_and_ten_times_that_in_churn_has_none() {
    let profile = capture(["memory", "--", &workload("leak"), "100", "10"]);
    assert_near(profile.bytes("resident", "leak"), 100 * MB, 10.0);
    assert!(profile.sum("resident", |stack| !stack.has("leak")) < 5 * MB, "{}", profile.stderr);
    let pid = profile.stacks().next().unwrap().pid;
    assert_eq!(profile.process_memory(pid)["has_ended"], true);
    assert_eq!(profile.process_memory(pid)["resident"], profile.sum("resident", |_| true));
    assert!(
        profile.stderr.contains("leak (leak.c:11) ← main") && profile.stderr.contains("first touched"),
        "{}",
        profile.stderr
    );
}

/// A scene of `page_moves`, and the MiB that it leaves with `first_touch` and `second_touch`.
type Scene = (&'static str, u64, u64);

/// Plays each scene in a cgroup of its own, under one capture of the cgroups and one of the processes.
fn play(scenes: &[Scene]) -> Profile {
    let top = Cgroup::new("moves");
    // A guest has the memory controller in this hierarchy.
    let is_charged = in_guest() && fs::write(top.dir().join("cgroup.subtree_control"), "+memory").is_ok();
    let cgroups = Vec::from_iter(scenes.iter().map(|scene| top.child(scene.0)));
    let start = |(scene, cgroup): (&Scene, &Cgroup)| Gated::start(cgroup.command(workload("page_moves")).arg(scene.0));
    let mut players: Vec<_> = scenes.iter().zip(&cgroups).map(start).collect();
    let pids = Vec::from_iter(players.iter().map(Gated::pid)).join(",");
    let captures = [["-p", &pids], ["-G", top.path()]].map(|target| Live::start([&["memory"], &target[..]].concat()));
    captures.iter().for_each(Live::wait_for_tables);
    let others = Vec::from_iter(players.iter_mut().map(|player| player.work()[0] as u32));
    let [of_processes, of_cgroups] = captures.map(Live::stop);

    for ((&(scene, first, second), cgroup), other) in scenes.iter().zip(&cgroups).zip(others) {
        eprintln!("{scene}");
        for profile in [&of_processes, &of_cgroups] {
            for (function, expected) in [("first_touch", first), ("second_touch", second)] {
                let found = profile.sum("resident", |stack| stack.cgroup == cgroup.path() && stack.has(function));
                assert_near(found, expected * MIB, 10.0);
            }
        }
        for pid in cgroup.pids() {
            let (size, own) = (resident_size(pid), |wanted: &str| {
                of_processes.sum("resident", |stack| stack.pid == pid && (wanted.is_empty() || stack.has(wanted)))
            });
            assert_near(own(""), size, 5.0);
            assert_near(of_cgroups.process_memory(pid)["resident"].as_u64().unwrap(), size, 5.0);
            // The rows would add up whatever the samples were, so it matters that little is left over.
            assert!(own("[not attributed]") <= size / 20, "{} of {size}", own("[not attributed]"));
            if !scene.ends_with("writes") {
                let before = if ["old", "exec"].contains(&scene) { 0 } else { 16 * MIB };
                assert!(own("[resident before the capture]").abs_diff(before) <= size / 20 + MIB);
            }
        }
        if is_charged {
            let charged = fs::read_to_string(cgroup.dir().join("memory.current")).unwrap().trim().parse().unwrap();
            let is_held = |stack: &profiler_tests::Stack| {
                stack.cgroup == cgroup.path() && (scene != "exit" || stack.pid != other)
            };
            assert_near(of_cgroups.sum("resident", is_held), charged, 5.0);
            assert_near(of_cgroups.cgroup(cgroup.path())["memory"]["charged"]["total"].as_u64().unwrap(), charged, 5.0);
        }
    }
    of_processes
}

#[test]
fn pages_that_are_given_back_are_taken_off() {
    let profile = play(&[
        ("munmap", 32, 0),
        ("madvise", 32, 0),
        ("mremap", 32, 0),
        ("old", 64, 0),
        ("kernel", 64, 0),
        ("shared", 64, 0),
    ]);
    assert_near(profile.bytes("resident", "by_the_kernel"), 48 * MIB, 10.0);
    assert_near(
        profile.sum("resident", |it| it.has("[shared memory]") && it.cgroup.ends_with("shared")),
        64 * MIB,
        5.0,
    );
    assert_eq!(profile.bytes("resident-peak", "second_touch"), 0);
}

#[test]
fn huge_and_copied_pages_are_followed() {
    play(&[("huge", 32, 0), ("huge-split", 32, 0), ("collapse", 32, 0), ("migrate", 32, 0), ("huge-migrate", 32, 0)]);
}

#[test]
fn pages_are_followed_through_fork_exec_and_exit() {
    play(&[("child-writes", 64, 32), ("parent-writes", 64, 32), ("exec", 0, 32), ("exit", 64, 32)]);
}

#[test]
fn two_threads_that_fault_on_the_same_pages_have_them_once() {
    let profile = capture(["memory", "--", &workload("page_moves"), "race"]);
    assert_near(profile.bytes("resident", "second_touch"), 128 * MIB, 10.0);
    assert_near(profile.bytes("resident", "first_touch"), 64 * MIB, 10.0);
}

#[test]
fn processes_that_ended_in_turn_are_in_no_peak_together() {
    let profile = capture(["memory", "--", "sh", "-c", "for turn in 1 2 3; do $0 exit; done", &workload("page_moves")]);
    assert_near(profile.bytes("resident", "first_touch"), 3 * 64 * MIB, 10.0);
    // 16 MiB of `main`, 64 of the parent and 32 of its child, without what those two share.
    assert_near(
        profile.sum("resident-peak", |stack| !stack.has("[file pages]") && !stack.has("[shared memory]")),
        112 * MIB,
        10.0,
    );
    assert!(
        ["~resident-peak", "in processes that ended", "not all was held at once"]
            .iter()
            .all(|it| profile.stderr.contains(it))
    );
}

#[test]
fn the_peak_is_what_was_held_at_the_highest_moment() {
    // It gives back half of each huge page, which no event tells of, and ends at once.
    let profile = capture(["memory", "--", &workload("page_moves"), "huge-split"]);
    assert_near(profile.bytes("resident-peak", "first_touch"), 64 * MIB, 10.0);
    assert_near(profile.bytes("resident", "first_touch"), 32 * MIB, 10.0);
}

#[test]
fn past_the_limit_memory_is_sampled_more_thinly_and_stays_right() {
    let mut leak = Gated::start(Command::new(workload("leak")).args(["200", "0"]));
    let live = Live::start(["memory", "--memory-samples=500", "-p", &leak.pid()]);
    live.wait_for_tables();
    leak.work();
    let profile = live.stop();
    assert!(profile.notes().iter().any(|note| note.contains("more thinly")), "{}", profile.stderr);
    assert_eq!(profile.json["columns"][0]["sample_bytes"], 512 << 10);
    assert_near(profile.process_memory(leak.0.id())["sampled"].as_u64().unwrap(), 200 * MB, 10.0);
    assert_near(profile.bytes("resident", "leak"), 200 * MB, 10.0);
}

#[test]
fn intervals_do_not_add_up_and_two_windows_show_what_grew() {
    let (cgroup, folder) = (Cgroup::new("growth"), tempfile::tempdir().unwrap());
    let mut leak = Gated::start(cgroup.command(workload("leak")).args(["50", "0"]));
    let mut agent = Agent::on(&cgroup, &["--memory", "--interval=1s", "--output-dir", folder.path().to_str().unwrap()]);
    let report = |saved: &Path| Run::ok(profiler().arg("report").arg(saved).arg("--format=json")).profile();
    // Waits for a file whose interval began after this time, and gives its start.
    let next_start = |after_ns: u64| {
        let mut start_ns = 0;
        wait_until("a later interval", || {
            std::thread::sleep(Duration::from_millis(200));
            let newest = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path()).max();
            start_ns = newest.map_or(0, |file| report(&file).json["start_ns"].as_u64().unwrap());
            start_ns > after_ns
        });
        start_ns
    };
    leak.work();
    let grown_ns = next_start(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64);
    let between = format!("@{}", next_start(grown_ns + 1_000_000_000) / 1_000_000_000);
    leak.work();
    assert_eq!(agent.get("/debug/pprof/heap?seconds=2").status, 400);
    let heap = folder.path().join("heap.now");
    fs::write(&heap, agent.get("/debug/pprof/heap").body).unwrap();
    assert_eq!(agent.metrics().values("oom_kills_total", &[("cgroup", cgroup.path())]), [0.0]);
    agent.stop();

    for saved in [folder.path(), &heap] {
        let sum = report(saved);
        assert_near(sum.bytes("resident", "leak"), 100 * MB, 10.0);
        assert!(saved == heap || sum.bytes("resident-peak", "leak").abs_diff(100 * MB) < 10 * MB);
    }
    let diff = || {
        let mut diff = profiler();
        diff.arg("diff").args([folder.path(); 2]).args(["--value=resident", "--base-until", &between]);
        diff
    };
    let grown = Profile::parse(&Run::ok(diff().arg("--format=json")).stdout).json["functions"][0].clone();
    assert_eq!([&grown["name"], &grown["self"]["verdict"]], ["leak", "increase"], "{grown}");
    assert_near(grown["self"]["base"].as_f64().unwrap() as u64, 50 * MB, 10.0);
    assert!(Run::exits(diff().arg("--per-second"), 1).stderr.contains("one moment"));
}

#[test]
fn each_call_of_malloc_and_its_kin_counts_once() {
    let mut program = Gated::start(Command::new(workload("allocations")).arg("40"));
    let live = Live::start(["memory", "--allocations", "-p", &program.pid()]);
    live.wait_for_tables();
    program.work();
    assert_allocations(&live.stop());
    assert!(
        Run::exits(profiler().args(["memory", "--allocations", "-a", "--dry-run"]), 2).stderr.contains("every process")
    );
}
