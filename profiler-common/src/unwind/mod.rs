//! One step up a user stack.
//!
//! A step finds the *canonical frame address* (CFA), which is the caller's stack pointer, and from it the caller's other
//! registers. For nearly all frames a [`Rule`] says how, and only three registers matter. The others need a
//! [`program`].

pub mod program;
mod rule;

pub use rule::{Rule, how};

/// The instruction sets whose stacks can be walked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    X86_64,
    Arm64,
}

/// A register, as the index of its word in the kernel's `struct pt_regs`.
pub type Register = u8;

impl Arch {
    #[inline(always)]
    const fn choose(self, x86: Register, arm: Register) -> Register {
        if matches!(self, Self::X86_64) { x86 } else { arm }
    }

    #[inline(always)]
    pub const fn pc(self) -> Register {
        self.choose(16, 32)
    }

    #[inline(always)]
    pub const fn sp(self) -> Register {
        self.choose(19, 31)
    }

    #[inline(always)]
    pub const fn fp(self) -> Register {
        self.choose(4, 29)
    }

    /// The link register. x86 has none, so this is a word that holds no register.
    #[inline(always)]
    pub const fn lr(self) -> Register {
        self.choose(15, 30)
    }
}

/// Values of [`Registers::origin`].
pub mod origin {
    /// The thread was interrupted here, so every register is live.
    pub const INTERRUPT: u64 = 0;
    /// A rule from a table led here.
    pub const TABLE: u64 = 1;
    /// A guess led here.
    pub const GUESS: u64 = 2;
}

/// The registers that a walk tracks.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers {
    pub pc: u64,
    pub sp: u64,
    pub fp: u64,
    /// The link register of arm64.
    pub lr: u64,
    pub origin: u64,
}

impl Registers {
    /// An address inside the instruction being run. A return address is just past it, perhaps in another function.
    #[inline(always)]
    pub const fn instruction(&self) -> u64 {
        self.pc.wrapping_sub((self.origin + 1) >> 1)
    }
}

/// Where a step ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub enum Step {
    Caller,
    Root,
    Lost,
    /// No call has left this return address. A library for fibers may have planted it, or the last step went wrong.
    Planted,
}

/// arm64 may sign a return address in its upper bits.
#[inline(always)]
pub const fn unsigned(arch: Arch, address: u64) -> u64 {
    if matches!(arch, Arch::Arm64) { address & ((1 << 48) - 1) } else { address }
}

/// The four bytes at `address`, through a `read` that gives aligned words.
#[inline(always)]
fn half_word(address: u64, read: impl FnOnce(u64) -> Option<u64>) -> Option<u64> {
    Some(read(address & !7)? >> ((address & 4) * 8) & 0xffff_ffff)
}

/// Moves the `registers` of a 32-bit x86 program to the caller's frame, by its frame pointer.
#[inline(always)]
pub fn guess_32_bit(registers: &mut Registers, mut read: impl FnMut(u64) -> Option<u64>) -> Step {
    let record = registers.fp;
    if record < registers.sp {
        return if record == 0 && registers.origin == origin::GUESS { Step::Root } else { Step::Lost };
    }
    let Some(fp) = half_word(record, &mut read) else { return Step::Lost };
    let Some(pc) = half_word(record.wrapping_add(4), &mut read) else { return Step::Lost };
    (registers.pc, registers.sp, registers.fp, registers.origin) = (pc, record.wrapping_add(8), fp, origin::GUESS);
    Step::Caller
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_32_bit_chain_need_not_be_aligned_to_words() {
        let words = [0x100c << 32, 0x21, 0x31];
        let read = |address: u64| words.get((address as usize - 0x1000) / 8).copied();
        let mut at = Registers { pc: 0x10, sp: 0x1000, fp: 0x1004, ..Registers::default() };
        let steps = [(); 3].map(|()| (guess_32_bit(&mut at, read), at.pc));
        assert_eq!(steps, [(Step::Caller, 0x21), (Step::Caller, 0x31), (Step::Root, 0x31)]);
    }
}
