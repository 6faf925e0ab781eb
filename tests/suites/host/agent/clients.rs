//! The endpoints, and what clients that ask too much get.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use profiler_tests::{Agent, Cgroup, Run, http_get, wait_until, workload};

use super::stop_as_promised;

/// A client that has sent `text`, and waits.
fn client(agent: &Agent, text: &str) -> TcpStream {
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, agent.port)).unwrap();
    stream.write_all(text.as_bytes()).unwrap();
    stream
}

#[test]
fn clients_share_the_capture_and_each_gets_its_own_time_and_cgroup() {
    let top = Cgroup::new("pprof");
    let cgroups = ["a", "b"].map(|name| top.child(name));
    let _busy = cgroups.each_ref().map(|cgroup| cgroup.spawn(&mut Command::new(workload("busy"))));
    let agent = Agent::on(&top, &["-F", "499"]);
    let (narrow, wide) = thread::scope(|scope| {
        let narrow = scope.spawn(|| agent.profile(&format!("seconds=1&cgroup={}/", cgroups[0].path())));
        let wide = agent.profile("seconds=3");
        (narrow.join().unwrap(), wide)
    });
    for (profile, seconds) in [(&narrow, 1.0), (&wide, 3.0)] {
        assert_eq!(profile.sum("cpu", |_| true), profile.total("cpu"));
        assert!(profile.json["duration_ns"].as_f64().unwrap() > (seconds - 0.1) * 1e9);
    }
    assert!(narrow.json["duration_ns"].as_u64() < wide.json["duration_ns"].as_u64());
    assert_eq!(narrow.share("cpu", |stack| stack.cgroup == cgroups[0].path()), 1.0);
    assert!(cgroups.iter().all(|cgroup| wide.share("cpu", |stack| stack.cgroup == cgroup.path()) > 0.1));
    let page = agent.get("/").text();
    assert!(page.contains("<html") && page.contains("busy_loop"));
    let stacks = agent.metrics().values("stack_samples_total", &[]);
    assert!(stacks[0] > 10.0 * stacks[1], "whole and truncated: {stacks:?}");
}

#[test]
fn a_token_guards_all_but_health_and_go_tool_pprof_can_send_it() {
    let (cgroup, folder) = (Cgroup::new("token"), tempfile::tempdir().unwrap());
    let _busy = cgroup.spawn(&mut Command::new(workload("busy")));
    let file = folder.path().join("token");
    fs::write(&file, "\u{feff}sesame \r\n").unwrap();
    let agent = Agent::on(&cgroup, &["--token-file", file.to_str().unwrap()]);
    let paths = ["/", "/metrics", "/debug/pprof/profile", "/healthz"];
    assert_eq!(paths.map(|path| agent.get(path).status), [401, 401, 401, 200]);
    let with = |token| http_get(agent.port, "/metrics/", &format!("Authorization: Bearer {token}\r\n")).status;
    assert_eq!(["sesame", "sesam", "sesame2", ""].map(with), [200, 401, 401, 401]);

    let url = format!("http://me:sesame@127.0.0.1:{}/debug/pprof/profile?seconds=1", agent.port);
    let top =
        Run::ok(Command::new("go").args(["tool", "pprof", "-top", &url]).env("PPROF_TMPDIR", folder.path())).stdout;
    let first = top.lines().skip_while(|line| !line.contains("flat%")).nth(1).unwrap();
    assert!(top.contains("Type: cpu\n") && first.ends_with("busy_loop"), "{top}");
}

#[test]
fn absurd_many_and_slow_clients_are_refused() {
    let cgroup = Cgroup::new("limits");
    let mut agent = Agent::on(&cgroup, &[]);
    for seconds in ["0", "-1", "301", "1e9", "99999999999999999999999", "NaN", ""] {
        let answer = agent.get(&format!("/debug/pprof/profile?seconds={seconds}"));
        assert!(answer.status == 400 && answer.text().contains("from 1 to 300"), "{seconds}: {}", answer.text());
    }
    for (query, status) in [("second=5", 400), ("cgroup=", 400), (&format!("cgroup={}/none", cgroup.path()), 404)] {
        assert_eq!(agent.get(&format!("/debug/pprof/profile?{query}")).status, status, "{query}");
    }
    assert_eq!(http_get(agent.port, "/metrics", &format!("Cookie: {}\r\n", "x".repeat(40_000))).status, 431);

    // Clients that say nothing, or only half, give their places to those that ask.
    let slow: Vec<_> = (0..200).map(|index| client(&agent, ["", "GET /metrics HTTP/1.1\r\n"][index % 2])).collect();
    assert_eq!(["/healthz", "/metrics"].map(|path| agent.get(path).status), [200, 200]);
    let descriptors = fs::read_dir(format!("/proc/{}/fd", agent.process.id())).unwrap().flatten();
    let sockets =
        descriptors.filter(|it| fs::read_link(it.path()).is_ok_and(|to| to.to_string_lossy().starts_with("socket:")));
    // Its own are the listener and a few for signals.
    assert!(sockets.count() < 64 + 10);
    for mut stream in slow {
        stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        let hung_up = stream
            .read_to_end(&mut Vec::new())
            .map_or_else(|error| error.kind() == ErrorKind::ConnectionReset, |_| true);
        assert!(hung_up, "the agent does not hang up");
    }

    let long = || client(&agent, "GET /debug/pprof/profile?seconds=300 HTTP/1.0\r\n\r\n");
    let mut waiting: Vec<_> = (0..8).map(|_| long()).collect();
    assert_eq!(["/metrics", "/debug/pprof/profile?seconds=1", "/"].map(|path| agent.get(path).status), [200, 429, 200]);
    waiting.pop();
    wait_until("a client that left frees its place", || agent.get("/debug/pprof/profile?seconds=1").status == 200);
    stop_as_promised(&mut agent);
    let mut answer = Vec::new();
    waiting[0].read_to_end(&mut answer).unwrap();
    assert!(answer.starts_with(b"HTTP/1.0 200"), "a waiting client gets what there is");
}

#[test]
fn the_pages_routes_share_eight_places() {
    let cgroup = Cgroup::new("places");
    let _busy = cgroup.spawn(&mut Command::new(workload("busy")));
    let agent = Agent::on(&cgroup, &[]);
    // No page is answered meanwhile, so each request keeps its place.
    super::stall_draining(&agent);
    let _waiting = Vec::from_iter((0..8).map(|_| client(&agent, "GET / HTTP/1.0\r\n\r\n")));
    let paths = ["/metrics", "/", "/page/data", "/page/chart?since=1m"];
    assert_eq!(paths.map(|path| agent.get(path).status), [200, 429, 429, 429]);
}

#[test]
fn the_agent_drains_for_scrapes_and_seldom_otherwise() {
    let (cgroup, started) = (Cgroup::new("demand"), Instant::now());
    let agent = Agent::on(&cgroup, &["-vv", "--interval=1m"]);
    let drains = || agent.stderr().matches("drained ").count() as u64;
    wait_until("it drains unasked", || drains() > 0);
    let unasked = drains();
    assert!(unasked <= started.elapsed().as_secs() / 5, "{unasked} drains in {:?}", started.elapsed());
    for _ in 0..4 {
        thread::sleep(Duration::from_millis(1100));
        agent.metrics();
    }
    // All four, unless the machine stalls. The timer alone would give one at most.
    assert!(drains() - unasked >= 2, "{}", agent.stderr());
}

#[test]
fn health_fails_when_draining_stalls_and_the_agent_still_answers_and_exits() {
    let (cgroup, folder) = (Cgroup::new("stall"), tempfile::tempdir().unwrap());
    let _busy = cgroup.spawn(&mut Command::new(workload("busy")));
    let mut agent = Agent::on(&cgroup, &["--interval=300ms", "--output-dir", folder.path().to_str().unwrap()]);
    agent.profile("seconds=1");
    assert_eq!(agent.get("/healthz").status, 200);
    super::stall_draining(&agent);
    let _other = cgroup.spawn(Command::new(workload("frameless")).arg("60000"));
    wait_until("health fails", || agent.get("/healthz").status == 503);
    assert!(agent.metrics().sum("drain_age_seconds", &[]) >= 10.0);
    stop_as_promised(&mut agent);
}
