//! `.eh_frame` is parsed in a confined child, and a hostile one costs only its own file's table.

use std::fs;
use std::process::Command;

use profiler_tests::{Cgroup, Live, Run, record_command, wait_until, workload};

#[test]
fn a_confined_child_builds_the_tables_and_leaves_when_idle() {
    let cgroup = Cgroup::new("tables");
    let live = Live::start(["record", "-F", "999", "-G", cgroup.path()]);
    let folder = tempfile::tempdir().unwrap();
    let run_new_program = |name: &str| {
        fs::copy(workload("busy"), folder.path().join(name)).unwrap();
        Run::ok(cgroup.command(folder.path().join(name)).arg("100"));
        wait_until("it has a table", || live.stderr().contains(&format!("/{name}: ")));
    };
    run_new_program("first");
    let children = |name| Run::of(Command::new("pgrep").args(["-P", &live.process.id().to_string(), name])).stdout;
    let pid: i32 = children("profiler-unwind").trim().parse().unwrap();
    // Each thread that looks at files has a child of its own for their headers.
    let of_headers = Vec::from_iter(children("profiler-elf").lines().map(|pid| pid.parse().unwrap()));
    assert!(!of_headers.is_empty());
    // SAFETY: kill takes no pointers.
    let signal = |signal| assert_eq!(unsafe { libc::kill(pid, signal) }, 0);
    for status in
        of_headers.into_iter().chain([pid]).map(|pid| fs::read_to_string(format!("/proc/{pid}/status")).unwrap())
    {
        for line in ["CapPrm:\t0000000000000000", "CapEff:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"] {
            assert!(status.contains(line), "no {line} in {status}");
        }
    }

    signal(libc::SIGSTOP);
    let has_table = || live.stderr().contains("/frameless: ");
    Run::ok(cgroup.command(workload("frameless")).arg("300"));
    assert!(!has_table(), "a table was built without the child");
    signal(libc::SIGCONT);
    wait_until("the table is built", has_table);

    wait_until("both children have left", || children("profiler-").is_empty());
    run_new_program("second");
    live.stop().assert_adds_up();
}

/// Each damages a program that still runs, since nothing reads `.eh_frame` unless an exception is thrown.
#[test]
fn a_hostile_eh_frame_costs_no_sample_and_no_other_table() {
    let folder = tempfile::tempdir().unwrap();
    let app = folder.path().join("app").display().to_string();
    let clean = fs::read(workload("busy")).unwrap();
    let sections = Run::ok(Command::new("readelf").args(["-SW", &workload("busy")])).stdout;
    let line = sections.lines().find(|line| line.contains(" .eh_frame ")).unwrap();
    let fields: Vec<_> = line.split(['[', ']', ' ']).filter(|field| !field.is_empty()).collect();
    let [offset, size] = [4, 5].map(|at| usize::from_str_radix(fields[at], 16).unwrap());
    let headers = usize::from_le_bytes(clean[0x28..0x30].try_into().unwrap());
    let size_field = headers + 64 * fields[0].parse::<usize>().unwrap() + 32;

    let noise: Vec<u8> = (0..size - 32).map(|index| (index * index * 167 + 13) as u8).collect();
    for (at, damage, is_refused) in [
        // An entry that claims to be longer than any file.
        (offset, vec![0xff; 12], false),
        (offset + 32, noise, false),
        (size_field, (1u64 << 40).to_le_bytes().into(), true),
    ] {
        let mut program = clean.clone();
        program[at..at + damage.len()].copy_from_slice(&damage);
        fs::copy(workload("busy"), &app).unwrap();
        fs::write(&app, program).unwrap();
        let profile = record_command(&["sh", "-c", "$0 200; $1 300", &app, &workload("frameless")]);
        profile.assert_adds_up();
        assert!(profile.share("cpu-clock", |stack| stack.has("busy_loop")) > 0.1);
        profile.assert_among(|stack| stack.has("bottom"), 0.5, |stack| stack.passes(&["main", "large_frame"]));
        let refusal = format!("{app} is walked by frame pointers alone: its .eh_frame is over 64 MiB");
        assert_eq!(profile.notes().contains(&&*refusal), is_refused, "{:?}", profile.notes());
    }
}
