//! The flags that `report` and `annotate` share: which saved profiles to read, and which of their stacks to keep.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use super::{saved, values};
use crate::history::Files;
use crate::naming::{Detail, name_later};
use crate::profile::time::{Chart, Resolution};
use crate::profile::{Measure, Profile, Selection};
use crate::text::printable;
use crate::units::{Quantity, amount, share};
use crate::usage::Usage;
use crate::views::View;

#[derive(clap::Args)]
pub struct InputArgs {
    /// Saved profiles, other tools' pprof or folded files, or directories of them; perf.data files; `-` is stdin
    #[arg(value_name = "FILE", default_value = "profile.pb.gz")]
    files: Vec<PathBuf>,

    /// The event or source to rank and size by, or `samples` [default: the first]
    #[arg(long, value_name = "NAME")]
    pub value: Option<String>,

    /// Only this cgroup or container, with its descendants
    #[arg(short = 'G', long, visible_alias = "container", value_name = "PATH")]
    cgroup: Option<String>,

    /// Only these processes
    #[arg(short, long, value_name = "LIST")]
    pid: Vec<String>,

    /// Only threads whose name matches
    #[arg(long, value_name = "REGEX", value_parser = values::name)]
    comm: Option<String>,

    /// Only stacks with a function, source file or binary that matches, as in pprof
    #[arg(long, value_name = "REGEX", value_parser = values::name)]
    focus: Option<String>,

    /// No stacks with a function, source file or binary that matches
    #[arg(long, value_name = "REGEX", value_parser = values::name)]
    ignore: Option<String>,

    /// Only the stacks of samples at least this heavy, such as 10ms, 4KiB or 300; rounded down to a power of two
    #[arg(long, value_name = "VALUE")]
    min_weight: Option<Quantity>,

    /// Name frames by build id from the debug files or unstripped binaries in DIR. Repeat for several
    #[arg(long, value_name = "DIR")]
    pub debug_dir: Vec<PathBuf>,

    #[command(flatten)]
    window: saved::WindowArgs,
}

impl InputArgs {
    /// The chart of the files, if they are so many that it is worth doing without their stacks, and no flag needs those. It may come with a note.
    pub fn chart_alone(&self, most_slices: usize) -> Result<Option<(Chart, Option<String>)>> {
        /// A quarter of an hour of the agent's intervals, with one more at each end.
        const MOST_READ_WHOLE: usize = 62;
        let by_text = [&self.focus, &self.ignore, &self.comm].iter().any(|flag| flag.is_some());
        if by_text || !self.pid.is_empty() || self.min_weight.is_some() {
            return Ok(None);
        }
        let files = Files::find(&self.files, self.window.window()?)?.narrowed();
        if files.found.len() <= MOST_READ_WHOLE {
            return Ok(None);
        }
        let (mut chart, note) = files.chart(most_slices)?;
        if let Some(wanted) = &self.cgroup {
            chart.retain_cgroups(&saved::find(&chart.cgroups(), wanted, files.window)?);
        }
        Ok(Some((chart, note)))
    }

    /// The sum of the files, narrowed. Frames that lack `detail` are looked up in the debug directories. It has slices if
    /// their `resolution` is given.
    pub fn read(&self, detail: Detail, resolution: Option<Resolution>) -> Result<Profile> {
        let (focus, ignore, comm) = (self.focus.clone(), self.ignore.clone(), self.comm.clone());
        let selection = Selection { focus, ignore, comm, pids: values::pids(&self.pid)? };
        for dir in &self.debug_dir {
            dir.read_dir().with_context(|| format!("cannot read --debug-dir {}", dir.display()))?;
        }
        let window = self.window.window()?;
        let mut profile = Files::find(&self.files, window)?.sum(resolution)?;
        if let Some(cgroup) = &self.cgroup {
            saved::narrow(&mut profile, cgroup, window)?;
        }
        if !self.debug_dir.is_empty() {
            name_later(&mut profile, &self.debug_dir, detail);
        }
        let usage = |error: anyhow::Error| Usage(error.to_string());
        // A latency source without stacks has a history, but no column.
        let has_history = |key: &&String| {
            resolution.is_some() && profile.cgroups.values().any(|it| it.histograms.contains_key(key.trim()))
        };
        let is_only_history =
            self.value.as_ref().filter(has_history).is_some_and(|key| profile.measure(Some(key)).is_none());
        let view = View { value: self.value.clone().filter(|_| !is_only_history), ..View::default() };
        let measure = view.measure(&profile).map_err(usage)?;
        if let Some(least) = self.min_weight {
            keep_heavy(&mut profile, measure, least)?;
        }
        let absent = selection.pids.iter().filter(|&&pid| profile.stacks.keys().all(|stack| stack.pid != pid));
        for pid in Vec::from_iter(absent) {
            profile.note(format!(
                "process {pid} has none of these stacks; --by process lists those that have, by their PIDs on the host"
            ));
        }
        let had_stacks = !profile.stacks.is_empty();
        profile.select(&selection, measure).map_err(usage)?;
        if had_stacks && profile.stacks.is_empty() {
            // Folded stacks have no place for a note. The output matters more than this does.
            let _ = writeln!(io::stderr(), "note: {}", printable(profile.why_empty().unwrap_or_default()));
        }
        Ok(profile)
    }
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
    let before = weight.total(profile);
    let applied = profile.retain_heavy(least.value);
    let rounded = match applied == least.value {
        true => " up".into(),
        false => format!(" up ({} rounded down to a power of two)", amount(least.value, &unit)),
    };
    let kept = share(weight.total(profile), before);
    profile.note(format!("only stacks from {}{rounded}: {kept} of {key}", amount(applied, &unit)));
    Ok(())
}
