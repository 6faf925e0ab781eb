//! The real OpenTelemetry collector, which passes on as JSON what it has understood.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};

use profiler_tests::runtimes::installed;
use profiler_tests::{Agent, Cgroup, Guard, Run, free_port, profiler, wait_for_port, wait_until, workload};
use serde_json::{Value, json};

use super::push::account;
use super::receiver::{Receiver, Reply};

/// With no queue and no retries of its own, it answers as its own receiver has.
fn start(port: u16, receiver: &Receiver) -> Guard {
    let config = json!({
        "receivers": {"otlp": {"protocols": {"http": {"endpoint": format!("127.0.0.1:{port}")}}}},
        "exporters": {"otlp_http": {
            "endpoint": receiver.url(), "encoding": "json", "compression": "none",
            "sending_queue": {"enabled": false}, "retry_on_failure": {"enabled": false},
        }},
        "service": {
            "telemetry": {"metrics": {"level": "none"}},
            "pipelines": {"profiles": {"receivers": ["otlp"], "exporters": ["otlp_http"]}},
        },
    });
    let mut collector = Command::new(installed("PROFILER_COLLECTOR"));
    collector
        .args(["--feature-gates=service.profilesSupport", "--config=env:CONFIG"])
        .env("CONFIG", config.to_string());
    let collector = Guard::spawn(collector.stderr(Stdio::null()));
    wait_for_port(port);
    collector
}

fn list(json: &Value) -> &[Value] {
    json.as_array().map_or(&[], Vec::as_slice)
}

/// Adds the values in one request to `sums`, by service, type, and each function with the type of its frame.
fn add(request: &Value, sums: &mut BTreeMap<[String; 3], u64>) {
    let entry = |table: &str, index: &Value| &request["dictionary"][table][index.as_u64().unwrap_or(0) as usize];
    let text = |index: &Value| entry("stringTable", index).as_str().unwrap().to_owned();
    let string =
        |value: &Value| value["stringValue"].as_str().map_or_else(|| text(&value["stringValueStrindex"]), String::from);
    for resource in list(&request["resourceProfiles"]) {
        let is_service = |it: &&Value| it["key"] == "service.name" || text(&it["keyStrindex"]) == "service.name";
        let service = string(&list(&resource["resource"]["attributes"]).iter().find(is_service).unwrap()["value"]);
        let profile = &resource["scopeProfiles"][0]["profiles"][0];
        for sample in list(&profile["samples"]) {
            let mut names = std::collections::BTreeSet::from(["all".to_owned()]);
            for location in list(&entry("stackTable", &sample["stackIndex"])["locationIndices"]) {
                let location = entry("locationTable", location);
                let kind = string(&entry("attributeTable", &location["attributeIndices"][0])["value"]);
                let name = |line: &Value| text(&entry("functionTable", &line["functionIndex"])["nameStrindex"]);
                names.extend(list(&location["lines"]).iter().map(|line| format!("{kind} {}", name(line))));
            }
            let value: u64 = sample["values"][0].as_str().unwrap().parse().unwrap();
            let kind = text(&profile["sampleType"]["typeStrindex"]);
            names.into_iter().for_each(|name| *sums.entry([service.clone(), kind.clone(), name]).or_default() += value);
        }
    }
}

#[test]
#[ignore = "it needs a build of the collector; `cargo xtask test --wide` runs it"]
fn it_gets_our_totals_though_it_is_restarted_and_rate_limited() {
    let (top, folder, port) = (Cgroup::new("collector"), tempfile::tempdir().unwrap(), free_port());
    let (native, python) = (top.child("native.service"), top.child("python.service"));
    let busy = || Reply::With(429, "retry-after: 1\r\n", Vec::new());
    let receiver = Receiver::start([Reply::Accept, busy(), Reply::Accept, Reply::Accept, busy()]);
    let mut collector = start(port, &receiver);
    let exports = [format!("--otlp=http://127.0.0.1:{port}"), format!("--output-dir={}", folder.path().display())];
    let mut agent = Agent::on(&top, &["--interval=1s", "--wall", &exports[0], &exports[1]]);
    let _native = native.spawn(&mut Command::new(workload("busy")));
    let _python = python.spawn(Command::new("/usr/bin/python3").args(["-c", "def spin():\n while True: pass\nspin()"]));
    wait_until("it has been rate-limited", || receiver.accepted() > 12);
    // While a push waits for its answer, the agent cannot know whether that was stored.
    agent.metrics_when("all is delivered", |now| now.sum("export_queue_bytes", &[]) == 0.0);
    collector.signal(libc::SIGTERM);
    collector.wait().unwrap();
    wait_until("the agent has noticed", || agent.stderr().contains("cannot send"));
    let (before, _collector) = (receiver.accepted(), start(port, &receiver));
    wait_until("more has arrived", || receiver.accepted() > before + 12);
    agent.stop();

    let mut sums = BTreeMap::new();
    let pushes = receiver.take();
    pushes
        .iter()
        .filter(|push| push.accepted)
        .for_each(|push| add(&serde_json::from_slice(&push.body).unwrap(), &mut sums));
    assert_eq!(account(&agent, "otlp")[2..], [0, 0]);
    let saved = Run::ok(profiler().arg("report").arg(folder.path()).arg("--format=json")).profile();
    for (cgroup, service, kind, function) in
        [(&native, "native.service", "native", "busy_loop"), (&python, "python.service", "cpython", "spin (<string>)")]
    {
        let theirs = |value: &str, name: &str| sums[&[service, value, name].map(String::from)];
        let ours =
            |key, name| saved.sum(key, |stack| stack.cgroup == cgroup.path() && (name == "all" || stack.has(name)));
        let frame = format!("{kind} {function}");
        assert_eq!([theirs("wall", "all"), theirs("wall", &frame)], [ours("wall", "all"), ours("wall", function)]);
        let on_cpu = saved.stacks().filter(|stack| stack.cgroup == cgroup.path() && stack.value("cpu-clock") > 0);
        // If the last interval is too short for a sample, its time is sent as one.
        assert!((0..=1).contains(&(theirs("samples", "all") - on_cpu.map(|stack| stack.samples).sum::<u64>())));
        let share = |part, whole| part as f64 / whole as f64;
        let shares = [
            share(theirs("samples", &frame), theirs("samples", "all")),
            share(ours("cpu-clock", function), ours("cpu-clock", "all")),
        ];
        assert!((shares[0] - shares[1]).abs() < 0.02, "{shares:?}");
    }
}
