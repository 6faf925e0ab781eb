//! What the tables say about profiles with known figures.

use unicode_width::UnicodeWidthStr;

use crate::formats::{Format, tests::text};
use crate::profile::{Container, Frame, Place, Profile, Status};

/// The table's lines, with single spaces between words.
fn lines(profile: &Profile) -> Vec<String> {
    let table = text(profile, Format::Table);
    assert!(table.lines().all(|line| line.width() <= 100), "{table}");
    table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

#[track_caller]
fn assert_in_order(profile: &Profile, expected: &[&str]) {
    let lines = lines(profile);
    let mut rest = lines.iter();
    for wanted in expected {
        assert!(rest.any(|line| line.starts_with(wanted)), "no `{wanted}` in its place in\n{}", lines.join("\n"));
    }
}

#[test]
fn counters_ratios_and_estimates() {
    let mut profile = Profile::with_events(&["cycles", "instructions"]);
    profile.add_row("/web", "main;walk;walk", 75, &[3000, 1500]);
    profile.add_row("/db", &format!("main;walk;{}", "語".repeat(90)), 25, &[1000, 2000]);
    let container = Container { name: Some("shop".into()), ..Container::default() };
    profile.cgroups.get_mut("/web").unwrap().container = Some(container);
    let cgroups =
        ["share cycles instructions IPC cgroup", "75.0% 3,000 1,500 0.50 shop (/web)", "25.0% 1,000 2,000 2.00 /db"];
    let functions =
        ["self total cycles ~instructions ~IPC function", "75.0% 100% 3,000 1,500 0.50 walk", "~ an estimate"];
    assert_in_order(&profile, &[cgroups, functions].concat());
}

#[test]
fn a_counter_that_never_ran_is_not_zero_and_makes_no_ratio() {
    let mut profile = Profile::with_events(&["cycles", "instructions"]);
    profile.events[1].status = Status::NotCounted;
    profile.add_row("/", "main", 1, &[5, 0]);
    assert_in_order(&profile, &["share cycles instructions cgroup", "100% 100% 5 not counted main"]);
}

#[test]
fn shares_of_what_is_missing() {
    let mut profile = Profile::with_events(&["cpu-clock"]);
    profile.add_row("/", "main", 50, &[50]);
    profile.add_row("/", "[truncated];deep", 20, &[20]);
    profile.add_row("/", Frame::TABLE_FULL, 20, &[20]);
    profile.add_row("/", Frame::UNSAMPLED, 0, &[99]);
    let mut nameless = profile.stacks.keys()[0].clone();
    nameless.frames = [profile.intern(Frame::new(Place::Kernel, Vec::new()))].into();
    profile.add_stack(nameless, 10, &[10]);
    profile.samples.kept -= 20;
    profile.samples.dropped.insert("table full".into(), 20);
    let shares = "100 samples: 20.0% dropped, 25.0% truncated, 12.5% unnamed";
    assert_in_order(&profile, &[shares, "note: 20 stacks dropped: table full"]);
}

#[test]
fn an_empty_profile_says_why() {
    let mut profile = Profile::with_events(&["cpu-clock"]);
    assert_in_order(&profile, &["0 samples: 0% dropped", "No samples: the target was idle"]);
    profile.add_row("/", Frame::UNSAMPLED, 0, &[99]);
    assert_in_order(&profile, &["No samples: the target ran for less than one sampling period"]);
}

#[test]
fn latency_is_worst_first_with_its_causes() {
    let mut profile = Profile::default();
    profile.add_histogram("/calm", "runq", [2000; 10]);
    profile.add_histogram("/victim", "runq", [vec![1000; 90], vec![4_000_000; 10]].concat());
    profile.add_histogram("/calm", "fn:/bin/app:work", [7]);
    profile.add_histogram("/calm", "mem", [5, 300]);
    profile.add_histogram("/calm", "mem/RAM", [300]);
    let victim = profile.cgroups.get_mut("/victim").unwrap();
    victim.waited_behind = [("/hog".into(), 3_000_000), ("/victim".into(), 1_000_000)].into();
    victim.throttled_ns = Some(25_000_000);
    let expected = [
        "fn:/bin/app:work: time in the function",
        "100 1.01 µs 1.01 µs 3.97 ms 4.00 ms 4.00 ms 40.1 ms /victim",
        "10 2.00 µs",
        "110 1.01 µs 2.02 µs 3.97 ms 4.00 ms 4.00 ms 40.1 ms all 2 together",
        "1 300 ns 300 ns 300 ns 300 ns 300 ns 300 ns RAM",
        "runq in /victim",
        "1.00 µs – 1.02 µs 90 90.0% ████",
        "2.10 ms – 4.00 ms 10 10.0% ████",
        "waited behind 75.0% 3.00 ms /hog",
        "25.0% 1.00 ms its own tasks",
        "throttled by its CPU limit for 25.0 ms",
    ];
    assert_in_order(&profile, &expected);
}

#[test]
fn waits_are_ranked_by_their_callers_in_user_code() {
    let mut profile = Profile::with_events(&["offcpu"]);
    profile.add_row("/", "start;main;flush;[app+0x10];fsync;sys_fsync_[k];schedule_[k]", 2, &[900]);
    profile.add_row("/", "kthread_[k];schedule_[k]", 30, &[100]);
    profile.add_histogram("/", "offcpu", [1]);
    profile.events.clear();
    assert_in_order(&profile, &["90.0% 900 2 fsync ← flush ← main", "10.0% 100 30 schedule_[k] ← kthread_[k]"]);
}

#[test]
fn a_neighbour_keeps_its_name_when_its_own_figures_go() {
    let mut profile = Profile::default();
    profile.add_histogram("/victim", "runq", [900]);
    profile.cgroups.get_mut("/victim").unwrap().waited_behind.insert("/3f3f".into(), 900);
    profile.cgroups.entry("/3f3f".into()).or_default().container =
        Some(Container { name: Some("backup".into()), ..Container::default() });
    profile.retain_cgroup("victim");
    assert_in_order(&profile, &["waited behind 100% 900 ns backup (/3f3f)"]);
}
