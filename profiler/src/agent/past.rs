//! What the page asks about: a window of the past, from the agent's files and from what it has not yet saved.

use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use hyper::StatusCode;

use super::query::PageQuery;
use super::recent::Snapshot;
use super::routes::{Refusal, failure};
use crate::clock_time::range;
use crate::history::{ChartSum, Files, Overlaps, part_in};
use crate::profile::time::{Chart, Window};
use crate::profile::{BoundedSum, Frames, Measure, Profile, sum};
use crate::units::amount;
use crate::views::page::{self, Comparison, Data};

/// The longest window whose stacks are served, and the most that its files may hold.
pub const LONGEST_WINDOW: Duration = Duration::from_hours(1);
const MOST_FILE_BYTES: u64 = 128 << 20;
pub const LONGEST_CHART: Duration = Duration::from_hours(31 * 24);
const CHART_SLICES: usize = 900;
/// For how long files are read for one chart.
const CHART_TIME: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Past {
    pub directory: Option<PathBuf>,
    /// For the stacks of one window.
    pub stack_bytes: usize,
}

/// As a page shows it.
fn for_page(profile: &Profile, idle: bool) -> Cow<'_, Profile> {
    let shown = profile.showing(Frames::App);
    let folded = if idle {
        None
    } else if let Cow::Owned(folded) = shown.folding_idle() {
        Some(folded)
    } else {
        None
    };
    folded.map_or(shown, Cow::Owned)
}

/// The sum of the pieces of the last minute.
fn last_minute(snapshot: &Snapshot) -> Arc<Profile> {
    // A piece that is as large as the limits allow is alone, and a copy of it would be the agent's peak of memory.
    if let [only] = &snapshot.pieces[..] {
        return only.profile.clone();
    }
    let mut profile = Profile::default();
    snapshot.pieces.iter().for_each(|piece| profile.merge(&piece.profile));
    Arc::new(profile)
}

impl Past {
    fn files(&self, window: Window) -> Result<Files, Refusal> {
        Files::of_agent(self.directory.as_deref(), window).map_err(failure)
    }

    /// Those of `files` that have some of their window, unless they hold too much.
    fn within_limit(files: Files) -> Result<Files, Refusal> {
        let files = files.narrowed();
        let bytes = sum(files.found.iter().filter_map(|file| Some(file.path.metadata().ok()?.len())));
        if bytes > MOST_FILE_BYTES {
            let [bytes, limit] = [bytes, MOST_FILE_BYTES].map(|bytes| amount(bytes, "bytes"));
            let reason = format!(
                "the files of that window hold {bytes}, and the limit is {limit}; choose a shorter one, or use `profiler report`"
            );
            return Err((StatusCode::BAD_REQUEST, reason));
        }
        Ok(files)
    }

    fn window(&self, window: Window, snapshot: &Snapshot) -> Result<Profile, Refusal> {
        let files = self.files(window)?;
        let (unsaved, files) = (unsaved(&files, snapshot), Self::within_limit(files)?);
        let (mut all, mut overlaps, mut count) = (BoundedSum::default(), Overlaps::default(), 0);
        let (mut notes, mut add) = (Vec::new(), |mut part: Profile| {
            overlaps.add_profile(&part);
            part.forget_slices();
            all.add(&part, self.stack_bytes);
            count += 1;
        });
        for file in &files.found {
            match file.read(window) {
                Ok(part) => part.into_iter().for_each(&mut add),
                Err(error) => notes.extend(notes.is_empty().then(|| format!("some time is left out: {error:#}"))),
            }
        }
        unsaved.into_iter().filter_map(|piece| part_in(piece.clone(), window)).for_each(add);
        if count == 0 {
            let asked = range(window.since.unwrap_or(0), window.until.unwrap_or_else(crate::clock_time::now_ns));
            let hint = if self.directory.is_some() {
                ""
            } else {
                "; without --output-dir the agent keeps only its last minute"
            };
            return Err((
                StatusCode::NOT_FOUND,
                notes.pop().unwrap_or(format!("nothing was recorded from {asked}{hint}")),
            ));
        }
        let mut profile = all.finish();
        // As in `report`, a time that was recorded twice counts once.
        profile.duration_ns = sum(profile.covered().iter().map(|span| span.length_ns()));
        notes.into_iter().chain(overlaps.note()).for_each(|note| profile.note(note));
        Ok(profile)
    }

    /// The page's figures for the windows of `query`. With no window, they are those of the last minute.
    pub fn data(&self, query: &PageQuery, snapshot: &Snapshot) -> Result<Data, Refusal> {
        let base = query.base.map(|window| self.window(window, snapshot)).transpose()?;
        let chosen = query.window.map(|window| self.window(window, snapshot).map(Arc::new)).transpose()?;
        let profile = chosen.unwrap_or_else(|| last_minute(snapshot));
        let (mut shown, base) = (for_page(&profile, query.idle), base.as_ref().map(|base| for_page(base, query.idle)));
        if page::has_too_many_slices(&shown) {
            shown.to_mut().coarsen_to(page::RESOLUTION);
        }
        let comparison = base
            .as_deref()
            .map(|base| Comparison { base, scale: shown.duration_ns as f64 / base.duration_ns.max(1) as f64 });
        let mut data = Data::new(&shown, shown.measure(None).unwrap_or(Measure::Samples), comparison);
        data.agent = Some(page::Agent {
            most_window_ms: LONGEST_WINDOW.as_millis() as u64,
            has_files: self.directory.is_some(),
        });
        Ok(data)
    }

    pub fn chart(&self, window: Window, snapshot: &Snapshot) -> Result<page::Chart, Refusal> {
        let files = self.files(window)?;
        let mut all = ChartSum::new(CHART_SLICES);
        let notes = files.add_charts(&mut all, Instant::now() + CHART_TIME);
        for piece in unsaved(&files, snapshot) {
            let mut sliced = Cow::Borrowed(piece);
            if !piece.has_slices() {
                sliced.to_mut().ensure_slices();
            }
            let mut chart = Chart::of(&sliced);
            chart.cut(window);
            all.add(chart);
        }
        let (all, overlap) = all.finish();
        let mut chart = page::Chart::new(&all);
        chart.notes = notes.into_iter().chain(overlap).collect();
        Ok(chart)
    }
}

/// The pieces in memory that may have some of the window of `files`, and are in none of those.
fn unsaved<'a>(files: &Files, snapshot: &'a Snapshot) -> Vec<&'a Profile> {
    let is_saved =
        |start_ns: &u64| files.found.iter().rev().any(|file| file.named_start_ms() == Some(start_ns / 1_000_000));
    let pieces = snapshot.longest().filter(move |piece| !piece.interval.get().is_some_and(is_saved));
    pieces
        .map(|piece| &*piece.profile)
        .filter(|piece| !piece.has_slices() || piece.timeline.has_any_in(files.window))
        .collect()
}
