//! What the two sides of `--wall` share, and how it samples waits.

/// A thread's time in each state. Its total is exact: each nanosecond is either on the clock, or owed, or in a row.
#[repr(C)]
#[derive(Clone, Copy, Default)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Account {
    /// See [`Clock`].
    pub clock: u64,
    /// The blocked part of the current wait, once the thread has been woken.
    pub blocked_ns: u64,
    /// By state: time that goes into a row with the next sample in that state.
    pub owed_ns: [u64; 3],
    /// The same for preemptions outside system calls.
    pub preempted_ns: u64,
    /// By state: the time of waits whose end was not seen. A later sample has another stack, and so must not carry it.
    pub unseen_ns: [u64; 3],
    /// By state: how much more waiting there is until the next sample.
    pub until_sample_ns: [u64; 3],
    /// A value of [`plan`] for the current wait, and the user stack if that has been taken.
    pub plan: u64,
    pub user: u64,
}

/// Values of [`Account::plan`]: how a wait gets its user stack.
pub mod plan {
    /// It was taken when the thread left the CPU.
    pub const TAKEN: u64 = 0;
    /// The same, and the wait also carries [`super::Account::preempted_ns`].
    pub const TAKEN_FOR_OTHERS: u64 = 1;
    /// It is taken once the thread runs again, if the wait turns out to be long or is sampled.
    pub const AT_RETURN: u64 = 2;
    /// It gets none, and a later preemption carries its time.
    pub const NONE: u64 = 3;
}

/// A thread's state and when its time was last counted, in one word that can be changed atomically. 0 is a clock that does
/// not run.
#[derive(Clone, Copy, PartialEq)]
pub struct Clock(pub u64);

impl Clock {
    #[inline(always)]
    pub const fn new(state: u64, now: u64) -> Self {
        Self(now << 2 | state)
    }

    #[inline(always)]
    pub const fn state(self) -> u64 {
        self.0 & 3
    }

    #[inline(always)]
    pub const fn elapsed(self, now: u64) -> u64 {
        if self.0 == 0 { 0 } else { now.saturating_sub(self.0 >> 2) }
    }
}

/// Moves along a thread's short waits by one of `ns`, which is under half the `period`. Samples lie at random gaps in the time
/// spent waiting, so a wait is hit in proportion to its length. If this one is, gives how much of it lies after the sample.
#[inline(always)]
pub fn pass(until_sample_ns: &mut u64, ns: u64, period: u64, random: impl FnOnce() -> u64) -> Option<u64> {
    // A preemption has no blocked part, and must not be hit there even if a sample is due at once.
    let Some(after) = ns.checked_sub(*until_sample_ns).filter(|_| ns != 0) else {
        *until_sample_ns -= ns;
        return None;
    };
    *until_sample_ns = period / 2 + (random() & (period - 1)) - after;
    Some(after)
}

/// The bounds of the period, as logarithms of nanoseconds. A wait of half the period always has its own stack.
const SHORTEST_PERIOD: u64 = 18;
const MOST_DOUBLINGS: u64 = 10;
/// The logarithm of a window's length, which is 17 ms.
const WINDOW: u64 = 24;
/// In a window, so many waits get their stack as they begin, and about so many of the rest are sampled.
const UNSAMPLED_WAITS: u64 = 2;
const MOST_SAMPLES: u64 = 12;

/// Keeps the stacks that one CPU takes for waits under a thousand a second.
#[repr(C)]
#[derive(Default)]
pub struct Budget {
    window: u64,
    waits: u64,
    samples: u64,
    doublings: u64,
}

impl Budget {
    /// Counts a wait that begins. Says whether waits are so few that it may take its stack at once.
    #[inline(always)]
    pub fn admits(&mut self, now: u64) -> bool {
        let passed = (now >> WINDOW).wrapping_sub(self.window);
        if passed != 0 {
            let quiet_windows = passed - u64::from(self.samples > MOST_SAMPLES / 4);
            (self.window, self.waits, self.samples) = (now >> WINDOW, 0, 0);
            self.doublings = self.doublings.saturating_sub(quiet_windows);
        }
        self.waits += 1;
        self.waits <= UNSAMPLED_WAITS
    }

    /// Counts a stack that sampling has asked for. Says whether that has made the period longer.
    #[inline(always)]
    pub fn spend(&mut self) -> bool {
        self.samples += 1;
        let is_over = self.samples > MOST_SAMPLES;
        if is_over {
            (self.samples, self.doublings) = (MOST_SAMPLES / 2, (self.doublings + 1).min(MOST_DOUBLINGS));
        }
        is_over
    }

    /// The mean time spent waiting between two samples of a thread; a power of two.
    #[inline(always)]
    pub const fn period(&self) -> u64 {
        1 << ((SHORTEST_PERIOD + self.doublings) & 63)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::hash;

    proptest! {
        #![proptest_config(crate::seeded())]

        /// Waits that take turns in a fixed order are what would fool a fixed period, or a count of waits.
        #[test]
        fn each_wait_gets_its_share_of_the_time(lengths in prop::collection::vec(1..512u64, 2..5), seed: u64) {
            let (mut until, mut owed, mut charged) = (0, 0, vec![0; lengths.len()]);
            let rounds = 10_000_000 / lengths.iter().sum::<u64>();
            for (turn, index) in (0..rounds).flat_map(|_| 0..lengths.len()).enumerate() {
                owed += lengths[index];
                if let Some(after) = pass(&mut until, lengths[index], 1024, || hash::mix(seed, turn as u64)) {
                    charged[index] += std::mem::replace(&mut owed, after) - after;
                }
            }
            prop_assert_eq!(charged.iter().sum::<u64>() + owed, rounds * lengths.iter().sum::<u64>());
            for (charged, length) in charged.into_iter().zip(lengths) {
                prop_assert!(charged.abs_diff(rounds * length) < 250_000, "{charged} for {}", rounds * length);
            }
        }
    }

    #[test]
    fn a_wait_of_no_length_is_never_hit() {
        let mut until = Account::default().until_sample_ns[0];
        assert_eq!(pass(&mut until, 0, 1024, || 0), None);
        assert_eq!(pass(&mut until, 7, 1024, || 0), Some(7));
    }

    #[test]
    fn the_period_follows_the_load_both_ways() {
        let (mut budget, mut until) = (Budget::default(), 0);
        let mut stacks_in_a_second = |second: u64, waits: u64, ns: u64| {
            let takes_stack = |&wait: &u64| {
                budget.admits(second * 1_000_000_000 + wait * (1_000_000_000 / waits)) || {
                    let period = budget.period();
                    let is_hit = ns >= period / 2 || pass(&mut until, ns, period, || hash::mix(second, wait)).is_some();
                    is_hit.then(|| budget.spend()).is_some()
                }
            };
            ((0..waits).filter(takes_stack).count(), budget.period())
        };
        assert!((400..1000).contains(&stacks_in_a_second(1, 50_000, 1_000_000).0));
        assert!((400..1000).contains(&stacks_in_a_second(2, 50_000, 20_000).0));
        assert_eq!(stacks_in_a_second(3, 100, 1_000_000), (100, 1 << SHORTEST_PERIOD));
    }
}
