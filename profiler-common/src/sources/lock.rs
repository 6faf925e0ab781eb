//! What the two sides of the source `lock` share: which futex waits are for locks, and how their time is blamed.

use crate::tables::RowKey;
use crate::threads::OpenSpan;

/// A thread's wait for a lock.
#[repr(C)]
#[derive(Clone, Copy, Default)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Wait {
    pub span: OpenSpan,
    /// A value of [`kind`], and the address of the futex or of the kernel's lock.
    pub kind: u64,
    pub address: u64,
    /// The key of its [`Lock`], when that was made, and when the thread was added to it.
    pub lock: u64,
    pub lock_made_ns: u64,
    pub joined_ns: u64,
    /// 1 once a release has woken it.
    pub is_woken: u64,
    /// For a lock of the kernel's: 1 if it is wanted for reading. Such waiters are all woken together.
    pub is_kernel_reader: u64,
    /// 1 once its futex calls are known: one has been seen to begin, or a sweep has looked at the one under way.
    pub is_followed: u64,
    /// The last futex that it waited on with a value that no lock has.
    pub counter: u64,
    pub java: JavaThread,
}

/// What a thread's memory says of the futex that it waits on. Any other value is the address of a Java monitor.
pub mod hint {
    pub const NONE: u64 = 0;
    pub const NO_LOCK: u64 = 1;
}

/// Where HotSpot keeps a thread's own state.
#[repr(C)]
#[derive(Clone, Copy, Default)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct JavaThread {
    /// 0 if it has not been found.
    pub address: u64,
    pub searched_ns: u64,
}

/// Values of [`Wait::kind`].
pub mod kind {
    /// Not a wait for a lock, as far as can be told.
    pub const OTHER: u64 = 0;
    pub const KERNEL: u64 = 1;
    pub const FUTEX: u64 = 2;
    /// A futex that is a lock's unless it rises above 2, or 3. A condition variable's counter passes through those values.
    pub const FUTEX_UP_TO_2: u64 = 3;
    pub const FUTEX_UP_TO_3: u64 = 4;
}

pub const FUTEX_PRIVATE: u32 = 128;

/// The arguments of a call of `futex`, and the caller's stack pointer.
#[derive(Clone, Copy)]
pub struct Futex {
    pub address: u64,
    pub operation: u32,
    pub expected: u32,
    pub has_timeout: bool,
    pub sp: u64,
}

impl Futex {
    const WAIT: u32 = 0;
    const WAKE: u32 = 1;
    const LOCK_PI: u32 = 6;
    const WAIT_BITSET: u32 = 9;
    const LOCK_PI2: u32 = 13;
    const CLOCK_REALTIME: u32 = 256;

    /// Whether it has the values of a mutex, which musl's `pthread_join` has too.
    #[inline(always)]
    pub const fn may_be_join(self) -> bool {
        self.command() == Self::WAIT && self.expected == 2
    }

    #[inline(always)]
    const fn command(self) -> u32 {
        self.operation & 127
    }

    #[inline(always)]
    pub const fn waits(self) -> bool {
        matches!(self.command(), Self::WAIT | Self::WAIT_BITSET | Self::LOCK_PI | Self::LOCK_PI2)
    }

    /// Whether it wakes every waiter. In a wake, the third argument says how many.
    #[inline(always)]
    pub const fn wakes_all(self) -> bool {
        self.command() == Self::WAKE && self.expected == i32::MAX as u32
    }

    /// What it waits for, by the value that it expects. Each library has one for "locked, and someone waits".
    #[inline(always)]
    pub const fn kind(self) -> u64 {
        let is_of_glibc = self.operation & Self::CLOCK_REALTIME != 0;
        match (self.command(), self.expected) {
            (Self::LOCK_PI | Self::LOCK_PI2, _) => kind::FUTEX,
            // musl waits for a condition with the same value, on a word in its own frame that lies 4 bytes past a multiple of 8.
            // A mutex of glibc's may be a local variable too, but its word lies at such a multiple.
            (Self::WAIT, 2) if self.address.wrapping_sub(self.sp) < 512 && self.address % 8 == 4 => kind::OTHER,
            (Self::WAIT, 2) => kind::FUTEX,
            // The top bit, with an owner below it: robust mutexes, and musl's mutexes. musl's semaphores have no owner.
            (Self::WAIT, 0x8000_0001..=0xffff_fffe) => kind::FUTEX,
            // glibc's read-write locks, and its mutexes with a time limit. Its `pthread_join` may have such a value too, but is shared.
            (Self::WAIT_BITSET, 2 | 3) if is_of_glibc && self.operation & FUTEX_PRIVATE != 0 => kind::FUTEX_UP_TO_3,
            (Self::WAIT_BITSET, _) if is_of_glibc || self.has_timeout => kind::OTHER,
            // Rust's `Mutex`, and a reader of its `RwLock`.
            (Self::WAIT_BITSET, 2) => kind::FUTEX_UP_TO_2,
            (Self::WAIT_BITSET, 0x7fff_ffff | 0xc000_0000..=0xffff_fffe) => kind::FUTEX,
            _ => kind::OTHER,
        }
    }
}

/// A lock that threads have waited for.
#[repr(C)]
#[derive(Clone, Copy, Default)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Lock {
    /// See [`Unblamed`].
    pub unblamed: u64,
    pub made_ns: u64,
    pub used_ns: u64,
    /// The time of the latest release if that wakes all who were waiting then, and otherwise 0.
    pub woke_all_ns: u64,
    /// The cgroup of its latest waiter.
    pub cgroup: u64,
    /// The row of the latest release that woke a waiter.
    pub release: RowKey,
}

/// The time that threads have waited for a lock since that was last blamed on a release.
///
/// It is the sum of the ends of all waits, with now for those still open, less the sum of their beginnings. The low bits count
/// the open ones and the rest hold that sum, so each change is one atomic addition.
#[derive(Clone, Copy)]
pub struct Unblamed(pub u64);

impl Unblamed {
    const WAITER_BITS: u32 = 17;
    /// Time is kept in units of 256 ns, so that the sum can be 200 days.
    const UNIT_BITS: u32 = 8;

    /// What to add for this much time.
    #[inline(always)]
    const fn of(ns: u64) -> u64 {
        ns >> Self::UNIT_BITS << Self::WAITER_BITS
    }

    /// What to add when a wait begins.
    #[inline(always)]
    pub const fn begin(now: u64) -> u64 {
        1u64.wrapping_sub(Self::of(now))
    }

    #[inline(always)]
    pub const fn end(now: u64) -> u64 {
        Self::begin(now).wrapping_neg()
    }

    /// What to add when `ns` have been blamed.
    #[inline(always)]
    pub const fn blamed(ns: u64) -> u64 {
        Self::of(ns).wrapping_neg()
    }

    #[inline(always)]
    pub const fn waiters(self) -> u64 {
        self.0 & ((1 << Self::WAITER_BITS) - 1)
    }

    /// Two CPUs may blame the same time at once. The sum is then negative for a while, which makes up for that.
    #[inline(always)]
    pub const fn ns(self, now: u64) -> u64 {
        let units = self.0.wrapping_add(self.waiters().wrapping_mul(Self::of(now))) as i64 >> Self::WAITER_BITS;
        if units < 0 { 0 } else { (units as u64) << Self::UNIT_BITS }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn locks_are_told_from_waits_for_work() {
        let kind = |operation, expected, has_timeout, address| {
            Futex { address, operation: operation | FUTEX_PRIVATE, expected, has_timeout, sp: 0x7000 }.kind()
        };
        for (what, found, expected) in [
            ("glibc's mutex", kind(0, 2, false, 0x1000), kind::FUTEX),
            ("glibc's condition", kind(9 | 256, 0, false, 0x1000), kind::OTHER),
            ("glibc's join", kind(9 | 256, 4711, false, 0x1000), kind::OTHER),
            ("glibc's read-write lock", kind(9 | 256, 3, false, 0x1000), kind::FUTEX_UP_TO_3),
            ("musl's mutex", kind(0, 0x8000_0010, false, 0x1000), kind::FUTEX),
            ("glibc's mutex in the waiter's frame", kind(0, 2, false, 0x7048), kind::FUTEX),
            ("musl's condition", kind(0, 2, false, 0x7084), kind::OTHER),
            ("musl's semaphore", kind(0, u32::MAX, false, 0x1000), kind::OTHER),
            ("Rust's mutex", kind(9, 2, false, 0x1000), kind::FUTEX_UP_TO_2),
            ("Rust's condition with a time limit", kind(9, 2, true, 0x1000), kind::OTHER),
            ("Rust's park", kind(9, u32::MAX, false, 0x1000), kind::OTHER),
            ("a reader of Rust's RwLock behind a writer", kind(9, 0xc000_0001, false, 0x1000), kind::FUTEX),
            ("a wake", kind(1, 2, false, 0x1000), kind::OTHER),
        ] {
            assert_eq!(found, expected, "{what}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn each_release_is_blamed_for_the_waiting_since_the_last(
            start in 0..1u64 << 54,
            steps in prop::collection::vec((0..3u8, 0..1u64 << 30), 1..200),
        ) {
            let (mut word, mut now, mut waiters, mut waited) = (0u64, start << 8, 0, 0);
            for (what, units) in steps {
                (now, waited) = (now + (units << 8), waited + waiters * (units << 8));
                prop_assert_eq!((Unblamed(word).waiters(), Unblamed(word).ns(now)), (waiters, waited));
                let change;
                (change, waiters, waited) = match what {
                    0 => (Unblamed::blamed(waited), waiters, 0),
                    1 if waiters > 0 => (Unblamed::end(now), waiters - 1, waited),
                    _ => (Unblamed::begin(now), waiters + 1, waited),
                };
                word = word.wrapping_add(change);
            }
        }
    }
}
