//! Groups on a PMU with one cycle counter and six general ones, where a cycle is one instruction.

use std::process::Command;

use profiler_tests::{Profile, Run, assert_near, capture, profiler, profiler_path, workload};

const MILLION: u64 = 1_000_000;

/// `cycles` and as many `instructions` as make `size` events.
fn group(size: usize, modifiers: &str) -> String {
    format!("{{cycles{}}}:{modifiers}", ",instructions".repeat(size - 1))
}

/// Checks that the group was split, and that each event still gives the 400 million that the workload ran.
#[track_caller]
fn assert_split_and_scaled(profile: &Profile, size: usize) {
    let events = profile.events();
    assert_eq!(events.len(), size);
    assert!(events.windows(2).all(|pair| pair[0]["group"] != pair[1]["group"]), "{events:?}");
    assert!(profile.notes().iter().any(|note| note.contains("was split")), "{:?}", profile.notes());
    assert!(events.iter().any(|event| event["scaled"] == true), "{events:?}");
    for event in events {
        assert_eq!(event["status"], "counted");
        assert_near(event["total"].as_u64().unwrap(), 400 * MILLION, 5.0);
    }
}

#[test]
fn leader_sampling_gives_each_child_its_own_instructions() {
    let profile =
        capture(["record", "-e", "{cycles,instructions}:uS", "--", &workload("instructions"), "30", "60", "120"]);
    for millions in [30, 60, 120] {
        let own = profile.sum("instructions", |stack| stack.comm == millions.to_string());
        assert_near(own, millions * MILLION, 1.0);
    }
    profile.assert_adds_up();
}

#[test]
fn nine_events_do_not_fit_and_the_error_says_which() {
    for subcommand in ["stat", "record"] {
        let run = Run::exits(profiler().args([subcommand, "--dry-run", "-e", &group(9, "u"), "--", "true"]), 1);
        assert!(run.stderr.contains("instructions (event 8 of 9) does not fit"), "{}", run.stderr);
        assert!(run.stderr.contains(":W"), "{}", run.stderr);
    }
}

#[test]
fn nine_weak_events_all_count_in_stat() {
    assert_split_and_scaled(&capture(["stat", "-e", &group(9, "uW"), "--", &workload("instructions"), "400"]), 9);
}

#[test]
fn nine_weak_events_all_reach_the_stacks_in_record() {
    for modifiers in ["uSW", "uW"] {
        let profile =
            capture(["record", "-F", "999", "-e", &group(9, modifiers), "--", &workload("instructions"), "400"]);
        assert_split_and_scaled(&profile, 9);
        for event in profile.events() {
            let key = event["key"].as_str().unwrap();
            assert!(profile.share(key, |stack| stack.leaf() == "count_down") > 0.9, "{key} with :{modifiers}");
        }
        profile.assert_adds_up();
    }
}

#[test]
fn a_weak_group_that_fits_stays_whole() {
    let profile = capture(["stat", "-e", &group(7, "uW"), "--", &workload("instructions"), "50"]);
    assert!(profile.events().iter().all(|event| event["group"] == 0 && event["scaled"] == false));
    assert_near(profile.total("instructions#6"), 50 * MILLION, 1.0);
}

#[test]
fn a_group_that_a_pinned_counter_keeps_off_the_pmu_is_split_if_weak() {
    let beside_pinned = |modifiers| {
        let mut command = Command::new(workload("hold_counter"));
        command.arg(profiler_path()).args(["stat", "-o", "-", "--format", "json", "-e", &group(7, modifiers)]);
        Run::ok(command.args(["--", &workload("instructions"), "400"])).profile()
    };
    assert_split_and_scaled(&beside_pinned("uW"), 7);

    let strong = beside_pinned("u");
    assert!(strong.events().iter().all(|event| event["status"] == "not counted"), "{:?}", strong.events());
    assert!(strong.notes().iter().any(|note| note.contains(":W")), "{:?}", strong.notes());
}

#[test]
fn doctor_and_list_find_the_pmu() {
    let report = Run::ok(profiler().args(["doctor", "--format", "json"])).profile();
    let checks = report.json["checks"].as_array().unwrap();
    assert_eq!(checks.iter().find(|check| check["name"] == "pmu").unwrap()["status"], "ok");
    let listed = Run::ok(profiler().args(["list", "hardware"])).stdout;
    assert!(listed.contains("instructions") && !listed.contains("ref-cycles"), "{listed}");
}
