//! The hash that gives stacks, files and rows their ids.
//!
//! Words are folded in one at a time, and after each the state goes through the finalizer of SplitMix64 (David
//! Stafford's "Mix13"). In it every input bit flips every output bit half of the time, so what one frame did to the
//! state cannot be undone by a related change to the next. It is also a bijection, so two stacks that differ in only
//! one frame never reach the same state. The first state is a random seed, so a target cannot choose stacks that do.

/// The state after one more word.
#[inline(always)]
pub const fn mix(state: u64, word: u64) -> u64 {
    let mut bits = state ^ word;
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

/// A quick key for two addresses, which is no id. Their XOR or sum would not do, since many pairs of near addresses share that.
#[inline(always)]
pub const fn of_pair(first: u64, second: u64) -> u64 {
    first.wrapping_mul(0xd134_2543_de82_ef95).wrapping_add(second)
}

/// The id for a final state. It keeps 63 bits, so that it is never 0, which marks an empty slot.
#[inline(always)]
pub const fn finish(state: u64) -> u64 {
    state | 1 << 63
}

/// The `attempt`th slot to try for `id` in a table of `slots`, a power of two. The first `slots` attempts all differ.
#[inline(always)]
pub const fn probe(id: u64, attempt: u32, slots: u32) -> u32 {
    (id as u32).wrapping_add(attempt.wrapping_mul((id >> 32) as u32 | 1)) & slots.wrapping_sub(1)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;

    use super::*;
    use crate::frame::{Frame, ObjectId};
    use crate::runtimes::FrameKind;

    const SEED: u64 = 7;

    /// The state after frames at these offsets of one file.
    fn fold(state: u64, offsets: impl IntoIterator<Item = u64>) -> u64 {
        let frame = |offset| Frame::new(FrameKind::NATIVE, ObjectId(finish(mix(SEED, 1))), offset);
        offsets.into_iter().fold(state, |state, offset| mix(state, frame(offset).fingerprint()))
    }

    #[test]
    fn pairs_of_near_addresses_have_different_keys() {
        let near = || (0..200).map(|index| 0x7f00_1234_0000 + 32 * index);
        let keys: HashSet<_> = near().flat_map(|first| near().map(move |second| of_pair(first, second))).collect();
        assert_eq!(keys.len(), 200 * 200);
    }

    /// No test can wait for two whole ids to meet. So this looks at 24 of their bits at a time, where a random function
    /// gives a known number of equal pairs, and allows five standard deviations.
    fn assert_collide_as_if_random(ids: &[u64]) {
        assert_eq!(ids.iter().collect::<HashSet<_>>().len(), ids.len());
        let expected = (ids.len() * (ids.len() - 1) / 2) as f64 / f64::from(1 << 24);
        for shift in [0, 13, 26, 39] {
            let mut parts: Vec<_> = ids.iter().map(|id| id >> shift & 0xff_ffff).collect();
            parts.sort_unstable();
            let pairs: usize = parts.chunk_by(u64::eq).map(|equal| equal.len() * (equal.len() - 1) / 2).sum();
            assert!((pairs as f64 - expected).abs() < 5.0 * expected.sqrt(), "{pairs} for {expected} at bit {shift}");
        }
    }

    #[test]
    fn paths_through_two_functions_get_distinct_ids() {
        let id = |path: u32| finish((0..18).fold(7, |state, bit| mix(state, 0x1000 + u64::from(path >> bit & 1) * 16)));
        assert_eq!((0..1 << 18).map(id).collect::<HashSet<_>>().len(), 1 << 18);
    }

    #[test]
    fn deep_stacks_that_differ_in_one_frame_collide_as_if_random() {
        let recursion = |frames| std::iter::repeat_n(0x1000, frames);
        let with_one_other = |depth| {
            let below = fold(SEED, recursion(depth));
            (1..=128).map(move |other| finish(fold(below, [0x1000 + other].into_iter().chain(recursion(1023 - depth)))))
        };
        assert_collide_as_if_random(&Vec::from_iter((0..1024).flat_map(with_one_other)));
    }

    #[test]
    fn deep_stacks_that_differ_only_in_order_collide_as_if_random() {
        let swapped = |first: usize, second: usize| {
            let mut offsets = Vec::from_iter((0..1024).map(|function| 0x1000 + 16 * function));
            offsets.swap(first, second);
            finish(fold(SEED, offsets))
        };
        let ids =
            (1..1024).flat_map(|second: usize| (second.saturating_sub(128)..second).map(move |first| (first, second)));
        assert_collide_as_if_random(&Vec::from_iter(ids.map(|(first, second)| swapped(first, second))));
    }

    /// A mixer that fails this lets a change in one frame be cancelled by a change in the next, whatever the seed.
    #[test]
    fn each_bit_of_a_word_flips_each_bit_of_the_state_half_of_the_time() {
        const STATES: u64 = 4096;
        for input in 0..64 {
            let states = (0..STATES).map(|index| mix(SEED, index));
            let changes = Vec::from_iter(states.map(|state| mix(state, 0) ^ mix(state, 1 << input)));
            for output in 0..64 {
                let flips: u64 = changes.iter().map(|change| change >> output & 1).sum();
                // The standard deviation is 32.
                assert!(flips.abs_diff(STATES / 2) < 5 * 32, "bit {input} flips bit {output} {flips} times");
            }
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn probing_visits_every_slot(id: u64, bits in 0..8u32) {
            let slots = 1 << bits;
            let visited: HashSet<_> = (0..slots).map(|attempt| probe(id, attempt, slots)).collect();
            prop_assert_eq!(visited, (0..slots).collect());
        }
    }
}
