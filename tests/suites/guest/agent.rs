//! `serve` with no target, and on a machine whose clock is set or whose disk is full.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use profiler_tests::time::assert_tiling;
use profiler_tests::{Agent, Cgroup, Run, profiler, wait_until, workload};

#[test]
fn it_takes_the_whole_host() {
    let mut agent = Agent::start(profiler().args(["serve", "--latency=runq", "--max-overhead=100"]));
    let cgroup = Cgroup::new("later");
    let _busy = cgroup.spawn(&mut Command::new(workload("busy")));
    let metrics = agent.metrics_when("the cgroup is counted", |now| now.cpu_ns(Some(cgroup.path())) > 500_000_000);
    assert!(metrics.sum("latency_seconds_count", &[("cgroup", "/"), ("source", "runq")]) > 0.0);
    let profile = agent.profile(&format!("seconds=1&cgroup={}", cgroup.path()));
    assert!(profile.share("cpu", |stack| stack.has("busy_loop")) > 0.8);
    agent.stop();
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap()
}

fn set_clock(time: Duration) {
    Run::ok(Command::new("date").args(["-s", &format!("@{}", time.as_secs())]));
}

fn files(folder: &Path) -> BTreeSet<PathBuf> {
    folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.extension().is_some()).collect()
}

#[test]
fn files_follow_the_wall_clock_when_it_is_set() {
    const DAY: Duration = Duration::from_hours(24);
    let (cgroup, folder) = (Cgroup::new("clock"), tempfile::tempdir().unwrap());
    let _busy = cgroup.spawn(&mut Command::new(workload("busy")));
    let flags = ["--interval=300ms", "--slice=100ms", "--output-dir", folder.path().to_str().unwrap()];
    let (mut agent, began) = (Agent::on(&cgroup, &flags), now());
    for time in [now() + DAY, now()] {
        let follows = |file: &PathBuf| {
            let start =
                Run::ok(profiler().arg("report").arg(file).arg("--format=json")).profile().json["start_ns"].as_u64();
            Duration::from_nanos(start.unwrap()).abs_diff(time) < DAY / 24
        };
        let mut seen = files(folder.path());
        set_clock(time);
        // A slow machine has several files of the old time on their way. They are written in order.
        wait_until("a file has the new time", || {
            files(folder.path())
                .into_iter()
                .filter(|file| seen.insert(file.clone()))
                .collect::<Vec<_>>()
                .iter()
                .any(follows)
        });
        let before = files(folder.path());
        wait_until("another file", || files(folder.path()).len() > before.len());
        let newest = files(folder.path()).difference(&before).next().unwrap().clone();
        assert!(follows(&newest), "{newest:?} against {time:?}");
    }
    agent.stop();
    assert!(["jumped forward", "jumped back"].iter().all(|way| agent.stderr().contains(way)));
    // The first seconds were recorded twice.
    let edges = [began, began + Duration::from_millis(550), now(), began + DAY + Duration::from_millis(450)];
    let mut edges = edges.map(|edge| format!("@{:.3}", edge.as_secs_f64()));
    edges.sort();
    assert!(assert_tiling(folder.path(), &edges, "UTC") >= 2);
}

#[test]
fn on_a_full_disk_it_starts_and_its_own_old_files_make_room() {
    let (cgroup, folder) = (Cgroup::new("full"), tempfile::tempdir().unwrap());
    Run::ok(Command::new("mount").args(["-t", "tmpfs", "-o", "size=64k", "none"]).arg(folder.path()));
    let (old, foreign) = (folder.path().join("profile-20200101T000000.000Z.pb.gz"), folder.path().join("other.data"));
    fs::write(&old, [1; 32 << 10]).unwrap();
    assert!(fs::write(&foreign, [1; 64 << 10]).is_err());
    let mut agent = Agent::on(&cgroup, &["--interval=300ms", "--output-dir", folder.path().to_str().unwrap()]);
    // There is room for eight.
    agent.metrics_when("twelve files were written", |now| {
        now.sum("export_intervals_total", &[("outcome", "sent")]) > 11.0
    });
    agent.stop();
    assert!(foreign.exists() && !old.exists() && agent.stderr().contains("is full"));
    Run::ok(Command::new("umount").arg(folder.path()));
}
