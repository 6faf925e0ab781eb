//! Other ways to build and to use a runtime, and those that are not known.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use profiler_tests::runtimes::{KINDS, Runtime, debians, each, each_of_all, installed};
use profiler_tests::{Cgroup, Gated, Guard, Live, Run, Stack, profiler, record_command, wait_until, workload};

#[test]
fn python_can_be_built_into_another_program() {
    let folder = tempfile::tempdir().unwrap();
    let (source, program) = (folder.path().join("host.c"), folder.path().join("host"));
    let main =
        "int Py_BytesMain(int, char **); int main(int count, char **words) { return Py_BytesMain(count, words); }";
    fs::write(&source, main).unwrap();
    let statically = "-no-pie -rdynamic -l:libpython3.11.a -lexpat -lz -lm";
    for flags in ["-lpython3.11", statically, &format!("-s {statically}")] {
        Run::ok(Command::new("gcc").arg(&source).arg("-o").arg(&program).args(flags.split(' ')));
        let python = Runtime { program: program.clone(), ..debians("python") };
        let profile = python.record("split", 0.5);
        profile.assert_share(0.99, |stack| stack.is_whole_and_named());
        profile.assert_share(0.9, |stack| python.passes(stack, &["split", "Cart.checkout"]));
    }
}

/// A new interpreter counts its code objects from the start, and often gets the memory of the last.
#[test]
fn a_new_interpreter_never_has_the_names_of_the_last() {
    for python in each("python") {
        let ask = "import sys, sysconfig; print(sys.prefix, *sysconfig.get_config_vars('LIBDIR', 'LDVERSION'))";
        let said = Run::ok(Command::new(&python.program).args(["-c", ask])).stdout;
        let [prefix, folder, version] = Vec::from_iter(said.split_whitespace())[..] else { panic!("{said}") };
        for way in ["restart", "subinterpreter"] {
            let mut host = Command::new(workload("embedding"));
            host.env("PYTHONHOME", prefix).args([&format!("{folder}/libpython{version}.so.1.0"), way]);
            let mut process = Gated::start(&mut host);
            let live = Live::start(["record", "-F", "1999", "-p", &process.pid()]);
            process.work();
            let (profile, mut seen) = (live.stop(), BTreeSet::new());
            for stack in profile.stacks().filter(Stack::is_whole_and_named) {
                let frames = stack.managed();
                let number = |name: &&str| name.strip_prefix("made_")?[..6].parse::<usize>().ok();
                let numbers: Vec<_> = frames.iter().filter_map(number).collect();
                if frames.last().is_some_and(|leaf| leaf.starts_with("spin ")) {
                    assert_eq!(numbers, vec![numbers[0]; numbers[0] % 3 + 1], "{way}: {frames:?}");
                    seen.insert(numbers[0]);
                }
            }
            assert!(seen.len() >= 20, "{way}: only {seen:?} were seen");
        }
    }
}

#[test]
fn numpy_calls_back_into_python() {
    let python = Runtime { program: installed("PROFILER_DJANGO").join("bin/python"), ..debians("python") };
    let (profile, double) = (python.record("vectorised", 1.0), python.name("double"));
    let has_numpy_between = |stack: &Stack| {
        let between = stack.with_kinds().rev().skip_while(|&(name, _)| name != double).skip(1);
        let mut between = between.take_while(|&(_, kind)| kind == "native");
        between.any(|(name, _)| name.contains("ufunc") || name.contains("_multiarray_umath"))
            && python.passes(stack, &["vectorised.<locals>.<lambda>", "double"])
    };
    assert!(profile.count(|stack| stack.has(&double)) > 500);
    profile.assert_among(|stack| stack.has(&double), 0.99, has_numpy_between);
}

#[test]
fn an_unknown_version_has_native_stacks_and_a_note() {
    let (python, java) = (installed("PROFILER_UNKNOWN_PYTHON"), installed("PROFILER_UNKNOWN_JAVA"));
    let (folder, python, java) = (tempfile::tempdir().unwrap(), python.to_str().unwrap(), java.to_str().unwrap());
    let (ruby, php) = (installed("PROFILER_UNKNOWN_RUBY"), installed("PROFILER_UNKNOWN_PHP"));
    let (node, source) = (installed("PROFILER_UNKNOWN_NODE"), folder.path().join("Nap.java"));
    fs::write(&source, "class Nap { public static void main(String[] a) throws Exception { Thread.sleep(500); } }")
        .unwrap();
    Run::ok(Command::new(format!("{java}c")).arg(&source));
    let commands = [
        ("Python 3.8", vec![python, "-c", "sum(range(10_000_000))"]),
        ("HotSpot 25.", vec![java, "-Xshare:off", "-cp", folder.path().to_str().unwrap(), "Nap"]),
        ("Ruby 2.7", vec![ruby.to_str().unwrap(), "-e", "5_000_000.times {}"]),
        ("PHP 8.0", vec![php.to_str().unwrap(), "-r", "for ($turn = 0; $turn < 50000000; $turn++);"]),
        // This one has ended long before its library has been read.
        ("Node.js with V8 9.4", vec![node.to_str().unwrap(), "-e", "0"]),
    ];
    for (version, command) in commands {
        let profile = record_command(&command);
        let names_it = |note: &&str| note.starts_with(version) && note.contains("shows only native frames");
        assert!(profile.notes().iter().any(names_it), "{:?}", profile.notes());
        profile.assert_share(1.0, |stack| stack.managed().is_empty());
    }
}

/// Tools that bundle an application with Node.js give the program another name.
#[test]
fn node_can_have_another_name() {
    let (folder, node) = (tempfile::tempdir().unwrap(), debians("node"));
    let node = Runtime { program: folder.path().join("tool"), ..node };
    fs::copy(debians("node").program, &node.program).unwrap();
    crate::alike::assert_plays(&node, &node.record("split", 2.0), &["split", "Cart.checkout"]);
}

#[test]
fn one_capture_of_a_cgroup_names_every_runtime_and_a_native_program() {
    let (cgroup, runtimes) = (Cgroup::new("all"), KINDS.map(debians));
    let commands = runtimes.iter().map(|runtime| runtime.words("split", 1.0));
    let mut playing = Vec::from_iter(commands.map(|words| Gated::start(cgroup.command(&words[0]).args(&words[1..]))));
    let live = Live::start(["record", "-F", "499", "-G", cgroup.path()]);
    playing.iter_mut().for_each(|process| drop(process.work()));
    Run::ok(cgroup.command(workload("two_branches")).stdin(std::process::Stdio::null()));
    let profile = live.stop();
    for runtime in runtimes {
        let is_it = |stack: &Stack| stack.is_whole_and_named() && runtime.passes(stack, &["split", "Cart.checkout"]);
        assert!(profile.count(is_it) > 200, "{}\n{}", runtime.kind, profile.stderr);
    }
    let native = profile.count(|stack| stack.passes(&["_start", "main", "computes", "counts"]));
    assert!(native > 200, "{native}\n{}", profile.stderr);
}

#[test]
fn each_runtime_can_be_turned_off() {
    let cgroup = Cgroup::new("chosen");
    let _running = KINDS.map(debians).map(|runtime| {
        let words = runtime.words("split", 600.0);
        Guard::spawn(cgroup.command("nice").args(words).stdin(std::process::Stdio::null()))
    });
    wait_until("the VM is up", || {
        doctor(&["-G", cgroup.path()]).iter().any(|it| it["runtime"] == "java" && it["status"] == "ok")
    });
    for (list, kinds) in [
        ("all", &KINDS[..]),
        (" Java,", &["java"]),
        ("python", &["python"]),
        ("PHP, ruby", &["ruby", "php"]),
        ("Node", &["node"]),
        ("none", &[]),
    ] {
        let live = Live::start(["record", "-F", "999", "--runtimes", list, "-G", cgroup.path()]);
        // Beside five busy processes they can take longer than the profiler waits for them.
        live.wait_for_tables();
        std::thread::sleep(std::time::Duration::from_millis(500));
        let profile = live.stop();
        let has = |kind: &&str| profile.stacks().any(|stack| stack.with_kinds().any(|(_, own)| own == *kind));
        assert_eq!(Vec::from_iter(KINDS.into_iter().filter(has)), kinds);
    }
    assert!(
        Run::exits(profiler().args(["record", "--runtimes", "jvm", "--", "true"]), 2).stderr.contains("python, java")
    );
}

fn doctor(target: &[&str]) -> Vec<serde_json::Value> {
    let answer = Run::ok(profiler().args(["doctor", "--format", "json"]).args(target)).stdout;
    serde_json::from_str::<serde_json::Value>(&answer).unwrap()["processes"].as_array().unwrap().clone()
}

#[test]
fn doctor_gives_each_process_its_runtime_and_version() {
    for runtime in each_of_all() {
        let process = runtime.start("split", 0.0);
        let said = Run::ok(Command::new(&runtime.program).arg("--version")).stdout;
        let of_node = format!("Node.js {} ", said[1..].split('.').next().unwrap());
        let mut version = said.split_whitespace().nth(1).map_or(&*of_node, |word| word.split('p').next().unwrap());
        // Older builds do not export their third number.
        if version.starts_with("3.9.") || version.starts_with("3.10.") {
            version = version.rsplit_once('.').unwrap().0;
        }
        let [found] = &doctor(&["-p", &process.pid()])[..] else { panic!("not one process") };
        assert_eq!((&found["runtime"], &found["status"]), (&runtime.kind.into(), &"ok".into()), "{found}");
        assert!(found["version"].as_str().unwrap().contains(version), "{found} is not {version}");
    }
    let (cgroup, python) = (Cgroup::new("doctor"), installed("PROFILER_UNKNOWN_PYTHON"));
    let _sleeper = cgroup.spawn(cgroup.command("sleep").arg("600"));
    let _python = cgroup.spawn(cgroup.command(python).args(["-c", "import time; time.sleep(600)"]));
    let text = Run::ok(profiler().args(["doctor", "-G", cgroup.path()])).stdout;
    assert!(
        text.contains("sleep: no Python, Java, Node.js, Ruby or PHP")
            && text.contains("Python 3.8; its stacks show only native"),
        "{text}"
    );
}
