//! The kernel side of `profiler`: programs that fold samples and spans into the tables of `profiler_common::tables`.
//!
//! All of it is written for the verifier. Indices are masked, loops have constant bounds or run under `bpf_loop`, and
//! nothing can panic. The verifier is also what makes the raw pointers here sound: it refuses the program otherwise.
//!
//! The verifier checks an ordinary function again for each way to reach each call of it. A *global* function, which is
//! one marked `no_mangle`, it checks only once, for any arguments. So all that is large or often called is global. Such a
//! function takes numbers and raw pointers to plain memory, never the context or a kernel object, and gives a number.

#![no_std]
#![no_main]
#![expect(
    internal_features,
    reason = "the BPF target has atomic instructions, but `core` offers them only as intrinsics"
)]
#![cfg_attr(feature = "remote", allow(dead_code, reason = "that object has no sources"))]
#![feature(core_intrinsics, asm_experimental_arch)]

mod kernel;
#[cfg(feature = "remote")]
mod remote;
mod settings;
#[cfg(not(feature = "remote"))]
mod sources;
mod tables;
mod walk;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses any program that can get here.
    loop {}
}
