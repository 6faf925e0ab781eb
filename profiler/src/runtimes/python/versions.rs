//! Finding the counter from which CPython 3.12 and 3.13 give each new code object its version.
//!
//! While that counter stands still no code object is made, so an address cannot come to hold another function. Nothing is
//! exported about it. It is found in the machine code that makes a code object, which is only done for x86-64.

use std::collections::{HashSet, VecDeque};

use iced_x86::{Code, Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use object::elf::EM_X86_64;

use crate::binaries::image::{CallFrames, Part};
use crate::runtimes::symbols;

/// Each of these makes a code object, by itself or through a few calls.
const CONSTRUCTORS: [&str; 2] = ["_PyCode_New", "PyUnstable_Code_NewWithPosOnlyArgs"];
const MOST_FUNCTIONS: usize = 500;
const LONGEST_FUNCTION: u64 = 32 << 10;
/// Loading the counter, storing the version and raising the counter lie within this many instructions of each other.
const NEAR: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Counter {
    /// In 3.12, the address of `_Py_next_func_version`.
    Global(u64),
    /// In 3.13, the offset of `next_func_version` in the interpreter's state.
    Member(u16),
}

/// `code_version` is the offset of `co_version` in a code object.
pub fn find_counter(file: &Part, code_version: u16) -> Option<Counter> {
    if file.headers.machine != EM_X86_64 {
        return None;
    }
    let (frames, mut seen) = (CallFrames::of(file), HashSet::new());
    let constructors = symbols::exported(file, CONSTRUCTORS).into_iter().flatten();
    let mut waiting: VecDeque<_> = constructors.map(|symbol| symbol.address).collect();
    while let Some(address) = waiting.pop_front().filter(|_| seen.len() < MOST_FUNCTIONS) {
        let function = frames.range_at(address).filter(|function| function.end - function.start <= LONGEST_FUNCTION);
        let Some(function) = function.filter(|function| seen.insert(function.start)) else { continue };
        let instructions =
            decode(file.at(function.start)?.get(..(function.end - function.start) as usize)?, function.start);
        if let Some(counter) = counter_in(&instructions, code_version) {
            return Some(counter);
        }
        waiting.extend(
            instructions.iter().map(Instruction::near_branch_target).filter(|to| *to != 0 && !function.contains(to)),
        );
    }
    None
}

fn decode(code: &[u8], address: u64) -> Vec<Instruction> {
    Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter().collect()
}

/// Looks for `code->co_version = counter`, with a write to the same counter close by.
fn counter_in(instructions: &[Instruction], code_version: u16) -> Option<Counter> {
    instructions.iter().enumerate().find_map(|(index, store)| {
        if store.code() != Code::Mov_rm32_r32 || operand(store)? != Counter::Member(code_version) {
            return None;
        }
        let sets_register = |earlier: &Instruction| {
            earlier.op0_register().full_register() == store.op1_register().full_register()
                && !matches!(earlier.mnemonic(), Mnemonic::Test | Mnemonic::Cmp)
        };
        let start = index.saturating_sub(NEAR);
        let load = start + instructions[start..index].iter().rposition(sets_register)?;
        let counter = operand(&instructions[load]).filter(|_| instructions[load].code() == Code::Mov_r32_rm32)?;
        let raises = |later: &Instruction| {
            matches!(later.code(), Code::Mov_rm32_r32 | Code::Inc_rm32 | Code::Add_rm32_imm8)
                && later.op0_kind() == OpKind::Memory
                && operand(later) == Some(counter)
        };
        instructions[load..].iter().take(2 * NEAR).any(raises).then_some(counter)
    })
}

/// The global variable or the member of a structure that the instruction reads or writes.
fn operand(instruction: &Instruction) -> Option<Counter> {
    match (instruction.memory_base(), instruction.memory_index()) {
        (Register::RIP, _) => Some(Counter::Global(instruction.ip_rel_memory_address())),
        (Register::None | Register::RSP, _) => None,
        (_, Register::None) => instruction.memory_displacement64().try_into().ok().map(Counter::Member),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `mov eax, [rip + 0x100]` and `mov eax, [rdx + 0x4268]`.
    const LOAD_GLOBAL: &[u8] = &[0x8b, 0x05, 0x00, 0x01, 0, 0];
    const LOAD_MEMBER: &[u8] = &[0x8b, 0x82, 0x68, 0x42, 0, 0];
    /// `mov [rbx + 92], eax`.
    const STORE_VERSION: &[u8] = &[0x89, 0x43, 92];
    /// `test eax, eax; je +8; inc eax`.
    const RAISE: &[u8] = &[0x85, 0xc0, 0x74, 0x08, 0xff, 0xc0];
    /// `mov [rdx + 0x4268], eax`.
    const STORE_MEMBER: &[u8] = &[0x89, 0x82, 0x68, 0x42, 0, 0];

    fn counter(parts: &[&[u8]]) -> Option<Counter> {
        counter_in(&decode(&parts.concat(), 0x1000), 92)
    }

    #[test]
    fn the_counter_is_what_gives_the_version_and_is_then_raised() {
        let store_global = [0x89, 0x05, 0xf1, 0, 0, 0];
        assert_eq!(counter(&[LOAD_GLOBAL, STORE_VERSION, RAISE, &store_global]), Some(Counter::Global(0x1106)));
        assert_eq!(counter(&[LOAD_MEMBER, STORE_VERSION, RAISE, STORE_MEMBER]), Some(Counter::Member(0x4268)));
    }

    /// A variable that stands still while code is made would let dropped functions' names come back.
    #[test]
    fn anything_less_is_no_counter() {
        let (clear_eax, store_elsewhere) = ([0x31, 0xc0], [0x89, 0x43, 88]);
        assert_eq!(counter(&[LOAD_MEMBER, STORE_VERSION, RAISE]), None);
        assert_eq!(counter(&[LOAD_GLOBAL, STORE_VERSION, RAISE, STORE_MEMBER]), None);
        assert_eq!(counter(&[LOAD_MEMBER, &clear_eax, STORE_VERSION, RAISE, STORE_MEMBER]), None);
        assert_eq!(counter(&[LOAD_MEMBER, &store_elsewhere, RAISE, STORE_MEMBER]), None);
    }
}
