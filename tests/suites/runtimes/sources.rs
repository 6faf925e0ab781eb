//! The runtimes with the sources that are not samples of a clock.

use std::collections::BTreeMap;

use profiler_tests::runtimes::{KINDS, debians, each_of_all};
use profiler_tests::{Cgroup, Gated, Live, Stack, in_guest};

/// The workloads sleep this often, and each time for a millisecond more than this.
const SLEEPS: u64 = 20;
const SLEEP_NS: u64 = 19_000_000;

#[test]
fn a_wait_names_the_function_that_blocked() {
    for runtime in each_of_all() {
        let sources = "offcpu,syscall,runq";
        let profile = runtime.capture("block", 0.0, &["latency", sources, "--stacks", "--min-weight", "0"]);
        let blocker = if runtime.is_java() { "waitForStock" } else { "wait_for_stock" };
        let is_it = |stack: &Stack| runtime.passes(stack, &["block", blocker]) && stack.is_whole_and_named();
        // A thread that is preempted after it has chosen its deadline spends that much of the sleep waiting for a CPU. If the
        // deadline passes meanwhile, it never blocks.
        let is_long = |stack: &Stack| stack.json["weight_range"]["high"].as_u64() >= Some(SLEEP_NS);
        let never_blocked = profile.sum("runq", |stack| is_it(stack) && is_long(stack)) / SLEEP_NS;
        for source in sources.split(',') {
            let waits = profile.count(|stack| stack.value(source) > 0 && is_it(stack));
            let waits = waits + if source == "runq" { 0 } else { never_blocked };
            // Some sandboxes hide a few wake-ups and switches in a thousand from every eBPF program. The guests check all waits.
            let unseen = u64::from(source != "syscall" && !in_guest());
            assert!(waits + unseen >= SLEEPS, "{waits} of {source}\n{}", profile.stderr);
        }
        assert!(profile.sum("offcpu", is_it) + profile.sum("runq", is_it) >= SLEEPS * SLEEP_NS);
        // The summary shows it too, after the library function that it called.
        let called =
            runtime.choose(["Event.wait (threading.py)", "java.lang.Thread.sleep", "Kernel#sleep", "usleep", "wait"]);
        assert!(profile.stderr.contains(&format!("{called} ← {}", runtime.name(blocker))), "{}", profile.stderr);
    }
}

#[test]
fn a_timed_function_has_its_managed_callers() {
    for runtime in KINDS.map(debians) {
        let library = profiler_tests::workload(runtime.choose([
            "spoil",
            "java_native",
            "spoil_callers",
            "spoil_callers",
            "node_addon",
        ]));
        let profile = runtime.capture("corrupt", 0.1, &["latency", &format!("fn:{library}:spoil"), "--stacks"]);
        let calls = profile.count(|stack| runtime.passes(stack, &["corrupt", "victim"]) && stack.leaf() == "spoil");
        assert!(calls >= 1, "{}", profile.json["stacks"]);
    }
}

struct LogOnFailure<'a>(&'a Live);

impl Drop for LogOnFailure<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.0.stderr());
        }
    }
}

#[test]
fn with_all_runtimes_the_verifier_is_far_from_its_limit() {
    check_steps(&[&["record", "-v", "--wall", "--latency=lock"]]);
}

#[test]
fn that_holds_for_the_other_programs_that_take_stacks() {
    check_steps(&[
        &["record", "-v"],
        &["memory", "-v", "--allocations"],
        &["latency", "-v", "runq,offcpu,syscall", "--stacks"],
        &["record", "-v", "-e", "{cpu-clock,page-faults}:S,syscalls:sys_enter_write"],
    ]);
}

/// The verifier refuses a program past a million steps, and Linux 6.1 counts the most. A program with a runtime's step is
/// held only by the one that it succeeds, so its steps come from the log.
fn check_steps(commands: &[&[&str]]) {
    let cgroup = Cgroup::new("steps");
    let _running = KINDS.map(debians).map(|runtime| {
        let words = runtime.words("split", 0.0);
        Gated::start(cgroup.command(&words[0]).args(&words[1..]))
    });
    for &args in commands {
        let live = Live::start([args, &["-G", cgroup.path()]].concat());
        let shown = LogOnFailure(&live);
        for count in 1..=KINDS.len() {
            profiler_tests::wait_until("one more has joined", || {
                let log = live.stderr();
                assert!(!log.contains("native frames") && !log.contains("frame pointers alone"));
                log.matches("has joined").count() >= count
            });
        }
        drop(shown);
        let log = live.stderr();
        let mut loads: BTreeMap<&str, Vec<u64>> = BTreeMap::new();
        for (steps, rest) in
            log.lines().filter_map(|line| line.split_once("the verifier took ")?.1.split_once(" steps"))
        {
            loads.entry(rest.rsplit(' ').next().unwrap()).or_default().push(steps.parse().unwrap());
        }
        // A program is first loaded with no runtime.
        let without = loads.values().map(|steps| steps[0]).max().unwrap();
        let most = *loads.values().flatten().max().unwrap();
        eprintln!("{args:?}: {without} steps, and {most} with all runtimes");
        assert!(without < most && most <= 250_000, "{log}");
        assert_eq!(live.stop().notes().iter().filter(|note| note.contains("native frames")).count(), 0);
    }
}
