//! From the description of a code object to its frames.

use std::sync::Arc;

use super::lines;
use crate::profile::{Frame, Language, Place, Symbol};
use crate::runtimes::{Description, paths};

/// The description of a code object.
pub struct Code<'a> {
    pub minor: u64,
    pub first_line: u32,
    pub name: String,
    pub file: String,
    /// Its page may not have been in memory.
    table: Option<&'a [u8]>,
}

impl<'a> Code<'a> {
    pub fn read(mut description: Description<'a>) -> Option<Self> {
        let (minor, first_line) = (description.number()?, description.number()? as u32);
        let (name, file) = (description.supplement.to_owned() + &string(&mut description)?, string(&mut description)?);
        Some(Self { minor, first_line, name, file, table: description.bytes() })
    }
}

pub fn name_frames(description: Description, positions: &[u64]) -> Option<Vec<Frame>> {
    let Code { minor, first_line, name, file, table } = Code::read(description)?;
    let (name, file): (Arc<str>, Arc<str>) = (format!("{name} ({})", short_path(&file)).into(), file.into());
    let frame = |position: &u64| {
        let line = match position.checked_sub(2) {
            Some(offset) => table.and_then(|table| lines::line(minor, table, first_line, offset)),
            None => Some(first_line),
        };
        let symbol = Symbol::new(name.clone(), Some(file.clone()), line);
        Frame::new(Place::Managed(Language::Python), vec![symbol])
    };
    Some(positions.iter().map(frame).collect())
}

/// A string has a code point in every one, two or four bytes.
fn string(description: &mut Description) -> Option<String> {
    let width = description.number().filter(|width| [1, 2, 4].contains(width))?;
    let bytes = description.bytes()?;
    if width == 1 && bytes.is_ascii() {
        return Some(String::from_utf8_lossy(bytes).into());
    }
    let code_point = |bytes: &[u8]| bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | u32::from(byte));
    let characters = bytes.chunks_exact(width as usize).map(code_point).map(char::from_u32);
    Some(characters.map(|character| character.unwrap_or(char::REPLACEMENT_CHARACTER)).collect())
}

/// A library's path begins with its package.
fn short_path(path: &str) -> String {
    paths::short(path, |folder| {
        let version = folder.strip_prefix("python3.").map(|version| version.trim_end_matches('t'));
        ["site-packages", "dist-packages"].contains(&folder) || version.is_some_and(|it| it.parse::<u8>().is_ok())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_the_same_wherever_it_is_installed() {
        for (path, short) in [
            ("/srv/app/shop/cart.py", "shop/cart.py"),
            ("/venv/lib/python3.12/site-packages/django/db/models/query.py", "django/db/models/query.py"),
            ("/usr/lib/python3/dist-packages/six.py", "six.py"),
            ("/opt/lib/python3.14t/concurrent/futures/thread.py", "concurrent/futures/thread.py"),
            ("./main.py", "main.py"),
            ("/main.py", "/main.py"),
            ("main.py", "main.py"),
            ("<frozen runpy>", "<frozen runpy>"),
        ] {
            assert_eq!(short_path(path), short);
        }
    }
}
