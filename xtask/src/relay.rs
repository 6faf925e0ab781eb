//! Passing on what a guest or a suite writes, while it runs.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

/// Follows a file that grows. Under a label it passes on whole lines, so that several guests can share a terminal.
pub struct Relay<'a, W: Write> {
    from: File,
    to: W,
    label: Option<&'a str>,
    held: Vec<u8>,
}

impl<'a, W: Write> Relay<'a, W> {
    pub fn new(from: &Path, to: W, label: Option<&'a str>) -> io::Result<Self> {
        Ok(Self { from: File::open(from)?, to, label, held: Vec::new() })
    }

    /// Whether or not anyone still reads, the writer runs to its end, so no error counts here.
    pub fn pass_on(&mut self) {
        let _ = self.from.read_to_end(&mut self.held);
        let text = match self.label {
            None => std::mem::take(&mut self.held),
            Some(label) => {
                let whole = self.held.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
                let lines: Vec<u8> = self.held.drain(..whole).collect();
                let labelled = |line| [label.as_bytes(), b" | ", line].concat();
                lines.split_inclusive(|&byte| byte == b'\n').flat_map(labelled).collect()
            }
        };
        let _ = self.to.write_all(&text).and_then(|()| self.to.flush());
    }
}

impl<W: Write> Drop for Relay<'_, W> {
    /// After a time-out, the unfinished line names the test that hung.
    fn drop(&mut self) {
        if !self.held.is_empty() {
            self.held.push(b'\n');
            self.pass_on();
        }
    }
}
