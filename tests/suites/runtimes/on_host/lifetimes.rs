//! Processes that start after the capture and end before it.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use profiler_tests::runtimes::{debians, each_of_both};
use profiler_tests::{Cgroup, Live, Run, capture, record_command};

#[test]
fn a_program_that_is_the_target_has_names_from_its_start() {
    for runtime in each_of_both() {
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
    for runtime in each_of_both() {
        let cgroup = Cgroup::new("short");
        let live = Live::start(["record", "-F", "999", "-G", cgroup.path()]);
        let play = |scene, seconds| {
            let words = runtime.words(scene, seconds);
            Run::ok(cgroup.command(&words[0]).args(&words[1..]).stdin(Stdio::null()));
        };
        play("unicode", 1.0);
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
