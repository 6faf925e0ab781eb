//! Asking the kernel which of its functions holds an address.

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::Array;
use aya_ebpf::programs::RawTracePointContext;
use profiler_common::tables::SymbolText;

use crate::kernel::sys;
use crate::tables::maps::Map;

#[map]
static SYMBOL_TEXT: Array<SymbolText> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// The verifier takes a format only from a map that is frozen.
#[unsafe(link_section = ".rodata")]
static FORMAT: [u8; 4] = *b"%pS\0";

/// Userspace runs this with an address. It writes what a backtrace would show for that, and a NUL.
#[raw_tracepoint]
pub fn find_symbol(context: RawTracePointContext) -> i32 {
    let Some(text) = SYMBOL_TEXT.at(0) else { return 0 };
    let (mut address, room): (u64, _) = (sys::argument(context.as_ptr(), 0), size_of::<SymbolText>() as u32);
    // SAFETY: the sizes are those of the text and of the one argument.
    unsafe { helper::bpf_snprintf(text.as_mut_ptr().cast(), room, FORMAT.as_ptr().cast(), &raw mut address, 8) };
    0
}
