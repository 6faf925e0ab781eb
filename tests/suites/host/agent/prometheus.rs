//! Debian's Prometheus scrapes two agents.

use std::fs;
use std::process::Command;

use profiler_tests::{Agent, Cgroup, Guard, Run, free_port, http_get, wait_for_port, wait_until, workload};
use serde_json::{Value, json};

use super::{deployed, drained};

/// The values of an instant query. There are none until the server is ready.
fn query(port: u16, query: &str) -> Vec<f64> {
    let encoded: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
    let answer = http_get(port, &format!("/api/v1/query?query={encoded}"), "");
    assert!([200, 503].contains(&answer.status), "{query}: {}", answer.text());
    let json: Value = serde_json::from_slice(&answer.body).unwrap_or_default();
    let results = json["data"]["result"].as_array().into_iter().flatten();
    results.map(|result| result["value"][1].as_str().unwrap().parse().unwrap()).collect()
}

#[test]
fn quantiles_hold_across_agents_and_the_dashboard_has_data() {
    let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
    let cgroups = [Cgroup::new("quick"), Cgroup::new("s\"l\\ow{é}")];
    let agents = [0, 1].map(|index| {
        let directory = format!("--output-dir={}/{index}", folder.path().display());
        Agent::on(&cgroups[index], &["--latency=offcpu,runq", "-e", "cpu-clock,cs", "--interval=1s", &directory])
    });
    let targets = agents.each_ref().map(|agent| format!("127.0.0.1:{}", agent.port));
    let job = json!({"job_name": "profiler", "scrape_interval": "1s", "static_configs": [{"targets": targets}]});
    fs::write(folder.path().join("prometheus.yml"), json!({"scrape_configs": [job]}).to_string()).unwrap();
    let listen = format!("--web.listen-address=127.0.0.1:{port}");
    let args = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=error", &listen];
    let _prometheus = Guard::spawn(Command::new("prometheus").args(args).current_dir(&folder));

    // Of 1,000 naps, 20 take 50 ms. Only one agent sees those.
    for (cgroup, naps) in cgroups.iter().zip([&["600", "700"][..], &["380", "700", "20", "50000"]]) {
        Run::ok(cgroup.command(workload("naps")).args(naps));
    }
    let scrapes = agents.each_ref().map(drained);
    let count: f64 = scrapes.iter().map(|it| it.sum("latency_seconds_count", &[("source", "offcpu")])).sum();
    assert!((950.0..1050.0).contains(&count), "{count}");
    wait_for_port(port);
    wait_until("all is scraped", || query(port, "sum(profiler_latency_seconds_count{source='offcpu'})") == [count]);
    for (quantile, truth) in [(0.5, 0.0007), (0.99, 0.05)] {
        let buckets = "sum by (le) (profiler_latency_seconds_bucket{source='offcpu'})";
        let found = query(port, &format!("histogram_quantile({quantile}, {buckets})"))[0];
        assert!((truth / 2.0..truth * 2.0).contains(&found), "quantile {quantile} is {found}, not {truth}");
    }
    assert_eq!(
        query(
            port,
            &format!("count(profiler_latency_seconds_count{{source='offcpu',cgroup={:?}}})", cgroups[1].path())
        ),
        [1.0]
    );
    for scrape in scrapes {
        let file = folder.path().join("scrape");
        fs::write(&file, scrape.0).unwrap();
        Run::ok(Command::new("promtool").args(["check", "metrics"]).stdin(fs::File::open(file).unwrap()));
    }

    let _busy = cgroups[0].spawn(&mut Command::new(workload("busy")));
    let dashboard: Value = serde_json::from_str(&deployed("dashboard.json")).unwrap();
    for target in dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap())
    {
        let variables = [("$instance", ".*"), ("$cgroup", ".*"), ("$source", "runq"), ("$__rate_interval", "1m")];
        let expression = target["expr"].as_str().unwrap().to_owned();
        let expression = variables.iter().fold(expression, |text, (name, value)| text.replace(name, value));
        wait_until(&format!("{expression} has data"), || {
            query(port, &expression).iter().any(|value| value.is_finite())
        });
    }
}
