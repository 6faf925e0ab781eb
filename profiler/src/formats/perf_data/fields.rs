//! Taking little-endian fields off the front of a record.

use std::fmt::Display;

use anyhow::{Error, Result, anyhow};

pub fn damaged(what: impl Display) -> Error {
    anyhow!("it is a perf.data file that is damaged or cut short ({what}); copy or record it again")
}

/// What is left of a record or a section.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn bytes(&mut self, count: u64) -> Result<&'a [u8]> {
        self.0.split_off(..count as usize).ok_or_else(|| damaged("a part is shorter than it says"))
    }

    /// So many fields of 64 bits.
    pub fn words(&mut self, count: u64) -> Result<&'a [[u8; 8]]> {
        Ok(self.bytes(count.saturating_mul(8))?.as_chunks().0)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.bytes(N as u64)?.try_into()?)
    }

    pub fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_le_bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// A field that only some records have.
    pub fn u64_if(&mut self, is_there: bool) -> Result<Option<u64>> {
        is_there.then(|| self.u64()).transpose()
    }

    /// The text up to a zero byte.
    pub fn text(self) -> String {
        crate::binaries::text(self.0.split(|&byte| byte == 0).next().unwrap_or_default())
    }
}
