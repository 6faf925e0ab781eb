//! The names of the functions of a kernel module.

use profiler_tests::{TestPmu, capture, workload};

/// The module sets up a timer for each event that is opened.
#[test]
fn a_function_of_a_module_is_named_among_those_of_the_kernel() {
    TestPmu::reset();
    let (opener, loads) = (workload("read_weights"), workload("weights"));
    let profile = capture([
        "record",
        "-e",
        "timer:hrtimer_init",
        "-c",
        "1",
        "--",
        &opener,
        "0",
        "1",
        "full",
        &loads,
        "fast:1:7:11",
    ]);
    let opened = profile.count(|stack| stack.has("test_pmu_event_init_[k]") && stack.has("perf_try_init_event_[k]"));
    assert_eq!(opened, 1, "{}", profile.stderr);
}
