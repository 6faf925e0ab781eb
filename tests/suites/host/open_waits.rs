//! Waits that are under way as a capture begins. An emulated CPU is too slow to walk them all before they end.

use std::process::Command;

use profiler_tests::{Gated, Stack, capture, workload};

/// Each of them ends before the first drain.
#[test]
fn those_that_have_only_just_begun_get_their_stacks_too() {
    let process = Gated::start(&mut Command::new(workload("staggered_sleeps")));
    let profile = capture(["latency", "offcpu", "--stacks", "--duration=1", "-p", &process.pid()]);
    let napped =
        |chosen: &dyn Fn(&Stack) -> bool| profile.sum("offcpu", |stack| stack.comm == "napper" && chosen(stack));
    assert!(napped(&|stack| stack.has("nap")) > 300_000_000_000, "{}", profile.json["stacks"]);
    // One nap without its stack would be four times this.
    assert!(napped(&|stack| !stack.has("nap")) < 200_000_000, "{}", profile.json["stacks"]);
}
