//! `memory --allocations` in each allocator, and against heaptrack and Go's own profile.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use profiler_tests::memory::assert_allocations;
use profiler_tests::{Cgroup, Gated, Live, Run, assert_near, capture, profiler, workload};

fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("workloads").join(name)
}

#[test]
fn a_command_is_counted_from_its_start_in_each_allocator() {
    let folder = tempfile::tempdir().unwrap();
    let builds: [(&str, &[&str]); 5] = [
        ("gcc", &["-static"]),
        ("musl-gcc", &[]),
        ("musl-gcc", &["-static"]),
        ("gcc", &["-l:libjemalloc.so.2"]),
        ("gcc", &["-l:libtcmalloc_minimal.so.4"]),
    ];
    for (index, (compiler, flags)) in builds.into_iter().enumerate() {
        eprintln!("{compiler} {flags:?}");
        let program = folder.path().join(index.to_string());
        Run::ok(
            Command::new(compiler)
                .args(["-O1", "-fno-builtin", "-pthread", "-o"])
                .arg(&program)
                .arg(source("allocations.c"))
                .args(flags),
        );
        assert_allocations(&capture(["memory", "--allocations", "--", program.to_str().unwrap(), "40"]));
    }
    let preloaded =
        ["memory", "--allocations", "--", "env", "LD_PRELOAD=libjemalloc.so.2", &workload("allocations"), "40"];
    assert_allocations(&capture(preloaded));

    let stripped = folder.path().join("0");
    Run::ok(Command::new("strip").arg(&stripped));
    let profile = capture(["memory", "--allocations", "--", stripped.to_str().unwrap(), "1"]);
    assert!(profile.notes().iter().any(|note| note.contains("no symbols for its allocator")), "{}", profile.stderr);
}

#[test]
fn an_allocator_that_comes_later_is_probed_with_a_note_and_no_other_process_is() {
    let cgroup = Cgroup::new("later");
    let start = |command: &mut Command| Gated::start(command.env("LD_PRELOAD", "libjemalloc.so.2").arg("40"));
    let bystander = start(&mut Command::new(workload("allocations")));
    let live = Live::start(["memory", "--allocations", "-G", cgroup.path()]);
    let mut program = start(&mut cgroup.command(workload("allocations")));
    // A breakpoint makes the kernel copy its page.
    let has_breakpoints = |pid: String| {
        let maps = fs::read_to_string(format!("/proc/{pid}/smaps")).unwrap();
        let code = maps.lines().skip_while(|line| !(line.contains("r-xp") && line.contains("libjemalloc")));
        code.filter_map(|line| line.strip_prefix("Anonymous:")).next().unwrap().trim() != "0 kB"
    };
    profiler_tests::wait_until("the allocator is probed", || has_breakpoints(program.pid()));
    // Its sites may be spread over several events, which come one after the other.
    std::thread::sleep(std::time::Duration::from_secs(2));
    program.work();
    assert!(!has_breakpoints(bystander.pid()));
    let profile = live.stop();
    assert_allocations(&profile);
    assert!(profile.notes().iter().any(|note| note.contains("libjemalloc") && note.contains("a moment after")));
}

#[test]
fn a_cxx_program_agrees_with_heaptrack() {
    let folder = tempfile::tempdir().unwrap();
    Run::ok(Command::new("heaptrack").current_dir(&folder).args(["-o", "peer", &workload("catalogue")]));
    let file = folder.path().read_dir().unwrap().next().unwrap().unwrap().path();
    // Its reports have no bytes allocated by stack. Its own file has them, as a size and a stack for each kind of allocation.
    let unpack = if file.extension().unwrap() == "zst" { "zstdcat" } else { "zcat" };
    let text = Run::ok(Command::new(unpack).arg(&file)).stdout;
    let lines = |kind: &'static str| text.lines().filter_map(move |line| line.strip_prefix(kind));
    let numbers = |kind| {
        let hex = |line: &str| Vec::from_iter(line.split(' ').map(|word| usize::from_str_radix(word, 16).unwrap()));
        Vec::from_iter(lines(kind).map(hex))
    };
    let (strings, places, traces, kinds) = (Vec::from_iter(lines("s ")), numbers("i "), numbers("t "), numbers("a "));
    let passes = |mut trace: usize, function: &str| {
        while trace != 0 {
            // A place has an address and a file, and then a name, a source file and a line for each function that is inlined there.
            let names = places
                .get(traces[trace - 1][0].wrapping_sub(1))
                .into_iter()
                .flat_map(|it| it.iter().skip(2).step_by(3));
            if names.filter_map(|name| strings.get(name.wrapping_sub(1))).any(|name| name.contains(function)) {
                return true;
            }
            trace = traces[trace - 1][1];
        }
        false
    };
    let peers = |sign, function| {
        let sizes = Vec::from_iter(kinds.iter().map(|kind| if passes(kind[1], function) { kind[0] as u64 } else { 0 }));
        numbers(sign).iter().map(|event| sizes[event[0]]).sum::<u64>()
    };

    let profile = capture(["memory", "--allocations", "--", &workload("catalogue")]);
    for function in ["index_item", "render_page", "rank_items"] {
        let (allocated, freed) = (peers("+ ", function), peers("- ", function));
        let [ours, live] = ["allocated", "live"].map(|key| profile.bytes(key, function));
        println!("{function}: allocated {ours} against {allocated}, live {live} against {}", allocated - freed);
        assert!(allocated > 0);
        assert_near(ours, allocated, 10.0);
        assert_near(live, allocated - freed, 10.0);
    }
}

#[test]
fn a_go_program_agrees_with_its_own_profile() {
    let folder = tempfile::tempdir().unwrap();
    let [program, own, ours] = ["program", "own.pb.gz", "ours.pb.gz"].map(|name| folder.path().join(name));
    Run::ok(Command::new("go").args(["build", "-ldflags=-s -w", "-o"]).arg(&program).arg(source("go_allocations.go")));
    Run::ok(profiler().args(["memory", "--allocations", "-o"]).arg(&ours).arg(&program).arg(&own));
    let report = |files: &[&Path]| Run::ok(profiler().arg("report").args(files).arg("--format=json")).profile();
    let (peer, profile) = (report(&[&own]), report(&[&ours]));
    for function in ["main.makeOrders", "main.growLists", "main.fillBuffers"] {
        let (ours, theirs) = (profile.bytes("allocated", function), peer.bytes("alloc_space", function));
        println!("{function}: {ours} against {theirs}");
        assert!(theirs > 0);
        assert_near(ours, theirs, 10.0);
    }
    for kind in ["inuse_space", "alloc_space"] {
        let top =
            Run::ok(Command::new("go").args(["tool", "pprof", "-top", "-cum", &format!("-{kind}")]).arg(&ours)).stdout;
        assert!(top.contains(&format!("Type: {kind}")) && top.contains("main.fillBuffers"), "{top}");
    }
}
