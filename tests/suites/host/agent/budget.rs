//! The overhead budget.

use std::process::{Command, Stdio};

use profiler_tests::{Agent, Cgroup, Run, assert_near, profiler, workload};

use super::drained;

/// An agent whose budget is 2% of one CPU, however many there are. These tests' scrapes and short intervals take near 1%.
fn frugal(cgroup: &Cgroup, args: &[&str]) -> (Agent, f64) {
    // SAFETY: sysconf takes no pointers.
    let percent = 2.0 / unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) } as f64;
    let own = ["serve", "-G", cgroup.path(), "--interval=1s", &format!("--max-overhead={percent}%")];
    (Agent::start(profiler().args(own).args(args)), percent / 100.0)
}

#[test]
fn it_is_back_within_the_budget_in_three_intervals_and_totals_hold() {
    let cgroup = Cgroup::new("budget");
    let (agent, budget) = frugal(&cgroup, &["-F", "20000"]);
    // The priority gets it a whole CPU on a busy machine too. perf itself stays outside the cgroup.
    let script =
        format!("echo 0 > {}/cgroup.procs; exec nice -n -15 {} 6000", cgroup.dir().display(), workload("busy"));
    let mut overheads = Vec::new();
    let perf = std::thread::scope(|scope| {
        let perf = scope
            .spawn(|| Run::ok(Command::new("perf").args(["stat", "-x,", "-e", "task-clock", "sh", "-c", &script])));
        agent.metrics_when("the workload ends", |now| {
            overheads.push(now.sum("overhead_ratio", &[]));
            perf.is_finished()
        });
        perf.join().unwrap()
    });
    overheads.dedup();
    let first = overheads.iter().position(|&overhead| overhead > budget).expect("an interval over the budget");
    assert!(overheads[first + 1..].iter().take(3).any(|&overhead| overhead <= budget), "{overheads:?}");
    assert!(agent.stderr().contains("of the rate, to keep within --max-overhead"));

    let milliseconds: f64 = perf.stderr.split(',').next().unwrap().parse().unwrap();
    let counted = drained(&agent).cpu_ns(None);
    eprintln!("overheads {overheads:?} against {budget}; {counted} ns against perf's {milliseconds} ms");
    assert_near(counted, (milliseconds * 1e6) as u64, 5.0);
    agent.metrics_when("the full rate is back", |now| now.sum("sampling_divisor", &[]) == 1.0);
}

#[test]
fn a_source_that_no_rate_helps_is_named() {
    let cgroup = Cgroup::new("storm");
    let (agent, _) = frugal(&cgroup, &["--latency=syscall"]);
    let _storm = cgroup.spawn(Command::new("dd").args(["if=/dev/zero", "bs=1"]).stdout(Stdio::null()));
    agent.metrics_when("the source is named", |now| now.sum("over_budget", &[("source", "syscall")]) == 1.0);
    assert!(agent.stderr().contains("the largest cost is `syscall`"));
}
