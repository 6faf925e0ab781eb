//! `serve` with no target.

use std::process::Command;

use profiler_tests::{Agent, Cgroup, profiler, workload};

#[test]
fn it_takes_the_whole_host() {
    let mut agent = Agent::start(profiler().args(["serve", "--latency=runq", "--max-overhead=100"]));
    let cgroup = Cgroup::new("later");
    let _busy = cgroup.spawn(&mut Command::new(workload("busy")));
    let metrics = agent.metrics_when("the cgroup is counted", |now| now.cpu_ns(Some(cgroup.path())) > 500_000_000);
    assert!(metrics.sum("latency_seconds_count", &[("cgroup", "/"), ("source", "runq")]) > 0.0);
    let profile = agent.profile(&format!("seconds=1&cgroup={}", cgroup.path()));
    assert!(profile.share("cpu", |stack| stack.has("busy_loop")) > 0.8);
    agent.stop();
}
