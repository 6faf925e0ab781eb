//! Exports: what arrives, under which types, and that it adds up.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use profiler_tests::{
    Agent, Cgroup, Gated, Guard, Run, assert_near, free_port, profiler, wait_for_port, wait_until, workload,
};

use super::protocols::{self, Series};
use super::receiver::{Push, Receiver, Reply};
use super::{drained, stop_as_promised};

pub fn accepted(pushes: &[Push], decode: fn(&[u8]) -> Vec<Series>) -> Vec<Series> {
    pushes.iter().filter(|push| push.accepted).flat_map(|push| decode(&push.body)).collect()
}

pub fn stacks<'a>(series: impl Iterator<Item = &'a Series>) -> BTreeMap<String, u64> {
    let mut sums = BTreeMap::new();
    series.flat_map(|it| &it.stacks).for_each(|(stack, value)| *sums.entry(stack.clone()).or_default() += value);
    sums
}

/// Those of one kind by their time and cgroup.
fn in_order<'a>(all: &'a [Series], kind: &str) -> Vec<&'a Series> {
    let mut chosen = Vec::from_iter(all.iter().filter(|series| series.kind == kind));
    chosen.sort_by_key(|it| (it.start_ns, it.labels.get("cgroup").or(it.labels.get("process.linux.cgroup"))));
    chosen
}

/// The intervals and samples that the agent says at its exit were sent, and then those that were lost.
pub fn account(agent: &Agent, export: &str) -> [u64; 4] {
    let log = agent.stderr();
    let line = log.lines().find(|line| line.starts_with(&format!("{export}: sent"))).unwrap();
    let numbers = line.split(|c: char| !c.is_ascii_digit()).filter_map(|word| word.parse().ok());
    numbers.collect::<Vec<_>>().try_into().unwrap()
}

#[test]
fn every_export_has_the_same_stacks_and_they_add_up_to_the_counters() {
    let (top, folder) = (Cgroup::new("push"), tempfile::tempdir().unwrap());
    let (web, pyroscope, otlp) = (top.child("web.service"), Receiver::start([]), Receiver::start([]));
    let mut agent = Agent::on(
        &top,
        &[
            "--interval=500ms",
            "--event=cpu-clock,page-faults",
            // No count of `web` then waits for a sample, or for the exit.
            "--attribute=cgroup",
            "--label=cluster=test",
            &format!("--pyroscope={}/", pyroscope.url()),
            "--pyroscope-header=X-Scope-OrgID: tenant",
            &format!("--otlp={}", otlp.url()),
            "--otlp-header=api-key=secret",
            &format!("--output-dir={}", folder.path().display()),
        ],
    );
    let mut busy = web.spawn(Command::new(workload("busy")).arg("2000"));
    // A client's profile cuts intervals into pieces, which must come together again.
    agent.profile("seconds=1");
    busy.wait().unwrap();
    let totals = drained(&agent);
    stop_as_promised(&mut agent);

    let saved = Run::ok(profiler().arg("report").arg(folder.path()).args(["-o", "-", "--format=json"])).profile();
    saved.assert_adds_up();
    assert_eq!(saved.sum("cpu-clock", |stack| stack.cgroup == web.path()), totals.cpu_ns(None));
    // A cgroup's clock runs on for a moment after its last switch. The exit charges that to the target itself.
    assert_near(saved.total("cpu-clock"), totals.cpu_ns(None), 0.1);
    assert_eq!(saved.total("page-faults") as f64, totals.sum("events_total", &[("event", "page-faults")]));
    assert!(saved.share("cpu-clock", |stack| stack.passes(&["main", "busy_loop"])) > 0.5);

    let (pyroscope, otlp) = (pyroscope.take(), otlp.take());
    for (push, wanted, other) in [
        (
            &pyroscope[0],
            ["post /push.v1.pusherservice/push ", "application/proto\r", "x-scope-orgid: tenant"],
            "secret",
        ),
        (&otlp[0], ["post /v1development/profiles ", "application/x-protobuf\r", "api-key: secret"], "tenant"),
    ] {
        assert!(wanted.iter().all(|text| push.head.contains(text)) && !push.head.contains(other), "{}", push.head);
    }
    let (pyroscope, otlp) = (accepted(&pyroscope, protocols::pyroscope), accepted(&otlp, protocols::otlp));
    let expected = |key| {
        let mut sums = BTreeMap::new();
        for stack in saved.stacks().filter(|stack| stack.value(key) > 0) {
            *sums.entry(format!("{};{}", stack.comm, stack.frames.join(";"))).or_default() += stack.value(key);
        }
        sums
    };
    let of_kind = |all: &[Series], kind| stacks(all.iter().filter(|series| series.kind == kind));
    assert_eq!(of_kind(&pyroscope, "cpu/nanoseconds"), expected("cpu-clock"));
    // OTLP has CPU time in periods. Each series has its own, and each stack is within one of its time.
    for (counted, timed) in std::iter::zip(in_order(&otlp, "samples/count"), in_order(&pyroscope, "cpu/nanoseconds")) {
        let time = |stack| counted.stacks.get(stack).unwrap_or(&0) * counted.period;
        let periods: u64 = counted.stacks.values().sum();
        assert!(timed.stacks.values().sum::<u64>() - periods * counted.period < periods);
        assert_near(timed.stacks.keys().map(time).sum(), timed.stacks.values().sum(), 0.001);
        let in_loop =
            |series: &Series| series.stacks.iter().filter(|it| it.0.contains("busy_loop")).map(|it| it.1).sum::<u64>();
        assert!(
            (in_loop(counted) * counted.period).abs_diff(in_loop(timed))
                <= counted.period * counted.stacks.len() as u64
        );
    }
    for (all, [cgroup, service]) in
        [(&pyroscope, ["cgroup", "service_name"]), (&otlp, ["process.linux.cgroup", "service.name"])]
    {
        assert_eq!(of_kind(all, "page_faults/count"), expected("page-faults"));
        let is_busy = |series: &&Series| series.period_kind == "cpu/nanoseconds" && series.labels[cgroup] == web.path();
        let cpu: Vec<_> = all.iter().filter(is_busy).collect();
        assert!(cpu.len() >= 2 && cpu.windows(2).all(|two| two[0].start_ns + two[0].duration_ns == two[1].start_ns));
        assert_eq!([&cpu[0].labels[service], &cpu[0].labels["cluster"]], ["web.service", "test"]);
    }
    assert!(
        pyroscope.iter().all(|series| (series.labels["__name__"] == "process_cpu") == series.kind.starts_with("cpu/"))
    );
}

#[test]
fn memory_is_pushed_as_a_heap_profile_without_the_processes_that_ended() {
    let (cgroup, pyroscope, otlp) = (Cgroup::new("heap"), Receiver::start([]), Receiver::start([]));
    let urls = [format!("--pyroscope={}", pyroscope.url()), format!("--otlp={}", otlp.url())];
    // They start first, since each fills its memory in less time than the agent needs to build their unwind tables.
    let [mut running, mut ended] = [(); 2].map(|()| Gated::start(cgroup.command(workload("leak")).args(["50", "0"])));
    let mut agent = Agent::on(&cgroup, &["--memory", "--interval=1h", &urls[0], &urls[1]]);
    running.work();
    ended.0.wait().unwrap();
    agent.stop();
    let (pyroscope, otlp) =
        (accepted(&pyroscope.take(), protocols::pyroscope), accepted(&otlp.take(), protocols::otlp));
    for all in [&pyroscope, &otlp] {
        for (kind, expected) in [("inuse_space/bytes", 50_000_000), ("peak_space/bytes", 100_000_000)] {
            let stacks = stacks(all.iter().filter(|series| series.kind == kind));
            assert_near(
                stacks.iter().filter(|(stack, _)| stack.contains("main;leak")).map(|(_, bytes)| bytes).sum(),
                expected,
                10.0,
            );
        }
    }
    assert!(pyroscope.iter().all(|series| (series.labels["__name__"] == "memory") == series.kind.ends_with("/bytes")));
}

#[test]
fn each_value_has_the_type_that_backends_look_for() {
    let (cgroup, pyroscope, otlp) = (Cgroup::new("types"), Receiver::start([]), Receiver::start([]));
    let urls = [format!("--pyroscope={}", pyroscope.url()), format!("--otlp={}", otlp.url())];
    let values = ["--event=cpu-clock,page-faults", "--wall", "--latency=lock,offcpu", "--stacks", "--interval=1h"];
    let mut agent = Agent::on(&cgroup, &[&values[..], &[&urls[0], &urls[1]]].concat());
    let _convoy = cgroup.spawn(
        Command::new("sh")
            .args(["-c", &format!("while {} convoy 40 < /dev/null; do :; done > /dev/null", workload("locks"))]),
    );
    let scraped =
        |path: &str| protocols::pprof_types(&agent.get(&format!("/debug/pprof/profile{path}?seconds=1")).body);
    let all = scraped("");
    assert!(all.ends_with(" per cpu/nanoseconds") && all.contains(" page_faults/count") && !all.contains('-'), "{all}");
    assert_eq!(scraped("/lock"), "contentions/count delay/nanoseconds per contentions/count");
    assert_eq!(scraped("/Wall/"), "samples/count wall/nanoseconds per wall/nanoseconds");
    let refused = agent.get("/debug/pprof/profile/heat?seconds=1");
    assert!(refused.status == 404 && refused.text().contains("page-faults"), "{}", refused.text());
    agent.stop();
    let types = |all: Vec<Series>| {
        let name = |series: &Series| series.labels.get("__name__").cloned().unwrap_or_default();
        Vec::from_iter(all.iter().map(|series| format!("{}:{}:{}", name(series), series.kind, series.period_kind)))
    };
    let (pyroscope, otlp) =
        (types(accepted(&pyroscope.take(), protocols::pyroscope)), types(accepted(&otlp.take(), protocols::otlp)));
    for (pushed, by_otlp) in [
        ("process_cpu:cpu/nanoseconds:cpu/nanoseconds", ":samples/count:cpu/nanoseconds"),
        ("wall:wall/nanoseconds:wall/nanoseconds", ":wall/nanoseconds:wall/nanoseconds"),
        ("mutex:delay/nanoseconds:contentions/count", ":delay/nanoseconds:mutex/count"),
        ("offcpu:offcpu/nanoseconds:offcpu/nanoseconds", ":off_cpu/nanoseconds:/"),
    ] {
        assert!(pyroscope.contains(&pushed.into()) && otlp.contains(&by_otlp.into()), "{pyroscope:?} {otlp:?}");
    }
}

#[test]
fn sigterm_flushes_the_open_interval_and_does_not_wait_for_a_hung_receiver() {
    let (cgroup, good, hung) = (Cgroup::new("flush"), Receiver::start([]), Receiver::start([Reply::Hang]));
    let mut agent = Agent::on(
        &cgroup,
        &[
            "--interval=1h",
            "--attribute=cgroup",
            "--drain-interval=1s",
            "--pyroscope",
            &good.url(),
            "--otlp",
            &hung.url(),
        ],
    );
    let job = cgroup.child("job");
    Run::ok(job.command(workload("busy")).arg("300"));
    let totals = drained(&agent);
    stop_as_promised(&mut agent);
    let pushed = accepted(&good.take(), protocols::pyroscope);
    let of_job = pushed.iter().filter(|series| series.labels["cgroup"] == job.path());
    assert_eq!(stacks(of_job).values().sum::<u64>(), totals.cpu_ns(None));
    assert_eq!(account(&agent, "otlp"), [0, 0, 1, totals.sum("samples_total", &[("fate", "kept")]) as u64]);
}

/// Starts nginx on `port`, to pass what it gets over TLS on to `receiver`. Its certificate is `cert.pem`.
fn tls_proxy(folder: &Path, port: u16, receiver: &Receiver) -> Guard {
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key.pem -out cert.pem \
                   -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";
    Run::ok(Command::new("openssl").args(request.split_whitespace()).current_dir(folder));
    let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {kind};"));
    let config = format!(
        "daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {} server {{
         listen 127.0.0.1:{port} ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem;
         location / {{ proxy_pass {}; }} }} }}",
        paths.concat(),
        receiver.url()
    );
    fs::write(folder.join("nginx.conf"), config).unwrap();
    let nginx = Guard::spawn(Command::new("nginx").arg("-p").arg(folder).args(["-e", "stderr", "-c", "nginx.conf"]));
    wait_for_port(port);
    nginx
}

#[test]
fn tls_needs_a_certificate_that_is_trusted() {
    let (cgroup, folder, port) = (Cgroup::new("tls"), tempfile::tempdir().unwrap(), free_port());
    let receiver = Receiver::start([]);
    let _nginx = tls_proxy(folder.path(), port, &receiver);
    let _busy = cgroup.spawn(&mut Command::new(workload("busy")));
    let args = ["serve", "-G", cgroup.path(), "--interval=300ms", &format!("--otlp=https://127.0.0.1:{port}")];
    let wary = Agent::start(profiler().args(args));
    wait_until("the certificate is refused", || wary.stderr().contains("certificate"));
    assert_eq!(receiver.accepted(), 0);
    let _trusting = Agent::start(profiler().args(args).env("SSL_CERT_FILE", folder.path().join("cert.pem")));
    wait_until("a push arrives", || receiver.accepted() > 0);
    assert_eq!(accepted(&receiver.take(), protocols::otlp)[0].labels["process.linux.cgroup"], cgroup.path());
}

#[test]
fn the_directory_keeps_its_newest_files_under_the_cap_and_touches_no_others() {
    let (cgroup, folder) = (Cgroup::new("cap"), tempfile::tempdir().unwrap());
    let (foreign, oldest) =
        (folder.path().join("profile-mine.pb.gz"), folder.path().join("profile-20200101T000000.000Z.pb.gz"));
    [&foreign, &oldest].iter().for_each(|file| fs::write(file, [0; 4000]).unwrap());
    let directory = format!("--output-dir={}/", folder.path().display());
    let mut agent = Agent::on(&cgroup, &["--interval=100ms", &directory, "--output-dir-size=4KiB"]);
    agent.metrics_when("more was written than fits", |now| {
        now.sum("export_intervals_total", &[("outcome", "sent")]) > 20.0
    });
    agent.stop();
    assert!(!oldest.exists());
    fs::remove_file(foreign).unwrap();
    let sizes: Vec<_> = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().metadata().unwrap().len()).collect();
    assert!((2..20).contains(&sizes.len()) && sizes.iter().sum::<u64>() <= 4096, "{sizes:?}");
    Run::ok(profiler().arg("report").arg(folder.path()).args(["--since", "1m"]));
}

#[test]
fn a_login_page_is_no_delivery() {
    let cgroup = Cgroup::new("login");
    let _busy = cgroup.spawn(&mut Command::new(workload("busy")));
    for export in ["pyroscope", "otlp"] {
        let page = |headers| Reply::With(200, headers, b"<html>Sign in</html>".into());
        let receiver = Receiver::start([page("content-type: text/html\r\n"), page("")]);
        let mut agent = Agent::on(&cgroup, &["--interval=300ms", &format!("--{export}={}", receiver.url())]);
        wait_until("a push is accepted", || receiver.accepted() > 0);
        agent.stop();
        let [sent, _, lost, _] = account(&agent, export);
        assert_eq!([sent, lost], [receiver.accepted() as u64, 2]);
        assert!(agent.stderr().contains("login page"));
    }
}

#[test]
fn an_interval_that_cannot_be_finished_in_time_is_counted_as_lost() {
    let (cgroup, folder) = (Cgroup::new("unnamed"), tempfile::tempdir().unwrap());
    let _busy = cgroup.spawn(&mut Command::new(workload("busy")));
    let mut agent = Agent::on(&cgroup, &["--interval=1h", "--output-dir", folder.path().to_str().unwrap()]);
    agent.profile("seconds=1");
    super::stall_draining(&agent);
    Run::ok(cgroup.command(workload("frameless")).arg("500"));
    stop_as_promised(&mut agent);
    let [sent, _, lost, lost_samples] = account(&agent, "directory");
    assert!([sent, lost] == [0, 1] && lost_samples > 50, "{}", agent.stderr());
}
