//! What only HotSpot has.

use profiler_tests::runtimes::{Runtime, each};
use profiler_tests::{Run, Stack, in_guest};

use crate::alike::assert_plays;

/// The builds of this version of Java and of later ones. It must have two digits, since versions are compared as text.
pub fn each_since(version: u32) -> impl Iterator<Item = Runtime> {
    each("java").filter(move |java| {
        Run::ok(std::process::Command::new(&java.program).arg("--version")).stdout >= format!("openjdk {version}")
    })
}

/// The flags that this build accepts. A guest has time only for the first.
fn variants(java: &Runtime, flags: &[&[&'static str]]) -> Vec<Runtime> {
    let accepts = |flags: &&&[&str]| {
        flags.is_empty()
            || Run::of(std::process::Command::new(&java.program).args(**flags).arg("-version")).code == Some(0)
    };
    let flags = flags.iter().take(if in_guest() { 1 } else { usize::MAX }).filter(accepts);
    flags.map(|flags| Runtime { flags: flags.to_vec(), ..java.clone() }).collect()
}

/// Whether a frame is missing, or is there and should not be, among those that lead to the scene's work.
pub fn has_true_callers(java: &Runtime, stack: &Stack) -> bool {
    let frames = stack.managed();
    let Some(work) = frames.iter().position(|&frame| frame == java.name("bustle")) else { return true };
    let callers = [java.name("busy"), java.name("repeat"), "com.shop.Scenes$$Lambda.run".into()];
    work >= 3 && frames[work - 3..work] == callers && !frames[work + 1..].contains(&frames[work])
}

#[test]
fn stacks_are_whole_in_every_tier_and_with_every_collector() {
    let flags: [&[&str]; 7] = [
        &[],
        &["-Xint"],
        &["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"],
        &["-XX:-TieredCompilation", "-XX:+UseParallelGC"],
        &["-XX:+UnlockExperimentalVMOptions", "-XX:+UseZGC"],
        &["-XX:+UseShenandoahGC", "-XX:+PreserveFramePointer"],
        &["-XX:-Inline", "-XX:-UseCompressedOops"],
    ];
    for java in each("java").flat_map(|java| variants(&java, &flags)) {
        eprintln!("with {:?}", java.flags);
        let profile = java.record("busy", 1.5);
        assert_plays(&java, &profile, &["busy", "bustle"]);
        profile.assert_among(|stack| stack.is_whole_and_named(), 1.0, |stack| has_true_callers(&java, stack));
    }
}

#[test]
fn a_deoptimised_frame_keeps_its_methods() {
    for java in each("java") {
        // With this flag the method is certain to be compiled before it is thrown away.
        let profile = java.with(&["-Xbatch"]).record("deoptimised", 0.7);
        let path = ["deoptimised", "quote", "settle", "split"].map(|method| java.name(method));
        let is_in_split = |stack: &Stack| stack.has(&path[3]);
        assert!(profile.count(is_in_split) > 300);
        profile.assert_among(is_in_split, 0.99, |it| {
            it.is_whole_and_named() && it.managed().windows(4).any(|it| it == path)
        });
    }
}

#[test]
fn a_virtual_thread_has_its_frames_in_the_heap_and_its_carriers() {
    let flags: [&[&str]; 4] = [&[], &["-Xint"], &["-XX:+UseZGC"], &["-XX:+UseZGC", "-XX:+ZGenerational"]];
    let builds: Vec<_> = each_since(21).flat_map(|java| variants(&java, &flags)).collect();
    assert!(in_guest() || !builds.is_empty());
    for java in builds {
        eprintln!("{java:?}");
        let (profile, climb) = (java.record("virtual", 1.0), java.name("climb"));
        let is_working = |stack: &Stack| stack.has(&java.name("Cart.spin"));
        assert!(profile.count(is_working) > 300);
        profile.assert_among(is_working, 0.99, |stack| stack.is_whole_and_named());
        let path =
            ["java.util.concurrent.ForkJoinWorkerThread.run", "java.lang.VirtualThread.run", &java.name("repeat")];
        let is_true =
            |stack: &Stack| stack.passes(&path) && stack.frames.iter().filter(|&&it| it == climb).count() == 100;
        profile.assert_among(|stack| is_working(stack) && stack.is_whole_and_named(), 1.0, is_true);
    }
}
