//! Thin wrappers over helpers and instructions. Every call here is checked by the verifier.

use core::ffi::c_void;
use core::intrinsics::{self, AtomicOrdering::SeqCst};
use core::mem::MaybeUninit;

use aya_ebpf::helpers::generated as helper;

/// A kernel object whose type the verifier knows, so that its members can be loaded directly.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Typed(pub *const u8);

impl Typed {
    /// The member at `offset`, which must be a constant to the verifier. A null object gives zero.
    #[inline(always)]
    pub fn get<T: Copy>(self, offset: u32) -> T {
        if cfg!(feature = "remote") {
            return peek(self.address(), offset);
        }
        // SAFETY: the verifier checks the access against BTF, and the kernel turns a fault into zero.
        unsafe { self.0.wrapping_add(offset as usize).cast::<T>().read_volatile() }
    }

    #[inline(always)]
    pub fn follow(self, offset: u32) -> Self {
        Self(self.get(offset))
    }

    #[inline(always)]
    pub fn address(self) -> u64 {
        self.0 as u64
    }
}

/// The value at a kernel address, or zeros. `T` must be plain integers.
#[inline(always)]
pub fn peek<T: Copy>(base: u64, offset: u32) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: the helper fills the whole buffer, with zeros if it fails.
    unsafe {
        let source = base.wrapping_add(offset.into()) as *const c_void;
        helper::bpf_probe_read_kernel(value.as_mut_ptr().cast(), size_of::<T>() as u32, source);
        value.assume_init()
    }
}

/// An address that the verifier may know as a pointer, as the plain number that a global function takes.
#[inline(always)]
pub fn untyped(address: u64) -> u64 {
    peek(&raw const address as u64, 0)
}

/// The value at a user address, if its page is in memory. `T` must be plain integers.
///
/// Only for programs that no interrupt runs: see [`crate::walk::window`].
#[inline(always)]
pub fn peek_user<T: Copy>(address: u64) -> Option<T> {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: the whole buffer is filled.
    unsafe { copy_user(value.as_mut_ptr().cast(), size_of::<T>() as u64, address).then(|| value.assume_init()) }
}

/// Where to read `len` bytes of the current task's memory, of which at least the first `least` must be there.
#[cfg(feature = "remote")]
use crate::remote::find_copy as user_address;

#[cfg(not(feature = "remote"))]
#[inline(always)]
fn user_address(address: u64, _len: u64, _least: u64) -> u64 {
    address
}

/// Whether nothing that the walk finds may be kept or sent, because it will be run again.
#[inline(always)]
pub fn is_void() -> bool {
    #[cfg(feature = "remote")]
    return crate::remote::lacks_memory();
    #[cfg(not(feature = "remote"))]
    false
}

/// Copies `len` bytes from a user address, or else zeros. Says which.
///
/// # Safety
/// There must be room for them.
#[inline(always)]
pub unsafe fn copy_user(into: *mut c_void, len: u64, address: u64) -> bool {
    // SAFETY: the caller answers for the room.
    unsafe { helper::bpf_probe_read_user(into, len as u32, user_address(address, len, len) as _) == 0 }
}

/// Copies a string from a user address, and gives its length with the terminator, or a negative error.
///
/// # Safety
/// There must be room for `most` bytes.
#[inline(always)]
pub unsafe fn copy_user_string(into: *mut c_void, most: u32, address: u64) -> i64 {
    // SAFETY: the caller answers for the room.
    unsafe { helper::bpf_probe_read_user_str(into, most, user_address(address, most.into(), 1) as _) }
}

/// Fills `into` from a kernel address.
#[inline(always)]
pub fn copy_kernel<const N: usize>(into: &mut [u64; N], address: u64) -> bool {
    // SAFETY: the size is the buffer's.
    unsafe { helper::bpf_probe_read_kernel(into.as_mut_ptr().cast(), N as u32 * 8, address as _) == 0 }
}

/// Fills `into`, which must be plain integers, from a value that is at least as large. The compiler would go byte by byte.
#[inline(always)]
pub fn copy<T, U>(into: &mut T, from: &U) {
    const { assert!(size_of::<T>() <= size_of::<U>()) };
    // SAFETY: the size fits both.
    unsafe {
        helper::bpf_probe_read_kernel((&raw mut *into).cast(), size_of::<T>() as u32, (&raw const *from).cast());
    }
}

/// Copies a kernel string and gives its length with the terminator, or a negative error.
#[inline(always)]
pub fn copy_string(into: &mut [u8], address: u64) -> i64 {
    // SAFETY: the size is the buffer's.
    unsafe { helper::bpf_probe_read_kernel_str(into.as_mut_ptr().cast(), into.len() as u32, address as _) }
}

/// Argument `index` of a raw or BTF tracepoint.
#[inline(always)]
pub fn argument<T: Copy>(context: *mut c_void, index: usize) -> T {
    // SAFETY: the context is an array of words, whose length the verifier knows.
    unsafe { context.cast::<u64>().add(index).cast::<T>().read_volatile() }
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: no arguments.
    unsafe { helper::bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn cpu() -> u32 {
    // That object has its own working memory, for one walk at a time.
    if cfg!(feature = "remote") {
        return 0;
    }
    // SAFETY: no arguments.
    unsafe { helper::bpf_get_smp_processor_id() }
}

#[inline(always)]
pub fn random() -> u64 {
    // SAFETY: no arguments.
    unsafe { helper::bpf_get_prandom_u32() }.into()
}

/// The number that userspace gave this attachment.
#[inline(always)]
pub fn cookie(context: *mut c_void) -> u64 {
    // SAFETY: it is the program's context.
    unsafe { helper::bpf_get_attach_cookie(context) }
}

/// The body of a loop that the verifier checks once instead of once per round.
pub trait Loop {
    /// Runs one round, and says whether to go on.
    fn round(&mut self, index: u32) -> bool;

    #[inline(always)]
    fn repeat(&mut self, rounds: u32)
    where
        Self: Sized,
    {
        extern "C" fn callback<L: Loop>(index: u32, body: &mut L) -> u64 {
            // The verifier wants to see that the result is 0 or 1.
            opaque(u64::from(!body.round(index))) & 1
        }
        // SAFETY: the callback gets back the pointer given here, while `self` is borrowed.
        unsafe { helper::bpf_loop(rounds, callback::<Self> as *mut c_void, (&raw mut *self).cast(), 0) };
    }
}

/// `value`, with all that the compiler knew about it forgotten. It then keeps the masks that the verifier needs.
#[inline(always)]
pub fn opaque(mut value: u64) -> u64 {
    // SAFETY: it moves a register to itself. With no instruction, two lines of source would share an address, which
    // the kernel refuses.
    unsafe { core::arch::asm!("{0} = {0}", inout(reg) value, options(nomem, nostack)) };
    value
}

/// Has the compiler take what lies behind both references for changed. It then loads each value where it is used. Keeping them across a loop
/// takes more registers than BPF has, and moving them to and from the stack costs more than the loads.
#[inline(always)]
pub fn forget_memory<A, B>(first: &mut A, second: &mut B) {
    // SAFETY: it jumps to the next instruction, and the verifier removes it.
    unsafe { core::arch::asm!("goto +0 # {} {}", in(reg) first, in(reg) second, options(nostack)) };
}

/// A load that is made exactly once, of a word that others write.
#[inline(always)]
pub fn load<T: Copy>(word: &T) -> T {
    // SAFETY: it is a reference.
    unsafe { (&raw const *word).read_volatile() }
}

/// A store that is made exactly here. Runs of plain stores can become a `memset` that goes byte by byte.
#[inline(always)]
pub fn store<T: Copy>(word: &mut T, value: T) {
    // SAFETY: it is a reference.
    unsafe { (&raw mut *word).write_volatile(value) }
}

/// Assigns a small structure of words. The compiler might call a `memmove` that goes byte by byte.
#[inline(always)]
pub fn assign<T: Copy>(into: &mut T, from: &T) {
    const { assert!(align_of::<T>() == 8) };
    for index in 0..size_of::<T>() / 8 {
        // SAFETY: both consist of this many words.
        unsafe {
            (&raw mut *into).cast::<u64>().add(index).write_volatile((&raw const *from).cast::<u64>().add(index).read())
        }
    }
}

/// Adds atomically, and gives the old value.
#[inline(always)]
pub fn add(word: &mut u64, value: u64) -> u64 {
    // SAFETY: it is a reference.
    unsafe { intrinsics::atomic_xadd::<u64, u64, { SeqCst }>(word, value) }
}

/// Stores atomically, and gives the old value.
#[inline(always)]
pub fn swap(word: &mut u64, value: u64) -> u64 {
    // SAFETY: it is a reference.
    unsafe { intrinsics::atomic_xchg::<u64, { SeqCst }>(word, value) }
}

/// Stores `new` if the word holds `old`, and gives what it held.
#[inline(always)]
pub fn replace(word: &mut u64, old: u64, new: u64) -> u64 {
    // SAFETY: it is a reference.
    unsafe { intrinsics::atomic_cxchg::<u64, { SeqCst }, { SeqCst }>(word, old, new).0 }
}

/// Sets or clears the bits of `mask` atomically.
#[inline(always)]
pub fn set_bits(word: &mut u64, mask: u64, on: bool) {
    // SAFETY: it is a reference.
    unsafe {
        if on {
            intrinsics::atomic_or::<u64, u64, { SeqCst }>(word, mask);
        } else {
            intrinsics::atomic_and::<u64, u64, { SeqCst }>(word, !mask);
        }
    }
}
