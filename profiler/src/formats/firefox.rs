//! The Firefox Profiler's "processed" format, in which each table is a set of columns. The viewer upgrades older versions of it.

use std::borrow::Cow;
use std::io::Write;

use anyhow::Result;
use foldhash::fast::RandomState;
use indexmap::IndexSet;
use profiler_common::threads::state;
use serde_json::{Value, json};

use super::threads::{self, Thread};
use crate::profile::{self, FrameId, Measure, Place, Profile};
use crate::views::View;

const VERSION: u32 = 55;
/// A kind of frame or a state, and its colour. The viewer takes the first grey one for its default.
const CATEGORIES: [(&str, &str); 11] = [
    ("marker", "grey"),
    ("[blocked]", "transparent"),
    ("[runnable]", "brown"),
    ("native", "yellow"),
    ("kernel", "orange"),
    ("generated", "purple"),
    ("python", "blue"),
    ("java", "green"),
    ("node", "lightblue"),
    ("ruby", "red"),
    ("php", "magenta"),
];
/// Above every id that the kernel gives to a thread.
const FIRST_MADE_UP_ID: usize = 1 << 23;

#[derive(Hash, PartialEq, Eq)]
struct Function {
    name: usize,
    file: Option<usize>,
    is_managed: bool,
}

#[derive(Hash, PartialEq, Eq)]
struct Frame {
    function: usize,
    line: Option<u32>,
    inline_depth: usize,
    category: usize,
}

/// The tables of one thread.
#[derive(Default)]
struct Tables<'a> {
    strings: IndexSet<Cow<'a, str>, RandomState>,
    functions: IndexSet<Function, RandomState>,
    frames: IndexSet<Frame, RandomState>,
    /// The stack of the caller, and a frame.
    stacks: IndexSet<(Option<usize>, usize), RandomState>,
    /// The stack that one of our frames makes on top of another.
    met: foldhash::HashMap<(Option<usize>, FrameId), Option<usize>>,
}

fn milliseconds(ns: u64) -> f64 {
    ns as f64 / 1e6
}

fn is_cpu_time(profile: &Profile, measure: Measure) -> bool {
    ["cpu-clock", "task-clock", "cpu"].contains(&measure.key(profile)) && measure.unit(profile) == "ns"
}

impl<'a> Tables<'a> {
    fn push(&mut self, profile: &'a Profile, caller: Option<usize>, id: FrameId) -> Option<usize> {
        if let Some(&stack) = self.met.get(&(caller, id)) {
            return stack;
        }
        let (frame, mut stack) = (profile.frame(id), caller);
        // Wall time on the CPU is its function's own.
        if frame.is_marker(profile::Frame::STATES[state::RUNNING as usize]) && caller.is_some() {
            return caller;
        }
        let category = CATEGORIES.iter().rposition(|&(it, _)| it == frame.kind() || frame.is_marker(it)).unwrap_or(0);
        for (inline_depth, name) in frame.names().enumerate() {
            let symbol = frame.symbols.get(inline_depth);
            let file = symbol.and_then(|it| it.file.as_deref()).map(|file| self.strings.insert_full(file.into()).0);
            let (name, is_managed) = (self.strings.insert_full(name).0, matches!(frame.place, Place::Managed(_)));
            let function = self.functions.insert_full(Function { name, file, is_managed }).0;
            let line = symbol.and_then(|symbol| symbol.line);
            let frame = self.frames.insert_full(Frame { function, line, inline_depth, category }).0;
            stack = Some(self.stacks.insert_full((stack, frame)).0);
        }
        self.met.insert((caller, id), stack);
        stack
    }
}

/// Its name, and its cell in a row.
type Column<T> = (&'static str, fn(&T) -> Value);

/// A table with these columns, and with further ones that have the same value in every row.
fn table<T>(rows: &IndexSet<T, RandomState>, columns: &[Column<T>], constant: &[(&str, Value)]) -> Value {
    let varying = columns.iter().map(|&(name, cell)| (name, rows.iter().map(cell).collect()));
    let constant = constant.iter().map(|(name, value)| (*name, Value::Array(vec![value.clone(); rows.len()])));
    varying.chain(constant).chain([("length", rows.len().into())]).collect()
}

fn empty_table(columns: &[&str]) -> Value {
    columns.iter().map(|&name| (name, json!([]))).chain([("length", 0.into())]).collect()
}

fn thread_json(profile: &Profile, measure: Measure, thread: &Thread, number: usize) -> Value {
    let mut tables = Tables::default();
    let stacks =
        thread.samples.iter().map(|it| it.stack.frames.iter().fold(None, |on, &id| tables.push(profile, on, id)));
    let stacks = Vec::from_iter(stacks);
    let (weight_type, weight): (_, fn(u64) -> Value) = match measure.unit(profile) {
        "ns" => ("tracing-ms", |ns| milliseconds(ns).into()),
        "bytes" => ("bytes", Value::from),
        _ => ("samples", Value::from),
    };
    let identity = thread.identity;
    let is_main = profile.process_name(&identity.cgroup, identity.pid).is_none_or(|name| *name == *identity.comm);
    let (none, zero) = (Value::Null, Value::from(0));
    json!({
        "name": thread.name(),
        "isMainThread": is_main,
        "pid": identity.pid.to_string(),
        // Threads of one name share their rows, which have no id then.
        "tid": if identity.tid == 0 { FIRST_MADE_UP_ID + number } else { identity.tid as usize },
        "processName": thread.process(profile),
        "processType": "default",
        "processStartupTime": 0,
        "processShutdownTime": null,
        "registerTime": 0,
        "unregisterTime": null,
        "pausedRanges": [],
        "samples": {
            "length": stacks.len(),
            "stack": stacks,
            "time": Vec::from_iter(thread.samples.iter().map(|sample| milliseconds(sample.time_ns))),
            "weight": Vec::from_iter(thread.samples.iter().map(|sample| weight(sample.weight))),
            "weightType": weight_type,
            "threadCPUDelta": is_cpu_time(profile, measure).then(|| Vec::from_iter(thread.samples.iter().map(|it| it.weight / 1000))),
        },
        "stackTable": table(&tables.stacks, &[("prefix", |it| it.0.into()), ("frame", |it| it.1.into())], &[]),
        "frameTable": table(
            &tables.frames,
            &[
                ("func", |it| it.function.into()),
                ("line", |it| it.line.into()),
                ("inlineDepth", |it| it.inline_depth.into()),
                ("category", |it| it.category.into()),
            ],
            &[
                ("address", (-1).into()),
                ("subcategory", zero.clone()),
                ("innerWindowID", zero),
                ("nativeSymbol", none.clone()),
                ("column", none.clone()),
            ],
        ),
        "funcTable": table(
            &tables.functions,
            // The viewer's filter for scripts then keeps the frames of any runtime.
            &[("name", |it| it.name.into()), ("fileName", |it| it.file.into()), ("isJS", |it| it.is_managed.into())],
            &[("relevantForJS", false.into()), ("resource", (-1).into()), ("lineNumber", none.clone()), ("columnNumber", none)],
        ),
        "markers": empty_table(&["category", "data", "name", "phase", "startTime", "endTime"]),
        "nativeSymbols": empty_table(&["address", "functionSize", "libIndex", "name"]),
        "resourceTable": empty_table(&["lib", "name", "host", "type"]),
        "stringArray": Vec::from_iter(tables.strings),
    })
}

pub fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> Result<()> {
    let measure = view.measure(profile)?;
    let threads = threads::of(profile, measure)?;
    let category = |(name, color)| json!({"name": name, "color": color, "subcategories": ["Other"]});
    let note = |note: &String| json!({"label": "note", "format": "string", "value": note});
    let end_ns = profile.covered().last().map_or(profile.duration_ns, |it| it.end_ns.saturating_sub(profile.start_ns));
    // The viewer draws each sample at most this wide.
    let longest = threads.iter().map(|thread| thread.samples.len()).max().unwrap_or(1);
    let meta = json!({
        "version": 24,
        "preprocessedProfileVersion": VERSION,
        "product": format!("profiler: {}", measure.key(profile)),
        "processType": 0,
        "startTime": milliseconds(profile.start_ns),
        "profilingStartTime": 0,
        "profilingEndTime": milliseconds(end_ns.max(1_000_000)),
        "interval": milliseconds((profile.duration_ns / longest as u64).max(1_000_000)),
        "categories": CATEGORIES.map(category),
        "sampleUnits": is_cpu_time(profile, measure).then(|| json!({"time": "ms", "eventDelay": "ms", "threadCPUDelta": "µs"})),
        "markerSchema": [],
        "symbolicated": true,
        "sourceCodeIsNotOnSearchfox": true,
        "keepProfileThreadOrder": true,
        "extra": [{"label": "Notes", "entries": Vec::from_iter(profile.notes.iter().map(note))}],
    });
    write!(out, r#"{{"meta":{meta},"libs":[],"pages":[],"counters":[],"threads":["#)?;
    for (number, thread) in threads.iter().enumerate() {
        write!(out, "{}{}", if number == 0 { "" } else { "," }, thread_json(profile, measure, thread, number))?;
    }
    Ok(writeln!(out, "]}}")?)
}
