//! Writing fields of a protobuf message from borrowed data. prost's own functions want each in a `Vec` or a `String`.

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
    }
}
