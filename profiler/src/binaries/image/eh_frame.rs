//! Where functions begin and end according to the unwind tables, which stripping leaves in place.

use std::ops::Range;

use gimli::{
    AArch64, BaseAddresses, CfaRule, CieOrFde, EhFrame, EhFrameHdr, EhFrameOffset, EndianSlice, LittleEndian,
    UnwindContext, UnwindSection, X86_64,
};

use super::part::Part;

const MOST_FUNCTIONS: usize = 4 << 20;

/// In rising order. Empty if the file has no index of its unwind tables.
pub fn function_starts(binary: &Part) -> Vec<u64> {
    let read = || {
        let section = binary.headers.section(".eh_frame_hdr")?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(section.addresses.start);
        let header = EhFrameHdr::new(section.of(binary.bytes()), LittleEndian)
            .parse(&bases, binary.headers.word_bytes())
            .ok()?;
        let table = header.table()?;
        let mut entries = table.iter(&bases);
        Some(std::iter::from_fn(|| entries.next().ok()??.0.direct().ok()).take(MOST_FUNCTIONS).collect())
    };
    let mut starts: Vec<u64> = read().unwrap_or_default();
    starts.sort_unstable();
    starts
}

/// The call frame information of a 64-bit file.
pub struct Frames<'a> {
    section: EhFrame<EndianSlice<'a, LittleEndian>>,
    bases: BaseAddresses,
    /// The code of each entry with its offset in the section, in rising order.
    entries: Vec<(Range<u64>, usize)>,
    /// The rule that holds while nothing has been pushed.
    at_entry: CfaRule<usize>,
}

impl<'a> Frames<'a> {
    pub fn of(binary: &'a Part) -> Self {
        let found = binary.headers.section(".eh_frame").map(|it| (it.of(binary.bytes()), it.addresses.start));
        let (bytes, address) = found.unwrap_or_default();
        let (mut section, bases) = (EhFrame::new(bytes, LittleEndian), BaseAddresses::default().set_eh_frame(address));
        section.set_address_size(8);
        let mut at_entry = CfaRule::RegisterAndOffset { register: X86_64::RSP, offset: 8 };
        if binary.headers.machine == object::elf::EM_AARCH64 {
            section.set_vendor(gimli::Vendor::AArch64);
            at_entry = CfaRule::RegisterAndOffset { register: AArch64::SP, offset: 0 };
        }
        let mut all = section.entries(&bases);
        let function = |entry| match entry {
            CieOrFde::Fde(partial) => partial.parse(EhFrame::cie_from_offset).ok(),
            CieOrFde::Cie(_) => None,
        };
        let functions = std::iter::from_fn(|| all.next().ok()?).take(MOST_FUNCTIONS).filter_map(function);
        let mut entries: Vec<_> = functions.map(|it| (it.initial_address()..it.end_address(), it.offset())).collect();
        entries.sort_unstable_by_key(|(code, _)| (code.start, code.end));
        Self { section, bases, entries, at_entry }
    }

    fn entry(&self, address: u64) -> Option<&(Range<u64>, usize)> {
        let before = &self.entries[..self.entries.partition_point(|(code, _)| code.start <= address)];
        before.last().filter(|(code, _)| code.contains(&address))
    }

    /// The function, or the part of one, that holds `address`.
    pub fn range_at(&self, address: u64) -> Option<Range<u64>> {
        self.entry(address).map(|(code, _)| code.clone())
    }

    /// The code between one entry and the next.
    pub fn gaps(&self) -> impl Iterator<Item = Range<u64>> {
        self.entries.windows(2).map(|pair| pair[0].0.end..pair[1].0.start).filter(|gap| !gap.is_empty())
    }

    /// Whether the function has anything on the stack when it gets to `address`.
    pub fn has_frame(&self, address: u64) -> Option<bool> {
        Some(self.cfa_at(address)? != self.at_entry)
    }

    /// How the start of the function's frame is found when it gets to `address`.
    pub fn cfa_at(&self, address: u64) -> Option<CfaRule<usize>> {
        let offset = EhFrameOffset(self.entry(address)?.1);
        let entry = self.section.fde_from_offset(&self.bases, offset, EhFrame::cie_from_offset).ok()?;
        let mut context = UnwindContext::new();
        let row = entry.unwind_info_for_address(&self.section, &self.bases, &mut context, address).ok()?;
        Some(row.cfa().clone())
    }
}
