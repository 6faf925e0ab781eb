//! Slices: long waits, summer time, limits, and the routes behind the agent's page.

use std::fs;
use std::process::Command;

use profiler_tests::time::{SECOND_NS, assert_tiling, now, report, window};
use profiler_tests::{Agent, Cgroup, Profile, Run, assert_near, profiler, wait_until, workload};
use serde_json::Value;

fn slices(profile: &Profile) -> &[Value] {
    profile.json["slices"].as_array().unwrap()
}

/// The first is counted as it ends, and the second in parts while it is open.
#[test]
fn a_long_wait_is_in_each_slice_that_it_lasts_through() {
    let folder = tempfile::tempdir().unwrap();
    for (drains, flags, key) in
        [("1m", ["latency", "offcpu", "--min-weight=1ms"], "offcpu"), ("1s", ["record", "--wall", "-g"], "wall")]
    {
        let saved = folder.path().join("saved.pb.gz");
        let mut capture = profiler();
        capture.args(flags).args(["--slice=500ms", "--drain-interval", drains, "-o"]).arg(&saved);
        Run::ok(capture.args(["--", "sleep", "2.6"]));
        let profile = Run::ok(report(&saved).args(["--by=time", "--format=json"])).profile();
        let values = Vec::from_iter(slices(&profile).iter().map(|slice| slice["values"][key].as_u64().unwrap()));
        assert_near(values.iter().sum(), profile.sum(key, |_| true), 1.0);
        let whole = values.iter().filter(|&&ns| ns.abs_diff(SECOND_NS / 2) < SECOND_NS / 100).count();
        assert!(whole >= 4 && values.iter().all(|&ns| ns < SECOND_NS * 55 / 100), "{key}: {values:?}");
    }
}

#[test]
fn local_times_tile_across_both_changes_of_summer_time() {
    let folder = tempfile::tempdir().unwrap();
    let saved = folder.path().join("saved.pb.gz");
    fs::write(&saved, include_bytes!("../../data/format-2.pb.gz")).unwrap();
    let start = Run::ok(report(&saved).arg("--format=json")).profile().json["start_ns"].as_u64().unwrap() / SECOND_NS;
    let date = |zone: &str, second: u64, format: &str| {
        Run::ok(Command::new("date").env("TZ", zone).args([&format!("--date=@{second}"), format]))
            .stdout
            .trim()
            .to_owned()
    };
    // Zones whose clocks go forward, and back, two seconds into the file.
    let moment =
        |second| format!("{}/{}", date("UTC", second, "+%j").parse::<u32>().unwrap() - 1, date("UTC", second, "+%T"));
    let zones = [format!("WIN0SUM,{},300", moment(start + 2)), format!("WIN0SUM,300,{}", moment(start + 3602))];
    for (zone, cause) in zones.iter().zip(["was skipped", "came twice"]) {
        let edges = [1, 2, 3].map(|seconds| date(zone, start + seconds, "+%F %T %:z"));
        assert_ne!(edges[0].rsplit(' ').next(), edges[2].rsplit(' ').next(), "{zone}");
        assert_eq!(assert_tiling(&saved, &edges, zone), 4);
        let table = Run::ok(report(&saved).env("TZ", zone).arg("--by=time")).stdout;
        assert!(edges.iter().all(|edge| table.contains(&edge.replace("+00:00", "UTC"))), "{table}");
        let unclear = Run::of(report(&saved).env("TZ", zone).args(["--since", &date("UTC", start + 3, "+%F %T")]));
        assert!(unclear.code == Some(2) && unclear.stderr.contains(cause), "{}", unclear.stderr);
    }
}

#[test]
fn slices_cost_no_drains_and_can_be_turned_off() {
    let folder = tempfile::tempdir().unwrap();
    for (slice, least, most) in [("10 MS", 100, 4096), ("off", 1, 1)] {
        let saved = folder.path().join("saved.pb.gz");
        let mut record = profiler();
        record.args(["record", "-vv", "--drain-interval=1m", "--slice", slice, "-o"]).arg(&saved);
        let log = Run::ok(record.args(["--", &workload("busy"), "1200"])).stderr;
        assert_eq!(log.lines().filter(|line| line.starts_with("drained ")).count(), 1, "{log}");
        let profile = Run::ok(report(&saved).args(["--by=time", "-n4096", "--format=json"])).profile();
        assert!((least..=most).contains(&slices(&profile).len()), "{}", slices(&profile).len());
    }
    assert!(Run::of(profiler().args(["record", "--slice=1ms", "true"])).stderr.contains("from 10ms to 1h"));
}

#[test]
fn many_files_give_the_same_totals_by_time_from_their_heads() {
    let (cgroup, folder) = (Cgroup::new("many"), tempfile::tempdir().unwrap());
    let _busy = cgroup.spawn(&mut Command::new(workload("busy")));
    let mut agent = Agent::on(&cgroup, &["--interval=100ms", "--output-dir", folder.path().to_str().unwrap()]);
    wait_until("there are thirty files", || folder.path().read_dir().unwrap().count() >= 30);
    agent.stop();
    // As if from nine hosts.
    let by_time = |flags: &[&str]| {
        let table = Run::ok(profiler().arg("report").args([&folder.path(); 9]).arg("--by=time").args(flags)).stdout;
        let figures = |row: &str| Vec::from_iter(row.split_whitespace().take(6)).join(" ");
        (
            table.contains("only the totals"),
            Vec::from_iter(table.lines().filter(|row| row.starts_with("  2")).map(figures)),
        )
    };
    let (of_heads, of_stacks) = (by_time(&["-G", cgroup.path()]), by_time(&["--ignore=no_such_function"]));
    assert!(of_heads.0 && !of_stacks.0 && of_heads.1.len() >= 3);
    assert_eq!(of_heads.1, of_stacks.1);
}

#[test]
fn what_a_file_has_is_not_counted_again_from_memory() {
    let (cgroup, folder) = (Cgroup::new("once"), tempfile::tempdir().unwrap());
    let _busy = cgroup.spawn(&mut Command::new(workload("busy")));
    let agent = Agent::on(&cgroup, &["--slice=off", "--interval=3s", "--output-dir", folder.path().to_str().unwrap()]);
    // Each request cuts a piece, which in memory is a slice of its own.
    wait_until("a file is saved", || agent.get("/").status == 200 && folder.path().read_dir().unwrap().count() > 0);
    let file = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path()).min().unwrap();
    let start = Run::ok(report(&file).arg("--format=json")).profile().json["start_ns"].as_f64().unwrap() / 1e9;
    let status =
        |from: f64| agent.get(&format!("/page/data?since=@{:.3}&until=@{:.3}", start + from, start + 2.5)).status;
    assert_eq!([status(-0.1), status(0.1)], [200, 404]);
}

#[test]
fn the_routes_join_files_and_memory_and_refuse_what_is_past_their_limits() {
    let (cgroup, folder) = (Cgroup::new("routes"), tempfile::tempdir().unwrap());
    let _busy = cgroup.spawn(&mut Command::new(workload("busy")));
    let mut agent = Agent::on(&cgroup, &["--interval=2s", "--output-dir", folder.path().to_str().unwrap()]);
    let since = now() + 1;
    wait_until("a file has been saved, and the next is open", || now() >= since + 2);
    let json = |path: String| serde_json::from_slice::<Value>(&agent.get(&path).body).unwrap();
    let asked = format!("since=@{since}&until=@{}", since + 2);
    let (data, chart) = (json(format!("/page/data?{asked}")), json(format!("/page/chart?{asked}")));

    let refusals = [
        ("data?since=2h", 400, "limit of 1h"),
        ("data?since=@0&until=@9999999999", 400, "limit of 1h"),
        ("data?since=1m&base-since=9h", 400, "limit of 1h"),
        ("chart?since=40d", 400, "limit of"),
        ("chart", 400, "give since"),
        ("data?since=1m&until=2m", 400, "ends before it begins"),
        ("data?until=1m", 400, "needs since"),
        ("data?since=%3Cscript%3E", 400, "expected a time"),
        ("data?%1b%3Cb%3E=1", 400, "no parameter"),
        ("data?since=50m&until=40m", 404, "nothing was recorded"),
    ];
    for (query, status, reason) in refusals {
        let answer = agent.get(&format!("/page/{query}"));
        assert!(
            answer.status == status && answer.text().contains(reason) && !answer.text().contains('\x1b'),
            "{query}: {}",
            answer.text()
        );
    }
    let huge = fs::File::create(folder.path().join("profile-20200101T000000.000Z.pb.gz")).unwrap();
    huge.set_len(129 << 20).unwrap();
    let answer = agent.get("/page/data?since=2020-01-01T00:00Z&until=2020-01-01T00:01Z");
    assert!(answer.status == 400 && answer.text().contains("the limit is 128 MiB"), "{}", answer.text());
    // Neither a file outside the window nor a damaged one keeps the rest from being shown.
    assert_eq!(json(format!("/page/data?{asked}"))["cgroups"], data["cgroups"]);
    fs::remove_file(folder.path().join("profile-20200101T000000.000Z.pb.gz")).unwrap();
    agent.stop();

    let saved = window(folder.path(), since, since + 2).total("cpu-clock");
    let in_chart = chart["tracks"][0]["values"][0].as_array().unwrap().iter().skip(1).step_by(2);
    assert_eq!([data["cgroups"][0]["values"][0].as_u64().unwrap(), in_chart.flat_map(Value::as_u64).sum()], [saved; 2]);
    assert_near(data["duration_ns"].as_u64().unwrap(), 2 * SECOND_NS, 0.0);
}
