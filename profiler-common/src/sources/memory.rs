//! What the programs say about sampled memory, and what userspace asks them.
//!
//! A *sample* is one page of a process, or one block of an allocator, that stands for many bytes. The programs report each sample
//! when it is taken and when its memory is given back. Userspace replays those events, and so knows who held what at any moment.

use crate::tables::RowKey;

/// The mean of the bytes between two samples, until samples are thinned out: of pages, and of allocated blocks.
pub const PAGE_GAP: u64 = 128 << 10;
pub const BLOCK_GAP: u64 = 16 << 10;
/// The least mean gap between the sampled pages of a CPU while it has a storm of page faults. See [`Backlog`].
pub const STORM_GAP: u64 = 512 << 10;
/// Words in the bitmap that tells at a glance that a page is no sample. Pages that are 32 GiB apart share a bit.
pub const FILTER_WORDS: u32 = 1 << 17;
/// Samples that one run of `check_samples` takes.
pub const CHECKS: u32 = 1024;

/// Searches for the start of the kernel's array of pages. If none finds it, migrated pages cannot be followed.
pub const MOST_SEARCHES: u64 = 64;
/// The `page` in the key of a sample that was part of a larger page when it was taken.
pub const IN_HUGE_PAGE: u16 = 1;

/// What a sample is of. It is an index into [`State::gaps`].
pub mod pool {
    pub const PAGES: usize = 0;
    pub const BLOCKS: usize = 1;
}

/// The `detail` of a record of the kind `MEMORY`. Where it is about a sample, the record's id is that sample's.
pub mod event {
    /// Followed by a [`super::Sample`].
    pub const SAMPLED: u32 = 0;
    pub const FREED: u32 = 1;
    /// The page has turned out to be no new anonymous memory, so its sample should never have counted.
    pub const VOID: u32 = 2;
    /// The kernel has copied the page to another, whose address follows.
    pub const MOVED: u32 = 3;
    /// A process is about to give back all its memory. Followed by its [`super::Usage`].
    pub const ENDED: u32 = 4;
    /// The same, because the kernel is killing it for want of memory.
    pub const KILLED: u32 = 5;
    /// Like [`VOID`], because another thread has faulted on the same address and mapped its own page first.
    pub const LOST_RACE: u32 = 6;
}

/// The values of [`Check::verdict`].
pub mod verdict {
    /// In a question: stop following this sample.
    pub const FORGET: u64 = 0;
    /// In a question: say what has become of its page.
    pub const ASKED: u64 = 1;
    pub const MAPPED: u64 = 2;
    /// No process maps it now. It may be about to be mapped or freed, or be a part of a huge page that was given back.
    pub const UNMAPPED: u64 = 3;
    /// It is a page of a file or of shared memory.
    pub const NOT_ANONYMOUS: u64 = 4;
    /// The programs no longer have this sample at this place.
    pub const ABSENT: u64 = 5;
}

/// What both sides change while the programs run.
#[repr(C)]
pub struct State {
    /// By pool: the mean of the bytes between two samples.
    pub gaps: [u64; 2],
    /// Samples that could not be taken, for want of room.
    pub lost: u64,
    /// 1 if a page was sampled in a storm of page faults.
    pub has_had_storm: u64,
    /// Calls of an allocator that reached none of its exits.
    pub unfinished: u64,
    /// How many entries of the array of checks are in use.
    pub checks: u64,
    pub last_id: u64,
    /// The address that the `struct page` of frame 0 would have, once it has been found, and the searches for it so far.
    pub first_page: u64,
    pub searches: u64,
}

/// A process, from one exec to the next.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Owner {
    /// Its cgroup, PID and names; for a sample, also the stack and the source.
    pub key: RowKey,
    /// On the monotonic clock. It tells processes with one PID apart.
    pub started_ns: u64,
    pub execs: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Sample {
    pub owner: Owner,
    /// The address of a `struct page`, or for a block a hash of its process and address. See [`pool_of`].
    pub place: u64,
    /// What it stands for.
    pub bytes: u64,
    pub taken_ns: u64,
}

/// The pool of the sample at `place`. Kernel addresses have the top bit set, and hashes have it clear.
#[inline(always)]
pub const fn pool_of(place: u64) -> usize {
    if place >> 63 != 0 { pool::PAGES } else { pool::BLOCKS }
}

/// The kernel's count of a process's resident bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Usage {
    pub owner: Owner,
    pub read_ns: u64,
    pub anonymous: u64,
    pub file: u64,
    pub shared: u64,
    /// 0 if its memory was gone already, so that the three figures mean nothing.
    pub is_counted: u32,
    /// 1 if it has run no program of its own, and so may share pages with its parent.
    pub is_fork: u32,
}

/// A question about one sample, and then its answer.
#[repr(C)]
pub struct Check {
    pub id: u64,
    pub place: u64,
    pub verdict: u64,
}

/// The values of `Site::call`: how a function of an allocator takes its arguments.
pub mod call {
    /// The site is no function's entry.
    pub const NONE: u8 = 0;
    /// `(size, ...)`
    pub const MALLOC: u8 = 1;
    /// `(count, size)`
    pub const CALLOC: u8 = 2;
    /// `(alignment, size)`
    pub const MEMALIGN: u8 = 3;
    /// `(where to put the address, alignment, size)`
    pub const POSIX_MEMALIGN: u8 = 4;
    /// `(address, size, ...)`
    pub const REALLOC: u8 = 5;
    /// The calls from here on are done with at their entry, so their exits need no breakpoints. `(address, ...)`
    pub const FREE: u8 = 6;
    /// `(size, ...)` in Go's own convention. A collector frees the block, unseen.
    pub const GO: u8 = 7;
    /// `(class, address, size, ...)`: a Java thread took a new buffer of this size, or an object that fits none.
    pub const HOTSPOT: u8 = 8;
}

/// The bytes until the next sampled page, given 32 `random` bits. The mean is `gap`, and each remainder modulo `gap` is as likely as any
/// other, so the samples cannot fall in step with a program.
#[inline(always)]
pub const fn next_gap(gap: u64, random: u64) -> u64 {
    gap / 2 + ((gap * (random >> 16)) >> 16)
}

/// A leaky bucket of the bytes that the target has taken on one CPU. It bounds what samples cost a program that does nothing but take
/// pages and give them back, and leaves short bursts and slower programs with all their samples.
#[repr(C)]
#[derive(Default)]
pub struct Backlog {
    /// When the bucket will have run empty, on the monotonic clock.
    empty_ns: u64,
    /// 1 while it is full, which is a *storm*.
    is_full: u64,
}

impl Backlog {
    /// The bucket loses 500 MB a second, and holds 1 GiB.
    const NS_PER_BYTE: u64 = 2;
    const FULL_NS: u64 = Self::NS_PER_BYTE << 30;
    /// How long a storm lasts at most after its last page.
    const LINGER_NS: u64 = 20_000_000;

    #[inline(always)]
    pub fn add(&mut self, bytes: u64, now_ns: u64) {
        let left_ns = self.empty_ns.saturating_sub(now_ns) + bytes * Self::NS_PER_BYTE;
        self.empty_ns = now_ns + left_ns.min(Self::FULL_NS + Self::LINGER_NS);
        self.is_full = (left_ns > Self::FULL_NS).into();
    }

    #[inline(always)]
    pub fn is_storm(&self) -> bool {
        self.is_full != 0
    }
}

/// What a block of `size` bytes stands for, given 32 `random` bits; 0 if it is no sample. On average that is its size.
#[inline(always)]
pub const fn block_weight(size: u64, gap: u64, random: u64) -> u64 {
    if size >= gap {
        size
    } else if (gap * random) >> 32 < size {
        gap
    } else {
        0
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The mean of `of` over random bits that are spread evenly.
    fn mean(of: impl Fn(u64) -> u64) -> f64 {
        (0..1 << 16).map(|step| of(step << 16 | 0x8000) as f64).sum::<f64>() / 65536.0
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn gaps_have_the_mean_that_their_samples_stand_for(doublings in 0..14u32) {
            let gap = PAGE_GAP << doublings;
            prop_assert!((mean(|random| next_gap(gap, random)) / gap as f64 - 1.0).abs() < 1e-4);
        }

        #[test]
        fn a_storm_takes_both_speed_and_length(megabytes_a_second in 1..20_000u64, start_ns in 0..1u64 << 60) {
            let (mut backlog, step_ns) = (Backlog::default(), PAGE_GAP * 1000 / megabytes_a_second);
            let first = (0..1 << 16).position(|step| {
                backlog.add(PAGE_GAP, start_ns + step * step_ns);
                backlog.is_storm()
            });
            let Some(steps) = first.map(|steps| steps as u64) else {
                prop_assert!(megabytes_a_second < 580);
                return Ok(());
            };
            let beyond_the_rate = steps * (PAGE_GAP - step_ns / 2);
            prop_assert!(megabytes_a_second > 500 && beyond_the_rate.abs_diff(1 << 30) < 2 * PAGE_GAP);
            backlog.add(u32::MAX.into(), start_ns + steps * step_ns);
            backlog.add(0, start_ns + steps * step_ns + Backlog::LINGER_NS);
            prop_assert!(!backlog.is_storm());
        }

        #[test]
        fn a_block_weighs_its_size_on_average(size in 0..100_000u64, doublings in 0..3u32) {
            prop_assert!((mean(|random| block_weight(size, BLOCK_GAP << doublings, random)) - size as f64).abs() < 0.5);
        }
    }
}
