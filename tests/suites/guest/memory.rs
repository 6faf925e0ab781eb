//! Memory under a limit, and while the kernel compacts all of it.

use std::fs;
use std::process::{Command, Stdio};

use profiler_tests::memory::MIB;
use profiler_tests::{Agent, Cgroup, Gated, Live, Run, assert_near, profiler, wait_until, workload};

#[test]
fn the_agent_saves_the_profile_of_an_oom_kill_at_once() {
    let (cgroup, folder) = (Cgroup::new("oom"), tempfile::tempdir().unwrap());
    fs::write(cgroup.dir().join("memory.max"), "96M").unwrap();
    let mut victim = Gated::start(cgroup.command(workload("leak")).args(["500", "0"]));
    let mut agent = Agent::on(&cgroup, &["--memory", "--interval=1h", "--output-dir", folder.path().to_str().unwrap()]);
    let live = Live::start(["memory", "-G", cgroup.path()]);
    live.wait_for_tables();
    // A SIGKILL from anyone else is no OOM kill.
    drop(cgroup.spawn(Command::new("sleep").arg("100").stdin(Stdio::null())));
    drop(victim.0.stdin.take());
    assert_eq!(victim.0.wait().unwrap().code(), None);

    let files = || Vec::from_iter(folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path()));
    wait_until("the agent has saved a file", || !files().is_empty());
    let [saved] = &files()[..] else { panic!("{:?}", files()) };
    assert!(saved.to_string_lossy().ends_with("-oom.pb.gz"), "{saved:?}");
    assert_eq!(agent.metrics().values("oom_kills_total", &[("cgroup", cgroup.path())]), [1.0]);
    agent.stop();

    let report = |path: &std::path::Path| Run::ok(profiler().arg("report").arg(path).arg("--format=json")).profile();
    let table = Run::ok(profiler().arg("report").arg(saved)).stdout;
    println!("{table}");
    // The folder has a later interval too.
    for profile in [report(saved), report(folder.path()), live.stop()] {
        assert_near(profile.bytes("resident", "leak"), 96 * MIB, 10.0);
        let kills = profile.cgroup(cgroup.path())["oom_kills"].as_array().unwrap();
        assert_eq!(Vec::from_iter(kills.iter().map(|kill| &kill["pid"])), [victim.0.id()]);
    }
    assert!(["OOM kill at", "limit 96.0 MiB", "leak (leak.c:11)"].iter().all(|it| table.contains(it)), "{table}");
}

#[test]
#[ignore = "it takes a minute on an emulated arm64 CPU; `cargo xtask test --wide` runs it"]
fn compaction_takes_no_page_from_its_stack() {
    let mut holder = Gated::start(Command::new(workload("holes")).arg("768"));
    let live = Live::start(["memory", "-a"]);
    live.wait_for_tables();
    let moved = 4096 * holder.work()[0];
    let profile = live.stop();
    println!("{} MiB were moved", moved / MIB);
    assert!(moved > 64 * MIB, "only {moved} bytes were moved, whose loss would not show");
    assert_near(profile.process_memory(holder.0.id())["sampled"].as_u64().unwrap(), 384 * MIB, 10.0);
    assert_near(profile.bytes("resident", "first_touch"), 384 * MIB, 10.0);
}
