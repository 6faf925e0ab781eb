//! What `--wall` costs a busy server, and how long `threads` takes.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use profiler_tests::{Cgroup, Gated, Guard, Live, Run, free_port, profiler, profiler_path, wait_for_port, workload};

use crate::measure::{Objects, Rounds, other_build, table, time_programs};

/// The context switches of all threads in `cgroup` so far.
fn switches(cgroup: &Cgroup) -> f64 {
    let tasks = cgroup.pids().into_iter().flat_map(|pid| std::fs::read_dir(format!("/proc/{pid}/task")).unwrap());
    let statuses: String =
        tasks.map(|task| std::fs::read_to_string(task.unwrap().path().join("status")).unwrap()).collect();
    statuses.lines().filter_map(|line| line.split_once("_ctxt_switches:")?.1.trim().parse::<f64>().ok()).sum()
}

pub fn wall_time() {
    let (cgroup, port) = (Cgroup::new("redis"), free_port());
    let mut redis = Command::new("taskset");
    redis.args(["1", "redis-server"]);
    let server = cgroup
        .spawn(redis.args(["--bind", "127.0.0.1", "--save", "", "--port", &port.to_string()]).stdout(Stdio::null()));
    wait_for_port(port);
    // With one client on the same CPU, the server leaves that after each request.
    let mut client = Command::new("taskset");
    client.args(["1", "redis-benchmark"]);
    let load = Guard::spawn(
        client.args(["-c", "1", "-t", "get", "-n", "2000000000", "-q", "-p", &port.to_string()]).stdout(Stdio::null()),
    );
    measure_wall("redis with one client", &cgroup, || std::thread::sleep(Duration::from_secs(2)));
    drop((load, server));

    let parent = Cgroup::new("ring");
    let players = parent.child("player-0");
    let mut ring =
        Gated::start(Command::new(workload("token_ring")).arg(parent.dir()).args(["50", "50", "100000", "700", "1"]));
    measure_wall("50 processes that pass a token", &players, || _ = ring.work());
}

fn measure_wall(server: &str, cgroup: &Cgroup, mut work: impl FnMut()) {
    let _timing = time_programs();
    let against = other_build();
    let name = if against.is_some() { "`latency offcpu --stacks`, other build" } else { "`latency offcpu --stacks`" };
    let tools = [
        (name, against.map_or_else(profiler_path, Into::into), &["latency", "offcpu", "--stacks"][..]),
        ("`record --wall`", profiler_path(), &["record", "--wall"]),
    ];
    let [mut times, mut rates] = [(); 2].map(|()| [(); 2].map(|()| Rounds::default()));
    for (index, (_, program, args)) in (0..7).flat_map(|_| tools.iter().enumerate()) {
        let live = Live::of(Command::new(program).args(*args).args(["-G", cgroup.path()]));
        let (began, before) = (Instant::now(), switches(cgroup));
        let cost = Objects::during(live.process.id(), &mut work);
        let switches = switches(cgroup) - before;
        times[index].push(cost.program_ns / switches);
        rates[index].push(switches / began.elapsed().as_secs_f64());
        live.stop();
    }
    table(&format!("{server} | Switches a second | eBPF ns per switch | Of the first"));
    for (((name, ..), time), rate) in tools.iter().zip(&times).zip(&rates) {
        println!("| {name} | {rate} | {time} | {:.2} |", time.median() / times[0].median());
    }
    println!();
}

pub fn threads() {
    let process = Gated::start(Command::new(workload("locks")).args(["deadlock", "996"]));
    let mut commands = [Command::new("eu-stack"), profiler()];
    commands[1].arg("threads");
    commands.iter_mut().for_each(|command| _ = command.env_remove("DEBUGINFOD_URLS").args(["-p", &process.pid()]));
    let mut times = [(); 2].map(|()| Rounds::default());
    for _ in 0..7 {
        for (command, times) in commands.iter_mut().zip(&mut times) {
            let began = Instant::now();
            assert!(Run::of(command).stdout.contains("take_work"));
            times.push(began.elapsed().as_secs_f64() * 1e3);
        }
    }
    table("1,000 threads | ms | Of eu-stack");
    for (name, rounds) in ["`eu-stack -p`", "`profiler threads -p`"].iter().zip(&times) {
        println!("| {name} | {rounds} | {:.2} |", rounds.median() / times[0].median());
    }
}
