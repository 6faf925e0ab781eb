//! `profiler report`: saved profiles, added up, narrowed and shown in any format.

use std::process::ExitCode;

use anyhow::Result;

use super::input::InputArgs;
use super::outputs::OutputArgs;
use super::{saved, values};
use crate::formats::Format;
use crate::naming::Detail;
use crate::profile::time::{MOST_SLICES, Resolution};
use crate::views::table::by_time;
use crate::views::{By, Sort, View, page};

/// Show saved profiles, add them up, or convert them
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  profiler report                                    the profile that `record` just saved
  profiler report --callers dictFind                 who calls a function, and what it calls
  profiler report --focus checkout --sort total      where one request handler's time goes
  profiler report a.pb.gz b.pb.gz -o both.html       two profiles as one page
  profiler report --value offcpu --min-weight 10ms   the code behind the long waits
  profiler report /var/lib/profiler --since 15m      the last quarter of an hour from `serve`
  profiler report DIR --since 1h --by time           when it was busy, and with what")]
pub struct Args {
    /// What the table ranks. In folded stacks and SVG, a thread, process, cgroup or time becomes the root frame
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    by: By,

    /// What functions and lines are ranked by
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    sort: Sort,

    /// Show who calls this function, and what it calls. Formats other than the table get the stacks that have it
    #[arg(long, value_name = "FUNCTION", value_parser = values::name, conflicts_with = "by")]
    callers: Option<String>,

    /// The most rows in each table. With --by time, slices are joined until they fit
    #[arg(short = 'n', long, value_name = "ROWS")]
    limit: Option<usize>,

    #[command(flatten)]
    input: InputArgs,

    #[command(flatten)]
    output: OutputArgs,
}

pub fn run(Args { by, sort, callers, limit, input, mut output }: Args) -> Result<ExitCode> {
    if output.output.is_empty() {
        output.format.get_or_insert(Format::Table);
    }
    let outputs = output.open(None)?;
    let (value, debug_dirs) = (input.value.clone(), input.debug_dir.clone());
    let view = View { by, sort, limit, value, debug_dirs, ..output.view(saved::table_width()) };
    if by == By::Time
        && outputs.formats().all(|format| format == Format::Table)
        && let Some((chart, note)) = input.chart_alone(by_time::most_rows(&view))?
    {
        outputs.write_with(|_, out| by_time::write_chart(&chart, note.as_deref(), &view, out))?;
        return Ok(ExitCode::SUCCESS);
    }
    let slices = |format| match format {
        Format::Pprof | Format::Firefox | Format::Speedscope => Some(MOST_SLICES),
        _ if by == By::Time => Some(by_time::most_rows(&view).min(MOST_SLICES)),
        Format::Html => Some(page::RESOLUTION.most_slices),
        _ => None,
    };
    let resolution = outputs.formats().filter_map(slices).max().map(Resolution::slices);
    let mut profile = input.read(if by == By::Line { Detail::Line } else { Detail::Name }, resolution)?;
    let asked = output.frames.unwrap_or_default();
    let (callers, frames) = callers.map(|typed| profile.find_function(&typed, asked)).transpose()?.unzip();
    let frames = frames.filter(|&frames| frames != asked).or(output.frames);
    outputs.write(&profile, &View { callers, frames, ..view })?;
    Ok(ExitCode::SUCCESS)
}
