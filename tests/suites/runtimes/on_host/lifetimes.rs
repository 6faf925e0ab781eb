//! Processes and requests that start after the capture and end before it.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use profiler_tests::runtimes::{debians, each, each_of_all};
use profiler_tests::{Cgroup, Guard, Live, Run, capture, free_port, http_get, record_command, wait_for_port, workload};

#[test]
fn a_program_that_is_the_target_has_names_from_its_start() {
    for runtime in each_of_all() {
        let words = runtime.words("split", 0.2);
        let profile = record_command(&Vec::from_iter(words.iter().map(String::as_str)));
        let spin = runtime.name("Cart.spin");
        assert!(profile.count(|stack| stack.has(&spin)) >= 50, "{}", profile.stderr);
        profile.assert_among(|stack| stack.has(&spin), 0.99, |stack| stack.is_whole_and_named());
    }
}

#[test]
fn so_has_a_script_that_names_its_interpreter() {
    let folder = tempfile::tempdir().unwrap();
    let script = folder.path().join("tool");
    let text = format!("#!/usr/bin/env {}\nimport time\ntime.sleep(0.002)\n", debians("python").program.display());
    fs::write(&script, text).and_then(|()| fs::set_permissions(&script, Permissions::from_mode(0o755))).unwrap();
    let profile = capture(["latency", "syscall", "--stacks", "--", script.to_str().unwrap()]);
    let sleeps = profile.count(|stack| stack.has("clock_nanosleep") && stack.is_whole_and_named());
    assert_eq!(sleeps, 1, "{}", profile.stderr);
}

/// The first process of a build waits for its unwind tables. The later ones need not.
#[test]
fn processes_that_live_200_ms_keep_their_names() {
    for runtime in each_of_all() {
        let cgroup = Cgroup::new("short");
        let live = Live::start(["record", "-F", "999", "-G", cgroup.path()]);
        let play = |scene, seconds| {
            let words = runtime.words(scene, seconds);
            Run::ok(cgroup.command(&words[0]).args(&words[1..]).stdin(Stdio::null()));
        };
        // The first process has the tables built and the runtime joined. On a busy machine that takes over a second for Node.js.
        play("unicode", 3.0);
        (0..3).for_each(|_| play("split", 0.15));
        let profile = live.stop();
        let mut by_process = std::collections::BTreeMap::<u32, u64>::new();
        for stack in profile.stacks().filter(|stack| stack.is_whole_and_named()) {
            if runtime.passes(&stack, &["split", "Cart.checkout"]) {
                *by_process.entry(stack.pid).or_default() += stack.samples;
            }
        }
        assert!(by_process.len() == 3 && by_process.values().all(|&samples| samples >= 30), "{by_process:?}");
    }
}

/// PHP frees a request's classes at its end, and the next request's get their addresses.
#[test]
fn the_functions_of_a_request_never_have_the_names_of_the_last() {
    for php in each("php") {
        let port = free_port();
        let words = ["-n", "-q", "-S", &format!("127.0.0.1:{port}"), &workload("php/request.php")];
        let server = Guard::spawn(Command::new(&php.program).args(words).stderr(Stdio::null()));
        wait_for_port(port);
        let live = Live::start(["record", "-F", "1999", "-p", &server.id().to_string()]);
        (100_000..100_300).for_each(|number| drop(http_get(port, &format!("/?number={number}"), "")));
        let (profile, mut seen) = (live.stop(), std::collections::BTreeSet::new());
        for stack in profile.stacks().filter(|stack| stack.has(&php.name("Cart.spin"))) {
            let [_, method, mark, _] = stack.managed()[..] else { panic!("{:?}", stack.frames) };
            let number: u32 = method[5..11].parse().unwrap();
            assert_eq!([method, mark], [format!("Made_{number}::made_{number}"), format!("mark_{}", number % 3)]);
            seen.insert(number);
        }
        assert!(seen.len() >= 100, "only {} functions were seen", seen.len());
    }
}
