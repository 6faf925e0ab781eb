//! A file for each interval, in a directory whose oldest files make room for new ones.

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::sync::Mutex;
use std::{fs, io};

use anyhow::{Context, Result};

use super::{Failure, Interval, Part, Sink};
use crate::agent::{lock, say};
use crate::formats::file::Destination;
use crate::formats::{self, Format};
use crate::history::{file_name, named_start_ms};
use crate::profile::{Measure, Profile};
use crate::views::View;

pub struct Directory {
    path: PathBuf,
    most_bytes: u64,
    /// The files of this run that are still there, in the order in which they were written.
    written: Mutex<Vec<PathBuf>>,
}

/// No other file is counted or removed.
fn is_ours(name: &str) -> bool {
    named_start_ms(name).is_some()
}

fn is_disk_full(error: &anyhow::Error) -> bool {
    let kind = error.root_cause().downcast_ref().map(io::Error::kind);
    matches!(kind, Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
}

impl Directory {
    /// Makes the directory if need be, and checks that it can be written. A full disk may not stay so.
    pub fn open(path: PathBuf, most_bytes: u64) -> Result<Self> {
        let made = fs::create_dir_all(&path).with_context(|| format!("cannot make the directory {}", path.display()));
        match made.and_then(|()| Destination::open(&path.join(file_name(0, false)))) {
            Err(error) if is_disk_full(&error) => {
                say(&format!("note: the disk of {} is full; its oldest profiles will make room", path.display()));
            }
            opened => _ = opened?,
        }
        Ok(Self { path, most_bytes, written: Mutex::default() })
    }

    /// Our files with their sizes, oldest first. Names alone do not tell, once the clock has been set back.
    fn files(&self) -> Result<VecDeque<(PathBuf, u64)>> {
        let entries =
            fs::read_dir(&self.path)?.flatten().filter(|entry| entry.file_name().to_str().is_some_and(is_ours));
        let mut sizes: BTreeMap<_, _> =
            entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?.len()))).collect();
        let (mut written, mut latest) = (lock(&self.written), Vec::new());
        written.retain(|path| sizes.remove_entry(path).map(|file| latest.push(file)).is_some());
        Ok(sizes.into_iter().chain(latest).collect())
    }

    fn write(&self, body: &[u8], interval: Interval) -> Result<()> {
        fs::create_dir_all(&self.path)?;
        let (mut files, needed) = (self.files()?, body.len() as u64);
        let mut bytes = files.iter().map(|(_, size)| size).sum::<u64>() + needed;
        let mut remove_oldest = || {
            let Some((file, size)) = files.pop_front() else { return Ok(None) };
            fs::remove_file(&file).map(|()| Some(size)).with_context(|| format!("cannot remove {}", file.display()))
        };
        while bytes > self.most_bytes
            && let Some(size) = remove_oldest()?
        {
            bytes -= size;
        }
        let (path, mut freed) = (self.path.join(file_name(interval.start_ns, interval.has_oom_kill)), 0);
        loop {
            match Destination::open(&path).and_then(|to| to.write(|out| Ok(out.write_all(body)?))) {
                // If twice the room does not help, something else is filling the disk, and would take all our files.
                Err(error) if is_disk_full(&error) && freed < 2 * needed => freed += remove_oldest()?.ok_or(error)?,
                written => return written.map(|()| lock(&self.written).push(path)),
            }
        }
    }
}

impl Sink for Directory {
    fn encode(&self, profile: &Profile) -> Result<Vec<Part>> {
        let mut bytes = Vec::new();
        formats::render(profile, Format::Pprof, &View::default(), &mut bytes)?;
        Ok(vec![Part { body: bytes, samples: Measure::Samples.total(profile) }])
    }

    fn deliver(&self, body: &[u8], interval: Interval) -> Result<(), Failure> {
        if body.len() as u64 > self.most_bytes {
            return Err(Failure::Final("one interval is larger than --output-dir-size".into()));
        }
        let failed = |error: anyhow::Error| format!("cannot write to {}: {}", self.path.display(), error.root_cause());
        self.write(body, interval).map_err(|error| Failure::Down(failed(error)))
    }
}
