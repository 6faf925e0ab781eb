//! Pyroscope's `push.v1` API, over the Connect protocol: one pprof profile for each cgroup and kind of value.
//!
//! Pyroscope stores each series of a request by itself, but answers for all of them at once, and does not notice one that comes
//! again. So each series is a request.

use std::collections::BTreeMap;

use anyhow::Result;
use prost::Message;

use super::receiver::Receiver;
use super::{Failure, Interval, Part, Sink, host_name, random_id, series};
use crate::agent::metrics::owner;
use crate::profile::{Column, Profile, Stack, Sums};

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

/// Pyroscope makes a series of each label on a sample, so only the thread's name stays.
fn pprof(whole: &Profile, series: &series::Series) -> Result<Vec<u8>> {
    let (rows, column) = (&series.rows, series.column);
    let samples = rows.iter().map(|(_, sums)| sums.samples).sum();
    let columns = vec![Column { samples, ..whole.columns[column].clone() }];
    let mut part = Profile { start_ns: whole.start_ns, duration_ns: whole.duration_ns, columns, ..Profile::default() };
    let mut ids = vec![None; whole.frames.len()];
    for (stack, sums) in rows {
        let own = stack
            .frames
            .iter()
            .map(|&id| *ids[id.0 as usize].get_or_insert_with(|| part.intern(whole.shared_frame(id).clone())));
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
    series.kind.write_pprof(&part, &mut bytes)?;
    Ok(bytes)
}

fn uuid() -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(random_id()));
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}

impl Sink for Pyroscope {
    fn encode(&self, profile: &Profile) -> Result<Vec<Part>> {
        let host = host_name();
        let part = |series: series::Series| {
            let service = series.service_name();
            let mut labels = BTreeMap::from([("service_name", &*service), ("instance", &*host)]);
            labels.extend(self.labels.iter().map(|(name, value)| (&**name, &**value)));
            owner(series.cgroup, series.container).for_each(|(name, value)| _ = labels.insert(name, value));
            labels.insert("__name__", &series.kind.profile);
            let labels =
                labels.iter().map(|(&name, &value)| Label { name: name.into(), value: value.into() }).collect();
            let samples = vec![Sample { pprof: pprof(profile, &series)?, id: uuid() }];
            let body = Request { series: vec![Series { labels, samples }] }.encode_to_vec();
            Ok(Part { body, samples: series.counted_samples })
        };
        series::of(profile).into_iter().map(part).collect()
    }

    fn deliver(&self, body: &[u8], _: Interval) -> Result<(), Failure> {
        let headers = [("content-type", "application/proto"), ("connect-protocol-version", "1")];
        self.receiver.post(&headers, body, |status, _| matches!(status, 408 | 429 | 500..)).map(drop)
    }
}
