//! How the agent comes back within its budget in a storm, and what processes outside its target pay.

use std::process::{Command, Stdio};

use profiler_tests::{Cgroup, Gated, workload};

use crate::measure::{Objects, Rounds, table, time_programs};
use crate::servers::Agent;
use crate::watch::watch;

pub fn storms() {
    const INTERVAL_SECONDS: u64 = 5;
    let (_timing, cpus) = (time_programs(), std::thread::available_parallelism().unwrap().get() as f64);
    let storms = [
        ("Switches", "--wall --memory --latency runq", format!("{} 9000000000", workload("ping_pong"))),
        ("Distinct stacks", "-F 999", format!("{} 9000000000 240 20000", workload("paths"))),
    ];
    table("A storm of | `serve` with | % of the CPUs, in each interval | Divisors: rate, waits, memory");
    for (name, flags, command) in storms {
        let cgroup = Cgroup::new("storm");
        let mut agent =
            [Agent::start(&format!("-G {} --interval {INTERVAL_SECONDS}s --output-dir files {flags}", cgroup.path()))];
        // Each measurement then holds the end of one interval, and the work on it.
        watch(&mut agent, None, 2 * INTERVAL_SECONDS);
        std::thread::sleep(std::time::Duration::from_millis(500));
        let _storms = [(); 2].map(|()| {
            cgroup.spawn(Command::new("sh").args(["-c", &format!("echo | {command}")]).stdout(Stdio::null()))
        });
        let shares = [(); 7].map(|()| {
            let used = watch(&mut agent, None, INTERVAL_SECONDS);
            format!("{:.2}", 100.0 * used[0].cpu() / (INTERVAL_SECONDS as f64 * cpus))
        });
        let [rate, waits, pages] =
            ["sampling_divisor", "wait_divisor", "memory_divisor"].map(|name| agent[0].metric(name));
        println!("| {name} | `{flags}` | {} | {rate}, {waits}, {pages} |", shares.join(", "));
    }
}

/// The target is empty. Two threads outside it pass a byte to and fro, and a third process takes page faults.
pub fn bystanders() {
    const ROUND_TRIPS: f64 = 50_000.0;
    const FAULTS: f64 = 65_536.0;
    let (_timing, target) = (time_programs(), Cgroup::new("empty"));
    table("Command | eBPF ns for two switches and four system calls | eBPF ns for a page fault");
    let sources = ["runq", "offcpu", "syscall", "lock", "block"].map(|source| format!("--latency {source}"));
    for flags in ["", "--wall", "--memory"].into_iter().chain(sources.iter().map(String::as_str)) {
        let agent = Agent::start(&format!("-G {} --max-overhead 100 {flags}", target.path()));
        let [for_switches, for_faults] =
            [("ping_pong", ROUND_TRIPS), ("fault_loop", FAULTS)].map(|(program, count)| {
                let mut each = Rounds::default();
                for _ in 0..5 {
                    let mut bystander = Gated::start(Command::new(workload(program)).arg(count.to_string()));
                    each.push(Objects::during(agent.tool.process.id(), || _ = bystander.work()).program_ns / count);
                }
                each
            });
        println!("| `serve {flags}` | {for_switches} | {for_faults} |");
    }
}
