//! `profiler record`: which code causes the events.

use std::process::ExitCode;

use anyhow::Result;

use super::flags::{EventArgs, RateArgs, SliceArgs, TargetArgs, TuningArgs};
use super::session::{self, RunArgs};
use super::values;
use crate::capture::{Plan, Weight};
use crate::perf::Rate;
use crate::sources::Source;
use crate::usage::Usage;

/// Where a capture is saved if no output is given.
pub const DEFAULT_FILE: &str = "profile.pb.gz";

/// A thread that mostly waits runs in short bursts, of which the usual rate would meet too few.
const WALL_RATE: Rate = Rate::Frequency(499);

/// Sample events with their stacks, and save the profile
///
/// Samples cpu-clock 99 times a second unless told otherwise, prints a summary, and saves profile.pb.gz for
/// `profiler report` or any pprof tool.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  profiler record -- make -j8
  profiler record --container redis --duration 30s -o redis.html
  profiler record --wall --container api --duration 10s
  profiler record -G system.slice/nginx.service -e '{cycles,instructions}:S' --duration 10s
  profiler record -p 1234 -e syscalls:sys_enter_write --weight=count")]
pub struct Args {
    #[command(flatten)]
    events: EventArgs,

    #[command(flatten)]
    rate: RateArgs,

    /// Weigh each sample: by the hardware's latency, or by a tracepoint's FIELD
    #[arg(short = 'W', long, value_name = "FIELD", num_args = 0..=1, require_equals = true, help_heading = "Events")]
    weight: Option<Option<String>>,

    /// Also count each thread's elapsed time by stack: running, runnable and blocked. Samples 499 times a second by default
    #[arg(long, help_heading = "Events")]
    wall: bool,

    /// Also time these waits, with their stacks, such as runq,lock; `profiler latency --help` lists them
    #[arg(long, value_name = "SOURCES", help_heading = "Events")]
    latency: Vec<String>,

    /// Keep stacks only for waits and weighted samples of at least this, such as 10ms. Wall time keeps all of its own
    #[arg(long, value_name = "VALUE", value_parser = values::weight, help_heading = "Events")]
    min_weight: Option<u64>,

    /// Accepted for perf's sake; stacks are always taken
    #[arg(short = 'g', help_heading = "Events")]
    stacks: bool,

    #[command(flatten)]
    target: TargetArgs,

    #[command(flatten)]
    run: RunArgs,

    #[command(flatten)]
    slice: SliceArgs,

    #[command(flatten)]
    tuning: TuningArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let is_only_for_wall = args.wall && args.events.event.is_empty();
    let plan = Plan {
        rate: args.rate.rate().or(is_only_for_wall.then_some(WALL_RATE)),
        filters_events: is_only_for_wall,
        wall: args.wall,
        latency: Source::parse_list(&args.latency.join(",")).map_err(Usage)?,
        span_stacks: true,
        min_weight: args.min_weight,
        events_first: true,
        weight: args.weight.map(|field| field.map_or(Weight::Hardware, |field| Weight::Field(field.trim().into()))),
        sample_stacks: true,
        attribute: args.events.attribute,
        slice: args.slice.length(),
        ..args.target.plan(args.events.groups("cpu-clock")?, true, &args.run.command, None, &args.tuning)?
    };
    if args.run.dry_run {
        return session::dry_run(plan, &args.run);
    }
    let outputs = args.run.outputs.open(Some(DEFAULT_FILE))?;
    session::capture(plan, &args.run, None)?.report(&outputs, &args.run.outputs)
}
