//! speedscope's own format: one sampled profile for each thread.

use std::io::Write;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use super::threads;
use crate::profile::{Functions, Profile};
use crate::views::View;

/// Viewers know the format by this.
const SCHEMA: &str = "https://www.speedscope.app/file-format-schema.json";

#[derive(Serialize)]
#[serde(rename_all = "camelCase", tag = "type", rename = "sampled")]
struct Sampled {
    name: String,
    unit: &'static str,
    start_value: u64,
    end_value: u64,
    samples: Vec<Vec<u32>>,
    weights: Vec<u64>,
}

pub fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> Result<()> {
    let (measure, functions) = (view.measure(profile)?, Functions::of(profile));
    let threads = threads::of(profile, measure)?;
    let unit = match measure.unit(profile) {
        "ns" => "nanoseconds",
        "bytes" => "bytes",
        _ => "none",
    };
    let frames = Vec::from_iter(functions.names().map(|name| json!({"name": name})));
    let (name, exporter) = (measure.key(profile), concat!("profiler@", env!("CARGO_PKG_VERSION")));
    // One thread at a time is in memory, since each sample repeats its whole stack.
    write!(out, r#"{{"$schema":"{SCHEMA}","exporter":"{exporter}","name":{},"#, json!(name))?;
    write!(out, r#""shared":{},"profiles":["#, json!({"frames": frames}))?;
    for (index, thread) in threads.iter().enumerate() {
        let sampled = Sampled {
            name: match thread.identity.pid {
                0 => thread.process(profile),
                pid => format!("{}: {} ({pid})", thread.name(), thread.process(profile)),
            },
            unit,
            start_value: 0,
            end_value: thread.total(),
            samples: thread.samples.iter().map(|sample| functions.path(sample.stack).collect()).collect(),
            weights: thread.samples.iter().map(|sample| sample.weight).collect(),
        };
        out.write_all(if index == 0 { b"" } else { b"," })?;
        serde_json::to_writer(&mut *out, &sampled).map_err(std::io::Error::from)?;
    }
    Ok(writeln!(out, "]}}")?)
}
