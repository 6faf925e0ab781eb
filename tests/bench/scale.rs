//! How time and memory grow with cgroups, stacks and duration.

use std::fmt::Write as _;
use std::io::Write;
use std::ops::Range;
use std::time::{Duration, Instant};

use profiler_tests::{Cgroup, Gated, workload};

use crate::browser::Browser;
use crate::measure::{MB, Objects, Rounds, Tool, table, time_programs};
use crate::servers::Agent;
use crate::switches::ring;
use crate::watch::watch;

/// Sets a ring going without waiting for its end.
fn let_run(ring: &mut Gated) {
    ring.0.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
}

pub fn crowd() {
    let parent = Cgroup::new("crowd");
    let mut ring = ring(&parent, 1000, 1000, 1 << 40, 0);
    let_run(&mut ring);
    let mut agent = Agent::start(&format!("-vv --latency runq --max-overhead 100 -G {}", parent.path()));
    let [mut scrapes, mut drains, mut memory] = [(); 3].map(|()| Rounds::default());
    std::thread::sleep(Duration::from_secs(15));
    for _ in 0..7 {
        std::thread::sleep(Duration::from_secs(4));
        let (ms, text) = agent.scrape();
        assert!(text.contains("player-999"));
        scrapes.push(ms);
        agent.tool.observe();
        // The tables that are mapped into the process are in both figures, so this errs on the high side.
        memory.push((agent.tool.memory("VmRSS:") + agent.tool.objects.map_bytes) / MB);
    }
    let log = std::fs::read_to_string(agent.folder.path().join("log")).unwrap();
    let times = log.lines().filter(|line| line.starts_with("drained ")).filter_map(|line| line.rsplit(' ').next());
    times.for_each(|time| drains.push(crate::measure::milliseconds(time)));
    table("Descriptors | Drain ms | Scrape ms | RSS plus maps, MB");
    println!("| {} | {drains:.1} | {scrapes:.1} | {memory} |", Objects::of(agent.tool.process.id()).descriptors);
}

/// Prints the costs of a small and a ten times larger job.
fn compare(name: &str, rounds: u32, job: impl Fn(u32) -> Tool) {
    let mut figures = [(); 2].map(|()| [(); 2].map(|()| Rounds::default()));
    for _ in 0..rounds {
        for (size, [cpu, memory]) in [1, 10].into_iter().zip(&mut figures) {
            let tool = job(size);
            cpu.push(tool.cpu_seconds());
            memory.push((tool.peak_rss + tool.objects.map_bytes) / MB);
        }
    }
    let [[cpu, memory], [more_cpu, more_memory]] = &figures;
    let (of_cpu, of_memory) = (more_cpu.median() / cpu.median(), more_memory.median() / memory.median());
    println!(
        "| {name} | {cpu:.2} | {more_cpu:.2} | {of_cpu:.1} | {:.0} | {:.0} | {of_memory:.1} |",
        memory.median(),
        more_memory.median()
    );
}

const GROWTH: &str = "From, to | CPU s | CPU s, ten times | Ratio | MB | MB, ten times | Ratio";

pub fn growth() {
    let folder = tempfile::tempdir().unwrap();
    let capture = |args: String| Tool::run(folder.path(), &format!("exec $PROFILER_BIN {args} -o x.pb.gz 2>/dev/null"));
    table(GROWTH);
    compare("`latency runq`, 100 to 1,000 cgroups", 3, |size| {
        let parent = Cgroup::new("growth");
        let mut ring = ring(&parent, 100 * size, 100 * size, 1 << 40, 1000);
        let_run(&mut ring);
        capture(format!("latency runq --duration 3 -G {}", parent.path()))
    });
    compare("`record`, 10,000 to 100,000 stacks", 3, |size| {
        let cgroup = Cgroup::new("growth");
        // The workload's own CPU time goes to its own cgroup.
        let paths = format!(
            "echo $$ > {}/cgroup.procs; exec {} {} 20 0 > /dev/null",
            cgroup.dir().display(),
            workload("paths"),
            10_000 * size
        );
        std::fs::write(folder.path().join("paths"), paths).unwrap();
        Tool::run(
            folder.path(),
            &format!("exec $PROFILER_BIN record -e faults -c 1 -G {} -o x.pb.gz sh paths 2>/dev/null", cgroup.path()),
        )
    });
    compare("`serve`, 10 to 100 containers, each a process with 500 stacks of its own", 3, |size| {
        let parent = Cgroup::new("growth");
        let flags = "-e faults -c 1 --max-overhead 100 --interval 1h --output-dir files";
        let mut agent = Agent::start(&format!("-G {} {flags}", parent.path()));
        for index in 0..10 * size {
            let cgroup = parent.child(&index.to_string());
            // Each copy is another file, and so has other frames.
            let program = agent.folder.path().join(index.to_string());
            std::fs::copy(workload("paths"), &program).unwrap();
            Gated::start(cgroup.command(program).args(["500", "20", "0"])).work();
            agent.tool.observe();
        }
        agent.tool.process.signal(libc::SIGTERM);
        Tool::finish(std::slice::from_mut(&mut agent.tool));
        agent.tool
    });
    let redis = crate::servers::Redis::start();
    compare("`record` of redis at 999 Hz, 1.5 to 15 s", 3, |size| {
        capture(format!("record -F 999 --duration {}ms -G {}", 1500 * size, redis.cgroup.path()))
    });
}

/// One agent watches a container whose process sleeps, and another a thousand.
pub fn idle_containers() {
    const SECONDS: u64 = 30;
    const MANY: u32 = 1000;
    let (_timing, parents) = (time_programs(), [1, MANY].map(|count| (Cgroup::new("idle"), count)));
    let _sleepers = parents.each_ref().map(|(parent, count)| ring(parent, *count, *count, 1, 0));
    table("`serve` with | One idle container, % of a core | A thousand | Each further one, µs a second | And kB");
    for flags in ["", "--wall --memory --latency runq"] {
        let start =
            |(parent, _): &(Cgroup, u32)| Agent::start(&format!("-G {} --output-dir files {flags}", parent.path()));
        let mut agents = parents.each_ref().map(start);
        watch(&mut agents, None, 20);
        let used = watch(&mut agents, None, SECONDS);
        let [one, many] = [0, 1].map(|index| used[index].cpu() / SECONDS as f64);
        let [few_bytes, bytes] =
            [0, 1].map(|index| used[index].rss.median() + Objects::of(agents[index].tool.process.id()).map_bytes);
        let [each_us, each_kb] = [(many - one) * 1e6, (bytes - few_bytes) / 1e3].map(|all| all / f64::from(MANY - 1));
        println!("| `{flags}` | {:.3} | {:.3} | {each_us:.2} | {each_kb:.0} |", 100.0 * one, 100.0 * many);
    }
}

/// Stacks of 20 frames among 2,000 functions that branch as a program's do: little near the root, much near the leaves.
fn folded(stacks: Range<u64>) -> String {
    let mut text = String::new();
    for stack in stacks {
        let mut function = 1;
        text += "main";
        for depth in (0..20).rev() {
            function = (function * 31 + (stack >> depth & 1) * 977 + 7) % 2000;
            write!(text, ";service::module_{}::function_{function}", function % 40).unwrap();
        }
        writeln!(text, " {}", 1 + stack * 7919 % 100).unwrap();
    }
    text
}

pub fn page() {
    let folder = tempfile::tempdir().unwrap();
    // In one file, the million would be past the limit of size.
    for part in 0..10 {
        let stacks = folded(part * 100_000..(part + 1) * 100_000);
        std::fs::write(folder.path().join(format!("{part}.folded")), stacks).unwrap();
    }
    Tool::run(folder.path(), "$PROFILER_BIN report 0.folded -o 1.pb.gz; $PROFILER_BIN report *.folded -o 10.pb.gz");
    table(GROWTH);
    compare("`report -o x.html`, 100,000 to 1,000,000 stacks", 11, |size| {
        Tool::run(folder.path(), &format!("exec $PROFILER_BIN report {size}.pb.gz -o {size}.html"))
    });
    println!();
    table("Stacks | Page MB | Drawn in Chromium after, ms | With the browser's start, ms");
    for size in [1, 10] {
        let (page, [mut drawn, mut whole]) =
            (folder.path().join(format!("{size}.html")), [(); 2].map(|()| Rounds::default()));
        for _ in 0..3 {
            let start = Instant::now();
            let mut browser = Browser::open(&page);
            whole.push(start.elapsed().as_secs_f64() * 1e3);
            drawn.push(browser.eval("Number(document.documentElement.dataset.readyMs)").as_f64().unwrap());
        }
        println!("| {} | {:.1} | {drawn} | {whole} |", 100_000 * size, page.metadata().unwrap().len() as f64 / MB);
    }
}
