//! Pyroscope's `push.v1` API, over the Connect protocol: one pprof profile for each cgroup and kind of value.

use std::collections::BTreeMap;

use anyhow::Result;
use prost::Message;

use super::receiver::Receiver;
use super::{Failure, Payload, Rows, Sink, host_name, random_id, series, service_name, type_name};
use crate::agent::metrics::owner;
use crate::formats::{self, Format};
use crate::profile::{Column, Profile, Stack, Sums};
use crate::views::View;

pub const PATH: &str = "/push.v1.PusherService/Push";

#[derive(Message)]
struct Request {
    #[prost(message, repeated, tag = "1")]
    series: Vec<Series>,
}

#[derive(Message)]
struct Series {
    #[prost(message, repeated, tag = "1")]
    labels: Vec<Label>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
}

#[derive(Message)]
struct Label {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    value: String,
}

#[derive(Message)]
struct Sample {
    #[prost(bytes = "vec", tag = "1")]
    pprof: Vec<u8>,
    #[prost(string, tag = "2")]
    id: String,
}

pub struct Pyroscope {
    pub receiver: Receiver,
    pub labels: Vec<(String, String)>,
}

/// One column of `rows`, under the type `name`. Pyroscope makes a series of each label on a sample, so only the
/// thread's name stays.
fn pprof(whole: &Profile, rows: &Rows, column: usize, name: String) -> Result<Vec<u8>> {
    let samples = rows.iter().map(|(_, sums)| sums.samples).sum();
    let columns = vec![Column { key: name, samples, ..whole.columns[column].clone() }];
    let mut part = Profile { start_ns: whole.start_ns, duration_ns: whole.duration_ns, columns, ..Profile::default() };
    let mut ids = foldhash::HashMap::default();
    for (stack, sums) in rows {
        let own = stack.frames.iter().map(|&id| *ids.entry(id).or_insert_with(|| part.intern(whole.frame(id).clone())));
        let stack = Stack {
            cgroup: "".into(),
            pid: 0,
            tid: 0,
            comm: stack.comm.clone(),
            frames: own.collect(),
            weight_page: None,
        };
        part.sums_mut(stack).add(&Sums::new(sums.samples, vec![sums.values[column]]));
    }
    let mut bytes = Vec::new();
    formats::render(&part, Format::Pprof, &View::default(), &mut bytes)?;
    Ok(bytes)
}

fn uuid() -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(random_id()));
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}

impl Sink for Pyroscope {
    fn encode(&self, profile: &Profile) -> Result<Option<Vec<u8>>> {
        let (mut request, host) = (Request::default(), host_name());
        for (path, columns) in series(profile) {
            let (container, service) =
                (profile.cgroups.get(path).and_then(|cgroup| cgroup.container.as_ref()), service_name(profile, path));
            for (column, rows) in columns {
                let name = type_name(profile, &profile.columns[column]);
                let is_memory = profile.columns[column].is_memory();
                let metric = if is_memory {
                    "memory"
                } else if name == "cpu" {
                    "process_cpu"
                } else {
                    &name
                };
                let mut labels = BTreeMap::from([("service_name", &*service), ("instance", &*host)]);
                labels.extend(self.labels.iter().map(|(name, value)| (&**name, &**value)));
                owner(path, container).for_each(|(name, value)| _ = labels.insert(name, value));
                labels.insert("__name__", metric);
                let labels = labels.iter().map(|(&name, &value)| Label { name: name.into(), value: value.into() });
                request.series.push(Series {
                    labels: labels.collect(),
                    samples: vec![Sample { pprof: pprof(profile, &rows, column, name)?, id: uuid() }],
                });
            }
        }
        Ok((!request.series.is_empty()).then(|| request.encode_to_vec()))
    }

    fn deliver(&self, payload: &Payload) -> Result<(), Failure> {
        let headers = [("content-type", "application/proto"), ("connect-protocol-version", "1")];
        self.receiver.post(&headers, &payload.body, |status| matches!(status, 408 | 429 | 500..)).map(drop)
    }
}
