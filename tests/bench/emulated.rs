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

/// A command that runs for about this many samples. An instruction takes a nanosecond here.
fn work(distinct: bool, hz: u64, samples: u64) -> String {
    let instructions = samples * 1_000_000_000 / hz;
    let main = match distinct {
        true => format!("{} {} 27 2000 < /dev/null > /dev/null", workload("paths"), instructions / 12_000),
        false => format!("{} {}", workload("frames32"), instructions / 6),
    };
    // A few samples in the kernel, so that every run pays for reading its symbols.
    format!("sh -c 'dd if=/dev/zero of=/dev/null bs=1M count={} 2> /dev/null; {main}'", 40_000 / hz)
}

/// A short and a long capture tell the cost of a sample from that of starting and ending.
pub fn instructions() {
    // Each tool ends with a text of every stack with its names.
    let scripts = |hz: u64, command: &str| {
        let perf = format!("perf record -gN -e cpu-clock -F {hz} -o x.data -- {command}");
        [
            format!("profiler record -F {hz} -o x.folded -- {command}"),
            format!("{perf} && perf script -i x.data > /dev/null && rm x.data"),
        ]
    };
    // The second round counts: the kernel prepares some things for their first user.
    let [_, [ours, perf]] = [(); 2].map(|()| scripts(99, "/bin/true").map(|script| count(&script).0 / 1e6));
    println!("Millions of instructions for a command that ends at once: {ours:.0}, and {perf:.0} with perf.\n");
    table(
        "Stacks | Hz | Each further sample | perf | Start and end, millions | perf | All, per sample of 4,000 | perf",
    );
    for (name, distinct) in [("repeated", false), ("all distinct", true)] {
        for hz in [99, 499, 1999, 10_000] {
            let [short, long] = [500, 4000].map(|samples| {
                let command = work(distinct, hz, samples);
                let alone = count(&command).0;
                scripts(hz, &command).map(|script| count(&script)).map(|(all, taken)| (all - alone, taken.unwrap()))
            });
            let [ours, perf] = [0, 1].map(|tool| {
                let ((less, few), (more, many)) = (short[tool], long[tool]);
                let each = (more - less) / (many - few);
                [each, (less - few * each) / 1e6, more / many]
            });
            let pairs: String = ours.iter().zip(perf).map(|(ours, perf)| format!(" {ours:.0} | {perf:.0} |")).collect();
            println!("| {name} | {hz} |{pairs}");
        }
    }
}

/// The formula of `docs/performance.md`, for `record` at 99 Hz or for `latency runq`, without unwind tables.
fn predicted(cpus: u64, cgroups: u64, samples: bool) -> f64 {
    let slots = |wanted: u64, least: u64| wanted.clamp(least, 1 << 18).next_power_of_two();
    let rows = slots(4 * cgroups.max(if samples { 99 * cpus } else { 0 }), if samples { 2048 } else { 16384 });
    let ring = if samples { (2048 * 99 * cpus).min(4 << 20).max(256 * 99 * cpus) } else { 0 }
        .clamp(1 << 20, 64 << 20)
        .next_power_of_two();
    let own = if samples { (1 << 19) + 130_000 * cpus } else { (2 << 20) + 368 * slots(48 * cgroups, 32768) };
    (1_150_000 + 320 * (rows + 4608) + ring + 1000 * cpus + own) as f64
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
