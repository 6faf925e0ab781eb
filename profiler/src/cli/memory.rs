//! `profiler memory`: which code holds the memory.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};

use super::flags::{SliceArgs, TargetArgs, TuningArgs};
use super::record::DEFAULT_FILE;
use super::session::{self, RunArgs};
use crate::capture::Plan;
use crate::scope::{Target, process};
use crate::sources::{ALLOCATIONS, RESIDENT, Source};
use crate::usage::Usage;

/// Show resident memory by the code that first touched it, and save the profile
///
/// It works in any language and with any allocator, and loads nothing into the target. Memory that was resident before the
/// capture has no stack, so capture while the target grows. A process that ends, or is killed for memory, is shown as it was just
/// before.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  profiler memory --container api --duration 5m
  profiler memory -o memory.html -- python3 train.py
  profiler memory --allocations -p 1234 --duration 10s")]
pub struct Args {
    /// Also count allocated and live bytes by stack, with breakpoints in malloc, the JVM and Go. This slows the target
    #[arg(long)]
    allocations: bool,

    #[command(flatten)]
    target: TargetArgs,

    #[command(flatten)]
    run: RunArgs,

    #[command(flatten)]
    slice: SliceArgs,

    #[command(flatten)]
    tuning: TuningArgs,
}

/// The programs and preloaded libraries among the arguments of `command`, as in `env LD_PRELOAD=x.so app` or `sh -c 'python3 x'`.
///
/// A page keeps the stack that it got when it was first touched, so it matters that those files are ready before they run.
fn named_files(command: &[OsString]) -> Vec<PathBuf> {
    const MOST_WORDS: usize = 16;
    let arguments = command.iter().skip(1).filter_map(|argument| argument.to_str());
    let words = arguments.flat_map(|argument| argument.split([' ', ';', '&', '|'])).filter(|word| !word.is_empty());
    let files = words.take(MOST_WORDS).flat_map(|word| match word.strip_prefix("LD_PRELOAD=") {
        Some(libraries) => std::env::split_paths(libraries).collect(),
        None => Vec::from_iter(process::find_program(word.as_ref()).ok()),
    });
    files.collect()
}

pub fn run(args: Args) -> Result<ExitCode> {
    let plan = args.target.plan(Vec::new(), false, &args.run.command, None, &args.tuning)?;
    ensure!(
        !(args.allocations && matches!(plan.target, Target::Host)),
        Usage("--allocations would slow every process of the host; choose a target with --container, -G or -p".into())
    );
    let sources = [&RESIDENT].into_iter().chain(args.allocations.then_some(&ALLOCATIONS));
    let plan = Plan {
        latency: sources.map(Source::implied).collect(),
        named_files: named_files(&args.run.command),
        slice: args.slice.length(),
        ..plan
    };
    if args.run.dry_run {
        return session::dry_run(plan, &args.run);
    }
    let outputs = args.run.outputs.open(Some(DEFAULT_FILE))?;
    session::capture(plan, &args.run, None)?.report(&outputs, &args.run.outputs)
}
