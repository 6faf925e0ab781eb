//! `profiler serve`, with real clients and scripted receivers.

mod budget;
mod clients;
mod collector;
mod memory;
mod outages;
mod prometheus;
pub mod protocols;
mod push;
mod receiver;
mod rights;
mod settings;
mod slow_names;

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, ptr, thread};

use profiler_tests::{Agent, Metrics, Run};

/// The text of a file in `deploy/`.
fn deployed(name: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy").join(name)).unwrap()
}

/// The metrics after a drain that began after this call.
fn drained(agent: &Agent) -> Metrics {
    let called = Instant::now();
    agent.metrics_when("another drain", |now| {
        // The margin covers the way of the answer.
        now.sum("drain_age_seconds", &[]) + 1.0 < called.elapsed().as_secs_f64()
    })
}

/// Stops the agent's child that finds names, so that those of the next new program do not come.
fn stall_naming(agent: &Agent) {
    let worker = Run::ok(Command::new("pgrep").args(["-P", &agent.process.id().to_string(), "profiler-names"])).stdout;
    // SAFETY: kill takes no pointers.
    assert_eq!(unsafe { libc::kill(worker.trim().parse().unwrap(), libc::SIGSTOP) }, 0);
}

/// Stops the agent's capture thread, and no other, for the rest of its life.
fn stall_draining(agent: &Agent) {
    let mut threads = fs::read_dir(format!("/proc/{}/task", agent.process.id())).unwrap().flatten();
    let capture = threads.find(|task| fs::read_to_string(task.path().join("comm")).is_ok_and(|it| it == "capture\n"));
    let tid: libc::pid_t = capture.unwrap().file_name().to_str().unwrap().parse().unwrap();
    let (stopped, has_stopped) = std::sync::mpsc::channel();
    // SAFETY: all pointers are null, which these calls allow.
    thread::spawn(move || unsafe {
        let none = ptr::null_mut::<libc::c_int>();
        for request in [libc::PTRACE_SEIZE, libc::PTRACE_INTERRUPT] {
            assert_eq!(libc::ptrace(request, tid, none, none), 0);
        }
        assert_eq!(libc::waitpid(tid, none, libc::__WALL), tid);
        stopped.send(()).unwrap();
        // The agent's exit is complete only once the tracer has collected this thread.
        libc::waitpid(tid, none, libc::__WALL);
    });
    has_stopped.recv().unwrap();
}

fn stop_as_promised(agent: &mut Agent) {
    let signalled = Instant::now();
    agent.stop();
    assert!(signalled.elapsed() < Duration::from_secs(5), "it took {:?} to exit", signalled.elapsed());
}
