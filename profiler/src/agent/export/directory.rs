//! A file for each interval, in a directory whose oldest files make room for new ones.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use super::{Failure, Parcel, Sink};
use crate::output::file::Destination;
use crate::output::{self, Format, View};
use crate::profile::Profile;

pub struct Directory {
    path: PathBuf,
    most_bytes: u64,
}

/// Names sort by time, and have no colon for scp or tar to stumble over.
fn file_name(start_ns: u64) -> String {
    let time = humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + Duration::from_nanos(start_ns));
    format!("profile-{}.pb.gz", time.to_string().replace([':', '-'], ""))
}

/// Whether [`file_name`] could have made `name`. No other file is counted or removed.
fn is_ours(name: &str) -> bool {
    let shape = |name: &str| name.replace(|c: char| c.is_ascii_digit(), "0");
    shape(name) == shape(&file_name(0))
}

impl Directory {
    /// Makes the directory if need be, and checks that it can be written.
    pub fn open(path: PathBuf, most_bytes: u64) -> Result<Self> {
        fs::create_dir_all(&path).with_context(|| format!("cannot make the directory {}", path.display()))?;
        Destination::open(&path.join(file_name(0)))?;
        Ok(Self { path, most_bytes })
    }

    fn write(&self, parcel: &Parcel) -> Result<()> {
        fs::create_dir_all(&self.path)?;
        let entries =
            fs::read_dir(&self.path)?.flatten().filter(|entry| entry.file_name().to_str().is_some_and(is_ours));
        let mut files: Vec<_> =
            entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?.len()))).collect();
        files.sort_unstable();
        let mut bytes = files.iter().map(|(_, size)| size).sum::<u64>() + parcel.body.len() as u64;
        for (file, size) in files {
            if bytes <= self.most_bytes {
                break;
            }
            fs::remove_file(&file).with_context(|| format!("cannot remove {}", file.display()))?;
            bytes -= size;
        }
        Destination::open(&self.path.join(file_name(parcel.start_ns)))?.write(|out| Ok(out.write_all(&parcel.body)?))
    }
}

impl Sink for Directory {
    fn encode(&self, profile: &Profile) -> Result<Option<Vec<u8>>> {
        let mut bytes = Vec::new();
        output::render(profile, Format::Pprof, &View::default(), &mut bytes)?;
        Ok(Some(bytes))
    }

    fn deliver(&self, parcel: &Parcel) -> Result<(), Failure> {
        if parcel.body.len() as u64 > self.most_bytes {
            return Err(Failure::Final("one interval is larger than --output-dir-size".into()));
        }
        let failed = |error: anyhow::Error| format!("cannot write to {}: {}", self.path.display(), error.root_cause());
        self.write(parcel).map_err(|error| Failure::Passing(failed(error), Duration::ZERO))
    }
}
