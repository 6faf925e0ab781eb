//! `profiler report`: saved profiles, added up, narrowed and shown in any format.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};

use super::outputs::OutputArgs;
use super::saved;
use crate::formats::Format;
use crate::profile::{Measure, Profile, sum};
use crate::units::{Quantity, amount, share};
use crate::usage::Usage;
use crate::views::{By, View};

/// Show saved profiles, add them up, or convert them
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  profiler report                                    the profile that `record` just saved
  profiler report a.pb.gz b.pb.gz -o both.html       two profiles as one page
  profiler report --value offcpu --min-weight 10ms   the code behind the long waits
  profiler report /var/lib/profiler --since 15m      the last quarter of an hour from `serve`")]
pub struct Args {
    /// Saved profiles, other tools' pprof or folded files, or directories of them; `-` is stdin
    #[arg(value_name = "FILE", default_value = "profile.pb.gz")]
    files: Vec<PathBuf>,

    /// What the table ranks. In folded stacks and SVG, a process or cgroup becomes the root frame
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    by: By,

    /// The event or source to rank and size by, or `samples` [default: the first]
    #[arg(long, value_name = "NAME")]
    value: Option<String>,

    /// Only this cgroup or container, with its descendants
    #[arg(short = 'G', long, visible_alias = "container", value_name = "PATH")]
    cgroup: Option<String>,

    /// Only the stacks of samples at least this heavy, such as 10ms, 4KiB or 300; rounded down to a power of two
    #[arg(long, value_name = "VALUE")]
    min_weight: Option<Quantity>,

    /// The most rows in each table
    #[arg(short = 'n', long, value_name = "ROWS")]
    limit: Option<usize>,

    /// Name frames by build id from the debug files or unstripped binaries in DIR. Repeat for several
    #[arg(long, value_name = "DIR")]
    debug_dir: Vec<PathBuf>,

    #[command(flatten)]
    window: saved::Window,

    #[command(flatten)]
    output: OutputArgs,
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    if args.output.output.is_empty() {
        args.output.format.get_or_insert(Format::Table);
    }
    let outputs = args.output.open(None)?;
    for dir in &args.debug_dir {
        dir.read_dir().with_context(|| format!("cannot read --debug-dir {}", dir.display()))?;
    }
    let mut profile = saved::read(&args.files, &args.window)?;
    if let Some(cgroup) = &args.cgroup {
        saved::narrow(&mut profile, cgroup)?;
    }
    if !args.debug_dir.is_empty() {
        crate::naming::name_later(&mut profile, &args.debug_dir);
    }
    let view = View { by: args.by, value: args.value, limit: args.limit, ..args.output.view(saved::table_width()) };
    let measure = view.measure(&profile).map_err(|error| Usage(error.to_string()))?;
    if let Some(least) = args.min_weight {
        keep_heavy(&mut profile, measure, least)?;
    }
    outputs.write(&profile, &view)?;
    Ok(ExitCode::SUCCESS)
}

/// Drops the stacks of light samples, and notes what threshold that really was.
fn keep_heavy(profile: &mut Profile, measure: Measure, least: Quantity) -> Result<()> {
    ensure!(
        profile.stacks.keys().any(|stack| stack.weight_page.is_some()),
        "--min-weight needs stacks with weights; capture them with `latency --stacks` or `record --weight`"
    );
    let weight = if measure == Measure::Samples { profile.measure(None).unwrap_or(measure) } else { measure };
    let (key, unit) = (weight.key(profile).to_owned(), weight.unit(profile).to_owned());
    if let Some(typed) = least.unit.filter(|&typed| typed != unit) {
        bail!(Usage(format!("--min-weight is in {typed}, but `{key}` is in {unit}; change it, or choose a --value")));
    }
    let total = |profile: &Profile| sum(profile.stacks.values().map(|sums| weight.of(sums)));
    let before = total(profile);
    let applied = profile.retain_heavy(least.value);
    let rounded = match applied == least.value {
        true => " up".into(),
        false => format!(" up ({} rounded down to a power of two)", amount(least.value, &unit)),
    };
    let kept = share(total(profile), before);
    profile.note(format!("only stacks from {}{rounded}: {kept} of {key}", amount(applied, &unit)));
    Ok(())
}
