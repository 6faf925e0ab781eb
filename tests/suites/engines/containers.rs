//! `--container NAME` with each engine.

use profiler_tests::{Agent, Live, profiler, wait_until};

use crate::shop::{Shop, sh};

/// Waits until Python has started, which is when it has taken a second of CPU time.
fn wait_for_python() {
    wait_until("Python runs", || {
        sh("ps -C python3.11 -o times= || true").trim().parse().is_ok_and(|seconds: u32| seconds > 1)
    });
}

/// A new capture finds it before and after a restart, and an agent that was started before goes on after.
fn check(shop: &Shop) {
    let record = || {
        wait_for_python();
        let live = Live::start(["record", "--container", &shop.name]);
        live.wait_for_tables();
        std::thread::sleep(std::time::Duration::from_secs(3));
        let profile = live.stop();
        assert!(shop.is_named_in(&profile), "{}\n{}", profile.stderr, profile.json["cgroups"]);
    };
    record();
    let agent =
        Agent::start(profiler().args(["serve", "--container", &shop.name, "--max-overhead=100", "--interval=2s"]));
    shop.restart();
    record();
    wait_until("the agent names the new process", || shop.is_named_in(&agent.profile("seconds=3")));
}

#[test]
fn docker() {
    check(&Shop::docker("in-docker"));
}

#[test]
fn containerd() {
    check(&Shop::containerd("in-containerd"));
}

#[test]
fn podman_as_root() {
    check(&Shop::podman("in-podman", false));
}

#[test]
fn podman_without_root() {
    check(&Shop::podman("rootless", true));
}

#[test]
fn lxc() {
    check(&Shop::lxc("in-lxc"));
}
