//! The source files that some objects need for their full names.

use std::collections::HashMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::{Description, Runtime};
use crate::scope::Root;

const LARGEST_FILE: u64 = 2 << 20;
/// Files that are kept, for the next objects in them.
const KEPT: usize = 16;
/// They are kept for this long, and in that time only so many bytes are read, in all and under one root.
const PERIOD: Duration = Duration::from_secs(10);
const BYTES_PER_PERIOD: u64 = 128 << 20;
const BYTES_PER_ROOT: u64 = 32 << 20;

/// What a runtime has made of a source file.
pub trait SourceFile: Send {
    /// What the file adds to the object's description.
    fn supplement(&self, description: Description) -> Option<String>;
}

struct Entry {
    root: Weak<Root>,
    path: PathBuf,
    file: Option<Box<dyn SourceFile>>,
}

#[derive(Default)]
pub struct SourceFiles {
    /// The latest first.
    kept: Vec<Entry>,
    period_start: Option<Instant>,
    bytes_read: u64,
    /// By the address of the root.
    bytes_of_root: HashMap<usize, u64>,
}

impl SourceFiles {
    /// What the file at `path` in `root` adds to the description of an object of `runtime`.
    pub fn supplement(&mut self, runtime: &dyn Runtime, root: &Arc<Root>, path: &Path, bytes: &[u8]) -> Option<String> {
        if self.period_start.is_none_or(|start| start.elapsed() > PERIOD) {
            *self = Self { period_start: Some(Instant::now()), ..Self::default() };
        }
        let known = self.kept.iter().position(|entry| entry.root.ptr_eq(&Arc::downgrade(root)) && entry.path == path);
        let entry = known.map(|index| self.kept.remove(index)).unwrap_or_else(|| {
            let (mut text, of_root) = (Vec::new(), self.bytes_of_root.entry(Arc::as_ptr(root).addr()).or_default());
            let most = LARGEST_FILE.min(BYTES_PER_PERIOD - self.bytes_read).min(BYTES_PER_ROOT - *of_root);
            let read = root.open(path).and_then(|file| file.take(most).read_to_end(&mut text));
            self.bytes_read += text.len() as u64;
            *of_root += text.len() as u64;
            let file = read.ok().and_then(|_| runtime.read_source(&String::from_utf8_lossy(&text)));
            Entry { root: Arc::downgrade(root), path: path.into(), file }
        });
        self.kept.truncate(KEPT - 1);
        self.kept.insert(0, entry);
        self.kept[0].file.as_ref()?.supplement(Description::new(bytes))
    }
}
