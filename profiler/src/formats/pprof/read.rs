//! Reading pprof. A file is split into its records first, and each is decoded only when it is used.
//!
//! pprof refers to strings and locations by index, so a small hostile file could expand to a huge profile by using one
//! long name many times. To bound the memory, each use is charged to a budget that grows with the file's size.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use foldhash::HashMap;
use profiler_common::bucket;
use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint};

use super::proto::{self, field, label};
use super::{foreign, slices};
use crate::formats::load::{self, MOST_COLUMNS, MOST_DEPTH, MOST_RECORDS, NO_CGROUP};
use crate::profile::{Cgroup, Frame, FrameId, Module, Place, Profile, Stack, Sums, Symbol};

const MOST_RECORD_BYTES: usize = 1 << 20;
const MOST_STACK_BYTES: usize = 16 << 20;
pub const MOST_NOTES: usize = 10_000;
/// A file may expand to `BUDGET` bytes of names and frames, plus `BUDGET_PER_BYTE` for each byte of its own unpacked
/// size.
const BUDGET: usize = 256 << 20;
const BUDGET_PER_BYTE: usize = 64;

pub fn damaged(what: impl std::fmt::Display) -> anyhow::Error {
    anyhow!("it is damaged, or neither pprof nor folded stacks ({what})")
}

pub enum Value<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

/// Takes the next field off `bytes`.
pub fn next_field<'a>(bytes: &mut &'a [u8]) -> Result<(u32, Value<'a>)> {
    let (tag, wire_type) = decode_key(bytes).map_err(|_| damaged("a field has no valid number"))?;
    let mut number = || decode_varint(bytes).map_err(|_| damaged("it ends inside a number"));
    let length = match wire_type {
        WireType::Varint => return Ok((tag, Value::Number(number()?))),
        WireType::LengthDelimited => number()? as usize,
        WireType::SixtyFourBit => 8,
        WireType::ThirtyTwoBit => 4,
        WireType::StartGroup | WireType::EndGroup => return Err(damaged("a field has no valid type")),
    };
    Ok((tag, Value::Bytes(bytes.split_off(..length).ok_or_else(|| damaged("it ends inside a field"))?)))
}

/// The outermost message, with its parts still encoded.
#[derive(Default)]
pub struct Document<'a> {
    records: HashMap<u32, Vec<&'a [u8]>>,
    numbers: HashMap<u32, u64>,
    comments: Vec<u64>,
    strings: Vec<Arc<str>>,
}

impl<'a> Document<'a> {
    fn split(mut bytes: &'a [u8]) -> Result<Self> {
        let mut document = Self::default();
        let mut count = 0;
        while !bytes.is_empty() {
            count += 1;
            load::limit(count, MOST_RECORDS, "records")?;
            match next_field(&mut bytes)? {
                (field::STRING, Value::Bytes(text)) => document.strings.push(String::from_utf8_lossy(text).into()),
                (field::COMMENT, Value::Number(text)) => document.comments.push(text),
                (field::COMMENT, Value::Bytes(mut packed)) => {
                    document.comments.extend(std::iter::from_fn(|| decode_varint(&mut packed).ok()).take(MOST_NOTES));
                    document.comments.truncate(MOST_NOTES);
                }
                (
                    tag @ (..=field::DEFAULT_SAMPLE_TYPE | field::REST | field::TIMELINE | field::FIGURE),
                    Value::Bytes(record),
                ) => {
                    document.records.entry(tag).or_default().push(record);
                }
                (tag @ (..=field::DEFAULT_SAMPLE_TYPE | field::FORMAT_VERSION), Value::Number(number)) => {
                    document.numbers.insert(tag, number);
                }
                _ => {}
            }
        }
        ensure!(document.strings.first().is_some_and(|first| first.is_empty()), damaged("it has no string table"));
        Ok(document)
    }

    pub fn number(&self, tag: u32) -> u64 {
        self.numbers.get(&tag).copied().unwrap_or(0)
    }

    pub fn string(&self, index: u64) -> Result<&Arc<str>> {
        self.strings.get(index as usize).ok_or_else(|| damaged(format!("it lacks string {index}")))
    }

    pub fn comments(&self) -> impl Iterator<Item = Result<&Arc<str>>> {
        self.comments.iter().map(|&index| self.string(index))
    }

    pub fn all<M: Message + Default>(&self, tag: u32) -> impl ExactSizeIterator<Item = Result<M>> {
        self.records.get(&tag).map_or(&[][..], Vec::as_slice).iter().map(|&record| {
            load::limit(record.len(), MOST_RECORD_BYTES, "bytes in one record")?;
            M::decode(record).map_err(damaged)
        })
    }
}

pub fn read(bytes: &[u8]) -> Result<Profile> {
    let document = Document::split(bytes)?;
    let types = document.all::<proto::ValueType>(field::SAMPLE_TYPE).len();
    load::limit(types.saturating_sub(1), MOST_COLUMNS, "kinds of value")?;
    let (start_ns, duration_ns) = (document.number(field::TIME_NANOS), document.number(field::DURATION_NANOS));
    let profile = Profile { start_ns, duration_ns, ..Profile::default() };
    let mut reader = Reader { document: &document, profile, types, budget: BUDGET + bytes.len() * BUDGET_PER_BYTE };
    match document.number(field::FORMAT_VERSION) {
        0 => {
            let layout = foreign::Layout::of(&document)?;
            layout.describe(&document, &mut reader.profile)?;
            reader.stacks(|values| layout.sums(values))?;
            load::add_totals(&mut reader.profile);
        }
        1..=proto::FORMAT_VERSION => {
            reader.rest()?;
            reader.time()?;
            reader.stacks(|values| Ok(Sums::new(values[0], values[1..].into())))?;
        }
        newer => {
            bail!("it has format version {newer}, and this profiler reads up to {}; upgrade it", proto::FORMAT_VERSION)
        }
    }
    Ok(reader.profile)
}

struct Reader<'a> {
    document: &'a Document<'a>,
    profile: Profile,
    /// Values in each sample.
    types: usize,
    budget: usize,
}

/// What a mapping says about the locations in it.
struct Mapped {
    /// `None` for the kernel.
    module: Option<Arc<Module>>,
    address_to_offset: u64,
}

/// The place that a mapping such as `[python]` stands for.
fn language_of(path: &str) -> Option<Place> {
    Place::of_plain_kind(path.strip_prefix('[')?.strip_suffix(']')?)
}

impl Reader<'_> {
    fn charge(&mut self, bytes: usize) -> Result<()> {
        let left = self.budget.checked_sub(bytes);
        self.budget = left.context("its names and stacks expand past the limit for a file of its size")?;
        Ok(())
    }

    fn string(&mut self, index: u64) -> Result<Arc<str>> {
        let text = self.document.string(index)?;
        self.charge(text.len())?;
        Ok(text.clone())
    }

    fn rest(&mut self) -> Result<()> {
        let record = self.document.records.get(&field::REST).and_then(|records| records.last());
        let rest = serde_json::from_slice(record.ok_or_else(|| damaged("its totals are missing"))?).map_err(damaged)?;
        let proto::Rest { target, events, notes, samples, columns, cgroups, neighbours } = rest;
        load::limit(notes.len().max(events.len()), MOST_NOTES, "notes or events")?;
        ensure!(columns.len() + 1 == self.types, damaged("its columns do not match its values"));
        let mut buckets = cgroups.values().flat_map(|cgroup| cgroup.histograms.values()).flat_map(|h| h.buckets.keys());
        ensure!(buckets.all(|&index| usize::from(index) < bucket::BUCKETS), damaged("a bucket is out of range"));
        self.profile = Profile {
            target,
            events,
            notes,
            samples,
            columns,
            cgroups,
            neighbours,
            ..std::mem::take(&mut self.profile)
        };
        Ok(())
    }

    /// The timeline and the series of cgroups. A file of format 1 has neither.
    fn time(&mut self) -> Result<()> {
        let records = |tag| self.document.records.get(&tag).into_iter().flatten().copied();
        if let Some(record) = records(field::TIMELINE).last() {
            self.profile.timeline = slices::read_timeline(Message::decode(record).map_err(damaged)?)?;
        }
        let figures = Vec::from_iter(records(field::FIGURE));
        // Cutting a window divides each of these among the slices.
        let Profile { timeline, samples, events, cgroups, .. } = &self.profile;
        let of_cgroup = |it: &Cgroup| {
            1 + it.values.len() + it.waited_behind.len() + it.block_waited_behind.len() + it.oom_kills.len()
        };
        let divided = samples.dropped.keys().map(|reason| 128 + reason.len()).sum::<usize>()
            + 8 * events.len()
            + timeline.covered.len()
            + cgroups.values().map(of_cgroup).sum::<usize>();
        self.charge(divided.saturating_mul(timeline.len()))?;
        for record in figures {
            let saved = proto::Figure::decode(record).map_err(damaged)?;
            let (figure, series) = slices::read_figure(&saved, self.profile.timeline.len())?;
            let cgroup = self.profile.cgroups.get_mut(&*saved.cgroup).ok_or_else(|| damaged("a cgroup is missing"))?;
            cgroup.by_slice.insert(figure, series);
        }
        Ok(())
    }

    fn mappings(&mut self) -> Result<HashMap<u64, Mapped>> {
        let mut mappings = HashMap::default();
        for mapping in self.document.all::<proto::Mapping>(field::MAPPING) {
            let mapping = mapping?;
            let (path, build_id) = (self.string(mapping.file)?, self.string(mapping.build_id)?);
            let build_id = (!build_id.is_empty()).then(|| build_id.to_ascii_lowercase());
            let module =
                (!path.starts_with(proto::KERNEL)).then(|| Arc::new(Module { path: path.to_string(), build_id }));
            let address_to_offset = mapping.file_offset.wrapping_sub(mapping.start);
            mappings.insert(mapping.id, Mapped { module, address_to_offset });
        }
        Ok(mappings)
    }

    /// The frame of each location.
    fn frames(&mut self) -> Result<HashMap<u64, FrameId>> {
        let mappings = self.mappings()?;
        let functions = self.document.all(field::FUNCTION).map(|function| function.map(|f: proto::Function| (f.id, f)));
        let functions: HashMap<_, _> = functions.collect::<Result<_>>()?;
        let mut frames = HashMap::default();
        for location in self.document.all::<proto::Location>(field::LOCATION) {
            let location = location?;
            let place = match mappings.get(&location.mapping) {
                Some(Mapped { module: None, .. }) => Place::Kernel,
                Some(Mapped { module: Some(module), .. }) if let Some(managed) = language_of(&module.path) => managed,
                Some(Mapped { module: Some(module), address_to_offset }) if !module.path.is_empty() => {
                    self.charge(module.path.len() + module.build_id.as_ref().map_or(0, String::len))?;
                    Place::File { module: module.clone(), offset: location.address.wrapping_add(*address_to_offset) }
                }
                _ => Place::of_plain_kind(&location.kind).unwrap_or(Place::Elsewhere),
            };
            let mut symbols = Vec::new();
            for line in location.lines.iter().rev().filter(|line| !location.unnamed && line.function != 0) {
                let function = functions.get(&line.function).ok_or_else(|| damaged("a function is missing"))?;
                let mut name = self.string(if function.name == 0 { function.system_name } else { function.name })?;
                if let Some(bare) = name.strip_suffix(Frame::KERNEL_SUFFIX).filter(|_| place == Place::Kernel) {
                    name = bare.into();
                }
                let file = Some(self.string(function.file)?).filter(|file| !file.is_empty());
                let [line, start_line] = [line.line, function.start_line].map(|it| u32::try_from(it).unwrap_or(0));
                symbols.push(Symbol { start_line, ..Symbol::new(name, file, Some(line)) });
            }
            // Reports will keep a self and a total value for each function and column, so charge for those too.
            self.charge(symbols.len().max(1) * self.types * size_of::<[u64; 2]>())?;
            let (function_start, is_runtime) = (location.function_start, location.is_runtime);
            frames.insert(location.id, self.profile.intern(Frame { place, symbols, function_start, is_runtime }));
        }
        Ok(frames)
    }

    fn stacks(&mut self, sums: impl Fn(&[u64]) -> Result<Sums>) -> Result<()> {
        let ids = self.frames()?;
        let text: Vec<usize> =
            self.profile.all_frames().map(|frame| frame.names().map(|name| name.len()).sum()).collect();
        let (no_cgroup, no_comm): (Arc<str>, Arc<str>) = (NO_CGROUP.into(), "".into());
        let samples = self.document.all::<proto::Sample>(field::SAMPLE);
        let kinds = self.profile.kinds();
        self.profile.stacks.reserve(samples.len());
        for sample in samples {
            let sample = sample?;
            ensure!(sample.values.len() == self.types, damaged("a sample has the wrong number of values"));
            let frames = sample.locations.iter().rev().map(|location| ids.get(location).copied());
            let frames: Arc<[_]> = frames.collect::<Option<_>>().ok_or_else(|| damaged("a location is missing"))?;
            let depth = frames.iter().map(|&id| self.profile.frame(id).symbols.len().max(1)).sum();
            load::limit(depth, MOST_DEPTH, "frames in one stack")?;
            load::limit(
                frames.iter().map(|id| text[id.0 as usize]).sum(),
                MOST_STACK_BYTES,
                "bytes of names in a stack",
            )?;
            self.charge(depth * size_of::<u32>())?;

            let mut stack =
                Stack { cgroup: no_cgroup.clone(), pid: 0, tid: 0, comm: no_comm.clone(), frames, weight_page: None };
            for proto::Label { key, text, number } in sample.labels {
                match &**self.document.string(key)? {
                    label::CGROUP => stack.cgroup = self.string(text)?,
                    label::COMM => stack.comm = self.string(text)?,
                    label::PID => stack.pid = number.try_into().unwrap_or(0),
                    // Other tools have this label on profiles that are no list of threads.
                    label::TID if self.document.records.contains_key(&field::REST) => {
                        stack.tid = number.try_into().unwrap_or(0)
                    }
                    label::WEIGHT_UP_TO => stack.weight_page = Some(bucket::page(number)),
                    _ => {}
                }
            }
            let mut sums = sums(&sample.values)?;
            sums.by_slice = slices::read_row(&sample.slices, &sums, &kinds, self.profile.timeline.len())?;
            self.profile.sums_mut(stack).merge(&sums);
        }
        Ok(())
    }
}
