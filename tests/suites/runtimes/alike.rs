//! What must hold alike for every runtime.

use profiler_tests::runtimes::{Runtime, each, each_of_all};
use profiler_tests::{Profile, Stack};

/// Checks that nearly all of the main thread's samples are whole, and that most of them pass `functions`.
#[track_caller]
pub fn assert_plays(runtime: &Runtime, profile: &Profile, functions: &[&str]) {
    profile.assert_among(|stack| stack.is_main_thread(), 0.99, |stack| stack.is_whole_and_named());
    profile.assert_among(|stack| stack.is_main_thread(), 0.7, |stack| runtime.passes(stack, functions));
}

#[test]
fn a_split_of_three_to_one_is_within_two_points() {
    for runtime in each_of_all() {
        // With 8,000 samples, two points are four standard errors.
        // An emulated CPU skips up to a third of its samples.
        let (frequency, seconds) = if profiler_tests::in_guest() { ("799", 5.0) } else { ("3999", 2.5) };
        let profile = runtime.capture("split", seconds, &["record", "-F", frequency]);
        assert_plays(
            &runtime,
            &profile,
            &["main", "split", "repeat", "Cart.checkout"][usize::from(!runtime.is_java())..],
        );
        let [total, tax] =
            ["Cart.total", "Cart.tax"].map(|part| profile.count(|it| runtime.passes(it, &[part])) as f64);
        eprintln!("{total} to {tax}");
        assert!(total > 1000.0 && (total / (total + tax) - 0.75).abs() <= 0.02, "{total} to {tax}");
    }
}

#[test]
fn native_frames_lie_between_the_runtimes_in_true_order() {
    for runtime in each_of_all() {
        let profile = runtime.record("callback", 0.7);
        let (outer, native, inner) = runtime.choose([
            ("callback.<locals>.sort", "qsort_r", "compare"),
            ("callBack", "Java_com_shop_Scenes_callBack", "calledBack"),
            ("sort_numbers", "qsort_r", "compare"),
            ("sort_numbers", "zend_call_function", "compare"),
            ("sort_numbers", "call_back", "compare"),
        ]);
        let [outer, inner] = [outer, inner].map(|function| runtime.name(function));
        let is_inside = |stack: &Stack| stack.has(&inner) && !stack.has("[truncated]");
        assert!(profile.count(is_inside) > 300, "{}", profile.stderr);
        profile
            .assert_among(is_inside, 0.999, |stack| stack.passes(&[&runtime.name("callback"), &outer, native, &inner]));
        // The library is loaded during the scene, and its unwind table a moment later.
        profile.assert_among(|stack| stack.has(&inner), 0.9, |stack| stack.is_whole_and_named());
        for stack in profile.stacks().filter(is_inside) {
            let kind = |name: &str| stack.with_kinds().find(|&(own, _)| own == name).map(|(_, kind)| kind);
            assert_eq!(kind(&inner), Some(runtime.kind));
            assert!(kind(native).is_none_or(|kind| kind == "native"));
            assert!(stack.with_kinds().all(|(name, kind)| name.ends_with("_[k]") == (kind == "kernel")));
        }
    }
}

#[test]
fn five_hundred_frames_of_recursion_are_all_there() {
    // If the JVM inlined `spin`, it would get some samples of `descend` on the way down, at a smaller depth.
    let flags = ["-XX:CompileCommand=quiet", "-XX:CompileCommand=dontinline,*Cart::spin"];
    for runtime in each_of_all() {
        let runtime = if runtime.is_java() { runtime.with(&flags) } else { runtime };
        let profile = runtime.record("deep", 0.7);
        assert_plays(&runtime, &profile, &["deep", "descend", "Cart.spin"]);
        let (descend, spin) = (runtime.name("descend"), runtime.name("Cart.spin"));
        let depth = |stack: &Stack| stack.frames.iter().filter(|&&frame| frame == descend).count();
        profile.assert_among(|stack| stack.has(&spin) && !stack.has("[truncated]"), 1.0, |stack| depth(stack) == 500);
    }
}

#[test]
fn names_outside_ascii_are_kept() {
    for runtime in each_of_all() {
        assert_plays(&runtime, &runtime.record("unicode", 0.5), &["größe", "合計", "𠮷野家", "Cart.spin"]);
    }
}

/// The six digits in a name.
fn numbers(name: &str) -> Vec<u32> {
    let runs = name.split(|character: char| !character.is_ascii_digit());
    runs.filter(|run| run.len() == 6).map(|run| run.parse().unwrap()).collect()
}

/// In Java the classes are unloaded, and their compiled code with them. In Ruby the heap is compacted.
#[test]
fn code_that_is_made_and_dropped_never_has_an_old_name() {
    // Samples are shared out among inlined methods only roughly. Without its counters, the VM's methods are read at every walk.
    // The other tests run with the shared class archive, and this one without.
    let flags =
        ["-Xshare:off", "-XX:CompileCommand=quiet", "-XX:CompileCommand=dontinline,*Scenes::mark*", "-XX:-UsePerfData"];
    let javas = each("java").flat_map(|java| [java.with(&flags[..3]), java.with(&flags)]);
    for runtime in ["python", "ruby", "php", "node"].into_iter().flat_map(each).chain(javas) {
        assert_never_old(&runtime, &runtime.record("churn", if runtime.is_java() { 2.0 } else { 0.7 }));
    }
}

/// Checks a profile of the scene `churn`.
pub fn assert_never_old(runtime: &Runtime, profile: &Profile) {
    let marks = [0, 1, 2].map(|mark| runtime.name(&format!("mark{}{mark}", if runtime.is_java() { "" } else { "_" })));
    let mut seen = std::collections::BTreeSet::new();
    for stack in profile.stacks().filter(|stack| !stack.has("[truncated]")) {
        let Some(mark) = marks.iter().position(|mark| stack.has(mark)) else { continue };
        // In Python it is in a function and twice in its file. In Java it is in a method and twice in its class.
        // In Ruby it is in three files, two methods and their classes. In PHP it is in two files.
        // In Node.js it is in a function and its file.
        let found: Vec<_> = stack.managed().into_iter().flat_map(numbers).collect();
        let is_right = found.len() == runtime.choose([3, 3, 7, 2, 2])
            && found.iter().all(|&number| number == found[0] && number as usize % 3 == mark);
        assert!(is_right, "{:?}", stack.managed());
        seen.insert(found[0]);
    }
    eprintln!("{} functions were seen", seen.len());
    assert!(seen.len() >= 10, "only {} functions were seen", seen.len());
    profile.assert_among(|stack| stack.is_main_thread(), 0.98, |stack| stack.is_whole_and_named());
}

/// A library overwrites one word after another of a running function's structures.
#[test]
fn corrupted_structures_give_no_wrong_name() {
    for runtime in each_of_all() {
        // Java's methods must be read at every walk, and no other thread of V8 may meet what is spoiled.
        let runtime = runtime.with(runtime.choose([&[], &["-XX:-UsePerfData"], &[], &[], &["--single-threaded"]]));
        let profile = runtime.record("corrupt", 1.5);
        let is_spoiling = |stack: &Stack| stack.with_kinds().any(|frame| frame == ("spoil", "native"));
        let inner = runtime.name(runtime.choose(["corrupt.<locals>.spoil", "spoil", "spoil", "spoil", "spoil"]));
        let called: &[&str] = runtime.choose([&[], &[], &["Process.getsid"], &["sys_getloadavg"], &[]]);
        // A spoiled stack, with its mark, can have more samples than any one of those that are right.
        let unmarked = profile.stacks().filter(|stack| is_spoiling(stack) && stack.is_whole_and_named());
        let true_stack = unmarked.max_by_key(|stack| stack.samples).unwrap().managed();
        assert!(true_stack.ends_with(&[&[&*runtime.name("victim"), &inner], called].concat()), "{true_stack:?}");
        for stack in profile.stacks().filter(is_spoiling) {
            let named: Vec<_> = stack.managed().into_iter().filter(|&name| name != "[unknown]").collect();
            assert!(named.iter().all(|name| true_stack.contains(name)), "{named:?}");
            // A chain that ends early is all that a greenlet has too, so only its outermost frames may be missing unmarked.
            let mut pairs = stack.managed().into_iter().rev().zip(true_stack.iter().rev());
            assert!(
                stack.has("[truncated]") || pairs.all(|(name, right)| [right, "[unknown]"].contains(&name)),
                "{named:?}"
            );
        }
        assert!(profile.count(|stack| is_spoiling(stack) && stack.managed() != true_stack) > 50);
    }
}

#[test]
fn each_thread_has_its_own_stack_whoever_holds_the_lock() {
    for runtime in each("python").chain(each("ruby")) {
        let profile = runtime.record("threads", 0.5);
        let [unlocked, spinning] =
            [runtime.choose(["hash_without_the_lock", "", "deflate_without_the_lock", "", ""]), "spin_with_the_lock"]
                .map(|function| runtime.name(function));
        profile.assert_among(
            |stack| stack.has(&runtime.name("Cart.spin")),
            1.0,
            |it| it.has(&spinning) && !it.has(&unlocked),
        );
        let is_in_c = |stack: &Stack| {
            stack
                .frames
                .iter()
                .any(|frame| frame.contains("SHA256") || frame.contains("EVP_Digest") || *frame == "deflate")
        };
        profile.assert_among(is_in_c, 0.99, |stack| stack.has(&unlocked) && !stack.has(&spinning));
        assert!([unlocked, spinning].iter().all(|function| profile.count(|stack| stack.has(function)) > 200));
    }
}

#[test]
fn a_forked_worker_has_its_names() {
    for runtime in each("python").chain(each("ruby")) {
        // On an emulated CPU, the fork and the exit take about 80 samples by themselves, and Ruby's touching of its pages 200.
        let seconds = if profiler_tests::in_guest() { 20.0 } else { 0.5 };
        assert_plays(&runtime, &runtime.record("forked", seconds), &["forked", "split", "Cart.checkout"]);
    }
}
