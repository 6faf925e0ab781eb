//! Wall time and locks in the runtimes, and the stacks of their threads that were asleep before the profiler started.

use std::process::Command;

use profiler_tests::runtimes::{KINDS, Runtime, debians, each};
use profiler_tests::waits::{capture_work, check_convoy, check_deadlock, threads_of, within};
use profiler_tests::{Gated, assert_near, in_guest, workload, workload_folder};

/// What the scenes multiply their lengths by. An emulated CPU takes a millisecond to switch, which is in no function.
fn scale() -> &'static str {
    if in_guest() { "10" } else { "1" }
}

fn java(runtime: &Runtime, scene: &str) -> Command {
    let mut command = Command::new(&runtime.program);
    command.args(["-cp", &workload_folder("java"), "com.shop.Waits", scene, scale()]);
    command
}

/// Does to the pages of a JVM's own files, or of PHP's opcode cache, what the kernel does in time to those that a process has stopped using.
pub fn drop_file_pages(process: &Gated) {
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", process.pid())).unwrap();
    let names = [".jsa", "hsperfdata", "libjvm", "/dev/zero"];
    for line in maps.lines().filter(|line| names.iter().any(|name| line.contains(name))) {
        let mut bounds = line.split(['-', ' ']).map(|address| usize::from_str_radix(address, 16).unwrap());
        let (start, end) = (bounds.next().unwrap(), bounds.next().unwrap());
        let range = libc::iovec { iov_base: start as _, iov_len: end - start };
        // SAFETY: the kernel only reads the range, whose addresses are the other process's.
        unsafe {
            let pidfd = libc::syscall(libc::SYS_pidfd_open, process.0.id(), 0);
            let advised =
                libc::syscall(libc::SYS_process_madvise, pidfd, &raw const range, 1usize, libc::MADV_PAGEOUT, 0);
            assert_eq!(advised, range.iov_len as libc::c_long, "{line}: {}", std::io::Error::last_os_error());
            libc::close(pidfd as i32);
        }
    }
}

#[test]
fn wall_time_agrees_with_a_programs_own_clock() {
    let mut python = Command::new(debians("python").program);
    python.args(["-B", &workload("python/waits.py"), scale()]);
    for (mut command, functions) in
        [(python, ["compute (", "fetch ("]), (java(&debians("java"), "parts"), ["Waits.compute", "Waits.fetch"])]
    {
        let (profile, own) = capture_work(&mut command, &["record", "--wall"]);
        for (function, spent) in functions.into_iter().zip(own) {
            eprintln!("{function}: {} of {spent} ns", profile.sum("wall", within(function)));
            assert_near(profile.sum("wall", within(function)), spent, 5.0);
        }
    }
}

#[test]
fn a_convoy_on_a_monitor_is_blamed_on_its_slow_holder() {
    for runtime in each("java") {
        check_convoy(&mut java(&runtime, "convoy"), ["slowHolder", "quickWaiter", "bystander", "takeWork"]);
    }
}

/// These threads wake each second, and take their stacks as they go back to sleep. So the tables must be there when the capture begins,
/// which on an emulated CPU they are not.
mod on_host {
    use super::*;

    #[test]
    fn a_deadlock_on_monitors_has_its_methods() {
        for runtime in each("java").step_by(3) {
            let process = Gated::start(&mut java(&runtime, "deadlock"));
            drop_file_pages(&process);
            check_deadlock(&process, ["Waits.reserve", "Waits.refund"]);
        }
    }
}

#[test]
fn threads_shows_both_sides_of_a_deadlock_on_monitors() {
    let threads = threads_of(&Gated::start(&mut java(&debians("java"), "deadlock")));
    for function in ["Waits.reserve", "Waits.refund"] {
        let stuck = threads.count(|stack| within(function)(stack) && !stack.has("[truncated]"));
        assert_eq!(stuck, 1, "{}\n{}", threads.json["stacks"], threads.stderr);
    }
}

#[test]
fn a_sleeping_thread_has_its_managed_frames() {
    for runtime in KINDS.map(debians) {
        let threads = threads_of(&runtime.start("split", 0.0));
        let file = runtime.choose(["scenes.py", "Scenes.main", "scenes.rb", "fgets", "scenes.js"]);
        let at_gate =
            threads.count(|stack| stack.is_whole_and_named() && within(file)(stack) && stack.leaf() == "[blocked]");
        assert_eq!(at_gate, 1, "{}\n{}", threads.json["stacks"], threads.stderr);
    }
}
