//! The kernel's `struct page`.

use super::sys::peek;
use crate::settings::offset;

/// The address of a `struct page`. They lie in one array, in the order of the physical frames.
#[derive(Clone, Copy)]
pub struct Page(pub u64);

impl Page {
    /// The size of the memory that one describes.
    #[inline(always)]
    pub fn bytes() -> u64 {
        1 << offset!(page_shift)
    }

    /// Its frame's number, plus a constant that is a multiple of any block's pages.
    #[inline(always)]
    pub fn number(self) -> u64 {
        self.0 >> offset!(page_struct_shift)
    }

    #[inline(always)]
    pub fn plus(self, pages: u64) -> Self {
        Self(self.0.wrapping_add(pages << offset!(page_struct_shift)))
    }

    /// The first page of the folio that it is in.
    #[inline(always)]
    pub fn head(self) -> Self {
        match peek::<u64>(self.0, offset!(page_head)) {
            link if link & 1 == 0 => self,
            // Recent kernels keep a mask there, in place of the head's address.
            mask if mask >> 32 == u64::from(u32::MAX) => Self(self.0 & (mask - 1)),
            address => Self(address - 1),
        }
    }

    /// Of a head: its file, or its anonymous mapping, or 0.
    #[inline(always)]
    pub fn mapping(self) -> u64 {
        peek(self.0, offset!(page_mapping))
    }

    #[inline(always)]
    pub fn is_anonymous(self) -> bool {
        self.mapping() & 1 != 0
    }

    /// Of a head: its position in its mapping.
    #[inline(always)]
    pub fn index(self) -> u64 {
        peek(self.0, offset!(page_index))
    }

    #[inline(always)]
    pub fn is_copy_of(self, other: Self) -> bool {
        self.0 != other.0 && self.mapping() == other.mapping() && self.index() == other.index()
    }

    /// Whether any process maps it, given its `head`. The kernel's counts of mappings start at -1.
    #[inline(always)]
    pub fn is_mapped(self, head: Self) -> bool {
        let count = |page: Self, offset| peek::<i32>(page.0, offset);
        let is_in_large_folio = || head.plus(1).head().0 == head.0;
        // A kernel may keep no count for each page of a large folio. The number of its mapped pages is then whatever was in that word before,
        // which is hardly ever a small number, and all that is known is whether any is mapped.
        let keeps_no_counts = || {
            offset!(folio_mappings) != 0
                && count(head, offset!(folio_mappings)) >= 0
                && !(1..=1 << 16).contains(&(count(head, offset!(folio_pages_mapped)) & 0x7f_ffff))
        };
        count(self, offset!(page_mappings)) >= 0
            || is_in_large_folio() && (count(head, offset!(folio_whole_mappings)) >= 0 || keeps_no_counts())
    }
}
