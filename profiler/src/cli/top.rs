//! `profiler top`: a live view of containers.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::flags::{EventArgs, RateArgs, TargetArgs, TuningArgs};
use super::values;
use crate::capture::{Capture, Plan};
use crate::event::{self, Group, Machine};
use crate::profile::Frames;
use crate::scope::Target;
use crate::sources::Source;
use crate::usage::Usage;
use crate::views::top;

const DEFAULT_EVENTS: &str = "{cpu-clock,context-switches,page-faults}:S";
/// Added to the default where it opens. It is a group apart, so that CPU time stays exact when the PMU is contended.
const HARDWARE_EVENTS: &str = "{cycles,instructions}:S";
const LEAST_DELAY: Duration = Duration::from_millis(100);
const MOST_INTERVALS: u128 = 600;

/// Watch containers live: CPU, counters, ratios and waits
///
/// Shows the whole host unless a target is given. Enter opens a container's functions and histograms, s saves what is
/// shown as a profile, and ? lists the keys.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  profiler top
  profiler top -G kubepods.slice --latency runq,block
  profiler top --container redis -e '{cache-references,cache-misses}:S' --window 30s")]
pub struct Args {
    /// What to time, as in `profiler latency`, or `none`
    #[arg(long, value_name = "SOURCES", default_value = "runq")]
    latency: Vec<String>,

    /// The time between two updates
    #[arg(short, long, value_name = "TIME", value_parser = values::duration, default_value = "1s")]
    delay: Duration,

    /// How far back the figures reach
    #[arg(long, value_name = "TIME", value_parser = values::duration, default_value = "5s")]
    window: Duration,

    /// Which frames of an interpreter's or VM's stacks to show
    #[arg(long, value_enum, value_name = "WHICH", ignore_case = true, default_value = "app")]
    frames: Frames,

    #[command(flatten)]
    events: EventArgs,

    #[command(flatten)]
    rate: RateArgs,

    #[command(flatten)]
    target: TargetArgs,

    #[command(flatten)]
    tuning: TuningArgs,
}

fn sources(list: &str) -> Result<Vec<Source>> {
    if list.trim().eq_ignore_ascii_case("none") {
        return Ok(Vec::new());
    }
    let sources = Source::parse_list(list).map_err(Usage)?;
    ensure!(!sources.is_empty(), Usage("--latency names no source; give one such as runq, or `none`".into()));
    Ok(sources)
}

fn groups(events: &str) -> Result<Vec<Group>> {
    event::resolve(&[events.to_owned()], &Machine::host())
}

fn plan(args: &Args) -> Result<Plan> {
    let mut plan = Plan {
        latency: sources(&args.latency.join(","))?,
        rate: args.rate.rate(),
        sample_stacks: true,
        attribute: args.events.attribute,
        ..args.target.plan(args.events.groups(DEFAULT_EVENTS)?, false, &[], Some(Target::Host), &args.tuning)?
    };
    if !plan.groups.iter().flat_map(|group| &group.events).any(|event| top::is_cpu_time(&event.name)) {
        plan.groups.splice(..0, groups("cpu-clock")?);
    }
    if args.events.event.is_empty()
        && let Ok(hardware) = groups(HARDWARE_EVENTS)
    {
        let richer = Plan { groups: [plan.groups.clone(), hardware].concat(), ..plan.clone() };
        if Capture::dry_run(richer.clone()).is_ok() {
            return Ok(richer);
        }
    }
    Ok(plan)
}

pub fn run(args: Args) -> Result<ExitCode> {
    ensure!(args.delay >= LEAST_DELAY, Usage(format!("--delay must be at least {LEAST_DELAY:?}")));
    let intervals = args.window.as_nanos().div_ceil(args.delay.as_nanos());
    ensure!(
        intervals <= MOST_INTERVALS,
        Usage(format!("--window may span at most {MOST_INTERVALS} updates; shorten it, or raise --delay"))
    );
    let plan = plan(&args)?;
    top::run(plan, args.delay, intervals as usize, args.frames).map(|()| ExitCode::SUCCESS)
}
