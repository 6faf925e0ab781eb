//! How much of the verifier's budget the programs take. It refuses a program past a million steps, and Linux 6.1 counts
//! several times as many as later kernels do. The test PMU is needed for the code that precise events and `mem` add.

use std::fs;
use std::process::Command;

use profiler_tests::sources::sources;
use profiler_tests::{Agent, Cgroup, Gated, Live, Run, TestPmu, most_steps, profiler, profiler_path, workload};

const MOST_FOR_A_PLAIN_RECORD: u64 = 40_000;
const MOST_FOR_ANY_FLAGS: u64 = 250_000;

#[test]
fn a_plain_record_takes_few_steps() {
    let cgroup = Cgroup::new("steps");
    let process = Gated::start(&mut cgroup.command(workload("every_source")));
    for target in [["-p", &process.pid()], ["-G", cgroup.path()]] {
        let live = Live::start([&["record"], &target[..]].concat());
        let steps = most_steps(live.process.id());
        println!("record {}: {steps} steps", target[0]);
        assert!(steps <= MOST_FOR_A_PLAIN_RECORD, "{steps} steps with {target:?}");
    }
}

/// Each of these adds code that a plain `record` has the verifier remove. So does `serve`, which times its programs.
fn features() -> Vec<Vec<String>> {
    let (sources, precise) = (sources().join(","), format!("{}P", TestPmu::TICKS));
    let flags: [&[&str]; 6] = [
        &["--latency", &sources],
        &["--min-weight", "1ms", "--memory"],
        &["-e", "{cpu-clock,page-faults,context-switches}:S", "--attribute", "thread"],
        &["-e", &precise],
        &["-e", "syscalls:sys_enter_write"],
        &["-C", "1"],
    ];
    flags.map(|flags| flags.iter().map(|&flag| flag.into()).collect()).into()
}

/// Checks `serve` with the features whose bits are in `chosen`.
fn check(chosen: u32, mut command: Command, target: &[&str]) {
    let features = features().into_iter().enumerate().filter(|(bit, _)| chosen >> bit & 1 != 0);
    command.arg("serve").args(target).args(features.flat_map(|(_, flags)| flags));
    let mut agent = Agent::start(&mut command);
    // In a PID namespace, the agent is the child of `unshare`.
    let id = agent.process.id();
    let children = fs::read_to_string(format!("/proc/{id}/task/{id}/children")).unwrap();
    let id = if command.get_program() == "unshare" { children.trim().parse().unwrap() } else { id };
    let steps = most_steps(id);
    Run::ok(Command::new("kill").args(["-KILL", &id.to_string()]));
    agent.process.wait().unwrap();
    println!("{target:?} with the features {chosen:#b}: {steps} steps");
    assert!(steps <= MOST_FOR_ANY_FLAGS, "{steps} steps for {command:?}");
}

#[test]
fn all_flags_together_stay_far_from_the_limit() {
    TestPmu::reset();
    let cgroup = Cgroup::new("steps");
    let process = Gated::start(&mut cgroup.command(workload("every_source")));
    check(u32::MAX, profiler(), &["-p", &process.pid()]);
    let mut unshare = Command::new("unshare");
    unshare.args(["--pid", "--fork", "--mount-proc"]).arg(profiler_path());
    check(u32::MAX, unshare, &["-a"]);

    // Only `record` weighs by a tracepoint's field.
    let weighed = ["-e", "{syscalls:sys_enter_write,cpu-clock}:S", "--weight=count", "-C", "1", "-p", &process.pid()];
    let steps = most_steps(Live::start([&["record"], &weighed[..]].concat()).process.id());
    assert!(steps <= MOST_FOR_ANY_FLAGS, "{steps} steps with {weighed:?}");
}

/// More code need not mean more steps, since the verifier may then find more paths to be alike.
#[test]
#[ignore = "it takes minutes; `cargo xtask test --wide` runs it"]
fn so_do_all_flags_but_one() {
    TestPmu::reset();
    let cgroup = Cgroup::new("steps");
    let process = Gated::start(&mut cgroup.command(workload("every_source")));
    for left_out in 0..features().len() {
        check(!(1 << left_out), profiler(), &["-p", &process.pid()]);
        check(!(1 << left_out), profiler(), &["-G", cgroup.path()]);
    }
}
