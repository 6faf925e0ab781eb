//! One HTML page that needs nothing else: its style, script and data are all inside.
//!
//! Names reach the page only as JSON, and the script puts them only into text nodes and onto a canvas.

mod data;
mod slices;
mod stacks;

use std::io::{self, Write};

use anyhow::Result;
use serde::Serialize;

use super::View;
use crate::profile::Profile;
use crate::profile::time::Resolution;
pub use data::{Agent, Comparison, Data};
pub use slices::Chart;

/// About a slice for each pixel of the chart.
pub const RESOLUTION: Resolution = Resolution { most_slices: 1500, most_cells: 2_000_000 };

/// The script's modules, each after those that it imports.
const MODULES: &[&str] = &[
    include_str!("format.js"),
    include_str!("dom.js"),
    include_str!("tree.js"),
    include_str!("window.js"),
    include_str!("source.js"),
    include_str!("table.js"),
    include_str!("colours.js"),
    include_str!("change.js"),
    include_str!("plot.js"),
    include_str!("timeline.js"),
    include_str!("header.js"),
    include_str!("controls.js"),
    include_str!("address.js"),
    include_str!("flame.js"),
    include_str!("histograms.js"),
    include_str!("rankings.js"),
    include_str!("live.js"),
    include_str!("main.js"),
];

/// JSON with every `<` escaped, so that nothing in it can end its script element.
struct InScript;

impl serde_json::ser::Formatter for InScript {
    fn write_string_fragment<W: Write + ?Sized>(&mut self, out: &mut W, fragment: &str) -> io::Result<()> {
        out.write_all(fragment.replace('<', "\\u003c").as_bytes())
    }
}

pub fn has_too_many_slices(profile: &Profile) -> bool {
    profile.timeline.len() > RESOLUTION.most_slices || profile.cells() > RESOLUTION.most_cells
}

pub fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> Result<()> {
    Data::new(profile, view.measure(profile)?, None).write(out)
}

impl Data {
    /// Writes the page that shows it.
    pub fn write(&self, out: &mut dyn Write) -> Result<()> {
        // serde_json writes a few bytes at a time. Buffering here avoids a virtual call to `out` for each.
        let mut out = io::BufWriter::new(out);
        let sources = if self.agent.is_some() { "'self'" } else { "'none'" };
        out.write_all(include_str!("page.html").replace("SOURCES", sources).as_bytes())?;
        write!(out, "<style>\n{}</style>\n<script type=\"application/json\" id=\"data\">", include_str!("page.css"))?;
        self.serialize(&mut serde_json::Serializer::with_formatter(&mut out, InScript)).map_err(io::Error::from)?;
        writeln!(out, "</script>\n<script type=\"module\">")?;
        // The modules are concatenated into one script, so their imports must go. This relies on each import being written
        // on a single line.
        for line in MODULES.iter().flat_map(|module| module.lines()).filter(|line| !line.starts_with("import ")) {
            writeln!(out, "{line}")?;
        }
        writeln!(out, "</script>")?;
        Ok(out.flush()?)
    }
}
