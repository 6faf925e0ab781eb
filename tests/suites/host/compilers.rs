//! Profiles for compilers: what they hold, and that Go and clang inline the hot call because of them.

use std::fs;
use std::process::Command;

use profiler_tests::runtimes::installed;
use profiler_tests::{Run, profiler, workload};

use crate::names::build;

const ROUNDS: &str = "20000000";

#[test]
fn llvms_profile_has_linkage_names_lines_and_calls() {
    let (folder, app) = build(&format!("cp {} app; mkdir moved", workload("hot_call")));
    let report =
        |more: &[&str]| Run::of(profiler().args(["report", "--format=LLVM-sample"]).args(more).current_dir(&folder));
    Run::ok(profiler().args(["record", "-F", "999", "--", &app, ROUNDS]).current_dir(&folder));
    let text = report(&[]).stdout;
    let body = |function: &str| {
        let lines = text.lines().skip_while(|line| !line.starts_with(function)).skip(1);
        Vec::from_iter(lines.take_while(|line| line.starts_with(' ')))
    };
    // The work is two lines below the function's name, and the call four below that of `main`.
    assert!(body("_ZN4shop3hotEm:").iter().any(|line| line.starts_with(" 2: ")), "{text}");
    assert!(body("main:").iter().any(|line| line.starts_with(" 4") && line.contains(" _ZN4shop3hotEm:")), "{text}");

    fs::rename(&app, folder.path().join("moved/app")).unwrap();
    assert!(report(&[]).stderr.contains("--debug-dir"));
    assert_eq!(report(&["--debug-dir=moved"]).stdout, text);
}

#[test]
#[ignore = "it needs clang; `cargo xtask test --wide` runs it"]
fn clang_inlines_the_hot_call_and_not_the_cold_one() {
    for more in ["-g", "-gline-tables-only", "-g -gsplit-dwarf", "-g -flto -fuse-ld=lld -rdynamic"] {
        let clang = format!("clang++-14 -O2 {more} -fdebug-info-for-profiling $WORKLOADS/hot_call.cc -Rpass=inline");
        let (folder, app) = build(&format!("{clang} -o app 2> before"));
        let record = ["record", "-F", "999", "--format", "llvm-sample", "-o", "app.prof", "--", &app, ROUNDS];
        Run::ok(profiler().args(record).current_dir(&folder));
        let profile = folder.path().join("app.prof");
        let (again, _) = build(&format!("{clang} -Werror -fprofile-sample-use={} -o app 2> after", profile.display()));
        let [before, after] =
            [folder.path().join("before"), again.path().join("after")].map(|it| fs::read_to_string(it).unwrap());
        let is_inlined =
            |remarks: &str, function| remarks.contains(&format!("'_ZN4shop{function}Em' inlined into 'main'"));
        let found = [is_inlined(&before, "3hot"), is_inlined(&after, "3hot"), is_inlined(&after, "4cold")];
        assert_eq!(found, [false, true, false], "with {more}: {after}\n{}", fs::read_to_string(profile).unwrap());
    }
}

#[test]
#[ignore = "it compiles Go's runtime anew; `cargo xtask test --wide` runs it"]
fn go_inlines_the_hot_call_and_not_the_cold_one() {
    let (folder, app) = build("cp $WORKLOADS/hot_call.go main.go");
    let inlined = |profile: &str| {
        let mut go = Command::new(installed("PROFILER_GO"));
        go.envs([("GOTOOLCHAIN", "local"), ("GOPROXY", "off"), ("CGO_ENABLED", "0")]).current_dir(&folder);
        let said = Run::ok(go.args(["build", "-gcflags=-m", "-pgo", profile, "-o", "app", "main.go"])).stderr;
        ["hot", "cold"].map(|function| said.contains(&format!("inlining call to {function}\n")))
    };
    assert_eq!(inlined("off"), [false, false]);
    Run::ok(profiler().args(["record", "-F", "999", "--", &app]).current_dir(&folder));
    // A file that has been read and written again must do as well.
    Run::ok(profiler().args(["report", "--format", "pprof", "-o", "default.pgo"]).current_dir(&folder));
    assert_eq!(inlined("default.pgo"), [true, false]);
}
