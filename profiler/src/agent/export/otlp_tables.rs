//! One OTLP profile, and the dictionary that it refers to.

use std::borrow::Cow;
use std::hash::Hash;

use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};
use prost::Message;
use prost::encoding::message;

use super::otlp_proto::{self as proto, dictionary_field as field, text};
use super::random_id;
use super::series::Series;
use super::types::CPU;
use crate::formats::pprof::unit_name;
use crate::formats::protobuf::{Distinct, delimited, packed};
use crate::profile::{Frame, Language, Place, Profile, Stack, sum};
use crate::proportion::divide;

/// A table of the dictionary: without repeats, and with the zero value first.
struct Table<T>(IndexSet<T, RandomState>);

impl<T: Default + Hash + Eq> Default for Table<T> {
    fn default() -> Self {
        Self([T::default()].into_iter().collect())
    }
}

impl<T: Hash + Eq> Table<T> {
    fn index(&mut self, entry: T) -> i32 {
        self.0.insert_full(entry).0 as i32
    }
}

/// The indices of the mapping and of the attribute that the frames of one file or runtime share.
#[derive(Clone, Copy)]
struct Origin {
    mapping: i32,
    frame_type: Option<i32>,
}

pub struct Tables<'a> {
    profile: &'a Profile,
    mappings: Table<proto::Mapping>,
    functions: Table<proto::Function>,
    strings: Table<Cow<'a, str>>,
    attributes: Table<proto::Attribute>,
    /// These two are most of a request, and are kept encoded.
    locations: Distinct,
    stacks: Distinct,
    /// By frame, its location, or 0 if it has not been met.
    met: Vec<i32>,
    origins: Vec<(&'a Place, Origin)>,
    threads: foldhash::HashMap<(&'a str, u32), [i32; 2]>,
    /// Room that is used again for each location and stack.
    location: proto::Location,
    encoded_location: Vec<u8>,
    rooms: [Vec<u8>; 2],
}

fn signed(value: u64) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}

impl<'a> Tables<'a> {
    /// For so many `rows` of `profile`.
    pub fn new(profile: &'a Profile, rows: usize) -> Self {
        let [locations, stacks] = [field::LOCATIONS, field::STACKS].map(|tag| {
            let mut table = Distinct::new(tag, rows);
            table.index(&[]);
            table
        });
        Self {
            profile,
            mappings: Table::default(),
            functions: Table::default(),
            strings: Table::default(),
            attributes: Table::default(),
            locations,
            stacks,
            met: vec![0; profile.frames.len()],
            origins: Vec::new(),
            threads: Default::default(),
            location: Default::default(),
            encoded_location: Vec::new(),
            rooms: Default::default(),
        }
    }

    fn attribute(&mut self, key: &'a str, value: proto::Value) -> i32 {
        self.attributes.index(proto::Attribute { key: self.strings.index(key.into()), value: Some(value) })
    }

    /// Each file is mapped at address 0, as in our pprof files, so an address is a file offset.
    fn origin(&mut self, place: &'a Place) -> Origin {
        const REMEMBERED: usize = 16;
        if let Some(&(_, origin)) = self.origins.iter().find(|(known, _)| known.has_file_of(place)) {
            return origin;
        }
        let mut mapping = 0;
        if let Place::File { module, .. } = place {
            let build_id = module.build_id.iter().map(|id| self.attribute("process.executable.build_id.gnu", text(id)));
            let attributes = build_id.collect();
            let file = self.strings.index(Cow::from(&module.path));
            mapping = self.mappings.index(proto::Mapping { limit: i64::MAX as u64, file, attributes });
        }
        let frame_type = match place {
            Place::File { .. } => Some("native"),
            Place::Kernel => Some("kernel"),
            Place::Managed(Language::Python) => Some("cpython"),
            Place::Managed(Language::Node) => Some("v8js"),
            Place::Managed(Language::Php) => Some("php"),
            Place::Managed(Language::Ruby) => Some("ruby"),
            Place::Managed(Language::Java) => Some("jvm"),
            Place::Generated | Place::Elsewhere => None,
        };
        let origin =
            Origin { mapping, frame_type: frame_type.map(|name| self.attribute("profile.frame.type", text(name))) };
        self.origins.truncate(REMEMBERED - 1);
        self.origins.insert(0, (place, origin));
        origin
    }

    fn location(&mut self, frame: &'a Frame) -> i32 {
        let Origin { mapping, frame_type } = self.origin(&frame.place);
        let location = &mut self.location;
        location.clear();
        location.mapping = mapping;
        location.address = if let Place::File { offset, .. } = frame.place { offset } else { 0 };
        location.attributes.extend(frame_type);
        for (index, name) in frame.names().enumerate() {
            let symbol = frame.symbols.get(index);
            let file = symbol.and_then(|it| it.file.as_deref()).map_or(0, |file| self.strings.index(file.into()));
            let function = self.functions.index(proto::Function { name: self.strings.index(name), file });
            location.lines.push(proto::Line { function, line: symbol.and_then(|it| it.line).unwrap_or(0).into() });
        }
        location.lines.reverse();
        self.encoded_location.clear();
        location.encode_raw(&mut self.encoded_location);
        self.locations.index(&self.encoded_location) as i32
    }

    /// The stack and the attributes, which together tell one sample from another. An attribute that it lacks is 0.
    fn identity(&mut self, stack: &'a Stack) -> (i32, [i32; 2]) {
        let [mut numbers, mut encoded] = std::mem::take(&mut self.rooms);
        let locations = stack.frames.iter().rev().map(|&id| {
            if self.met[id.0 as usize] == 0 {
                self.met[id.0 as usize] = self.location(self.profile.frame(id));
            }
            self.met[id.0 as usize] as u64
        });
        encoded.clear();
        packed(proto::STACK_LOCATIONS, locations, &mut numbers, &mut encoded);
        let index = self.stacks.index(&encoded) as i32;
        self.rooms = [numbers, encoded];
        let thread = (&*stack.comm, stack.pid);
        let attributes = self.threads.get(&thread).copied().unwrap_or_else(|| {
            let name = (!stack.comm.is_empty()).then(|| self.attribute("thread.name", text(&stack.comm)));
            let number = proto::Value { text: None, number: Some(stack.pid.into()) };
            let pid = (stack.pid != 0).then(|| self.attribute("process.pid", number));
            *self.threads.entry(thread).or_insert([name, pid].map(Option::unwrap_or_default))
        });
        (index, attributes)
    }

    fn value_type(&mut self, [name, unit]: [&'a str; 2]) -> proto::ValueType {
        proto::ValueType { name: self.strings.index(name.into()), unit: self.strings.index(unit_name(unit).into()) }
    }

    /// The profile of `series`, encoded.
    pub fn profile(&mut self, series: &'a Series) -> Vec<u8> {
        let profile = self.profile;
        let (column, kind) = (&profile.columns[series.column], &series.kind);
        let mut values = IndexMap::<_, u64, _>::with_capacity_and_hasher(series.rows.len(), RandomState::default());
        for (stack, sums) in &series.rows {
            crate::profile::add(values.entry(self.identity(stack)).or_default(), sums.values[series.column]);
        }
        let (total, samples) =
            (sum(values.values().copied()), sum(series.rows.iter().map(|(_, it)| it.samples)).max(1));
        // CPU time and off-CPU time have the types of OpenTelemetry's own profiler. Pyroscope files any other under its period's type.
        let (sample_type, period_type, period) = match &*kind.value {
            CPU => (["samples", "count"], Some([CPU, "ns"]), (total / samples).max(1)),
            "offcpu" => (["off_cpu", "ns"], None, 0),
            "delay" => (["delay", "ns"], Some([&*kind.profile, "count"]), 1),
            value => {
                let period = if column.is_memory() { column.sample_bytes } else { (total / samples).max(1) };
                ([value, &column.unit], Some([&*kind.profile, &column.unit]), period)
            }
        };
        if kind.value == CPU {
            // A count stands for so many periods, so the samples are shared out by the time that each stack has.
            let counts = Vec::from_iter(divide(samples, total, values.values().copied()));
            values.values_mut().zip(counts).for_each(|(value, count)| *value = count);
            values.retain(|_, count| *count > 0);
        }
        let head = proto::Profile {
            sample_type: Some(self.value_type(sample_type)),
            start_ns: profile.start_ns,
            duration_ns: profile.duration_ns,
            period_type: period_type.map(|names| self.value_type(names)),
            period: signed(period),
            id: random_id().into(),
        };
        let (mut out, mut sample) = (head.encode_to_vec(), proto::Sample { values: vec![0], ..Default::default() });
        for ((stack, attributes), value) in values {
            (sample.stack, sample.values[0]) = (stack, signed(value));
            sample.attributes.clear();
            sample.attributes.extend(attributes.into_iter().filter(|&index| index != 0));
            message::encode(proto::PROFILE_SAMPLES, &sample, &mut out);
        }
        out
    }

    /// The dictionary, encoded.
    pub fn dictionary(self) -> Vec<u8> {
        let mut out = Vec::new();
        self.mappings.0.iter().for_each(|mapping| message::encode(field::MAPPINGS, mapping, &mut out));
        out.extend_from_slice(&self.locations.encoded);
        self.functions.0.iter().for_each(|function| message::encode(field::FUNCTIONS, function, &mut out));
        delimited(field::LINKS, &[], &mut out);
        self.strings.0.iter().for_each(|text| delimited(field::STRINGS, text.as_bytes(), &mut out));
        self.attributes.0.iter().for_each(|attribute| message::encode(field::ATTRIBUTES, attribute, &mut out));
        out.extend_from_slice(&self.stacks.encoded);
        out
    }
}
