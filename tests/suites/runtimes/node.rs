//! What is particular to Node.js.

use std::collections::BTreeSet;

use profiler_tests::Stack;
use profiler_tests::runtimes::{Runtime, each};

use crate::alike::{assert_never_old, assert_plays};

/// The flags that keep functions in one tier, from the interpreter up.
fn tiers(node: &Runtime) -> Vec<Runtime> {
    let (interpreter, baseline) = (["--no-opt", "--no-sparkplug"], ["--no-opt", "--always-sparkplug"]);
    match node.major_version() {
        ..22 => vec![node.with(&interpreter), node.with(&baseline), node.with(&[])],
        _ => {
            let without_maglev = [&interpreter[..], &baseline, &[]].map(|flags| [flags, &["--no-maglev"]].concat());
            without_maglev.iter().map(|flags| node.with(flags)).chain([node.with(&["--no-opt", "--maglev"])]).collect()
        }
    }
}

/// Whether each of the stack's functions of the workload is called by one that can call it.
fn is_possible(node: &Runtime, stack: &Stack, calls: &[(&str, &str)]) -> bool {
    let frames = stack.managed();
    let is_called_right = |pair: &[&str]| {
        let mut callers = calls.iter().filter(|(_, callee)| node.name(callee) == pair[1]).peekable();
        callers.peek().is_none() || callers.any(|(caller, _)| node.name(caller) == pair[0])
    };
    frames.windows(2).all(is_called_right)
}

#[test]
fn every_tier_has_the_same_frames() {
    let calls = [
        ("Cart.checkout", "Cart.total"),
        ("Cart.checkout", "Cart.tax"),
        ("Cart.total", "Cart.spin"),
        ("Cart.tax", "Cart.spin"),
    ];
    for node in each("node").flat_map(|node| tiers(&node)) {
        eprintln!("in {:?}", node.flags);
        let profile = node.record("split", 0.4);
        assert_plays(&node, &profile, &["split", "repeat", "Cart.checkout", "Cart.spin"]);
        profile.assert_among(|it| it.has(&node.name("Cart.spin")), 1.0, |stack| is_possible(&node, stack, &calls));
    }
}

#[test]
fn code_with_no_frame_of_its_own_has_the_right_caller() {
    for node in each("node") {
        let profile = node.record("brief", 1.0);
        assert_plays(&node, &profile, &["brief", "repeat", "measure"]);
        let is_in_area = |stack: &Stack| stack.has(&node.name("area"));
        assert!(profile.count(is_in_area) > 100);
        profile.assert_among(is_in_area, 0.99, |stack| is_possible(&node, stack, &[("measure", "area")]));
    }
}

#[test]
fn compiled_code_that_is_moved_and_dropped_never_has_an_old_name() {
    for node in each("node") {
        let optimised = if node.major_version() < 20 { "--always-opt" } else { "--always-turbofan" };
        for tier in ["--always-sparkplug", optimised] {
            let node = node.with(&[tier, "--compact-on-every-full-gc", "--stress-compaction"]);
            assert_never_old(&node, &node.record("churn", 1.0));
        }
    }
}

#[test]
fn a_deoptimised_frame_keeps_its_inlined_functions() {
    for node in each("node") {
        // Node.js 22 is built without Maglev.
        let is_new = node.major_version() >= 24;
        for scene in ["deoptimised", "deoptimised_maglev"].into_iter().take(1 + usize::from(is_new)) {
            let node = node.with(&["--allow-natives-syntax", "--maglev"][..1 + usize::from(is_new)]);
            assert_plays(&node, &node.record(scene, 0.7), &["invoice", "price", "levy", "split"]);
        }
    }
}

#[test]
fn functions_that_are_inlined_as_deep_as_can_be_are_all_there() {
    let links = Vec::from_iter((0..120).rev().map(|number| format!("link_{number} (chain.js)")));
    for node in each("node").map(|node| node.with(&["--allow-natives-syntax"])) {
        let (profile, split) = (node.record("chained", 0.5), node.name("split"));
        assert_plays(&node, &profile, &["chained", "split"]);
        let has_all = |stack: &Stack| stack.managed().windows(links.len()).any(|frames| frames == links);
        profile.assert_among(|stack| stack.has(&split), 0.99, has_all);
    }
}

#[test]
fn anonymous_functions_are_told_apart_by_their_lines() {
    let source = include_str!("../../workloads/node/scenes.js");
    let [first, second] = ["first arrow", "second arrow"]
        .map(|comment| source.lines().position(|line| line.ends_with(comment)).unwrap() + 1)
        .map(|line| format!(" (node/scenes.js:{line})"));
    for node in each("node") {
        let profile = node.record("anonymous", 0.5);
        let [first, second] =
            [&first, &second].map(|place| profile.count(|it| it.frames.iter().any(|name| name.ends_with(place))));
        assert!(second > 100 && first > 2 * second, "{first} and {second}");

        let bundled = node.record("bundled", 0.5);
        bundled.assert_among(
            |it| it.has(&node.name("Cart.spin")),
            0.95,
            |it| it.has("<anonymous> (dist/bundle.js:200001)"),
        );
    }
}

#[test]
fn a_regular_expression_is_below_the_builtin_that_runs_it() {
    for node in each("node") {
        let profile = node.record("matching", 0.5);
        assert_plays(&node, &profile, &["matching"]);
        profile.assert_among(|stack| stack.is_main_thread(), 0.7, |stack| stack.has("<regexp>"));
    }
}

#[test]
fn each_worker_thread_has_its_own_names() {
    for node in each("node") {
        let (profile, mut seen) = (node.record("workers", 1.0), BTreeSet::new());
        let is_working = |stack: &Stack| stack.has(&node.name("Cart.spin"));
        profile.assert_among(is_working, 0.99, |stack| stack.is_whole_and_named());
        for stack in profile.stacks().filter(|stack| is_working(stack) && stack.is_whole_and_named()) {
            let marks =
                BTreeSet::from_iter(stack.managed().into_iter().filter_map(|it| it.split_once("mark_")?.1.get(..1)));
            assert!(marks.len() == 1 && stack.has(&node.name("working")), "{:?}", stack.managed());
            seen.extend(marks);
        }
        assert_eq!(seen.len(), 2);
    }
}

#[test]
fn a_forked_child_has_its_names() {
    for node in each("node") {
        let profile = node.record("forked", 1.0);
        let is_working = |stack: &Stack| node.passes(stack, &["split", "Cart.checkout"]);
        assert!(profile.count(is_working) > 500, "{}", profile.stderr);
        profile.assert_among(is_working, 0.99, |stack| stack.is_whole_and_named());
    }
}

/// The log goes to a temporary file. With the last flag, each interpreted function has a copy of the interpreter's entry, which
/// the map names too. In the scene `brief`, many samples are in functions that have not yet made their frames.
#[test]
fn a_perf_map_adds_no_second_name() {
    let flags = ["--perf-basic-prof", "--logfile=+", "--no-logfile-per-isolate", "--interpreted-frames-native-stack"];
    for node in each("node") {
        let interpreted = [&tiers(&node)[0].flags[..], &flags].concat();
        for (flags, scene, called) in [(&flags[..], "split", "Cart.checkout"), (&interpreted, "brief", "measure")] {
            let (node, function) = (node.with(flags), called.trim_start_matches("Cart."));
            let profile = node.record(scene, 0.7);
            let map = format!("/tmp/perf-{}.map", profile.stacks().next().unwrap().pid);
            assert!(std::fs::read_to_string(&map).unwrap().contains(function) && std::fs::remove_file(map).is_ok());
            assert_plays(&node, &profile, &[scene, "repeat", called]);
            let names_it_once = |stack: &Stack| stack.frames.iter().filter(|name| name.contains(function)).count() <= 1;
            profile.assert_share(1.0, names_it_once);
            profile.assert_share(0.999, |stack| stack.with_kinds().all(|(_, kind)| kind != "generated"));
        }
    }
}
