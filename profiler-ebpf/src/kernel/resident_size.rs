//! The counts of resident pages in an `mm_struct`.
//!
//! From Linux 6.2 each count has a part for each CPU, which can hold hundreds of pages. Those parts are added here, since without them a
//! small process on a large machine would seem to have no memory at all.

use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use profiler_common::sources::memory::Usage;

use super::sys::{self, Loop, peek};
use crate::settings::offset;
use crate::tables::maps::Map;

/// Never written. The address of its value on a CPU tells where that CPU's part of any per-CPU data is.
#[map]
static PER_CPU_MARK: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

/// `MM_FILEPAGES`, `MM_ANONPAGES` and `MM_SHMEMPAGES`.
const FILE: u32 = 0;
const ANONYMOUS: u32 = 1;
const SHARED: u32 = 3;
const MOST_CPUS: u32 = 8192;

/// Sets the figures of `usage` from the `mm_struct` at `memory`, which may be 0.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn count_resident(usage: *mut Usage, memory: u64) -> u64 {
    // SAFETY: it is plain memory or null.
    let Some(usage) = (unsafe { usage.as_mut() }) else { return 0 };
    usage.is_counted = (memory != 0).into();
    usage.anonymous = resident_bytes(memory, ANONYMOUS);
    usage.file = resident_bytes(memory, FILE);
    usage.shared = resident_bytes(memory, SHARED);
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn resident_bytes(memory: u64, kind: u32) -> u64 {
    if memory == 0 {
        return 0;
    }
    let counts = memory + u64::from(offset!(mm_resident));
    let pages = if offset!(plain_counts_size) != 0 {
        peek(counts, 8 * kind)
    } else {
        let counter = counts + u64::from(kind * offset!(counter_size));
        let mark: u64 = peek(sys::untyped(PER_CPU_MARK.raw() as u64), offset!(array_per_cpu));
        let parts = peek::<u64>(counter, offset!(counter_parts)).wrapping_sub(mark);
        let mut sum = Parts { parts, pages: peek(counter, offset!(counter_count)) };
        sum.repeat(MOST_CPUS);
        sum.pages
    };
    (pages.max(0) as u64) << offset!(page_shift)
}

struct Parts {
    /// The distance from a CPU's mark to its part of the counter.
    parts: u64,
    pages: i64,
}

impl Loop for Parts {
    #[inline(always)]
    fn round(&mut self, cpu: u32) -> bool {
        // SAFETY: the key has the map's type.
        let mark =
            unsafe { helper::bpf_map_lookup_percpu_elem(PER_CPU_MARK.raw(), core::ptr::from_ref(&0u32).cast(), cpu) };
        if !mark.is_null() {
            self.pages += i64::from(peek::<i32>(sys::untyped(mark as u64).wrapping_add(self.parts), 0));
        }
        !mark.is_null()
    }
}
