//! The agent while cgroups and processes come and go.

#[test]
fn memory_and_descriptors_are_flat_and_nothing_is_lost() {
    profiler_tests::soak::run(30, &["--latency=runq"], &[], |_| {});
}
