//! The events of a recording. Each one's `perf_event_attr` says which fields its records have.

use anyhow::{Result, bail, ensure};
use foldhash::HashMap;
use perf_event_open_sys::bindings as abi;

use super::fields::{Fields, damaged};
use super::file::Record;
use crate::formats::load::{self, MOST_COLUMNS};

#[derive(Default)]
pub struct Events {
    pub all: Vec<Attr>,
    /// In the same order, with their modifiers.
    pub names: Vec<String>,
    /// An event has an id for each CPU and thread that it was opened on.
    by_id: HashMap<u64, usize>,
}

#[derive(Clone, Copy)]
pub struct Attr {
    pub kind: u32,
    pub config: u64,
    period: u64,
    sample_type: u64,
    read_format: u64,
    flags: u64,
    branch_sample_type: u64,
    user_registers: u64,
    interrupt_registers: u64,
}

#[derive(Default)]
pub struct Sample<'a> {
    pub event: usize,
    pub address: Option<u64>,
    pub pid: u32,
    pub tid: u32,
    pub period: u64,
    /// The id and the running count of each event that was read with it.
    pub counts: Vec<(u64, u64)>,
    pub chain: &'a [[u8; 8]],
    pub weight: Option<u64>,
    pub cgroup: Option<u64>,
}

impl Attr {
    const INHERIT: u64 = 1 << 1;
    const FREQUENCY: u64 = 1 << 10;
    const SAMPLE_ID_ALL: u64 = 1 << 18;
    const EXCLUDE_CALLCHAIN_USER: u64 = 1 << 22;

    fn has(&self, field: abi::perf_event_sample_format) -> bool {
        self.sample_type & u64::from(field) != 0
    }

    /// How many of these fields its samples have.
    fn count(&self, fields: &[abi::perf_event_sample_format]) -> usize {
        fields.iter().filter(|&&field| self.has(field)).count()
    }

    /// Its counts are those of one thread, though threads share its ids.
    pub fn counts_by_thread(&self) -> bool {
        self.flags & Self::INHERIT != 0 && self.has(abi::PERF_SAMPLE_READ)
    }

    /// It was recorded with `--call-graph dwarf` or `lbr`, which leave it to perf to find the callers in user space.
    pub fn leaves_callers_to_perf(&self) -> bool {
        let has_calls = self.branch_sample_type & u64::from(abi::PERF_SAMPLE_BRANCH_CALL_STACK) != 0;
        self.has(abi::PERF_SAMPLE_STACK_USER) || self.has(abi::PERF_SAMPLE_BRANCH_STACK) && has_calls
    }

    pub fn lacks_user_callers(&self) -> bool {
        self.leaves_callers_to_perf()
            || self.has(abi::PERF_SAMPLE_CALLCHAIN) && self.flags & Self::EXCLUDE_CALLCHAIN_USER != 0
    }

    pub fn is_software(&self, config: abi::perf_sw_ids) -> bool {
        self.kind == abi::PERF_TYPE_SOFTWARE && self.config == u64::from(config)
    }

    pub fn is_clock(&self) -> bool {
        self.is_software(abi::PERF_COUNT_SW_CPU_CLOCK) || self.is_software(abi::PERF_COUNT_SW_TASK_CLOCK)
    }

    /// That of samples which do not have their own. At a frequency it is known only for a clock.
    fn fixed_period(&self) -> Result<u64> {
        match self.flags & Self::FREQUENCY {
            0 => Ok(self.period),
            _ if self.is_clock() => Ok(1_000_000_000 / self.period.max(1)),
            _ => bail!("its samples were taken at a frequency and have no periods; record it without --no-period"),
        }
    }

    fn read_counts(&self, body: &mut Fields) -> Result<Vec<(u64, u64)>> {
        let has = |field: abi::perf_event_read_format| self.read_format & u64::from(field) != 0;
        let times =
            u64::from(has(abi::PERF_FORMAT_TOTAL_TIME_ENABLED)) + u64::from(has(abi::PERF_FORMAT_TOTAL_TIME_RUNNING));
        let (first, mut counts) = (body.u64()?, Vec::new());
        body.words(times)?;
        // A group begins with its size, and a lone event with its count.
        for _ in 0..if has(abi::PERF_FORMAT_GROUP) { first } else { 1 } {
            let count = body.u64_if(has(abi::PERF_FORMAT_GROUP))?.unwrap_or(first);
            counts.extend(body.u64_if(has(abi::PERF_FORMAT_ID))?.map(|id| (id, count)));
            body.u64_if(has(abi::PERF_FORMAT_LOST))?;
        }
        Ok(counts)
    }

    /// Passes over the raw data, the branches, and the copies of user registers and of the stack.
    fn skip_copies(&self, body: &mut Fields) -> Result<()> {
        if self.has(abi::PERF_SAMPLE_RAW) {
            let size = body.u32()?;
            body.bytes(size.into())?;
        }
        if let Some(branches) = body.u64_if(self.has(abi::PERF_SAMPLE_BRANCH_STACK))? {
            let has = |field: u32| u64::from(self.branch_sample_type & u64::from(field) != 0);
            body.words(has(abi::PERF_SAMPLE_BRANCH_HW_INDEX))?;
            body.words(branches.saturating_mul(3 + has(abi::PERF_SAMPLE_BRANCH_COUNTERS)))?;
        }
        self.skip_registers(abi::PERF_SAMPLE_REGS_USER, self.user_registers, body)?;
        if let Some(size @ 1..) = body.u64_if(self.has(abi::PERF_SAMPLE_STACK_USER))? {
            body.bytes(size.saturating_add(8))?;
        }
        Ok(())
    }

    fn skip_registers(&self, field: abi::perf_event_sample_format, mask: u64, body: &mut Fields) -> Result<()> {
        if let Some(1..) = body.u64_if(self.has(field))? {
            body.words(mask.count_ones().into())?;
        }
        Ok(())
    }
}

impl Events {
    pub fn add(&mut self, attr: &[u8], ids: &[[u8; 8]]) -> Result<()> {
        // The structure has grown over the years.
        let word = |index: usize| attr.as_chunks().0.get(index).map_or(0, |&bytes| u64::from_le_bytes(bytes));
        self.by_id.extend(ids.iter().map(|&id| (u64::from_le_bytes(id), self.all.len())));
        self.all.push(Attr {
            kind: word(0) as u32,
            config: word(1),
            period: word(2),
            sample_type: word(3),
            read_format: word(4),
            flags: word(5),
            branch_sample_type: word(9),
            user_registers: word(10),
            interrupt_registers: word(12),
        });
        load::limit(self.by_id.len(), load::MOST_RECORDS, "ids of events")?;
        load::limit(self.all.len(), MOST_COLUMNS, "events")
    }

    pub fn add_names(&mut self, mut data: Fields) -> Result<()> {
        let (count, attr_bytes) = (data.u32()?, data.u32()?);
        self.names.clear();
        load::limit(count as usize, MOST_COLUMNS, "events")?;
        for _ in 0..count {
            let (_attr, ids, name_bytes) = (data.bytes(attr_bytes.into())?, data.u32()?, data.u32()?);
            self.names.push(Fields(data.bytes(name_bytes.into())?).text());
            data.words(ids.into())?;
        }
        Ok(())
    }

    pub fn is_off_cpu(&self, event: usize) -> bool {
        self.names.get(event).is_some_and(|name| name.starts_with("offcpu-time"))
    }

    pub fn with_id(&self, id: u64) -> Result<usize> {
        self.by_id.get(&id).copied().ok_or_else(|| damaged("a sample is of no known event"))
    }

    /// A sample has its id at the same place whatever its event, and any other record at the same distance from its end.
    fn of(&self, record: &Record) -> Result<usize> {
        use abi::{
            PERF_SAMPLE_ADDR, PERF_SAMPLE_CPU, PERF_SAMPLE_IP, PERF_SAMPLE_STREAM_ID, PERF_SAMPLE_TID, PERF_SAMPLE_TIME,
        };
        let (first, words) = (&self.all[0], record.body.0.as_chunks().0);
        let (before, after) = match first.has(abi::PERF_SAMPLE_IDENTIFIER) {
            _ if self.all.len() == 1 => return Ok(0),
            true => (0, 0),
            false if !first.has(abi::PERF_SAMPLE_ID) => return Err(damaged("its events cannot be told apart")),
            false => (
                first.count(&[PERF_SAMPLE_IP, PERF_SAMPLE_TID, PERF_SAMPLE_TIME, PERF_SAMPLE_ADDR]),
                first.count(&[PERF_SAMPLE_STREAM_ID, PERF_SAMPLE_CPU]),
            ),
        };
        let id = |word: Option<&[u8; 8]>| self.with_id(word.map_or(0, |&bytes| u64::from_le_bytes(bytes)));
        match record.kind {
            abi::PERF_RECORD_SAMPLE => id(words.get(before)),
            // Those that perf has made up have the id 0.
            _ => Ok(id(words.iter().nth_back(after)).unwrap_or(0)),
        }
    }

    /// By the recording's own clock, or 0.
    pub fn time_of(&self, record: &Record) -> Result<u64> {
        use abi::{
            PERF_SAMPLE_CPU, PERF_SAMPLE_ID, PERF_SAMPLE_IDENTIFIER, PERF_SAMPLE_IP, PERF_SAMPLE_STREAM_ID,
            PERF_SAMPLE_TID,
        };
        let (attr, mut words) = (&self.all[self.of(record)?], record.body.0.as_chunks().0.iter());
        let word = match record.kind {
            _ if !attr.has(abi::PERF_SAMPLE_TIME) => None,
            abi::PERF_RECORD_SAMPLE => {
                words.nth(attr.count(&[PERF_SAMPLE_IDENTIFIER, PERF_SAMPLE_IP, PERF_SAMPLE_TID]))
            }
            _ if attr.flags & Attr::SAMPLE_ID_ALL == 0 => None,
            _ => words.nth_back(attr.count(&[
                PERF_SAMPLE_ID,
                PERF_SAMPLE_STREAM_ID,
                PERF_SAMPLE_CPU,
                PERF_SAMPLE_IDENTIFIER,
            ])),
        };
        Ok(word.map_or(0, |&bytes| u64::from_le_bytes(bytes)))
    }

    /// The fields come in the order that `linux/perf_event.h` gives for `PERF_RECORD_SAMPLE`.
    pub fn sample<'a>(&self, record: &Record<'a>) -> Result<Sample<'a>> {
        let (event, mut body) = (self.of(record)?, record.body);
        let (attr, mut sample) = (&self.all[event], Sample { event, ..Sample::default() });
        ensure!(
            !self.is_off_cpu(event) || !attr.has(abi::PERF_SAMPLE_RAW),
            "it has the --off-cpu samples of a newer perf, which cannot be read; use `profiler latency offcpu --stacks`"
        );
        let skip = |body: &mut Fields, fields: &[_]| body.words(attr.count(fields) as u64).map(drop);
        skip(&mut body, &[abi::PERF_SAMPLE_IDENTIFIER])?;
        sample.address = body.u64_if(attr.has(abi::PERF_SAMPLE_IP))?;
        if attr.has(abi::PERF_SAMPLE_TID) {
            (sample.pid, sample.tid) = (body.u32()?, body.u32()?);
        }
        skip(&mut body, &[abi::PERF_SAMPLE_TIME, abi::PERF_SAMPLE_ADDR, abi::PERF_SAMPLE_ID])?;
        skip(&mut body, &[abi::PERF_SAMPLE_STREAM_ID, abi::PERF_SAMPLE_CPU])?;
        sample.period = body.u64_if(attr.has(abi::PERF_SAMPLE_PERIOD))?.map_or_else(|| attr.fixed_period(), Ok)?;
        if attr.has(abi::PERF_SAMPLE_READ) {
            sample.counts = attr.read_counts(&mut body)?;
        }
        if let Some(depth) = body.u64_if(attr.has(abi::PERF_SAMPLE_CALLCHAIN))? {
            sample.chain = body.words(depth)?;
        }
        attr.skip_copies(&mut body)?;
        // The structure has other latencies in its upper half.
        let structure = body.u64_if(attr.has(abi::PERF_SAMPLE_WEIGHT_STRUCT))?.map(|all| all & 0xffff_ffff);
        sample.weight = body.u64_if(attr.has(abi::PERF_SAMPLE_WEIGHT))?.or(structure);
        skip(&mut body, &[abi::PERF_SAMPLE_DATA_SRC, abi::PERF_SAMPLE_TRANSACTION])?;
        attr.skip_registers(abi::PERF_SAMPLE_REGS_INTR, attr.interrupt_registers, &mut body)?;
        skip(&mut body, &[abi::PERF_SAMPLE_PHYS_ADDR])?;
        sample.cgroup = body.u64_if(attr.has(abi::PERF_SAMPLE_CGROUP))?;
        Ok(sample)
    }
}
