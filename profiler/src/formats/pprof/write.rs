//! A profile as pprof.
//!
//! Each file is mapped at address 0, so an address is a file offset and one location serves every process.

use std::borrow::Cow;
use std::io::Write;

use anyhow::Result;
use flate2::{Compression, write::GzEncoder};
use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};
use profiler_common::bucket;
use prost::encoding::{bytes, message, string, uint64};

use super::proto::{self, field, label};
use super::slices;
use crate::profile::time::Chart;
use crate::profile::{Container, Frame, FrameId, Measure, Place, Profile, Stack, Sums};
use crate::text::printable;

/// How much is encoded before it goes to the compressor.
const CHUNK: usize = 1 << 16;
/// Higher levels were the largest cost of an agent's interval, and make a file only a little smaller.
const GZIP_LEVEL: u32 = 3;

/// What a file calls its types of value. Our own reader goes by the columns' keys.
pub struct TypeNames<'a> {
    pub samples: &'a str,
    pub columns: Vec<&'a str>,
    /// With its unit, unless the period is that of the main column.
    pub period: Option<&'a [String; 2]>,
}

pub fn unit_name(unit: &str) -> &str {
    if unit == "ns" { "nanoseconds" } else { unit }
}

/// The tables that samples and locations refer to.
#[derive(Default)]
struct Tables<'a> {
    strings: IndexSet<Cow<'a, str>, RandomState>,
    /// Name, file and first line.
    functions: IndexSet<(u64, u64, u32), RandomState>,
    /// From path and build id to the highest address.
    mappings: IndexMap<(u64, u64), u64, RandomState>,
}

impl<'a> Tables<'a> {
    fn string(&mut self, text: impl Into<Cow<'a, str>>) -> u64 {
        self.strings.insert_full(text.into()).0 as u64
    }

    fn value_type(&mut self, name: &'a str, unit: &'a str) -> proto::ValueType {
        proto::ValueType { name: self.string(name), unit: self.string(unit_name(unit)) }
    }

    /// The id of the mapping, and the address in it.
    fn place(&mut self, place: &'a Place) -> (u64, u64) {
        let (path, build_id, address) = match place {
            Place::File { module, offset } => (Cow::from(&module.path), module.build_id.as_deref(), *offset),
            Place::Kernel => (proto::KERNEL.into(), None, 0),
            // Other tools colour and filter frames by their mapping.
            Place::Managed(_) if let Some(kind) = place.plain_kind() => (format!("[{kind}]").into(), None, 0),
            _ => return (0, 0),
        };
        let key = (self.string(path), self.string(build_id.unwrap_or_default()));
        let entry = self.mappings.entry(key);
        let id = entry.index() as u64 + 1;
        let highest = entry.or_default();
        *highest = address.max(*highest);
        (id, address)
    }

    fn location(&mut self, id: u64, frame: &'a Frame) -> proto::Location {
        let (mapping, address) = self.place(&frame.place);
        let mut lines = Vec::new();
        for (index, name) in frame.names().enumerate() {
            let symbol = frame.symbols.get(index);
            let file = symbol.and_then(|symbol| symbol.file.as_deref()).unwrap_or_default();
            let key = (self.string(name), self.string(file), symbol.map_or(0, |symbol| symbol.start_line));
            let function = self.functions.insert_full(key).0 as u64 + 1;
            lines.push(proto::Line { function, line: symbol.and_then(|symbol| symbol.line).unwrap_or(0).into() });
        }
        lines.reverse();
        let (kind, is_runtime) = (frame.place.plain_kind().unwrap_or_default().into(), frame.is_runtime);
        let (unnamed, function_start) = (frame.symbols.is_empty(), frame.function_start);
        proto::Location { id, mapping, address, lines, unnamed, kind, is_runtime, function_start }
    }

    fn labels(&mut self, profile: &'a Profile, stack: &'a Stack) -> Vec<proto::Label> {
        let container = profile.cgroups.get(&stack.cgroup).and_then(|cgroup| cgroup.container.as_ref());
        let container = container.and_then(Container::full_name).unwrap_or_default();
        let weight = stack.weight_page.map_or(0, |page| bucket::page_bounds(page).1);
        let labels = [
            (label::CGROUP, self.string(&*stack.cgroup), 0),
            (label::CONTAINER, self.string(container), 0),
            (label::COMM, self.string(&*stack.comm), 0),
            (label::PID, 0, stack.pid.into()),
            (label::TID, 0, stack.tid.into()),
            (label::WEIGHT_UP_TO, 0, weight),
        ];
        let present = labels.into_iter().filter(|&(_, text, number)| text != 0 || number != 0);
        present.map(|(key, text, number)| proto::Label { key: self.string(key), text, number }).collect()
    }
}

pub fn write(profile: &Profile, out: &mut dyn Write) -> Result<()> {
    let columns = profile.columns.iter().map(|column| column.heap_type().unwrap_or(&column.key)).collect();
    write_named(profile, &TypeNames { samples: "samples", columns, period: None }, out)
}

pub fn write_named(profile: &Profile, names: &TypeNames, out: &mut dyn Write) -> Result<()> {
    let mut out = GzEncoder::new(out, Compression::new(GZIP_LEVEL));
    let mut tables = Tables::default();
    tables.string("");
    let mut buffer = header(profile, names, &mut tables)?;

    // Sorting puts stacks that share most of their frames next to each other, which compresses far better.
    let mut rows: Vec<(&Stack, &Sums)> = profile.stacks.iter().collect();
    rows.sort_unstable_by_key(|(stack, _)| {
        (&stack.cgroup, stack.pid, stack.tid, &stack.comm, &stack.frames, stack.weight_page)
    });
    let kinds = profile.kinds();
    // So does putting the frames of one file and one function next to each other, which also orders their names.
    let mut ids = vec![0; profile.frames.len()];
    let is_new = |frame: &&FrameId| std::mem::replace(&mut ids[frame.0 as usize], 1) == 0;
    let mut used = Vec::from_iter(rows.iter().flat_map(|(stack, _)| &*stack.frames).filter(is_new).copied());
    // pprof treats the first mapping as the main program, so add a file that is not a shared library first.
    let is_program = |place: &&Place| matches!(place, Place::File { module, .. } if !module.path.contains(".so"));
    if let Some(program) = used.iter().map(|&id| &profile.frame(id).place).find(is_program) {
        tables.place(program);
    }
    used.sort_by_cached_key(|&id| position(profile.frame(id)));
    (1..).zip(&used).for_each(|(id, frame)| ids[frame.0 as usize] = id);
    for (stack, sums) in rows {
        let sample = proto::Sample {
            locations: stack.frames.iter().rev().map(|frame| ids[frame.0 as usize]).collect(),
            values: [sums.samples].into_iter().chain(sums.values.iter().copied()).collect(),
            labels: tables.labels(profile, stack),
            slices: slices::write_row(sums, &kinds),
        };
        message::encode(field::SAMPLE, &sample, &mut buffer);
        if buffer.len() >= CHUNK {
            out.write_all(&buffer)?;
            buffer.clear();
        }
    }

    for (id, &frame) in (1..).zip(&used) {
        message::encode(field::LOCATION, &tables.location(id, profile.frame(frame)), &mut buffer);
    }
    for (id, (&(file, build_id), highest)) in (1..).zip(&tables.mappings) {
        let limit = highest.saturating_add(1);
        let mapping = proto::Mapping { id, start: 0, limit, file_offset: 0, file, build_id, has_functions: true };
        message::encode(field::MAPPING, &mapping, &mut buffer);
    }
    for (id, &(name, file, start_line)) in (1..).zip(&tables.functions) {
        let function = proto::Function { id, name, system_name: 0, file, start_line: start_line.into() };
        message::encode(field::FUNCTION, &function, &mut buffer);
    }
    for text in tables.strings {
        string::encode(field::STRING, &text.into_owned(), &mut buffer);
    }
    out.write_all(&buffer)?;
    out.finish()?;
    Ok(())
}

/// What frames are ordered by in a file.
fn position(frame: &Frame) -> impl Ord {
    let in_file = if let Place::File { module, offset } = &frame.place { Some((&*module.path, *offset)) } else { None };
    (frame.kind(), in_file, frame.symbols.first().map(|symbol| (symbol.file.as_deref(), &*symbol.name, symbol.line)))
}

/// Everything but the samples and their tables.
fn header<'a>(profile: &'a Profile, names: &TypeNames<'a>, tables: &mut Tables<'a>) -> Result<Vec<u8>> {
    let mut buffer = Vec::new();
    uint64::encode(field::FORMAT_VERSION, &proto::FORMAT_VERSION, &mut buffer);
    // These come first, for those who read only the head.
    uint64::encode(field::TIME_NANOS, &profile.start_ns, &mut buffer);
    uint64::encode(field::DURATION_NANOS, &profile.duration_ns, &mut buffer);
    message::encode(field::TIMELINE, &slices::write_timeline(&profile.timeline), &mut buffer);
    if profile.has_slices() {
        message::encode(field::CHART, &slices::write_chart(&Chart::of(profile))?, &mut buffer);
    }
    let columns = names.columns.iter().zip(&profile.columns).map(|(&name, column)| (name, &*column.unit));
    for (name, unit) in [(names.samples, "count")].into_iter().chain(columns) {
        message::encode(field::SAMPLE_TYPE, &tables.value_type(name, unit), &mut buffer);
    }
    let measure = profile.measure(None).unwrap_or(Measure::Samples);
    let main = if let Measure::Column(index) = measure { Some(index) } else { None };
    let main_name = main.map_or(names.samples, |index| names.columns[index]);
    uint64::encode(field::DEFAULT_SAMPLE_TYPE, &tables.string(main_name), &mut buffer);
    let mean = |index: usize| Measure::Column(index).total(profile).checked_div(profile.columns[index].samples);
    let (name, unit, period) = match (main.map(|index| &profile.columns[index]), names.period) {
        (Some(column), _) if column.is_memory() => ("space", "bytes", Some(column.sample_bytes)),
        (_, Some([name, unit])) => (&**name, &**unit, names.columns.iter().position(|own| own == name).and_then(mean)),
        (_, None) => (main_name, measure.unit(profile), main.and_then(mean)),
    };
    let (period_type, period) = (tables.value_type(name, unit), period.unwrap_or(1));
    message::encode(field::PERIOD_TYPE, &period_type, &mut buffer);
    uint64::encode(field::PERIOD, &period, &mut buffer);
    for note in &profile.notes {
        uint64::encode(field::COMMENT, &tables.string(printable(note)), &mut buffer);
    }
    let rest = proto::Rest {
        target: profile.target,
        events: profile.events.clone(),
        notes: profile.notes.clone(),
        samples: profile.samples.clone(),
        columns: profile.columns.clone(),
        cgroups: profile.cgroups.clone(),
        neighbours: profile.neighbours.clone(),
    };
    bytes::encode(field::REST, &serde_json::to_vec(&rest)?, &mut buffer);
    for (path, cgroup) in &profile.cgroups {
        for (figure, series) in &cgroup.by_slice {
            message::encode(field::FIGURE, &slices::write_figure(path, figure, series), &mut buffer);
        }
    }
    Ok(buffer)
}
