//! Windows of saved profiles.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::time::SystemTime;

use serde_json::Value;

use crate::{Profile, Run, profiler};

pub const SECOND_NS: u64 = 1_000_000_000;

/// Whole seconds since 1970.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().expect("a clock after 1970").as_secs()
}

pub fn report(saved: &Path) -> Command {
    let mut command = profiler();
    command.arg("report").arg(saved);
    command
}

/// What `report` has of the seconds from `since` to before `until`.
#[track_caller]
pub fn window(saved: &Path, since: u64, until: u64) -> Profile {
    Run::ok(report(saved).args([format!("--since=@{since}"), format!("--until=@{until}"), "--format=json".into()]))
        .profile()
}

/// Each figure that adds up over time, by a name of its own.
fn sums(profile: &Profile) -> BTreeMap<String, u64> {
    let (mut all, json) = (BTreeMap::new(), &profile.json);
    let mut put = |name: String, value: &Value| *all.entry(name).or_default() += value.as_u64().unwrap_or(0);
    let entries = |object: &Value| object.as_object().cloned().unwrap_or_default();
    ["seen", "kept", "skipped"].into_iter().for_each(|count| put(count.into(), &json["samples"][count]));
    for event in profile.events() {
        let counts = ["total", "read", "outside", "enabled_ns", "running_ns"];
        counts.into_iter().for_each(|count| put(format!("{} {count}", event["key"]), &event[count]));
    }
    let is_level = |key: &str| {
        json["columns"].as_array().expect("columns").iter().any(|it| it["key"] == key && it["kind"].is_string())
    };
    for stack in profile.stacks() {
        let row = format!("{:?}", (stack.cgroup, stack.pid, stack.comm, &stack.frames));
        entries(&stack.json["values"])
            .iter()
            .filter(|(key, _)| !is_level(key))
            .for_each(|(key, value)| put(format!("{row} {key}"), value));
        put(row, &stack.json["samples"]);
    }
    for cgroup in json["cgroups"].as_array().expect("cgroups") {
        for field in ["values", "waited_behind"] {
            entries(&cgroup[field]).iter().for_each(|(key, it)| put(format!("{} {field} {key}", cgroup["path"]), it));
        }
        for (key, histogram) in entries(&cgroup["histograms"]) {
            let name = format!("{} {key}", cgroup["path"]);
            histogram["buckets"]
                .as_array()
                .expect("buckets")
                .iter()
                .for_each(|it| put(format!("{name} {}", it["low"]), &it["count"]));
            put(name, &histogram["sum"]);
        }
    }
    all.retain(|_, value| *value > 0);
    all
}

/// Checks that the windows between `edges`, the first and the last of them open, add up to all that is `saved`. `zone` is the value
/// of `TZ`. Gives how many of the windows had anything.
#[track_caller]
pub fn assert_tiling(saved: &Path, edges: &[String], zone: &str) -> usize {
    let whole = sums(&Run::ok(report(saved).arg("--format=json")).profile());
    let (mut together, mut with_any) = (BTreeMap::<String, u64>::new(), 0);
    for index in 0..=edges.len() {
        let since = index.checked_sub(1).map(|before| format!("--since={}", edges[before]));
        let until = edges.get(index).map(|edge| format!("--until={edge}"));
        let run = Run::of(report(saved).env("TZ", zone).args(since).args(until).arg("--format=json"));
        if !run.stderr.contains("no file's capture began a slice") {
            assert!(!run.stdout.is_empty(), "{}", run.stderr);
            sums(&run.profile()).into_iter().for_each(|(name, value)| *together.entry(name).or_default() += value);
            with_any += 1;
        }
    }
    let differs = |name: &&String| whole.get(*name) != together.get(*name);
    let wrong = whole.keys().chain(together.keys()).find(differs).map(|it| (it, whole.get(it), together.get(it)));
    assert_eq!(wrong, None, "the whole, and the sum of its windows");
    with_any
}
