//! Names for generated code, from the `/tmp/perf-PID.map` that a JIT writes: lines of `START SIZE NAME`.
//!
//! A map only grows, often for days. So each is read on from where the last batch stopped, and only the positions of
//! its names are kept.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use crate::binaries::jit::map_path;
use crate::binaries::{JitProcess, LONGEST_NAME, Notes, text};

/// Of more new text than this, only the end is read: the newest lines describe the code that runs.
const MOST_READ: u64 = 64 << 20;
/// Over all maps; about 50 bytes each.
const MOST_ENTRIES: usize = 400_000;
/// Also the longest line.
const BLOCK: usize = 64 << 10;
const UNUSED_FOR: Duration = Duration::from_secs(300);
/// File times are coarser than a process's start time.
const CLOCK_SLACK: Duration = Duration::from_secs(1);

/// By device and inode, with the time of last use.
#[derive(Default)]
pub struct PerfMaps(HashMap<(u64, u64), (PerfMap, Instant)>);

#[derive(Default)]
pub struct PerfMap {
    /// By start. No two overlap.
    entries: BTreeMap<u64, Entry>,
    /// The end of the last whole line that was read.
    position: u64,
    /// The bytes before `position`. If they change, the file was written anew.
    seam: Vec<u8>,
    /// Some lines were left out for want of room.
    partial: bool,
}

#[derive(Clone, Copy)]
struct Entry {
    end: u64,
    name_offset: u64,
}

impl PerfMaps {
    pub(super) fn name(&mut self, process: &JitProcess, addresses: &[u64], notes: &mut Notes) -> Vec<Option<Arc<str>>> {
        let path = map_path(process.pid);
        let names = self.read(process, &path, addresses, notes).inspect_err(|error| {
            if error.kind() != io::ErrorKind::NotFound {
                notes.add(format!("generated code has no names: its process's {path} was not read ({error})"));
            }
        });
        names.unwrap_or_else(|_| vec![None; addresses.len()])
    }

    fn read(
        &mut self,
        process: &JitProcess,
        path: &str,
        at: &[u64],
        notes: &mut Notes,
    ) -> io::Result<Vec<Option<Arc<str>>>> {
        let opened = process.root.open(Path::new(path));
        let file = opened.map(|file| Arc::new(file.into())).or_else(|error| process.held.clone().ok_or(error))?;
        let metadata = file.metadata()?;
        let oldest = UNIX_EPOCH + Duration::from_nanos(process.start_ns).saturating_sub(CLOCK_SLACK);
        if metadata.modified()? < oldest {
            return Err(io::Error::other("it is older than the process"));
        }
        let key = (metadata.dev(), metadata.ino());
        let mut map = self.0.remove(&key).map(|(map, _)| map).unwrap_or_default();
        map.catch_up(&file, metadata.len())?;
        if map.partial {
            notes.add(format!("a process's {path} is too large to read whole; only its newest lines are used"));
        }
        let names = at.iter().map(|address| map.name(&file, *address)).collect();
        while self.0.values().map(|(map, _)| map.entries.len()).sum::<usize>() + map.entries.len() > MOST_ENTRIES {
            let Some((&oldest, _)) = self.0.iter().min_by_key(|(_, (_, used))| *used) else { break };
            self.0.remove(&oldest);
        }
        self.0.insert(key, (map, Instant::now()));
        Ok(names)
    }

    pub fn sweep(&mut self) {
        self.0.retain(|_, (_, used)| used.elapsed() < UNUSED_FOR);
    }
}

impl PerfMap {
    pub fn catch_up(&mut self, file: &File, size: u64) -> io::Result<()> {
        let mut seam = vec![0; self.seam.len()];
        if file.read_exact_at(&mut seam, self.position - self.seam.len() as u64).is_err() || seam != self.seam {
            *self = Self::default();
        }
        let mut next = self.position;
        let mut mid_line = size.saturating_sub(next) > MOST_READ;
        if mid_line {
            // What is skipped may have replaced any of the code known so far.
            *self = Self { partial: true, ..Self::default() };
            next = size - MOST_READ;
        }
        let mut block = vec![0; BLOCK];
        while next < size {
            let count = file.read_at(&mut block, next)?;
            let Some(last) = block[..count].iter().rposition(|byte| *byte == b'\n') else {
                if count < BLOCK {
                    break;
                }
                (next, mid_line) = (next + BLOCK as u64, true);
                continue;
            };
            for line in block[..=last].split_inclusive(|byte| *byte == b'\n') {
                next += line.len() as u64;
                if let Some((start, end, rest)) = parse(line).filter(|_| !mid_line) {
                    self.insert(start, Entry { end, name_offset: next - rest as u64 });
                }
                mid_line = false;
            }
            (self.position, self.seam) = (next, block[last.saturating_sub(255)..=last].to_vec());
        }
        Ok(())
    }

    /// New code ends the life of all code that it overlaps.
    fn insert(&mut self, start: u64, entry: Entry) {
        while let Some((&older, _)) = self.entries.range(..entry.end).next_back().filter(|(_, it)| it.end > start) {
            self.entries.remove(&older);
        }
        self.entries.insert(start, entry);
        if self.entries.len() > MOST_ENTRIES {
            let mut offsets: Vec<u64> = self.entries.values().map(|entry| entry.name_offset).collect();
            let median = *offsets.select_nth_unstable(MOST_ENTRIES / 2).1;
            self.entries.retain(|_, entry| entry.name_offset >= median);
            self.partial = true;
        }
    }

    pub fn name(&self, file: &File, address: u64) -> Option<Arc<str>> {
        let (_, entry) = self.entries.range(..=address).next_back().filter(|(_, entry)| address < entry.end)?;
        let mut name = [0; 8 * LONGEST_NAME];
        let count = file.read_at(&mut name, entry.name_offset).ok()?;
        let name = name[..count].split(|byte| *byte == b'\n').next()?.trim_ascii_end();
        (!name.is_empty()).then(|| text(name).into())
    }
}

/// The start and end in a line, and how many of its bytes remain from the name on.
fn parse(line: &[u8]) -> Option<(u64, u64, usize)> {
    fn number(text: &[u8]) -> Option<(u64, &[u8])> {
        let (digits, rest) = text.split_at(text.iter().position(u8::is_ascii_whitespace)?);
        let digits = digits.strip_prefix(b"0x").or(digits.strip_prefix(b"0X")).unwrap_or(digits);
        Some((u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?, rest.trim_ascii_start()))
    }
    let (start, rest) = number(line.trim_ascii_start())?;
    let (size, name) = number(rest)?;
    (size > 0 && !name.is_empty()).then_some((start, start.checked_add(size)?, name.len()))
}
