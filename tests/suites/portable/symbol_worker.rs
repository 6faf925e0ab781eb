//! The process that parses targets' files is confined, and does not outlive the profiler.

use std::fs;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use profiler_tests::{Guard, Run, profiler};

#[test]
fn it_has_no_rights_and_dies_with_its_parent_even_when_stuck() {
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    let mut worker = Guard::spawn(profiler().arg("symbol-worker").stdin(Stdio::piped()).stdout(OwnedFd::from(theirs)));
    ours.read_exact(&mut [0]).expect("its greeting");
    let status = fs::read_to_string(format!("/proc/{}/status", worker.id())).unwrap();
    for line in ["CapPrm:\t0000000000000000", "CapEff:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"] {
        assert!(status.contains(line), "no {line} in {status}");
    }
    worker.signal(libc::SIGSTOP);
    drop(worker.stdin.take());
    assert_eq!(worker.wait().unwrap().signal(), Some(libc::SIGKILL));
}

#[test]
fn it_is_not_for_people() {
    assert!(Run::exits(profiler().arg("symbol-worker"), 1).stderr.contains("own use"));
    assert!(!Run::ok(profiler().arg("--help")).stdout.contains("symbol-worker"));
}
