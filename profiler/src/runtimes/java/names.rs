//! From the description of a method or a stub to its frames.

use std::borrow::Cow;
use std::sync::Arc;

use profiler_common::runtimes::java::{object, unsigned5};

use crate::profile::{Frame, Language, Place, Symbol};
use crate::runtimes::Description;

pub fn name_frames(mut description: Description, positions: &[u64]) -> Option<Vec<Frame>> {
    if description.number()? == object::STUB {
        let name = Some(text(description.bytes()?)).filter(|name| !name.is_empty()).unwrap_or("stub".into());
        let frame = Frame { is_runtime: true, ..Frame::new(Place::Generated, vec![Symbol::named(&name)]) };
        return Some(vec![frame; positions.len()]);
    }
    let excluded = description.number()? & 1;
    let [class, method, file] = [(); 3].map(|()| description.bytes().map(text));
    let (class, lines) = (class?, line_table(description.bytes()?, excluded));
    let name: Arc<str> = [&*lasting_name(&class).replace('/', "."), ".", &method?].concat().into();
    let package = class.rfind('/').map_or("", |slash| &class[..=slash]);
    let file: Option<Arc<str>> = file.filter(|file| !file.is_empty()).map(|file| [package, &file].concat().into());
    let frame = |position: &u64| {
        // The table need not be in order.
        let before = lines.iter().filter(|&&(start, _)| u64::from(start) <= position.saturating_sub(1));
        let line = before.max_by_key(|(start, _)| start).map(|&(_, line)| line).filter(|&line| line > 0);
        Frame::new(Place::Managed(Language::Java), vec![Symbol::new(name.clone(), file.clone(), line)])
    };
    Some(positions.iter().map(frame).collect())
}

/// The JVM's "modified UTF-8" encodes each UTF-16 unit by itself, so it has no sequence of four bytes.
fn text(bytes: &[u8]) -> Cow<'_, str> {
    if bytes.is_ascii() {
        return String::from_utf8_lossy(bytes);
    }
    let unit = |sequence: &[u8]| {
        let first = u16::from(sequence[0] & [0x7f, 0x1f, 0x0f][(sequence.len() - 1).min(2)]);
        sequence[1..].iter().fold(first, |unit, &byte| unit << 6 | u16::from(byte & 0x3f))
    };
    String::from_utf16_lossy(&bytes.chunk_by(|_, next| next & 0xc0 == 0x80).map(unit).collect::<Vec<_>>()).into()
}

/// A class's name without what differs from run to run: the address of a hidden class, and the number of a lambda.
fn lasting_name(class: &str) -> &str {
    let is_address = |digits: &str| digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    let class = class.rsplit_once("+0x").filter(|(_, digits)| is_address(digits)).map_or(class, |(name, _)| name);
    let unnumbered = class.trim_end_matches(|character: char| character.is_ascii_digit()).strip_suffix('$');
    unnumbered.filter(|name| name.ends_with("$$Lambda")).unwrap_or(class)
}

/// The bytecode index at which each line starts, and that line.
///
/// A byte has the changes to both, in five bits and three. If they do not fit, 0xff comes first and then two signed
/// numbers. A zero ends the table.
fn line_table(mut bytes: &[u8], excluded: u64) -> Vec<(u32, u32)> {
    let signed = |bytes: &mut &[u8]| {
        let word = bytes.iter().take(5).rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        let (number, len) = unsigned5::decode(word, excluded);
        *bytes = bytes.get(len as usize..)?;
        Some(number >> 1 ^ (number & 1).wrapping_neg())
    };
    let (mut start, mut line) = (0u32, 0u32);
    let next = || {
        let changes = match *bytes.split_off_first()? {
            0 => return None,
            0xff => (signed(&mut bytes)?, signed(&mut bytes)?),
            byte => (u32::from(byte >> 3), u32::from(byte & 7)),
        };
        (start, line) = (start.wrapping_add(changes.0), line.wrapping_add(changes.1));
        Some((start, line))
    };
    std::iter::from_fn(next).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_class_has_the_same_name_in_every_run() {
        for name in ["a/B$$Lambda$12", "a/B$$Lambda$12+0x00007f0c", "a/B$$Lambda+0x000000080100"] {
            assert_eq!(lasting_name(name), "a/B$$Lambda");
        }
        assert_eq!(["a/B$1", "a/B+0xyz"].map(lasting_name), ["a/B$1", "a/B+0xyz"]);
    }

    #[test]
    fn a_line_table_ends_at_its_zero() {
        // To line 40 at index 0, on by 4 and 1, and then on by 9 and back by 2.
        assert_eq!(line_table(&[0xff, 0, 80, 4 << 3 | 1, 0xff, 18, 3, 0, 7], 0), [(0, 40), (4, 41), (13, 39)]);
        assert_eq!(line_table(&[0xff, 1, 81, 0], 1), [(0, 40)]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn modified_utf8_gives_back_any_name(name: String) {
            let sequence = |unit: u16| match unit {
                1..0x80 => vec![unit as u8],
                0 | 0x80..0x800 => vec![0xc0 | (unit >> 6) as u8, 0x80 | unit as u8 & 0x3f],
                _ => vec![0xe0 | (unit >> 12) as u8, 0x80 | (unit >> 6) as u8 & 0x3f, 0x80 | unit as u8 & 0x3f],
            };
            let bytes = Vec::from_iter(name.encode_utf16().flat_map(sequence));
            prop_assert_eq!(text(&bytes), name);
        }
    }
}
