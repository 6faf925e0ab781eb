//! The promises under load and faults, and beside perf.

use std::collections::BTreeSet;
use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

use profiler_tests::{Cgroup, Gated, Guard, Live, Profile, Run, assert_near, capture, profiler, wait_until, workload};

/// `perf stat` on one event of a cgroup. It counts while its command, which echoes a line, waits for that line.
struct PerfStat(Gated, tempfile::NamedTempFile);

impl PerfStat {
    fn start(event: &str, cgroup: &Cgroup) -> Self {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut perf = Command::new("perf");
        perf.args(["stat", "-a", "-x,", "-e", event, "-G", &cgroup.path()[1..], "-o"]).arg(file.path());
        Self(Gated::start(perf.args(["sh", "-c", "echo ready; read line || true"])), file)
    }

    fn count(mut self) -> u64 {
        assert!(self.0.0.wait().unwrap().success());
        let text = fs::read_to_string(self.1.path()).unwrap();
        text.lines()
            .last()
            .and_then(|line| line.split(',').next()?.parse().ok())
            .unwrap_or_else(|| panic!("no count in {text}"))
    }
}

fn samples(profile: &Profile, fate: &str) -> u64 {
    profile.json["samples"][fate].as_u64().unwrap()
}

#[test]
fn two_profilers_and_perf_each_get_the_whole_count() {
    let cgroup = Cgroup::new("shared");
    let mut worker = Gated::start(cgroup.command(workload("two_children")).args(["fork", "100000"]));
    let every =
        Live::start(["record", "-e", "page-faults", "-c", "1", "-G", cgroup.path(), "--drain-interval", "10ms"]);
    let read = Live::start(["record", "-e", "{cpu-clock,page-faults}:S", "-F", "5000", "-G", cgroup.path()]);
    let perf = PerfStat::start("page-faults", &cgroup);
    worker.work();
    let (count, every, read) = (perf.count(), every.stop(), read.stop());
    every.assert_adds_up();
    read.assert_adds_up();
    assert_near(count, 100_000, 0.5);
    assert_eq!(
        [samples(&every, "seen") + samples(&every, "skipped"), every.total("page-faults"), read.total("page-faults")],
        [count; 3]
    );
}

#[test]
fn a_fork_storm_is_followed_to_the_last_child() {
    let profile =
        profiler_tests::capture(["record", "-e", "page-faults", "-c", "1", "--", &workload("churn"), "5000", "2"]);
    profile.assert_adds_up();
    let pids: BTreeSet<_> = profile.stacks().map(|stack| stack.pid).collect();
    assert_eq!(profile.json["samples"]["dropped"], serde_json::json!({}));
    assert_eq!(pids.len(), 5001);
}

#[test]
fn a_storm_of_switches_is_counted() {
    let cgroup = Cgroup::new("switches");
    let mut players = Gated::start(cgroup.command(workload("ping_pong")).arg("200000"));
    let group = "{cpu-clock,context-switches}:S";
    let by_cgroup = Live::start(["record", "-e", group, "-G", cgroup.path()]);
    let by_thread = Live::start(["record", "-e", group, "-p", &players.pid()]);
    let waits = Live::start(["latency", "runq", "-G", cgroup.path()]);
    let perf = PerfStat::start("context-switches", &cgroup);
    let own_count = players.work()[0];
    let count = perf.count();
    assert_near(count, own_count, 0.01);
    let (by_cgroup, by_thread) = (by_cgroup.stop(), by_thread.stop());
    by_cgroup.assert_adds_up();
    by_thread.assert_adds_up();
    assert_eq!(by_cgroup.total("context-switches"), count);
    // Some sandboxes run no program at the switches of their own tasks. The guests check that these are exact.
    assert_near(by_thread.total("context-switches"), count, 0.1);
    assert_near(samples(&waits.stop(), "seen"), count, 0.1);
}

#[test]
fn a_profiler_that_was_stopped_for_half_a_minute_loses_no_value() {
    let cgroup = Cgroup::new("stopped");
    let mut endless = cgroup.spawn(
        cgroup
            .command(workload("paths"))
            .args(["1000000000000", "30", "2000"])
            .stdin(Stdio::null())
            .stdout(Stdio::null()),
    );
    let mut faulter = Gated::start(cgroup.command(workload("paths")).args(["50000", "1", "0"]));
    let mut live = Live::start(["record", "-e", "{cpu-clock,page-faults}:S", "-F", "2000", "-G", cgroup.path()]);
    live.process.signal(libc::SIGSTOP);
    faulter.work();
    std::thread::sleep(Duration::from_secs(30));
    live.process.signal(libc::SIGCONT);
    let profile = live.stop();
    profile.assert_adds_up();
    assert_near(profile.total("page-faults"), 50_000, 0.5);
    assert!(samples(&profile, "kept") < samples(&profile, "seen"), "no table ran full: {}", profile.json["samples"]);
    assert!(endless.try_wait().unwrap().is_none());
}

/// The eBPF objects that a process holds, as the kinds and ids that bpftool knows them by.
fn objects_of(pid: u32) -> BTreeSet<(String, u64)> {
    let infos = fs::read_dir(format!("/proc/{pid}/fdinfo"))
        .unwrap()
        .flatten()
        .filter_map(|entry| fs::read_to_string(entry.path()).ok());
    let object =
        |line: &str| line.split_once("_id:").and_then(|(kind, id)| Some((kind.to_owned(), id.trim().parse().ok()?)));
    infos
        .flat_map(|info| info.lines().filter_map(object).collect::<Vec<_>>())
        .filter(|(kind, _)| KINDS.contains(&kind.as_str()))
        .collect()
}

const KINDS: [&str; 3] = ["prog", "map", "link"];

fn objects_in_kernel() -> BTreeSet<(String, u64)> {
    let list = |kind: &'static str| {
        let listed: Vec<serde_json::Value> =
            serde_json::from_str(&Run::of(Command::new("bpftool").args(["-j", kind, "show"])).stdout).unwrap();
        listed.into_iter().filter_map(move |object| Some((kind.to_owned(), object["id"].as_u64()?)))
    };
    KINDS.into_iter().flat_map(list).collect()
}

#[test]
fn sigkill_at_any_moment_leaves_nothing_behind() {
    let (cgroup, folder) = (Cgroup::new("killed"), tempfile::tempdir().unwrap());
    let mut target = cgroup.spawn(&mut cgroup.command(workload("busy")));
    let start = || {
        let args = [
            "record",
            "-e",
            "{cpu-clock,page-faults}:S",
            "-F",
            "5000",
            "--duration",
            "50ms",
            "-G",
            cgroup.path(),
            "-o",
            "x.json",
        ];
        Guard::spawn(profiler().args(args).current_dir(folder.path()).stderr(Stdio::null()))
    };
    let began = std::time::Instant::now();
    assert!(start().wait().unwrap().success());
    let (lifetime, mut held, mut random) = (began.elapsed(), BTreeSet::new(), 1u32);
    for _ in 0..100 {
        let mut victim = start();
        random = random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        std::thread::sleep(lifetime.mul_f64(f64::from(random) / f64::from(u32::MAX)));
        victim.signal(libc::SIGSTOP);
        if victim.try_wait().unwrap().is_none() {
            held.extend(objects_of(victim.id()));
        }
        drop(victim);
        let files: Vec<_> = fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path()).collect();
        // A file that is about to replace another has a name of its own for an instant, but is whole by then.
        files.iter().for_each(|file| Profile::read(file).assert_adds_up());
    }
    assert!(KINDS.iter().all(|kind| held.iter().any(|(held, _)| held == kind)), "{held:?}");
    wait_until("the kernel has freed every object", || objects_in_kernel().is_disjoint(&held));
    assert!(target.try_wait().unwrap().is_none() && cgroup.pids() == [target.id()]);
    assert!(!fs::read_to_string(format!("/proc/{}/stat", target.id())).unwrap().contains(") T "));
}

/// The workload has one CPU nearly to itself, so that it is fast enough on a busy machine too.
#[test]
fn a_storm_of_page_faults_is_sampled_more_thinly_and_a_leak_in_it_has_its_bytes() {
    let leak = workload("leak");
    let profile = capture(["memory", "--", "taskset", "-c", "0", "nice", "-n", "-20", &leak, "1000", "7"]);
    assert!(profile.notes().iter().any(|note| note.contains("500 MB a second")), "{}", profile.stderr);
    assert_eq!(profile.json["columns"][0]["sample_bytes"], 512 << 10);
    let pid = profile.stacks().find(|stack| stack.has("leak")).unwrap().pid;
    assert_near(profile.process_memory(pid)["sampled"].as_u64().unwrap(), 1_008_000_000, 10.0);
    assert_near(profile.bytes("resident", "leak"), 1_008_000_000, 10.0);
}
