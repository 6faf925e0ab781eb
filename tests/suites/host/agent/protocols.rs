//! Decoding pushes with the message types that Pyroscope and OpenTelemetry publish.

use std::collections::BTreeMap;
use std::io::Read;

use flate2::read::GzDecoder;
use prost::Message;

pub use published::collector::profiles::v1development as otlp_service;
use published::common::v1::{AnyValue, any_value::Value};
pub use published::google;
use published::push;

#[allow(clippy::all, clippy::allow_attributes_without_reason, dead_code, reason = "this is others' generated code")]
mod published {
    macro_rules! nest {
        ($source:literal $file:literal) => { include!(concat!(env!($source), $file)); };
        ($source:literal $file:literal $outer:ident $($inner:ident)*) => {
            pub mod $outer { nest!($source $file $($inner)*); }
        };
    }
    nest!("PYROSCOPE_SOURCE" "/src/encode/gen/google.rs" google);
    nest!("PYROSCOPE_SOURCE" "/src/encode/gen/push.rs" push);
    nest!("PYROSCOPE_SOURCE" "/src/encode/gen/types.rs" types);
    nest!("OTLP_SOURCE" "/src/proto/tonic/opentelemetry.proto.common.v1.rs" common v1);
    nest!("OTLP_SOURCE" "/src/proto/tonic/opentelemetry.proto.resource.v1.rs" resource v1);
    nest!("OTLP_SOURCE" "/src/proto/tonic/opentelemetry.proto.profiles.v1development.rs" profiles v1development);
    nest!("OTLP_SOURCE" "/src/proto/tonic/opentelemetry.proto.collector.profiles.v1development.rs"
        collector profiles v1development);
}

/// One kind of value, of one cgroup, in one interval.
#[derive(Debug, Default)]
pub struct Series {
    pub labels: BTreeMap<String, String>,
    /// As `type/unit`.
    pub kind: String,
    pub period_kind: String,
    pub period: u64,
    pub start_ns: u64,
    pub duration_ns: u64,
    /// By the thread's name and the functions from root to leaf, with semicolons between.
    pub stacks: BTreeMap<String, u64>,
    /// OTLP carries this only for CPU time.
    pub samples: u64,
}

impl Series {
    fn add(&mut self, thread: &str, mut leaf_first: Vec<String>, value: i64) {
        leaf_first.push(thread.into());
        leaf_first.reverse();
        *self.stacks.entry(leaf_first.join(";")).or_default() += u64::try_from(value).unwrap();
    }
}

fn gunzip(bytes: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    GzDecoder::new(bytes).read_to_end(&mut plain).unwrap();
    plain
}

/// The types of a pprof file's values, and then that of its period.
pub fn pprof_types(file: &[u8]) -> String {
    let profile = google::Profile::decode(&gunzip(file)[..]).unwrap();
    let text = |index: i64| &profile.string_table[index as usize];
    let kind = |kind: &google::ValueType| format!("{}/{}", text(kind.r#type), text(kind.unit));
    let values = Vec::from_iter(profile.sample_type.iter().map(kind));
    format!("{} per {}", values.join(" "), kind(profile.period_type.as_ref().unwrap()))
}

pub fn pyroscope(body: &[u8]) -> Vec<Series> {
    let decode = |pushed: push::RawProfileSeries| {
        let [raw] = &pushed.samples[..] else { panic!("not one profile in a series") };
        let profile = google::Profile::decode(&gunzip(&raw.raw_profile)[..]).unwrap();
        let text = |index: i64| profile.string_table[index as usize].clone();
        let types: Vec<_> =
            profile.sample_type.iter().map(|it| format!("{}/{}", text(it.r#type), text(it.unit))).collect();
        let period = profile.period_type.as_ref().unwrap();
        let counted = if types[1] == "delay/nanoseconds" { "contentions/count" } else { "samples/count" };
        assert_eq!((types.len(), &*types[0], raw.id.len()), (2, counted, 36));
        let mut series = Series {
            labels: pushed.labels.into_iter().map(|label| (label.name, label.value)).collect(),
            kind: types[1].clone(),
            period_kind: format!("{}/{}", text(period.r#type), text(period.unit)),
            period: profile.period as u64,
            start_ns: profile.time_nanos as u64,
            duration_ns: profile.duration_nanos as u64,
            ..Series::default()
        };
        for sample in &profile.sample {
            let lines =
                sample.location_id.iter().flat_map(|&id| &profile.location.iter().find(|it| it.id == id).unwrap().line);
            let names =
                lines.map(|line| text(profile.function.iter().find(|it| it.id == line.function_id).unwrap().name));
            assert!(sample.label.iter().all(|label| text(label.key) == "comm"));
            let thread = sample.label.first().map(|label| text(label.str));
            series.add(&thread.unwrap_or_default(), names.collect(), sample.value[1]);
            series.samples += sample.value[0] as u64;
        }
        series
    };
    push::PushRequest::decode(body).unwrap().series.into_iter().map(decode).collect()
}

fn shown(value: &Option<AnyValue>) -> String {
    match value.clone().unwrap().value.unwrap() {
        Value::StringValue(text) => text,
        other => panic!("{other:?} is no text"),
    }
}

pub fn otlp(body: &[u8]) -> Vec<Series> {
    let plain = gunzip(body);
    let request = otlp_service::ExportProfilesServiceRequest::decode(&plain[..]).unwrap();
    assert_eq!(request.encoded_len(), plain.len(), "some field is unknown to the published types");
    let tables = request.dictionary.unwrap();
    let zeroth = [
        tables.mapping_table[0].encoded_len(),
        tables.location_table[0].encoded_len(),
        tables.function_table[0].encoded_len(),
        tables.link_table[0].encoded_len(),
        tables.string_table[0].len(),
        tables.attribute_table[0].encoded_len(),
        tables.stack_table[0].encoded_len(),
    ];
    assert_eq!(zeroth, [0; 7], "each table must begin with its zero value");
    let text = |index: i32| tables.string_table[index as usize].clone();
    let mut all = Vec::new();
    for resource in request.resource_profiles {
        let attributes = resource.resource.unwrap().attributes;
        for profile in resource.scope_profiles.into_iter().flat_map(|scope| scope.profiles) {
            let (kind, period) = (profile.sample_type.unwrap(), profile.period_type.unwrap_or_default());
            assert_eq!(profile.profile_id.len(), 16);
            let mut series = Series {
                labels: attributes.iter().map(|pair| (pair.key.clone(), shown(&pair.value))).collect(),
                kind: format!("{}/{}", text(kind.type_strindex), text(kind.unit_strindex)),
                period_kind: format!("{}/{}", text(period.type_strindex), text(period.unit_strindex)),
                period: profile.period as u64,
                start_ns: profile.time_unix_nano,
                duration_ns: profile.duration_nano,
                ..Series::default()
            };
            for sample in profile.samples {
                let locations = tables.stack_table[sample.stack_index as usize].location_indices.iter();
                let lines = locations.flat_map(|&index| &tables.location_table[index as usize].lines);
                let names = lines.map(|line| text(tables.function_table[line.function_index as usize].name_strindex));
                let mut attributes = sample.attribute_indices.iter().map(|&it| &tables.attribute_table[it as usize]);
                let thread = attributes.find(|it| text(it.key_strindex) == "thread.name").map(|it| shown(&it.value));
                series.add(&thread.unwrap_or_default(), names.collect(), sample.values.iter().sum());
            }
            // Time that no sample has carried is sent as one period.
            if series.kind == "samples/count" && !series.stacks.keys().all(|stack| stack.ends_with("[unsampled]")) {
                series.samples = series.stacks.values().sum();
            }
            all.push(series);
        }
    }
    all
}
