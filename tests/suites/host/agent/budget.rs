//! The overhead budget.

use std::process::{Command, Stdio};

use profiler_tests::{Agent, Cgroup, Guard, Run, Stack, assert_near, profiler, workload};

use super::drained;

/// An agent whose budget is 2% of one CPU, however many there are. These tests' scrapes and short intervals take near 1%.
fn frugal(cgroup: &Cgroup, args: &[&str]) -> (Agent, f64) {
    with_budget(2.0, cgroup, args)
}

fn with_budget(percent_of_a_cpu: f64, cgroup: &Cgroup, args: &[&str]) -> (Agent, f64) {
    // SAFETY: sysconf takes no pointers.
    let percent = percent_of_a_cpu / unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) } as f64;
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

fn without_gates(cgroup: &Cgroup, program: &str, args: &[&str]) -> Guard {
    cgroup.spawn(Command::new(workload(program)).args(args).stdin(Stdio::null()).stdout(Stdio::null()))
}

/// How often the processes in `cgroup` have gone to sleep, by the kernel's count.
fn sleeps(cgroup: &Cgroup) -> f64 {
    let of = |pid: u32| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:")?.trim().parse::<f64>().ok())
    };
    cgroup.pids().into_iter().filter_map(of).sum()
}

#[test]
fn a_storm_of_switches_is_thinned_and_short_and_long_waits_keep_their_totals() {
    const SECONDS: u64 = 36;
    const SLEEPERS: u64 = 100;
    let parent = Cgroup::new("switches");
    let [storm, short, long] = ["storm", "short", "long"].map(|name| parent.child(name));
    // Most of the long sleeps begin in a pause, and end in another. Their lengths differ, so that they do not keep in step.
    let lengths = (0..SLEEPERS).map(|index| (&long, 300_000 + 1009 * index)).chain([(&short, 3000)]);
    let _sleepers =
        Vec::from_iter(lengths.map(|(cgroup, us)| without_gates(cgroup, "naps", &["9000000", &us.to_string()])));
    let (agent, budget) = with_budget(8.0, &parent, &["--wall", "--latency=runq,offcpu"]);
    // The priority keeps the storm going on a busy machine too.
    let mut nice = Command::new("nice");
    let storm_process = storm.spawn(
        nice.args(["-n", "-15", &workload("ping_pong"), "9000000000"]).stdin(Stdio::null()).stdout(Stdio::null()),
    );
    agent.metrics_when("waits are thinned, and the budget holds", |now| {
        now.sum("wait_divisor", &[]) > 1.0 && now.sum("overhead_ratio", &[]) <= budget
    });

    let before = [&short, &long].map(sleeps);
    let profile = agent.profile(&format!("seconds={SECONDS}"));
    assert!(profile.notes().iter().any(|note| note.contains("of the time and scaled up")), "{:?}", profile.notes());
    assert_eq!(profile.json["samples"]["seen"], profile.json["samples"]["kept"]);
    let near = |what: &str, found: f64, right: f64, error: f64| {
        eprintln!("{what}: {found} against {right}");
        assert!((found / right - 1.0).abs() < error, "{what}: {found} against {right}\n{:?}", profile.notes());
    };
    for ((cgroup, threads), before) in [(&short, 1), (&long, SLEEPERS)].into_iter().zip(before) {
        let (waits, all_ns) =
            (&profile.cgroup(cgroup.path())["histograms"]["offcpu"], (threads * SECONDS) as f64 * 1e9);
        // A window stands for its whole second, and the profile begins and ends within one.
        near("wall time", profile.sum("wall", |stack| stack.cgroup == cgroup.path()) as f64, all_ns, 0.1);
        near("sleeps", waits["count"].as_f64().unwrap(), sleeps(cgroup) - before, 0.35);
        if threads > 1 {
            near("a long sleep", waits["sum"].as_f64().unwrap() / waits["count"].as_f64().unwrap(), 0.35e9, 0.1);
        }
    }
    let open = &profile.cgroup(long.path())["histograms"]["offcpu"]["open"];
    assert!(open.as_u64().is_some_and(|open| (SLEEPERS * 8 / 10..=SLEEPERS).contains(&open)), "{open}");
    let is_asleep = |stack: &Stack| stack.cgroup == long.path() && stack.leaf() == "[blocked]";
    let in_main = profile.sum("wall", |stack| is_asleep(stack) && stack.has("main"));
    assert!(in_main * 10 > profile.sum("wall", is_asleep) * 8, "{in_main}");

    drop(storm_process);
    agent.metrics_when("every wait is timed again", |now| now.sum("wait_divisor", &[]) == 1.0);
    let exact = agent.profile("seconds=2");
    let all_ns = SLEEPERS * exact.json["duration_ns"].as_u64().unwrap();
    assert_near(exact.sum("wall", |stack| stack.cgroup == long.path()), all_ns, 10.0);
}

#[test]
fn a_storm_of_page_faults_is_sampled_more_thinly_and_a_level_holds() {
    let parent = Cgroup::new("faults");
    let (storm, holder) = (parent.child("storm"), parent.child("holder"));
    let (agent, _) = with_budget(1.0, &parent, &["--memory"]);
    let script = format!("yes | {} 4096000", workload("fault_loop"));
    let _storm = storm.spawn(Command::new("sh").args(["-c", &script]).stdout(Stdio::null()));
    agent.metrics_when("memory is thinned", |now| now.sum("memory_divisor", &[]) > 1.0);
    // It fills its buffer, and then waits for a reader.
    let mut dd = Guard::spawn(holder.command("dd").args(["if=/dev/zero", "bs=400M", "count=1"]).stdout(Stdio::piped()));
    std::io::Read::read_exact(dd.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    let profile = agent.profile("seconds=1");
    assert!(agent.stderr().contains("sampling memory at 1/"));
    assert!(!agent.stderr().contains("--memory-samples"));
    assert_near(
        profile.sum("resident", |stack| stack.cgroup == holder.path() && stack.frames.len() > 1),
        400 << 20,
        20.0,
    );
}

#[test]
fn over_its_memory_it_lets_go_of_names_and_then_takes_fewer_samples() {
    let (cgroup, folder) = (Cgroup::new("hungry"), tempfile::tempdir().unwrap());
    let directory = format!("--output-dir={}", folder.path().display());
    let mut agent = Agent::on(&cgroup, &["--max-memory= 8 mib", "--interval=1s", "-F999", &directory]);
    let _paths = without_gates(&cgroup, "paths", &["9000000000", "100", "1000"]);
    let metrics = agent.metrics_when("the rate is as low as helps", |now| {
        now.sum("sampling_divisor", &[]) > 1.0 && now.sum("over_budget", &[("source", "rss")]) == 1.0
    });
    assert_eq!(metrics.sum("memory_budget_bytes", &[]), f64::from(8 << 20));
    let profile = agent.profile("seconds=2");
    assert!(profile.notes().iter().any(|note| note.contains("of the rate, to keep within --max-memory")));
    assert!(profile.count(|stack| stack.has("main")) * 10 > profile.count(|_| true) * 8);
    agent.stop();
}
