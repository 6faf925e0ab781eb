//! `latency lock`: which waits count, and which release is blamed.

use std::process::{Command, Stdio};

use profiler_tests::waits::{capture_work, check_convoy, within};
use profiler_tests::{Cgroup, Gated, Guard, Live, Profile, assert_near, capture, in_guest, wait_until, workload};

use crate::waits::locks;

/// Captures a scene of `lock_kinds.c`. Gives how often its threads left a CPU too.
fn capture_kind(scene: &str, count: u64) -> (Profile, u64) {
    let mut command = Command::new(workload("lock_kinds"));
    let (profile, switches) = capture_work(command.args([scene, &count.to_string()]), &["latency", "lock"]);
    (profile, switches[0])
}

#[test]
fn a_convoy_is_blamed_on_its_slow_holder() {
    check_convoy(&mut locks("convoy", "50"), ["slow_holder", "quick_waiter", "bystander", "take_work"]);
}

/// Each capture begins and ends in the middle of some waits, and releases go on while it is taken in.
#[test]
fn both_totals_agree_in_short_captures_of_a_convoy() {
    let mut command = locks("convoy", "100000");
    let process = Guard::spawn(command.stdin(Stdio::null()).stdout(Stdio::null()));
    for _ in 0..if in_guest() { 2 } else { 6 } {
        let duration = if in_guest() { "--duration=3" } else { "--duration=1" };
        let profile = capture(["latency", "lock", duration, "-p", &process.id().to_string()]);
        eprintln!("lock-holder: {} of {} ns", profile.sum("lock-holder", |_| true), profile.sum("lock", |_| true));
        assert_near(profile.sum("lock-holder", |_| true), profile.sum("lock", |_| true), 2.0);
    }
}

/// One sweep meets the wait and has it walked. Only the next would know it for a lock's.
#[test]
fn a_wait_for_a_lock_that_only_one_sweep_meets_is_counted() {
    let (cgroup, mut process) = (Cgroup::new("held"), Gated::start(&mut locks("held", "200")));
    let live = Live::start(["latency", "lock", "-v", "-G", cgroup.path()]);
    let next_drain = || {
        let drains = || live.stderr().matches("drained ").count();
        let before = drains();
        wait_until("the next drain", || drains() > before);
    };
    next_drain();
    cgroup.add(process.0.id());
    next_drain();
    process.work();
    let profile = live.stop();
    let waited = profile.sum("lock", |stack| stack.comm == "latecomer");
    assert!(waited >= 200_000_000, "{}", profile.stderr);
    assert_near(profile.sum("lock-holder", |_| true), waited, 2.0);
    let lock = &profile.cgroup(cgroup.path())["histograms"]["lock"];
    assert!(lock["max"].as_u64() > Some(waited + 200_000_000), "{lock}");
}

#[test]
fn a_lock_of_the_kernel_has_its_waiter_and_its_holder() {
    let (profile, _) = capture_work(&mut locks("kernel", if in_guest() { "10" } else { "100" }), &["latency", "lock"]);
    let waited = profile.sum("lock", |stack| stack.has("mapper") && within("down_")(stack));
    let held = profile.sum("lock-holder", |stack| stack.has("populate") && within("_[k]")(stack));
    assert!(waited > 0 && held > waited / 2, "{held} for {waited}\n{}", profile.stderr);
}

#[test]
fn a_mutex_that_is_a_local_variable_counts_for_its_own_thread() {
    let (profile, _) = capture_kind("local", 20);
    let waits = profile.count(|stack| stack.value("lock") > 0 && stack.has("owner") && within("mutex_lock")(stack));
    // On a busy machine the holder may be done before the waiter has run.
    assert!(waits >= 10, "{waits}\n{}", profile.stderr);
    assert!(profile.share("lock-holder", |stack| stack.has("borrower")) > 0.9, "{}", profile.stderr);
}

#[test]
fn a_release_that_wakes_many_readers_takes_one_stack() {
    let (profile, _) = capture_kind("readers", 10);
    let releases = profile.count(|stack| stack.value("lock-holder") > 0 && stack.has("publish"));
    let waits = profile.count(|stack| stack.value("lock") > 0 && stack.has("reader"));
    assert!((1..=10).contains(&releases) && waits > 80, "{releases} for {waits}\n{}", profile.stderr);
    assert!(profile.share("lock-holder", |stack| stack.has("publish")) > 0.9, "{}", profile.stderr);
    assert_near(profile.sum("lock-holder", |_| true), profile.sum("lock", |_| true), 2.0);
}

#[test]
fn a_wait_that_times_out_leaves_both_totals_equal() {
    let (profile, _) = capture_kind("timeout", if in_guest() { 8 } else { 4 });
    let waited = profile.sum("lock", |_| true);
    assert!(waited > 1_000_000_000, "{}", profile.stderr);
    assert_near(profile.sum("lock-holder", |stack| stack.leaf() == "[no release]"), waited, 2.0);
}

/// The timer that ends a wait wakes its thread in the name of whichever it has interrupted.
#[test]
fn a_thread_that_wakes_another_futex_is_not_blamed_for_a_time_out() {
    let (profile, _) = capture_kind("nudge", 100);
    assert!(profile.sum("lock", |_| true) > 900_000_000, "{}", profile.stderr);
    assert_eq!(profile.sum("lock-holder", |stack| stack.has("nudger")), 0, "{}", profile.stderr);
}

#[test]
fn spinning_for_a_mutex_of_the_kernel_is_no_wait() {
    let (profile, switches) = capture_kind("spin", if in_guest() { 30_000 } else { 1_000_000 });
    let waits = profile.count(|stack| stack.value("lock") > 0);
    eprintln!("{waits} waits and {switches} switches");
    assert!(waits <= 2 * switches, "{waits} waits, but {switches} switches");
}
