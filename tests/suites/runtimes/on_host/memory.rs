//! Memory in the runtimes: a Python list that grows, and Java's allocations against async-profiler.

use std::fs;
use std::process::Command;

use profiler_tests::memory::MB;
use profiler_tests::runtimes::{each, installed};
use profiler_tests::{Gated, Live, Stack, assert_near, capture, workload, workload_folder};

#[test]
fn a_python_list_that_grows_has_its_bytes_and_the_churn_has_none() {
    const LEAK: &str = "remember (python/growth.py)";
    // The allocator of the builds without the GIL keeps the pages of the churn, and hands them to the list.
    for python in each("python").filter(|python| !python.program.to_string_lossy().contains("freethreading")) {
        let mut program = Gated::start(Command::new(&python.program).arg(workload("python/growth.py")));
        let live = Live::start(["memory", "-p", &program.pid()]);
        live.wait_for_tables();
        program.work();
        let profile = live.stop();
        assert_near(profile.bytes("resident", LEAK), 100 * MB, 10.0);
        let is_explained =
            |stack: &Stack| [LEAK, "[resident before the capture]", "[file pages]"].iter().any(|it| stack.has(it));
        assert!(profile.sum("resident", |stack| !is_explained(stack)) < 5 * MB, "{}", profile.stderr);
        assert!(profile.bytes("resident-peak", "render (python/growth.py)") > 45 * MB);
    }
    // The interpreter is ready before it runs, although another program starts it.
    let python = each("python").next().unwrap().program;
    let profile = capture(["memory", "--", "env", python.to_str().unwrap(), &workload("python/growth.py")]);
    assert_near(profile.bytes("resident", LEAK), 100 * MB, 10.0);
    assert!(profile.stderr.contains("remember (python/growth.py:15) ← main"), "{}", profile.stderr);
}

#[test]
fn java_allocations_agree_with_async_profiler() {
    let folder = tempfile::tempdir().unwrap();
    let (library, file) =
        (installed("PROFILER_SPRING").join("linux-x64/libasyncProfiler.so"), folder.path().join("peer"));
    for java in each("java") {
        // The peer has a run of its own, since it changes how threads take their buffers. Small buffers make for many samples.
        let start = |flag: &str| {
            let flags = [
                flag,
                "-Xmx1g",
                "-XX:TLABSize=64k",
                "-XX:-ResizeTLAB",
                "-cp",
                &workload_folder("java"),
                "com.shop.Allocations",
            ];
            Gated::start(Command::new(&java.program).args(flags))
        };
        let mut program = start("-Xss1m");
        let live = Live::start(["memory", "--allocations", "-p", &program.pid()]);
        live.wait_for_tables();
        program.work();
        let profile = live.stop();
        drop(program);

        let options = format!("start,quiet,event=alloc,alloc=64k,total,collapsed,dot,file={}", file.display());
        let mut program = start(&format!("-agentpath:{}={options}", library.display()));
        program.work();
        program.0.wait().unwrap();
        let folded = fs::read_to_string(&file).unwrap();
        for method in ["makeLabels", "growLists", "fillBuffers"].map(|name| format!("com.shop.Allocations.{name}")) {
            let lines = folded.lines().filter(|line| line.contains(&method));
            let theirs: u64 = lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum();
            println!("{method}: {} against {theirs}", profile.bytes("allocated", &method));
            assert!(theirs > 0);
            assert_near(profile.bytes("allocated", &method), theirs, 10.0);
        }
    }
}
