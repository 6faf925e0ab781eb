//! Frames get the right names, whatever happens to files and processes.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use profiler_tests::{Guard, Profile, Run, Stack, capture, record_command, wait_until, workload};

#[test]
fn a_program_without_frame_pointers_has_whole_stacks() {
    let profile = record_command(&[&workload("frameless"), "1000"]);
    let whole = ["_start", "main", "large_frame", "varying_frame", "compare", "bottom"];
    profile.assert_share_of_work(0.8, |stack| stack.has("bottom"));
    profile.assert_among(|stack| stack.has("bottom"), 0.99, |stack| stack.passes(&whole) && !stack.has("[truncated]"));
}

#[test]
fn a_leaf_without_a_frame_has_its_caller() {
    let profile = record_command(&[&workload("bare_leaf")]);
    profile.assert_among(|stack| stack.has("leaf"), 0.99, |stack| stack.passes(&["main", "caller", "leaf"]));
}

#[test]
fn time_in_the_vdso_is_named_and_has_callers() {
    let profile = record_command(&[&workload("read_clock")]);
    let in_vdso =
        |frame: &str| ["__vdso_", "__kernel_", "[[vdso]", "[vdso"].iter().any(|start| frame.starts_with(start));
    profile.assert_share_of_work(0.15, |stack| in_vdso(stack.leaf()));
    // The loop in `main` asks for the time too.
    let called = |stack: &Stack| ["read_clock", "clock"].iter().any(|caller| stack.passes(&["main", caller]));
    let good = |stack: &Stack| stack.leaf().starts_with("__") && called(stack);
    profile.assert_among(|stack| in_vdso(stack.leaf()), 0.97, good);
}

#[test]
fn a_binary_that_was_deleted_or_replaced_has_the_names_of_the_mapped_file() {
    for replacement in [None, Some(workload("bare_leaf"))] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("app");
        fs::copy(workload("busy"), &path).unwrap();
        let running = Guard::spawn(&mut Command::new(&path));
        wait_until("it has started", || {
            fs::read_link(format!("/proc/{}/exe", running.id())).is_ok_and(|it| it == path)
        });
        fs::remove_file(&path).unwrap();
        replacement.inspect(|other| assert!(fs::copy(other, &path).is_ok()));
        let profile = capture(["record", "-F", "999", "--duration", "400ms", "-p", &running.id().to_string()]);
        profile.assert_share(0.8, |stack| stack.passes(&["main", "busy_loop"]));
    }
}

#[test]
fn one_program_run_twice_is_named_though_both_runs_have_ended() {
    let profile = record_command(&["sh", "-c", "$0; $0; sleep 0.2", &workload("bare_leaf")]);
    let mut pids: Vec<u32> = profile.stacks().filter(|stack| stack.has("leaf")).map(|stack| stack.pid).collect();
    pids.sort_unstable();
    pids.dedup();
    assert_eq!(pids.len(), 2);
    for pid in pids {
        profile.assert_among(
            |stack| stack.pid == pid && stack.is_after_start(),
            0.7,
            |stack| stack.passes(&["main", "caller", "leaf"]),
        );
    }
}

/// Two libraries have the same address in the same PID, one after the other.
fn check_plugins(mode: &str) {
    let profile = record_command(&[&workload("plugin_host"), mode, &workload("plugin_a"), &workload("plugin_b")]);
    let places: Vec<&str> = profile.stdout.lines().collect();
    assert_eq!(places[0], places[1], "the workload did not set the trap");
    for work in ["work_a", "work_b"] {
        profile.assert_share_of_work(0.3, |stack| stack.passes(&["main", "run", work]));
        // A library's first samples can come before its unwind table, and are marked.
        profile.assert_among(|stack| stack.has(work), 1.0, |stack| stack.has("run") || stack.has("[truncated]"));
    }
}

#[test]
fn a_library_that_takes_the_place_of_another() {
    check_plugins("reload");
}

#[test]
fn a_process_that_takes_the_pid_of_another() {
    check_plugins("same-pid");
}

#[test]
fn a_perf_map_inside_namespaces_that_are_gone() {
    let root = tempfile::tempdir().unwrap();
    fs::create_dir(root.path().join("tmp")).unwrap();
    let profile = record_command(&[&workload("jit"), root.path().to_str().unwrap(), "JS:*made up.js:1"]);
    profile.assert_share_of_work(0.7, |stack| stack.passes(&["main", "JS:*made up.js:1"]));
}

#[test]
fn a_perf_map_that_is_a_trap_gives_no_names() {
    let folder = tempfile::tempdir().unwrap();
    let (root, secret) = (folder.path().join("root"), folder.path().join("secret"));
    let map = root.join("tmp/perf-1.map");
    fs::create_dir_all(root.join("tmp")).unwrap();
    let record = || -> Profile {
        // Written now, so that it is not refused merely for its age.
        let script = "echo '10000000 100 from the host' > $2; exec $0 $1";
        let profile =
            record_command(&["sh", "-c", script, &workload("jit"), root.to_str().unwrap(), secret.to_str().unwrap()]);
        profile.assert_share_of_work(0.7, |stack| stack.user_leaf() == "[unknown]");
        fs::remove_file(&map).unwrap();
        profile
    };
    for target in [secret.as_path(), "../../secret".as_ref()] {
        symlink(target, &map).unwrap();
        record();
    }
    for node in ["p", "c 1 5"] {
        Run::ok(Command::new("mknod").arg(&map).args(node.split(' ')));
        assert!(record().notes().iter().any(|note| note.contains("not a regular file")), "{node}");
    }
}

#[test]
fn kernel_code_that_is_not_listed_gets_no_neighbours_name() {
    let profile = record_command(&[&workload("long_filter")]);
    // A kernel that does not compile filters runs them in its interpreter.
    profile.assert_share_of_work(0.3, |stack| {
        stack.leaf().starts_with("[unknown]") || stack.leaf().contains("bpf_prog_run")
    });
    // A listed program is named by its tag. The kernel's own `bpf_prog_destroy` runs when the workload exits.
    let is_tag = |rest: &str| rest.bytes().take_while(u8::is_ascii_hexdigit).count() == 16;
    profile.assert_share_of_work(1.0, |stack| !stack.leaf().strip_prefix("bpf_prog_").is_some_and(is_tag));
}
