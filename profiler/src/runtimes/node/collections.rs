//! Finding where V8's `Heap` counts its major collections.
//!
//! The offset depends on the build, and nothing names it. But `Heap::MarkCompact` adds 1 to the count before it moves or
//! frees anything, and that is the only member which it increments.

use iced_x86::{Decoder, DecoderOptions, Instruction, MemorySize, Mnemonic, OpKind, Register};
use object::elf::EM_X86_64;

use crate::binaries::image::{Part, RawSymbol};

pub const MARK_COMPACT: &str = "_ZN2v88internal4Heap11MarkCompactEv";
const LONGEST_FUNCTION: u64 = 16 << 10;

pub fn offset_of_count(file: &Part, function: RawSymbol) -> Option<u16> {
    let code = file.at(function.address)?.get(..function.size.min(LONGEST_FUNCTION) as usize)?;
    only(if file.headers.machine == EM_X86_64 { increments_on_x86(code) } else { increments_on_arm(code) })
}

/// A compiler may repeat an instruction in several branches.
fn only(mut offsets: Vec<u64>) -> Option<u16> {
    offsets.dedup();
    let [offset] = offsets[..] else { return None };
    offset.try_into().ok()
}

/// The offsets of the 32-bit members that the code adds 1 to.
fn increments_on_x86(code: &[u8]) -> Vec<u64> {
    let is_increment = |it: &Instruction| {
        let adds_one = it.mnemonic() == Mnemonic::Add && it.try_immediate(1).is_ok_and(|number| number == 1);
        (adds_one || it.mnemonic() == Mnemonic::Inc)
            && it.op0_kind() == OpKind::Memory
            && matches!(it.memory_size(), MemorySize::UInt32 | MemorySize::Int32)
            && ![Register::RIP, Register::RSP, Register::RBP, Register::None].contains(&it.memory_base())
    };
    let instructions = Decoder::new(64, code, DecoderOptions::NONE).into_iter();
    instructions.filter(is_increment).map(|instruction| instruction.memory_displacement64()).collect()
}

/// There it takes three instructions: `ldr`, `add` and `str`, with the same address in the first and the last.
fn increments_on_arm(code: &[u8]) -> Vec<u64> {
    const ACCESS: u32 = 0xffc0_0000;
    const LOAD: u32 = 0xb940_0000;
    const STORE: u32 = 0xb900_0000;
    const ADD_ONE: u32 = 0x1100_0400;
    const NEARBY: usize = 12;
    let words: Vec<u32> = code.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
    let increment_from = |index: usize| {
        let (load, mut rest) = (words[index], words[index + 1..].iter().take(NEARBY));
        (load & ACCESS == LOAD).then_some(())?;
        let sum = rest.find(|&&word| word & !31 == ADD_ONE | (load & 31) << 5)?;
        rest.find(|&&word| word == STORE | load & !ACCESS & !31 | sum & 31)?;
        Some(u64::from(load >> 10 & 0xfff) * 4)
    };
    (0..words.len()).filter_map(increment_from).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn one_increment_is_the_count_and_two_are_none() {
        // incl 0x268(%rbx); addl $1, 0x1b0(%r12); incq 8(%rbx); addl $2, 8(%rbx)
        let (inc, add) = (&[0xff, 0x83, 0x68, 2, 0, 0][..], &[0x41, 0x83, 0x84, 0x24, 0xb0, 1, 0, 0, 1][..]);
        let others = &[0x48, 0xff, 0x43, 8, 0x83, 0x43, 8, 2][..];
        let found = |parts: &[&[u8]]| only(increments_on_x86(&parts.concat()));
        assert_eq!([found(&[others, inc, inc]), found(&[add]), found(&[inc, add])], [Some(0x268), Some(0x1b0), None]);

        // ldr w1, [x19, #616]; nop; add w2, w1, #1; and str w2 there, or at [x19, #620]
        let with = |store: u32| [0xb942_6a61, 0xd503_201f, 0x1100_0422, store].map(u32::to_le_bytes).concat();
        assert_eq!([0xb902_6a62, 0xb902_6e62].map(|store| only(increments_on_arm(&with(store)))), [Some(616), None]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_bytes_can_be_searched(code: Vec<u8>) {
            prop_assert!(increments_on_x86(&code).len() <= code.len() / 2 && increments_on_arm(&code).len() <= code.len() / 4);
        }
    }
}
