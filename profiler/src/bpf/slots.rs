//! A hash map with a large value for each scratch slot. The programs need those values to come from the slab, which an
//! array's would not, so userspace makes the entries.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{Object, sys};

pub struct Slots {
    fd: OwnedFd,
    value_size: u32,
    count: u32,
}

impl Slots {
    pub fn open(object: &Object, name: &str) -> Result<Self> {
        let map = object.map(name)?;
        ensure!(map.key_size == 4, "the map {name} has another layout in the eBPF object");
        Ok(Self { fd: map.fd.try_clone()?, value_size: map.value_size, count: map.entries })
    }

    /// Makes every entry, with zeros in it.
    pub fn fill(&self) -> Result<()> {
        let zeros = vec![0; self.value_size as usize];
        for slot in 0..self.count {
            // SAFETY: the key and the value have the map's sizes.
            let insert = || unsafe { sys::update(self.fd.as_fd(), &slot.to_ne_bytes(), &zeros) };
            // Entries come from a small stock, which the kernel refills a moment after it has run out.
            let again = |_| {
                std::thread::sleep(Duration::from_millis(1));
                insert()
            };
            (0..1000).fold(insert(), |result, _| result.or_else(again)).context("cannot make room for walks")?;
        }
        Ok(())
    }
}
