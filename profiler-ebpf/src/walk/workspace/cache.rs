//! From an object in a process to what was found out about it, across walks.
//!
//! A key is a hash of the process, the object's address and a *guard*: whatever tells the object from the next one at that
//! address. So no entry goes stale, and nothing is removed when an object or a process ends. New entries push old ones out.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use profiler_common::{hash, tables};

use crate::kernel::sys;
use crate::tables::maps::Map;

const BUCKETS: u32 = 16384;

#[map]
static STEP_CACHE: Array<[Entry; 4]> = Array::with_max_entries(BUCKETS, 0);

#[repr(C)]
struct Entry {
    /// The key XORed with the value. An entry that two CPUs wrote at once then matches neither.
    check: u64,
    value: u64,
}

#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Key(pub u64);

impl Key {
    #[inline(always)]
    pub fn new(process: u64, address: u64) -> Self {
        Self(hash::mix(process, address))
    }

    #[inline(always)]
    pub fn guarded_by(self, word: u64) -> Self {
        Self(hash::mix(self.0, word))
    }

    #[inline(always)]
    fn bucket(self) -> Option<&'static mut [Entry; 4]> {
        STEP_CACHE.at(tables::bucket_of(self.0, BUCKETS))
    }

    #[inline(always)]
    pub fn get(self) -> Option<u64> {
        self.bucket()?.iter().find_map(|entry| Some(sys::load(&entry.value)).filter(|it| entry.check ^ it == self.0))
    }

    #[inline(always)]
    pub fn set(self, value: u64) {
        set_in_cache(self.0, value);
    }

    /// Like [`Self::set`], for where calls may nest no deeper.
    #[inline(always)]
    pub fn set_in_place(self, value: u64) {
        let Some(bucket) = self.bucket().filter(|_| !sys::is_void()) else { return };
        let own = bucket.iter().position(|entry| entry.check ^ entry.value == self.0 || entry.check == 0);
        bucket[sys::opaque(own.map_or_else(sys::random, |place| place as u64)) as usize % 4] =
            Entry { check: self.0 ^ value, value };
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn set_in_cache(key: u64, value: u64) -> u64 {
    Key(key).set_in_place(value);
    0
}
