//! A host that reclaims memory takes the pages in which a runtime has described its functions. Compiled code has no use for
//! those, so the runtime does not bring them back by itself.

use std::fs::{self, File};
use std::io::Write;

use profiler_tests::runtimes::{Runtime, class_archives, each};
use profiler_tests::{Gated, Run, profiler, wait_until};

use crate::java::each_since;
use crate::waits::drop_file_pages;

/// The share of the scene's samples that are whole and named, in a new capture.
fn whole_share(process: &Gated) -> f64 {
    let args = ["record", "-F", "1999", "--duration=0.5", "--format=json", "-o-", "-p", &process.pid()];
    let profile = Run::ok(profiler().args(args)).profile();
    let whole = profile.count(|stack| stack.is_main_thread() && stack.is_whole_and_named());
    let share = whole as f64 / profile.count(|stack| stack.is_main_thread()) as f64;
    eprintln!("share {share:.4}");
    share
}

fn check_recovery(runtime: &Runtime, scene: &str, seconds: f64) {
    let mut process = runtime.start(scene, seconds);
    process.0.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    wait_until("the stacks are whole", || whole_share(&process) >= 0.99);
    // The kernel may keep a page at the first try, or bring it back with one beside it that the runtime uses.
    for _ in 0..3 {
        drop_file_pages(&process);
        assert!((0..5).any(|_| whole_share(&process) >= 0.99));
    }
}

#[test]
fn java_stacks_become_whole_again_without_the_class_archive_in_memory() {
    for java in each_since(17) {
        // The installed archive is locked in memory, and the kernel drops no page that several processes map.
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let copy = folder.path().join("classes.jsa");
        let installed = class_archives(&java.program).into_iter().find(|path| path.ends_with("classes.jsa"));
        fs::copy(installed.unwrap(), &copy).unwrap();
        File::open(&copy).unwrap().sync_all().unwrap();
        let archive = format!("-XX:SharedArchiveFile={}", copy.display()).leak();
        check_recovery(&java.with(&["-Xshare:on", archive]), "busy", 1000.0);
    }
}

#[test]
fn so_do_php_stacks_without_the_opcode_cache() {
    for php in each("php").flat_map(|php| php.with_each_compiler()) {
        check_recovery(&php, "endless_callback", 0.3);
    }
}
