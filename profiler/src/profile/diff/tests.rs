//! Verdicts on profiles whose true change is known.

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::*;
use crate::profile::testing::arbitrary;
use crate::views::diff::{DiffFormat, render};

/// Samples of 1 ms each, by cgroup and stack.
fn sampled(rows: &[(&str, &str, u64)]) -> Profile {
    let mut profile = Profile::with_events(&["cpu-clock"]);
    for &(cgroup, stack, samples) in rows {
        profile.add_row(cgroup, stack, samples, &[samples * 1_000_000]);
    }
    profile
}

#[test]
fn many_unchanged_functions_give_no_finding() {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::XorShift);
    let mut capture = || {
        let mut counts = [0; 300];
        (0..20_000).for_each(|_| counts[random.random_range(0..300)] += 1);
        let mut profile = sampled(&[]);
        counts
            .iter()
            .enumerate()
            .for_each(|(index, &count)| profile.add_row("/", &format!("f{index}"), count, &[count]));
        profile
    };
    let question = Question::default();
    let finds = |(base, new): &(Profile, Profile)| {
        Diff::new([base, new], &question).unwrap().functions[0].own.verdict != Verdict::NoDetectableChange
    };
    // Testing each function by itself, with no correction for their number, would find about six false changes in each
    // pair.
    assert!((0..30).map(|_| (capture(), capture())).filter(finds).count() <= 2);
}

#[test]
fn values_are_absolute_unless_normalised() {
    let base = sampled(&[("/", "main;a", 5000), ("/", "main;b", 5000)]);
    let new = Profile { duration_ns: 4_000_000_000, ..sampled(&[("/", "main;a", 5000), ("/", "main;b", 15000)]) };
    let percents = |per| {
        let question = Question { per, ..Question::default() };
        let diff = Diff::new([&base, &new], &question).unwrap();
        let a = diff.functions.iter().find(|function| function.name == "a").unwrap();
        [diff.total.percent.round(), a.own.percent.round()]
    };
    assert_eq!(
        [Per::Capture, Per::Second, Per::Work([1.0, 4.0])].map(percents),
        [[100., 0.], [0., -50.], [-50., -75.]]
    );
}

#[test]
fn another_sampling_rate_is_no_change() {
    let (base, mut new) = (sampled(&[("/", "a", 10_000), ("/", "rare", 12)]), sampled(&[]));
    new.add_row("/", "a", 1000, &[10_000_000_000]);
    let question = Question::default();
    let diff = Diff::new([&base, &new], &question).unwrap();
    assert!(diff.functions.iter().all(|function| function.own.verdict == Verdict::NoDetectableChange));
}

#[test]
fn one_heavy_sample_is_no_proof() {
    let (base, mut new) = (sampled(&[("/", "a", 10_000)]), sampled(&[("/", "a", 10_000)]));
    new.add_row("/", "stall", 1, &[10_000_000_000]);
    let question = Question::default();
    let total = Diff::new([&base, &new], &question).unwrap().total;
    assert_eq!((total.percent, total.verdict), (100.0, Verdict::NoDetectableChange));
}

#[test]
fn names_match_across_a_rebuild_and_a_restart() {
    let base = sampled(&[("/docker/0123456789abcdef", "f.isra.0;f.cold", 900), ("/db", "g", 50)]);
    let new = sampled(&[("/docker/fedcba9876543210", "f", 1800), ("/db", "g", 50)]);
    let question = Question { subject: Subject::Function("f".into()), fail_above: Some(50.0), ..Question::default() };
    let diff = Diff::new([&base, &new], &question).unwrap();
    assert_eq!((&*diff.cgroups[0].name, diff.cgroups[0].change.percent, diff.cgroups.len()), ("/docker/*", 100.0, 2));
    assert!(diff.subject.percent == 100.0 && diff.trips());
}

#[test]
fn a_gate_does_not_pass_for_want_of_data() {
    let full = sampled(&[("/", "parse_request", 100)]);
    let refusal = |new: &Profile, subject| {
        Diff::new([&full, new], &Question { subject, ..Question::default() }).map(|_| ()).unwrap_err().to_string()
    };
    assert!(refusal(&sampled(&[]), Subject::Total).starts_with("the new profile has no samples"));
    assert!(refusal(&full, Subject::Function("parse".into())).ends_with("the nearest is `parse_request`"));
    assert!(refusal(&full, Subject::Percentile(99.0)).contains("no histogram"));
}

#[test]
fn percentiles_need_no_stacks() {
    let [base, new] = [1000, 2000].map(|slow| {
        let mut profile = Profile::default();
        profile.add_histogram("/web", "runq", [[100; 9].as_slice(), &[slow]].concat().repeat(500));
        profile
    });
    let question = Question { subject: Subject::Percentile(99.0), fail_above: Some(80.0), ..Question::default() };
    let diff = Diff::new([&base, &new], &question).unwrap();
    assert!(diff.trips());
    assert_eq!(diff.percentiles[0].change.verdict, Verdict::NoDetectableChange);
}

#[test]
fn a_wait_belongs_to_the_user_code_that_waited() {
    let [base, new] = [500, 1000].map(|waits| {
        let mut profile = sampled(&[("/", "main;flush;schedule_[k]", waits), ("/", "main;poll;schedule_[k]", 900)]);
        profile.add_histogram("/", "offcpu", [1]);
        Profile { events: Vec::new(), ..profile }
    });
    let question = Question::default();
    let first = &Diff::new([&base, &new], &question).unwrap().functions[0];
    assert_eq!((&*first.name, first.own.verdict), ("flush", Verdict::Increase));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_profile_equals_itself_and_names_stay_text(profile in arbitrary()) {
        prop_assume!(profile.why_empty().is_none());
        let question = Question { fail_above: Some(0.0), ..Question::default() };
        let diff = Diff::new([&profile, &profile], &question).unwrap();
        prop_assert!(!diff.trips() && diff.functions.iter().all(|f| f.total.verdict == Verdict::NoDetectableChange));
        for &format in <DiffFormat as clap::ValueEnum>::value_variants() {
            let mut out = Vec::new();
            render(&diff, format, &Default::default(), &mut out).unwrap();
            prop_assert!(!out.contains(&0x1b) && !out.contains(&0));
        }
    }
}

#[test]
fn one_long_wait_proves_a_change_unless_waits_were_sampled() {
    let verdict = |notes: &[&str]| {
        let [base, new] = [1, 2].map(|seconds| {
            let mut profile = Profile::with_events(&[Column::WALL]);
            profile.add_row("/", "main;rest;[blocked]", 1, &[seconds * 1_000_000_000]);
            notes.iter().for_each(|&note| profile.note(note.into()));
            profile
        });
        Diff::new([&base, &new], &Question::default()).unwrap().total.verdict
    };
    assert_eq!([verdict(&[]), verdict(&[Profile::WAITS_SAMPLED])], [Verdict::Increase, Verdict::NoDetectableChange]);
}

#[test]
fn of_memory_what_grew_comes_first_and_a_process_that_ended_does_not_count() {
    use crate::profile::{Frame, ProcessMemory, Stack};
    let profile = |rows: &[(&str, u32, u64)]| {
        let (key, unit) = (Column::RESIDENT.into(), "bytes".into());
        let column = Column { key, unit, kind: Kind::Level, sample_bytes: 1 << 17, ..Column::default() };
        let mut profile = Profile { columns: vec![column], ..Profile::default() };
        for &(function, pid, mebibytes) in rows {
            let frames = [profile.intern(Frame::marker(function))].into();
            let stack = Stack { cgroup: "/a".into(), pid, tid: 0, comm: "".into(), frames, weight_page: None };
            profile.sums_mut(stack).values[0] = mebibytes << 20;
            let process = ProcessMemory { has_ended: pid == 2, ..ProcessMemory::default() };
            profile
                .cgroups
                .entry("/a".into())
                .or_default()
                .memory
                .get_or_insert_default()
                .processes
                .insert(pid, process);
        }
        profile
    };
    let base = profile(&[("cache", 1, 900), ("leak", 1, 100)]);
    let new = profile(&[("cache", 1, 100), ("leak", 1, 200), ("job", 2, 5000)]);
    let question = Question::default();
    let diff = Diff::new([&base, &new], &question).unwrap();
    assert_eq!(Vec::from_iter(diff.functions.iter().map(|function| &*function.name)), ["leak", "cache"]);
    assert_eq!(diff.total.new, f64::from(300 << 20));
}
