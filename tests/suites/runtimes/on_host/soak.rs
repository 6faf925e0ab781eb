//! The agent with every source on, while each runtime makes and drops code and is restarted.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};

use profiler_tests::runtimes::{KINDS, debians};
use profiler_tests::{Cgroup, Gated, soak};

#[test]
#[ignore = "it takes minutes; `cargo xtask test --wide` runs it"]
fn memory_and_descriptors_are_flat_with_every_runtime_and_source() {
    let workers = KINDS.map(|kind| {
        let words = debians(kind).words("churn", 1.0);
        move |cgroup: &Cgroup| {
            _ = Gated::start(cgroup.enter(Command::new(&words[0]).args(&words[1..]).stderr(Stdio::null()))).work();
        }
    });
    let workers = workers.each_ref().map(|worker| worker as &(dyn Fn(&Cgroup) + Sync));
    let flags = ["--wall", "--memory", "--latency=runq,offcpu,syscall,lock,block"];
    let mut samples = BTreeMap::from(KINDS.map(|kind| (kind, 0)));
    soak::run(240, &flags, &workers, |profile| {
        for (kind, samples) in &mut samples {
            *samples += profile.count(|stack| stack.with_kinds().any(|(_, own)| own == *kind));
        }
    });
    assert!(samples.values().all(|&samples| samples > 1000), "{samples:?}");
}
