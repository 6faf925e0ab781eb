//! The harness itself: the other tests are only as good as its checks and its cleaning up.

use std::panic::catch_unwind;
use std::process::Command;

use profiler_tests::{Cgroup, Profile, Run, wait_until, workload};
use serde_json::json;

#[test]
fn a_dropped_cgroup_takes_its_processes_and_descendants_along() {
    let parent = Cgroup::new("parent");
    let child = parent.child("child");
    let listed = Run::ok(child.command("cat").arg("/proc/self/cgroup")).stdout;
    assert!(listed.lines().any(|line| line.ends_with(child.path())), "{listed}");

    let mut busy = child.spawn(&mut Command::new(workload("busy")));
    assert_eq!(child.pids(), [busy.id()]);
    let dir = parent.dir().to_owned();
    drop(parent);
    assert!(!dir.exists());
    wait_until("the workload has ended", || busy.try_wait().unwrap().is_some());
}

#[test]
fn one_miscounted_unit_does_not_add_up() {
    let sound = json!({
        "events": [{"key": "a", "total": 5, "outside": 2, "read": 7, "scaled": false}],
        "samples": {"seen": 3, "kept": 2, "dropped": {"full": 1}},
        "cgroups": [{"path": "/", "values": {"a": 5}}],
        "stacks": [{"cgroup": "/", "pid": 1, "comm": "c", "frames": ["f"], "samples": 3, "values": {"a": 5}}],
    });
    Profile::parse(&sound.to_string()).assert_adds_up();
    for field in ["/events/0/read", "/samples/dropped/full", "/cgroups/0/values/a", "/stacks/0/values/a"] {
        let mut wrong = sound.clone();
        *wrong.pointer_mut(field).unwrap() = json!(6);
        assert!(catch_unwind(|| Profile::parse(&wrong.to_string()).assert_adds_up()).is_err(), "{field}");
    }
}
