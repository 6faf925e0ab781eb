//! A comparison of two profiles in each of its formats.

mod text;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;

use super::page::{self, Comparison};
use super::{By, View};
use crate::formats::{folded, svg};
use crate::profile::diff::{
    CgroupChange, Change, Diff, FunctionChange, PercentileChange, RISK, Verdict, identity, owner,
};
use crate::profile::{Measure, Profile, add};
pub use text::{failed_command, gate};

const VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum DiffFormat {
    /// The verdict and the changes, to read
    Table,
    /// The same for a pull request
    #[value(alias = "md")]
    Markdown,
    /// Every row, for scripts
    Json,
    /// A flame graph of NEW, red where a function grew and blue where it shrank
    Svg,
    /// One line a stack, with both values
    Folded,
    /// One page with that graph, and tables of both values
    Html,
}

pub fn render(diff: &Diff<'_>, format: DiffFormat, view: &View, out: &mut dyn Write) -> Result<()> {
    match format {
        DiffFormat::Table => Ok(text::table(diff, view, out)?),
        DiffFormat::Markdown => Ok(text::markdown(diff, view, out)?),
        DiffFormat::Json => json(diff, out),
        DiffFormat::Svg => flame_graph(diff, out),
        DiffFormat::Html => page(diff, out),
        DiffFormat::Folded => {
            Ok(stacks(diff)?.iter().try_for_each(|(stack, [base, new])| writeln!(out, "{stack} {base} {new}"))?)
        }
    }
}

#[derive(Serialize)]
struct Document<'a> {
    version: u32,
    value: &'a str,
    unit: &'a str,
    per: Option<&'a str>,
    confidence: f64,
    subject: String,
    #[serde(flatten)]
    change: Change,
    fail_above: Option<f64>,
    tripped: bool,
    profiles: BTreeMap<&'a str, serde_json::Value>,
    notes: &'a [String],
    total: Change,
    cgroups: &'a [CgroupChange],
    percentiles: &'a [PercentileChange],
    functions: &'a [FunctionChange],
}

fn json(diff: &Diff<'_>, out: &mut dyn Write) -> Result<()> {
    let describe = |profile: &Profile| {
        let Profile { start_ns, duration_ns, samples, target, .. } = profile;
        serde_json::json!({
            "start_ns": start_ns,
            "duration_ns": duration_ns,
            "covered": profile.covered(),
            "exit_status": target.exit_status,
            "samples": samples,
            "shares": profile.quality(),
        })
    };
    let document = Document {
        version: VERSION,
        value: &diff.key,
        unit: &diff.unit,
        per: text::per(diff),
        confidence: 1.0 - RISK,
        subject: text::subject(diff),
        change: diff.subject,
        fail_above: diff.question.fail_above,
        tripped: diff.trips(),
        profiles: ["base", "new"].into_iter().zip(diff.profiles.map(describe)).collect(),
        notes: &diff.notes,
        total: diff.total,
        cgroups: &diff.cgroups,
        percentiles: &diff.percentiles,
        functions: &diff.functions,
    };
    // Convert to an `io::Error` so that the caller can recognise a closed pipe and end quietly.
    serde_json::to_writer_pretty(&mut *out, &document).map_err(std::io::Error::from)?;
    Ok(writeln!(out)?)
}

fn page(diff: &Diff<'_>, out: &mut dyn Write) -> Result<()> {
    let [base, new] = identity::lasting(diff.profiles.map(Profile::folding_idle).map(Cow::into_owned));
    let measure = new.measure(Some(&diff.key)).or(new.measure(None)).unwrap_or(Measure::Samples);
    let comparison = Comparison { base: &base, scale: diff.factors[0] / diff.factors[1] };
    let verdicts = [text::verdict(diff)].into_iter().chain(gate(diff)).collect();
    page::Data::new(&new, measure, Some(comparison)).with_verdicts(verdicts, &diff.notes, diff.profiles[1]).write(out)
}

/// Both values of each folded stack, with the base's scaled to the time or work of the new profile.
fn stacks(diff: &Diff<'_>) -> Result<BTreeMap<String, [u64; 2]>> {
    let mut both: BTreeMap<String, [u64; 2]> = BTreeMap::new();
    for (side, profile) in diff.profiles.iter().enumerate() {
        let Some(measure) = profile.measure(Some(&diff.key)) else { continue };
        let scale = diff.factors[side] / diff.factors[1];
        for (stack, value) in folded::stacks_renamed(profile, By::Function, measure, identity::function)? {
            add(&mut both.entry(stack).or_default()[side], (value as f64 * scale).round() as u64);
        }
    }
    Ok(both)
}

fn flame_graph(diff: &Diff<'_>, out: &mut dyn Write) -> Result<()> {
    let changed = diff.functions.iter().filter(|function| function.own.verdict != Verdict::NoDetectableChange);
    let changed: foldhash::HashSet<_> = changed.map(|function| folded::frame_text(&function.name)).collect();
    let is_latency = diff.profiles[1].is_latency();
    // inferno colours a frame by the difference between its two values, and nearly every stack differs a little by
    // chance. So a stack keeps its base value only if its function changed detectably. The others get the new value
    // twice, which leaves them uncoloured.
    let coloured = |(stack, [base, new]): (String, [u64; 2])| {
        let own = owner(is_latency, stack.rsplit(';'), |name| name);
        let before = if own.is_some_and(|own| changed.contains(own)) { base } else { new };
        (new > 0).then_some((stack, Some(before), new))
    };
    let heading = svg::Heading {
        title: text::verdict(diff),
        subtitle: "Widths are of the new profile. Red grew and blue shrank by more than sampling error.".into(),
        unit: if diff.unit == "count" { &diff.key } else { &diff.unit },
        why_empty: "the new profile has none with this value",
    };
    svg::draw(&heading, stacks(diff)?.into_iter().filter_map(coloured).collect(), out)
}
