//! Writing fields of a protobuf message from borrowed data. prost's own functions want each in a `Vec` or a `String`.

use std::hash::BuildHasher;
use std::ops::Range;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use prost::encoding::{WireType, encode_key, encode_varint};

/// Adds a string, or a message that is already encoded.
pub fn delimited(tag: u32, content: &[u8], out: &mut Vec<u8>) {
    encode_key(tag, WireType::LengthDelimited, out);
    encode_varint(content.len() as u64, out);
    out.extend_from_slice(content);
}

/// Adds a repeated field of numbers. `room` is overwritten.
pub fn packed(tag: u32, numbers: impl IntoIterator<Item = u64>, room: &mut Vec<u8>, out: &mut Vec<u8>) {
    room.clear();
    for number in numbers {
        // Nearly all are indices of frames, for which the general way takes several times as long.
        match number {
            0..0x80 => room.push(number as u8),
            0x80..0x4000 => room.extend_from_slice(&[number as u8 | 0x80, (number >> 7) as u8]),
            _ => encode_varint(number, room),
        }
    }
    if !room.is_empty() {
        delimited(tag, room, out);
    }
}

/// A repeated field of messages or strings in which none comes twice. It is built in its encoded form, with no allocation for an entry.
pub struct Distinct {
    tag: u32,
    pub encoded: Vec<u8>,
    /// Each entry's index, its hash, and where its content is in `encoded`.
    entries: HashTable<(usize, u64, Range<usize>)>,
    hasher: RandomState,
}

impl Distinct {
    pub fn new(tag: u32, expected: usize) -> Self {
        Self { tag, encoded: Vec::new(), entries: HashTable::with_capacity(expected), hasher: RandomState::default() }
    }

    /// The index of the entry with this `content`, which is added if it is new.
    pub fn index(&mut self, content: &[u8]) -> usize {
        let (hash, next) = (self.hasher.hash_one(content), self.entries.len());
        let entry = self.entries.entry(hash, |(_, _, place)| self.encoded[place.clone()] == *content, |entry| entry.1);
        let add = || {
            delimited(self.tag, content, &mut self.encoded);
            (next, hash, self.encoded.len() - content.len()..self.encoded.len())
        };
        entry.or_insert_with(add).get().0
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn numbers_are_packed_as_prost_packs_them(tag in 1..2000u32, numbers in prop::collection::vec((any::<u64>(), 0..64u32), 0..50)) {
            let numbers = Vec::from_iter(numbers.into_iter().map(|(number, shift)| number >> shift));
            let (mut ours, mut theirs) = (Vec::new(), Vec::new());
            super::packed(tag, numbers.iter().copied(), &mut vec![9], &mut ours);
            prost::encoding::uint64::encode_packed(tag, &numbers, &mut theirs);
            prop_assert_eq!(ours, theirs);
        }

        #[test]
        fn each_distinct_entry_is_encoded_once_and_keeps_its_index(entries in prop::collection::vec(prop::collection::vec(0..3u8, 0..4), 0..100)) {
            let (mut ours, mut seen, mut theirs) = (super::Distinct::new(7, 0), indexmap::IndexSet::new(), Vec::new());
            for entry in entries {
                prop_assert_eq!(ours.index(&entry), seen.insert_full(entry).0);
            }
            prost::encoding::bytes::encode_repeated(7, &Vec::from_iter(seen), &mut theirs);
            prop_assert_eq!(ours.encoded, theirs);
        }
    }
}
