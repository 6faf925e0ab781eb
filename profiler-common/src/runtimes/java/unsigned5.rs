//! The variable-length numbers in HotSpot's debug data and line tables, which its source calls UNSIGNED5.
//!
//! A number has up to five bytes, each worth 64 times the one before. The highest 64 values of a byte say that more
//! follows. Since JDK 20 no byte is 0, so each is one more than what it stands for.

/// The number that starts in the low byte of `bytes`, and its length. `excluded` is 1 if no byte is 0, and otherwise 0.
#[inline(always)]
pub fn decode(bytes: u64, excluded: u64) -> (u32, u64) {
    let mut sum = 0u64;
    for index in 0..5 {
        let byte = bytes >> (8 * index) & 0xff;
        sum = sum.wrapping_add(byte.wrapping_sub(excluded) << (6 * index));
        if byte < 192 {
            return (sum as u32, index + 1);
        }
    }
    (sum as u32, 5)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn encode(mut number: u64, excluded: u64) -> Vec<u8> {
        let (low, mut bytes) = (192 - excluded, Vec::new());
        while number >= low && bytes.len() < 4 {
            bytes.push((192 + (number - low) % 64) as u8);
            number = (number - low) / 64;
        }
        bytes.push((number + excluded) as u8);
        bytes
    }

    #[test]
    fn the_first_number_with_two_bytes() {
        assert_eq!([decode(191, 0), decode(192, 0)], [(191, 1), (192, 2)]);
        assert_eq!([decode(191, 1), decode(0x01c0, 1)], [(190, 1), (191, 2)]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_number_comes_back_whatever_follows_it(number: u32, shift in 0..32u32, excluded in 0..2u64, rest: [u8; 8]) {
            let mut bytes = rest;
            let encoded = encode((number >> shift).into(), excluded);
            bytes[..encoded.len()].copy_from_slice(&encoded);
            prop_assert_eq!(decode(u64::from_le_bytes(bytes), excluded), (number >> shift, encoded.len() as u64));
        }
    }
}
