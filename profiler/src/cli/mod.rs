//! The command line: one file for each subcommand, and the mapping from errors to exit statuses.

mod annotate;
mod diff;
mod doctor;
mod flags;
mod input;
mod intervals;
mod latency;
mod list;
mod memory;
mod outputs;
mod record;
mod report;
mod saved;
mod serve;
mod session;
mod settings;
mod stat;
mod threads;
mod top;
mod values;
mod workers;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use log::LevelFilter;

use crate::text::printable;
use crate::usage::Usage;

/// Profile whole containers: which code spends the cycles, which code waits, and which code holds the memory.
#[derive(Parser)]
#[command(name = "profiler", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// Say more: -v shows each event's attributes, -vv also the diagnostics of the eBPF side
    #[arg(short, long, action = clap::ArgAction::Count, global = true, display_order = 998)]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    Record(record::Args),
    Stat(stat::Args),
    Latency(latency::Args),
    Memory(memory::Args),
    Threads(threads::Args),
    Serve(Box<serve::Args>),
    Report(report::Args),
    Annotate(annotate::Args),
    Diff(diff::Args),
    Top(top::Args),
    List(list::Args),
    Doctor(doctor::Args),
    /// Removes the uprobe definitions of the profiler that started it, once that has ended.
    #[command(name = crate::sources::probes::CLEANER_SUBCOMMAND, hide = true)]
    ProbeCleaner {
        group: String,
    },
}

fn run(cli: Cli) -> anyhow::Result<ExitCode> {
    let level = [LevelFilter::Off, LevelFilter::Info, LevelFilter::Debug][usize::from(cli.verbose).min(2)];
    let line = |out: &mut env_logger::fmt::Formatter, record: &log::Record| {
        let source = if record.target().starts_with("profiler_ebpf") { "ebpf: " } else { "" };
        record.args().to_string().lines().try_for_each(|line| writeln!(out, "{source}{}", printable(line)))
    };
    env_logger::Builder::new().filter_module("profiler", level).format(line).init();
    match cli.command {
        Command::Record(args) => record::run(args),
        Command::Stat(args) => stat::run(args),
        Command::Latency(args) => latency::run(args),
        Command::Memory(args) => memory::run(args),
        Command::Threads(args) => threads::run(args),
        Command::Serve(_) => serve::run(),
        Command::Report(args) => report::run(args),
        Command::Annotate(args) => annotate::run(args),
        Command::Diff(args) => diff::run(args),
        Command::Top(args) => top::run(args),
        Command::List(args) => list::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::ProbeCleaner { group } => {
            crate::sources::probes::clean_up_after_parent(&group).map(|()| ExitCode::SUCCESS)
        }
    }
}

/// The definition of the command line, from which the man pages and completions are made.
pub fn command() -> clap::Command {
    <Cli as clap::CommandFactory>::command()
}

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    workers::run_if_asked().unwrap_or_else(|| run(Cli::parse())).unwrap_or_else(|error| {
        let closed_pipe = |cause: &io::Error| cause.kind() == io::ErrorKind::BrokenPipe;
        if error.chain().filter_map(|cause| cause.downcast_ref()).any(closed_pipe) {
            return ExitCode::SUCCESS;
        }
        let message = format!("{error:#}");
        let lines: Vec<_> = message.lines().map(printable).collect();
        // Nothing is left to do if stderr is gone too.
        let _ = writeln!(io::stderr(), "error: {}", lines.join("\n"));
        ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
    })
}
