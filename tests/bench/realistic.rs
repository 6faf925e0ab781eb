//! The agent on a host of real services under load, by itself and beside the OpenTelemetry eBPF profiler.

use std::time::Instant;

use profiler_tests::services::Service;
use profiler_tests::{Guard, Run, profiler, wait_for_port};

use crate::measure::{MB, Objects, Tool, WITH_TRACEFS, cpu_seconds, other_build, table, time_programs};
use crate::receivers::Receiver;
use crate::servers::Agent;
use crate::watch::{Used, watch};

const INTERVAL_SECONDS: u64 = 15;

/// Django, Spring Boot, Express, redis and a stream of short-lived processes, each in its container.
struct Host {
    loads: Vec<Guard>,
    services: Vec<Service>,
}

impl Host {
    /// The three sites, with no load yet.
    fn start() -> Self {
        let services = vec![Service::django(), Service::spring(), Service::express()];
        services.iter().for_each(|service| wait_for_port(service.port));
        Self { loads: Vec::new(), services }
    }

    fn load(&mut self) {
        self.loads.extend(self.services.iter().map(Service::load));
        let (redis, load) = Service::busy_redis();
        self.loads.push(load);
        self.services.extend([redis, Service::jobs()]);
    }

    fn cpu_seconds(&self) -> f64 {
        self.services.iter().map(|service| cpu_seconds(&service.container.cgroup)).sum()
    }

    /// What the tools use in so many `intervals`, and what the containers do: in CPU seconds, and in cores.
    fn measure(&self, agents: &mut [Agent], peer: Option<&mut Tool>, intervals: u64) -> (Vec<Used>, f64, f64) {
        let (before, began) = (self.cpu_seconds(), Instant::now());
        let used = watch(agents, peer, intervals * INTERVAL_SECONDS);
        let busy = self.cpu_seconds() - before;
        (used, busy, busy / began.elapsed().as_secs_f64())
    }
}

/// The shares of CPU time in the agent's last files whose stack is whole and has no unknown frame, and whose leaf also has a symbol.
fn whole_and_named(agent: &Agent, files: usize) -> [f64; 2] {
    let files = agent.files().into_iter().rev().take(files);
    let profile = Run::ok(profiler().arg("report").args(files).args(["-o", "-", "--format=json"])).profile();
    let lacks = ["[truncated]", "[unknown]", "[table full]", "[no stack]"];
    [false, true].map(|needs_symbol| {
        100.0
            * profile.share("cpu-clock", |stack| {
                !(lacks.iter().any(|marker| stack.has(marker)) || needs_symbol && stack.leaf().starts_with('['))
            })
    })
}

pub fn alone() {
    const INTERVALS: u64 = 6;
    let (_timing, mut host, receiver) = (time_programs(), Host::start(), Receiver::http());
    host.load();
    let target = Vec::from_iter(host.services.iter().map(|service| &*service.container.cgroup)).join(",");
    let against = other_build();
    let (own, files, sources) = ("$PROFILER_BIN", "--output-dir files", "--wall --memory --latency runq");
    let mut at_defaults = vec![(own, files.into()), (own, format!("--pyroscope http://127.0.0.1:{}", receiver.port))];
    at_defaults.extend(against.as_deref().map(|other| (other, format!("{files} --max-overhead 100"))));
    // These run programs at every switch, so they take their turn afterwards.
    let with_sources =
        vec![(own, format!("{files} {sources}")), (own, format!("{files} {sources} --max-overhead 100"))];
    table(
        "`serve` with | Busy cores | Userspace, % of each | eBPF | Together | Wake-ups a second | RSS MB | Highest | At its start | Maps MB \
         | Divisors: rate, waits, memory | Whole and named, % | Its leaf has a symbol, %",
    );
    // By then Java's compilers have calmed down.
    watch(&mut [], None, 30);
    for kinds in [at_defaults, with_sources] {
        let start = |(program, flags): &(&str, String)| Agent::of_build(program, &format!("-G {target} {flags}"));
        let mut agents = Vec::from_iter(kinds.iter().map(start));
        // Every file has then been read once, the page's last minute is full, and the budget has had its say.
        watch(&mut agents, None, 5 * INTERVAL_SECONDS);
        let at_start = Vec::from_iter(agents.iter_mut().map(|agent| std::mem::take(&mut agent.tool.peak_rss) / MB));
        let (used, busy, cores) = host.measure(&mut agents, None, INTERVALS);
        for (index, (agent, used)) in agents.iter().zip(used).enumerate() {
            let (program, flags) = &kinds[index];
            let [userspace, programs, both] =
                [used.userspace, used.programs, used.cpu()].map(|time| 100.0 * time / busy);
            let wake_ups = used.wake_ups / (INTERVALS * INTERVAL_SECONDS) as f64;
            let (rss, highest) = (used.rss.median() / MB, agent.tool.peak_rss.max(used.rss.highest()) / MB);
            let [rate, waits, pages] =
                ["sampling_divisor", "wait_divisor", "memory_divisor"].map(|name| agent.metric(name).max(1.0));
            let shares = flags.contains(files).then(|| whole_and_named(agent, INTERVALS as usize));
            let [whole, named] = shares.map_or(Default::default(), |shares| shares.map(|share| format!("{share:.1}")));
            println!(
                "| `{flags}`{} | {cores:.2} | {userspace:.2} | {programs:.2} | {both:.2} | {wake_ups:.0} | {rss:.0} | {highest:.0} | {:.0} | {:.0} \
                 | {rate}, {waits}, {pages} | {whole} | {named} |",
                if *program == own { "" } else { ", other build" },
                at_start[index],
                Objects::of(agent.tool.process.id()).map_bytes / MB,
            );
        }
    }
}

/// Both watch the whole machine, so this is for a guest. `PROFILER_OTEL` is the peer's binary.
pub fn beside_otel() {
    const INTERVALS: u64 = 3;
    let (_timing, mut host, folder) = (time_programs(), Host::start(), tempfile::tempdir().unwrap());
    let receivers = [Receiver::http(), Receiver::grpc()];
    let mut agent = [Agent::start(&format!("--max-overhead 100 --otlp http://127.0.0.1:{}", receivers[0].port))];
    let flags = format!(
        "-disable-tls -collection-agent=127.0.0.1:{} -samples-per-second=99 -reporter-interval={INTERVAL_SECONDS}s",
        receivers[1].port
    );
    let mut peer =
        Tool::start(folder.path(), &format!("exec unshare -m sh -c '{WITH_TRACEFS}' $PROFILER_OTEL {flags}"));
    watch(&mut agent, Some(&mut peer), 10);
    host.load();
    watch(&mut agent, Some(&mut peer), 3 * INTERVAL_SECONDS);
    receivers.iter().for_each(|receiver| _ = receiver.take());
    let (used, busy, _) = host.measure(&mut agent, Some(&mut peer), INTERVALS);
    table(
        "Tool | Userspace, % of the containers' instructions | eBPF | Together | Of the peer's | RSS MB | In the kernel, MB | Names code of",
    );
    for (index, (name, tool)) in
        [("`profiler serve`", &agent[0].tool), ("OpenTelemetry", &peer)].into_iter().enumerate()
    {
        let (own, pushed) = (&used[index], receivers[index].take());
        let pushed = String::from_utf8_lossy(&pushed);
        let signs = [
            ("Django", "floatformat"),
            ("Spring", "doDispatch"),
            ("Express", "express/lib"),
            ("redis", "processCommand"),
        ];
        let named = Vec::from_iter(signs.into_iter().filter(|(_, sign)| pushed.contains(sign)).map(|(name, _)| name));
        let [userspace, programs, both] = [own.userspace, own.programs, own.cpu()].map(|time| 100.0 * time / busy);
        println!(
            "| {name} | {userspace:.3} | {programs:.3} | {both:.3} | {:.2} | {:.0} | {:.0} | {} |",
            own.cpu() / used[1].cpu(),
            own.rss.median() / MB,
            tool.kernel_memory() / MB,
            named.join(", ")
        );
    }
}
