//! Reading what `perf record` wrote. Its samples are added up as `perf report` does, and named from this machine's files.
//!
//! [`file`] finds the records, [`events`] decodes samples, [`tasks`] and [`frames`] turn addresses into frames, and [`rows`] sums.

mod events;
mod fields;
mod file;
mod frames;
mod rows;
mod tasks;
#[cfg(test)]
mod tests;

use anyhow::Result;
use perf_event_open_sys::bindings as abi;

use self::file::{File, Record};
use self::rows::Rows;
use self::tasks::Tasks;
use crate::profile::time::Span;
use crate::profile::{Profile, add};
use crate::units::counted;

/// `perf record --off-cpu` gives its samples times from here up, so that they come last.
const OFF_CPU_TIME: u64 = u64::MAX << 32;
/// A flag of samples that are "lost" because the user's `--filter` did not want them.
const DROPPED_BY_FILTER: u16 = 1 << 15;

pub fn has_magic(bytes: &[u8]) -> bool {
    [file::MAGIC, file::BIG_ENDIAN_MAGIC].iter().any(|magic| bytes.starts_with(magic))
}

/// `file_bytes` is the size that they had before they were unpacked.
pub fn read(bytes: &[u8], file_bytes: usize) -> Result<Profile> {
    let mut unpacked = Vec::new();
    let File { events, records, build_ids, to_clock_ns, has_trace, .. } =
        File::parse(bytes, file_bytes, &mut unpacked)?;
    // Each CPU has a buffer of its own, so a sample may come in the file before the mapping that it is in.
    let mut records =
        records.into_iter().map(|record| Ok((events.time_of(&record)?, record))).collect::<Result<Vec<_>>>()?;
    records.sort_by_key(|&(time_ns, _)| time_ns);
    let is_timed = |(ns, it): &&(u64, Record)| it.kind == abi::PERF_RECORD_SAMPLE && (1..OFF_CPU_TIME).contains(ns);
    let span = match (records.iter().find(is_timed), records.iter().rfind(is_timed)) {
        (Some(&(start_ns, _)), Some(&(last_ns, _))) => Span { start_ns, end_ns: last_ns + 1 },
        _ => Span::new(0, 0),
    };
    let to_clock_ns = to_clock_ns.filter(|_| span.start_ns > 0);
    let (mut tasks, mut rows) = (Tasks::new(build_ids), Rows::new(&events, span, to_clock_ns));
    // Newer versions of perf report each loss in both ways.
    let mut lost = [0; 2];
    for (time_ns, mut record) in records {
        match record.kind {
            abi::PERF_RECORD_SAMPLE => rows.add(&events.sample(&record)?, record.misc, time_ns, &mut tasks)?,
            abi::PERF_RECORD_LOST => add(&mut lost[0], record.body.u64().and_then(|_id| record.body.u64())?),
            abi::PERF_RECORD_LOST_SAMPLES if record.misc & DROPPED_BY_FILTER == 0 => {
                add(&mut lost[1], record.body.u64()?)
            }
            _ => tasks.follow(record)?,
        }
    }
    let mut profile = rows.finish(tasks);
    if let lost @ 1.. = lost[0].max(lost[1]) {
        profile.note(format!(
            "perf lost {} while it recorded, which no total has; give it a larger -m",
            counted(lost, "record")
        ));
    }
    if has_trace {
        profile.note(
            "the hardware's trace in this recording is not read; `perf inject --itrace` makes samples of it".into(),
        );
    }
    Ok(profile)
}
