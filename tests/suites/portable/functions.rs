//! `latency fn:` on functions that end in every way.

use std::collections::BTreeSet;
use std::process::Command;

use profiler_tests::{Profile, Run, Stack, profiler, workload};

/// The finished and the unfinished calls in all cgroups.
pub fn calls(profile: &Profile, source: &str) -> [u64; 2] {
    let cgroups = profile.json["cgroups"].as_array().unwrap();
    ["count", "unfinished"].map(|name| cgroups.iter().filter_map(|it| it["histograms"][source][name].as_u64()).sum())
}

/// Times `function` in a workload that prints its true counts, and checks that the workload does not notice.
#[track_caller]
fn check(program: &str, function: &str, arguments: &[&str]) -> Profile {
    let (folder, source) = (tempfile::tempdir().unwrap(), format!("fn:{program}:{function}"));
    let (alone, file) = (Run::exits(Command::new(program).args(arguments), 7), folder.path().join("calls.json"));
    let timed = Run::exits(
        profiler().args(["latency", &source, "-g", "-o"]).arg(&file).args(["--", program]).args(arguments),
        7,
    );
    assert_eq!(timed.stdout, alone.stdout, "{function}");
    let (profile, truth) = (Profile::read(file), alone.stdout.split(' ').map(|number| number.parse().unwrap()));
    let truth: Vec<u64> = truth.take(2).collect();
    assert_eq!(calls(&profile, &source), truth[..], "{function}\n{}", timed.stderr);
    assert_eq!(timed.stderr.contains("unfinished"), truth[1] > 0, "{}", timed.stderr);
    profile.assert_adds_up();
    profile
}

fn check_way(way: &str) -> Profile {
    check(&workload("exits"), way, &[way])
}

#[test]
fn exceptions_and_long_jumps_leave_calls_unfinished_and_the_program_unharmed() {
    for way in ["throws", "catches", "long_jumps"] {
        check_way(way);
    }
}

#[test]
fn a_call_stays_open_while_other_coroutines_run() {
    check_way("yields");
}

#[track_caller]
fn assert_has_every_level(profile: &Profile) {
    let levels = |stack: Stack| stack.frames.iter().filter(|&&frame| frame == "recurses").count();
    let found = BTreeSet::from_iter(profile.stacks().filter(|stack| stack.has("main")).map(levels));
    let missing = Vec::from_iter((1..=1000).filter(|depth| !found.contains(depth)));
    assert!(
        missing.is_empty(),
        "{} levels are missing, from {}: {}",
        missing.len(),
        missing[0],
        profile.json["samples"]
    );
}

#[test]
fn every_level_of_a_deep_recursion_is_timed_and_has_its_callers() {
    assert_has_every_level(&check_way("recurses"));
}

#[test]
fn a_deep_recursion_fits_the_ring_while_the_profiler_stands_still() {
    let (program, folder) = (workload("exits"), tempfile::tempdir().unwrap());
    let (source, file) = (format!("fn:{program}:recurses"), folder.path().join("calls.json"));
    Run::exits(profiler().args(["latency", &source, "-g", "-o"]).arg(&file).args([&program, "recurses", "alone"]), 7);
    assert_has_every_level(&Profile::read(file));
}

#[test]
fn jumps_to_other_functions_end_a_call_and_jumps_within_it_do_not() {
    for way in ["tail_calls", "branches"] {
        let profile = check_way(way);
        assert!(profile.notes().iter().any(|note| note.contains("jumping to another")), "{:?}", profile.notes());
        profile.assert_share(1.0, |stack| stack.frames.ends_with(&["main", "call_once", way]));
    }
}

#[test]
fn a_go_function_is_timed_while_its_stack_grows() {
    check(&workload("growing_stack"), "main.descend", &[]);
}
