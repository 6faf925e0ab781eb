//! `profiler latency`: how long each cgroup waits.

use std::process::ExitCode;

use anyhow::{Result, ensure};

use super::flags::{RateArgs, SliceArgs, TargetArgs, TuningArgs};
use super::record::DEFAULT_FILE;
use super::session::{self, RunArgs};
use super::values;
use crate::capture::Plan;
use crate::sources::{self, Source};
use crate::usage::Usage;

/// Time waits, and show a histogram for each cgroup
///
/// Every wait is counted, in the kernel. The result is saved as profile.pb.gz unless -o says otherwise.
#[derive(clap::Args)]
#[command(after_help = after_help())]
pub struct Args {
    /// What to time, with commas between
    #[arg(value_name = "SOURCES")]
    sources: String,

    /// Also sum the waits by stack
    #[arg(short = 'g', long)]
    stacks: bool,

    /// Keep stacks only for waits of at least this, such as 10ms; implies --stacks. Histograms still count all
    #[arg(long, value_name = "VALUE", value_parser = values::weight)]
    min_weight: Option<u64>,

    /// Taken only to say where it belongs
    #[arg(long, hide = true)]
    wall: bool,

    #[command(flatten)]
    target: TargetArgs,

    #[command(flatten)]
    run: RunArgs,

    #[command(flatten)]
    rate: RateArgs,

    #[command(flatten)]
    slice: SliceArgs,

    #[command(flatten)]
    tuning: TuningArgs,
}

fn after_help() -> String {
    let lines: String =
        sources::ALL.iter().map(|source| format!("  {:<18}{}\n", source.syntax(), source.help)).collect();
    format!(
        "Sources:\n{lines}
Examples:
  profiler latency runq,block -a --duration 30s
  profiler latency lock --container api --duration 10s
  profiler latency syscall:fsync --container postgres --stacks --min-weight 10ms"
    )
}

pub fn run(args: Args) -> Result<ExitCode> {
    let latency = Source::parse_list(&args.sources).map_err(Usage)?;
    ensure!(!latency.is_empty(), Usage("name a source, such as runq; `profiler latency --help` lists them".into()));
    ensure!(
        !args.wall,
        Usage(format!("for wall time too, use `profiler record --wall --latency {}`", args.sources.trim()))
    );
    let plan = Plan {
        latency,
        rate: args.rate.rate(),
        span_stacks: args.stacks || args.min_weight.is_some(),
        min_weight: args.min_weight,
        slice: args.slice.length(),
        ..args.target.plan(Vec::new(), false, &args.run.command, None, &args.tuning)?
    };
    if args.run.dry_run {
        return session::dry_run(plan, &args.run);
    }
    let outputs = args.run.outputs.open(Some(DEFAULT_FILE))?;
    session::capture(plan, &args.run, None)?.report(&outputs, &args.run.outputs)
}
