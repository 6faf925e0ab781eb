//! Tasks that change cgroup. Their counts are exact only if the kernel runs our program at every switch, which some
//! sandboxed hosts do not.

use profiler_tests::{Cgroup, Gated, Live, workload};

const GROUP: &str = "{cpu-clock,page-faults}:S";

#[test]
fn a_task_that_changes_cgroup_while_it_runs_takes_no_counts_along() {
    let parent = Cgroup::new("moves");
    let [outside, first, second] = ["outside", "first", "second"].map(|name| parent.child(name));
    let both = format!("{}/(first|second)", parent.path());
    let stat = ["stat", "-e", "page-faults", "--for-each-cgroup", &both];
    for (how, flags, watched) in [
        ("self", &stat[..], &[&first, &second][..]),
        ("self", &["record", "-e", GROUP, "-G", first.path()], &[&first]),
        ("other", &["record", "-e", GROUP, "-G", parent.path()], &[&first, &second]),
        ("other", &["record", "-e", GROUP, "-G", first.path(), "-G", second.path()], &[&first, &second]),
    ] {
        let way = [&outside, &first, &second, &outside].map(Cgroup::dir);
        let mut mover = Gated::start(outside.command(workload("mover")).args([how, "5000"]).args(way));
        let live = Live::start(flags);
        mover.work();
        let profile = live.stop();
        profile.assert_adds_up();
        let faults = |cgroup: &&Cgroup| profile.cgroup(cgroup.path())["values"]["page-faults"].as_u64();
        let faults: Vec<_> = watched.iter().map(faults).collect();
        assert!(faults.iter().all(|faults| matches!(faults, Some(5000..5050))), "{how} {flags:?}: {faults:?}");
    }
}
