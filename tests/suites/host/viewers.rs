//! The formats of other viewers: that they lose nothing, and that the real viewers show our figures.

use std::fs;
use std::process::Command;

use profiler_tests::runtimes::installed;
use profiler_tests::{Profile, Run, profiler, workload};
use serde_json::Value;
use tempfile::TempDir;

use crate::browser::Browser;

/// A folder with the files `firefox` and `speedscope`, of a native program and then a Python one, and the same as our JSON.
fn capture() -> (TempDir, Profile) {
    let folder = tempfile::tempdir().unwrap();
    let python = "import time\ndef größe():\n  while time.process_time() < 0.6: pass\ngröße()";
    let script = format!("{} 900; /usr/bin/python3 -c '{python}'", workload("busy"));
    let run = |args: &[&str]| Run::ok(profiler().args(args).current_dir(&folder));
    run(&["record", "-F", "499", "--slice", "100ms", "--", "sh", "-c", &script]);
    ["firefox", "speedscope"].into_iter().for_each(|format| _ = run(&["report", "--format", format, "-o", format]));
    let profile = run(&["report", "--format", "json"]).profile();
    (folder, profile)
}

fn list(json: &Value) -> &[Value] {
    json.as_array().unwrap()
}

fn numbers(json: &Value) -> Vec<f64> {
    list(json).iter().map(|number| number.as_f64().unwrap()).collect()
}

#[test]
fn each_thread_has_its_total_and_its_time() {
    let (folder, profile) = capture();
    let [firefox, speedscope] = ["firefox", "speedscope"].map(|name| Profile::read(folder.path().join(name)).json);
    let times = ["busy", "python3"].map(|comm| {
        let expected = profile.sum("cpu-clock", |stack| stack.comm == comm) as f64;
        let sampled = list(&speedscope["profiles"]).iter().find(|it| it["name"].as_str().unwrap().starts_with(comm));
        assert_eq!(numbers(&sampled.unwrap()["weights"]).iter().sum::<f64>(), expected);
        let samples = &list(&firefox["threads"]).iter().find(|thread| thread["name"] == comm).unwrap()["samples"];
        assert!((numbers(&samples["weight"]).iter().sum::<f64>() * 1e6 - expected).abs() < 1.0);
        numbers(&samples["time"])
    });
    let nothing = ["report", "--focus=absent", "--format=firefox"];
    assert!(
        Run::exits(profiler().args(nothing).current_dir(&folder), 1).stderr.contains("a viewer would show nothing")
    );
    // The one ran after the other. They may share a slice.
    assert!(times[0].last().unwrap() - 100.0 < times[1][0] && times[0][0] + 700.0 < times[1][0], "{times:?}");
}

#[test]
#[ignore = "it needs the viewer; `cargo xtask test --wide` runs it"]
fn the_firefox_profiler_shows_our_figures() {
    let (folder, profile) = capture();
    let viewer = |args: &[&str]| {
        let mut node = Command::new(installed("PROFILER_VIEWER_NODE"));
        node.arg(installed("PROFILER_VIEWERS").join("@firefox-devtools/profiler-cli/dist/profiler-cli.js"));
        Run::of(node.args(args).current_dir(&folder).env("HOME", folder.path()))
    };
    let loaded = viewer(&["load", "firefox"]);
    let shown = ["t-0", "t-1"].map(|thread| viewer(&["thread", "functions", "--thread", thread, "--json"]));
    viewer(&["stop", "--all"]);
    assert_eq!(loaded.code, Some(0), "{loaded:?}");
    for (shown, name) in shown.iter().zip(["busy_loop", "größe (<string>)"]) {
        let shown = Profile::parse(&shown.stdout).json;
        let function = list(&shown["functions"]).iter().find(|it| it["name"] == name).expect(name);
        let expected_ms = profile.sum("cpu-clock", |stack| stack.has(name)) as f64 / 1e6;
        assert!((function["totalSamples"].as_f64().unwrap() - expected_ms).abs() < 0.01, "{function}");
    }
}

#[test]
#[ignore = "it needs the viewer; `cargo xtask test --wide` runs it"]
fn speedscope_shows_our_figures() {
    let (folder, profile) = capture();
    // This is how its own command hands it a file.
    let encoded = Run::ok(Command::new("base64").args(["-w0", "speedscope"]).current_dir(&folder)).stdout;
    let script = folder.path().join("load.js");
    fs::write(&script, format!("speedscope.loadFileFromBase64('ours', '{encoded}')")).unwrap();
    let page = format!("speedscope/dist/release/index.html#view=sandwich&localProfilePath={}", script.display());
    let mut browser = Browser::open_foreign(
        &installed("PROFILER_VIEWERS").join(page),
        "document.body?.innerText.includes('busy_loop')",
    );
    let ms = profile.sum("cpu-clock", |stack| stack.has("busy_loop")) as f64 / 1e6;
    let rows = browser.eval("Array.from(document.querySelectorAll('tr'), row => row.innerText)");
    let row = list(&rows).iter().filter_map(Value::as_str).find(|row| row.contains("busy_loop")).unwrap();
    assert!(row.contains(&format!("{ms:.2}ms")), "{row} has not {ms}");
}
