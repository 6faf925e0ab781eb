//! OTLP profiles over HTTP: one profile for each cgroup and kind of value.
//!
//! Each is a request, since Pyroscope stores some profiles of a request and refuses others with one status for all.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::io::Write;

use anyhow::Result;
use flate2::{Compression, write::GzEncoder};
use foldhash::fast::RandomState;
use indexmap::IndexSet;
use prost::Message;

use super::otlp_proto as proto;
use super::receiver::Receiver;
use super::series::{self, Series};
use super::types::CPU;
use super::{Failure, Interval, Part, Sink, host_name, random_id};
use crate::formats::pprof::unit_name;
use crate::profile::{Frame, Language, Place, Profile, Stack, sum};
use crate::proportion::divide;

pub const PATH: &str = "/v1development/profiles";

pub struct Otlp {
    pub receiver: Receiver,
    pub labels: Vec<(String, String)>,
}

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

    fn entries(self) -> Vec<T> {
        self.0.into_iter().collect()
    }
}

#[derive(Default)]
struct Tables {
    mappings: Table<proto::Mapping>,
    locations: Table<proto::Location>,
    functions: Table<proto::Function>,
    strings: Table<String>,
    attributes: Table<proto::Attribute>,
    stacks: Table<proto::Stack>,
    /// The location of each frame that has been met.
    met: foldhash::HashMap<u32, i32>,
}

fn text(text: &str) -> proto::Value {
    proto::Value { text: Some(text.into()), number: None }
}

fn signed(value: u64) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}

impl Tables {
    fn attribute(&mut self, key: &str, value: proto::Value) -> i32 {
        self.attributes.index(proto::Attribute { key: self.strings.index(key.into()), value: Some(value) })
    }

    /// Each file is mapped at address 0, as in our pprof files, so an address is a file offset.
    fn location(&mut self, frame: &Frame) -> i32 {
        let mut location = proto::Location::default();
        if let Place::File { module, offset } = &frame.place {
            let build_id = module.build_id.iter().map(|id| self.attribute("process.executable.build_id.gnu", text(id)));
            let attributes = build_id.collect();
            let file = self.strings.index(module.path.clone());
            location.mapping = self.mappings.index(proto::Mapping { limit: i64::MAX as u64, file, attributes });
            location.address = *offset;
        }
        let frame_type = match frame.place {
            Place::File { .. } => Some("native"),
            Place::Kernel => Some("kernel"),
            Place::Managed(Language::Python) => Some("cpython"),
            Place::Managed(Language::Node) => Some("v8js"),
            Place::Managed(Language::Php) => Some("php"),
            Place::Managed(Language::Ruby) => Some("ruby"),
            Place::Managed(Language::Java) => Some("jvm"),
            Place::Generated | Place::Elsewhere => None,
        };
        location.attributes.extend(frame_type.map(|name| self.attribute("profile.frame.type", text(name))));
        for (index, name) in frame.names().enumerate() {
            let symbol = frame.symbols.get(index);
            let file = self.strings.index(symbol.and_then(|symbol| symbol.file.as_deref()).unwrap_or_default().into());
            let function = self.functions.index(proto::Function { name: self.strings.index(name.into()), file });
            location.lines.push(proto::Line { function, line: symbol.and_then(|it| it.line).unwrap_or(0).into() });
        }
        location.lines.reverse();
        self.locations.index(location)
    }

    /// The stack and the attributes, which together tell one sample from another.
    fn identity(&mut self, profile: &Profile, stack: &Stack) -> (i32, Vec<i32>) {
        let mut locations = Vec::new();
        for &id in stack.frames.iter().rev() {
            let location = self.met.get(&id.0).copied().unwrap_or_else(|| self.location(profile.frame(id)));
            self.met.insert(id.0, location);
            locations.push(location);
        }
        let mut attributes = Vec::new();
        if !stack.comm.is_empty() {
            attributes.push(self.attribute("thread.name", text(&stack.comm)));
        }
        if stack.pid != 0 {
            attributes.push(self.attribute("process.pid", proto::Value { text: None, number: Some(stack.pid.into()) }));
        }
        (self.stacks.index(proto::Stack { locations }), attributes)
    }

    fn value_type(&mut self, [name, unit]: [&str; 2]) -> proto::ValueType {
        proto::ValueType { name: self.strings.index(name.into()), unit: self.strings.index(unit_name(unit).into()) }
    }

    fn profile(&mut self, profile: &Profile, series: &Series) -> proto::Profile {
        let (column, kind) = (&profile.columns[series.column], &series.kind);
        let mut values = BTreeMap::<_, u64>::new();
        for (stack, sums) in &series.rows {
            crate::profile::add(values.entry(self.identity(profile, stack)).or_default(), sums.values[series.column]);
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
        let sample = |((stack, attributes), value)| proto::Sample { stack, attributes, values: vec![signed(value)] };
        proto::Profile {
            sample_type: Some(self.value_type(sample_type)),
            samples: values.into_iter().map(sample).collect(),
            start_ns: profile.start_ns,
            duration_ns: profile.duration_ns,
            period_type: period_type.map(|names| self.value_type(names)),
            period: signed(period),
            id: random_id().into(),
        }
    }

    fn dictionary(self) -> proto::Dictionary {
        proto::Dictionary {
            mappings: self.mappings.entries(),
            locations: self.locations.entries(),
            functions: self.functions.entries(),
            links: vec![()],
            strings: self.strings.entries(),
            attributes: self.attributes.entries(),
            stacks: self.stacks.entries(),
        }
    }
}

impl Otlp {
    /// A cgroup, in the terms of OpenTelemetry's semantic conventions.
    fn resource(&self, series: &Series, host: &str) -> proto::Resource {
        let service = series.service_name();
        let mut all = BTreeMap::from([("service.name", &*service), ("host.name", host)]);
        all.extend(self.labels.iter().map(|(name, value)| (&**name, &**value)));
        all.insert("process.linux.cgroup", series.cgroup);
        if let Some(container) = series.container {
            let [name, pod, namespace] = match &container.pod {
                _ if container.runtime == "ecs" => ["container.name", "aws.ecs.task.id", "aws.ecs.task.family"],
                Some(_) => ["k8s.container.name", "k8s.pod.name", "k8s.namespace.name"],
                None => ["container.name", "k8s.pod.name", "k8s.namespace.name"],
            };
            let known = [
                ("container.id", &container.id),
                (name, &container.name),
                (pod, &container.pod),
                (namespace, &container.namespace),
            ];
            all.extend(known.into_iter().filter_map(|(key, value)| Some((key, value.as_deref()?))));
        }
        let attributes =
            all.into_iter().map(|(key, value)| proto::KeyValue { key: key.into(), value: Some(text(value)) });
        proto::Resource { attributes: attributes.collect() }
    }
}

impl Sink for Otlp {
    fn encode(&self, profile: &Profile) -> Result<Vec<Part>> {
        let host = host_name();
        let part = |series: Series| {
            let mut tables = Tables::default();
            let scope = Some(proto::Scope { name: "profiler".into(), version: env!("CARGO_PKG_VERSION").into() });
            let scopes = vec![proto::ScopeProfiles { scope, profiles: vec![tables.profile(profile, &series)] }];
            let resources = vec![proto::ResourceProfiles { resource: Some(self.resource(&series, &host)), scopes }];
            let mut body = GzEncoder::new(Vec::new(), Compression::fast());
            body.write_all(&proto::Request { resources, dictionary: Some(tables.dictionary()) }.encode_to_vec())?;
            Ok(Part { body: body.finish()?, samples: series.counted_samples })
        };
        series::of(profile).into_iter().map(part).collect()
    }

    /// The specification allows another attempt after four statuses alone, and none after a partial success. It also does
    /// after gRPC's `Unavailable`, which Pyroscope gives as the text of a 500 while it restarts.
    fn deliver(&self, body: &[u8], _: Interval) -> Result<(), Failure> {
        let headers = [("content-type", "application/x-protobuf"), ("content-encoding", "gzip")];
        let passes = |status, text: &str| {
            matches!(status, 429 | 502..=504) || status == 500 && text.contains("code = Unavailable")
        };
        let answer = self.receiver.post(&headers, body, passes)?;
        match proto::Response::decode(&answer[..]).ok().and_then(|response| response.partial_success) {
            Some(partial) if partial.rejected_profiles > 0 => {
                Err(Failure::Final(format!("the receiver rejected a profile: {:.200}", partial.message)))
            }
            _ => Ok(()),
        }
    }
}
