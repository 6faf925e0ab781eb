//! Hardware weights, against the test PMU's own ledger.

use std::collections::BTreeMap;

use profiler_tests::{Cgroup, Live, Run, TestPmu, capture, perf_in, perf_report, read_perf_data, workload};

/// `perf_mem_data_src` for a hit in L1 and in RAM.
const L1: u64 = 1 << 33;
const RAM: u64 = 13 << 33;

#[test]
fn each_cgroup_gets_exactly_its_own_weights() {
    let pmu = TestPmu::reset();
    let parent = Cgroup::new("weights");
    let (near, far) = (parent.child("near"), parent.child("far"));
    let live = Live::start(["record", "-e", TestPmu::LOADS, "--weight", "-G", parent.path()]);
    Run::ok(near.command(workload("weights")).args([
        format!("fast:200:4:{L1}"),
        format!("slow:30:991:{RAM}"),
        format!("slow:20:992:{RAM}"),
    ]));
    Run::ok(far.command(workload("weights")).args([format!("fast:70:1023:{RAM}"), "slow:9:3000000000".into()]));
    let profile = live.stop();
    profile.assert_adds_up();
    for cgroup in [&near, &far] {
        let (delivered, histogram) = (pmu.delivered(cgroup), &profile.cgroup(cgroup.path())["histograms"]["weight"]);
        assert_eq!(histogram["count"], delivered.iter().map(|row| row.overflows).sum::<u64>());
        assert_eq!(histogram["sum"], delivered.iter().map(|row| row.overflows * row.weight).sum::<u64>());
        assert_eq!([&histogram["min"], &histogram["max"]], [delivered[0].weight, delivered.last().unwrap().weight]);
        // Each of these weights has a bucket to itself.
        let buckets = histogram["buckets"].as_array().unwrap();
        assert_eq!(buckets.len(), delivered.len());
        for (bucket, row) in buckets.iter().zip(&delivered) {
            assert!(
                (bucket["low"].as_u64()..=bucket["high"].as_u64()).contains(&Some(row.weight))
                    && bucket["count"] == row.overflows
            );
        }
    }
    let levels = profile.cgroup(near.path())["histograms"].as_object().unwrap();
    let counts: BTreeMap<_, _> =
        levels.iter().map(|(key, histogram)| (key.as_str(), histogram["count"].as_u64().unwrap())).collect();
    assert_eq!(counts, [("weight", 250), ("weight/L1", 200), ("weight/RAM", 50)].into());
}

#[test]
fn a_rare_slow_function_ranks_first() {
    TestPmu::reset();
    let profile = capture([
        "record",
        "-e",
        TestPmu::LOADS,
        "--weight",
        "--",
        &workload("weights"),
        "fast:990:10",
        "slow:10:8910",
    ]);
    assert_eq!(profile.leaf_shares("weight")[0], ("slow_loads", 0.9));
    assert!(
        profile.stderr.find("slow_loads").unwrap() < profile.stderr.find("fast_loads").unwrap(),
        "{}",
        profile.stderr
    );
}

#[test]
#[ignore = "it needs perf in the guest; `cargo xtask test --wide` runs it"]
fn weights_in_perfs_recording_are_those_of_perf_report() {
    let (_pmu, folder) = (TestPmu::reset(), tempfile::tempdir().unwrap());
    let record =
        ["record", "--no-bpf-event", "-o", "perf.data", "-e", TestPmu::LOADS, "-c", "1", "-W", "-d", "-g", "--"];
    Run::ok(perf_in(folder.path()).args(record).args([&workload("weights"), "fast:90:10", "slow:10:500"]));
    let (profile, perfs) = (read_perf_data(folder.path()), perf_report(folder.path(), "weight", "sym"));
    for (leaf, weight) in [("fast_loads", 900), ("slow_loads", 5000)] {
        assert_eq!([profile.sum("weight", |stack| stack.leaf() == leaf), perfs[0][leaf]], [weight; 2]);
    }
    assert_eq!(profile.json["cgroups"][0]["histograms"]["weight"]["max"], 500);
}

#[test]
fn mem_chooses_the_machines_own_event() {
    TestPmu::reset();
    let profile =
        capture(["latency", "mem", "--min-weight", "100", "--", &workload("weights"), "fast:90:10", "slow:10:500"]);
    profile.assert_adds_up();
    assert_eq!(profile.json["cgroups"][0]["histograms"]["mem"]["sum"], 5900);
    assert_eq!(["slow_loads", "fast_loads"].map(|leaf| profile.sum("mem", |stack| stack.leaf() == leaf)), [5000, 0]);
}

#[test]
fn an_event_without_weights_says_so() {
    TestPmu::reset().weights(false);
    let profile = capture(["record", "-e", TestPmu::LOADS, "--weight", "--", &workload("weights"), "fast:50:10"]);
    assert!(profile.notes().iter().any(|note| note.contains("gave no weights")));
    assert!(profile.stacks().all(|stack| stack.json["values"].get("weight").is_none()));
    assert_eq!(
        (&profile.json["samples"]["kept"], &profile.json["cgroups"][0]["histograms"]),
        (&50.into(), &serde_json::json!({}))
    );
}
