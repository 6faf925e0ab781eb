//! Checks of wall time and of locks that are the same in every language.

use std::process::Command;
use std::time::Duration;

use crate::{Gated, Live, Profile, Run, Stack, assert_near, in_guest, profiler};

/// Captures the work of a gated `command`, and gives the numbers that it prints too.
#[track_caller]
pub fn capture_work(command: &mut Command, args: &[&str]) -> (Profile, Vec<u64>) {
    let mut process = Gated::start(command);
    let live = start_on(&process, args);
    let numbers = process.work();
    let profile = live.stop();
    profile.assert_adds_up();
    (profile, numbers)
}

#[track_caller]
pub fn start_on(process: &Gated, args: &[&str]) -> Live {
    let live = Live::start([args, &["-p", &process.pid()]].concat());
    live.wait_for_tables();
    live
}

#[track_caller]
pub fn threads_of(process: &Gated) -> Profile {
    Run::ok(profiler().args(["threads", "--format=json", "-p", &process.pid()])).profile()
}

/// Accepts the stacks that have a frame whose name contains `part`.
pub fn within(part: &str) -> impl Fn(&Stack) -> bool {
    move |stack| stack.frames.iter().any(|frame| frame.contains(part))
}

/// Checks a convoy. The functions are those of the slow holder, of the quick waiters, of the thread that sleeps without the
/// lock, and of the one that waits for work.
#[track_caller]
pub fn check_convoy(command: &mut Command, [holder, waiter, bystander, worker]: [&str; 4]) {
    let (profile, _) = capture_work(command, &["latency", "lock"]);
    let (held, waited) = (profile.share("lock-holder", within(holder)), profile.share("lock", within(waiter)));
    eprintln!("{:.1}% of lock-holder is on {holder}", 100.0 * held);
    assert!(held > 0.9 && waited > 0.9, "{held} and {waited}\n{}", profile.stderr);
    assert_near(profile.sum("lock-holder", |_| true), profile.sum("lock", |_| true), 2.0);
    // A JVM takes locks of its own on the way to sleep, for microseconds.
    assert!(profile.share("lock-holder", |stack| within(bystander)(stack) && within("leep")(stack)) < 0.001);
    // These two share the lock of a queue, and may meet there for a moment.
    for key in ["lock", "lock-holder"] {
        let of_others = profile.share(key, |stack| within(bystander)(stack) || within(worker)(stack));
        assert!(of_others < 0.01, "{of_others} of {key}\n{}", profile.stderr);
    }
}

/// Checks that two threads, which are stuck in these `functions` already, wait there for all of a capture. Gives that, and
/// the list of threads after it.
#[track_caller]
pub fn check_deadlock(process: &Gated, functions: [&str; 2]) -> (Profile, Profile) {
    let live = start_on(process, &["record", "--wall", "--latency", "offcpu,lock,syscall:futex"]);
    // An emulated CPU takes seconds to load the program that walks sleeping threads.
    std::thread::sleep(Duration::from_secs(if in_guest() { 8 } else { 3 }));
    let profile = live.stop();
    profile.assert_adds_up();
    let (duration, threads) = (profile.json["duration_ns"].as_u64().expect("a duration"), threads_of(process));
    for function in functions {
        let is_there = |stack: &Stack| within(function)(stack) && !stack.has("[truncated]");
        for key in ["wall", "offcpu", "lock", "syscall:futex"] {
            let stackless = profile.sum(key, |stack| stack.has("[no stack]") || stack.has("[unsampled]"));
            let truncated = profile.sum(key, |stack| stack.has("[truncated]"));
            let there = profile.sum(key, is_there);
            eprintln!(
                "{key} in {function}: {there} of {duration} ns; {stackless} with no stack, {truncated} truncated"
            );
            assert_near(there, duration, 1.0);
        }
        let listed: Vec<_> = threads.stacks().filter(is_there).collect();
        assert!(matches!(&listed[..], [only] if only.leaf() == "[blocked]"), "{}", threads.json["stacks"]);
    }
    let lock = &profile.json["cgroups"][0]["histograms"]["lock"];
    assert!(lock["open"] == 2, "{lock}");
    assert_near(profile.sum("lock-holder", |stack| stack.leaf() == "[no release]"), 2 * duration, 5.0);
    (profile, threads)
}
