//! `profiler serve`: the always-on agent.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use ureq::http::Uri;

use super::flags::{EventArgs, RateArgs, SliceArgs, TargetArgs, TuningArgs};
use super::{settings, values};
use crate::agent::export::directory::Directory;
use crate::agent::export::otlp::{self, Otlp};
use crate::agent::export::pyroscope::{self, Pyroscope};
use crate::agent::export::{Export, receiver};
use crate::agent::{self, Settings};
use crate::capture::Plan;
use crate::scope::Target;
use crate::sources::{RESIDENT, Source};
use crate::usage::Usage;

const PORT: u16 = 9742;
/// The defaults of `--max-stacks` and `--stack-memory` here, where memory matters more than in one recording.
const MAX_STACKS: usize = 100_000;
const STACK_MEMORY: u64 = 48 << 20;
/// `--max-memory` is this many times `--stack-memory`, if only one of them is given.
const MEMORY_PER_STACK_MEMORY: u64 = 6;

/// Capture continuously, for Prometheus, Pyroscope, Parca or OpenTelemetry
///
/// Takes the whole host unless given a target, and serves /metrics, /debug/pprof/profile, /healthz and, at /, a live page
/// that reaches back through --output-dir. Stacks get names only when a client or an export wants them, and an interval holds at most 100000
/// unless --max-stacks says otherwise.
#[derive(clap::Args)]
#[command(after_help = "Each option is also a key of the --config file, and a variable such as PROFILER_MAX_OVERHEAD.
Flags come before variables, and variables before the file.

Examples:
  profiler serve --latency runq,block
  profiler serve --pyroscope http://pyroscope:4040 --label cluster=prod
  profiler serve --container redis --output-dir /var/lib/profiler")]
pub struct Args {
    /// Read settings from this TOML file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Where to serve HTTP: HOST:PORT, a PORT on loopback, or :PORT on every IPv4 address
    #[arg(long, value_name = "ADDR", value_parser = address, default_value = "127.0.0.1:9742")]
    listen: SocketAddr,

    /// Require the bearer token in this file, for all but /healthz
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,

    /// How often to export a profile and to check the overhead
    #[arg(long, value_name = "TIME", value_parser = interval, default_value = "15s")]
    interval: Duration,

    /// Thin samples, waits or memory, whichever costs most, when the agent, with its eBPF programs, takes more than this of the watched CPUs
    #[arg(long, value_name = "PERCENT", value_parser = share, default_value = "1")]
    max_overhead: f64,

    /// Keep less, and then take fewer samples, when the agent's processes hold more than this [default: 288MiB]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    max_memory: Option<u64>,

    /// The most series for cgroups in /metrics. Further cgroups count under a parent
    #[arg(long, value_name = "COUNT", default_value = "50000", value_parser = clap::value_parser!(u32).range(1..))]
    max_series: u32,

    /// How long the series of a removed cgroup outlast its last activity
    #[arg(long, value_name = "TIME", value_parser = values::duration, default_value = "5m")]
    series_grace: Duration,

    #[command(flatten)]
    events: EventArgs,

    #[command(flatten)]
    rate: RateArgs,

    /// Also keep histograms of these waits, such as runq,block; `profiler latency --help` lists them
    #[arg(long, value_name = "SOURCES", help_heading = "Events")]
    latency: Vec<String>,

    /// Also count each thread's elapsed time by stack: running, runnable and blocked
    #[arg(long, help_heading = "Events")]
    wall: bool,

    /// Also keep resident memory by stack, and end an interval at once at an OOM kill
    #[arg(long, help_heading = "Events")]
    memory: bool,

    /// Also sum the waits by stack
    #[arg(long, help_heading = "Events")]
    stacks: bool,

    /// Keep stacks only for waits of at least this, such as 10ms; implies --stacks. Wall time keeps all of its own
    #[arg(long, value_name = "VALUE", value_parser = values::weight, help_heading = "Events")]
    min_weight: Option<u64>,

    #[command(flatten)]
    target: TargetArgs,

    #[command(flatten)]
    exports: ExportArgs,

    #[command(flatten)]
    slice: SliceArgs,

    #[command(flatten)]
    tuning: TuningArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Exports")]
struct ExportArgs {
    /// Push each interval to this Pyroscope server
    #[arg(long, value_name = "URL", value_parser = |base: &str| receiver::url(base, pyroscope::PATH))]
    pyroscope: Option<Uri>,

    /// Send it this header, as NAME: VALUE. Keep secrets in a variable or the file, where `ps` does not show them
    #[arg(long, value_name = "HEADER")]
    pyroscope_header: Vec<String>,

    /// Push each interval to this OTLP/HTTP receiver, as profiles of OTLP 1.10
    #[arg(long, value_name = "URL", value_parser = |base: &str| receiver::url(base, otlp::PATH))]
    otlp: Option<Uri>,

    /// Send it this header, as NAME: VALUE
    #[arg(long, value_name = "HEADER")]
    otlp_header: Vec<String>,

    /// Add this label to what is pushed
    #[arg(long, value_name = "NAME=VALUE", value_parser = label)]
    label: Vec<(String, String)>,

    /// The longest that one push may take
    #[arg(long, value_name = "TIME", value_parser = values::duration, default_value = "10s")]
    push_timeout: Duration,

    /// How much may wait for each export. Past that, the oldest intervals are dropped and counted
    #[arg(long, value_name = "SIZE", value_parser = values::size, default_value = "16MiB")]
    queue_size: u64,

    /// Keep a file for each interval here, for `profiler report DIR --since TIME`
    #[arg(long, value_name = "DIR")]
    output_dir: Option<PathBuf>,

    /// Remove the oldest of those files to stay within this
    #[arg(long, value_name = "SIZE", value_parser = values::size, default_value = "1GiB")]
    output_dir_size: u64,
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim().to_lowercase();
    let text = text.trim_start_matches("http://").trim_end_matches('/');
    let (ip, port) = text.strip_prefix(':').map_or((Ipv4Addr::LOCALHOST, text), |port| (Ipv4Addr::UNSPECIFIED, port));
    let found = match (port.parse::<u16>(), text.parse::<std::net::IpAddr>()) {
        (Ok(port), _) => Some((ip, port).into()),
        (_, Ok(ip)) => Some((ip, PORT).into()),
        _ => text.to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6)),
    };
    found.ok_or_else(|| format!("expected an address such as 127.0.0.1:{PORT} or [::]:{PORT}"))
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let range = Duration::from_millis(100)..=Duration::from_hours(1);
    values::duration(text).ok().filter(|time| range.contains(time)).ok_or("expected a time from 100ms to 1h")
}

fn share(percent: &str) -> Result<f64, &'static str> {
    let percent = percent.trim().trim_end_matches('%').trim().parse::<f64>().ok();
    let share = percent.filter(|&percent| percent > 0.0 && percent <= 100.0).map(|percent| percent / 100.0);
    share.ok_or("expected a percentage above 0 and up to 100, such as 0.5")
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').map(|(name, value)| (name.trim(), value.trim())).unwrap_or_default();
    let fits = name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.".contains(c))
        && !value.is_empty();
    fits.then(|| (name.into(), value.into())).ok_or("expected NAME=VALUE, with letters, digits, _ and . in the name")
}

fn token(path: &Path) -> Result<String> {
    let token = settings::read_text(path)?.trim().to_owned();
    ensure!(
        !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()),
        Usage(format!("{} must hold the token alone: one word of ASCII", path.display()))
    );
    Ok(token)
}

impl ExportArgs {
    fn start(self) -> Result<Vec<Arc<Export>>> {
        let receiver = |name: &str, url: Option<Uri>, headers: &[String]| -> Result<_> {
            ensure!(url.is_some() || headers.is_empty(), Usage(format!("--{name}-header needs --{name} URL")));
            let headers = headers.iter().map(|text| receiver::header(text)).collect::<Result<_, _>>();
            let headers = headers.map_err(|reason| Usage(format!("--{name}-header: {reason}")))?;
            Ok(url.map(|url| receiver::Receiver::new(url, headers, self.push_timeout)))
        };
        let mut exports = Vec::new();
        if let Some(receiver) = receiver("pyroscope", self.pyroscope, &self.pyroscope_header)? {
            // Its labels are named as Prometheus's are.
            let labels = self.label.iter().map(|(name, value)| (name.replace('.', "_"), value.clone())).collect();
            exports.push(Export::start("pyroscope", Pyroscope { receiver, labels }, self.queue_size)?);
        }
        if let Some(receiver) = receiver("otlp", self.otlp, &self.otlp_header)? {
            exports.push(Export::start("otlp", Otlp { receiver, labels: self.label }, self.queue_size)?);
        }
        if let Some(path) = self.output_dir {
            exports.push(Export::start("directory", Directory::open(path, self.output_dir_size)?, self.queue_size)?);
        }
        Ok(exports)
    }
}

/// Reads the command line again, together with the environment and the file.
pub fn run() -> Result<ExitCode> {
    crate::heap::share_between_threads();
    let mut args: Args = settings::gather("serve")?;
    args.tuning.max_stacks.get_or_insert(MAX_STACKS);
    let fitting =
        args.max_memory.map_or(STACK_MEMORY, |most| (most / MEMORY_PER_STACK_MEMORY).clamp(1 << 20, STACK_MEMORY));
    let stack_memory = *args.tuning.stack_memory.get_or_insert(fitting);
    let mut latency = Source::parse_list(&args.latency.join(",")).map_err(Usage)?;
    latency.extend(args.memory.then(|| Source::implied(&RESIDENT)));
    let plan = Plan {
        latency,
        rate: args.rate.rate(),
        wall: args.wall,
        sample_stacks: true,
        span_stacks: args.stacks || args.min_weight.is_some(),
        min_weight: args.min_weight,
        attribute: args.events.attribute,
        timed: true,
        on_demand: true,
        slice: args.slice.length(),
        ..args.target.plan(args.events.groups("cpu-clock")?, false, &[], Some(Target::Host), &args.tuning)?
    };
    let settings = Settings {
        plan,
        listen: args.listen,
        token: args.token_file.as_deref().map(token).transpose()?,
        interval: args.interval,
        output_dir: args.exports.output_dir.clone(),
        max_overhead: args.max_overhead,
        max_memory: args.max_memory.unwrap_or(stack_memory.max(STACK_MEMORY).saturating_mul(MEMORY_PER_STACK_MEMORY)),
        max_series: args.max_series as usize,
        series_grace: args.series_grace,
    };
    agent::run(settings, args.exports.start()?).map(|()| ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_address_that_says_so_leaves_loopback() {
        for text in ["9742", " 127.0.0.1 ", "LocalHost:9742", "http://127.0.0.1:9742/"] {
            assert_eq!(address(text), Ok((Ipv4Addr::LOCALHOST, PORT).into()), "{text}");
        }
        assert_eq!(address(":80"), address("0.0.0.0:80"));
        assert!(["", ":", "70000", "127.0.0.1:x"].iter().all(|text| address(text).is_err()));
    }
}
