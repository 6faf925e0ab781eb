//! Events that count on the whole machine, and the kernel's limit on the sampling rate.

use std::fs;

use profiler_tests::{Cgroup, capture, workload};

const RATE_LIMIT: &str = "/proc/sys/kernel/perf_event_max_sample_rate";

/// Lowers the limit until it is dropped.
struct LowLimit(String);

impl LowLimit {
    fn of(hertz: u32) -> Self {
        let before = fs::read_to_string(RATE_LIMIT).unwrap();
        fs::write(RATE_LIMIT, hertz.to_string()).unwrap();
        Self(before)
    }
}

impl Drop for LowLimit {
    fn drop(&mut self) {
        fs::write(RATE_LIMIT, &self.0).unwrap();
    }
}

#[test]
fn empty_cgroup_entries_leave_their_events_on_the_whole_machine() {
    let web = Cgroup::new("web");
    let (call, occurrences) = ("syscalls:sys_enter_getppid", workload("occurrences"));
    let script = format!("{occurrences} 700; echo $$ > {}/cgroup.procs; exec {occurrences} 300", web.dir().display());
    let (events, names) = ([call; 3].join(","), format!(",,{}", web.path()));
    let profile = capture(["stat", "-e", &events, "-G", &names, "--", "sh", "-c", &script]);
    let events = profile.events();
    assert_eq!((&events[2]["total"], &events[2]["cgroup"]), (&300.into(), &web.path().into()));
    for event in &events[..2] {
        // The shell asks for its parent too.
        assert!((1000..1005).contains(&event["total"].as_u64().unwrap()) && event["cgroup"].is_null(), "{event}");
    }
}

#[test]
fn a_rate_above_the_kernels_limit_is_lowered_with_a_note() {
    let _limit = LowLimit::of(500);
    let profile = capture(["record", "-F", "5000", "--", &workload("instructions"), "200"]);
    assert_eq!(profile.event("cpu-clock")["attributes"]["sample_freq"], 500);
    assert!(profile.notes().iter().any(|note| note.contains("at 500 Hz, not 5000 Hz")), "{:?}", profile.notes());
    assert!(profile.sum("cpu-clock", |stack| stack.has("count_down")) > 0, "{:?}", profile.leaf_shares("cpu-clock"));
}

#[test]
fn throttling_is_noticed_when_the_limit_falls_during_a_capture() {
    let _limit = LowLimit::of(10_000);
    let script = format!("echo 100 > {RATE_LIMIT}; exec {} 500", workload("busy"));
    let profile = capture(["record", "-F", "2000", "--", "sh", "-c", &script]);
    assert!(profile.notes().iter().any(|note| note.contains("throttl")), "{:?}", profile.notes());
}
