//! Running many agents over one run of a workload, to see that sources and flags leave each other's counts alone.

use std::collections::BTreeMap;
use std::thread;

use tempfile::TempDir;

use crate::{Agent, Cgroup, Gated, Profile, Run, profiler, workload};

/// Rounds of the workload `every_source`.
pub const ROUNDS: u64 = 20;

/// Flags that must change no count. The workload stays on CPU 1, and no span of it is this long.
pub const FLAGS: [&[&str]; 5] =
    [&[], &["-C", "1"], &["--stacks"], &["--min-weight", "3600s"], &["-e", "{minor-faults/period=1/,cs}:S"]];

/// Every source that `profiler latency --help` lists, in each of its forms.
pub fn sources() -> Vec<String> {
    let help = Run::ok(profiler().args(["latency", "--help"])).stdout;
    let listed = help.split_once("\nSources:\n").expect("a list of sources").1.lines();
    let forms = |line: &str| {
        let form = line.split_whitespace().next().expect("a source");
        let forms = form
            .split_once('[')
            .map_or(vec![form.to_owned()], |(bare, _)| vec![bare.into(), form.replace(['[', ']'], "")]);
        forms.into_iter().map(|form| {
            assert!(
                !form.replace("NAME", "").replace("PATH:SYMBOL", "").contains(char::is_uppercase),
                "fill in {form}"
            );
            form.replace("NAME", "pread64").replace("PATH:SYMBOL", &format!("{}:timed", workload("every_source")))
        })
    };
    listed.take_while(|line| !line.is_empty()).flat_map(forms).collect()
}

/// An agent that samples every page fault, and times some sources.
pub struct Observer {
    agent: Agent,
    folder: TempDir,
}

impl Observer {
    pub fn start(cgroup: &Cgroup, sources: &[&str], flags: &[&str]) -> Self {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let (directory, sources) = (format!("--output-dir={}", folder.path().display()), sources.join(","));
        let own = ["--interval=1h", "-e", "page-faults/period=1,name=faults/", "--latency", &sources, &directory];
        Self { agent: Agent::on(cgroup, &[&own, flags].concat()), folder }
    }

    pub fn stop(mut self) -> Profile {
        // At its exit the agent waits two seconds for names, which is too little on an emulated CPU. For the page it waits longer.
        assert_eq!(self.agent.get("/").status, 200);
        self.agent.stop();
        let profile = Run::ok(profiler().arg("report").arg(self.folder.path()).arg("--format=json")).profile();
        profile.assert_adds_up();
        profile
    }
}

/// The count of each source in `cgroup`, and under `faults` the workload's page faults that have their stack.
pub fn counts(profile: &Profile, cgroup: &Cgroup) -> BTreeMap<String, u64> {
    let histograms = profile.cgroup(cgroup.path())["histograms"].as_object().expect("histograms");
    let counts = histograms.iter().map(|(source, it)| (source.clone(), it["count"].as_u64().expect("a count")));
    let faults = profile.sum("faults", |stack| stack.passes(&["main", "faults"]));
    counts.chain([("faults".into(), faults)]).collect()
}

/// Has the workload `every_source` do its rounds, each time woken from CPU 0.
pub fn run_rounds(workload: &mut Gated) {
    let wake = || {
        // SAFETY: the set is plain bits, and has the size that is given.
        unsafe {
            let mut first_cpu = std::mem::zeroed();
            libc::CPU_SET(0, &mut first_cpu);
            assert_eq!(libc::sched_setaffinity(0, size_of::<libc::cpu_set_t>(), &first_cpu), 0);
        }
        (0..ROUNDS).for_each(|_| _ = workload.work());
    };
    thread::scope(|scope| _ = scope.spawn(wake));
}
