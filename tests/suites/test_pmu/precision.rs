//! Precise levels and weak groups, on a PMU whose limits the test sets.

use profiler_tests::{Cgroup, Run, TestPmu, assert_near, capture, profiler, workload};

#[test]
fn p_settles_on_the_highest_level_and_stacks_still_come() {
    for highest in 0..=3 {
        TestPmu::reset().max_precise(highest);
        let profile =
            capture(["record", "-F", "499", "-e", "test_pmu/ticks/P", "--", &workload("instructions"), "200"]);
        assert_eq!(profile.event(TestPmu::TICKS)["precise_ip"], highest);
        let noted = profile.notes().iter().any(|note| note.contains("precise level"));
        assert_eq!(noted, highest < 3, "{:?}", profile.notes());
        let whole = profile.sum(TestPmu::TICKS, |stack| stack.leaf() == "count_down" && stack.has("main"));
        assert!(whole > 0, "level {highest}: {:?}", profile.leaf_shares(TestPmu::TICKS));
    }
}

#[test]
fn a_precise_event_has_kernel_frames_too() {
    TestPmu::reset();
    let profile = capture(["record", "-F", "999", "-e", "test_pmu/ticks/kpp", "--", &workload("occurrences"), "3000"]);
    assert!(profile.sum(TestPmu::TICKS, |stack| stack.has("main") && stack.leaf().ends_with("_[k]")) > 0);
}

#[test]
fn an_explicit_level_above_the_highest_is_an_error() {
    for highest in 0..3 {
        TestPmu::reset().max_precise(highest);
        let run = Run::exits(profiler().args(["record", "--dry-run", "-e", "test_pmu/ticks/ppp", "--", "true"]), 1);
        assert!(run.stderr.contains(&format!("the highest here is {highest}")), "{}", run.stderr);
    }
}

#[test]
fn the_members_of_a_split_group_are_scaled_in_a_cgroup_beside_software_events() {
    TestPmu::reset().counters(2);
    let cgroup = Cgroup::new("split");
    let _busy = cgroup.spawn(&mut std::process::Command::new(workload("busy")));
    let events = "task-clock,{ticks/name=one/,ticks/step=2,name=two/,ticks/step=3,name=three/}:W";
    let profile = capture(["stat", "-e", events, "-G", cgroup.path(), "--duration", "2s"]);
    assert!(profile.notes().iter().any(|note| note.contains("filtering them in eBPF")), "{:?}", profile.notes());
    for (key, step) in [("one", 1), ("two", 2), ("three", 3)] {
        assert_eq!(profile.event(key)["scaled"], true);
        assert_near(profile.total(key), step * profile.total("task-clock"), 10.0);
    }
}

#[test]
fn groups_that_fill_the_pmu_in_different_cgroups_do_not_take_turns() {
    TestPmu::reset().counters(1);
    let cgroups = [Cgroup::new("web"), Cgroup::new("db")];
    let _busy = cgroups.each_ref().map(|cgroup| cgroup.spawn(&mut std::process::Command::new(workload("busy"))));
    let names = format!("{},{}", cgroups[0].path(), cgroups[1].path());
    let profile = capture(["stat", "-e", "ticks/name=web/,ticks/name=db/", "-G", &names, "--duration", "500ms"]);
    for key in ["web", "db"] {
        assert!(profile.total(key) > 0 && profile.event(key)["scaled"] == false, "{:?}", profile.events());
    }
}

#[test]
fn events_that_take_turns_while_on_nested_cgroups_get_a_warning() {
    TestPmu::reset().counters(1);
    let outer = Cgroup::new("outer");
    let inner = outer.child("inner");
    let _busy = [0; 2].map(|_| inner.spawn(&mut std::process::Command::new(workload("busy"))));
    // Switches advance the cgroups' clocks. Without them one event might be given all the time, and none be scaled.
    let _waker = outer.spawn(std::process::Command::new("sh").args(["-c", "while :; do sleep 0.01; done"]));
    let names = format!("{},{}", outer.path(), inner.path());
    let profile = capture(["stat", "-e", "ticks/name=outer/,ticks/name=inner/", "-G", &names, "--duration", "2s"]);
    assert!(profile.notes().iter().any(|note| note.contains("may mistime; their estimates")), "{:?}", profile.notes());
}

#[test]
fn a_counter_that_has_the_pmu_to_itself_is_not_scaled_beside_software_events() {
    TestPmu::reset();
    let cgroup = Cgroup::new("mixed");
    let _busy = cgroup.spawn(std::process::Command::new("sh").args(["-c", "while :; do sleep 0.01; done"]));
    let profile = capture(["record", "-e", "cpu-clock,{ticks,cs}:S", "-G", cgroup.path(), "--duration", "1s"]);
    assert!(profile.total("ticks") > 0 && profile.event("ticks")["scaled"] == false, "{:?}", profile.events());
}
