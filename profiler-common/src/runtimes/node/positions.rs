//! V8's tables from an offset in code to a position in the source.
//!
//! An entry has two numbers, each the difference from the entry before: the offset, and the position. A number is stored
//! in groups of 7 bits, the lowest first, with its sign in the lowest bit. The offset never falls, so its sign is free to
//! mark statements.

/// A character in a script, and the inlined call that it is in.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position(pub u64);

impl Position {
    #[inline(always)]
    pub const fn character(self) -> Option<u64> {
        // The lowest bit marks a line of C++.
        if self.0 & 1 != 0 { None } else { (self.0 >> 1 & ((1 << 30) - 1)).checked_sub(1) }
    }

    /// The index of the call in the code's list of inlined calls.
    #[inline(always)]
    pub const fn inlined_call(self) -> Option<u64> {
        (self.0 >> 31 & 0xffff).checked_sub(1)
    }
}

/// Looks for the last entry at or before an offset, one byte of the table at a time.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Search {
    pub found: Position,
    /// The distance from the last entry's offset to the one that is looked for.
    left: i64,
    /// The number that is being read, whether it is an entry's second, and how many of its bits have been read.
    number: u64,
    is_position: u64,
    bits: u64,
}

impl Search {
    /// The first entry's offset counts from -1.
    #[inline(always)]
    pub const fn new(offset: i64) -> Self {
        Self { found: Position(0), left: offset.wrapping_add(1), number: 0, bits: 0, is_position: 0 }
    }

    /// How far the offset lies after the table's last entry, once the search has come to that.
    #[inline(always)]
    pub const fn overshoot(&self) -> i64 {
        self.left
    }

    /// Says whether the search goes on.
    #[inline(always)]
    pub fn feed(&mut self, byte: u64) -> bool {
        let number = self.number | (byte & 0x7f) << (self.bits % 64);
        if byte & 0x80 != 0 {
            (self.number, self.bits) = (number, self.bits + 7);
            return true;
        }
        if self.is_position == 0 {
            self.left = self.left.wrapping_sub((number >> 1) as i64);
        } else {
            self.found.0 = self.found.0.wrapping_add(number >> 1 ^ (number & 1).wrapping_neg());
        }
        (self.number, self.bits, self.is_position) = (0, 0, self.is_position ^ 1);
        self.left >= 0
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn encode(number: i64, table: &mut Vec<u8>) {
        let mut rest = if number < 0 { 2 * !number as u64 + 1 } else { 2 * number as u64 };
        while rest > 0x7f {
            table.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        table.push(rest as u8);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_last_entry_at_or_before_the_offset_is_found(
            entries in proptest::collection::vec((0..300i64, any::<bool>(), 0..100_000u64, 0..40u64), 0..30),
            wanted in -1..5000i64,
        ) {
            let (mut table, mut offset, mut position, mut expected) = (Vec::new(), -1, 0, (None, None));
            for (step, is_statement, character, call) in entries {
                let next = (call << 31 | (character + 1) << 1) as i64;
                encode(if is_statement { step } else { -step - 1 }, &mut table);
                encode(next - position, &mut table);
                (offset, position) = (offset + step, next);
                if offset <= wanted {
                    expected = (Some(character), call.checked_sub(1));
                }
            }
            let mut search = Search::new(wanted);
            let _ = table.iter().all(|&byte| search.feed(byte.into()));
            prop_assert_eq!((search.found.character(), search.found.inlined_call()), expected);
        }

        #[test]
        fn any_bytes_can_be_searched(table: Vec<u8>, wanted: i64) {
            let mut search = Search::new(wanted);
            let is_through = table.iter().all(|&byte| search.feed(byte.into()));
            prop_assert!(is_through || search.left < 0);
        }
    }
}
