//! Programs that restore all of a caller's registers.
//!
//! They serve the frames that no [`super::Rule`] can describe: one that is found through any register or by an
//! expression, a signal's, a switch of stacks in Go, and all frames of a 32-bit program. A program has no jumps. It leaves
//! the caller's stack pointer in [`CFA`] and its address in [`RETURN`], and writes the other registers in place.

use super::{Arch, Register, Registers, Step, half_word, origin, unsigned};

/// The words of `struct pt_regs` that may hold a register, on either architecture.
pub const SAVED_WORDS: usize = 33;

/// Registers that only programs have.
pub const ZERO: Register = 40;
pub const CFA: Register = 41;
pub const RETURN: Register = 42;
/// All from this one up to [`REGISTERS`] are free for intermediate values.
pub const TEMPORARY: Register = 48;
pub const REGISTERS: usize = 64;

/// What an [`Operation`] does with its two operands.
pub mod opcode {
    pub const ADD: u8 = 0;
    /// Gives the 64 or 32 bits at the address that is their sum.
    pub const LOAD: u8 = 1;
    pub const LOAD_32: u8 = 2;
    pub const SUBTRACT: u8 = 3;
    pub const MULTIPLY: u8 = 4;
    pub const AND: u8 = 5;
    pub const SHIFT_LEFT: u8 = 6;
    /// Gives 1 if the first is at least the second, and otherwise 0.
    pub const AT_LEAST: u8 = 7;
    /// Ends the program if the first is zero: there is no caller.
    pub const ROOT_IF_ZERO: u8 = 8;
    /// Ends the program. The constant is the caller's [`super::origin`].
    pub const END: u8 = 9;
}

/// Sets `target` from two operands: the register `left`, and the register `right` plus `constant`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operation {
    pub opcode: u8,
    pub target: Register,
    pub left: Register,
    pub right: Register,
    pub constant: i32,
}

impl Operation {
    #[inline(always)]
    pub const fn from_word(word: u64) -> Self {
        let [opcode, target, left, right] = (word as u32).to_le_bytes();
        Self { opcode, target, left, right, constant: (word >> 32) as i32 }
    }

    pub const fn word(self) -> u64 {
        u32::from_le_bytes([self.opcode, self.target, self.left, self.right]) as u64 | (self.constant as u64) << 32
    }
}

/// What runs programs.
#[repr(C)]
#[derive(Clone)]
pub struct Machine {
    /// The first [`SAVED_WORDS`] are laid out as in `struct pt_regs`.
    pub registers: [u64; REGISTERS],
    pub origin: u64,
}

impl Default for Machine {
    fn default() -> Self {
        Self { registers: [0; REGISTERS], origin: origin::INTERRUPT }
    }
}

impl Machine {
    #[inline(always)]
    pub fn register(&mut self, register: Register) -> &mut u64 {
        &mut self.registers[usize::from(register) % REGISTERS]
    }

    /// The registers that every walk tracks.
    #[inline(always)]
    pub fn tracked(&self, arch: Arch) -> Registers {
        let [pc, sp, fp, lr] = [arch.pc(), arch.sp(), arch.fp(), arch.lr()].map(|it| self.registers[usize::from(it)]);
        Registers { pc, sp, fp, lr, origin: self.origin }
    }

    #[inline(always)]
    pub fn set_tracked(&mut self, arch: Arch, at: &Registers) {
        *self.register(arch.pc()) = at.pc;
        *self.register(arch.sp()) = at.sp;
        *self.register(arch.fp()) = at.fp;
        *self.register(arch.lr()) = at.lr;
        *self.register(ZERO) = 0;
        self.origin = at.origin;
    }

    /// Gives `None` while the program goes on. `read` gives an aligned word of memory.
    #[inline(always)]
    pub fn execute(&mut self, arch: Arch, operation: Operation, read: impl FnOnce(u64) -> Option<u64>) -> Option<Step> {
        let left = *self.register(operation.left);
        let right = self.register(operation.right).wrapping_add_signed(operation.constant.into());
        *self.register(operation.target) = match operation.opcode {
            opcode::ADD => left.wrapping_add(right),
            opcode::LOAD | opcode::LOAD_32 => {
                let address = left.wrapping_add(right);
                let Some(word) = read(address & !7) else { return Some(Step::Lost) };
                if operation.opcode == opcode::LOAD { word } else { half_word(address, |_| Some(word))? }
            }
            opcode::SUBTRACT => left.wrapping_sub(right),
            opcode::MULTIPLY => left.wrapping_mul(right),
            opcode::AND => left & right,
            opcode::SHIFT_LEFT => left << (right & 63),
            opcode::AT_LEAST => u64::from(left >= right),
            opcode::ROOT_IF_ZERO => return (left == 0).then_some(Step::Root),
            opcode::END => return Some(self.enter_caller(arch, right)),
            _ => return Some(Step::Lost),
        };
        None
    }

    #[inline(always)]
    fn enter_caller(&mut self, arch: Arch, origin: u64) -> Step {
        let (pc, sp) = (unsigned(arch, *self.register(RETURN)), *self.register(CFA));
        if pc == *self.register(arch.pc()) && sp == *self.register(arch.sp()) {
            return Step::Lost;
        }
        (*self.register(arch.pc()), *self.register(arch.sp())) = (pc, sp);
        self.origin = origin & origin::TABLE;
        if self.origin == origin::TABLE {
            // The call has overwritten it.
            *self.register(arch.lr()) = 0;
        }
        Step::Caller
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_program_finds_a_frame_through_any_register() {
        let operation = |opcode, target, left, constant| Operation { opcode, target, left, right: ZERO, constant };
        let program = [
            operation(opcode::ADD, CFA, 5, 8),
            operation(opcode::LOAD, RETURN, CFA, -8),
            operation(opcode::LOAD_32, 5, CFA, -12),
            operation(opcode::END, ZERO, ZERO, origin::TABLE as i32),
        ];
        let (mut machine, words) = (Machine::default(), [7 << 32 | 9, 0x21]);
        machine.registers[5] = 8;
        let read = |address: u64| words.get(address as usize / 8).copied();
        assert_eq!(program.into_iter().find_map(|it| machine.execute(Arch::X86_64, it, read)), Some(Step::Caller));
        let caller = machine.tracked(Arch::X86_64);
        assert_eq!((caller.instruction(), caller.sp, machine.registers[5]), (0x20, 16, 7));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_operation_panics_or_reads_unaligned(words in prop::collection::vec((any::<u64>(), 0..11u8), 0..40), memory: u64) {
            let mut machine = Machine::default();
            for (word, opcode) in words {
                prop_assert_eq!(Operation::from_word(word).word(), word);
                let operation = Operation { opcode, ..Operation::from_word(word) };
                machine.execute(Arch::Arm64, operation, |address| Some(memory).inspect(|_| assert_eq!(address % 8, 0)));
                prop_assert!(machine.origin <= origin::TABLE);
            }
        }
    }
}
