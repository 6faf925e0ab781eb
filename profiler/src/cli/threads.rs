//! `profiler threads`: what each thread is doing right now.

use std::process::ExitCode;

use anyhow::{Result, bail};

use super::flags::{TargetArgs, TuningArgs};
use super::outputs::OutputArgs;
use super::session::{Ended, say};
use crate::capture::{Capture, Plan};
use crate::formats::Format;
use crate::naming::{self, Symbolizer};
use crate::sources::{Source, THREADS};
use crate::usage::Usage;

/// Show each thread's state, how long it has been in it, and its stack
///
/// Threads with the same stack are shown together, and those that only wait for work come last. The target is not stopped.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  profiler threads --container api
  profiler threads -p 1234 --format json")]
pub struct Args {
    #[command(flatten)]
    target: TargetArgs,

    #[command(flatten, next_help_heading = "Output")]
    outputs: OutputArgs,

    #[command(flatten)]
    tuning: TuningArgs,
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    if args.target.target(&mut [], false, &[])?.is_none() {
        bail!(Usage("say whose threads to show: -G CGROUP, --container NAME, -p PID or -a".into()));
    }
    let plan = args.target.plan(Vec::new(), false, &[], None, &args.tuning)?;
    if args.outputs.output.is_empty() {
        args.outputs.format.get_or_insert(Format::Table);
    }
    let outputs = args.outputs.open(None)?;
    let threads = Capture::prepare(Plan { latency: vec![Source::implied(&THREADS)], ..plan })?.threads(say)?;
    Ended::of(naming::name(threads, &mut Symbolizer::default())).report(&outputs, &args.outputs)
}
