//! `cargo xtask bench` and `soak`: long runs of the release binary, here and in guests.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;

use crate::arch::Arch;
use crate::cargo::{self, Built};
use crate::process::{Checked, as_root};
use crate::vm::{Guest, Machine, debian};
use crate::{dist, ebpf, files, runtimes, tools};

const ROWS: [&str; 23] = [
    "host",
    "storms",
    "bystanders",
    "sample",
    "start",
    "derive",
    "redis",
    "serve",
    "runq",
    "switch",
    "wall",
    "threads",
    "memory",
    "crowd",
    "growth",
    "idle",
    "page",
    "slices",
    "frames",
    "services",
    "maps",
    "instructions",
    "otel",
];

#[derive(clap::Args)]
pub struct Args {
    /// Run only these measurements
    #[arg(value_parser = PossibleValuesParser::new(ROWS))]
    rows: Vec<String>,

    /// How often to repeat the measurements that take minutes
    #[arg(long, default_value_t = 3)]
    long_rounds: u32,

    /// Have `frames` measure every version of Python
    #[arg(long)]
    wide: bool,

    /// Another build of profiler, such as the last release, for `host`, `sample` and `wall` to measure in the same run
    #[arg(long, value_name = "BINARY")]
    against: Option<PathBuf>,

    /// The OpenTelemetry eBPF profiler, built for arm64. Without it, `otel` is left out
    #[arg(long, value_name = "BINARY")]
    otel: Option<PathBuf>,
}

/// The profiler as it is shipped, and a binary or test of `tests`, which need not be fast.
fn build(arch: Arch, target: [&str; 2]) -> Result<(PathBuf, Built)> {
    Ok((dist::static_binary(arch)?, Built::by(cargo::build_for(arch)?.arg("--workspace").args(target))?))
}

#[derive(clap::Args)]
pub struct SoakArgs {
    #[arg(long, default_value_t = 20)]
    minutes: u32,
}

pub fn soak(args: &SoakArgs) -> Result<()> {
    ebpf::refresh()?;
    tools::install_all()?;
    let (profiler, suite) = build(Arch::HOST, ["--test", "runtimes"])?;
    let mut variables = runtimes::on_host(false)?;
    variables
        .extend([("PROFILER_BIN", profiler.into()), ("PROFILER_SOAK_SECONDS", (args.minutes * 60).to_string().into())]);
    as_root(suite.executable("runtimes")?, &variables).args(["--nocapture", "--ignored", "soak::"]).run_as_is()
}

pub fn main(args: &Args) -> Result<()> {
    ensure!(args.otel.is_some() || !args.rows.iter().any(|row| row == "otel"), "`otel` needs --otel BINARY");
    tools::install_all()?;
    ebpf::refresh()?;
    let rows: Vec<_> =
        ROWS.into_iter().filter(|&row| args.rows.is_empty() || args.rows.iter().any(|wanted| wanted == row)).collect();
    let (profiler, bench) = build(Arch::HOST, ["--bin", "bench"])?;
    let variables = [
        ("PATH", tools::path()),
        ("PROFILER_BIN", profiler.into()),
        ("PROFILER_BASELINE", ebpf::baseline()?.into()),
        ("PROFILER_AGAINST", args.against.clone().unwrap_or_default().into()),
        ("PROFILER_LONG_ROUNDS", args.long_rounds.to_string().into()),
    ];
    as_root(bench.executable("bench")?, &[&variables[..], &runtimes::on_host(args.wide)?].concat())
        .args(&rows)
        .run_as_is()?;
    if rows.contains(&"maps") {
        [2, 32].into_iter().try_for_each(|cpus| run(machine(&Guest::X86_6_12, cpus)?, "", "maps"))?;
    }
    if rows.contains(&"instructions") {
        let machine = machine(&Guest::ARM_6_12, 1)?;
        add_perf(&machine)?;
        run(machine, "chmod +x /bin/perf; export LD_LIBRARY_PATH=/perf", "instructions")?;
    }
    if let Some(otel) = args.otel.as_ref().filter(|_| rows.contains(&"otel")) {
        let mut machine = machine(&Guest::ARM_6_12, 1)?;
        (machine.memory_gib, machine.timeout) = (4, Duration::from_secs(3 * 3600));
        machine.image.add_as(otel, Path::new("/bin/otel"))?;
        let set_up = runtimes::add_services_to_guest(&machine.image, Guest::ARM_6_12.arch())?;
        run(machine, &format!("{set_up}export PROFILER_OTEL=/bin/otel"), "otel")?;
    }
    Ok(())
}

fn machine(guest: &Guest, cpus: u32) -> Result<Machine> {
    let (profiler, bench) = build(guest.arch(), ["--bin", "bench"])?;
    let mut machine = Machine::new(guest)?;
    (machine.cpus, machine.timeout) = (cpus, Duration::from_secs(1800));
    machine.image.add_as(&profiler, Path::new("/bin/profiler"))?;
    machine.image.add_as(bench.executable("bench")?, Path::new("/bin/bench"))?;
    for workload in bench.workload_files()? {
        machine.image.add(&workload)?;
    }
    Ok(machine)
}

/// Puts Debian's perf for arm64 in the guest, with its libraries in `/perf`.
fn add_perf(machine: &Machine) -> Result<()> {
    let root = debian::unpacked("perf-arm64", Guest::ARM_6_12.arch(), &["linux-perf".into()])?;
    machine.image.write("/bin/perf", files::read(&root.join("usr/bin/perf"))?)?;
    for library in files::below(&root)?
        .iter()
        .filter(|file| file.is_file() && file.with_file_name("").ends_with("aarch64-linux-gnu"))
    {
        let name = library.file_name().unwrap_or_default().to_string_lossy();
        // The guest has a C library already.
        if name.split_once(".so.").is_some_and(|(stem, _)| stem != "libc") {
            machine.image.write(&format!("/perf/{name}"), files::read(library)?)?;
        }
    }
    Ok(())
}

fn run(machine: Machine, set_up: &str, row: &str) -> Result<()> {
    ensure!(
        machine.run(&format!("{set_up}\nPROFILER_BIN=/bin/profiler bench {row}"), &[])? == 0,
        "measuring {row} failed"
    );
    Ok(())
}
