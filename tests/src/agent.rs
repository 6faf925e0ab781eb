//! A running `profiler serve`, and a client for it.

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;
use std::thread;
use std::time::Duration;

use tempfile::NamedTempFile;

use crate::{Cgroup, Guard, Profile, Run, profiler, wait_until};

/// An agent on a loopback port of its own. It is killed when dropped.
pub struct Agent {
    pub process: Guard,
    pub port: u16,
    log: NamedTempFile,
}

pub struct Answer {
    pub status: u16,
    pub body: Vec<u8>,
}

/// One scrape.
pub struct Metrics(pub String);

/// Sends a GET to a loopback port. Each of `headers` ends in CRLF.
#[track_caller]
pub fn http_get(port: u16, path: &str, headers: &str) -> Answer {
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).expect("a connection");
    stream.set_read_timeout(Some(Duration::from_secs(120))).expect("a time-out");
    // A server that refuses early may close with some of the request unread, which resets the connection.
    let _ = stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: localhost\r\n{headers}\r\n").as_bytes());
    let mut bytes = Vec::new();
    let _ = stream.read_to_end(&mut bytes);
    let end = bytes.windows(4).position(|four| four == b"\r\n\r\n").unwrap_or_else(|| panic!("no answer to {path}"));
    Answer { status: String::from_utf8_lossy(&bytes[9..12]).parse().expect("a status"), body: bytes[end + 4..].into() }
}

impl Answer {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }
}

impl Agent {
    /// An agent for `cgroup` that never lowers its rate.
    #[track_caller]
    pub fn on(cgroup: &Cgroup, args: &[&str]) -> Self {
        Self::start(profiler().args(["serve", "-G", cgroup.path(), "--max-overhead=100"]).args(args))
    }

    /// Runs `command`, which ends in the arguments of `serve`, and waits until it is capturing.
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        let log = NamedTempFile::new().expect("a temporary file");
        let process = Guard::spawn(command.arg("--listen=0").stderr(log.reopen().expect("the log")));
        let mut agent = Self { process, port: 0, log };
        wait_until("the agent listens", || {
            assert!(agent.process.try_wait().expect("its state").is_none(), "the agent has ended");
            let port =
                |log: String| log.split_once("listening on http://127.0.0.1:")?.1.split_once('\n')?.0.parse().ok();
            port(agent.stderr()).map(|port| agent.port = port).is_some()
        });
        agent
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(self.log.path()).expect("the log")
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Answer {
        http_get(self.port, path, "")
    }

    #[track_caller]
    pub fn metrics(&self) -> Metrics {
        let answer = self.get("/metrics");
        assert_eq!(answer.status, 200, "{}", answer.text());
        Metrics(answer.text())
    }

    /// Scrapes, at a pace that costs the agent little, until `done` holds.
    #[track_caller]
    pub fn metrics_when(&self, what: &str, mut done: impl FnMut(&Metrics) -> bool) -> Metrics {
        let mut last = Metrics(String::new());
        wait_until(what, || {
            thread::sleep(Duration::from_millis(250));
            last = self.metrics();
            done(&last)
        });
        last
    }

    /// What the pprof endpoint gives for this query.
    #[track_caller]
    pub fn profile(&self, query: &str) -> Profile {
        let answer = self.get(&format!("/debug/pprof/profile?{query}"));
        assert_eq!(answer.status, 200, "{}", answer.text());
        let file = NamedTempFile::with_suffix(".pb.gz").expect("a temporary file");
        fs::write(&file, answer.body).expect("a saved profile");
        Run::ok(profiler().arg("report").arg(file.path()).args(["-o", "-", "--format", "json"])).profile()
    }

    /// Sends SIGTERM, which must end the agent with success.
    #[track_caller]
    pub fn stop(&mut self) {
        self.process.signal(libc::SIGTERM);
        assert_eq!(self.process.wait().expect("its status").code(), Some(0));
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("the agent said:\n{}", self.stderr());
        }
    }
}

impl Metrics {
    /// The values of the metric `profiler_NAME` in the series that have all these labels, as written in the text.
    pub fn values(&self, name: &str, labels: &[(&str, &str)]) -> Vec<f64> {
        let series = self.0.lines().filter_map(|line| line.strip_prefix("profiler_")?.strip_prefix(name));
        let has = |rest: &&str| labels.iter().all(|(name, value)| rest.contains(&format!("{name}=\"{value}\"")));
        let chosen = series.filter(|rest| rest.starts_with(['{', ' '])).filter(has);
        chosen.map(|rest| rest.rsplit(' ').next().and_then(|value| value.parse().ok()).expect("a number")).collect()
    }

    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        self.values(name, labels).iter().sum()
    }

    /// The CPU time of the cgroup at `path`, or of all.
    pub fn cpu_ns(&self, path: Option<&str>) -> u64 {
        let labels = Vec::from_iter(path.map(|path| ("cgroup", path)));
        self.values("event_seconds_total", &labels).iter().map(|seconds| (seconds * 1e9).round() as u64).sum()
    }
}
