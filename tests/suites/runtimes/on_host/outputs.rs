//! The runtimes' frames in each format and view.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use profiler_tests::runtimes::{KINDS, debians, each, each_of_all};
use profiler_tests::{Agent, Cgroup, Guard, Run, Stack, profiler, wait_until};
use serde_json::Value;

#[allow(dead_code, reason = "the tests of top use the rest")]
#[path = "../../host/top/tmux.rs"]
mod tmux;

/// The number of the line of a workload that has this comment.
fn line_with(comment: &str, file: &str) -> usize {
    let source = fs::read_to_string(format!("{}/workloads/{file}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    source.lines().position(|line| line.contains(comment)).unwrap() + 1
}

#[test]
fn a_frame_has_its_file_and_line() {
    for runtime in each_of_all() {
        // V8's baseline code has no lines, and on a busy machine it runs for long before the optimised code is ready.
        let runtime = if runtime.kind == "node" { runtime.with(&["--no-sparkplug"]) } else { runtime };
        let saved = tempfile::NamedTempFile::with_suffix(".pb.gz").unwrap();
        runtime.capture("split", 0.5, &["record", "-F", "999", "-o", saved.path().to_str().unwrap()]);
        let options = ["tool", "pprof", "-top", "-lines", "-cum", "-symbolize=none"];
        let top = Run::ok(Command::new("go").env("GOTOOLCHAIN", "local").args(options).arg(saved.path())).stdout;
        let file = runtime.choose([
            "python/shop/cart.py",
            "java/com/shop/Cart.java",
            "ruby/shop/cart.rb",
            "php/shop/cart.php",
            "node/shop/cart.js",
        ]);
        let row = top.lines().find(|row| row.contains(&runtime.name("Cart.total"))).expect(&top);
        let place = format!("{}:{}", file.split_once('/').unwrap().1, line_with("total's line", file));
        assert!(row.trim_end_matches(" (inline)").ends_with(&place), "{row}");

        let annotation = annotate(&runtime.name("Cart.total"), saved.path());
        let hottest = hottest_line(&annotation);
        assert_eq!(hottest["line"], line_with("total's line", file), "{annotation:#}");
        assert!(hottest["source"].as_str().is_some_and(|it| it.ends_with("total's line")), "{annotation:#}");
        let by_line =
            Run::ok(profiler().args(["report", "--by=line", "--sort=total", "-n999"]).arg(saved.path())).stdout;
        assert!(by_line.contains(&format!("{})", place.rsplit('/').next().unwrap())), "{by_line}");
    }
}

fn annotate(function: &str, saved: &Path) -> Value {
    let source = format!("{}/workloads", env!("CARGO_MANIFEST_DIR"));
    let folders = KINDS.map(|kind| format!("--source-dir={source}/{kind}"));
    let args = ["annotate", "--format=json", "--source-dir", &format!("{source}/java/com/shop"), function];
    serde_json::from_str(&Run::ok(profiler().args(args).arg(saved).args(folders)).stdout).unwrap()
}

fn hottest_line(annotation: &Value) -> &Value {
    annotation["lines"].as_array().unwrap().iter().max_by_key(|line| line["total"].as_u64()).unwrap()
}

#[test]
fn annotate_names_the_hot_line_of_a_python_function() {
    for python in each("python") {
        let saved = tempfile::NamedTempFile::with_suffix(".pb.gz").unwrap();
        python.capture("split", 0.5, &["record", "-F", "999", "-o", saved.path().to_str().unwrap()]);
        let annotation = annotate("spin", saved.path());
        assert_eq!(
            hottest_line(&annotation)["source"].as_str().unwrap().trim(),
            "total += turn * turn",
            "{annotation:#}"
        );
    }
}

#[test]
fn people_see_the_application_and_scripts_see_every_frame() {
    for runtime in KINDS.map(debians) {
        let own = runtime.choose([
            "_PyEval_EvalFrameDefault",
            "JavaCalls::call_helper",
            "rb_vm_exec",
            "execute_ex",
            "napi_call_function",
        ]);
        let saved = tempfile::NamedTempFile::with_suffix(".pb.gz").unwrap();
        let path = saved.path().to_str().unwrap();
        let recorded = runtime.capture("callback", 0.5, &["record", "-F", "999", "-o", path]);
        let report = |args: &[&str]| Run::ok(profiler().args(["report", path, "-n", "9999"]).args(args));
        assert_eq!(report(&["--format", "json"]).profile().json["stacks"], recorded.json["stacks"]);

        let (function, native) = (
            runtime.name("callback"),
            runtime.choose(["qsort_r", "Java_com_shop", "qsort_r", "__libc_start_main", "call_back"]),
        );
        let shows = |args: &[&str]| {
            let stacks = report(args).stdout;
            let stacks = if args.contains(&"folded") {
                stacks.lines().filter(|it| it.contains(native)).collect()
            } else {
                stacks
            };
            [&function, native, own].map(|name| stacks.contains(name))
        };
        for (frames, expected) in [("app", [true, true, false]), ("NATIVE", [false, true, true]), ("all", [true; 3])] {
            assert_eq!(shows(&["--format", "folded", "--frames", frames]), expected, "{frames}");
        }
        assert_eq!(shows(&["--format", "folded"]), [true; 3]);
        for format in ["html", "svg"] {
            assert_eq!(shows(&["--format", format])[..2], [true; 2], "{format}");
        }
        let table = report(&[]).stdout;
        let hottest = table.lines().skip_while(|line| !line.ends_with("function")).nth(1).unwrap();
        assert!(hottest.ends_with(&runtime.name("Cart.spin")) && table.contains("--frames all"), "{table}");
        assert!(Run::ok(profiler().args(["diff", path, path, "--format", "json"])).stdout.contains(&function));
    }
}

#[test]
fn top_and_serve_show_all_runtimes() {
    let (cgroup, runtimes) = (Cgroup::new("views"), KINDS.map(debians));
    let agent = Agent::on(&cgroup, &["-F", "499"]);
    let _running = runtimes.each_ref().map(|runtime| {
        let words = runtime.words("split", 600.0);
        Guard::spawn(cgroup.command(&words[0]).args(&words[1..]).stdin(Stdio::null()))
    });
    let names = runtimes.each_ref().map(|runtime| runtime.name("Cart.total"));
    wait_until("the agent has them all", || {
        let profile = agent.profile("seconds=1");
        names.iter().all(|name| profile.count(|stack: &Stack| stack.has(name) && stack.is_whole_and_named()) > 20)
    });
    assert!(names.iter().all(|name| agent.get("/").text().contains(&name.replace('\\', "\\\\"))));

    let terminal = tmux::Tmux::new(120, 50);
    terminal.top("", &format!("-G {} -d 200ms", cgroup.path()));
    terminal.shows(&["q quit", "\n>"]);
    terminal.keys(&["Enter"]);
    terminal.shows(&runtimes.each_ref().map(|runtime| runtime.name("Cart.spin")).each_ref().map(String::as_str));
}
