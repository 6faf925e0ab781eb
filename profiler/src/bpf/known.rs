//! Userspace's half of the sets by which each stack, file and cgroup is sent only once.
//!
//! The kernel side refers to an id for as long as its set holds it. So to forget an entry, userspace first takes its
//! id out of the set, and drops it only once later drains have shown that no row still refers to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::HashMap;
use profiler_common::tables::{Bucket, bucket_of};

use super::Shared;

/// The ids that the programs take as known.
#[derive(Clone)]
pub struct KnownSet {
    pub(super) buckets: Arc<Shared<Bucket>>,
    /// How far ids are shifted within their words.
    pub(super) shift: u32,
}

impl KnownSet {
    fn places(&self, id: u64) -> impl Iterator<Item = &AtomicU64> {
        let bucket = self.buckets.entry(bucket_of(id, self.capacity() as u32 / 4) as usize);
        bucket.iter().filter(move |word| word.load(Relaxed) >> self.shift == id)
    }

    fn capacity(&self) -> usize {
        self.buckets.words().len()
    }

    /// Has the programs send `id` again when they next meet it.
    pub fn forget(&self, id: u64) {
        self.places(id).for_each(|word| word.store(0, Relaxed));
    }
}

struct Entry<T> {
    value: T,
    bytes: usize,
    /// The sweep before which it was last used.
    used: u64,
    /// It was out of the kernel's set at the last sweep, and has not been used since.
    leaving: bool,
    /// How many entries were added before it.
    number: u64,
}

/// What the programs have sent, by id.
pub struct Known<T> {
    pub set: KnownSet,
    entries: HashMap<u64, Entry<T>>,
    sweeps: u64,
    added: u64,
    bytes: usize,
    most_bytes: usize,
}

/// Sweeps for which an entry may lie unused.
const PATIENCE: u64 = 3;

impl<T> Known<T> {
    /// From half of `most_bytes` on, entries are dropped as soon as they can be.
    pub fn new(set: KnownSet, most_bytes: usize) -> Self {
        Self { set, entries: HashMap::default(), sweeps: 0, added: 0, bytes: 0, most_bytes }
    }

    pub fn get(&mut self, id: u64) -> Option<&mut T> {
        let entry = self.entries.get_mut(&id)?;
        (entry.used, entry.leaving) = (self.sweeps, false);
        Some(&mut entry.value)
    }

    /// Adds a value that takes `heap_bytes` besides itself. With no room, the programs will send it again.
    pub fn insert(&mut self, id: u64, value: T, heap_bytes: usize) {
        // A hash table has up to twice the slots that it needs.
        let bytes = heap_bytes + 2 * size_of::<(u64, Entry<T>)>();
        if self.bytes + bytes > self.most_bytes && self.get(id).is_none() {
            return self.set.forget(id);
        }
        let replaced =
            self.entries.insert(id, Entry { value, bytes, used: self.sweeps, leaving: false, number: self.added });
        self.added += 1;
        self.bytes = self.bytes + bytes - replaced.map_or(0, |entry| entry.bytes);
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether it holds more than the kernel's set can, so that some of it is certainly dead, or room is short.
    pub fn is_crowded(&self) -> bool {
        self.len() > self.set.capacity() || self.bytes > self.most_bytes / 2
    }

    /// Moves unused entries that are not `pinned` a step towards being dropped. Two drains must pass between calls.
    pub fn sweep(&mut self, pinned: impl Fn(&T) -> bool) {
        for entry in self.entries.values_mut().filter(|entry| pinned(&entry.value)) {
            (entry.used, entry.leaving) = (self.sweeps + 1, false);
        }
        self.sweep_chains(|_| false);
    }

    /// The same where an entry may be `held` by later ones. It ages all the same, and so goes with the last of those.
    pub fn sweep_chains(&mut self, held: impl Fn(&T) -> bool) {
        let patience = if self.bytes > self.most_bytes / 2 { 1 } else { PATIENCE };
        let is_crowded = self.is_crowded();
        self.sweeps += 1;
        let mut going = Vec::new();
        for (&id, entry) in &mut self.entries {
            let is_unused = self.sweeps - entry.used > patience;
            if is_unused {
                self.set.forget(id);
            }
            // Each look into the set misses the CPU's caches. With room to spare, an id that was pushed out of it can wait.
            let absent = (is_unused || is_crowded) && self.set.places(id).next().is_none();
            going.extend((std::mem::replace(&mut entry.leaving, absent) && absent).then_some((entry.number, id)));
        }
        going.sort_unstable();
        for (_, id) in going.into_iter().rev() {
            if !held(&self.entries[&id].value) {
                self.bytes -= self.entries.remove(&id).map_or(0, |entry| entry.bytes);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn an_entry_outlives_its_place_in_the_kernel_and_then_goes() {
        let file = tempfile::tempfile().unwrap();
        file.set_len(32).unwrap();
        let set = KnownSet { buckets: Arc::new(Shared::new(file.as_fd(), 1).unwrap()), shift: 0 };
        let mut known = Known::new(set.clone(), 1 << 20);
        for (id, word) in (1..=3).zip(set.buckets.words()) {
            word.store(id, Relaxed);
            known.insert(id, id, 0);
        }
        let mut sweeps_out_of_the_set = 0;
        while known.len() == 3 {
            sweeps_out_of_the_set += u32::from(set.places(1).next().is_none());
            known.get(2);
            known.sweep(|&id| id == 3);
        }
        assert_eq!(sweeps_out_of_the_set, 1);
        assert_eq!([1, 2, 3].map(|id| known.get(id).is_some()), [false, true, true]);
        assert_eq!([1, 2, 3].map(|id| set.places(id).count()), [0, 1, 1]);
    }

    #[test]
    fn a_chain_goes_in_one_sweep() {
        struct Link(#[expect(dead_code, reason = "it is only held")] Option<Arc<Link>>);
        let file = tempfile::tempfile().unwrap();
        file.set_len(32).unwrap();
        let mut known =
            Known::new(KnownSet { buckets: Arc::new(Shared::new(file.as_fd(), 1).unwrap()), shift: 0 }, 1 << 20);
        for id in 1..=50 {
            let earlier = known.get(id - 1).cloned();
            known.insert(id, Arc::new(Link(earlier)), 0);
        }
        let lens = [(); 4].map(|()| {
            known.get(20);
            known.sweep_chains(|link| Arc::strong_count(link) > 1);
            known.len()
        });
        assert_eq!(lens, [50, 20, 20, 20]);
    }
}
