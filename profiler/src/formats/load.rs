//! Reading a profile back: ours, perf's, or another tool's pprof or folded stacks, gzipped or not.
//!
//! The content decides what a file is, not its name. Every limit on what a file may hold is here.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use flate2::read::MultiGzDecoder;

pub use super::pprof::Head;
use super::{folded, perf_data, pprof};
use crate::profile::{Profile, add};
use crate::units::{amount, grouped};

/// The size of a file, before and after it is unpacked.
const MOST_BYTES: u64 = 512 << 20;
/// The guard against gzip bombs: a file may unpack to this many times its size, or to `SMALL` if that is more. Real
/// profiles expand up to about 50 times, and a run of zeros about 1,000 times.
const MOST_EXPANSION: u64 = 250;
const SMALL: u64 = 32 << 20;
/// Functions in one stack.
pub const MOST_DEPTH: usize = 16_384;
/// Lines of folded stacks; samples, locations, functions and strings of pprof.
pub const MOST_RECORDS: usize = 8_000_000;
pub const MOST_COLUMNS: usize = 256;
pub const MOST_SLICES: usize = 65_536;
/// How much of a file is read at a time for its head. All that is read is also unpacked.
const HEAD_BYTES: usize = 1 << 10;

/// The cgroup of stacks from a tool that records none.
pub const NO_CGROUP: &str = "[unknown]";

const GZIP: &[u8] = b"\x1f\x8b";

/// Reads the profile at `path`; `-` is stdin.
pub fn read(path: &Path) -> Result<Profile> {
    bytes(path).and_then(|bytes| parse(&bytes)).with_context(|| format!("cannot read {}", path.display()))
}

/// What the first bytes of the file at `path` say. That is nothing unless this profiler has saved it.
pub fn head(path: &Path, wants_chart: bool) -> Head {
    let unpacked = |file| flate2::bufread::GzDecoder::new(io::BufReader::with_capacity(HEAD_BYTES, file));
    File::open(path).ok().and_then(|file| Head::read(unpacked(file), wants_chart).ok()).unwrap_or_default()
}

fn bytes(path: &Path) -> Result<Vec<u8>> {
    let too_large = || format!("it is larger than the limit of {}", amount(MOST_BYTES, "bytes"));
    if path == Path::new("-") {
        return at_most(io::stdin().lock(), MOST_BYTES)?.with_context(too_large);
    }
    let file = File::open(path)?;
    ensure!(file.metadata()?.len() <= MOST_BYTES, too_large());
    at_most(file, MOST_BYTES)?.with_context(too_large)
}

/// All that `source` holds, unless that is more than `limit`.
fn at_most(source: impl Read, limit: u64) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    source.take(limit + 1).read_to_end(&mut bytes)?;
    Ok((bytes.len() as u64 <= limit).then_some(bytes))
}

/// The profile in the content of a file.
pub fn parse(bytes: &[u8]) -> Result<Profile> {
    if !bytes.starts_with(GZIP) {
        return parse_unpacked(bytes, bytes.len());
    }
    parse_unpacked(&unpack(MultiGzDecoder::new(bytes), bytes.len())?, bytes.len())
}

/// All that a `decoder` makes of so many packed bytes.
pub fn unpack(decoder: impl Read, packed_bytes: usize) -> Result<Vec<u8>> {
    let limit = (packed_bytes as u64 * MOST_EXPANSION).clamp(SMALL, MOST_BYTES);
    match at_most(decoder, limit) {
        Ok(Some(unpacked)) => Ok(unpacked),
        Ok(None) => bail!("it unpacks to more than {}, the limit for a file of its size", amount(limit, "bytes")),
        Err(error) => bail!("it is damaged or cut short ({error}); copy or capture it again"),
    }
}

fn parse_unpacked(bytes: &[u8], file_bytes: usize) -> Result<Profile> {
    ensure!(!bytes.is_empty(), "it is empty");
    if perf_data::has_magic(bytes) {
        return perf_data::read(bytes, file_bytes);
    }
    // Every pprof file holds a zero byte, the length of its first string, which must be empty. Text has none unless it
    // is UTF-16, which is recognised by its byte order mark.
    if bytes.contains(&0) && encoding_rs::Encoding::for_bom(bytes).is_none() {
        return pprof::read(bytes);
    }
    folded::read(&encoding_rs::UTF_8.decode(bytes).0)
}

/// Refuses more than `limit` of `what`.
pub fn limit(count: usize, limit: usize, what: &str) -> Result<()> {
    ensure!(count <= limit, "it has more than {} {what}, which is the limit", grouped(limit as u64));
    Ok(())
}

/// Fills in the totals of a profile from another tool, which gave only stacks.
pub fn add_totals(profile: &mut Profile) {
    for (stack, sums) in &profile.stacks {
        add(&mut profile.samples.seen, sums.samples);
        let totals = &mut profile.cgroups.entry(stack.cgroup.clone()).or_default().values;
        for (column, &value) in profile.columns.iter().zip(&sums.values) {
            add(totals.entry(column.key.clone()).or_default(), value);
        }
    }
    profile.samples.kept = profile.samples.seen;
    profile.columns.iter_mut().for_each(|column| column.samples = profile.samples.seen);
}
