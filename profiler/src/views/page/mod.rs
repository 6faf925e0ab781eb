//! One HTML page that needs nothing else: its style, script and data are all inside.
//!
//! Names reach the page only as JSON, and the script puts them only into text nodes and onto a canvas.

mod data;
mod stacks;

use std::io::{self, Write};

use anyhow::Result;
use serde::Serialize;

use super::View;
use crate::profile::Profile;

/// The script's modules, each after those that it imports.
const MODULES: &[&str] = &[
    include_str!("format.js"),
    include_str!("dom.js"),
    include_str!("tree.js"),
    include_str!("address.js"),
    include_str!("table.js"),
    include_str!("colours.js"),
    include_str!("flame.js"),
    include_str!("histograms.js"),
    include_str!("rankings.js"),
    include_str!("main.js"),
];

/// JSON with every `<` escaped, so that nothing in it can end its script element.
struct InScript;

impl serde_json::ser::Formatter for InScript {
    fn write_string_fragment<W: Write + ?Sized>(&mut self, out: &mut W, fragment: &str) -> io::Result<()> {
        out.write_all(fragment.replace('<', "\\u003c").as_bytes())
    }
}

pub fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> Result<()> {
    let data = data::Page::new(profile, view.measure(profile)?);
    // serde_json writes a few bytes at a time. Buffering here avoids a virtual call to `out` for each.
    let mut out = io::BufWriter::new(out);
    out.write_all(include_bytes!("page.html"))?;
    write!(out, "<style>\n{}</style>\n<script type=\"application/json\" id=\"data\">", include_str!("page.css"))?;
    data.serialize(&mut serde_json::Serializer::with_formatter(&mut out, InScript)).map_err(io::Error::from)?;
    writeln!(out, "</script>\n<script type=\"module\">")?;
    // The modules are concatenated into one script, so their imports must go. This relies on each import being written
    // on a single line.
    for line in MODULES.iter().flat_map(|module| module.lines()).filter(|line| !line.starts_with("import ")) {
        writeln!(out, "{line}")?;
    }
    writeln!(out, "</script>")?;
    Ok(out.flush()?)
}
