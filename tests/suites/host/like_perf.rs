//! Event strings and counts, against what perf makes of the same.

use std::collections::BTreeMap;
use std::process::Command;

use profiler_tests::{Cgroup, Run, assert_near, capture, profiler_path, workload};

type Attributes = BTreeMap<String, u64>;

/// Every field that an event string can set. `docs/events.md` lists the others, which differ on purpose.
const COMPARED: &str = "type config config1 config2 bp_type sample_period freq disabled pinned exclusive precise_ip \
    exclude_user exclude_kernel exclude_hv exclude_idle exclude_host exclude_guest";

const COUNTED: &str = "
    cycles cpu-cycles instructions cache-references cache-misses branches branch-instructions branch-misses bus-cycles
    stalled-cycles-frontend idle-cycles-backend ref-cycles
    cpu-clock task-clock page-faults faults minor-faults major-faults cs context-switches migrations alignment-faults
    emulation-faults dummy cgroup-switches
    L1-dcache-loads L1-dcache-load-misses L1-dcache-stores L1-icache-load-misses l1d-prefetch-miss LLC-loads
    LLC-store-misses dTLB-load-misses iTLB-loads branch-loads branch-load-misses node-stores node-prefetch-misses LLC
    r1a8 r00c0:u rc4:k
    cycles:u cycles:k cycles:h cycles:uk cycles:ukh cycles:G cycles:H cycles:GH cycles:uG cycles:kH cycles:I
    instructions:D instructions:e cs:p cs:pp cs:kppp cs:Gp faults:uD
    software/config=2/ software/config=3/k software/config=5,config1=7,config2=0x10/u faults/name=mine/
    sched:sched_switch sched:sched_switch:k syscalls:sys_enter_write:u sched:sched_wakeup*
    mem:0x1000 mem:0x1000:w mem:0x1000/8:rw mem:0x1002/2:w:u mem:4096:x
    {cs,faults} {cs,faults}:u {cs:k,faults}:u {cs:k,faults:H} {cs,faults}:D {cs:p,faults}:pk {cs,faults}:W {cs:G,faults}:H
    named{task-clock,sched:sched_switch},faults:u
";

/// perf's flags, then the event.
const SAMPLED: [&str; 12] = [
    "-F99 cpu-clock",
    "-F1000 task-clock:u",
    "-c100 faults",
    "-c100 faults/period=7/",
    "-c100 cpu-clock/freq=250/k",
    "-F99 cs/period=3/,faults",
    "-F99 cpu-clock:P",
    "-F99 cpu-clock:upp",
    "-F99 {cpu-clock,faults,cs}:S",
    "-c50 {faults,cs}:uS",
    "-F99 {cpu-clock,faults}",
    "-c4 mem:0x1000:w",
];

/// perf in a mount namespace of its own, since it mounts tracefs where that is missing.
fn perf() -> Command {
    let mut command = Command::new("unshare");
    command.args(["--mount", "perf"]).env("LC_ALL", "C");
    command
}

/// Adds a field, under the one name that it has here.
fn add(attributes: &mut Attributes, name: &str, value: u64) {
    let name = match name {
        "bp_addr" => "config1",
        "bp_len" => "config2",
        "sample_freq" => "sample_period",
        name => name,
    };
    if COMPARED.split_whitespace().any(|compared| compared == name) {
        attributes.insert(name.into(), value);
    }
}

/// The events that perf opened on its command, or the first that it tried if it could open none.
fn perfs_attributes(log: &str) -> Vec<Attributes> {
    let mut attempts = Vec::new();
    for block in log.split("perf_event_attr:\n").skip(1) {
        let (fields, rest) = block.split_once("-----").unwrap();
        let mut attributes = Attributes::new();
        for line in fields.lines() {
            // A union is shown as `{ one, other } value`, and newer versions add `(NAME)` after a value.
            let words: Vec<_> =
                line.split(" (").next().unwrap().split([' ', '{', '}', ',']).filter(|w| !w.is_empty()).collect();
            let value = words[words.len() - 1];
            if let Ok(value) =
                value.strip_prefix("0x").map_or_else(|| value.parse(), |hex| u64::from_str_radix(hex, 16))
            {
                add(&mut attributes, words[0], value);
            }
        }
        attributes.retain(|_, value| *value != 0);
        let call = rest.lines().find(|line| line.starts_with("sys_perf_event_open")).unwrap();
        if !call.contains("pid -1") {
            attempts.push((call.contains(" = "), attributes));
        }
    }
    assert!(!attempts.is_empty(), "perf opened nothing:\n{log}");
    let any_opened = attempts.iter().any(|(opened, _)| *opened);
    let wanted = attempts.into_iter().enumerate().filter(|(index, (opened, _))| *opened || !any_opened && *index == 0);
    wanted.map(|(_, (_, attributes))| attributes).collect()
}

fn assert_same_attributes(flags: &[&str]) {
    let folder = tempfile::tempdir().unwrap();
    let quick: &[_] = if flags[0] == "record" { &["--no-bpf-event", "--no-buildid", "--synth=no"] } else { &[] };
    let log = Run::of(perf().current_dir(&folder).args(flags).args(quick).args(["-vv", "--", "true"])).stderr;
    let profile = capture([flags, &["--dry-run", "--", "true"]].concat());
    let own = profile.events().iter().map(|event| {
        let mut attributes = Attributes::new();
        for (name, value) in event["attributes"].as_object().unwrap() {
            add(&mut attributes, name, value.as_u64().unwrap());
        }
        attributes
    });
    let (mut own, mut perfs) = (own.collect::<Vec<_>>(), perfs_attributes(&log));
    // perf takes the matches of a pattern in the order of the directory.
    if flags.iter().any(|flag| flag.contains('*')) {
        own.sort();
        perfs.sort();
    }
    assert_eq!(own, perfs, "{flags:?}");
}

#[test]
fn counted_events_get_perfs_attributes() {
    assert!(COUNTED.split_whitespace().count() >= 60);
    COUNTED.split_whitespace().for_each(|events| assert_same_attributes(&["stat", "-e", events]));
}

#[test]
fn sampled_events_get_perfs_attributes() {
    for (rate, events) in SAMPLED.map(|case| case.split_once(' ').unwrap()) {
        assert_same_attributes(&["record", rate, "-e", events]);
    }
}

#[test]
fn counts_in_a_cgroup_agree_with_perf_stat() {
    let web = Cgroup::new("web");
    let events = "page-faults,minor-faults,context-switches,syscalls:sys_enter_getppid";
    let work = format!("for i in $(seq 300); do {} 50; done", workload("occurrences"));
    let script = format!("echo $$ > {}/cgroup.procs; {work}", web.dir().display());
    // One runs inside the other, so both count the very same run.
    let mut both = perf();
    both.args(["stat", "-x,", "-a", "-e", events, "-G", web.path(), "--"]).arg(profiler_path());
    both.args(["stat", "-o", "-", "--format", "json", "-e", events, "-G", web.path(), "--", "sh", "-c", &script]);
    let profile = Run::ok(&mut both).profile();
    for event in events.split(',') {
        let line = profile.stderr.lines().find(|line| line.contains(&format!(",{event},"))).expect("perf's line");
        let perfs = line.split(',').next().unwrap().parse().unwrap();
        assert!(perfs >= 300, "{line}");
        assert_near(profile.total(event), perfs, 1.0);
    }
}
