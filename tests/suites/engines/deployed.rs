//! The agent's image and unit, set up with the very commands of the manual.

use std::fs;
use std::process::Command;

use profiler_tests::{Run, http_get, profiler, wait_for_port, wait_until};

use crate::shop::{Shop, prepare, sh};

const PORT: u16 = 9742;
const CAPABILITIES: &str = "--cap-drop ALL --cap-add BPF --cap-add PERFMON";

/// The first block of commands under this heading of docs/deploy.md.
fn commands(heading: &str) -> String {
    let manual = fs::read_to_string("docs/deploy.md").unwrap();
    let section = manual.split_once(&format!("\n## {heading}\n")).unwrap().1;
    section.split("```").nth(1).unwrap().trim_start_matches("sh").replace("cargo xtask dist", "")
}

fn set_paranoid(level: u8) {
    fs::write("/proc/sys/kernel/perf_event_paranoid", level.to_string()).unwrap();
}

/// Runs a script when it is dropped.
struct Finally(&'static str);

impl Drop for Finally {
    fn drop(&mut self) {
        eprint!("{}", Run::of(Command::new("sh").args(["-c", self.0])).stdout);
    }
}

/// The agent on [`PORT`] names a container that is there before it, and again after that has restarted.
fn check_agent(shop: &Shop) {
    wait_for_port(PORT);
    let is_named = || {
        let answer = http_get(PORT, &format!("/debug/pprof/profile?seconds=5&cgroup={}", shop.name), "");
        assert_eq!(answer.status, 200, "{}", answer.text());
        fs::write("/tmp/scraped", answer.body).unwrap();
        shop.is_named_in(&Run::ok(profiler().args(["report", "/tmp/scraped", "--format=json"])).profile())
    };
    wait_until("the agent names the container", is_named);
    shop.restart();
    wait_until("the agent names its new process", is_named);
}

#[test]
fn the_agent_names_a_python_container_from_inside_its_own_image() {
    let shop = Shop::docker("beside-image");
    let _stop = Finally("id=$(docker ps -aqf ancestor=profiler:0.1.0); docker logs $id 2>&1; docker rm --force $id");
    set_paranoid(2);
    // An emulated CPU makes each sample so slow that the agent would lower its rate.
    sh(&commands("Docker").replace("--detach", "--detach --env PROFILER_MAX_OVERHEAD=100"));
    check_agent(&shop);
}

#[test]
fn the_agent_names_a_python_container_from_under_its_unit() {
    let shop = Shop::docker("beside-unit");
    let _stop = Finally("systemctl disable --now profiler; journalctl --unit profiler --output cat");
    set_paranoid(2);
    sh("sed -i 's/^max-overhead.*/max-overhead = 100/' deploy/profiler.toml; rm -rf /var/lib/private/profiler");
    sh(&commands("systemd"));
    check_agent(&shop);
    sh("systemctl stop profiler; test $(systemctl show --value -p ExecMainStatus profiler) = 0");
    let saved = Run::ok(profiler().args(["report", "/var/lib/profiler/", "--container", &shop.name])).stdout;
    assert!(saved.contains("checkout (/shop.py)"), "{saved}");
}

#[test]
fn a_refusal_names_its_cause_and_no_capability_that_is_held() {
    prepare();
    sh("podman import /shop.tar shop");
    let said = |engine: &str, command: &str| {
        let run =
            format!("{engine} --rm --network none {CAPABILITIES} --volume $PWD/profiler:/profiler shop /profiler");
        let run = Run::exits(Command::new("sh").args(["-c", &format!("{run} {command}")]), 1);
        assert!(!run.stderr.contains("CAP_PERFMON"), "{run:?}");
        run.stdout + &run.stderr
    };
    for command in ["record -a --duration 1 -o /dev/null", "doctor"] {
        set_paranoid(2);
        let filtered = said("podman run", command);
        assert!(filtered.contains("a seccomp filter refuses"), "{filtered}");
        set_paranoid(4);
        let paranoid = said("docker run --security-opt seccomp=unconfined", command);
        assert!(paranoid.contains("kernel.perf_event_paranoid is 4"), "{paranoid}");
    }
}
