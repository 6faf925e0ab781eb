//! What a receiver that fails costs: nothing arrives twice, and what does not arrive is counted.

use std::collections::BTreeSet;
use std::process::Command;
use std::thread;
use std::time::Duration;

use profiler_tests::{Agent, Cgroup, wait_until, workload};
use prost::Message;

use super::protocols::{self, Series, otlp_service};
use super::push::{accepted, account};
use super::receiver::{Receiver, Reply};
use super::{drained, stop_as_promised};

type Decode = fn(&[u8]) -> Vec<Series>;

#[test]
fn a_series_that_is_refused_costs_no_other_and_none_arrives_twice() {
    let status = |status| Reply::With(status, "", Vec::new());
    let decoders: [(_, Decode, _); 2] =
        [("pyroscope", protocols::pyroscope, "cgroup"), ("otlp", protocols::otlp, "process.linux.cgroup")];
    for (export, decode, label) in decoders {
        let restarting = Reply::With(500, "", "rpc error: code = Unavailable".into());
        let receiver = Receiver::start([Reply::Accept, status(429), Reply::Accept, status(400), restarting]);
        let top = Cgroup::new("series");
        let cgroups = ["a", "b", "c", "d"].map(|name| top.child(name));
        let _busy = cgroups.each_ref().map(|cgroup| cgroup.spawn(&mut Command::new(workload("busy"))));
        let mut agent = Agent::on(&top, &["--interval=1s", "--freq=499", &format!("--{export}={}", receiver.url())]);
        wait_until("the script is through", || receiver.accepted() > 8);
        agent.stop();
        let (pushes, [_, sent, lost_intervals, lost]) = (receiver.take(), account(&agent, export));
        assert!(pushes.iter().all(|push| decode(&push.body).len() == 1));
        let stored = accepted(&pushes, decode);
        assert_eq!(BTreeSet::from_iter(stored.iter().map(|it| (it.start_ns, &it.labels[label]))).len(), stored.len());
        let is_stored = |body| pushes.iter().any(|push| push.accepted && push.body == body);
        assert_eq!([1, 3, 4].map(|index| is_stored(&pushes[index].body[..])), [true, false, true]);
        assert_eq!(
            [sent, lost_intervals, lost],
            [stored.iter().map(|it| it.samples).sum(), 1, decode(&pushes[3].body)[0].samples]
        );
    }
}

#[test]
fn a_series_that_is_refused_for_good_holds_up_no_other() {
    // The first may pass for all that the agent can tell, so it is tried again. The others name limits that last.
    let refusals = [
        ("push rate limit (4.0 MiB) exceeded while adding 5.0 MiB", true),
        ("Maximum active series limit exceeded (5000/5000)", false),
        ("limit of 1.0 GiB/day reached for usage group batch", false),
    ];
    for (text, is_tried_again) in refusals {
        let top = Cgroup::new("refused");
        let cgroups = ["refused", "taken"].map(|name| top.child(name));
        let refused = cgroups[0].path().to_owned();
        let receiver =
            Receiver::replying(move |body| match protocols::pyroscope(body)[0].labels["cgroup"] == refused {
                true => Reply::With(429, "", text.into()),
                false => Reply::Accept,
            });
        let _busy = cgroups.each_ref().map(|cgroup| cgroup.spawn(&mut Command::new(workload("busy"))));
        let mut agent = Agent::on(&top, &["--interval=1s", &format!("--pyroscope={}", receiver.url())]);
        wait_until("later intervals arrive", || receiver.accepted() >= 3);
        agent.stop();
        let (pushes, [_, sent, _, lost]) = (receiver.take(), account(&agent, "pyroscope"));
        let (taken, not_taken): (Vec<_>, Vec<_>) = pushes.iter().partition(|push| push.accepted);
        let distinct = BTreeSet::from_iter(not_taken.iter().map(|push| &push.body));
        assert_eq!(distinct.len() < not_taken.len(), is_tried_again, "{text}");
        let samples = |body: &Vec<u8>| protocols::pyroscope(body)[0].samples;
        let expected: [u64; 2] =
            [taken.iter().map(|push| samples(&push.body)).sum(), distinct.into_iter().map(samples).sum()];
        assert_eq!([sent, lost], expected, "{text}");
    }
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
    // A connection that was accepted is still answered, but one that waits to be would be reset, and its push lost.
    agent.process.signal(libc::SIGSTOP);
    thread::sleep(Duration::from_millis(200));
    [&pyroscope, &otlp].into_iter().for_each(Receiver::vanish);
    agent.process.signal(libc::SIGCONT);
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

    // A push that got no answer is not sent again, and OTLP forbids another attempt after a 500.
    for (export, receiver, rejected) in [("pyroscope", &pyroscope, 2.0), ("otlp", &otlp, 3.0)] {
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
