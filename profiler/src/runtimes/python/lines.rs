//! The three formats in which a code object says which line each instruction is of.

/// The line of the instruction that is `offset` bytes into the code, in Python 3.`minor`.
pub fn line(minor: u64, table: &[u8], first_line: u32, offset: u64) -> Option<u32> {
    let moved = match minor {
        ..=9 => by_starts(table, offset),
        10 => by_lengths(table, offset),
        _ => by_locations(table, offset),
    };
    u32::try_from(i64::from(first_line) + moved?).ok()
}

/// `co_lnotab`: pairs of how far the next line's code starts from the last one's, and by how much the line changes.
fn by_starts(table: &[u8], offset: u64) -> Option<i64> {
    let (mut start, mut line) = (0, 0);
    for &[distance, change] in table.as_chunks().0 {
        start += u64::from(distance);
        if start > offset {
            return Some(line);
        }
        line += i64::from(change as i8);
    }
    // The last line has no end, unless the table was cut.
    Some(line).filter(|_| (table.len() as u64) < profiler_common::runtimes::LONGEST_TABLE)
}

/// 3.10: pairs of the length of some code, and the change to its line. The least change says that it has no line.
fn by_lengths(table: &[u8], offset: u64) -> Option<i64> {
    let (mut end, mut line) = (0, 0);
    for &[length, change] in table.as_chunks().0 {
        let change = Some(change as i8).filter(|&change| change != i8::MIN);
        (end, line) = (end + u64::from(length), line + i64::from(change.unwrap_or(0)));
        if end > offset {
            return change.map(|_| line);
        }
    }
    None
}

/// From 3.11: entries whose first byte, and only that, has its top bit set. It has a form in its next four bits, and a
/// number of two-byte units of code, less one, in the last three.
fn by_locations(table: &[u8], offset: u64) -> Option<i64> {
    const NO_LINE: u8 = 15;
    let (mut end, mut line) = (0, 0);
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let form = entry[0] >> 3 & 15;
        end += 2 * (u64::from(entry[0] & 7) + 1);
        line += match form {
            10..=12 => i64::from(form) - 10,
            13 | 14 => signed_varint(&entry[1..]),
            _ => 0,
        };
        if end > offset {
            return (form != NO_LINE).then_some(line);
        }
    }
    None
}

/// Six bits in each byte, the lowest first, while bit 6 is set. The lowest bit of the number is its sign.
fn signed_varint(bytes: &[u8]) -> i64 {
    let len = bytes.iter().take(5).take_while(|&byte| byte & 0x40 != 0).count() + 1;
    let number = bytes.iter().take(len).rev().fold(0, |sum, &byte| sum << 6 | i64::from(byte & 0x3f));
    if number & 1 == 0 { number >> 1 } else { -(number >> 1) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The table for runs of code, each with its length in units and the change to its line.
    fn encode(minor: u64, runs: &[(u8, i8)]) -> Vec<u8> {
        let starts = [0].into_iter().chain(runs.iter().map(|&(units, _)| 2 * units));
        let location = |&(units, change): &(u8, i8)| match change {
            0..=2 => vec![0x80 | (10 + change as u8) << 3 | (units - 1), 4, 9],
            _ => {
                let number = change.unsigned_abs() << 1 | u8::from(change < 0);
                vec![0x80 | 13 << 3 | (units - 1), 0x40 | number & 0x3f, number >> 6]
            }
        };
        match minor {
            9 => starts.zip(runs).flat_map(|(distance, &(_, change))| [distance, change as u8]).collect(),
            10 => runs.iter().flat_map(|&(units, change)| [2 * units, change as u8]).collect(),
            _ => runs.iter().flat_map(location).collect(),
        }
    }

    #[test]
    fn code_with_no_line_has_none() {
        assert_eq!([0, 2, 4].map(|offset| line(10, &[2, 1, 2, 0x80, 2, 1], 7, offset)), [Some(8), None, Some(9)]);
        assert_eq!([0, 2, 4].map(|offset| line(12, &[0xf8, 0x80, 0], 7, offset)), [None, Some(7), None]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn each_instruction_has_its_line(minor in 9..12u64, runs in proptest::collection::vec((1..=8u8, -127..=127i8), 0..9)) {
            let (table, mut offset, mut expected) = (encode(minor, &runs), 0, 5000u32);
            for (units, change) in runs {
                expected = expected.wrapping_add_signed(change.into());
                for _ in 0..units {
                    prop_assert_eq!(line(minor, &table, 5000, offset), Some(expected));
                    offset += 2;
                }
            }
        }
    }
}
