//! Without root, inside namespaces, and under the systemd unit's terms.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use profiler_tests::{Agent, Cgroup, Run, profiler_path, workload};

use super::deployed;

/// The capabilities of the systemd unit, without their prefix.
fn capabilities() -> Vec<String> {
    let unit = deployed("profiler.service");
    let list = unit.lines().find_map(|line| line.strip_prefix("AmbientCapabilities=")).unwrap();
    list.split(' ').map(|name| name.trim_start_matches("CAP_").into()).collect()
}

/// Runs the binary as `nobody`, with these capabilities and no way to more.
fn unprivileged(capabilities: &[String]) -> Command {
    let list: String = capabilities.iter().map(|name| format!(",+{}", name.to_lowercase())).collect();
    let mut command = Command::new("setpriv");
    command.args(["--reuid=65534", "--regid=65534", "--clear-groups", "--no-new-privs"]);
    command.args(["--inh-caps", "--ambient-caps", "--bounding-set"].map(|set| format!("{set}=-all{list}")));
    command.arg(profiler_path()).env_remove("DEBUGINFOD_URLS");
    command
}

/// A copy of `busy` that only root may read.
fn private_program(folder: &Path) -> PathBuf {
    let program = folder.join("private");
    fs::copy(workload("busy"), &program).unwrap();
    fs::set_permissions(&program, Permissions::from_mode(0o700)).unwrap();
    program
}

/// Runs each capturing subcommand on the cgroup at `path`, where `busy` runs with a limit, and so reads a clock.
fn main_cases(profiler: impl Fn() -> Command, path: &str) {
    let capture = |args: &[&str]| {
        Run::ok(profiler().args(args).args(["-G", path, "--duration=500ms", "-o", "-", "--format=json"])).profile()
    };
    let recorded = capture(&["record", "-F", "999"]);
    recorded.assert_adds_up();
    recorded.assert_share(0.9, |stack| stack.cgroup == path && stack.passes(&["_start", "main", "busy_loop"]));
    let counted = capture(&["stat", "-e", "task-clock,cs"]);
    counted.assert_counters_add_up();
    assert!(counted.total("task-clock") > 0);
    let waits = capture(&["latency", "syscall", "--stacks"]);
    assert!(waits.share("syscall", |stack| stack.has("main")) > 0.9);

    let agent = Agent::start(profiler().args(["serve", "-G", path, "-F", "999", "--latency=runq,syscall"]));
    let served = agent.profile(&format!("seconds=1&cgroup={path}"));
    assert!(served.share("cpu", |stack| stack.passes(&["_start", "main", "busy_loop"])) > 0.9);
    let metrics = agent.metrics();
    assert!(metrics.cpu_ns(Some(path)) > 0 && metrics.sum("latency_seconds_count", &[("cgroup", path)]) > 0.0);
}

#[test]
fn the_main_cases_pass_without_root() {
    let (cgroup, folder) = (Cgroup::new("nobody"), tempfile::tempdir().unwrap());
    let program = private_program(folder.path());
    let _busy = cgroup.spawn(Command::new(&program).arg("600000"));
    fs::remove_file(program).unwrap();
    main_cases(|| unprivileged(&capabilities()), cgroup.path());
}

#[test]
fn a_smaller_set_loses_only_what_the_docs_say() {
    let (cgroup, folder) = (Cgroup::new("fewer"), tempfile::tempdir().unwrap());
    let _busy = cgroup.spawn(&mut Command::new(private_program(folder.path())));
    let _reader = cgroup.spawn(Command::new("cat").arg("/dev/zero").stdout(std::process::Stdio::null()));
    let without = |lost: &[&str]| {
        let mut command = unprivileged(&Vec::from_iter(capabilities().into_iter().filter(|it| !lost.contains(&&**it))));
        command.args(["serve", "-G", cgroup.path(), "-F", "999"]);
        command
    };
    for (lost, names) in [
        (&[][..], [true, true]),
        (&["CHECKPOINT_RESTORE"], [true, true]),
        (&["SYSLOG"], [true, false]),
        (&["SYS_PTRACE", "DAC_READ_SEARCH", "SYSLOG", "CHECKPOINT_RESTORE"], [false, false]),
    ] {
        let profile = Agent::start(&mut without(lost)).profile("seconds=1");
        let named = ["busy_loop", "vfs_read_[k]"].map(|frame| profile.share("cpu", |stack| stack.has(frame)) > 0.0);
        assert_eq!(named, names, "without {lost:?}");
    }
    assert!(Run::exits(without(&["BPF"]).arg("--listen=0"), 1).stderr.contains("CAP_BPF"));
}

#[test]
fn the_main_cases_pass_inside_pid_mount_and_cgroup_namespaces() {
    let container = Cgroup::new("container");
    let _app = container.child("app");
    let kind = if Cgroup::is_v1() { "cgroup -o perf_event" } else { "cgroup2" };
    let script = format!(
        "set -e; umount -R /sys/fs/cgroup; mount -t {kind} none /sys/fs/cgroup
         {} 600000 & echo $! > /sys/fs/cgroup/app/cgroup.procs; exec \"$@\"",
        workload("busy")
    );
    let inside = || {
        let (mut command, profiler) = (container.command("unshare"), unprivileged(&capabilities()));
        command.args(["--pid", "--mount", "--cgroup", "--fork", "--mount-proc", "sh", "-c", &script, "sh"]);
        command.arg(profiler.get_program()).args(profiler.get_args()).env_remove("DEBUGINFOD_URLS");
        command
    };
    main_cases(inside, "/app");
}

#[test]
fn systemd_accepts_the_unit_and_the_manifest_has_the_same_capabilities() {
    let folder = tempfile::tempdir().unwrap();
    let unit = folder.path().join("profiler.service");
    let binary = fs::canonicalize(profiler_path()).unwrap();
    fs::write(&unit, deployed("profiler.service").replace("/usr/local/bin/profiler", binary.to_str().unwrap()))
        .unwrap();
    let verified = Run::ok(Command::new("systemd-analyze").arg("verify").arg(&unit));
    assert!(!verified.stderr.contains("profiler.service"), "{}", verified.stderr);
    Run::ok(Command::new("systemd-analyze").args(["security", "--offline=true", "--threshold=35"]).arg(&unit));
    assert!(deployed("daemonset.yaml").contains(&format!("add: [{}]", capabilities().join(", "))));
}
