//! A window of time out of saved profiles: their sum, or only their chart.
//!
//! The work follows the window and not the folder. Most files are ruled out by their names, and the others by their first bytes.

mod files;
mod overlaps;
mod sum;

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

pub use files::{Files, file_name, named_start_ms};
pub use overlaps::Overlaps;
use sum::Sum;

use crate::formats::load;
use crate::profile::Profile;
use crate::profile::time::{Chart, Resolution, Window};

/// A file that may have some of a window.
pub struct File {
    pub path: PathBuf,
    /// It was found in a folder, from which `serve` removes its oldest files as it goes.
    may_vanish: bool,
    /// Another of the agent's files began after it and before the window. So if it is damaged, that is no loss to the window.
    is_likely_earlier: bool,
}

impl File {
    /// What it has of `window`, if anything.
    pub fn read(&self, window: Window) -> Result<Option<Profile>> {
        if window.is_set() && self.is_outside(window) {
            return Ok(None);
        }
        let profile = match load::read(&self.path) {
            Err(_) if self.may_vanish && !self.path.exists() => return Ok(None),
            read => read?,
        };
        ensure!(
            profile.start_ns > 0 || !window.is_set(),
            "{} records no time for --since or --until",
            self.path.display()
        );
        Ok(part_in(profile, window))
    }

    fn is_outside(&self, window: Window) -> bool {
        let timeline = head(&self.path, false).timeline;
        if timeline.is_empty() { self.is_likely_earlier } else { !timeline.has_any_in(window) }
    }

    /// The same without stacks. A file that does not begin with its chart is read whole.
    fn chart(&self, window: Window) -> Result<Option<Chart>> {
        if let Some(mut chart) = head(&self.path, true).chart {
            chart.cut(window);
            return Ok(Some(chart).filter(|chart| !chart.timeline.is_empty()));
        }
        let Some(mut profile) = self.read(window)? else { return Ok(None) };
        profile.ensure_slices();
        ensure!(profile.has_slices(), "{} records no time", self.path.display());
        Ok(Some(Chart::of(&profile)))
    }
}

/// A pipe can be read only once.
fn head(path: &Path, wants_chart: bool) -> load::Head {
    if path.is_file() { load::head(path, wants_chart) } else { load::Head::default() }
}

/// What `profile` has of `window`, if anything.
pub fn part_in(mut profile: Profile, window: Window) -> Option<Profile> {
    if window.is_set() {
        profile.ensure_slices();
        profile.timeline.has_any_in(window).then(|| profile.cut(window))?;
    }
    Some(profile)
}

/// A chart that is put together from many, and keeps within a number of slices.
pub struct ChartSum {
    chart: Chart,
    most_slices: usize,
    overlaps: Overlaps,
}

impl ChartSum {
    pub fn new(most_slices: usize) -> Self {
        Self { chart: Chart::default(), most_slices, overlaps: Overlaps::default() }
    }

    pub fn add(&mut self, chart: Chart) {
        self.overlaps.add_chart(&chart);
        self.chart.merge(chart);
        self.chart.coarsen(self.chart.timeline.slice_for(self.most_slices));
    }

    /// The chart, and a note if some time is in it twice.
    pub fn finish(self) -> (Chart, Option<String>) {
        (self.chart, self.overlaps.note())
    }
}

impl Files {
    /// The sum of what the files have of the window. It keeps its slices if a resolution is given.
    pub fn sum(&self, resolution: Option<Resolution>) -> Result<Profile> {
        let mut sum = Sum::new(resolution);
        for file in &self.found {
            if let Some(profile) = file.read(self.window)? {
                sum.add(profile).with_context(|| format!("cannot add {} to the others", file.path.display()))?;
            }
        }
        sum.finish().with_context(|| self.why_nothing())
    }

    pub fn chart(&self, most_slices: usize) -> Result<(Chart, Option<String>)> {
        let mut sum = ChartSum::new(most_slices);
        for file in &self.found {
            file.chart(self.window)?.into_iter().for_each(|chart| sum.add(chart));
        }
        Some(sum.finish()).filter(|(chart, _)| !chart.timeline.is_empty()).with_context(|| self.why_nothing())
    }

    /// Adds to `sum` as many charts as can be read by the `deadline`, the newest first. Gives notes on what is left out.
    pub fn add_charts(&self, sum: &mut ChartSum, deadline: Instant) -> Vec<String> {
        let mut notes = Vec::new();
        for file in self.found.iter().rev() {
            if Instant::now() > deadline {
                notes.push("older files could not be read in time, and are left out; choose a shorter range".into());
                break;
            }
            match file.chart(self.window) {
                Ok(chart) => chart.into_iter().for_each(|chart| sum.add(chart)),
                Err(error) => notes.extend(notes.is_empty().then(|| format!("some time is left out: {error:#}"))),
            }
        }
        notes
    }
}
