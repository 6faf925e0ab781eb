//! Project tasks: `cargo xtask --help` lists them.

mod arch;
mod bench;
mod cargo;
mod digest;
mod dist;
mod ebpf;
mod engines;
mod files;
mod install;
mod lint;
mod peers;
mod process;
mod relay;
mod run;
mod runtimes;
mod suite;
mod test;
mod tools;
mod vm;

use std::process::ExitCode;

use clap::Parser;

/// Builds, runs and tests profiler.
#[derive(Parser)]
#[command(name = "cargo xtask", bin_name = "cargo xtask")]
enum Task {
    /// Build profiler, then run it with the rights it needs, here or in a guest
    Run(run::Args),
    /// Install missing tools, lint, and run every test, here and in the guests
    Test(test::Args),
    /// Measure the overhead, beside perf, bpftrace and libbpf-tools
    Bench(bench::Args),
    /// Check that the agent's memory stays flat while cgroups and processes come and go
    Soak(bench::SoakArgs),
    /// Rebuild the checked-in eBPF objects
    Ebpf(ebpf::Args),
    /// Build archives with static binaries, man pages and shell completions
    Dist(dist::Args),
}

fn main() -> ExitCode {
    let succeeded = |()| ExitCode::SUCCESS;
    let outcome = match Task::parse() {
        Task::Run(args) => run::main(&args),
        Task::Test(args) => test::main(&args).map(succeeded),
        Task::Dist(args) => dist::main(&args).map(succeeded),
        Task::Bench(args) => bench::main(&args).map(succeeded),
        Task::Soak(args) => bench::soak(&args).map(succeeded),
        Task::Ebpf(args) => ebpf::main(&args).map(succeeded),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
