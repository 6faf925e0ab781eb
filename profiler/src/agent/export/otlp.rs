//! OTLP profiles over HTTP: one profile for each cgroup and kind of value.
//!
//! Each is a request, since Pyroscope stores some profiles of a request and refuses others with one status for all.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Result;
use flate2::{Compression, write::GzEncoder};
use prost::Message;

use super::otlp_proto::{self as proto, text};
use super::otlp_tables::Tables;
use super::receiver::Receiver;
use super::series::{self, Series};
use super::{Failure, Interval, Part, Sink, host_name};
use crate::profile::Profile;

pub const PATH: &str = "/v1development/profiles";

pub struct Otlp {
    pub receiver: Receiver,
    pub labels: Vec<(String, String)>,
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
            let mut tables = Tables::new(profile, series.rows.len());
            let scope = Some(proto::Scope { name: "profiler".into(), version: env!("CARGO_PKG_VERSION").into() });
            let scopes = vec![proto::ScopeProfiles { scope, profiles: vec![tables.profile(&series)] }];
            let resources = vec![proto::ResourceProfiles { resource: Some(self.resource(&series, &host)), scopes }];
            let mut body = GzEncoder::new(Vec::new(), Compression::fast());
            body.write_all(&proto::Request { resources, dictionary: tables.dictionary() }.encode_to_vec())?;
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
