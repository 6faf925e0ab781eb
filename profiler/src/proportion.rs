//! Dividing an exact total among estimates.

/// Splits `total` in proportion to `weights`, whose sum is `all`, so that nothing is lost to rounding.
pub fn divide(total: u64, all: u64, weights: impl Iterator<Item = u64>) -> impl Iterator<Item = u64> {
    weights.scan((0u128, 0), move |(so_far, given), weight| {
        *so_far += u128::from(weight);
        let reached = (u128::from(total) * *so_far / u128::from(all)) as u64;
        Some(reached - std::mem::replace(given, reached))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_parts_are_in_proportion_and_make_the_whole(total: u64, weights in prop::collection::vec(1..1u64 << 40, 1..50)) {
            let all = weights.iter().sum();
            let parts: Vec<_> = divide(total, all, weights.iter().copied()).collect();
            prop_assert_eq!(parts.iter().sum::<u64>(), total);
            for (part, weight) in parts.into_iter().zip(weights) {
                prop_assert!(u128::from(part).abs_diff(u128::from(total) * u128::from(weight) / u128::from(all)) <= 1);
            }
        }
    }
}
