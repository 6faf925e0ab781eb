//! `profiler diff`: whether a change between two profiles is more than sampling error.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};

use super::outputs::Outputs;
use super::saved::{self, WindowArgs};
use crate::clock_time;
use crate::history::Files;
use crate::profile::diff::{Diff, Per, Question, Subject, new_failure};
use crate::views::View;
use crate::views::diff::{DiffFormat, failed_command, gate, render};

const TRIPPED: u8 = 3;

const ENDINGS: &[(&str, DiffFormat)] = &[
    (".md", DiffFormat::Markdown),
    (".markdown", DiffFormat::Markdown),
    (".json", DiffFormat::Json),
    (".svg", DiffFormat::Svg),
    (".folded", DiffFormat::Folded),
    (".html", DiffFormat::Html),
    (".htm", DiffFormat::Html),
    (".txt", DiffFormat::Table),
];

/// Compare two profiles, and say whether a change is more than sampling error
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  profiler diff before.pb.gz after.pb.gz --per-second          did the deploy get slower?
  profiler diff main.pb.gz pr.pb.gz --fail-above 5 -o pr.md    a gate for CI, which exits with 3
  profiler diff a.pb.gz b.pb.gz --value runq --percentile 99   did the tail grow?
  profiler diff DIR DIR --base-until 1h --value resident       what holds more memory than an hour ago?")]
pub struct Args {
    /// The profile from before: a saved profile, another tool's pprof or folded file, a directory of them, or perf.data
    base: PathBuf,

    /// The profile from after. --since and --until choose its window
    new: PathBuf,

    /// From BASE, only slices that begin at or after TIME, which is written as for --since
    #[arg(long, value_name = "TIME", value_parser = clock_time::parse, allow_hyphen_values = true)]
    base_since: Option<u64>,

    /// From BASE, only slices that begin before TIME
    #[arg(long, value_name = "TIME", value_parser = clock_time::parse, allow_hyphen_values = true)]
    base_until: Option<u64>,

    #[command(flatten)]
    window: WindowArgs,

    /// The event or source to compare, or `samples` [default: the first in BASE]
    #[arg(long, value_name = "NAME")]
    value: Option<String>,

    /// Only this cgroup or container, with its descendants
    #[arg(short = 'G', long, visible_alias = "container", value_name = "PATH")]
    cgroup: Option<String>,

    /// Divide each profile by its duration
    #[arg(long, conflicts_with = "work")]
    per_second: bool,

    /// Divide each profile by the work done in it, such as the requests served
    #[arg(long, value_name = "BASE,NEW", value_parser = work)]
    work: Option<[f64; 2]>,

    /// Judge this function, with its callees, instead of the total
    #[arg(long, value_name = "NAME", conflicts_with = "percentile")]
    function: Option<String>,

    /// Judge this percentile of the value's histogram, such as 99 or p99.9, instead of the total
    #[arg(long, value_name = "P", value_parser = percentile)]
    percentile: Option<f64>,

    /// Exit with 3 if it is 99% sure that the judged figure rose by more than PERCENT, or if NEW's command failed and
    /// BASE's did not
    #[arg(long, value_name = "PERCENT", value_parser = percent, allow_negative_numbers = true)]
    fail_above: Option<f64>,

    /// Which frames of an interpreter's or VM's stacks to compare
    #[arg(long, value_enum, value_name = "WHICH", ignore_case = true, default_value = "app")]
    frames: crate::profile::Frames,

    /// The most rows in each table
    #[arg(short = 'n', long, value_name = "ROWS")]
    limit: Option<usize>,

    /// Write to FILE, in the format of its ending: .md, .json, .svg, .html, .folded or .txt. Repeat for several; `-` is stdout
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    output: Vec<PathBuf>,

    /// The format, whatever the ending
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<DiffFormat>,
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().trim_end_matches('%').trim_end().parse().ok();
    number.filter(|number: &f64| number.is_finite()).ok_or("expected a percentage, such as 5 or 2.5%")
}

fn percentile(text: &str) -> Result<f64, &'static str> {
    let number = match text.trim().trim_start_matches(['p', 'P']) {
        "999" => Ok(99.9),
        "9999" => Ok(99.99),
        number => percent(number),
    };
    // 0.99 is more likely a quantile than the wish for a percentile below the first.
    number.ok().filter(|number| (1.0..100.0).contains(number)).ok_or("expected 1 to below 100, such as 99 or p99.9")
}

fn work(text: &str) -> Result<[f64; 2], &'static str> {
    let amount = |text: &str| text.trim().replace('_', "").parse().ok().filter(|n: &f64| n.is_normal() && *n > 0.0);
    let both = text.split_once(',').and_then(|(base, new)| Some([amount(base)?, amount(new)?]));
    both.ok_or("expected two numbers above 0 without thousands separators, such as 50000,61200")
}

pub fn run(args: Args) -> Result<ExitCode> {
    let unfit = |path: &&PathBuf| path.extension().is_some_and(|end| ["gz", "pprof"].iter().any(|e| end == *e));
    if let Some(path) = args.output.iter().find(unfit).filter(|_| args.format.is_none()) {
        let message =
            format!("diff cannot write {}; end it in .md, .json, .svg, .html, .folded or .txt", path.display());
        return Err(super::Usage(message).into());
    }
    let outputs = Outputs::open(&args.output, args.format, ENDINGS, |_| DiffFormat::Table)?;
    let read = |path: &PathBuf, window: &WindowArgs| {
        let window = window.window()?;
        let mut profile = Files::find(std::slice::from_ref(path), window)?.sum(None)?;
        if let Some(cgroup) = &args.cgroup {
            saved::narrow(&mut profile, cgroup, window).with_context(|| path.display().to_string())?;
        }
        anyhow::Ok(profile)
    };
    let (base, new) = (
        read(&args.base, &WindowArgs { since: args.base_since, until: args.base_until }).map_err(|error| {
            if args.base_since.or(args.base_until).is_some() {
                error.context("--base-since and --base-until")
            } else {
                error
            }
        })?,
        read(&args.new, &args.window)?,
    );
    let (base, new) = (base.showing(args.frames), new.showing(args.frames));
    let question = Question {
        value: args.value,
        per: args.work.map(Per::Work).or(args.per_second.then_some(Per::Second)).unwrap_or_default(),
        subject: args.function.map(Subject::Function).or(args.percentile.map(Subject::Percentile)).unwrap_or_default(),
        fail_above: args.fail_above,
    };
    let diff = match (Diff::new([&base, &new], &question), args.fail_above.and(new_failure([&base, &new]))) {
        // It may have failed before its first sample.
        (Err(_), Some(status)) if new.why_empty().is_some() => {
            let _ = writeln!(io::stderr(), "{}", failed_command(status));
            return Ok(ExitCode::from(TRIPPED));
        }
        (diff, _) => diff?,
    };
    let view = View { limit: args.limit, width: saved::table_width(), ..View::default() };
    outputs.write_with(|format, out| render(&diff, format, &view, out))?;
    if let Some(gate) = gate(&diff).filter(|_| !outputs.uses_stdout()) {
        // The exit status says the same if stderr is gone.
        let _ = writeln!(io::stderr(), "{gate}");
    }
    Ok(if diff.trips() { ExitCode::from(TRIPPED) } else { ExitCode::SUCCESS })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_as_people_type_them() {
        assert_eq!(["5", " 5 % ", "+5.0%"].map(percent), [Ok(5.0); 3]);
        assert_eq!(["99.9", "P99.9", "p999"].map(percentile), [Ok(99.9); 3]);
        assert_eq!(work("1_000, 2.5e3"), Ok([1000.0, 2500.0]));
        assert!(percent("nan").is_err() && percentile("0.99").is_err() && percentile("100").is_err());
        assert!(["1,000,2,000", "0,5", "7"].iter().all(|text| work(text).is_err()));
    }
}
