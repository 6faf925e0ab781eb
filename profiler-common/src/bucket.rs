//! Log-linear histogram buckets over the whole 64-bit range.
//!
//! Values below 32 have a bucket each. Above that, each power of two is cut into 16 equal buckets, so the middle of a
//! bucket is within 1/32 of every value in it. Sixteen consecutive buckets make a *page*, the unit in which the kernel
//! side allocates a histogram and in which a stack records how heavy its samples were.

/// Buckets in a page.
pub const PER_PAGE: usize = 16;
/// Pages that cover all of `u64`.
pub const PAGES: usize = 61;
/// Buckets that cover all of `u64`.
pub const BUCKETS: usize = PAGES * PER_PAGE;

/// The position of the highest set bit, or 0. Written without branches, which the verifier would explore one by one.
#[inline(always)]
const fn highest_bit(mut value: u64) -> u64 {
    let mut position = 0;
    let mut width = 32;
    while width > 0 {
        let step = ((value >> width).wrapping_neg() >> 63) * width;
        value >>= step;
        position += step;
        width /= 2;
    }
    position
}

/// The bucket that holds `value`.
#[inline(always)]
pub const fn index(value: u64) -> u16 {
    let shift = highest_bit(value | 16) - 4;
    (shift * PER_PAGE as u64 + (value >> shift)) as u16
}

/// The page that holds `value`.
#[inline(always)]
pub const fn page(value: u64) -> u8 {
    (index(value) / PER_PAGE as u16) as u8
}

/// The lowest and highest value of a bucket, both inclusive. `index` must be below [`BUCKETS`].
pub const fn bounds(index: u16) -> (u64, u64) {
    let shift = (index / PER_PAGE as u16).saturating_sub(1);
    let low = ((index - shift * PER_PAGE as u16) as u64) << shift;
    (low, low + ((1 << shift) - 1))
}

/// The lowest and highest value of a page, both inclusive. `page` must be below [`PAGES`].
pub const fn page_bounds(page: u8) -> (u64, u64) {
    let first = page as u16 * PER_PAGE as u16;
    (bounds(first).0, bounds(first + PER_PAGE as u16 - 1).1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn buckets_tile_the_range() {
        let mut next = Some(0);
        for bucket in 0..BUCKETS as u16 {
            let (low, high) = bounds(bucket);
            assert_eq!(Some(low), next);
            assert_eq!((index(low), index(high)), (bucket, bucket));
            next = high.checked_add(1);
        }
        assert_eq!(next, None);
        assert_eq!(bounds(index(1000)), (992, 1023));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_middle_of_a_bucket_is_near_its_values(bits: u64, shift in 0..64u32) {
            let value = bits >> shift;
            let (low, high) = bounds(index(value));
            prop_assert!((low..=high).contains(&value));
            prop_assert!((low + (high - low) / 2).abs_diff(value) <= value / 32);
            let (low, high) = page_bounds(page(value));
            prop_assert!((low..=high).contains(&value));
        }
    }
}
