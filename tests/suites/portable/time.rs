//! Cutting a spike out of the agent's folder afterwards, on every kernel.

use std::process::{Command, Stdio};

use profiler_tests::time::{SECOND_NS, assert_tiling, now, report, window};
use profiler_tests::{Agent, Cgroup, Run, wait_until, workload};

/// Hours, minutes and seconds in UTC.
fn clock(second: u64) -> String {
    format!("{:02}:{:02}:{:02}", second / 3600 % 24, second / 60 % 60, second % 60)
}

#[test]
fn a_spike_is_cut_out_by_its_clock_time_and_windows_add_up_across_a_restart() {
    let (cgroup, folder) = (Cgroup::new("spike"), tempfile::tempdir().unwrap());
    let mut program = cgroup.spawn(Command::new(workload("spike")).stdout(Stdio::piped()));
    program.read_line();
    let flags = ["-F499", "--latency=runq", "--interval=3s", "--output-dir", folder.path().to_str().unwrap()];
    let (mut agent, folder) = (Agent::on(&cgroup, &flags), folder.path());
    let began = now();
    program.signal(libc::SIGUSR1);
    let spike: u64 = program.read_line().parse().unwrap();
    wait_until("two more seconds are in a file", || {
        std::thread::sleep(std::time::Duration::from_millis(500));
        Run::of(report(folder).arg(format!("--since=@{}", spike + 4))).code == Some(0)
    });
    agent.stop();
    let stopped = now();
    let mut agent = Agent::on(&cgroup, &flags);
    agent.metrics_when("it has sampled", |now| now.cpu_ns(None) > 100_000_000);
    agent.stop();

    let [during, after] = [spike, spike + 2].map(|since| window(folder, since, since + 2));
    let [share, later] = [&during, &after].map(|it| it.share("cpu-clock", |stack| stack.has("spike")));
    println!("the spike has {share:.4} of its seconds, and {later:.4} of the next");
    assert!(share > 0.9 && later < 0.02);
    during.assert_interval_adds_up();
    let covered = serde_json::json!([{"start_ns": spike * SECOND_NS, "end_ns": (spike + 2) * SECOND_NS}]);
    assert_eq!((&during.json["covered"], &during.json["duration_ns"]), (&covered, &(2 * SECOND_NS).into()));

    let table = Run::ok(report(folder).env("TZ", "UTC").args(["--by=time", "-n999"])).stdout;
    let rows = Vec::from_iter(table.lines().filter(|row| row.ends_with("% spike")));
    assert!(rows.len() == 2 && rows[0].contains(&clock(spike)) && rows[1].contains(&clock(spike + 1)), "{table}");
    assert!(table.contains(" in 1 gap: ") && table.contains("gap: not recorded"), "{table}");
    assert!(!table.contains("files overlap"), "{table}");
    let twice = Run::ok(report(folder).arg(folder).env("TZ", "UTC").arg(format!("--since=@{spike}"))).stdout;
    assert!(twice.contains("files overlap from ") && twice.contains("counted twice"), "{twice}");

    let edges = [began + 1, spike + 1, spike + 3, stopped + 1].map(|second| format!("@{second}"));
    assert!(assert_tiling(folder, &edges, "UTC") >= 4);
}
