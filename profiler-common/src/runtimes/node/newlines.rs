//! Counting the line feeds in a script's source, a word at a time.

/// How the characters of a string are stored.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct Width(u64);

impl Width {
    #[inline(always)]
    pub const fn new(is_one_byte: bool) -> Self {
        Self(!is_one_byte as u64)
    }

    #[inline(always)]
    pub const fn bytes_of(self, characters: u64) -> u64 {
        characters << (self.0 & 1)
    }

    /// A word with a 1 in the lowest bit of each of its characters that is a line feed. The marks of up to
    /// [`MOST_WORDS`] words can be added up, and then given to [`count`].
    #[inline(always)]
    pub const fn marks(self, word: u64) -> u64 {
        let ones = 0x0101_0101_0101_0101 ^ 0x0100_0100_0100_0100 & self.0.wrapping_neg();
        let top_bit = 7 + 8 * (self.0 & 1);
        let (zeroed, low) = (word ^ ones.wrapping_mul(b'\n' as u64), !(ones << top_bit));
        // The sum carries into the top bit of a character unless all of its lower bits are 0.
        !((zeroed & low).wrapping_add(low) | zeroed | low) >> top_bit
    }
}

/// More might have more line feeds than a byte can count.
pub const MOST_WORDS: u64 = 16;

#[inline(always)]
pub const fn count(marks: u64) -> u64 {
    marks.wrapping_mul(0x0101_0101_0101_0101) >> 56
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_counts_what_a_search_finds(
            bytes in proptest::collection::vec(prop_oneof![Just(10u8), Just(0), Just(0x8a), any::<u8>()], 8 * MOST_WORDS as usize),
            is_one_byte: bool,
        ) {
            let (width, feed) = (Width::new(is_one_byte), &b"\n\0"[..2 - usize::from(is_one_byte)]);
            let marks = bytes.as_chunks().0.iter().map(|&word| width.marks(u64::from_le_bytes(word))).sum();
            prop_assert_eq!(count(marks), bytes.chunks(feed.len()).filter(|&it| it == feed).count() as u64);
        }
    }

    #[test]
    fn a_block_of_empty_lines_does_not_overflow() {
        assert_eq!(count(MOST_WORDS * Width::new(true).marks(0x0a0a_0a0a_0a0a_0a0a)), 8 * MOST_WORDS);
    }
}
