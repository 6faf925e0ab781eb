//! What only a guest can show: instructions, which an emulator counts without noise, and many CPUs.

use std::process::Command;

use profiler_tests::{Live, Run, workload};

use crate::measure::{MB, Objects, table};

/// The instructions of the whole machine while `script` runs, and the samples that it says it took.
fn count(script: &str) -> (f64, Option<f64>) {
    let run = Run::ok(Command::new(workload("count_instructions")).arg(script).current_dir("/tmp"));
    let before = run.stderr.split_once(" sample").and_then(|(before, _)| before.rsplit([' ', '\n', '(']).next());
    (run.stdout.trim().parse().unwrap(), before.and_then(|samples| samples.replace(',', "").parse().ok()))
}

/// One instruction takes a nanosecond here, so each workload takes about three seconds.
pub fn instructions() {
    let workloads = [
        ("repeated", format!("{} 500000000", workload("frames32"))),
        ("all distinct", format!("{} 250000 27 2000 < /dev/null > /dev/null", workload("paths"))),
    ];
    // Each tool ends with a text of every stack with its names.
    let ours = |hz: u32, command: &str| count(&format!("profiler record -F {hz} -o x.folded -- {command}"));
    let perf = |hz: u32, command: &str| {
        let record = format!("perf record -gN -e cpu-clock -F {hz} -o x.data -- {command}");
        count(&format!("{record} && perf script -i x.data > /dev/null && rm x.data"))
    };
    table("Stacks | Hz | profiler | perf | profiler, after start-up | perf, after start-up");
    let idle = count("/bin/true").0;
    let start_up = [ours(99, "/bin/true").0 - idle, perf(99, "/bin/true").0 - idle];
    for (name, command) in &workloads {
        let alone = count(command).0;
        for hz in [99, 999, 10_000] {
            let extra = [ours(hz, command), perf(hz, command)]
                .map(|(all, samples)| (all - alone, samples.expect("a count of samples")));
            let each = |tool: usize, less: f64| (extra[tool].0 - less) / extra[tool].1;
            println!(
                "| {name} | {hz} | {:.0} | {:.0} | {:.0} | {:.0} |",
                each(0, 0.0),
                each(1, 0.0),
                each(0, start_up[0]),
                each(1, start_up[1])
            );
        }
    }
    println!(
        "\nStart-up and exit, in millions of instructions: profiler {:.0}, perf {:.0}.",
        start_up[0] / 1e6,
        start_up[1] / 1e6
    );
}

/// The formula of `docs/performance.md`, for `record` at 99 Hz or for `latency runq`, without unwind tables.
fn predicted(cpus: u64, cgroups: u64, samples: bool) -> f64 {
    let slots = |wanted: u64, least: u64| wanted.clamp(least, 1 << 18).next_power_of_two();
    let rows = slots(4 * cgroups.max(if samples { 99 * cpus } else { 0 }), if samples { 2048 } else { 16384 });
    let ring = if samples { 256 * 99 * cpus } else { 0 }.clamp(1 << 20, 64 << 20).next_power_of_two();
    let own = if samples { (1 << 19) + 34_000 * cpus } else { (2 << 20) + 368 * slots(48 * cgroups, 32768) };
    (1_150_000 + 288 * (rows + 4608) + ring + 1000 * cpus + own) as f64
}

pub fn map_memory() {
    let cpus = std::thread::available_parallelism().unwrap().get() as u64;
    let parent = profiler_tests::Cgroup::new("many");
    table("CPUs | Cgroups | Command | Maps MB | By the formula | Drain ms");
    for cgroups in [1, 5000] {
        (1..cgroups).for_each(|index| std::fs::create_dir(parent.dir().join(index.to_string())).unwrap());
        for command in [&["record", "--unwind", "fp"][..], &["latency", "runq"]] {
            let live = Live::start([command, &["-a", "-vv"]].concat());
            let bytes = Objects::of(live.process.id()).map_bytes;
            let log = live.stop().stderr;
            let drain = log
                .lines()
                .rfind(|line| line.starts_with("drained "))
                .and_then(|line| line.rsplit(' ').next())
                .unwrap();
            let formula = predicted(cpus, cgroups, command[0] == "record");
            println!(
                "| {cpus} | {cgroups} | `{}` | {:.1} | {:.1} | {:.0} |",
                command[0],
                bytes / MB,
                formula / MB,
                crate::measure::milliseconds(drain)
            );
        }
    }
}
