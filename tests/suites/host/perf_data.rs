//! Reading what `perf record` wrote, against `perf report`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use profiler_tests::{Profile, Run, perf_in, perf_report, profiler, read_perf_data, workload};
use tempfile::TempDir;

/// Runs a script under `perf record` with these flags, in a folder where `app` is a copy of the workload `busy`.
fn record(flags: &str, script: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(workload("busy"), folder.path().join("app")).unwrap();
    let mut perf = perf_in(folder.path());
    perf.args(["record", "--no-bpf-event", "-o", "perf.data"]).args(flags.split(' ')).args(["--", "sh", "-ec", script]);
    if flags.ends_with("-o -") {
        perf.stdout(fs::File::create(folder.path().join("perf.data")).unwrap());
    }
    Run::ok(&mut perf);
    folder
}

/// Checks each event's total by thread, and that of each function that both call the same.
#[track_caller]
fn read_like_perf(folder: &Path) -> Profile {
    let profile = read_perf_data(folder);
    let keys = profile.events().iter().filter(|event| event["total"] != 0).map(|event| event["key"].as_str().unwrap());
    let (keys, by_thread, by_function) =
        (Vec::from_iter(keys), perf_report(folder, "period", "comm"), perf_report(folder, "period", "sym"));
    assert!(!keys.is_empty() && keys.len() == by_thread.len(), "{keys:?}: {by_thread:?}");
    for ((key, by_thread), by_function) in keys.into_iter().zip(by_thread).zip(by_function) {
        let mut ours = BTreeMap::new();
        profile.stacks().for_each(|stack| *ours.entry(stack.comm.to_owned()).or_default() += stack.value(key));
        ours.retain(|_, value| *value > 0);
        assert_eq!((profile.total(key), &ours), (by_thread.values().sum(), &by_thread), "{key}");
        for (name, value) in
            by_function.iter().filter(|(name, _)| ["busy_loop", "read_zero_[k]"].contains(&name.as_str()))
        {
            assert_eq!(profile.sum(key, |stack| stack.leaf() == name), *value, "{key} in {name}");
        }
    }
    profile
}

const MIXED: &str = "./app 200 & dd if=/dev/zero of=/dev/null bs=64k count=30000 2> /dev/null; (./app 100); wait";

#[test]
fn totals_are_those_of_perf_report() {
    for flags in [
        "-e cpu-clock -F 997",
        "-e cpu-clock -F 997 -g",
        "-e cpu-clock:u,page-faults/period=1/ -c 1000000 -g -d -W --all-cgroups --sample-cpu",
        "-e {cpu-clock,page-faults} -F 997 -g -z",
        "-e cpu-clock -F 997 -g --buildid-mmap -k monotonic -I",
        "-e cpu-clock -F 997 -g -o -",
    ] {
        let profile = read_like_perf(record(flags, MIXED).path());
        let has_callers = flags.contains("-g");
        let is_busy = |stack: &profiler_tests::Stack| stack.has("busy_loop") && (stack.frames.len() > 1) == has_callers;
        assert!(profile.sum("cpu-clock", is_busy) > 150_000_000, "with {flags}");
        let from_user = profile.sum("cpu-clock", |it| it.has("vfs_read_[k]") && !it.frames[0].ends_with("_[k]")) > 0;
        assert_eq!(from_user, has_callers && !flags.contains(":u"), "with {flags}");
        let is_unchecked = profile.notes().iter().any(|note| note.contains("--buildid-mmap"));
        assert!(is_unchecked || !flags.ends_with("-z") && !flags.ends_with("-o -"), "with {flags}");
        assert!(!is_unchecked || has_callers && !flags.contains("--buildid-mmap"), "with {flags}");
        assert_eq!(profile.json["start_ns"] != 0, flags.contains("-k"));
        assert_eq!(profile.stacks().all(|stack| stack.cgroup.starts_with('/')), flags.contains("cgroups"));
    }
}

#[test]
fn a_group_that_is_read_at_its_leaders_samples_has_each_members_count() {
    let script = format!("exec {} 3000 12 0 < /dev/null", workload("paths"));
    let profile = read_like_perf(record("-e {page-faults,cpu-clock,minor-faults}:S -c 3 -g", &script).path());
    assert!((2990..=3010).contains(&profile.sum("minor-faults", |stack| stack.has("leaf"))));
    assert_eq!(profile.json["columns"][1]["estimate"], true);
}

#[test]
fn callers_that_only_perf_can_find_are_said_to_be_missing() {
    let profile = read_like_perf(record("-e cpu-clock -F 199 --call-graph dwarf,1024", "./app 200").path());
    assert!(profile.stacks().all(|stack| stack.frames[0] == "[truncated]"));
    assert!(profile.notes().iter().any(|note| note.contains("--call-graph dwarf")));
}

#[test]
fn samples_without_periods_or_times_have_their_cpu_time_and_no_duration() {
    let profile =
        read_perf_data(record("-e cpu-clock -F 1000 --no-period --no-timestamp --per-thread", "exec ./app 200").path());
    assert_eq!(profile.total("cpu-clock"), profile.count(|_| true) * 1_000_000);
    assert_eq!(profile.json["duration_ns"], 0);
}

#[test]
fn a_program_that_was_replaced_is_named_from_perfs_copy_or_not_at_all() {
    let folder = record("-e cpu-clock -F 997", "./app 200");
    fs::remove_file(folder.path().join("app")).unwrap();
    fs::copy(workload("paths"), folder.path().join("app")).unwrap();
    assert!(read_perf_data(folder.path()).share("cpu-clock", |stack| stack.leaf() == "busy_loop") > 0.5);
    fs::remove_dir_all(folder.path().join(".debug")).unwrap();
    let profile = read_perf_data(folder.path());
    assert!(profile.share("cpu-clock", |stack| stack.leaf().starts_with("[app+")) > 0.5);
    assert!(profile.notes().iter().any(|note| note.contains("/app") && note.contains("has changed")));
}

#[test]
fn diff_compares_two_and_damaged_ones_are_refused() {
    let [less, more] = ["./app 100", "./app 400"].map(|script| record("-e cpu-clock -F 997 -g", script));
    let [less_file, more_file] = [&less, &more].map(|folder| folder.path().join("perf.data"));
    assert!(Run::ok(profiler().arg("diff").args([&less_file, &more_file])).stdout.contains("busy_loop"));

    let whole = fs::read(&more_file).unwrap();
    let (mut unfinished, mut zeroed) = (whole.clone(), whole.clone());
    unfinished[48..56].fill(0);
    let data_at = u64::from_le_bytes(whole[40..48].try_into().unwrap()) as usize;
    zeroed[data_at + 1000..data_at + 3000].fill(0);
    let cut = [20, data_at + 1000, whole.len() / 2, whole.len() - 1].map(|length| (&whole[..length], "cut short"));
    for (bytes, said) in cut.into_iter().chain([(&unfinished[..], "has not finished"), (&zeroed[..], "damaged")]) {
        fs::write(&less_file, bytes).unwrap();
        let run = Run::exits(profiler().arg("report").arg(&less_file), 1);
        assert!(run.stderr.contains(said) && run.stdout.is_empty(), "{run:?}");
    }
}
