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

fn migrated_pages() -> u64 {
    let all = fs::read_to_string("/proc/vmstat").unwrap();
    all.lines().find_map(|line| line.strip_prefix("pgmigrate_success ")?.parse().ok()).unwrap()
}

#[test]
fn compaction_takes_no_page_from_its_stack() {
    let mut holders = [(); 4].map(|()| Gated::start(Command::new(workload("page_moves")).arg("holes")));
    let live = Live::start(["memory", "-a"]);
    live.wait_for_tables();
    holders.iter_mut().for_each(|holder| _ = holder.work());
    let before = migrated_pages();
    fs::write("/proc/sys/vm/compact_memory", "1").unwrap();
    let moved = migrated_pages() - before;
    let profile = live.stop();
    assert!(moved > 5000, "only {moved} pages were moved");
    let sampled = holders.iter().map(|holder| profile.process_memory(holder.0.id())["sampled"].as_u64().unwrap());
    assert_near(sampled.sum(), 128 * MIB, 10.0);
    assert_near(profile.bytes("resident", "first_touch"), 128 * MIB, 10.0);
}
