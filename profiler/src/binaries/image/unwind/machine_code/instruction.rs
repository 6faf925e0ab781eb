//! What the analysis needs to know of an instruction, on any architecture.

use profiler_common::unwind::{Arch, Register};

/// Where control goes after an instruction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flow {
    Next,
    Nop,
    /// Bytes that only fill a gap, and would fault.
    Filler,
    /// Nowhere: it always faults.
    Trap,
    Call(Callee),
    SystemCall,
    /// On arm64, through this register.
    Return(Register),
    Jump(u64),
    /// To the target or the next instruction. If it tests for equality, it says whether it jumps for equal operands.
    Branch(u64, Option<bool>),
    /// To a case of a `switch`, or to another function.
    IndirectJump,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Callee {
    At(u64),
    /// The function whose address is stored here.
    Through(u64),
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Instruction {
    pub len: u64,
    pub flow: Flow,
    /// The address at a fixed distance from itself that it puts in a register, or from which it loads one.
    pub takes_address: Option<u64>,
}

/// What an instruction does to a whole general register. A call and a return have none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    Add {
        to: Register,
        from: Register,
        amount: i64,
    },
    /// `to` becomes `from` plus `factor` times `other`.
    AddRegister {
        to: Register,
        from: Register,
        other: Register,
        factor: i64,
    },
    Constant {
        to: Register,
        value: i64,
    },
    /// It sets 16 bits of the register, from bit `shift` on.
    Insert {
        to: Register,
        value: u16,
        shift: u8,
    },
    Load {
        to: Register,
        base: Register,
        offset: i64,
    },
    Store {
        from: Register,
        base: Register,
        offset: i64,
    },
    Compare(Register, Register),
    /// It is written in some other way.
    Clobber(Register),
}

/// Decodes one instruction after another.
pub trait Decoder<'a>: Default {
    const ARCH: Arch;

    /// Goes to the start of `code`, which is at `address`.
    fn seek(&mut self, code: &'a [u8], address: u64);

    /// `None` if the next bytes are no instruction. The decoder then has to seek.
    fn decode(&mut self) -> Option<Instruction>;

    /// Those of the instruction that was last decoded, in their order.
    fn effects(&mut self, apply: impl FnMut(Effect));
}
