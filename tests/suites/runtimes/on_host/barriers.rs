//! The barrier that a compiled Java method passes when it is first entered after a collection has begun.

use profiler_tests::Stack;

use crate::java::{each_since, has_true_callers};

#[test]
fn a_method_that_is_held_at_its_entry_barrier_keeps_its_callers() {
    // Many short collections, and many methods to enter.
    let flags = ["-XX:+UseZGC", "-XX:ZCollectionInterval=0.001", "-Xmx64m", "-XX:-Inline"];
    for java in each_since(17) {
        let profile = java.with(&flags).capture("busy", 4.0, &["record", "-F", "3999"]);
        let is_held = |stack: &Stack| stack.has("BarrierSetNMethod::nmethod_stub_entry_barrier");
        eprintln!("{} samples at a barrier", profile.count(is_held));
        assert!(profile.count(is_held) >= 20);
        profile.assert_among(is_held, 0.95, |stack| stack.is_whole_and_named());
        profile.assert_among(|it| is_held(it) && it.is_whole_and_named(), 1.0, |it| has_true_callers(&java, it));
    }
}
