//! Two profiles compared: what changed by more than sampling error can explain.
//!
//! The total and the gate are each one question. A table asks many, and among hundreds of functions a few would pass
//! any single test by chance, so a table's intervals are widened to hold for all its rows together.

pub mod identity;
mod interval;
mod side;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use super::{Column, Histogram, Kind, Profile, Status, rest};
pub use interval::{Change, RISK, Verdict};
use interval::{Estimate, deviations};
use side::Side;
pub use side::owner;

const PERCENTILES: [f64; 4] = [50.0, 90.0, 99.0, 99.9];
/// A row with fewer samples than this, over both sides, can hardly show a change. Such rows are not counted as
/// comparisons in the Bonferroni correction, which would only widen the intervals of the others.
const TESTABLE_SAMPLES: f64 = 7.0;
const SIDES: [&str; 2] = ["the base profile", "the new profile"];

/// What sums are divided by.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Per {
    #[default]
    Capture,
    Second,
    /// The units of work done in each profile.
    Work([f64; 2]),
}

/// The figure that gets the verdict.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Subject {
    #[default]
    Total,
    /// With its callees.
    Function(String),
    /// From 0 to 100, over all cgroups.
    Percentile(f64),
}

#[derive(Clone, Debug, Default)]
pub struct Question {
    /// The key of a column or source; by default the base profile's first.
    pub value: Option<String>,
    pub per: Per,
    pub subject: Subject,
    /// The gate trips if the subject surely rose by more than this percentage.
    pub fail_above: Option<f64>,
}

pub struct Diff<'a> {
    /// Base, then new.
    pub profiles: [&'a Profile; 2],
    pub question: &'a Question,
    pub key: String,
    pub unit: String,
    /// What each profile's sums were multiplied by.
    pub factors: [f64; 2],
    pub subject: Change,
    pub total: Change,
    /// This and `functions` are sorted alike: first the rows with a detectable change, by the size of the change, and
    /// then the others, by their value. Of a level, what grew comes first.
    pub cgroups: Vec<CgroupChange>,
    pub functions: Vec<FunctionChange>,
    pub percentiles: Vec<PercentileChange>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct CgroupChange {
    pub name: String,
    #[serde(flatten)]
    pub change: Change,
}

#[derive(Serialize)]
pub struct FunctionChange {
    pub name: String,
    #[serde(rename = "self")]
    pub own: Change,
    pub total: Change,
}

#[derive(Serialize)]
pub struct PercentileChange {
    pub source: String,
    pub cgroup: String,
    pub percentile: f64,
    pub unit: String,
    #[serde(flatten)]
    pub change: Change,
}

impl<'a> Diff<'a> {
    pub fn new(profiles: [&'a Profile; 2], question: &'a Question) -> Result<Self> {
        let (key, unit) = common_value(profiles, question.value.as_deref())?;
        let is_level = is_level(profiles[0], &key);
        ensure!(
            !is_level || question.per != Per::Second,
            "`{key}` is held at one moment, so it has no value per second"
        );
        let prominence = if is_level { growth } else { prominence };
        let factors = factors(profiles, question.per)?;
        // Two captures of one cgroup each are of the same thing, whatever it was called.
        let only = |profile: &'a Profile| profile.cgroups.keys().next().filter(|_| profile.cgroups.len() == 1);
        let one_cgroup = only(profiles[0]).and(only(profiles[1])).map(|path| identity::cgroup(profiles[1], path));
        let sides = [0, 1].map(|side| Side::of(profiles[side], &key, factors[side], one_cgroup.as_deref()));
        let weights = sides.each_ref().map(|side| side.total.weight());
        let usual = [0, 1].map(|side| weights[side].or(weights[1 - side]).unwrap_or(1.0));

        let total = Change::of_sums(sides.each_ref().map(|side| side.total), usual, deviations(1));
        let subject = match &question.subject {
            Subject::Total => total,
            Subject::Function(name) => Change::of_sums(function(&sides, name)?, usual, deviations(1)),
            Subject::Percentile(percentile) => {
                let [base, new] = sides.each_ref().map(|side| side.histogram(&key));
                ensure!(
                    base.count > 0 && new.count > 0,
                    "`{key}` has no histogram in both profiles, so no percentiles"
                );
                Change::of_quantiles([&base, &new], percentile / 100.0, deviations(1))
            }
        };

        let pairs = paired(sides.each_ref().map(|side| &side.cgroups));
        let z = deviations(pairs.iter().filter(|(_, pair)| is_testable(*pair)).count());
        let cgroup = |(name, pair)| CgroupChange { name, change: Change::of_sums(pair, usual, z) };
        let mut cgroups: Vec<_> =
            pairs.into_iter().map(cgroup).filter(|c| c.change.base + c.change.new > 0.0).collect();
        cgroups.sort_by(|a, b| prominence(&b.change, &a.change));

        let pairs = paired(sides.each_ref().map(|side| &side.functions));
        let z =
            [0, 1].map(|part| deviations(pairs.iter().filter(|(_, [a, b])| is_testable([a[part], b[part]])).count()));
        let function = |(name, [base, new]): (String, [[Estimate; 2]; 2])| {
            let [own, total] = [0, 1].map(|part| Change::of_sums([base[part], new[part]], usual, z[part]));
            FunctionChange { name, own, total }
        };
        let mut functions: Vec<_> = pairs.into_iter().map(function).collect();
        functions.sort_by(|a, b| prominence(&b.own, &a.own));

        let notes = notes(profiles, &sides, question, &key, &subject);
        let percentiles = percentiles(&sides);
        Ok(Self { profiles, question, key, unit, factors, subject, total, cgroups, functions, percentiles, notes })
    }

    /// Whether the subject surely rose by more than `--fail-above`, or the command has begun to fail.
    pub fn trips(&self) -> bool {
        let is_worse = |limit| self.subject.low_percent > limit || new_failure(self.profiles).is_some();
        self.question.fail_above.is_some_and(is_worse)
    }
}

/// The exit status of the new profile's command, if that failed and the base's did not. A command that crashes early
/// uses less CPU time, and must not pass the gate as faster.
pub fn new_failure([base, new]: [&Profile; 2]) -> Option<u8> {
    new.target.exit_status.filter(|_| new.target.has_failed() && !base.target.has_failed())
}

/// The key and unit of each value that `profile` counted, the default first.
fn values(profile: &Profile) -> Vec<(&str, &str)> {
    let columns = profile.columns.iter().map(|column| (&*column.key, &*column.unit));
    let sources = profile.cgroups.values().flat_map(|cgroup| cgroup.sources()).map(|(key, h)| (key, &*h.unit));
    let samples = (!profile.stacks.is_empty()).then_some(("samples", "count"));
    let all: indexmap::IndexSet<_> = columns.chain(sources).chain(samples).collect();
    all.into_iter().filter(|(key, _)| profile.status(key) == Status::Counted).collect()
}

fn common_value(profiles: [&Profile; 2], wanted: Option<&str>) -> Result<(String, String)> {
    for (profile, side) in profiles.iter().zip(SIDES) {
        // A gate must not pass because nothing was measured.
        let counted = profile.stacks.is_empty() && profile.events.iter().any(|event| event.total > 0);
        if let Some(reason) = profile.why_empty().filter(|_| !counted) {
            bail!("{side} has no samples: {reason}");
        }
    }
    let offered = profiles.map(values);
    let wanted = wanted.map(str::trim).or(offered[0].first().map(|&(key, _)| key)).unwrap_or_default();
    let [base, new] = [0, 1].map(|side| {
        let keys = || offered[side].iter().map(|&(key, _)| key).collect::<Vec<_>>().join(", ");
        let found = offered[side].iter().find(|(key, _)| key.eq_ignore_ascii_case(wanted));
        found.with_context(|| format!("{} did not count `{wanted}`; choose a --value from {}", SIDES[side], keys()))
    });
    let (&(key, unit), &(_, other)) = (base?, new?);
    ensure!(unit == other, "`{key}` is in {unit} in the base profile and in {other} in the new one");
    Ok((key.into(), unit.into()))
}

fn factors(profiles: [&Profile; 2], per: Per) -> Result<[f64; 2]> {
    Ok(match per {
        Per::Capture => [1.0; 2],
        Per::Work(work) => work.map(f64::recip),
        Per::Second => {
            for (profile, side) in profiles.iter().zip(SIDES) {
                ensure!(profile.duration_ns > 0, "{side} records no duration; give both in seconds with --work");
            }
            profiles.map(|profile| 1e9 / profile.duration_ns as f64)
        }
    })
}

/// The value of the function `name` with its callees.
fn function(sides: &[Side; 2], name: &str) -> Result<[Estimate; 2]> {
    let name = identity::function(name.trim());
    let found = sides.each_ref().map(|side| side.functions.get(&name).map(|&[_, total]| total));
    if found == [None, None] {
        let distance = |known: &&String| (!known.contains(&name), strsim::levenshtein(known, &name));
        let nearest = sides.iter().flat_map(|side| side.functions.keys()).min_by_key(distance);
        let hint = nearest.map(|nearest| format!("; the nearest is `{nearest}`")).unwrap_or_default();
        bail!("neither profile has a function `{name}`{hint}");
    }
    Ok(found.map(Option::unwrap_or_default))
}

fn paired<T: Clone + Default>(sides: [&BTreeMap<String, T>; 2]) -> Vec<(String, [T; 2])> {
    let names: BTreeSet<_> = sides.iter().flat_map(|side| side.keys()).collect();
    names
        .into_iter()
        .map(|name| (name.clone(), sides.map(|side| side.get(name).cloned().unwrap_or_default())))
        .collect()
}

fn is_testable([base, new]: [Estimate; 2]) -> bool {
    base.samples() + new.samples() >= TESTABLE_SAMPLES
}

fn prominence(a: &Change, b: &Change) -> std::cmp::Ordering {
    let [a, b] = [a, b].map(|change| match change.verdict {
        Verdict::NoDetectableChange => (false, change.base.max(change.new)),
        Verdict::Increase | Verdict::Decrease => (true, (change.new - change.base).abs()),
    });
    a.0.cmp(&b.0).then(a.1.total_cmp(&b.1))
}

fn is_level(profile: &Profile, key: &str) -> bool {
    profile.columns.iter().any(|column| column.key == key && column.kind != Kind::Sum)
}

/// Like [`prominence`], but whatever grew comes before whatever shrank.
fn growth(a: &Change, b: &Change) -> std::cmp::Ordering {
    (a.verdict == Verdict::Increase).cmp(&(b.verdict == Verdict::Increase)).then(prominence(a, b))
}

/// The percentiles of each histogram that both sides have; those with a detectable change first.
fn percentiles(sides: &[Side; 2]) -> Vec<PercentileChange> {
    let mut pairs: Vec<(String, String, [Histogram; 2])> = Vec::new();
    for (source, [base, new]) in paired(sides.each_ref().map(|side| &side.histograms)) {
        let comparable = |[base, new]: &[Histogram; 2]| base.count > 0 && new.count > 0 && base.unit == new.unit;
        let both = paired([&base, &new]).into_iter().filter(|(_, pair)| comparable(pair));
        pairs.extend(both.map(|(cgroup, pair)| (source.clone(), cgroup, pair)));
    }
    let z = deviations(pairs.len() * PERCENTILES.len());
    let changes = |(source, cgroup, [base, new]): (String, String, [Histogram; 2])| {
        PERCENTILES.map(|percentile| {
            let change = Change::of_quantiles([&base, &new], percentile / 100.0, z);
            PercentileChange {
                source: source.clone(),
                cgroup: cgroup.clone(),
                percentile,
                unit: base.unit.clone(),
                change,
            }
        })
    };
    let mut all: Vec<_> = pairs.into_iter().map(changes).collect();
    all.sort_by_key(|changes| changes.iter().all(|row| row.change.verdict == Verdict::NoDetectableChange));
    all.into_iter().flatten().collect()
}

fn notes(profiles: [&Profile; 2], sides: &[Side; 2], question: &Question, key: &str, subject: &Change) -> Vec<String> {
    let mut notes = Vec::new();
    let [shorter, longer] = [u64::min, u64::max].map(|pick| pick(profiles[0].duration_ns, profiles[1].duration_ns));
    // A command that ran to its end did a fixed job, so that it took longer is the very change to look for.
    let is_fixed_job = profiles.iter().all(|profile| profile.target.exit_status.is_some());
    let is_per_time = question.per == Per::Second && !matches!(question.subject, Subject::Percentile(_));
    if shorter > 0 && longer - shorter > shorter / 10 && !is_level(profiles[0], key) {
        if is_fixed_job && is_per_time {
            notes.push(
                "the command ran to its end both times, so --per-second hides how long it took; leave it out".into(),
            );
        } else if !is_fixed_job && question.per == Per::Capture {
            notes.push(
                "the captures differ in length; unless both did the same work, use --per-second or --work".into(),
            );
        }
    }
    if matches!(question.subject, Subject::Percentile(_)) && subject.low_percent <= -100.0 {
        notes.push("too few values lie beyond that percentile to show any increase; capture for longer".into());
    }
    if profiles
        .iter()
        .flat_map(|profile| &profile.columns)
        .any(|column| column.key == key && column.estimate && !column.is_memory())
    {
        let how = if key == Column::WALL {
            "gets some of its stacks from samples"
        } else {
            "was read at another event's samples"
        };
        notes.push(format!("{key} {how}, so by function it is an estimate"));
    }
    let [base, new] = sides.each_ref().map(|side| side.total.value);
    if is_level(profiles[0], key) && base > 0.0 && base == new {
        notes.push(format!("{key} is kept once for each file, so two windows that end in one file have the same"));
    }
    let [base, new] = sides.each_ref().map(|side| side.functions.get(rest::BEFORE).map_or(0.0, |[own, _]| own.value));
    if new - base > sides[1].total.value / 20.0 {
        notes.push(format!(
            "{} grew, since the captures began at different times; two windows of one `serve --memory` show all growth by stack",
            rest::BEFORE
        ));
    }
    for ((profile, side), name) in profiles.iter().zip(sides).zip(["base", "new"]) {
        if let Some(status) = profile.target.exit_status.filter(|_| profile.target.has_failed()) {
            notes
                .push(format!("{name}: the command failed with status {status}, so it may not have done all its work"));
        }
        if profile.columns.iter().any(|column| column.key == key && column.min_weight > 0) {
            notes.push(format!("{name}: only its heavier samples have stacks, so functions show only part of {key}"));
        }
        if side.total.value > 0.0 && side.total.variance == 0.0 {
            notes.push(format!("{name}: {key} comes with no sample counts, so it is taken as exact"));
        }
        notes.extend(profile.notes.iter().map(|note| format!("{name}: {note}")));
    }
    notes
}

#[cfg(test)]
mod tests;
