//! Text at the edges: files and lists as users write them, and untrusted names on their way to a terminal.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::usage::Usage;

/// A file that a person or their editor has saved. `most_bytes` is a number of whole MiB.
pub fn read_file(path: &Path, most_bytes: u64) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(most_bytes + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        bytes.len() as u64 <= most_bytes,
        Usage(format!("{} is larger than {} MiB", path.display(), most_bytes >> 20))
    );
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed, Usage(format!("{} is not UTF-8; save it as that", path.display())));
    Ok(text.into())
}

/// `text` with control characters and direction overrides spelled as escapes, so that it cannot drive a terminal.
pub fn printable(text: &str) -> Cow<'_, str> {
    let acts = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(acts) {
        return Cow::Borrowed(text);
    }
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if acts(c) { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    Cow::Owned(shown)
}

/// The trimmed entries of a list with commas, leaving out empty ones. A comma between brackets is part of its entry.
pub fn split_list<'a>(list: &'a str, opening: &'a str, closing: &'a str) -> impl Iterator<Item = &'a str> {
    let mut depth = 0;
    let is_separator = move |c| {
        depth += i32::from(opening.contains(c)) - i32::from(closing.contains(c));
        c == ',' && depth <= 0
    };
    list.split(is_separator).map(str::trim).filter(|entry| !entry.is_empty())
}

#[cfg(test)]
mod tests {
    #[test]
    fn escapes_only_what_acts() {
        assert_eq!(super::printable("a\x1b[2J\n\u{202e}é<b>"), "a\\u{1b}[2J\\n\\u{202e}é<b>");
    }
}
