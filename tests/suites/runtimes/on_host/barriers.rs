//! The barrier that a compiled Java method passes when it is first entered after a collection has begun.

use std::process::Command;

use profiler_tests::runtimes::{Runtime, each};
use profiler_tests::{Run, Stack};

use crate::java::has_true_callers;

#[test]
fn a_method_that_is_held_at_its_entry_barrier_keeps_its_callers() {
    // Many short collections, and many methods to enter.
    let flags = ["-XX:+UseZGC", "-XX:ZCollectionInterval=0.001", "-Xmx64m", "-XX:-Inline"];
    let has_them =
        |java: &Runtime| Run::ok(Command::new(&java.program).arg("--version")).stdout.as_str() >= "openjdk 17";
    for java in each("java").filter(has_them) {
        let profile = java.with(&flags).capture("busy", 4.0, &["record", "-F", "3999"]);
        let is_held = |stack: &Stack| stack.has("BarrierSetNMethod::nmethod_stub_entry_barrier");
        eprintln!("{} samples at a barrier", profile.count(is_held));
        assert!(profile.count(is_held) >= 20);
        profile.assert_among(is_held, 0.95, |stack| stack.is_whole_and_named());
        profile.assert_among(|it| is_held(it) && it.is_whole_and_named(), 1.0, |it| has_true_callers(&java, it));
    }
}
