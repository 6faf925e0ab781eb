//! `profiler list`: the events that this machine has.

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, bail};
use serde::Serialize;

use super::flags::TablesArgs;
use crate::event::{self, Machine};
use crate::perf::probe;
use crate::text::printable;
use crate::usage::Usage;

/// List the events that work on this machine
#[derive(clap::Args)]
pub struct Args {
    /// Part of a name, a pattern with * and ?, or a kind: hardware, software, cache, pmu, breakpoint, tracepoint
    pattern: Option<String>,

    #[arg(long, value_enum, ignore_case = true, default_value = "table")]
    format: Style,

    #[command(flatten)]
    tables: TablesArgs,
}

/// The formats of a listing that is not a profile.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Style {
    Table,
    Json,
}

#[derive(Serialize)]
struct Entry {
    name: String,
    kind: &'static str,
    /// Other spellings.
    aliases: Vec<String>,
    /// What a PMU's event stands for.
    terms: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    description: Option<Arc<str>>,
}

/// Each kind, with perf's short name for it.
const KINDS: [(&str, &str); 6] = [
    ("hardware", "hw"),
    ("software", "sw"),
    ("cache", "hwcache"),
    ("pmu", "pmu"),
    ("breakpoint", "mem"),
    ("tracepoint", "tracepoints"),
];

/// Every event that might work, and notes on what could not be looked at.
fn candidates(machine: &Machine, kind: Option<&str>, notes: &mut Vec<String>) -> Vec<Entry> {
    let plain = |name, kind| Entry { name, kind, aliases: Vec::new(), terms: None, description: None };
    let generic = event::generic_names().into_iter();
    let mut entries: Vec<_> =
        generic.map(|(kind, names)| Entry { aliases: names[1..].to_vec(), ..plain(names[0].clone(), kind) }).collect();
    entries.extend(machine.named_events().map(|(name, alias)| Entry {
        terms: Some(alias.terms.clone()),
        description: alias.description.clone(),
        ..plain(name, "pmu")
    }));
    if machine.has_pmu("breakpoint") {
        entries.push(plain("mem:ADDR[/LEN][:rwx]".into(), "breakpoint"));
    }
    if kind.is_none_or(|kind| kind == "tracepoint") {
        match machine.tracepoints("*", "*") {
            Ok(names) => entries.extend(names.into_iter().map(|name| plain(name, "tracepoint"))),
            Err(error) => notes.push(format!("tracepoints are left out: {error:#}")),
        }
    }
    entries
}

pub fn run(args: Args) -> Result<ExitCode> {
    let pattern = args.pattern.as_deref().unwrap_or_default().trim().to_ascii_lowercase();
    let kind = KINDS.iter().find(|(long, short)| [*long, *short].contains(&&*pattern)).map(|(long, _)| *long);
    let whole = if pattern.contains(['*', '?', '[']) { pattern.clone() } else { format!("*{pattern}*") };
    let matcher = event::wildcard(&whole).map_err(|error| Usage(error.to_string()))?;

    let (machine, mut notes) = (args.tables.machine()?, Vec::new());
    let mut entries = candidates(&machine, kind, &mut notes);
    entries.retain(|entry| match kind {
        Some(kind) => entry.kind == kind,
        None => {
            let between_slashes = entry.name.split('/').nth(1).filter(|_| entry.kind == "pmu");
            entry
                .aliases
                .iter()
                .chain([&entry.name])
                .map(|name| &**name)
                .chain(between_slashes)
                .any(|name| matcher.is_match(name))
        }
    });
    let known = entries.len();
    // The kernel itself names the other kinds, so only the generic names can be missing here.
    let mut refusal = None;
    entries.retain(|entry| {
        let opens = || probe::is_supported(event::resolve(std::slice::from_ref(&entry.name), &machine)?);
        !["hardware", "software", "cache"].contains(&entry.kind)
            || opens().map_err(|error| refusal.get_or_insert(error)).unwrap_or(true)
    });
    notes.extend(refusal.map(|error| format!("some of these may not work, since they could not be tried: {error:#}")));

    let mut out = BufWriter::new(io::stdout().lock());
    if args.format == Style::Json {
        writeln!(out, "{:#}", serde_json::json!({"version": 1, "events": entries, "notes": notes}))?;
    } else {
        for Entry { name, kind, aliases, terms, description } in &entries {
            let names = [std::slice::from_ref(name), aliases].concat().join(" or ");
            let line = format!("{names:56} {kind:10} {}", terms.as_deref().unwrap_or_default());
            writeln!(out, "{}", printable(line.trim_end()))?;
            description.iter().try_for_each(|description| writeln!(out, "    {}", printable(description)))?;
        }
        notes.iter().try_for_each(|note| writeln!(io::stderr(), "note: {note}"))?;
    }
    out.flush()?;
    match (entries.len(), known) {
        (0, 0) if let Some(reason) = machine.why_absent(|name| matcher.is_match(name)) => bail!(reason),
        (0, 0) => bail!("no event matches `{pattern}`"),
        (0, _) => bail!("no event that matches `{pattern}` works here; `profiler doctor` says why"),
        _ => Ok(ExitCode::SUCCESS),
    }
}
