//! Where functions begin according to the unwind tables, which stripping leaves in place.

use gimli::{BaseAddresses, EhFrameHdr, LittleEndian};

use super::part::Part;

const MOST_FUNCTIONS: usize = 4 << 20;

/// In rising order. Empty if the file has no index of its unwind tables.
pub fn function_starts(binary: &Part) -> Vec<u64> {
    let read = || {
        let section = binary.headers.section(".eh_frame_hdr")?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(section.addresses.start);
        let pointer_size = if binary.headers.is_64 { 8 } else { 4 };
        let header = EhFrameHdr::new(section.of(binary.bytes()), LittleEndian).parse(&bases, pointer_size).ok()?;
        let table = header.table()?;
        let mut entries = table.iter(&bases);
        Some(std::iter::from_fn(|| entries.next().ok()??.0.direct().ok()).take(MOST_FUNCTIONS).collect())
    };
    let mut starts: Vec<u64> = read().unwrap_or_default();
    starts.sort_unstable();
    starts
}
