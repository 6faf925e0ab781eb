//! What only Python has.

use profiler_tests::Stack;
use profiler_tests::runtimes::each;

use crate::both::assert_plays;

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

#[test]
fn each_thread_has_its_own_stack_whoever_holds_the_gil() {
    for python in each("python") {
        let profile = python.record("threads", 0.5);
        let [hashing, spinning] = ["hash_without_the_lock", "spin_with_the_lock"].map(|function| python.name(function));
        // From 3.14 a thread has the name of its function.
        profile.assert_among(
            |stack| stack.has(&python.name("Cart.spin")),
            1.0,
            |it| it.has(&spinning) && !it.has(&hashing),
        );
        let is_in_c =
            |stack: &Stack| stack.frames.iter().any(|frame| frame.contains("SHA256") || frame.contains("EVP_Digest"));
        profile.assert_among(is_in_c, 0.99, |stack| stack.has(&hashing) && !stack.has(&spinning));
        assert!([hashing, spinning].iter().all(|function| profile.count(|stack| stack.has(function)) > 200));
    }
}

#[test]
fn a_forked_worker_has_its_names() {
    for python in each("python") {
        // On an emulated CPU, the fork and the exit take about 80 samples by themselves.
        let seconds = if profiler_tests::in_guest() { 10.0 } else { 0.5 };
        assert_plays(&python, &python.record("forked", seconds), &["forked", "split", "Cart.checkout"]);
    }
}
