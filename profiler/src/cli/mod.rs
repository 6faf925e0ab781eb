//! The command line: one file for each subcommand, and the mapping from errors to exit statuses.

mod diff;
mod doctor;
mod list;
mod outputs;
mod report;
mod saved;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::text::printable;

/// Profile whole containers: which code spends the cycles, how long each container waits, and in which code.
#[derive(Parser)]
#[command(name = "profiler", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Report(report::Args),
    Diff(diff::Args),
    List(list::Args),
    Doctor(doctor::Args),
    /// Parses targets' files for the profiler that started it.
    #[command(name = crate::symbols::WORKER_SUBCOMMAND, hide = true)]
    SymbolWorker,
}

/// Marks an error as the user's wrong use of the command line, which exits with status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

fn run(cli: Cli) -> anyhow::Result<ExitCode> {
    match cli.command {
        Command::Report(args) => report::run(args),
        Command::Diff(args) => diff::run(args),
        Command::List(args) => list::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::SymbolWorker => crate::symbols::run_worker().map(|()| ExitCode::SUCCESS),
    }
}

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    run(Cli::parse()).unwrap_or_else(|error| {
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
