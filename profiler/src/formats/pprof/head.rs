//! The first bytes of a saved file. They say when it is from, and have its chart.

use std::io::Read;

use anyhow::{Result, bail};
use prost::Message;
use prost::encoding::decode_key;

use super::proto::{self, field};
use super::read::{Value, damaged, next_field};
use super::slices;
use crate::profile::time::{Chart, Span, Timeline};

const FIRST_BYTES: u64 = 1 << 10;
const MOST_BYTES: usize = 64 << 20;

#[derive(Debug, Default)]
pub struct Head {
    /// A file that has no slices has one here, for all of its time. It is empty if the time is unknown.
    pub timeline: Timeline,
    pub chart: Option<Chart>,
}

impl Head {
    /// Reads no more of the `unpacked` file than it has to, and the chart only if that is wanted.
    pub fn read(mut unpacked: impl Read, wants_chart: bool) -> Result<Self> {
        let mut bytes = Vec::new();
        while bytes.len() < MOST_BYTES {
            let is_all = unpacked.by_ref().take(FIRST_BYTES.max(bytes.len() as u64)).read_to_end(&mut bytes)? == 0;
            match Self::parse(&bytes, wants_chart) {
                Err(_) if !is_all => {}
                parsed => return parsed,
            }
        }
        bail!("its chart is too large")
    }

    fn parse(mut bytes: &[u8], wants_chart: bool) -> Result<Self> {
        let (mut head, mut start_ns, mut duration_ns) = (Self::default(), 0, 0);
        loop {
            let (tag, _) = decode_key(&mut &*bytes).map_err(damaged)?;
            if [field::SAMPLE, field::REST].contains(&tag) || tag == field::CHART && !wants_chart {
                break;
            }
            match next_field(&mut bytes)? {
                (field::FORMAT_VERSION, Value::Number(version)) if version > proto::FORMAT_VERSION => return Ok(head),
                (field::TIME_NANOS, Value::Number(ns)) => start_ns = ns,
                (field::DURATION_NANOS, Value::Number(ns)) => duration_ns = ns,
                (field::TIMELINE, Value::Bytes(record)) => {
                    head.timeline = slices::read_timeline(Message::decode(record).map_err(damaged)?)?;
                }
                (field::CHART, Value::Bytes(record)) => {
                    head.chart =
                        Some(slices::read_chart(Message::decode(record).map_err(damaged)?, head.timeline.clone())?);
                    break;
                }
                _ => {}
            }
        }
        if head.timeline.is_empty() && start_ns > 0 {
            head.timeline.add(Span::around(&head.timeline.covered).unwrap_or(Span::new(start_ns, duration_ns)));
        }
        Ok(head)
    }
}
