//! The layout of a perf.data file: its events, its records, and the "features" in which perf describes the recording.
//!
//! A file has sections for these. What `perf record -o -` writes has only records, of which some carry the rest.

use std::collections::HashMap;
use std::io::Read;

use anyhow::{Result, bail, ensure};
use perf_event_open_sys::bindings::{PERF_RECORD_MISC_CPUMODE_MASK, PERF_RECORD_MISC_KERNEL};
use ruzstd::decoding::StreamingDecoder;

use super::events::Events;
use super::fields::{Fields, damaged};
use crate::binaries::headers::hex;
use crate::formats::load::{self, MOST_RECORDS};

pub const MAGIC: &[u8] = b"PERFILE2";
pub const BIG_ENDIAN_MAGIC: &[u8] = b"2ELIFREP";
/// The name of the kernel's mapping, which that of a symbol follows.
pub const KERNEL: &str = "[kernel.kallsyms]";
const PIPE_HEADER_BYTES: u64 = 16;

/// The kinds of record that perf adds to the kernel's.
mod kind {
    pub const FIRST: u32 = 64;
    pub const ATTR: u32 = 64;
    pub const TRACING_DATA: u32 = 66;
    pub const BUILD_ID: u32 = 67;
    pub const AUXTRACE: u32 = 71;
    pub const FEATURE: u32 = 80;
    pub const COMPRESSED: u32 = 81;
    pub const COMPRESSED2: u32 = 83;
    /// With room for those of later versions.
    pub const LAST: u32 = 127;
}

mod feature {
    pub const BUILD_ID: u64 = 2;
    pub const EVENT_DESC: u64 = 12;
    pub const DIR_FORMAT: u64 = 24;
    pub const CLOCK_DATA: u64 = 29;
}

#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub kind: u32,
    pub misc: u16,
    pub body: Fields<'a>,
}

#[derive(Default)]
pub struct File<'a> {
    pub events: Events,
    /// The kernel's.
    pub records: Vec<Record<'a>>,
    /// By path.
    pub build_ids: HashMap<String, String>,
    /// What to add to a record's time for the time since 1970. perf stores it only with `-k`.
    pub to_clock_ns: Option<u64>,
    /// It holds a hardware trace, such as Intel PT's or Arm SPE's.
    pub has_trace: bool,
    /// The records that `-z` has compressed, as one stream.
    compressed: Vec<u8>,
}

fn next_record<'a>(data: &mut Fields<'a>) -> Result<Record<'a>> {
    let (kind, misc, size) = (data.u32()?, data.u16()?, data.u16()?);
    let size = size.checked_sub(8).ok_or_else(|| damaged("a record has no valid size"))?;
    Ok(Record { kind, misc, body: Fields(data.bytes(size.into())?) })
}

/// The part of `whole` whose offset and size come next in `table`.
fn section<'a>(whole: &'a [u8], table: &mut Fields) -> Result<Fields<'a>> {
    let (offset, size) = (table.u64()? as usize, table.u64()? as usize);
    whole.get(offset..).and_then(|rest| rest.get(..size)).map(Fields).ok_or_else(|| damaged("it ends inside a section"))
}

impl<'a> File<'a> {
    /// `unpacked` is where compressed records go. How much that may be depends on the size of the file on disk.
    pub fn parse(bytes: &'a [u8], file_bytes: usize, unpacked: &'a mut Vec<u8>) -> Result<Self> {
        let (mut file, mut header) = (Self::default(), Fields(bytes));
        ensure!(header.bytes(8)? == MAGIC, "it is a perf.data file from a big-endian machine, which cannot be read");
        match header.u64()? {
            PIPE_HEADER_BYTES => file.add_records(header)?,
            _ => file.add_sections(bytes, header)?,
        }
        if !file.compressed.is_empty() {
            // perf never ends the stream, so an empty last block is added.
            let stream = std::mem::take(&mut file.compressed);
            let decoder = StreamingDecoder::new(stream.chain(&[1, 0, 0][..])).map_err(damaged)?;
            *unpacked = load::unpack(decoder, file_bytes)?;
            file.add_records(Fields(unpacked))?;
        }
        ensure!(!file.events.all.is_empty(), damaged("it has no events"));
        Ok(file)
    }

    fn add_sections(&mut self, whole: &'a [u8], mut header: Fields) -> Result<()> {
        let (entry_bytes, mut entries) = (header.u64()?, section(whole, &mut header)?);
        while !entries.0.is_empty() {
            let attr = entries.bytes(entry_bytes.saturating_sub(16))?;
            self.events.add(attr, section(whole, &mut entries)?.0.as_chunks().0)?;
        }
        let data = section(whole, &mut header)?;
        ensure!(
            !data.0.is_empty(),
            "it is a perf.data file that perf has not finished; let `perf record` end, or stop it with Ctrl-C and not with SIGKILL"
        );
        self.add_records(data)?;
        // After the records comes a table with a section for each feature whose bit is set.
        let mut table = Fields(&whole[data.0.as_ptr_range().end.addr() - whole.as_ptr().addr()..]);
        let bits = &header.bytes(16 + 32)?[16..];
        for feature in (0..256).filter(|bit| bits[bit / 8] >> (bit % 8) & 1 == 1) {
            self.add_feature(feature as u64, section(whole, &mut table)?)?;
        }
        Ok(())
    }

    fn add_records(&mut self, mut data: Fields<'a>) -> Result<()> {
        while !data.0.is_empty() {
            let record @ Record { kind, mut body, .. } = next_record(&mut data)?;
            match kind {
                1..kind::FIRST => self.records.push(record),
                kind::ATTR => {
                    let size = Fields(body.0.get(4..).unwrap_or_default()).u32()?;
                    self.events.add(body.bytes(size.into())?, body.0.as_chunks().0)?;
                }
                // These two are followed by data that their size leaves out.
                kind::TRACING_DATA => _ = data.bytes(body.u32()?.into())?,
                kind::AUXTRACE => self.has_trace = data.bytes(body.u64()?).map(|_| true)?,
                kind::BUILD_ID => self.add_build_id(record)?,
                kind::FEATURE => self.add_feature(body.u64()?, body)?,
                kind::COMPRESSED => self.compressed.extend(body.0),
                kind::COMPRESSED2 => self.compressed.extend(body.u64().and_then(|size| body.bytes(size))?),
                _ if (kind::FIRST..=kind::LAST).contains(&kind) => {}
                _ => return Err(damaged("a record has no valid type")),
            }
            load::limit(self.records.len(), MOST_RECORDS, "records")?;
        }
        Ok(())
    }

    fn add_feature(&mut self, feature: u64, mut data: Fields) -> Result<()> {
        match feature {
            feature::BUILD_ID => {
                while !data.0.is_empty() {
                    self.add_build_id(next_record(&mut data)?)?;
                }
            }
            feature::EVENT_DESC => self.events.add_names(data)?,
            feature::DIR_FORMAT => bail!("it is one part of what `perf record --threads` wrote; record without that"),
            feature::CLOCK_DATA => {
                let (_version_and_clock, since_1970_ns, own_ns) = (data.u64()?, data.u64()?, data.u64()?);
                self.to_clock_ns = Some(since_1970_ns.wrapping_sub(own_ns));
            }
            _ => {}
        }
        Ok(())
    }

    fn add_build_id(&mut self, Record { misc, mut body, .. }: Record) -> Result<()> {
        const HAS_SIZE: u16 = 1 << 15;
        let (_pid, room) = (body.u32()?, body.bytes(24)?);
        let size = if misc & HAS_SIZE == 0 { 20 } else { room[20].min(20) };
        // Where perf has found the kernel's debug file, it has that one's path.
        let is_kernel = u32::from(misc) & PERF_RECORD_MISC_CPUMODE_MASK == PERF_RECORD_MISC_KERNEL
            && body.text().contains("vmlinux");
        let path = if is_kernel { KERNEL.into() } else { body.text() };
        self.build_ids.extend(hex(&room[..size.into()]).map(|id| (path, id)));
        Ok(())
    }
}
