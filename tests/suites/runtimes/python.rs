//! What only Python has.

use profiler_tests::Stack;
use profiler_tests::runtimes::each;

use crate::alike::assert_plays;

#[test]
fn generators_coroutines_and_comprehensions_appear() {
    for python in each("python") {
        let functions =
            ["suspended.<locals>.<lambda>", "root_task", "leaf_task", "leaf_task.<locals>.<genexpr>", "produce"];
        assert_plays(&python, &python.record("suspended", 0.7), &functions);
    }
}

#[test]
fn a_generator_that_catches_a_thrown_exception_has_its_callers() {
    for python in each("python") {
        let profile = python.record("thrown", 0.5);
        if python.program.to_string_lossy().contains("python-3.9") {
            // There the generators are not linked to whoever threw, and only the innermost relay is linked at all.
            let is_catching = |stack: &Stack| python.passes(stack, &["relay", "catch", "Cart.spin"]);
            profile.assert_share(0.7, is_catching);
            profile.assert_among(is_catching, 1.0, |stack| stack.has("[truncated]"));
        } else {
            assert_plays(&python, &profile, &["thrown", "relay", "relay", "catch", "Cart.spin"]);
        }
    }
}
