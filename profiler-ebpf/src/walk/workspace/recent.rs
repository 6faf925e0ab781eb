//! What each CPU has lately found out about addresses in a process, which a step may use without reading a guard.
//!
//! Within one walk nothing changes: the thread stands still, and its frames keep their objects alive. So what was found is
//! good for that walk at least. Some runtimes also count each time that their memory may come to hold other code. Then it is
//! good for as long as that count stays the same, and most frames cost no read of the target at all.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use profiler_common::frame::{Frame, ObjectId};
use profiler_common::hash;
use profiler_common::runtimes::{FrameKind, RECENT_PAIRS_PER_CPU};

use super::cache::Key;
use crate::kernel::sys;
use crate::tables::maps::{self, Map};

/// Each place has two entries, the newer first. With one, two frames of a deep stack would often push each other out at every walk.
#[map]
static STEP_RECENT: Array<[Entry; 2]> = Array::with_max_entries(1, 0);

#[repr(C)]
#[derive(Clone, Copy)]
struct Entry {
    /// The key XORed with both values. An entry that a walk was interrupted in writing then matches nothing.
    check: u64,
    met: Met,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Met {
    pub id: u64,
    pub detail: u64,
}

/// One runtime's view of the entries.
#[repr(C)]
pub struct Recent {
    /// It is part of every key, and changes whenever the entries may be stale.
    serial: u64,
    /// It is part of the keys that are good for this walk alone.
    walk: u64,
    first: u64,
}

impl Recent {
    /// Begins a walk that can use nothing from earlier ones.
    #[inline(always)]
    pub fn begin(&mut self) {
        (self.serial, self.first) = (sys::random() << 32 | sys::random(), (sys::cpu() * RECENT_PAIRS_PER_CPU).into());
        self.walk = self.serial;
    }

    /// Lets the walk use what others found in this `process` while its count of changes was the same. Nothing is kept
    /// across a drain, after which userspace may forget an object.
    #[inline(always)]
    pub fn trust_while(&mut self, process: u64, changes: u64) {
        if let Some(control) = maps::control() {
            self.serial = hash::mix(hash::mix(process, changes), sys::load(&control.epoch));
        }
    }

    #[inline(always)]
    fn entries(&self, address: u64) -> Option<&'static mut [Entry; 2]> {
        let place = (address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as u32 % RECENT_PAIRS_PER_CPU;
        STEP_RECENT.at(self.first as u32 + place)
    }

    #[inline(always)]
    pub fn get(&self, address: u64) -> Option<Met> {
        let [newer, older] = self.entries(address)?;
        let matching = |entry: &Entry| {
            let met = Met { id: sys::load(&entry.met.id), detail: sys::load(&entry.met.detail) };
            (entry.check ^ met.id ^ met.detail == address ^ self.serial).then_some(met)
        };
        matching(newer).or_else(|| matching(older))
    }

    #[inline(always)]
    pub fn set(&self, address: u64, id: u64, detail: u64) {
        if let Some([newer, older]) = self.entries(address).filter(|_| !sys::is_void()) {
            sys::assign(older, newer);
            *newer = Entry { check: address ^ self.serial ^ id ^ detail, met: Met { id, detail } };
        }
    }

    /// What [`Self::set_guarded`] takes for an object with this cache `key`. It changes at each drain.
    #[inline(always)]
    pub fn guard(key: Key) -> u64 {
        hash::mix(key.0, maps::control().map_or(0, |control| sys::load(&control.epoch)))
    }

    /// The id that an earlier walk has kept with the same `guard`, whatever the count of changes was. This walk may then use it too.
    ///
    /// The entry has just been looked at. Each of the large tables that would otherwise answer costs a miss in the CPU's caches.
    #[inline(always)]
    pub fn renew(&self, address: u64, guard: u64) -> Option<u64> {
        self.entries(address)?.iter_mut().find_map(|entry| {
            let (id, detail) = (sys::load(&entry.met.id), sys::load(&entry.met.detail));
            (id ^ detail == guard && !sys::is_void()).then(|| entry.check = address ^ self.serial ^ guard)?;
            Some(id)
        })
    }

    #[inline(always)]
    pub fn set_guarded(&self, address: u64, id: u64, guard: u64) {
        self.set(address, id, id ^ guard);
    }

    /// For an object that may be freed without a change of the count, this takes the place of its address.
    #[inline(always)]
    pub fn for_this_walk(&self, address: u64) -> u64 {
        address.wrapping_add(self.walk)
    }

    /// What [`Self::keep`] has kept in either way.
    #[inline(always)]
    pub fn recall(&self, address: u64) -> Option<Met> {
        self.get(address).or_else(|| self.get(self.for_this_walk(address)))
    }

    /// Keeps what was found for as long as the count stays the same if it `is_lasting`, and otherwise for this walk.
    #[inline(always)]
    pub fn keep(&self, address: u64, met: Met, is_lasting: bool) -> Met {
        self.set(if is_lasting { address } else { self.for_this_walk(address) }, met.id, met.detail);
        met
    }

    /// The frame that [`Self::set_frame`] has kept.
    #[inline(always)]
    pub fn frame(&self, address: u64) -> Option<Frame> {
        self.get(address).map(|met| Frame::new(FrameKind::KERNEL, ObjectId(met.id), 0).advanced_by(met.detail))
    }

    #[inline(always)]
    pub fn set_frame(&self, address: u64, frame: Frame) {
        self.set(address, frame.object.0, frame.fingerprint().wrapping_sub(frame.object.0));
    }
}
