//! Telling userspace about stacks, files and cgroups, each once.
//!
//! The ids that it has been told about sit in small sets. A new id may push an old one out, which is then simply sent
//! again, so a set is never full. Userspace clears the ids that it wants to forget.

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP, BPF_RB_RING_SIZE};
use aya_ebpf::helpers::generated as helper;
use profiler_common::records::{Header, kind};
use profiler_common::tables::Bucket;

use super::maps::RING;
use crate::kernel::sys;

/// Whether `id` is in its bucket.
#[inline(always)]
pub fn holds(bucket: &Bucket, id: u64) -> bool {
    bucket.iter().any(|word| sys::load(word) == id)
}

/// Puts `word` in a free place of `bucket`, or else in any.
#[inline(always)]
pub fn remember(bucket: &mut Bucket, word: u64) {
    let place = bucket.iter().position(|word| sys::load(word) == 0).map_or_else(sys::random, |place| place as u64);
    sys::store(&mut bucket[sys::opaque(place) as usize & 3], word);
}

/// Whether more than this many quarters of the ring are in use.
#[inline(always)]
fn uses_more_than(quarters: u64) -> bool {
    let ring = (&raw const RING).cast_mut().cast();
    // SAFETY: it is a ring.
    unsafe {
        helper::bpf_ringbuf_query(ring, BPF_RB_AVAIL_DATA.into())
            > helper::bpf_ringbuf_query(ring, BPF_RB_RING_SIZE.into()) / 4 * quarters
    }
}

/// What is left then is kept for the records without which samples would be dropped.
#[inline(always)]
pub fn is_nearly_full() -> bool {
    uses_more_than(3)
}

/// Sends the `len` bytes that start at `header`. Userspace is woken if the record is `urgent` or the ring is filling.
#[inline(always)]
pub fn send(header: *const Header, len: u64, urgent: bool) -> bool {
    let ring = (&raw const RING).cast_mut().cast();
    if sys::is_void() {
        return false;
    }
    // SAFETY: the verifier checks that `len` bytes can be read.
    unsafe {
        let wake = if urgent || uses_more_than(1) { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };
        // In an NMI the kernel gives up at once if another CPU holds the ring's lock.
        (0..3).any(|_| helper::bpf_ringbuf_output(ring, header.cast_mut().cast(), len, wake.into()) == 0)
    }
}

/// Unless `id` is in its `bucket`, sends the record whose start and length `describe` gives, and puts it there. Says whether
/// it is there now.
#[inline(always)]
pub fn send_once(bucket: &mut Bucket, id: u64, urgent: bool, describe: impl FnOnce() -> (*const Header, u64)) -> bool {
    if holds(bucket, id) {
        return true;
    }
    let (header, len) = describe();
    send(header, len, urgent).then(|| remember(bucket, id)).is_some()
}

/// Asks for a drain before a table is full.
#[inline(always)]
pub fn drain_soon() {
    send(&Header { kind: kind::DRAIN_SOON, detail: 0, id: 0 }, size_of::<Header>() as u64, true);
}
