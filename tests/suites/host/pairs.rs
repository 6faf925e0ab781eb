//! Every pair of sources, with each flag. All the agents of one flag watch the same run, so their counts must be equal.

use profiler_tests::sources::{FLAGS, Observer, ROUNDS, counts, run_rounds, sources};
use profiler_tests::{Cgroup, Gated, workload};

#[test]
fn adding_a_source_or_a_flag_changes_nothing_that_another_counts() {
    check(&[&FLAGS.concat()]);
}

#[test]
#[ignore = "it takes minutes; `cargo xtask test --wide` runs it"]
fn that_holds_with_each_flag_by_itself() {
    check(&FLAGS);
}

fn check(sets_of_flags: &[&[&str]]) {
    let cgroup = Cgroup::new("pairs");
    let mut every_source = Gated::start(&mut cgroup.command(workload("every_source")));
    // `mem` takes a PMU, so the suite test_pmu pairs it.
    let all = sources();
    let all: Vec<&str> = all.iter().map(String::as_str).filter(|&source| source != "mem").collect();
    let pairs = (0..all.len()).flat_map(|first| (first..all.len()).map(move |second| (first, second)));
    // A source that is paired with itself is alone.
    let pairs: Vec<[&str; 2]> = pairs.map(|(first, second)| [all[first], all[second]]).collect();
    for flags in sets_of_flags {
        let alone: Vec<_> = all.iter().map(|&source| Observer::start(&cgroup, &[source], &[])).collect();
        let together: Vec<_> = pairs.iter().map(|pair| Observer::start(&cgroup, pair, flags)).collect();
        run_rounds(&mut every_source);
        let mut truth = std::collections::BTreeMap::new();
        for (source, observer) in all.iter().zip(alone) {
            let counts = counts(&observer.stop(), &cgroup);
            assert!(counts.get(*source) >= Some(&ROUNDS) && counts["faults"] == ROUNDS, "{source} alone: {counts:?}");
            truth.extend(counts);
        }
        for (pair, observer) in pairs.iter().zip(together) {
            let mut expected = truth.clone();
            expected.retain(|key, _| key == "faults" || pair.contains(&key.as_str()));
            assert_eq!(counts(&observer.stop(), &cgroup), expected, "{pair:?} with {flags:?}");
        }
    }
}
