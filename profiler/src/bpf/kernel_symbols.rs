//! Asking the kernel for the function at one of its addresses.
//!
//! A question takes microseconds. Reading all of `/proc/kallsyms` takes tens of milliseconds, and its table some megabytes.

use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use profiler_common::tables::SymbolText;

use super::{Object, Program, Shared, sys};
use crate::sync::lock;

/// It can outlive its capture, and keeps none of that but one small program.
pub struct KernelSymbols {
    program: OwnedFd,
    text: Mutex<Shared<SymbolText>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct KernelSymbol {
    pub name: Arc<str>,
    pub addresses: Range<u64>,
    pub is_in_module: bool,
}

impl KernelSymbols {
    pub(super) const PROGRAM: Program = Program::unattached("find_symbol");

    pub fn new(object: &Object) -> Result<Self> {
        let program = object.program(Self::PROGRAM.name)?.try_clone_to_owned()?;
        Ok(Self { program, text: Mutex::new(super::map(object, "SYMBOL_TEXT")?) })
    }

    pub fn find(&self, address: u64) -> Option<KernelSymbol> {
        let text = lock(&self.text);
        // If the kernel writes nothing, the last answer must not be taken for this one.
        text.words()[0].store(0, Relaxed);
        sys::run(self.program.as_fd(), address, None).ok()?;
        let bytes = text.words().iter().flat_map(|word| word.load(Relaxed).to_ne_bytes()).take_while(|&byte| byte != 0);
        parse(&String::from_utf8_lossy(&Vec::from_iter(bytes)), address)
    }
}

/// The text is `NAME+0xOFFSET/0xSIZE`, perhaps followed by ` [MODULE]`. For code that has no symbol it is the bare address.
fn parse(text: &str, address: u64) -> Option<KernelSymbol> {
    let (name, rest) = text.split_once("+0x")?;
    let (place, module) = rest.split_once(' ').unwrap_or((rest, ""));
    let (offset, size) = place.split_once("/0x")?;
    let start = address.checked_sub(u64::from_str_radix(offset, 16).ok()?)?;
    let addresses = start..start.saturating_add(u64::from_str_radix(size, 16).ok()?);
    Some(KernelSymbol { name: name.into(), addresses, is_in_module: module.starts_with('[') })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_bare_address_is_no_name() {
        assert_eq!(parse("0xffffffffc0200100", 0xffff_ffff_c020_0100), None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_symbol_is_read_back(name in "[a-z_][a-z0-9_.]{0,40}", start in 0..1u64 << 63, offset: u16, more: u16, is_in_module: bool) {
            let (offset, size) = (u64::from(offset), u64::from(offset) + u64::from(more) + 1);
            let text = format!("{name}+{offset:#x}/{size:#x}{}", if is_in_module { " [disk]" } else { "" });
            let expected = KernelSymbol { name: name.into(), addresses: start..start + size, is_in_module };
            prop_assert_eq!(parse(&text, start + offset), Some(expected));
        }
    }
}
