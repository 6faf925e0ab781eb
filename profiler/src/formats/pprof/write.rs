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
use prost::Message;
use prost::encoding::{bytes, message, uint64};
use zerocopy::IntoBytes;

use super::proto::{self, field, label, sample_field};
use super::slices;
use crate::formats::protobuf::{delimited, packed};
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
    /// The last place, and the index of its mapping. Most frames have the file of the one before.
    last_place: Option<(&'a Place, Option<usize>)>,
}

impl<'a> Tables<'a> {
    fn string(&mut self, text: impl Into<Cow<'a, str>>) -> u64 {
        self.strings.insert_full(text.into()).0 as u64
    }

    fn value_type(&mut self, name: &'a str, unit: &'a str) -> proto::ValueType {
        proto::ValueType { name: self.string(name), unit: self.string(unit_name(unit)) }
    }

    /// The index of the mapping for `place`, if it has one.
    fn mapping(&mut self, place: &'a Place) -> Option<usize> {
        let (path, build_id) = match place {
            Place::File { module, .. } => (Cow::from(&module.path), module.build_id.as_deref()),
            Place::Kernel => (proto::KERNEL.into(), None),
            // Other tools colour and filter frames by their mapping.
            Place::Managed(_) => (format!("[{}]", place.plain_kind()?).into(), None),
            _ => return None,
        };
        let key = (self.string(path), self.string(build_id.unwrap_or_default()));
        let entry = self.mappings.entry(key);
        let index = entry.index();
        entry.or_default();
        Some(index)
    }

    /// The id of the mapping, and the address in it.
    fn place(&mut self, place: &'a Place) -> (u64, u64) {
        let last = self.last_place.filter(|(last, _)| last.has_file_of(place));
        let index = last.map_or_else(|| self.mapping(place), |(_, index)| index);
        self.last_place = Some((place, index));
        let Some(index) = index else { return (0, 0) };
        let address = if let Place::File { offset, .. } = place { *offset } else { 0 };
        self.mappings[index] = address.max(self.mappings[index]);
        (index as u64 + 1, address)
    }

    /// Overwrites all of `location`, whose room is used again.
    fn fill_location(&mut self, location: &mut proto::Location, id: u64, frame: &'a Frame) {
        (location.id, (location.mapping, location.address)) = (id, self.place(&frame.place));
        location.lines.clear();
        for (index, name) in frame.names().enumerate() {
            let symbol = frame.symbols.get(index);
            let file = symbol.and_then(|symbol| symbol.file.as_deref()).map_or(0, |file| self.string(file));
            let key = (self.string(name), file, symbol.map_or(0, |symbol| symbol.start_line));
            let function = self.functions.insert_full(key).0 as u64 + 1;
            location.lines.push(proto::Line { function, line: symbol.and_then(|it| it.line).unwrap_or(0).into() });
        }
        location.lines.reverse();
        frame.place.plain_kind().unwrap_or_default().clone_into(&mut location.kind);
        (location.unnamed, location.is_runtime) = (frame.symbols.is_empty(), frame.is_runtime);
        location.function_start = frame.function_start;
    }

    /// The labels of a sample, encoded.
    fn labels(&mut self, profile: &'a Profile, stack: &'a Stack) -> Vec<u8> {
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
        let labels = present.map(|(key, text, number)| proto::Label { key: self.string(key), text, number }).collect();
        proto::Sample { labels, ..Default::default() }.encode_to_vec()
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

    let owners = rows_by_labels(profile);
    let mut ids = vec![0; profile.frames.len()];
    profile.stacks.keys().flat_map(|stack| &*stack.frames).for_each(|frame| ids[frame.0 as usize] = 1);
    let used = (0..).map(FrameId).zip(&ids).filter(|&(_, &id)| id != 0).map(|(frame, _)| frame);
    let used = in_order_of_files(profile, used);
    (1..).zip(&used).for_each(|(id, frame)| ids[frame.0 as usize] = id);
    // pprof treats the first mapping as the main program, so add a file that is not a shared library first.
    let is_program = |place: &&Place| matches!(place, Place::File { module, .. } if !module.path.contains(".so"));
    let stacks = owners.iter().filter_map(|rows| rows.first()).flat_map(|(stack, _)| &*stack.frames);
    if let Some(program) = stacks.chain(&used).map(|&id| &profile.frame(id).place).find(is_program) {
        tables.place(program);
    }

    let (kinds, mut sample, mut numbers) = (profile.kinds(), Vec::new(), Vec::new());
    for rows in &owners {
        let labels = tables.labels(profile, rows[0].0);
        for (stack, sums) in rows {
            sample.clear();
            let locations = stack.frames.iter().rev().map(|frame| ids[frame.0 as usize]);
            packed(sample_field::LOCATIONS, locations, &mut numbers, &mut sample);
            let values = [sums.samples].into_iter().chain(sums.values.iter().copied());
            packed(sample_field::VALUES, values, &mut numbers, &mut sample);
            sample.extend_from_slice(&labels);
            packed(sample_field::SLICES, slices::write_row(sums, &kinds), &mut numbers, &mut sample);
            delimited(field::SAMPLE, &sample, &mut buffer);
            if buffer.len() >= CHUNK {
                out.write_all(&buffer)?;
                buffer.clear();
            }
        }
    }

    let mut location = proto::Location::default();
    for (id, &frame) in (1..).zip(&used) {
        tables.fill_location(&mut location, id, profile.frame(frame));
        message::encode(field::LOCATION, &location, &mut buffer);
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
        delimited(field::STRING, text.as_bytes(), &mut buffer);
    }
    out.write_all(&buffer)?;
    out.finish()?;
    Ok(())
}

/// The rows, in groups that have the same labels. Stacks that share most of their frames are next to each other, which compresses far better.
fn rows_by_labels(profile: &Profile) -> Vec<Vec<(&Stack, &Sums)>> {
    let mut groups = IndexMap::<_, Vec<_>, RandomState>::default();
    for row @ (stack, _) in &profile.stacks {
        groups.entry((&*stack.cgroup, stack.pid, stack.tid, &*stack.comm, stack.weight_page)).or_default().push(row);
    }
    groups.sort_unstable_keys();
    groups.values_mut().for_each(|rows| rows.sort_unstable_by_key(|(stack, _)| stack.frames.as_bytes()));
    groups.into_values().collect()
}

/// Puts the frames of one binary or source file next to each other, which also brings similar names together.
fn in_order_of_files(profile: &Profile, frames: impl Iterator<Item = FrameId>) -> Vec<FrameId> {
    let mut files = IndexMap::<&str, Vec<_>, RandomState>::default();
    for id in frames {
        let frame = profile.frame(id);
        let (file, offset) = match &frame.place {
            Place::File { module, offset } => (Some(&*module.path), *offset),
            _ => (frame.symbols.first().and_then(|symbol| symbol.file.as_deref()), 0),
        };
        files.entry(file.unwrap_or_default()).or_default().push((offset, id));
    }
    files.sort_unstable_keys();
    files.values_mut().for_each(|frames| frames.sort_unstable());
    files.into_values().flatten().map(|(_, id)| id).collect()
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
