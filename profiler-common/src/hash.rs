//! The hash that gives stacks, files and rows their 64-bit ids.
//!
//! Each step is a bijection of the state, so two sequences that differ in one word never collide. The first state is
//! a random seed, so a target cannot choose sequences that do.

/// The state after one more word.
#[inline(always)]
pub const fn mix(state: u64, word: u64) -> u64 {
    let product = (state ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 29)
}

/// The id for a final state. It is never 0, which marks an empty slot.
#[inline(always)]
pub const fn finish(state: u64) -> u64 {
    mix(state, state >> 32) | 1 << 63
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

    #[test]
    fn paths_through_two_functions_get_distinct_ids() {
        let id = |path: u32| finish((0..18).fold(7, |state, bit| mix(state, 0x1000 + u64::from(path >> bit & 1) * 16)));
        assert_eq!((0..1 << 18).map(id).collect::<HashSet<_>>().len(), 1 << 18);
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
