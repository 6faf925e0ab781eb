//! What `memory` costs a program that only takes page faults, a server, and a program that allocates.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use profiler_tests::{Cgroup, Gated, Live, workload};

use crate::measure::{MB, Objects, Rounds, Tool, field, table, time_programs};
use crate::servers::Redis;

pub fn all() {
    faults();
    println!();
    redis();
    println!();
    own_memory();
    println!();
    allocations();
}

/// Each round with a capture lies between two without, so that a drift of the machine cancels.
fn faults() {
    const FAULTS: u32 = 4096;
    let (inside, elsewhere) = (Cgroup::new("faults"), Cgroup::new("empty"));
    let mut program = Gated::start(inside.command(workload("fault_loop")).arg(FAULTS.to_string()));
    // The median of short pieces leaves out those that a neighbour has disturbed.
    let mut per_fault = || {
        let mut pieces = Rounds::default();
        (0..25).for_each(|_| pieces.push(program.work()[0] as f64));
        pieces.median() / f64::from(FAULTS)
    };
    table("A loop of page faults | ns for each, alone | Slower at first, % | From its third second on, %");
    for (name, target, captures) in [("In the target", &inside, 151), ("Outside it", &elsewhere, 61)] {
        let ([mut alone, mut at_first, mut later], mut before) = ([(); 3].map(|()| Rounds::default()), per_fault());
        for _ in 0..captures {
            let live = Live::start(["memory", "-G", target.path()]);
            live.wait_for_tables();
            let (start, first) = (Instant::now(), per_fault());
            while start.elapsed() < Duration::from_secs(2) {
                per_fault();
            }
            let last = per_fault();
            live.stop();
            let after = per_fault();
            for (rounds, watched) in [(&mut at_first, first), (&mut later, last)] {
                rounds.push(100.0 * (2.0 * watched / (before + after) - 1.0));
            }
            alone.push(std::mem::replace(&mut before, after));
        }
        println!("| {name} | {:.0} | {} | {} |", alone.median(), at_first.with_confidence(), later.with_confidence());
    }
}

fn redis() {
    const ROUND: Duration = Duration::from_secs(2);
    let redis = Redis::start();
    let rate = || {
        let (start, before) = (Instant::now(), redis.commands());
        std::thread::sleep(ROUND);
        (redis.commands() - before) / start.elapsed().as_secs_f64()
    };
    let [mut slower, mut noise, mut programs] = [(); 3].map(|()| Rounds::default());
    for _ in 0..15 {
        let (first, second) = (rate(), rate());
        let live = Live::start(["memory", "-G", redis.cgroup.path()]);
        let watched = rate();
        let timing = time_programs();
        let cost = Objects::during(live.process.id(), || std::thread::sleep(ROUND / 2));
        drop((timing, live.stop()));
        let last = rate();
        slower.push(100.0 * (1.0 - 2.0 * watched / (second + last)));
        noise.push(100.0 * (1.0 - 2.0 * second / (first + last)));
        programs.push(100.0 * cost.program_ns / (ROUND / 2).as_nanos() as f64);
    }
    table("redis under load: fewer commands, % | The same with no capture | eBPF, % of a core");
    println!("| {} | {} | {programs:.4} |", slower.with_confidence(), noise.with_confidence());
}

fn own_memory() {
    let folder = tempfile::tempdir().unwrap();
    table("Leaked GB | KiB for each sample | The profiler's peak RSS, MB | Maps, MB | Its CPU seconds");
    let available = field(&std::fs::read_to_string("/proc/meminfo").unwrap(), "MemAvailable:").unwrap() * 1024.0;
    for gigabytes in [1, 8, 18].into_iter().filter(|&size| f64::from(size) * 1.2e9 < available) {
        let cgroup = Cgroup::new("leak");
        let mut leak = Gated::start(cgroup.command(workload("leak")).args([&(1000 * gigabytes).to_string(), "0"]));
        let mut tool =
            Tool::start(folder.path(), &format!("exec $PROFILER_BIN memory -v -G {} -o m.json 2> log", cgroup.path()));
        profiler_tests::wait_until("it captures", || {
            std::fs::read_to_string(folder.path().join("log")).is_ok_and(|log| log.contains("capturing after"))
        });
        leak.work();
        std::thread::sleep(Duration::from_secs(2));
        tool.observe();
        let (rss, maps, cpu) = (tool.peak_rss / MB, tool.objects.map_bytes / MB, tool.cpu_seconds());
        tool.process.signal(libc::SIGINT);
        Tool::finish(&mut [tool]);
        let gap =
            profiler_tests::Profile::read(folder.path().join("m.json")).json["columns"][0]["sample_bytes"].as_u64();
        std::fs::remove_file(folder.path().join("log")).unwrap();
        println!("| {gigabytes} | {} | {rss:.0} | {maps:.0} | {cpu:.2} |", gap.unwrap() >> 10);
    }
}

fn allocations() {
    let folder = tempfile::tempdir().unwrap();
    let seconds = |words: &[&str]| {
        let (start, mut command) = (Instant::now(), Command::new(words[0]));
        let command = command.args(&words[1..]).arg(workload("catalogue")).current_dir(&folder);
        assert!(command.stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap().success());
        start.elapsed().as_secs_f64()
    };
    let ours = profiler_tests::profiler_path();
    let ours = ours.to_str().unwrap();
    let tools: [(_, &[_]); 3] = [
        ("Alone", &["env"]),
        ("heaptrack", &["heaptrack"]),
        ("`memory --allocations`", &[ours, "memory", "--allocations", "--"]),
    ];
    let mut times = tools.map(|_| Rounds::default());
    (0..3).for_each(|_| tools.iter().zip(&mut times).for_each(|((_, words), times)| times.push(seconds(words))));
    table("A C++ program that does little but allocate | Seconds");
    tools.iter().zip(&times).for_each(|((name, _), times)| println!("| {name} | {times:.2} |"));
}
