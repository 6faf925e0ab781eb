//! A long run of the agent while cgroups and processes come and go. `cargo xtask soak` makes it longer.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use crate::{Agent, Cgroup, Gated, Profile, Run, profiler, workload};

/// In 20 minutes, that makes 10,000 cgroups and 100,000 processes.
const MS_PER_CGROUP: u64 = 120;
const PROCESSES_PER_CGROUP: u64 = 10;
const FAULTS: u64 = 3;
/// The agent keeps up to 64 intervals for its page, so its memory is meant to grow until there have been that many.
const WARM_UP_INTERVALS: usize = 70;

/// What an agent holds. Beside anonymous memory it has tables of a fixed size, and pages of files, which the kernel
/// reclaims when it likes.
#[derive(Clone, Copy, Debug, Default)]
struct Held {
    resident: u64,
    anonymous: u64,
    /// The child that names code leaves when idle, and then counts as it was last seen.
    anonymous_of_child: u64,
    descriptors: u64,
}

fn anonymous_bytes(pid: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    Some(status.split_once("RssAnon:")?.1.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

impl Held {
    fn update(&mut self, agent: &Agent) {
        let pid = agent.process.id().to_string();
        let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
        let children: String =
            threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("children")).ok()).collect();
        *self = Self {
            resident: agent.metrics().sum("agent_resident_memory_bytes", &[]) as u64,
            anonymous: anonymous_bytes(&pid).unwrap(),
            anonymous_of_child: children
                .split_whitespace()
                .filter(|pid| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|it| it == "profiler-names\n"))
                .find_map(anonymous_bytes)
                .unwrap_or(self.anonymous_of_child),
            descriptors: fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count() as u64,
        };
    }

    fn median(all: &[Self]) -> Self {
        let of =
            |figure: fn(&Self) -> u64| *Vec::from_iter(all.iter().map(figure)).select_nth_unstable(all.len() / 2).1;
        Self {
            resident: of(|held| held.resident),
            anonymous: of(|held| held.anonymous),
            anonymous_of_child: of(|held| held.anonymous_of_child),
            descriptors: of(|held| held.descriptors),
        }
    }
}

/// Sets its flag when it is dropped, which a panic does too.
struct Ends<'a>(&'a AtomicBool);

impl Drop for Ends<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// Checks that memory and descriptors are flat and that nothing is lost, over about so many `seconds`. The agent also gets `flags`.
///
/// Each of `workers` is run again and again, and is given a cgroup of the target. `inspect` sees all that was saved, part by part.
pub fn run(seconds: u64, flags: &[&str], workers: &[&(dyn Fn(&Cgroup) + Sync)], mut inspect: impl FnMut(&Profile)) {
    let seconds: u64 = env::var("PROFILER_SOAK_SECONDS").map_or(seconds, |seconds| seconds.parse().unwrap());
    let cgroups = seconds * 1000 / MS_PER_CGROUP;
    let (target, folder) = (Cgroup::new("soak"), tempfile::tempdir().unwrap());
    let (parent, of_workers) = (target.child("churn"), target.child("workers"));
    let [processes, faults, count, pause] =
        [cgroups * PROCESSES_PER_CGROUP, FAULTS, cgroups, MS_PER_CGROUP * 1000].map(|number| number.to_string());
    let mut churn = Gated::start(
        parent.command(workload("churn")).args([processes, faults]).arg(parent.dir()).args([count, pause]),
    );
    let directory = format!("--output-dir={}", folder.path().display());
    let interval = format!("--interval={}ms", (seconds * 3).clamp(100, 2000));
    let scopes = format!("{},{}", parent.path(), target.path());
    let events = ["serve", "-e", "page-faults/period=1/,cpu-clock", "-G", &scopes, "--max-overhead=100"];
    let mut agent =
        Agent::start(profiler().args(events).args([&interval, "--series-grace=2s", &directory]).args(flags));

    let (began, mut held, mut history) = (Instant::now(), Held::default(), Vec::new());
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            let _ends = Ends(&is_over);
            churn.work()
        });
        for worker in workers {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    worker(&of_workers);
                }
            });
        }
        while !is_over.load(Relaxed) {
            held.update(&agent);
            if fs::read_dir(&folder).unwrap().count() > WARM_UP_INTERVALS {
                history.push(held);
            }
            thread::sleep(Duration::from_millis(500));
        }
    });
    agent.stop();

    assert!(history.len() >= 4, "the run ended before the warm-up did");
    let quarters = [0, 1, 2, 3].map(|n| Held::median(&history[n * history.len() / 4..(n + 1) * history.len() / 4]));
    println!("{cgroups} cgroups in {:.0?}; medians by quarter, after the warm-up:", began.elapsed());
    quarters.iter().for_each(|quarter| println!("{quarter:?}"));
    let [first, .., last] = quarters;
    let most = |before: u64| before + (before / 10).max(2_000_000);
    assert!(last.anonymous <= most(first.anonymous), "the agent grows");
    assert!((1..=most(first.anonymous_of_child)).contains(&last.anonymous_of_child), "its child grows");
    assert!(last.descriptors <= first.descriptors + 2, "descriptors pile up");
    assert!(last.resident > last.anonymous, "the metric leaves memory out");

    // Merged a few at a time, since all of a long run is more than a JSON reader should hold.
    let mut files: Vec<_> = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    let (mut named, mut faults) = (BTreeSet::new(), 0);
    for files in files.chunks(10) {
        let profile = Run::ok(profiler().arg("report").args(files).args(["-o", "-", "--format=json"])).profile();
        assert_eq!(profile.json["samples"]["dropped"], serde_json::json!({}));
        assert_eq!(profile.sum("page-faults", |_| true), profile.total("page-faults"));
        assert_eq!(profile.json["samples"]["seen"], profile.json["samples"]["kept"]);
        inspect(&profile);
        for stack in profile.stacks().filter(|stack| stack.has("short_lived") && stack.value("page-faults") > 0) {
            named.insert(stack.cgroup.to_owned());
            faults += stack.value("page-faults");
        }
    }
    assert_eq!(named, (0..cgroups).map(|index| format!("{}/brief-{index}", parent.path())).collect());
    assert!(faults >= cgroups * PROCESSES_PER_CGROUP * FAULTS, "{faults}");
}
