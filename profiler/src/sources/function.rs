//! `fn`: the time from a function's entry to its exit, by breakpoints.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use profiler_common::probe::{Call, CallKey};
use profiler_common::tables::{Row, RowKey, Sums, kind};

use super::description::BeforeExec;
use super::probes::{self, Files, Finder, Found, Placed, Probes};
use super::{Argument, Check, Description, Lack, Members, Request, Span, Tracker};
use crate::binaries;
use crate::bpf::{self, Kernel, Needs};
use crate::event::Machine;
use crate::scope::{Root, process};

/// Calls that can be open at once.
const CALLS: u32 = 262_144;
/// Goroutines whose stack bounds are remembered.
const GOROUTINE_STACKS: u32 = 8192;

pub const FN: Description = Description {
    name: "fn",
    argument: Some(Argument { syntax: "PATH:SYMBOL", is_optional: false, clean }),
    help: "a function, in the file that the target has at PATH",
    meaning: "time in the function",
    needs,
    start: Some(start),
    check: Some(Check { name: "uprobes", run: check }),
    function: |argument| path_and_symbol(argument).map(|(_, symbol)| symbol),
    ..Description::DEFAULT
};

/// A function to time.
struct Wanted {
    source: u8,
    /// As the target's processes see it.
    path: PathBuf,
    symbol: String,
}

fn path_and_symbol(argument: &str) -> Option<(&str, &str)> {
    let (path, symbol) = argument.split_once(':')?;
    Some((path.trim(), symbol.trim())).filter(|(path, symbol)| !path.is_empty() && !symbol.is_empty())
}

fn clean(typed: &str) -> Result<String, String> {
    let (path, symbol) = path_and_symbol(typed)
        .ok_or("a function is written fn:PATH:SYMBOL, as in fn:/usr/bin/redis-server:processCommand")?;
    Ok(format!("{path}:{symbol}"))
}

fn check(machine: &Machine) -> Result<String, Lack> {
    let cannot = |fix| Err(Lack { detail: "`latency fn:` cannot time functions", fix });
    match (machine.has_pmu("uprobe"), crate::event::writable_tracefs()) {
        (true, Ok(_)) => Ok("`latency fn:` can time functions".into()),
        (true, Err(_)) => cannot("run as root or with CAP_SYS_ADMIN, so that probes can be defined in tracefs"),
        (false, _) => cannot("use a kernel built with CONFIG_UPROBE_EVENTS=y"),
    }
}

fn needs(request: &Request, needs: &mut Needs) {
    probes::need(request, needs, <Vec<Wanted>>::PROGRAM).map("CALLS", CALLS).map("GOROUTINE_STACKS", GOROUTINE_STACKS);
}

fn start(kernel: &Kernel, spans: &[Span], members: &Members) -> Result<Box<dyn Tracker>> {
    let wanted = |span: &Span| {
        let (path, symbol) = span.source.argument().and_then(path_and_symbol).context("no function is named")?;
        Ok(Wanted { source: span.number, path: std::path::absolute(path)?, symbol: symbol.into() })
    };
    let probes = Probes::start(kernel, spans.iter().map(wanted).collect::<Result<Vec<_>>>()?, members)?;
    Ok(Box::new(Functions { probes, calls: bpf::HashMap::open(&kernel.object, "CALLS")? }))
}

impl Wanted {
    /// Its sites in the file at its path under `root`; none if there is no such file, or it has been tried. With `pid`, the files
    /// count too that this process had from there before they were replaced.
    fn find(&self, files: &mut Files, root: &Arc<Root>, pid: Option<u32>) -> Result<Vec<Placed>> {
        let present = root.open(&self.path).ok();
        let replaced = pid.map_or_else(Vec::new, |pid| probes::replaced_files(pid, &self.path, present.as_ref()));
        let mut decode =
            |file| files.decode(self.source, &self.path, root, file, |it| binaries::find_function(it, &self.symbol));
        let mut placed = present.map_or(Ok(Vec::new()), &mut decode)?;
        for file in replaced {
            placed.extend(decode(file).context("a process still runs an earlier file")?);
        }
        Ok(placed)
    }
}

impl Finder for Vec<Wanted> {
    const PROGRAM: &str = "site_reached";

    /// Finds each function in every different file that one of `pids` has at its path. With no processes, each path is looked up in our own root.
    fn first(&self, files: &mut Files, pids: &[u32], _: &[PathBuf]) -> Result<(Vec<Placed>, Vec<String>)> {
        let (mut placed, mut notes) = (Vec::new(), Vec::new());
        for wanted in self {
            let first = placed.len();
            let roots = pids.iter().filter_map(|&pid| Some((Root::of_process(pid).ok()?, Some(pid))));
            for (root, pid) in roots.chain(pids.is_empty().then(|| (Root::host(), None))) {
                placed.extend(wanted.find(files, &Arc::new(root), pid)?);
            }
            let (path, symbol) = (wanted.path.display(), &wanted.symbol);
            ensure!(placed.len() > first, "the target has no file {path}; write the path as its processes see it");
            if placed[first..].iter().any(|placed| placed.site.is_tail_call != 0) {
                notes.push(format!("{symbol} can end by jumping to another function, whose time is not counted"));
            }
        }
        Ok((placed, notes))
    }

    fn later(&self, files: &mut Files, pid: u32, has_joined: bool) -> Vec<Found> {
        let Ok(root) = Root::of_process(pid).map(Arc::new) else { return Vec::new() };
        let find = |wanted: &Wanted| {
            let other = format!("a process has another file at {}", wanted.path.display());
            Found {
                placed: wanted.find(files, &root, has_joined.then_some(pid)),
                if_late: format!("{other}, which was probed late; calls may be missing"),
                if_failed: format!("{other}, in which {} is not timed", wanted.symbol),
                notes: Vec::new(),
            }
        };
        self.iter().map(find).collect()
    }
}

struct Functions {
    probes: Probes,
    calls: bpf::HashMap<CallKey, Call>,
}

impl Tracker for Functions {
    /// The open calls of processes that have ended count as unfinished.
    fn sweep(&mut self, kernel: &Kernel, last: bool) -> Result<Vec<Row>> {
        self.probes.sweep(kernel, last)?;
        let mut ended = HashMap::default();
        let mut has_ended = |pid| pid != 0 && *ended.entry(pid).or_insert_with(|| process::has_ended(pid));
        let mut counts = HashMap::<_, u64>::default();
        for (key, call) in self.calls.take(|call| last || has_ended(call.pid))? {
            *counts.entry((call.cgroup, key.source as u8)).or_default() += 1;
        }
        let row = |((cgroup, source), samples)| Row {
            key: RowKey { cgroup, source, kind: kind::UNFINISHED, ..RowKey::default() },
            sums: Sums { samples, ..Sums::default() },
            ..Row::default()
        };
        Ok(counts.into_iter().filter(|&((cgroup, _), _)| cgroup != 0).map(row).collect())
    }

    fn process_changed(&mut self, pid: u32, change: u64) {
        self.probes.process_changed(pid, change);
    }

    fn after_records(&mut self, kernel: &Kernel, members: &Members) {
        self.probes.after_records(kernel, members);
    }

    fn before_exec(&self) -> io::Result<Option<BeforeExec>> {
        self.probes.before_exec()
    }

    fn lasting_notes(&self) -> &[String] {
        self.probes.lasting_notes()
    }

    fn take_notes(&mut self, last: bool) -> Vec<String> {
        self.probes.take_notes(last)
    }
}
