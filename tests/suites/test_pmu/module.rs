//! The test PMU itself, read through the kernel's ring buffer: other tests take its word as the truth.

use std::process::Command;

use profiler_tests::{Cgroup, Delivered, Run, TestPmu, workload};

/// Samples two loads of weight 7 and one of weight 900, with data sources 11 and 12.
fn sampler(precise_ip: u32, group_size: u32, format: &str) -> Command {
    let mut command = Command::new(workload("read_weights"));
    command.args([&precise_ip.to_string(), &group_size.to_string(), format]);
    command.args([&workload("weights"), "fast:2:7:11", "slow:1:900:12"]);
    command
}

#[test]
fn a_workload_gets_the_samples_that_it_asks_for_and_the_ledger_has_them() {
    let (pmu, cgroup) = (TestPmu::reset(), Cgroup::new("loads"));
    assert_eq!(Run::ok(cgroup.enter(&mut sampler(0, 1, "full"))).stdout, "7 11\n7 11\n900 12\n");
    let fast = Delivered { weight: 7, data_source: 11, overflows: 2 };
    assert_eq!(pmu.delivered(&cgroup), [fast, Delivered { weight: 900, data_source: 12, overflows: 1 }]);
}

#[test]
fn a_weight_struct_has_the_weight_in_its_low_half_only() {
    TestPmu::reset();
    let samples = Run::ok(&mut sampler(0, 1, "struct")).stdout;
    let first: u64 = samples.split(' ').next().unwrap().parse().unwrap();
    assert_eq!((first as u32, first >> 32 != 0), (7, true));
}

#[test]
fn weights_can_be_withheld() {
    TestPmu::reset().weights(false);
    let samples = Run::ok(&mut sampler(0, 1, "full")).stdout;
    assert_eq!(samples.lines().filter(|line| line.starts_with("0 ")).count(), 3, "{samples}");
}

#[test]
fn the_limits_are_the_ones_set() {
    TestPmu::reset().counters(3).max_precise(1);
    Run::ok(&mut sampler(1, 3, "full"));
    Run::exits(&mut sampler(2, 1, "full"), libc::EOPNOTSUPP);
    Run::exits(&mut sampler(0, 4, "full"), libc::EINVAL);
}
