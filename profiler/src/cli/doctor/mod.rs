//! `profiler doctor`: whether this machine and these rights will do, and the fix for each thing that will not.
//!
//! Features are tried, never inferred from a version. It counts and samples no process but itself.

mod processes;

use std::fs;
use std::hint::black_box;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use aya::programs::ProgramType;
use aya::sys::{BpfHelper, is_helper_supported};
use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;
use serde::Serialize;

use super::flags::{TargetArgs, TuningArgs};
use super::list::Style;
use crate::capture::{Capture, Plan, Tuning, Unwind};
use crate::denial::{self, Call};
use crate::event::{self, Machine};
use crate::perf::probe;
use crate::scope::Target;
use crate::sources;
use crate::text::printable;

/// Check the kernel, your rights, cgroups, limits and the PMU, and say how to fix what is wrong
///
/// Exits with 1 if profiling cannot work at all. A warning means that some feature is missing. With a target, it also says
/// which runtime each of its processes has, and what their stacks will show.
#[derive(clap::Args)]
pub struct Args {
    #[arg(long, value_enum, ignore_case = true, default_value = "table")]
    format: Style,

    #[command(flatten)]
    target: TargetArgs,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    Warning,
    Failure,
}

#[derive(Debug, Serialize)]
struct Finding {
    status: Verdict,
    detail: String,
    fix: Option<String>,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

fn fine(detail: impl Into<String>) -> Finding {
    Finding { status: Verdict::Ok, detail: detail.into(), fix: None }
}

fn warning(detail: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { status: Verdict::Warning, detail: detail.into(), fix: Some(fix.into()) }
}

fn failure(detail: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { status: Verdict::Failure, ..warning(detail, fix) }
}

const GET_RIGHTS: &str = "run as root, or with CAP_BPF and CAP_PERFMON";

/// A failure of `call`, with what stands in its way.
fn denied(call: Call, detail: &str) -> Finding {
    match denial::obstacle(call).as_ref().and_then(|obstacle| obstacle.split_once("; ")) {
        Some((cause, cure)) => failure(format!("{detail}: {cause}"), cure),
        None => failure(detail, GET_RIGHTS),
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let processes = args.target.target(&mut [], false, &[])?.as_ref().map(processes::examine).transpose()?;
    let machine = Machine::host();
    let checks = [
        ("rights", rights(rustix::thread::capabilities(None)?.effective)),
        ("btf", btf()),
        ("ebpf", ebpf()),
        ("perf events", perf_events(&machine)),
        ("capture", capture(&machine)),
        ("cgroups", cgroups()),
        ("kernel names", kernel_names()),
        ("tracepoints", tracepoints(&machine)),
        ("sample rate", sample_rate(probe::rate_limit())),
        ("descriptors", descriptors()),
        ("pmu", pmu(count(&machine, "instructions:u"))),
    ];
    let of_sources =
        sources::ALL.iter().chain(sources::IMPLIED).filter_map(|kind| Some(source(kind.check.as_ref()?, &machine)));
    let checks: Vec<_> = checks.into_iter().chain(of_sources).map(|(name, finding)| Check { name, finding }).collect();

    let mut out = io::stdout().lock();
    if args.format == Style::Json {
        let mut document = serde_json::json!({"version": 1, "checks": checks});
        processes.iter().for_each(|processes| document["processes"] = serde_json::json!(processes));
        writeln!(out, "{document:#}")?;
    } else {
        let of_processes = processes.iter().flatten().map(|it| (format!("pid {}", it.pid), &it.finding));
        for (name, Finding { status, detail, fix }) in
            checks.iter().map(|it| (it.name.into(), &it.finding)).chain(of_processes)
        {
            writeln!(out, "{:8} {name:13} {}", format!("{status:?}").to_lowercase(), printable(detail))?;
            fix.iter().try_for_each(|fix| writeln!(out, "{:22} fix: {}", "", printable(fix)))?;
        }
        if processes.is_some_and(|processes| processes.is_empty()) {
            writeln!(out, "The target has no processes.")?;
        }
    }
    Ok(ExitCode::from(u8::from(checks.iter().any(|check| check.finding.status == Verdict::Failure))))
}

fn rights(held: CapabilitySet) -> Finding {
    let lacking = |wanted: &[(CapabilitySet, &'static str)]| {
        let names = wanted.iter().filter(|(any_of, _)| !held.intersects(*any_of)).map(|(_, name)| *name);
        names.collect::<Vec<_>>().join(" and ")
    };
    let admin = CapabilitySet::SYS_ADMIN;
    let core = lacking(&[(CapabilitySet::BPF | admin, "CAP_BPF"), (CapabilitySet::PERFMON | admin, "CAP_PERFMON")]);
    let files = CapabilitySet::DAC_READ_SEARCH | CapabilitySet::DAC_OVERRIDE;
    let names = lacking(&[(CapabilitySet::SYS_PTRACE, "CAP_SYS_PTRACE"), (files, "CAP_DAC_READ_SEARCH")]);
    match (&*core, &*names) {
        ("", "") => fine("enough to profile, and to read other users' binaries"),
        ("", _) => warning("other users' frames will have no names", format!("run as root, or grant {names}")),
        _ => failure(format!("this process lacks {core}"), format!("run as root, or grant {core}")),
    }
}

fn btf() -> Finding {
    match crate::bpf::kernel_types() {
        Ok(_) => fine("the kernel describes its types"),
        Err(error) => {
            failure(format!("{error:#}"), "use a kernel built with CONFIG_DEBUG_INFO_BTF=y, and have /sys mounted")
        }
    }
}

fn ebpf() -> Finding {
    let needs = [
        (ProgramType::PerfEvent, BpfHelper::BPF_FUNC_loop),
        (ProgramType::PerfEvent, BpfHelper::BPF_FUNC_perf_event_read),
        (ProgramType::PerfEvent, BpfHelper::BPF_FUNC_probe_read_kernel),
        (ProgramType::RawTracePoint, BpfHelper::BPF_FUNC_get_stack),
    ];
    for (program, helper) in needs {
        match is_helper_supported(program, helper) {
            Ok(true) => {}
            Ok(false) => {
                let fix = "use Linux 6.1 or later, with CONFIG_BPF_EVENTS=y and without lockdown=confidentiality";
                return failure(format!("{program:?} programs may not call {helper:?}"), fix);
            }
            Err(error) => {
                return denied(Call::Bpf, &format!("cannot load a program: {:#}", anyhow::Error::from(error)));
            }
        }
    }
    fine("programs load, and have the helpers that they need")
}

/// How many times the probe's loop turns, and so the fewest instructions that it can take.
const TURNS: u64 = 1_000_000;

fn count(machine: &Machine, name: &str) -> Result<Option<u64>> {
    let groups = event::resolve(&[name.into()], machine)?;
    probe::count_here(groups.iter().flat_map(|group| &group.events), || (0..TURNS).for_each(|turn| _ = black_box(turn)))
}

fn perf_events(machine: &Machine) -> Finding {
    let per_cpu = || probe::is_supported(event::resolve(&["cpu-clock".into()], machine)?);
    match per_cpu().and_then(|_| count(machine, "cpu-clock")) {
        Ok(Some(1..)) => fine("cpu-clock counts"),
        Ok(_) => failure("cpu-clock does not count", "use a kernel with CONFIG_PERF_EVENTS=y; a sandbox may lack it"),
        Err(error) => denied(Call::PerfEventOpen, error.root_cause().to_string().split(';').next().unwrap_or_default()),
    }
}

/// Starts a real capture of this process, which puts the programs past this kernel's verifier.
fn capture(machine: &Machine) -> Finding {
    let start = || {
        let tuning = Tuning { unwind: Unwind::Fp, ..TuningArgs::default().tuning() };
        let groups = event::resolve(&["{cpu-clock,page-faults}:S".into()], machine)?;
        let target = Target::Processes(vec![std::process::id()]);
        Capture::start(Plan { groups, sample_stacks: true, ..Plan::new(target, tuning) })?.stop()
    };
    match start() {
        Ok(()) => fine("the profiler's own programs load and attach"),
        Err(error) => failure(
            format!("{error:#}").lines().next().unwrap_or_default(),
            "mend the failures above; if there are none, report the output of `profiler record -vv -- true`",
        ),
    }
}

fn cgroups() -> Finding {
    let mounts = procfs::process::Process::myself().and_then(|me| me.mountinfo()).map(|all| all.0).unwrap_or_default();
    let v1 = mounts.iter().find(|mount| mount.fs_type == "cgroup" && mount.super_options.contains_key("perf_event"));
    match v1.or_else(|| mounts.iter().find(|mount| mount.fs_type == "cgroup2")) {
        Some(mount) => {
            let version = if v1.is_some() { 1 } else { 2 };
            fine(format!("v{version} at {}", mount.mount_point.display()))
        }
        None => warning(
            "no cgroup hierarchy is mounted, so cgroups can be neither chosen nor named",
            "mount -t cgroup2 none /sys/fs/cgroup; in a container, bind the host's",
        ),
    }
}

fn kernel_names() -> Finding {
    match crate::naming::shows_kernel_addresses() {
        true => fine("/proc/kallsyms gives addresses"),
        false => warning(
            "/proc/kallsyms hides its addresses, so kernel frames will have no names",
            "grant CAP_SYSLOG, and set kernel.kptr_restrict to 0 or 1",
        ),
    }
}

fn tracepoints(machine: &Machine) -> Finding {
    match machine.tracepoints("*", "*") {
        Ok(all) => fine(format!("{} can be named in -e", all.len())),
        Err(error) => warning(
            format!("none can be named in -e: {}", error.to_string().split(';').next().unwrap_or_default()),
            "run as root, or mount tracefs readable at /sys/kernel/tracing",
        ),
    }
}

fn sample_rate(limit: u64) -> Finding {
    match limit {
        u64::MAX => warning("the kernel's limit cannot be read", "mount /proc with its sys folder readable"),
        1000.. => fine(format!("up to {limit} Hz")),
        _ => warning(
            format!("only up to {limit} Hz; the kernel lowers this when samples take long"),
            "sysctl kernel.perf_event_max_sample_rate=10000",
        ),
    }
}

fn descriptors() -> Finding {
    /// Enough for a full `:S` group on each CPU, and for maps and binaries.
    const EACH: (u64, u64) = (18, 256);
    let needed = aya::util::online_cpus().map_or(1, |cpus| cpus.len()) as u64 * EACH.0 + EACH.1;
    match getrlimit(Resource::Nofile).maximum {
        Some(limit) if limit < needed => warning(
            format!("at most {limit}, and a large group of events needs {needed}"),
            format!("ulimit -n {needed}, or LimitNOFILE={needed} in a systemd unit"),
        ),
        Some(limit) => fine(format!("up to {limit}")),
        None => fine("no limit"),
    }
}

fn pmu(instructions: Result<Option<u64>>) -> Finding {
    let fix = "for hardware events, use bare metal or a virtual machine that passes the PMU through";
    let watchdog = fs::read("/proc/sys/kernel/nmi_watchdog").is_ok_and(|value| value.starts_with(b"1"));
    match instructions {
        Ok(Some(TURNS..)) if watchdog => fine("counts; the NMI watchdog holds one counter (kernel.nmi_watchdog)"),
        Ok(Some(TURNS..)) => fine("counts"),
        Ok(Some(few)) => {
            warning(format!("opens but counted {few} instructions of at least {TURNS}; do not trust it"), fix)
        }
        Ok(None) => warning("none, so `cycles` will fall back to `cpu-clock`", fix),
        Err(_) => warning("could not be tried", GET_RIGHTS),
    }
}

fn source(check: &sources::Check, machine: &Machine) -> (&'static str, Finding) {
    (check.name, (check.run)(machine).map_or_else(|lack| warning(lack.detail, lack.fix), fine))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pmu_that_hardly_counts_is_not_trusted() {
        assert_eq!(pmu(Ok(Some(3 * TURNS))).status, Verdict::Ok);
        assert!(pmu(Ok(Some(12))).detail.contains("counted 12 instructions"));
    }

    #[test]
    fn missing_rights_are_named() {
        assert_eq!(rights(CapabilitySet::all()).status, Verdict::Ok);
        assert_eq!(rights(CapabilitySet::BPF).detail, "this process lacks CAP_PERFMON");
        assert_eq!(rights(CapabilitySet::BPF | CapabilitySet::PERFMON).status, Verdict::Warning);
    }
}
