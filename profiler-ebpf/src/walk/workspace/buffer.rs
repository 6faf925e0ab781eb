//! A copy of one of the target's structures, whose members are then read at offsets that a layout gives.

use profiler_common::hash;

use crate::kernel::sys;

/// `BYTES` is a power of two. Any offset is safe: one that is too large or not aligned gives some other member.
#[repr(C, align(8))]
pub struct Buffer<const BYTES: usize>([u8; BYTES]);

impl<const BYTES: usize> Buffer<BYTES> {
    /// Copies from 1 to `BYTES` bytes.
    #[inline(always)]
    pub fn fill(&mut self, address: u64, len: u64) -> Option<()> {
        let len = (sys::opaque(len.wrapping_sub(1)) & (BYTES as u64 - 1)) + 1;
        // SAFETY: the length is at most the buffer's.
        unsafe { sys::copy_user(self.0.as_mut_ptr().cast(), len, address) }.then_some(())
    }

    /// Copies a C string of at most `most` bytes, and gives its length, which is 0 if it cannot be read.
    #[inline(always)]
    pub fn fill_string(&mut self, address: u64, most: u16) -> u64 {
        let most = u32::from(most).min(BYTES as u32);
        // SAFETY: the length is at most the buffer's.
        let len = unsafe { sys::copy_user_string(self.0.as_mut_ptr().cast(), most, address) };
        (len - 1).max(0) as u64
    }

    #[inline(always)]
    fn place<T>(&self, offset: u64) -> *mut T {
        let offset = sys::opaque(offset) as usize & (BYTES - size_of::<T>());
        self.0.as_ptr().wrapping_add(offset).cast_mut().cast()
    }

    #[inline(always)]
    fn get<T: Copy>(&self, offset: u16) -> T {
        // SAFETY: it is inside and aligned, and `T` is an integer.
        unsafe { self.place::<T>(offset.into()).read() }
    }

    /// Zeroes the word that holds the byte at `offset`.
    #[inline(always)]
    pub fn clear_word(&mut self, offset: u64) {
        let offset = sys::opaque(offset) as usize & (BYTES - 8);
        // SAFETY: it is inside and aligned.
        unsafe { self.0.as_mut_ptr().add(offset).cast::<u64>().write_volatile(0) }
    }

    /// A hash of the `len` bytes from `start`, which is aligned.
    #[inline(always)]
    pub fn hash(&self, start: u64, len: u64) -> u64 {
        let (mut state, whole) = (len, len & !7);
        for offset in (0..BYTES as u64).step_by(8).take_while(|&offset| offset < sys::opaque(whole)) {
            state = hash::mix(state, self.u64(start.wrapping_add(offset) as u16));
        }
        let rest = self.u64(start.wrapping_add(whole) as u16) & !(u64::MAX << (len % 8 * 8));
        hash::finish(hash::mix(state, rest))
    }

    #[inline(always)]
    pub fn u64(&self, offset: u16) -> u64 {
        self.get(offset)
    }

    #[inline(always)]
    pub fn u32(&self, offset: u16) -> u64 {
        self.get::<u32>(offset).into()
    }

    #[inline(always)]
    pub fn u16(&self, offset: u16) -> u64 {
        self.get::<u16>(offset).into()
    }

    #[inline(always)]
    pub fn u8(&self, offset: u16) -> u64 {
        self.get::<u8>(offset).into()
    }
}
