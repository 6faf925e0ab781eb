//! `block`: block I/O requests.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::Result;
use profiler_common::sources::block::Request;
use profiler_common::tables::{Control, Row};
use rustix::time::{ClockId, clock_gettime};

use super::{Description, Tracker};
use crate::bpf::{HashMap, Kernel, word};
use crate::profile::Resource;

/// A request that has been open for this long was completed unseen. Drivers give up on one far sooner.
const LONGEST_REQUEST: Duration = Duration::from_secs(600);

pub const BLOCK: Description = Description {
    name: "block",
    help: "block I/O requests, by the cgroup that caused them, with whose were ahead",
    meaning: "time for a block I/O request",
    needs: |request, needs| {
        needs.setting("BLOCK", &request.spans[0].number).map("REQUESTS", 16_384 + 256 * request.possible_cpus);
        needs.map("DEVICES", 4096);
        needs.tracepoint("block_rq_complete", "request_done").tracepoint("block_getrq", "request_made");
    },
    start: Some(|kernel, _, _| Ok(Box::new(OpenRequests(HashMap::open(&kernel.object, "REQUESTS")?)))),
    blames: Some(Resource::Device),
    ..Description::DEFAULT
};

struct OpenRequests(HashMap<u64, Request>);

impl Tracker for OpenRequests {
    /// Makes room for new requests by removing those whose end was missed. They count as lost.
    fn sweep(&mut self, kernel: &Kernel, _: bool) -> Result<Vec<Row>> {
        let now = Duration::try_from(clock_gettime(ClockId::Monotonic))?;
        let missed = self.0.take(|request| Duration::from_nanos(request.since) + LONGEST_REQUEST < now)?;
        let lost = missed.iter().map(|(_, request)| request.in_target).sum();
        word!(kernel.control, 0, Control, spans_lost).fetch_add(lost, SeqCst);
        Ok(Vec::new())
    }
}
