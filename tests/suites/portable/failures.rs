//! What goes wrong gets one clear message, and what was captured is not lost.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use profiler_tests::{Cgroup, Gated, Live, Profile, Run, capture, profiler, profiler_path, workload};

#[track_caller]
fn assert_refused(command: &mut Command, code: i32, cause: &str) {
    let run = Run::exits(command.current_dir(std::env::temp_dir()), code);
    assert!(run.stderr.starts_with("error: ") && run.stderr.contains(cause), "{}", run.stderr);
    assert!(run.stderr.matches("error:").count() == 1 && run.stdout.is_empty(), "{run:?}");
}

#[test]
fn wrong_input_is_named_before_the_command_runs() {
    let cases: [(&[&str], i32, &str); 10] = [
        (&["record", "-e", "page-fautls"], 2, "page-faults"),
        (&["record", "-G", "no/such"], 1, "no cgroup `no/such`"),
        (&["record", "-G", " "], 2, "-G"),
        (&["record", "-p", "4194303"], 1, "no process 4194303"),
        (&["record", "-p", "one"], 2, "`one`"),
        (&["record", "-o", "/no/such/folder/x.json"], 1, "/no/such/folder"),
        (&["record", "-C", "4000"], 1, "online"),
        (&["record", "--weight=count"], 2, "tracepoint"),
        (&["latency", "runqueue"], 2, "runq, offcpu"),
        (&["latency", "fn:/no/such:main"], 1, "/no/such"),
    ];
    for (args, code, cause) in cases {
        assert_refused(profiler().args(args).args(["--", "echo", "ran"]), code, cause);
    }
    assert_refused(profiler().arg("record"), 2, "nothing to profile");
    assert_refused(profiler().args(["record", "--", "no-such-program"]), 1, "PATH");
}

#[test]
fn missing_rights_are_named() {
    // The binary may lie in a folder that others cannot enter.
    let binary = std::fs::File::open(profiler_path()).unwrap();
    let mut command = Command::new("/proc/self/fd/0");
    assert_refused(
        command.stdin(binary).uid(65534).args(["record", "-o", "-", "--", "/bin/true"]),
        1,
        "CAP_BPF and CAP_PERFMON",
    );
}

/// Runs the profiler with `args` in a mount namespace of its own, after `script`.
fn after_mounts(script: &str, args: &[&str]) -> Command {
    let mut command = Command::new("unshare");
    command.args(["-m", "sh", "-c", &format!(r#"{script} && exec "$0" "$@""#)]).arg(profiler_path()).args(args);
    command
}

#[test]
fn a_kernel_without_btf_is_named() {
    assert_refused(
        &mut after_mounts("mount -t tmpfs none /sys/kernel/btf", &["record", "-o", "-", "--", "true"]),
        1,
        "CONFIG_DEBUG_INFO_BTF",
    );
}

#[test]
fn a_full_disk_costs_only_the_output_that_is_on_it() {
    let (full, roomy) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let [lost, kept] = [&full, &roomy].map(|folder| format!("{}/x.json", folder.path().display()));
    let mount = format!("mount -t tmpfs -o size=4k none {}", full.path().display());
    let args =
        ["record", "-e", "page-faults", "-c", "1", "-o", &lost, "-o", &kept, "--", &workload("paths"), "500", "9", "0"];
    assert!(Run::exits(&mut after_mounts(&mount, &args), 1).stderr.contains("No space left"));
    Profile::read(kept).assert_adds_up();
}

#[test]
fn a_closed_stdout_and_stderr_lose_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("x.json");
    let closed = || Stdio::from(std::io::pipe().unwrap().1);
    let mut command = profiler();
    command.args(["record", "-v", "-o", "-", "-o"]).arg(&file).args(["--", &workload("busy"), "100"]);
    assert!(command.stdout(closed()).stderr(closed()).status().unwrap().success());
    Profile::read(file).assert_adds_up();
}

#[test]
fn the_exit_status_is_the_commands() {
    let status = |args: &[&str]| Run::of(profiler().args(["stat", "-e", "cs"]).args(args)).code;
    assert_eq!(status(&["sh", "-c", "exit 7"]), Some(7));
    assert_eq!(status(&["sh", "-c", "kill -9 $$"]), Some(137));
    assert_eq!(status(&["--duration", "100ms", &workload("busy")]), Some(0));
}

#[test]
fn sigterm_writes_what_there_is() {
    let cgroup = Cgroup::new("term");
    let mut worker = Gated::start(cgroup.command(workload("paths")).args(["100", "1", "0"]));
    let mut live = Live::start(["record", "-e", "page-faults", "-c", "1", "-G", cgroup.path()]);
    worker.work();
    live.process.signal(libc::SIGTERM);
    assert!(live.wait().sum("page-faults", |stack| stack.leaf() == "leaf") >= 100);
}

#[test]
fn removing_the_target_ends_the_capture_with_its_figures() {
    let cgroup = Cgroup::new("removed");
    let live = Live::start(["record", "-e", "{cpu-clock,page-faults}:S", "-G", cgroup.path()]);
    Gated::start(cgroup.command(workload("paths")).args(["1000", "1", "0"])).work();
    let path = cgroup.path().to_owned();
    drop(cgroup);
    let profile = live.wait();
    profile.assert_adds_up();
    assert!(profile.sum("page-faults", |stack| stack.cgroup == path) >= 1000);
    assert!(profile.notes().iter().any(|note| note.contains("was removed")));
}

#[test]
fn few_descriptors_are_raised_or_asked_for() {
    let events = ["cs"; 40].join(",");
    let limited = |limit: &str| after_mounts(&format!("ulimit {limit} 64"), &["stat", "-e", &events, "true"]);
    Run::ok(&mut limited("-Sn"));
    // Root may raise the hard limit too, so either outcome is right but a bare EMFILE.
    let run = Run::of(&mut limited("-n"));
    assert!(run.code == Some(0) || run.stderr.contains("descriptors"), "{run:?}");
}

#[test]
fn very_verbose_shows_the_kernel_sides_diagnostics() {
    assert!(capture(["record", "-vv", "true"]).stderr.contains("ebpf: process "));
}
