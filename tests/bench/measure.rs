//! What a tool costs: its CPU time, its memory, and the time and memory of its eBPF objects.

use std::collections::BTreeMap;
use std::fmt;
use std::fs;
use std::os::fd::{FromRawFd, OwnedFd};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use profiler_tests::{Cgroup, Guard, wait_until};

pub const MB: f64 = 1e6;

/// The results of several rounds, shown as their median and range.
#[derive(Clone, Default)]
pub struct Rounds(Vec<f64>);

impl Rounds {
    pub fn push(&mut self, value: f64) {
        self.0.insert(self.0.partition_point(|&other| other < value), value);
    }

    pub fn median(&self) -> f64 {
        self.0[self.0.len() / 2]
    }

    /// The median, and the range in which the median of endless rounds lies with 95% confidence. That follows from the ranks alone.
    pub fn with_confidence(&self) -> String {
        let rounds = self.0.len() as f64;
        let outside = ((rounds - 1.96 * rounds.sqrt()) / 2.0 - 0.5).max(0.0) as usize;
        format!("{:.1} ({:.1} to {:.1})", self.median(), self.0[outside], self.0[self.0.len() - 1 - outside])
    }

    pub fn highest(&self) -> f64 {
        self.0[self.0.len() - 1]
    }
}

impl fmt::Display for Rounds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = f.precision().unwrap_or(0);
        write!(f, "{:.digits$} ({:.digits$} to {:.digits$})", self.median(), self.0[0], self.0[self.0.len() - 1])
    }
}

/// Prints the head of a table whose columns are between the bars.
pub fn table(columns: &str) {
    println!("| {columns} |\n|{}", " --- |".repeat(columns.split('|').count()));
}

/// The other build of the profiler that was given with `--against`.
pub fn other_build() -> Option<String> {
    std::env::var("PROFILER_AGAINST").ok().filter(|path| !path.is_empty())
}

/// Has the kernel time every eBPF program until the result is dropped.
pub fn time_programs() -> OwnedFd {
    const BPF_ENABLE_STATS: i32 = 32;
    let run_time = 0u32;
    // SAFETY: the attributes are this one number, and the new descriptor has no other owner.
    unsafe {
        let fd = libc::syscall(libc::SYS_bpf, BPF_ENABLE_STATS, &raw const run_time, 4);
        assert!(fd >= 0, "BPF_ENABLE_STATS needs root");
        OwnedFd::from_raw_fd(fd as i32)
    }
}

/// The number after `name` at the start of a line.
pub fn field(text: &str, name: &str) -> Option<f64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

/// The eBPF objects of a process.
#[derive(Clone, Copy, Default)]
pub struct Objects {
    pub program_ns: f64,
    pub runs: f64,
    pub map_bytes: f64,
    pub descriptors: usize,
}

impl Objects {
    pub fn of(pid: u32) -> Self {
        let entries = fs::read_dir(format!("/proc/{pid}/fdinfo")).into_iter().flatten().flatten();
        let infos: Vec<_> = entries.filter_map(|entry| fs::read_to_string(entry.path()).ok()).collect();
        // An object may be open more than once.
        let sum = |id: &str, name: &str| {
            let by_id: BTreeMap<_, _> =
                infos.iter().filter_map(|info| Some((field(info, id)? as u64, field(info, name)?))).collect();
            by_id.values().fold(0.0, |sum, value| sum + value)
        };
        let (program_ns, runs) = (sum("prog_id:", "run_time_ns:"), sum("prog_id:", "run_cnt:"));
        Self { program_ns, runs, map_bytes: sum("map_id:", "memlock:"), descriptors: infos.len() }
    }

    /// The time and the runs of the programs of `pid` while `work` runs.
    pub fn during(pid: u32, work: impl FnOnce()) -> Self {
        let before = Self::of(pid);
        work();
        let after = Self::of(pid);
        Self { program_ns: after.program_ns - before.program_ns, runs: after.runs - before.runs, ..after }
    }
}

/// Starts a peer, and returns once its programs have run.
pub fn start_peer(command: &mut Command, provoke: impl Fn()) -> Guard {
    let peer = Guard::spawn(command.stdout(Stdio::null()).stderr(Stdio::null()));
    wait_until("the peer is attached", || {
        provoke();
        Objects::of(peer.id()).runs > 0.0
    });
    std::thread::sleep(Duration::from_millis(200));
    peer
}

/// A tool in a cgroup of its own, so that all its processes are counted.
pub struct Tool {
    pub process: Guard,
    cgroup: Cgroup,
    pub peak_rss: f64,
    /// As last seen while it was capturing.
    pub objects: Objects,
}

impl Tool {
    /// Runs a shell script in `folder`. `$PROFILER_BIN` is the profiler.
    pub fn start(folder: &Path, script: &str) -> Self {
        let cgroup = Cgroup::new("tool");
        let process = cgroup.spawn(cgroup.command("sh").args(["-ec", script]).current_dir(folder).stdin(Stdio::null()));
        Self { process, cgroup, peak_rss: 0.0, objects: Objects::default() }
    }

    /// Runs a script to its end.
    pub fn run(folder: &Path, script: &str) -> Self {
        let mut tools = [Self::start(folder, script)];
        Self::finish(&mut tools);
        tools.into_iter().next().unwrap()
    }

    /// Watches tools until all have ended.
    pub fn finish(tools: &mut [Self]) {
        while tools.iter_mut().map(Self::observe).filter(|&running| running).count() > 0 {
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// Takes note of its memory and its objects, and says whether it is still running.
    pub fn observe(&mut self) -> bool {
        let objects = Objects::of(self.process.id());
        if objects.runs >= self.objects.runs && objects.map_bytes >= self.objects.map_bytes {
            self.objects = objects;
        }
        self.observe_memory()
    }

    pub fn observe_memory(&mut self) -> bool {
        self.peak_rss = self.peak_rss.max(self.memory("VmHWM:"));
        // This resets the high-water marks, so that peaks of different moments are not added up.
        self.cgroup.pids().into_iter().for_each(|pid| _ = fs::write(format!("/proc/{pid}/clear_refs"), "5"));
        self.process.try_wait().unwrap().inspect(|status| assert!(status.success(), "a tool failed")).is_none()
    }

    /// The sum over its processes of a line of `/proc/PID/status`, in bytes.
    pub fn memory(&self, name: &str) -> f64 {
        let each = |pid: u32| field(&fs::read_to_string(format!("/proc/{pid}/status")).ok()?, name);
        self.cgroup.pids().into_iter().filter_map(each).sum::<f64>() * 1024.0
    }

    /// How often the threads that it has now have gone to sleep, and so been woken.
    pub fn wake_ups(&self) -> f64 {
        let tasks = self.cgroup.pids().into_iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task"))).flatten();
        let statuses = tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("status")).ok());
        statuses.filter_map(|status| field(&status, "voluntary_ctxt_switches:")).sum()
    }

    /// All that the kernel has allocated for it, which is mostly maps. It needs the memory controller on cgroup v2, as guests have.
    pub fn kernel_memory(&self) -> f64 {
        field(&fs::read_to_string(self.cgroup.dir().join("memory.stat")).unwrap(), "kernel ").unwrap()
    }

    /// User and system time.
    pub fn cpu_seconds(&self) -> f64 {
        cpu_seconds(self.cgroup.path())
    }
}

/// The user and system time of the cgroup at `path`.
pub fn cpu_seconds(path: &str) -> f64 {
    let stat = fs::read_to_string(Cgroup::mount().join(&path[1..]).join("cpu.stat")).expect("cgroup v2, for CPU time");
    field(&stat, "usage_usec").unwrap() / 1e6
}

/// A script for `unshare -m sh -c` that runs its arguments with tracefs mounted, which the peers need.
pub const WITH_TRACEFS: &str = r#"mount -t tracefs none /sys/kernel/tracing 2>/dev/null; exec "$0" "$@""#;

/// How often a measurement that takes minutes is repeated.
pub fn long_rounds() -> usize {
    std::env::var("PROFILER_LONG_ROUNDS").map_or(3, |rounds| rounds.parse().expect("a number of rounds"))
}

/// Reads a time as the profiler's log writes it.
pub fn milliseconds(time: &str) -> f64 {
    let units = [("µs", 1e-3), ("ms", 1.0), ("s", 1e3)];
    units
        .iter()
        .find_map(|(unit, factor)| Some(time.strip_suffix(unit)?.parse::<f64>().ok()? * factor))
        .expect("a time")
}
