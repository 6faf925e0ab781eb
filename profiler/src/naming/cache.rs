//! The names found so far, by file and by ranges of offsets.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::binaries::Identity;
use crate::binaries::image::{Named, Names};
use crate::sync::lock;

/// What a tree node or hash slot and its allocation add to each entry, roughly.
const OVERHEAD: usize = 64;

/// Clones share their contents. The lock is never held while a file is read, so one thread can take names from here
/// while another is stuck finding more.
#[derive(Clone, Default)]
pub struct Caches(Arc<Mutex<HashMap<Identity, Cache>>>);

#[derive(Default)]
struct Cache {
    /// By first offset.
    ranges: BTreeMap<u64, Entry>,
    strings: HashSet<Arc<str>>,
    /// An estimate of the memory held.
    bytes: usize,
    used: Option<Instant>,
}

struct Entry {
    end: u64,
    names: Names,
}

impl Caches {
    /// Those of `offsets` that were never looked up, each once and in rising order.
    pub fn missing(&self, file: &Identity, offsets: &[u64]) -> Vec<u64> {
        let mut missing = offsets.to_vec();
        if let Some(cache) = lock(&self.0).get(file) {
            missing.retain(|&offset| cache.get(offset).is_none());
        }
        missing.sort_unstable();
        missing.dedup();
        missing
    }

    /// Those of an offset that was never looked up are empty.
    pub fn names(&self, file: &Identity, offsets: &[u64]) -> Vec<Names> {
        let mut caches = lock(&self.0);
        let Some(cache) = caches.get_mut(file) else { return vec![Names::default(); offsets.len()] };
        cache.used = Some(Instant::now());
        offsets.iter().map(|&offset| cache.get(offset).cloned().unwrap_or_default()).collect()
    }

    pub fn insert(&self, file: &Identity, names: Vec<Named>) {
        let mut caches = lock(&self.0);
        let cache = caches.entry(file.clone()).or_default();
        names.into_iter().for_each(|named| cache.insert(named));
    }

    pub fn bytes(&self, file: &Identity) -> usize {
        lock(&self.0).get(file).map_or(0, |cache| cache.bytes)
    }

    pub fn retain(&self, keep: impl Fn(&Identity) -> bool) {
        lock(&self.0).retain(|file, _| keep(file));
    }

    /// Forgets the files that have been unused longest, until the rest fit the budget.
    pub fn shrink(&self, budget: usize) {
        let mut caches = lock(&self.0);
        let mut bytes: usize = caches.values().map(|cache| cache.bytes).sum();
        while bytes > budget
            && let Some(oldest) = caches.iter().min_by_key(|(_, cache)| cache.used).map(|(file, _)| file.clone())
        {
            bytes -= caches.remove(&oldest).map_or(0, |cache| cache.bytes);
        }
    }
}

impl Cache {
    /// `None` if the offset was never looked up.
    fn get(&self, offset: u64) -> Option<&Names> {
        let (_, entry) = self.ranges.range(..=offset).next_back()?;
        (offset < entry.end).then_some(&entry.names)
    }

    fn insert(&mut self, Named { range, mut names }: Named) {
        for symbol in &mut names.symbols {
            self.share(&mut symbol.name);
            symbol.file.iter_mut().for_each(|file| self.share(file));
        }
        names.symbols.shrink_to_fit();
        let bytes = OVERHEAD + size_of::<Entry>() + size_of_val(&names.symbols[..]);
        if self.ranges.insert(range.start, Entry { end: range.end, names }).is_none() {
            self.bytes += bytes;
        }
    }

    fn share(&mut self, string: &mut Arc<str>) {
        match self.strings.get(string) {
            Some(known) => *string = known.clone(),
            None => {
                self.bytes += OVERHEAD + string.len();
                self.strings.insert(string.clone());
            }
        }
    }
}
