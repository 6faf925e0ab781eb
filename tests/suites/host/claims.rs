//! What reports say about a capture must be true of that capture.

use std::path::Path;
use std::process::Command;

use profiler_tests::{Cgroup, Gated, Guard, Live, Run, profiler, wait_until, workload};

use crate::browser::Browser;

/// Runs the profiler in `folder`, where it must succeed.
#[track_caller]
fn run(folder: &impl AsRef<Path>, arguments: &[&str]) -> Run {
    Run::ok(profiler().current_dir(folder).args(arguments))
}

#[test]
fn a_saved_profile_knows_its_min_weight_and_the_page_says_so_of_the_tail() {
    let folder = tempfile::tempdir().unwrap();
    // Of a hundred sleeps, the five slow ones take 60 ms.
    run(&folder, &["latency", "syscall:nanosleep", "--min-weight", "50ms", "--", &workload("sleeps")]);
    assert_eq!(run(&folder, &["report", "--format=json"]).profile().json["columns"][0]["min_weight"], 50_000_000);
    assert!(run(&folder, &["report"]).stdout.contains("has stacks only from 50.0 ms up"));
    run(&folder, &["report", "-o", "page.html"]);
    let mut page = Browser::open(&folder.path().join("page.html"));
    page.click(".card .action");
    assert!(page.text("#filters").contains("≥ 50.0 ms") && page.text(".card .warn").contains("only part of this tail"));
    page.assert_quiet();
}

#[test]
fn after_a_filter_the_count_of_samples_is_of_what_is_left() {
    let (folder, top) = (tempfile::tempdir().unwrap(), Cgroup::new("filter"));
    let (slow, quick) = (top.child("slow"), top.child("quick"));
    let mut sleeper = Gated::start(&mut slow.command(workload("sleeps")));
    let mut writer = Gated::start(quick.command(workload("ping_pong")).arg("500"));
    let file = folder.path().join("profile.pb.gz");
    let live = Live::start(["latency", "syscall", "--min-weight=50ms", "-G", top.path(), "-o", file.to_str().unwrap()]);
    writer.work();
    sleeper.work();
    let whole = live.stop();
    for cgroup in [&slow, &quick] {
        let part = run(&folder, &["report", "-G", cgroup.path(), "--format=json"]).profile();
        assert_eq!(part.json["samples"]["seen"], whole.cgroup(cgroup.path())["histograms"]["syscall"]["count"]);
    }
    let tail = run(&folder, &["report", "--min-weight=40ms", "--format=json"]).profile();
    assert_eq!(tail.json["samples"]["seen"], tail.stacks().map(|stack| stack.samples).sum::<u64>());
}

#[test]
fn a_process_has_its_own_name_and_not_its_busiest_threads() {
    let folder = tempfile::tempdir().unwrap();
    run(&folder, &["record", "--", "sh", "-c", "exec $0", &workload("named_threads")]);
    let table = run(&folder, &["report", "--by", "process"]).stdout;
    assert!(table.contains(" named_threads (") && !table.contains("working"), "{table}");
    let folded = run(&folder, &["report", "--by", "process", "--format=folded"]).stdout;
    assert!(folded.lines().all(|line| line.starts_with("named_threads-")), "{folded}");
}

#[test]
fn other_processes_of_a_cgroup_are_not_called_the_targets_own() {
    let (folder, cgroup) = (tempfile::tempdir().unwrap(), Cgroup::new("shared"));
    let pair = [0; 2].map(|_| cgroup.spawn(Command::new("taskset").args(["1", &workload("busy")])));
    let by_pid = run(&folder, &["latency", "runq", "--duration=500ms", "-p", &pair[0].id().to_string()]).stderr;
    assert!(by_pid.contains("tasks of the same cgroup") && !by_pid.contains("its own"), "{by_pid}");
    assert!(run(&folder, &["report"]).stdout.contains("tasks of the same cgroup"));
    assert!(
        run(&folder, &["latency", "runq", "--duration=500ms", "-G", cgroup.path()]).stderr.contains("its own tasks")
    );
}

#[test]
fn a_target_that_has_exited_is_not_called_idle() {
    let (folder, empty) = (tempfile::tempdir().unwrap(), Cgroup::new("empty"));
    let (ended, asleep) = (Guard::spawn(&mut Command::new("true")), Gated::start(&mut Command::new(workload("timed"))));
    let stat = format!("/proc/{}/stat", ended.id());
    wait_until("it has exited", || std::fs::read_to_string(&stat).unwrap().contains(") Z "));
    for target in [["-p", &ended.id().to_string()], ["-G", empty.path()]] {
        let said = run(&folder, &[&["record", "--duration=200ms"], &target[..]].concat()).stderr;
        assert!(said.contains("has exited") && !said.contains("idle"), "{said}");
        assert!(run(&folder, &["report"]).stdout.contains("has exited"));
    }
    assert!(run(&folder, &["record", "--duration=200ms", "-p", &asleep.pid()]).stderr.contains("was idle"));
    let brief = run(&folder, &["record", "-c", "10000000000", "true"]).stderr;
    assert!(brief.contains("too brief") && !brief.contains("has no process"), "{brief}");
}

#[test]
fn a_file_whose_ending_names_no_format_gets_a_note() {
    let folder = tempfile::tempdir().unwrap();
    assert!(
        run(&folder, &["record", "-o", "out.xyz", "true"])
            .stderr
            .contains("out.xyz has no ending that names a format, so it is written as pprof")
    );
    assert!(run(&folder, &["report", "out.xyz", "-o", "out.png"]).stderr.contains("written as table"));
    assert_eq!(run(&folder, &["report", "out.xyz", "-o", "out.png", "--format=svg"]).stderr, "");
}

#[test]
fn a_filter_changes_nothing_of_what_it_keeps() {
    let folder = tempfile::tempdir().unwrap();
    let script = format!("{} </dev/null; true", workload("sleeps"));
    run(&folder, &["latency", "offcpu", "--stacks", "--", "sh", "-c", &script]);
    run(&folder, &["report", "--ignore", "absent_function", "-o", "same.pb.gz"]);
    let diff = |new| {
        let json = run(&folder, &["diff", "profile.pb.gz", new, "--format=json"]).stdout;
        let functions = serde_json::from_str::<serde_json::Value>(&json).unwrap()["functions"].take();
        assert!(functions.to_string().contains("nanosleep"), "{json}");
        functions
    };
    assert_eq!(diff("same.pb.gz"), diff("profile.pb.gz"));

    // The shell waits for its child, which is idling.
    let kept = |filter| run(&folder, &["report", filter, "[idle]", "--format=folded"]).stdout;
    assert!(kept("--focus").starts_with("[idle] ") && kept("--focus").lines().count() == 1, "{}", kept("--focus"));
    assert!(kept("--ignore").contains("nanosleep") && !kept("--ignore").contains("wait4"), "{}", kept("--ignore"));
}
