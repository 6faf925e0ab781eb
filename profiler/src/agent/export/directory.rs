//! A file for each interval, in a directory whose oldest files make room for new ones.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::SystemTime;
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
    listing: Mutex<Listing>,
}

/// A day's files take longer to list than an interval takes to name. So they are listed again only when someone else has changed the
/// directory, and once in so many intervals in case its time did not show that.
const LIST_EVERY: u32 = 240;

#[derive(Default)]
struct Listing {
    /// Our files with their sizes, oldest first. Names alone do not tell that order, once the clock has been set back.
    files: VecDeque<(PathBuf, u64)>,
    /// How many at its end this run has written.
    written: usize,
    /// The directory's time after the last write, if that has succeeded; and the writes since it was listed.
    modified: Option<SystemTime>,
    age: u32,
}

impl Listing {
    fn refresh(&mut self, directory: &Path) -> Result<()> {
        self.age += 1;
        if self.modified.take().is_some_and(|time| Some(time) == modified(directory)) && self.age < LIST_EVERY {
            return Ok(());
        }
        let entries =
            fs::read_dir(directory)?.flatten().filter(|entry| entry.file_name().to_str().is_some_and(is_ours));
        let mut sizes: BTreeMap<_, _> =
            entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?.len()))).collect();
        let written = self.files.iter().skip(self.files.len().saturating_sub(self.written));
        let latest = Vec::from_iter(written.filter_map(|(path, _)| sizes.remove_entry(path)));
        (self.written, self.age) = (latest.len(), 0);
        self.files = sizes.into_iter().chain(latest).collect();
        Ok(())
    }

    /// Gives the size of that file, if there is one.
    fn remove_oldest(&mut self) -> Result<Option<u64>> {
        let Some((file, size)) = self.files.front().cloned() else { return Ok(None) };
        fs::remove_file(&file).with_context(|| format!("cannot remove {}", file.display()))?;
        self.files.pop_front();
        self.written = self.written.min(self.files.len());
        Ok(Some(size))
    }
}

fn modified(directory: &Path) -> Option<SystemTime> {
    directory.metadata().ok()?.modified().ok()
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
        Ok(Self { path, most_bytes, listing: Mutex::default() })
    }

    fn write(&self, body: &[u8], interval: Interval) -> Result<()> {
        fs::create_dir_all(&self.path)?;
        let (mut listing, needed) = (lock(&self.listing), body.len() as u64);
        listing.refresh(&self.path)?;
        let mut bytes = listing.files.iter().map(|(_, size)| size).sum::<u64>() + needed;
        while bytes > self.most_bytes
            && let Some(size) = listing.remove_oldest()?
        {
            bytes -= size;
        }
        let (path, mut freed) = (self.path.join(file_name(interval.start_ns, interval.has_oom_kill)), 0);
        while let Err(error) = Destination::open(&path).and_then(|to| to.write(|out| Ok(out.write_all(body)?))) {
            // If twice the room does not help, something else is filling the disk, and would take all our files.
            if !is_disk_full(&error) || freed >= 2 * needed {
                return Err(error);
            }
            freed += listing.remove_oldest()?.ok_or(error)?;
        }
        listing.files.retain(|(other, _)| other.as_os_str() != path.as_os_str());
        listing.files.push_back((path, needed));
        (listing.written, listing.modified) = (listing.written + 1, modified(&self.path));
        Ok(())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_holds_while_others_add_and_remove_files() {
        const SECOND_NS: u64 = 1_000_000_000;
        let folder = tempfile::tempdir().unwrap();
        let directory = Directory::open(folder.path().into(), 30).unwrap();
        let path = |second: u64| folder.path().join(file_name(second * SECOND_NS, false));
        let write = |second: u64| {
            directory.write(&[0; 10], Interval { start_ns: second * SECOND_NS, has_oom_kill: false }).unwrap();
            Vec::from_iter((0..10).filter(|&second| path(second).exists()))
        };
        // A file system's clock may not have moved since the agent's last write.
        let mark_change = || fs::File::open(&folder).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        assert_eq!([5, 6, 1, 2].map(write)[3], [1, 2, 6], "the clock was set back");
        fs::remove_file(path(1)).unwrap();
        mark_change();
        assert_eq!(write(3), [2, 3, 6]);
        fs::write(path(9), [0; 10]).unwrap();
        mark_change();
        assert_eq!(write(4), [2, 3, 4]);
    }
}
