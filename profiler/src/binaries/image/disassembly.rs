//! Instructions as text, in the syntax that perf shows.

use std::collections::BTreeMap;
use std::ops::Range;

use iced_x86::{DecoderOptions, Formatter, GasFormatter};
use profiler_common::unwind::Arch;
use serde::{Deserialize, Serialize};
use yaxpeax_arch::{Decoder as _, U8Reader};
use yaxpeax_arm::armv8::a64;

use super::Image;

/// Instructions that are shown on each side of a sampled one. The slow one is often just before it.
const CONTEXT: usize = 3;
/// Only the start of a function is known to be that of an instruction, so decoding begins there. It goes this far.
const LARGEST_FUNCTION: u64 = 4 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Disassembled {
    /// In the file.
    pub offsets: Range<u64>,
    /// As linked, which is what objdump and perf show.
    pub address: u64,
    pub text: String,
}

impl Image {
    /// The instructions that hold `offsets`, which must be in rising order, with their neighbours.
    pub fn disassemble(&self, offsets: &[u64]) -> Vec<Disassembled> {
        let function = |address: u64| {
            let listed = self.table.find(address).ok().map(|entry| entry.start..entry.end);
            listed.or_else(|| self.function_around(address).cloned())
        };
        let addresses = offsets.iter().filter_map(|&offset| self.layout.address(offset));
        let addresses: Vec<_> = addresses.filter_map(|address| Some((function(address)?, address))).collect();
        let mut found = BTreeMap::new();
        for in_function in addresses.chunk_by(|a, b| a.0 == b.0) {
            let function = &in_function[0].0;
            let all = self.instructions_of(function);
            for (_, address) in in_function {
                let index = all.partition_point(|instruction| instruction.end <= *address);
                for instruction in all.iter().take(index + CONTEXT + 1).skip(index.saturating_sub(CONTEXT)) {
                    found.entry(instruction.start).or_insert_with(|| self.disassemble_one(instruction, function));
                }
            }
        }
        found.into_values().flatten().collect()
    }

    fn x86_decoder<'a>(&self, code: &'a [u8], address: u64) -> iced_x86::Decoder<'a> {
        let bits = 8 * u32::from(self.parts[0].headers.word_bytes());
        iced_x86::Decoder::with_ip(bits, code, address, DecoderOptions::NONE)
    }

    /// The addresses of each instruction.
    fn instructions_of(&self, function: &Range<u64>) -> Vec<Range<u64>> {
        let code = self.parts[0].at(function.start).unwrap_or_default();
        let code = &code[..code.len().min((function.end - function.start).min(LARGEST_FUNCTION) as usize)];
        match self.parts[0].headers.arch() {
            Some(Arch::X86_64) => {
                self.x86_decoder(code, function.start).into_iter().map(|it| it.ip()..it.next_ip()).collect()
            }
            Some(Arch::Arm64) => {
                function.clone().step_by(4).take(code.len() / 4).map(|at| at..at.saturating_add(4)).collect()
            }
            None => Vec::new(),
        }
    }

    fn disassemble_one(&self, addresses: &Range<u64>, function: &Range<u64>) -> Option<Disassembled> {
        let (address, len) = (addresses.start, addresses.end.checked_sub(addresses.start)?);
        let code = self.parts[0].at(address)?.get(..len as usize)?;
        let (mut text, target) = match self.parts[0].headers.arch()? {
            Arch::X86_64 => x86_text(&self.x86_decoder(code, address).decode()),
            Arch::Arm64 => arm64_text(code, address),
        };
        let elsewhere = target.filter(|target| !function.contains(target));
        if let Some(name) = elsewhere.and_then(|target| self.table.lookup(&self.parts, target).1) {
            text += &format!(" <{name}>");
        }
        let offset = self.layout.offset(address)?;
        Some(Disassembled { offsets: offset..offset.saturating_add(len), address, text })
    }
}

/// The text of an instruction, and where it jumps to.
fn x86_text(instruction: &iced_x86::Instruction) -> (String, Option<u64>) {
    let (mut formatter, mut text) = (GasFormatter::new(), String::new());
    let options = formatter.options_mut();
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    options.set_small_hex_numbers_in_decimal(false);
    options.set_first_operand_char_index(7);
    options.set_rip_relative_addresses(true);
    formatter.format(instruction, &mut text);
    if instruction.is_ip_rel_memory_operand() {
        text += &format!("  # {:x}", instruction.ip_rel_memory_address());
    }
    (text, Some(instruction.near_branch_target()).filter(|&target| target != 0))
}

fn arm64_text(code: &[u8], address: u64) -> (String, Option<u64>) {
    let Ok(instruction) = a64::InstDecoder::default().decode(&mut U8Reader::new(code)) else {
        return ("(unknown)".into(), None);
    };
    let target = match (instruction.opcode, instruction.operands[0]) {
        (a64::Opcode::B | a64::Opcode::BL, a64::Operand::PCOffset(distance)) => address.checked_add_signed(distance),
        _ => None,
    };
    (instruction.to_string(), target)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_arm64_instruction_has_its_text_and_its_target() {
        let decode = |word: u32| arm64_text(&word.to_le_bytes(), 0x1000);
        assert_eq!(decode(0xf940_0020), ("ldr x0, [x1]".into(), None));
        assert_eq!(decode(0xd65f_03c0), ("ret".into(), None));
        let (call, jump_back) = (decode(0x9400_0002), decode(0x17ff_ffff));
        assert!(call.0.starts_with("bl ") && jump_back.0.starts_with("b "), "{call:?} {jump_back:?}");
        assert_eq!([call.1, jump_back.1], [Some(0x1008), Some(0xffc)]);
    }
}
