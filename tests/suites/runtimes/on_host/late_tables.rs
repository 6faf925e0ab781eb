//! A thread that is asleep gets its whole stack, also when its unwind tables take longer than a capture waits for them.

use std::process::Command;
use std::thread;
use std::time::Duration;

use profiler_tests::runtimes::debians;
use profiler_tests::waits::{threads_of, within};
use profiler_tests::{Live, Run, Stack, assert_near, wait_until};

/// Stops the child that builds the tables of the next profiler that this process starts. It goes on some seconds after a capture
/// would have stopped waiting for it.
fn hold_up_tables() {
    let children = |parents: &str, name| Run::of(Command::new("pgrep").args(["-d,", "-P", parents, name])).stdout;
    let mut builder = String::new();
    wait_until("the child has started", || {
        builder = children(children(&std::process::id().to_string(), "profiler").trim(), "profiler-unwind");
        !builder.trim().is_empty()
    });
    Run::ok(Command::new("kill").args(["-STOP", builder.trim()]));
    thread::sleep(Duration::from_secs(16));
    Run::ok(Command::new("kill").args(["-CONT", builder.trim()]));
}

fn is_at_gate(stack: &Stack) -> bool {
    stack.is_whole_and_named() && within("scenes.js")(stack)
}

/// Node's table is so large that the child is still at work when it is stopped.
#[test]
fn a_capture_gives_it_all_of_its_time() {
    let process = debians("node").start("split", 0.0);
    let live = thread::scope(|scope| {
        scope.spawn(hold_up_tables);
        Live::start(["record", "--wall", "-p", &process.pid()])
    });
    live.wait_for_tables();
    let profile = live.stop();
    assert!(profile.notes().iter().any(|note| note.contains("before all unwind tables")), "{}", profile.stderr);
    assert_near(profile.sum("wall", is_at_gate), profile.json["duration_ns"].as_u64().unwrap(), 1.0);
}

#[test]
#[ignore = "it waits for a quarter of a minute; `cargo xtask test --wide` runs it"]
fn threads_waits_for_them() {
    let process = debians("node").start("split", 0.0);
    let threads = thread::scope(|scope| {
        scope.spawn(hold_up_tables);
        threads_of(&process)
    });
    assert!(threads.stderr.contains("waiting for the unwind tables"), "{}", threads.stderr);
    assert_eq!(threads.count(is_at_gate), 1, "{}", threads.json["stacks"]);
}
