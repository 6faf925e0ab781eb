//! Exports: what arrives, that it adds up, and what a failing receiver costs.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use profiler_tests::{
    Agent, Cgroup, Gated, Guard, Run, assert_near, free_port, profiler, wait_for_port, wait_until, workload,
};
use prost::Message;

use super::protocols::{self, Series, otlp_service};
use super::receiver::{Push, Receiver, Reply};
use super::{drained, stop_as_promised};

fn accepted(pushes: &[Push], decode: fn(&[u8]) -> Vec<Series>) -> Vec<Series> {
    pushes.iter().filter(|push| push.accepted).flat_map(|push| decode(&push.body)).collect()
}

fn stacks<'a>(series: impl Iterator<Item = &'a Series>) -> BTreeMap<String, u64> {
    let mut sums = BTreeMap::new();
    series.flat_map(|it| &it.stacks).for_each(|(stack, value)| *sums.entry(stack.clone()).or_default() += value);
    sums
}

/// The intervals and samples that the agent says at its exit were sent, and then those that were lost.
fn account(agent: &Agent, export: &str) -> [u64; 4] {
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
    for (all, [cgroup, service]) in
        [(&pyroscope, ["cgroup", "service_name"]), (&otlp, ["process.linux.cgroup", "service.name"])]
    {
        for (key, kind) in [("cpu-clock", "cpu/nanoseconds"), ("page-faults", "page_faults/count")] {
            let mut expected = BTreeMap::new();
            for stack in saved.stacks().filter(|stack| stack.value(key) > 0) {
                *expected.entry(format!("{};{}", stack.comm, stack.frames.join(";"))).or_default() += stack.value(key);
            }
            assert_eq!(stacks(all.iter().filter(|series| series.kind == kind)), expected);
        }
        let is_busy = |series: &&Series| series.kind == "cpu/nanoseconds" && series.labels[cgroup] == web.path();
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
fn receivers_that_refuse_hang_and_vanish_lose_only_what_is_counted() {
    check_outage(Duration::ZERO);
}

#[test]
#[ignore = "it takes a minute; `cargo xtask test --wide` runs it"]
fn so_do_those_that_vanish_for_a_minute() {
    check_outage(Duration::from_secs(60));
}

/// The outage lasts for `least`, and until both queues have overflowed.
fn check_outage(least: Duration) {
    let partial = otlp_service::ExportProfilesPartialSuccess { rejected_profiles: 1, error_message: "too old".into() };
    let partial = otlp_service::ExportProfilesServiceResponse { partial_success: Some(partial) }.encode_to_vec();
    let script = |last| {
        let (busy, broken) = (Reply::With(429, "retry-after: 2\r\n", Vec::new()), Reply::With(500, "", Vec::new()));
        [busy, broken, Reply::Hang, last]
    };
    let pyroscope = Receiver::start(script(Reply::With(302, "location: /elsewhere\r\n", Vec::new())));
    let otlp = Receiver::start(script(Reply::With(200, "", partial)));
    let cgroup = Cgroup::new("outage");
    let urls = [format!("--pyroscope={}", pyroscope.url()), format!("--otlp={}", otlp.url())];
    let mut agent =
        Agent::on(&cgroup, &["--interval=500ms", "--push-timeout=3s", "--queue-size=16KiB", &urls[0], &urls[1]]);
    let busy = cgroup.spawn(Command::new("nice").arg(workload("busy")));
    wait_until("both have had enough", || pyroscope.accepted() > 0 && otlp.accepted() > 0);
    // Vanishing in the middle of a push is fine: connections that were accepted are still answered.
    [&pyroscope, &otlp].into_iter().for_each(Receiver::vanish);
    let before = agent.metrics().cpu_ns(None);
    thread::sleep(least);
    for export in ["pyroscope", "otlp"] {
        let labels = [("export", export), ("outcome", "overflowed")];
        wait_until("its queue has overflowed", || agent.metrics().sum("export_intervals_total", &labels) > 0.0);
    }
    assert_eq!(agent.get("/healthz").status, 200);
    drop(busy);
    let totals = drained(&agent);
    assert!(totals.cpu_ns(None) > before && totals.sum("samples_total", &[("fate", "dropped")]) == 0.0);
    assert!(totals.values("export_queue_bytes", &[]).iter().all(|&bytes| bytes > 0.0 && bytes <= 16384.0));
    [&pyroscope, &otlp].into_iter().for_each(Receiver::appear);
    stop_as_promised(&mut agent);

    // OTLP forbids another attempt after a 500.
    for (export, receiver, rejected) in [("pyroscope", &pyroscope, 1.0), ("otlp", &otlp, 2.0)] {
        let counted = |name, outcome| totals.sum(name, &[("export", export), ("outcome", outcome)]);
        let (pushes, [sent, sent_samples, _, lost_samples]) = (receiver.take(), account(&agent, export));
        assert!(pushes[1].at - pushes[0].at >= Duration::from_secs(2) && pushes[1].body == pushes[0].body);
        assert_eq!(counted("export_intervals_total", "rejected"), rejected);
        assert!(sent as f64 > counted("export_intervals_total", "sent"), "the queue was not flushed");
        assert_eq!(pushes.iter().filter(|push| push.accepted).count() as u64, sent);
        assert_eq!((sent_samples + lost_samples) as f64, totals.sum("samples_total", &[("fate", "kept")]));
        if export == "pyroscope" {
            assert_eq!(accepted(&pushes, protocols::pyroscope).iter().map(|it| it.samples).sum::<u64>(), sent_samples);
        }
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
