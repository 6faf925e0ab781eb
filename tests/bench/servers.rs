//! The whole cost of profiling a real server.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use profiler_tests::{Cgroup, Guard, Metrics, Run, free_port, wait_for_port, wait_until};
use tempfile::TempDir;

use crate::measure::{MB, Objects, Rounds, Tool, field, table, time_programs};

/// Debian's redis in a cgroup of its own, kept busy over loopback.
pub struct Redis {
    _load: Guard,
    server: Guard,
    port: u16,
    pub cgroup: Cgroup,
    pub folder: TempDir,
}

impl Redis {
    pub fn start() -> Self {
        let (cgroup, folder, port) = (Cgroup::new("redis"), tempfile::tempdir().unwrap(), free_port());
        let number = port.to_string();
        let mut server = cgroup.command("redis-server");
        let server = cgroup.spawn(
            server
                .args(["--bind", "127.0.0.1", "--port", &number, "--save", ""])
                .current_dir(&folder)
                .stdout(Stdio::null()),
        );
        wait_for_port(port);
        let load = ["-p", &number, "-P", "64", "-r", "100000", "-t", "set", "-n", "2000000000", "-q"];
        Self {
            _load: Guard::spawn(Command::new("redis-benchmark").args(load).stdout(Stdio::null())),
            server,
            port,
            cgroup,
            folder,
        }
    }

    /// How many commands it has served.
    pub fn commands(&self) -> f64 {
        let info = Run::ok(Command::new("redis-cli").args(["-p", &self.port.to_string(), "info", "stats"])).stdout;
        field(&info, "total_commands_processed:").unwrap()
    }
}

/// The three tools watch the same minute of the same process.
pub fn record_redis() {
    let (_timing, redis) = (time_programs(), Redis::start());
    let perf = |file: &str, stacks: &str| {
        let record =
            format!("perf record -qN -e cpu-clock -F 999 {stacks} -o {file} -p {} -- sleep 60", redis.server.id());
        format!("{record}; perf script --no-inline -i {file} > /dev/null")
    };
    let ours =
        format!("exec $PROFILER_BIN record -F 999 -G {} --duration 60 -o ours.pb.gz 2>/dev/null", redis.cgroup.path());
    let tools = [
        ("`profiler record`", "ours.pb.gz", ours),
        ("`perf record --call-graph dwarf`, `perf script`", "dwarf.data", perf("dwarf.data", "--call-graph dwarf")),
        ("`perf record -g`, `perf script`; stacks are cut", "fp.data", perf("fp.data", "-g")),
    ];
    let mut results = [(); 3].map(|()| [(); 5].map(|()| Rounds::default()));
    for _ in 0..crate::measure::long_rounds() {
        let mut running = tools.each_ref().map(|(.., script)| Tool::start(redis.folder.path(), script));
        Tool::finish(&mut running);
        for (((_, file, _), tool), rounds) in tools.iter().zip(running).zip(&mut results) {
            let file = redis.folder.path().join(file);
            let bytes = file.metadata().unwrap().len() as f64;
            let figures = [
                tool.cpu_seconds(),
                tool.objects.program_ns / 1e9,
                tool.peak_rss / MB,
                tool.objects.map_bytes / MB,
                bytes / MB,
            ];
            rounds.iter_mut().zip(figures).for_each(|(rounds, figure)| rounds.push(figure));
            std::fs::remove_file(file).unwrap();
        }
    }
    table("60 s at 999 Hz | CPU s | eBPF s | Peak RSS MB | Maps MB | File MB | CPU, of ours | Bytes, of ours");
    for ((name, ..), [cpu, ebpf, rss, maps, bytes]) in tools.iter().zip(&results) {
        let (of_cpu, of_bytes) = (cpu.median() / results[0][0].median(), bytes.median() / results[0][4].median());
        println!(
            "| {name} | {cpu:.2} | {:.2} | {:.0} | {:.0} | {:.2} | {of_cpu:.1} | {of_bytes:.0} |",
            ebpf.median(),
            rss.median(),
            maps.median(),
            bytes.median()
        );
    }
}

/// `profiler serve` on loopback.
pub struct Agent {
    pub tool: Tool,
    pub port: u16,
    pub folder: TempDir,
}

impl Agent {
    /// Its stderr goes to `log` in its folder.
    pub fn start(flags: &str) -> Self {
        Self::of_build("$PROFILER_BIN", flags)
    }

    pub fn of_build(program: &str, flags: &str) -> Self {
        let (port, folder) = (free_port(), tempfile::tempdir().unwrap());
        let mut tool =
            Tool::start(folder.path(), &format!("exec {program} serve --listen 127.0.0.1:{port} {flags} 2> log"));
        wait_until("the agent is capturing", || {
            std::thread::sleep(Duration::from_millis(40));
            tool.observe_memory();
            std::fs::read_to_string(folder.path().join("log")).is_ok_and(|log| log.contains("listening on"))
        });
        Self { tool, port, folder }
    }

    /// The sum of the series of a metric.
    pub fn metric(&self, name: &str) -> f64 {
        Metrics(self.scrape().1).sum(name, &[])
    }

    /// The files in `files` of its folder, oldest first.
    pub fn files(&self) -> Vec<PathBuf> {
        let entries = self.folder.path().join("files").read_dir().unwrap().map(|entry| entry.unwrap().path());
        let mut files = Vec::from_iter(entries.filter(|path| path.extension().is_some_and(|ending| ending == "gz")));
        files.sort();
        files
    }

    /// The milliseconds that a scrape takes, and its text.
    pub fn scrape(&self) -> (f64, String) {
        let (start, mut text) = (Instant::now(), String::new());
        let mut stream = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        stream.write_all(b"GET /metrics HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n").unwrap();
        stream.read_to_string(&mut text).unwrap();
        assert!(text.contains(" 200 "), "{text}");
        (start.elapsed().as_secs_f64() * 1e3, text)
    }
}

pub fn serve_redis() {
    const WINDOW: Duration = Duration::from_secs(30);
    let (_timing, redis) = (time_programs(), Redis::start());
    let mut agent = Agent::start(&format!("-G {}", redis.cgroup.path()));
    let [mut own, mut programs, mut rss] = [(); 3].map(|()| Rounds::default());
    for window in 0..=3 {
        let before = agent.tool.cpu_seconds();
        let cost = Objects::during(agent.tool.process.id(), || {
            for _ in 0..2 {
                std::thread::sleep(WINDOW / 2);
                agent.scrape();
            }
        });
        // The first window holds the start, and the first reading of every file.
        if window > 0 {
            own.push(100.0 * (agent.tool.cpu_seconds() - before) / WINDOW.as_secs_f64());
            programs.push(100.0 * cost.program_ns / WINDOW.as_nanos() as f64);
            rss.push(agent.tool.memory("VmRSS:") / MB);
        }
        agent.tool.observe();
    }
    table("Userspace, % of a core | eBPF, % of a core | RSS MB | Peak RSS MB | Maps MB");
    println!(
        "| {own:.3} | {programs:.3} | {rss} | {:.0} | {:.0} |",
        agent.tool.peak_rss / MB,
        agent.tool.objects.map_bytes / MB
    );
}
