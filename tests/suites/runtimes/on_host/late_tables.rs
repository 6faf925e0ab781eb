//! A thread that is asleep gets its whole stack, also when its unwind tables take longer than a capture waits for them.

use std::process::Command;
use std::thread;
use std::time::Duration;

use profiler_tests::runtimes::debians;
use profiler_tests::waits::{threads_of, within};
use profiler_tests::{Agent, Cgroup, Gated, Live, Run, Stack, assert_near, wait_until, workload};

/// The id of the child that builds tables for a profiler that this process has started, while there is one.
fn builder() -> Option<String> {
    let children = |parents: &str, name| Run::of(Command::new("pgrep").args(["-d,", "-P", parents, name])).stdout;
    let id = children(children(&std::process::id().to_string(), "profiler").trim(), "profiler-unwind");
    Some(id.trim().to_owned()).filter(|id| !id.is_empty())
}

/// Stops that child as soon as there is one, and gives its id. It still ends with its profiler.
fn stop_builder() -> Option<String> {
    let mut id = None;
    wait_until("the child has started", || {
        id = builder();
        id.is_some()
    });
    Run::ok(Command::new("kill").arg("-STOP").args(&id));
    id
}

fn hold_up_tables(seconds: u64) {
    let id = stop_builder();
    thread::sleep(Duration::from_secs(seconds));
    Run::ok(Command::new("kill").arg("-CONT").args(&id));
}

/// It goes on some seconds after a capture would have stopped waiting for it.
fn hold_up_first_tables() {
    hold_up_tables(16);
}

fn is_at_gate(stack: &Stack) -> bool {
    stack.is_whole_and_named() && within("scenes.js")(stack)
}

/// Node's table is so large that the child is still at work when it is stopped.
#[test]
fn a_capture_gives_it_all_of_its_time() {
    let process = debians("node").start("split", 0.0);
    let live = thread::scope(|scope| {
        scope.spawn(hold_up_first_tables);
        Live::start(["record", "--wall", "-p", &process.pid()])
    });
    live.wait_for_tables();
    let profile = live.stop();
    assert!(profile.notes().iter().any(|note| note.contains("before all unwind tables")), "{}", profile.stderr);
    assert_near(profile.sum("wall", is_at_gate), profile.json["duration_ns"].as_u64().unwrap(), 1.0);
}

#[test]
#[ignore = "it waits for a quarter of a minute; `cargo xtask test --wide` runs it"]
fn a_deadlock_counts_in_a_capture_that_ends_before_they_come() {
    let slow = debians("node").start("split", 0.0);
    let stuck = Gated::start(Command::new(workload("locks")).args(["deadlock", "1"]));
    let profile = thread::scope(|scope| {
        scope.spawn(stop_builder);
        Live::start(["latency", "lock", "--duration=1", "-p", &format!("{},{}", slow.pid(), stuck.pid())]).wait()
    });
    assert!(profile.notes().iter().any(|note| note.contains("before all unwind tables")), "{}", profile.stderr);
    for thread in ["reserve", "refund"] {
        let waited = profile.sum("lock", |stack| stack.comm == thread);
        assert_near(waited, profile.json["duration_ns"].as_u64().unwrap(), 5.0);
    }
}

#[test]
#[ignore = "it waits for a quarter of a minute; `cargo xtask test --wide` runs it"]
fn threads_waits_for_them() {
    let process = debians("node").start("split", 0.0);
    let threads = thread::scope(|scope| {
        scope.spawn(hold_up_first_tables);
        threads_of(&process)
    });
    assert!(threads.stderr.contains("waiting for the unwind tables"), "{}", threads.stderr);
    assert_eq!(threads.count(is_at_gate), 1, "{}", threads.json["stacks"]);
}

#[test]
#[ignore = "it waits for a quarter of a minute; `cargo xtask test --wide` runs it"]
fn so_does_an_agent_for_a_process_that_comes_later() {
    let (cgroup, process) = (Cgroup::new("late-tables"), debians("node").start("split", 0.0));
    let agent = Agent::on(&cgroup, &["--wall", "--interval=1s"]);
    wait_until("the first child has ended", || builder().is_none());
    cgroup.add(process.0.id());
    hold_up_tables(10);
    wait_until("the thread has its whole stack", || agent.profile("seconds=1").sum("wall", is_at_gate) > 0);
}
