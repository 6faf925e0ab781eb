//! Names for programs that are linked, stripped and confined in the ways that people ship them.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use profiler_tests::{
    Guard, Profile, Run, Stack, capture, check_container, profiler, profiler_path, record_command, workload,
};
use tempfile::TempDir;

/// Runs a script in a new folder, and gives that and the path of `app` in it. `$WORKLOADS` is the folder of the workloads'
/// sources, and `$BUSY` one of those.
pub fn build(script: &str) -> (TempDir, String) {
    let folder = tempfile::tempdir().unwrap();
    let sources = concat!(env!("CARGO_MANIFEST_DIR"), "/workloads");
    Run::ok(
        Command::new("sh")
            .args(["-ec", script])
            .env("WORKLOADS", sources)
            .env("BUSY", format!("{sources}/busy.c"))
            .current_dir(&folder),
    );
    let app = folder.path().join("app").display().to_string();
    (folder, app)
}

#[track_caller]
fn assert_named(profile: &Profile) {
    profile.assert_share(0.8, |stack| stack.passes(&["main", "busy_loop"]));
}

#[test]
fn any_linker_and_layout() {
    for flags in ["-fuse-ld=lld", "-fuse-ld=lld -no-pie", "-no-pie", "-static", "-static-pie"] {
        let (_folder, app) = build(&format!("gcc -O1 {flags} $BUSY -o app"));
        assert_named(&record_command(&[&app, "300"]));
    }
}

#[test]
fn symbols_that_were_split_off() {
    for keep in [
        "objcopy --add-gnu-debuglink=split app",
        "objcopy -S -K main -K busy_loop split mini; xz mini; objcopy --add-section .gnu_debugdata=mini.xz app",
    ] {
        let (_folder, app) =
            build(&format!("gcc -O1 -g $BUSY -o app; objcopy --only-keep-debug app split; strip app; {keep}"));
        assert_named(&record_command(&[&app, "300"]));
    }
}

#[test]
fn a_build_id_folder_that_exists_only_in_the_container() {
    let (folder, _) = build(
        "gcc -O1 -g -static -Wl,--build-id=0xabcdef0123456789 $BUSY -o app; mkdir -p usr/lib/debug/.build-id/ab
         objcopy --only-keep-debug app usr/lib/debug/.build-id/ab/cdef0123456789.debug; strip app",
    );
    assert_named(&record_command(&["unshare", "--mount", "--root", folder.path().to_str().unwrap(), "/app", "400"]));
}

#[test]
fn a_stripped_static_function_is_an_offset_until_report_has_its_debug_file() {
    let (folder, app) = build(
        "echo 'int exported(void) { return 1; }' | cat - $BUSY > lib.c
         gcc -O1 -g -fno-toplevel-reorder -shared -fPIC -fuse-ld=lld -Wl,--build-id lib.c -o libbusy.so
         mkdir debug; objcopy --only-keep-debug libbusy.so debug/file; strip libbusy.so; gcc $PWD/libbusy.so -o app",
    );
    let saved = folder.path().join("saved.pb.gz");
    Run::ok(profiler().args(["record", "-F", "999", "-o"]).arg(&saved).args(["--", &app, "300"]));
    let report = |more: &[&str]| {
        Run::ok(profiler().arg("report").arg(&saved).args(["--format", "json"]).args(more).current_dir(&folder))
            .profile()
    };
    report(&[]).assert_share(0.8, |stack| stack.has("main") && stack.user_leaf().starts_with("[libbusy.so+0x"));
    assert_named(&report(&["--debug-dir", "debug/"]));
}

#[test]
fn damaged_debug_information_costs_one_note_and_no_function_names() {
    let (_folder, app) = build(
        r"gcc -O1 -g -gz $BUSY -o app; at=$(objdump -h app | awk '/debug_info/ { print $6 }')
          printf '\0\0\0\0\1' | dd of=app bs=1 seek=$((0x$at + 8)) conv=notrunc",
    );
    let profile = record_command(&[&app, "300"]);
    assert_named(&profile);
    assert_eq!(profile.notes().iter().filter(|note| note.contains(&app)).count(), 1, "{:?}", profile.notes());
}

#[test]
fn a_library_that_is_emptied_before_it_is_named() {
    let (folder, _) = build(&format!("cp {} app", workload("plugin_a")));
    let script = "cd $0; $1 reload ./app $2; : > app";
    let profile = record_command(&[
        "sh",
        "-c",
        script,
        folder.path().to_str().unwrap(),
        &workload("plugin_host"),
        &workload("plugin_b"),
    ]);
    profile.assert_share(0.3, |stack| stack.user_leaf().starts_with("[app+0x") || stack.has("work_a"));
    profile.assert_share(0.3, |stack| stack.has("work_b"));
}

#[test]
fn odd_bytes_in_names_stay_text_in_every_format() {
    let folder = tempfile::tempdir().unwrap();
    let mut program = fs::read(workload("busy")).unwrap();
    while let Some(at) = program.windows(9).position(|name| name == b"busy_loop") {
        program[at..at + 9].copy_from_slice(b"<x>;\"\x1b\xff\n&");
    }
    let app = folder.path().join("<x>;\"\x1b\n&");
    fs::write(&app, program).unwrap();
    fs::set_permissions(&app, fs::Permissions::from_mode(0o755)).unwrap();
    let outputs = ["p.json", "p.folded", "p.svg", "p.html", "p.pb.gz"].map(|name| ["-o", name]);
    let run = Run::ok(
        profiler()
            .args(["record", "-F", "999"])
            .args(outputs.concat())
            .arg("--")
            .arg(&app)
            .arg("300")
            .current_dir(&folder),
    );

    let profile = Profile::read(folder.path().join("p.json"));
    profile.assert_share(0.8, |stack| stack.has("<x>;\"\x1b\u{fffd}\n&") && stack.comm == "<x>;\"\x1b\n&");
    let saved = Run::ok(profiler().args(["report", "p.pb.gz", "--format", "json"]).current_dir(&folder)).profile();
    assert_eq!(saved.json, profile.json);
    let read = |name: &str| fs::read_to_string(folder.path().join(name)).unwrap();
    for text in [run.stderr, read("p.folded"), read("p.svg"), read("p.html")] {
        assert!(!text.contains('\x1b'), "{text}");
    }
    assert!(!read("p.svg").contains("<x>") && !read("p.html").contains("<x>"));
    assert!(
        read("p.folded").lines().all(|line| line.rsplit_once(' ').is_some_and(|(_, sum)| sum.parse::<u64>().is_ok()))
    );
}

/// Records the `busy` program at `app` with a profiler that `launcher` starts.
fn record_through(launcher: &mut Command, app: &str) -> Profile {
    Run::ok(launcher.args(["record", "-F", "999", "-o", "-", "--format", "json", "--", app, "400"])).profile()
}

#[test]
fn the_profiler_in_namespaces_of_its_own() {
    let mut unshare = Command::new("unshare");
    unshare.args(["--pid", "--fork", "--mount-proc", "--cgroup"]).arg(profiler_path());
    let profile = record_through(&mut unshare, &workload("busy"));
    assert_named(&profile);
    profile.assert_among(|stack| stack.has("busy_loop"), 1.0, |stack| (2..50).contains(&stack.pid));
}

#[test]
fn a_user_with_only_the_documented_capabilities() {
    let (folder, app) = build(&format!("gcc -O1 -g $BUSY -o app; cp {} .; chmod 755 .", profiler_path().display()));
    let capabilities = "+bpf,+perfmon,+sys_ptrace,+dac_read_search,+syslog";
    let mut setpriv = Command::new("setpriv");
    setpriv.args(["--reuid=65534", "--regid=65534", "--clear-groups", "--inh-caps", capabilities]);
    setpriv.args(["--ambient-caps", capabilities]).arg(folder.path().join("profiler"));
    assert_named(&record_through(&mut setpriv, &app));
}

#[test]
fn a_runc_container_is_found_and_named() {
    check_container("runc");
}

#[test]
fn bpf_programs_that_are_loaded_during_the_capture_have_their_own_names() {
    let busy = Guard::spawn(Command::new("dd").args(["if=/dev/zero", "of=/dev/null", "bs=1"]));
    let (folder, pid) = (tempfile::tempdir().unwrap(), busy.id().to_string());
    // A second profiler supplies the programs. They run for as long as the folder is there.
    let script = r#"cd $2; $0 latency syscall -p $1 -- sh -c ": > on; while [ -d $2 ]; do sleep 0.1; done" > log 2>&1 &
                    while [ ! -e on ] && kill -0 $!; do sleep 0.1; done; sleep 1"#;
    let (own, at) = (profiler_path().display().to_string(), folder.path().to_str().unwrap());
    let profile = capture(["record", "-F", "999", "-p", &pid, "--", "sh", "-c", script, &own, &pid, at]);
    let in_program = |stack: &Stack| stack.leaf().starts_with("bpf_prog_");
    assert!(profile.sum("cpu-clock", in_program) > 0, "no sample is named after a program\n{}", profile.stderr);
    profile.assert_among(in_program, 0.9, |stack| stack.leaf().contains("_syscall_"));
}
