//! Agreement with Google's pprof, in both directions.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use profiler_tests::{Profile, Run, capture, profiler, workload};

/// Each function's own value, and its value with that of its callees.
type Top = BTreeMap<String, [u64; 2]>;

fn go() -> Command {
    let mut go = Command::new("go");
    go.envs([("GOTOOLCHAIN", "local"), ("GOPROXY", "off"), ("CGO_ENABLED", "0")]);
    go
}

/// What `pprof -top` shows: the name of the default value, and every function.
fn theirs(file: &Path, unit: &str) -> (String, Top) {
    let options = ["tool", "pprof", "-top", "-nodefraction=0", "-symbolize=none", "-unit", unit];
    let shown = Run::ok(go().args(options).arg(file)).stdout;
    let key = shown.lines().find_map(|line| line.strip_prefix("Type: ")).expect(&shown);
    let row = |line: &str| {
        let words: Vec<_> =
            line.trim_end_matches(" (inline)").trim_end_matches(" (partial-inline)").split_whitespace().collect();
        (words[5..].join(" "), [words[0], words[3]].map(|value| value.trim_end_matches(unit).parse().expect(line)))
    };
    (key.into(), shown.lines().skip_while(|line| !line.contains("flat%")).skip(1).map(row).collect())
}

fn ours(profile: &Profile) -> (String, Top) {
    let key = profile.json["columns"][0]["key"].as_str().unwrap();
    let mut top = Top::new();
    for mut stack in profile.stacks().filter(|stack| stack.value(key) > 0) {
        top.entry(stack.leaf().into()).or_default()[0] += stack.value(key);
        stack.frames.sort_unstable();
        stack.frames.dedup();
        stack.frames.iter().for_each(|&name| top.entry(name.into()).or_default()[1] += stack.value(key));
    }
    (key.into(), top)
}

fn read(file: &Path) -> Profile {
    capture(["report", file.to_str().unwrap()])
}

#[test]
fn what_record_saves_opens_in_pprof_and_gives_the_same_json() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    let events = "{cpu-clock,page-faults}:S";
    let record = ["record", "-F", "999", "-e", events, "-o", "saved.pb.gz", "-o", "direct.json", "--"];
    Run::ok(profiler().current_dir(&folder).args(record).args([&workload("busy"), "300"]));
    Run::ok(profiler().current_dir(&folder).args(["report", "saved.pb.gz", "-o", "again.json"]));
    assert_eq!(fs::read_to_string(path("again.json")).unwrap(), fs::read_to_string(path("direct.json")).unwrap());
    let top = ours(&Profile::read(path("direct.json")));
    assert!(top.1["busy_loop"][0] > 0);
    assert_eq!(theirs(&path("saved.pb.gz"), "ns"), top);
}

#[test]
fn a_go_function_has_the_first_line_that_its_compiler_asks_for() {
    let folder = tempfile::tempdir().unwrap();
    let source = include_str!("../../workloads/hot_call.go");
    fs::write(folder.path().join("main.go"), source).unwrap();
    Run::ok(go().current_dir(&folder).args(["build", "-o", "app", "main.go"]));
    Run::ok(profiler().current_dir(&folder).args(["record", "-F", "999", "--duration", "0.3", "--", "./app"]));
    let raw = Run::ok(go().current_dir(&folder).args(["tool", "pprof", "-raw", "-symbolize=none", "profile.pb.gz"]));
    // Programs of Go 1.19 and older do not say.
    let is_told = !Run::ok(go().arg("version")).stdout.contains(" go1.19");
    let first_line = source.lines().position(|line| line.starts_with("func hot(")).unwrap() + 1;
    let expected = format!(" s={}", if is_told { first_line } else { 0 });
    let locations = Vec::from_iter(raw.stdout.lines().filter(|line| line.contains(" main.hot ")));
    assert!(!locations.is_empty() && locations.iter().all(|line| line.contains(&expected)), "{}", raw.stdout);
}

#[test]
fn pprof_sees_our_labels_and_we_read_what_it_rewrote() {
    let folder = tempfile::tempdir().unwrap();
    let (saved, rewritten) = (folder.path().join("saved"), folder.path().join("rewritten"));
    fs::write(&saved, include_bytes!("../../data/format-1.pb.gz")).unwrap();
    let options = ["tool", "pprof", "-proto", "-symbolize=none", "-tagfocus=container=shop", "-output"];
    Run::ok(go().args(options).args([&rewritten, &saved]));
    let profile = read(&rewritten);
    assert!(profile.stacks().all(|stack| (stack.cgroup, stack.pid, stack.comm) == ("/web", 42, "shop")));
    assert_eq!(profile.sum("cycles", |stack| stack.frames.ends_with(&["parse", "next_token"])), 400_000);
    assert_eq!(profile.cgroup("/web")["values"]["cycles"], 800_000);
}

#[test]
fn profiles_from_go_give_the_same_functions_as_pprof() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("main.go"), include_str!("../../workloads/go_profile.go")).unwrap();
    Run::ok(go().current_dir(&folder).args(["run", "main.go", "cpu", "heap"]));
    for (name, unit, least) in [("cpu", "ns", 10), ("heap", "B", 1)] {
        let file = folder.path().join(name);
        let top = ours(&read(&file));
        assert!(top.1.len() >= least, "{top:?}");
        assert_eq!(top, theirs(&file, unit));
    }
}
