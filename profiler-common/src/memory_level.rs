//! Where a sampled load found its data, from the kernel's `perf_mem_data_src`.

/// Levels are the kernel's `PERF_MEM_LVLNUM_*` numbers, with this bit for another socket; 0 is unknown.
const REMOTE: u8 = 16;
const L1: u8 = 1;
const L2: u8 = 2;
const L3: u8 = 3;
const UNCACHED: u8 = 8;
const IO: u8 = 10;
const ANY_CACHE: u8 = 11;
const FILL_BUFFER: u8 = 12;
const RAM: u8 = 13;
const NOT_AVAILABLE: u8 = 15;

/// The levels of the older `mem_lvl` bits 3 to 13.
const BY_BIT: [u8; 11] =
    [L1, FILL_BUFFER, L2, L3, RAM, RAM | REMOTE, RAM | REMOTE, ANY_CACHE | REMOTE, ANY_CACHE | REMOTE, IO, UNCACHED];

/// The level that a data source names, or 0.
#[inline(always)]
pub fn of(data_source: u64) -> u8 {
    let number = (data_source >> 33 & 15) as u8;
    if number != 0 && number != NOT_AVAILABLE {
        return number | ((data_source >> 37 & 1) as u8 * REMOTE);
    }
    let bits = data_source >> 5;
    let hit = bits & 2 != 0;
    (0..BY_BIT.len()).find(|bit| hit && bits >> (3 + bit) & 1 != 0).map_or(0, |bit| BY_BIT[bit])
}

/// A level's name, and whether it is on another socket.
pub fn describe(level: u8) -> Option<(&'static str, bool)> {
    const NAMES: [&str; 14] = [
        "L1",
        "L2",
        "L3",
        "L4",
        "L2-miss-buffer",
        "memory-side-cache",
        "L0",
        "uncached",
        "CXL",
        "IO",
        "cache",
        "LFB",
        "RAM",
        "PMEM",
    ];
    Some((NAMES.get(usize::from(level & !REMOTE).checked_sub(1)?)?, level & REMOTE != 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_both_encodings() {
        let name = |source| describe(of(source));
        assert_eq!(name(3 << 33), Some(("L3", false)));
        assert_eq!(name(13 << 33 | 1 << 37), Some(("RAM", true)));
        assert_eq!(name(15 << 33 | (0x02 | 0x20) << 5), Some(("L2", false)));
        assert_eq!(name((0x02 | 0x100) << 5), Some(("RAM", true)));
        // A miss says where the data was not.
        assert_eq!(name((0x04 | 0x08) << 5), None);
        assert_eq!(name(0), None);
    }
}
