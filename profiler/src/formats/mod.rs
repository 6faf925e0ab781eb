//! A profile in each of its formats, one file a format. Every output reads a [`Profile`] and nothing else, but for the
//! compiler's, which needs more of a program's DWARF than a profile keeps.

pub mod file;
mod firefox;
pub mod folded;
mod json;
mod llvm_sample;
pub mod load;
mod perf_data;
pub mod pprof;
pub mod protobuf;
mod speedscope;
pub mod svg;
#[cfg(test)]
pub mod tests;
mod threads;

use std::borrow::Cow;
use std::io::Write;

use anyhow::Result;
use clap::ValueEnum;

use crate::profile::{Frames, Profile};
use crate::views::{By, View, page, table};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// A summary to read
    Table,
    /// Everything, for scripts
    Json,
    /// One line a stack, for flame graph tools
    Folded,
    /// The saved form: everything, and valid for pprof
    Pprof,
    /// A flame graph
    Svg,
    /// One page with a flame graph, tables and histograms
    Html,
    /// For the Firefox Profiler, with threads and time
    Firefox,
    /// For speedscope
    Speedscope,
    /// For clang's -fprofile-sample-use
    LlvmSample,
}

/// Writes `profile` to `out`, in many small writes.
pub fn render(profile: &Profile, format: Format, view: &View, out: &mut dyn Write) -> Result<()> {
    let is_for_people = matches!(format, Format::Table | Format::Html | Format::Svg);
    let mut shown = profile.showing(view.frames.unwrap_or(if is_for_people { Frames::App } else { Frames::All }));
    // Whoever asks for one function wants to see it, also in an idle thread.
    if let Some(function) = &view.callers {
        if format == Format::Table {
            return table::write_callers(&shown, function, view, out);
        }
        shown.to_mut().retain_through(function);
    }
    let folds = is_for_people && !view.idle && view.callers.is_none();
    let mut profile = if folds { shown.folding_idle() } else { Cow::Borrowed(&*shown) };
    if view.by == By::Line && !matches!(format, Format::Json | Format::Pprof | Format::LlvmSample) {
        profile.to_mut().split_by_line();
    }
    if view.by == By::Time && format != Format::Pprof {
        table::by_time::prepare(profile.to_mut(), view)?;
    }
    if format == Format::Html && page::has_too_many_slices(&profile) {
        profile.to_mut().coarsen_to(page::RESOLUTION);
    }
    let profile = &*profile;
    match format {
        Format::Table => table::write(profile, view, out),
        Format::Json => json::write(profile, view.by == By::Time, out),
        Format::Folded => folded::write(profile, view, out),
        Format::Pprof => pprof::write(profile, out),
        Format::Html => page::write(profile, view, out),
        Format::Firefox => firefox::write(profile, view, out),
        Format::Speedscope => speedscope::write(profile, view, out),
        Format::LlvmSample => llvm_sample::write(profile, view, out),
        Format::Svg => svg::write(profile, view, out),
    }
}
