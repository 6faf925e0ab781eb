//! The memory of a process, as the confined child reads it through `/proc/PID/mem`.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use zerocopy::{FromBytes, IntoBytes};

const PAGE: usize = 4096;
/// What one question may read.
const MOST_PAGES: usize = 1024;
const LONGEST_STRING: u64 = 200;

/// Each page is read once.
pub struct Memory {
    file: File,
    pages: RefCell<HashMap<u64, Box<[u8; PAGE]>>>,
}

impl Memory {
    pub fn new(file: File) -> Self {
        Self { file, pages: RefCell::default() }
    }

    /// The integer at `address`, which must not reach into another page.
    pub fn read<T: FromBytes + IntoBytes>(&self, address: u64) -> Option<T> {
        let (start, mut pages) = (address - address % PAGE as u64, self.pages.borrow_mut());
        if !pages.contains_key(&start) && pages.len() < MOST_PAGES {
            let mut page = Box::new([0; PAGE]);
            self.file.read_exact_at(&mut page[..], start).ok()?;
            pages.insert(start, page);
        }
        T::read_from_prefix(&pages.get(&start)?[(address - start) as usize..]).ok().map(|(value, _)| value)
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        self.read(address)
    }

    /// The C string whose address is stored at `place`.
    pub fn string_at(&self, place: u64) -> Option<String> {
        self.string(self.word(place).filter(|&start| start != 0)?)
    }

    pub fn string(&self, start: u64) -> Option<String> {
        let bytes = (0..LONGEST_STRING).map(|index| self.read::<u8>(start.wrapping_add(index)));
        let bytes: Option<Vec<u8>> = bytes.take_while(|&byte| byte != Some(0)).collect();
        Some(String::from_utf8_lossy(&bytes?).into())
    }
}
