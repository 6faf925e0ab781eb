//! `serve` follows cgroups on every kernel.

use std::process::Command;

use profiler_tests::{Agent, Cgroup, Run, wait_until, workload};

#[test]
fn series_follow_cgroups_and_fold_past_the_limit() {
    let top = Cgroup::new("agent");
    let mut agent = Agent::on(&top, &["--interval=300ms", "--series-grace=1s", "--max-series=4", "-F", "499"]);
    let children = ["a", "b", "c", "d"].map(|name| top.child(name));
    let mut total = 0;
    for child in &children {
        Run::ok(child.command(workload("busy")).arg("100"));
        let counted = agent.metrics_when("the child is counted", |now| now.cpu_ns(None) > total + 50_000_000);
        total = counted.cpu_ns(None);
    }
    let full = agent.metrics();
    assert_eq!(children.each_ref().map(|child| full.cpu_ns(Some(child.path())) > 0), [true, true, false, false]);
    assert!(full.cpu_ns(Some(top.path())) > 100_000_000, "{}", full.0);

    let [gone, idle, ..] = children;
    let path = gone.path().to_owned();
    drop(gone);
    let later = agent.metrics_when("the removed cgroup's series end", |now| now.cpu_ns(Some(&path)) == 0);
    assert_eq!(later.cpu_ns(Some(idle.path())), full.cpu_ns(Some(idle.path())));
    agent.stop();
    assert!(agent.stderr().contains("--max-series 4 is reached"));
}

#[test]
fn a_target_that_is_made_again_is_captured_again() {
    let top = Cgroup::new("restart");
    let service = top.child("service");
    let agent = Agent::on(&service, &["--interval=300ms"]);
    drop(service);
    let service = top.child("service");
    wait_until("the agent notices", || agent.stderr().contains("captured from now on"));
    let _busy = service.spawn(&mut Command::new(workload("busy")));
    agent.metrics_when("the new cgroup is counted", |now| now.cpu_ns(Some(service.path())) > 200_000_000);
    assert!(agent.profile("seconds=1").share("cpu", |stack| stack.has("busy_loop")) > 0.5);
}
