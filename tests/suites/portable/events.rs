//! Each kind of event as a counter, a sampler and a member; `stat`'s layouts; `list` and `doctor`.

use profiler_tests::{Cgroup, Guard, Run, assert_near, capture, profiler, workload};

const CALL: &str = "syscalls:sys_enter_getppid";
const STORE: &str = "mem:0x10000000/8:w";

#[test]
fn tracepoints_and_breakpoints_count_exactly() {
    let profile = capture(["stat", "-e", &format!("{CALL},{STORE}:u,faults"), "--", &workload("occurrences"), "3000"]);
    assert_eq!((profile.total(CALL), profile.total(STORE)), (3000, 3000));
    assert!((3000..3300).contains(&profile.total("faults")), "{}", profile.total("faults"));
    profile.assert_counters_add_up();
}

#[test]
fn tracepoints_and_breakpoints_sample_every_hit() {
    let profile = capture(["record", "-e", &format!("{CALL},{STORE}:u"), "--", &workload("occurrences"), "500"]);
    assert_eq!(profile.sum(CALL, |stack| stack.has("main")), 500, "{:?}", profile.leaf_shares(CALL));
    assert_eq!(profile.sum(STORE, |stack| stack.leaf() == "store_watched"), 500, "{:?}", profile.leaf_shares(STORE));
    assert_eq!(profile.json["samples"]["seen"], 1000);
    profile.assert_adds_up();
}

#[test]
fn a_period_thins_the_samples_but_not_the_total() {
    for (event, key) in [(format!("{CALL}/period=10/"), CALL), (format!("{STORE}/period=10/u"), STORE)] {
        let profile = capture(["record", "-e", &event, "--", &workload("occurrences"), "5000"]);
        assert_near(profile.json["samples"]["seen"].as_u64().unwrap(), 500, 5.0);
        assert_near(profile.total(key), 5000, 5.0);
        profile.assert_adds_up();
    }
}

#[test]
fn tracepoints_and_breakpoints_are_read_as_members_and_read_members() {
    let groups = [
        format!("{{cpu-clock,{CALL},{STORE}:u}}:S"),
        format!("{{{CALL},{STORE}:u}}:S"),
        format!("{{{STORE}:u,{CALL}}}:S"),
    ];
    for group in groups {
        let profile = capture(["record", "-e", &group, "--", &workload("occurrences"), "1000"]);
        assert_eq!((profile.total(CALL), profile.total(STORE)), (1000, 1000), "{group}");
        profile.assert_adds_up();
    }
}

#[test]
fn one_cgroup_name_covers_every_event_wherever_it_stands() {
    let (web, other) = (Cgroup::new("web"), Cgroup::new("other"));
    let occurrences = workload("occurrences");
    let _noise = Guard::spawn(other.command("sh").args(["-c", &format!("while :; do {occurrences} 100; done")]));
    let script = format!("echo $$ > {}/cgroup.procs; exec {occurrences} 2000", web.dir().display());
    let (events, scope) = (["-e", CALL, "-e", &format!("{STORE}:u")], ["-G", web.path()]);
    for flags in [[&events[..], &scope].concat(), [&scope[..], &events].concat()] {
        let profile = capture([&["stat"], &flags[..], &["--", "sh", "-c", &script]].concat());
        assert_eq!((profile.total(CALL), profile.total(STORE)), (2000, 2000));
        assert!(profile.events().iter().all(|event| event["cgroup"] == web.path()), "{:?}", profile.events());
    }
}

#[test]
fn stat_prints_perfs_table_and_csv() {
    let stat = |flags: &[&str]| {
        let events = format!("task-clock,{CALL},software/config=999/");
        Run::ok(profiler().args(["stat", "-e", &events]).args(flags).args(["--", &workload("occurrences"), "1234"]))
            .stderr
    };
    let table = stat(&[]);
    for part in ["Performance counter stats for", "CPUs utilized", "1,234", "<not supported>", "seconds time elapsed"] {
        assert!(table.contains(part), "{part} in {table}");
    }
    let csv = stat(&["-x", ";"]);
    let fields: Vec<_> = csv.lines().find(|line| line.contains(CALL)).unwrap().split(';').collect();
    assert_eq!((fields.len(), &fields[..3], fields[4]), (7, &["1234", "", CALL][..], "100.00"));

    let intervals = stat(&["-x", ";", "-I", "10"]);
    let counts = intervals.lines().filter(|line| line.contains(CALL)).map(|line| line.split(';').nth(1).unwrap());
    assert_eq!(counts.map(|count| count.parse::<u64>().unwrap()).sum::<u64>(), 1234, "{intervals}");
}

#[test]
fn a_wrong_event_is_wrong_usage_and_is_pointed_at() {
    let run = Run::exits(profiler().args(["stat", "-e", "cs,page-fualts", "--", "true"]), 2);
    assert!(run.stderr.ends_with("`page-faults`? (column 4)\n  cs,page-fualts\n     ^\n"), "{}", run.stderr);
}

#[test]
fn list_finds_tracepoints_without_mounting_anything() {
    let tracefs_mounts = || std::fs::read_to_string("/proc/self/mounts").unwrap().matches(" tracefs ").count();
    let before = tracefs_mounts();
    let listed = Run::ok(profiler().args(["list", "SCHED:*_switch", "--format", "json"])).profile();
    assert_eq!(listed.events().len(), 1);
    assert_eq!(listed.events()[0]["name"], "sched:sched_switch");
    assert_eq!(tracefs_mounts(), before);
    assert!(Run::ok(profiler().args(["list", "sw"])).stdout.contains("page-faults or faults"));
    assert!(Run::exits(profiler().args(["list", "no-such-thing"]), 1).stderr.contains("no event matches"));
}

#[test]
fn doctor_passes_here_and_gives_a_fix_for_each_warning() {
    let report = Run::ok(profiler().args(["doctor", "--format", "json"])).profile();
    let checks = report.json["checks"].as_array().unwrap();
    assert!(checks.iter().all(|check| (check["status"] == "ok") == check["fix"].is_null()), "{checks:?}");
    let cgroups = checks.iter().find(|check| check["name"] == "cgroups").unwrap();
    let version = if Cgroup::is_v1() { 1 } else { 2 };
    assert_eq!(cgroups["detail"], format!("v{version} at {}", Cgroup::mount().display()));
}
