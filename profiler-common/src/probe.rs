//! The instructions at which a timed function begins and ends, and what it means when a thread reaches one.
//!
//! A function is timed by breakpoints alone. The kernel's return probe is never used: it replaces the return address
//! on the stack, which kills a program that throws an exception, switches coroutines or moves its stack.
//!
//! A breakpoint fires before its instruction runs. So where a function may leave by a conditional or an indirect jump,
//! [`Site::effect`] works out from the registers where that jump is about to go.

use crate::unwind::Arch;
pub use crate::unwind::Register;

/// Ranges of code that a function with an indirect jump may consist of: its body, and parts such as `.cold`.
pub const PARTS: usize = 4;

/// In place of a [`Register`]: zero.
pub const NO_REGISTER: Register = u8::MAX;

/// Values of [`Site::jump`].
pub mod jump {
    /// Control stays in the function.
    pub const NONE: u8 = 0;
    /// A return, or a jump to another function.
    pub const OUT: u8 = 1;
    /// A jump back to the first instruction, which begins no new call. Go does this after it has grown its stack.
    pub const TO_ENTRY: u8 = 2;
    /// A jump to [`super::Site::destination`], which is a tail call if that lies outside the function.
    pub const INDIRECT: u8 = 3;
}

/// When a jump is taken.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "userspace", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Condition {
    /// The bits of `register` that are tested. With none, the flags are.
    pub mask: u64,
    /// A truth table. Its index is [`flags_index`], or else 1 if any tested bit is set.
    pub taken: u32,
    pub register: Register,
    pub padding: [u8; 3],
}

impl Condition {
    pub const ALWAYS: Self = Self::on_flags(u32::MAX);

    pub const fn on_flags(taken: u32) -> Self {
        Self { mask: 0, taken, register: NO_REGISTER, padding: [0; 3] }
    }

    /// Taken if any bit of `mask` is set in `register`, or with `if_set` false, if none is.
    pub const fn on_bits(register: Register, mask: u64, if_set: bool) -> Self {
        Self { mask, taken: 1 << if_set as u32, register, padding: [0; 3] }
    }
}

/// The flags that jumps test, packed from the lowest bit up: CF, PF, ZF, SF and OF on x86; V, C, Z and N on arm64.
#[inline(always)]
pub const fn flags_index(arch: Arch, flags: u64) -> u32 {
    (match arch {
        Arch::X86_64 => flags & 1 | flags >> 1 & 2 | flags >> 4 & 12 | flags >> 7 & 16,
        Arch::Arm64 => flags >> 28 & 15,
    }) as u32
}

/// Where an indirect jump goes: to `base + index * scale + displacement`, or to the word stored there.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "userspace", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Operand {
    pub displacement: u64,
    pub base: Register,
    pub index: Register,
    pub scale: u8,
    /// 1 if the destination is the word at that address.
    pub in_memory: u8,
    pub padding: [u8; 4],
}

/// A range of a function's code, measured from a site, so that it holds wherever the file is mapped.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "userspace", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Part {
    /// Added to the site's address with wrapping, this gives the part's.
    pub start: u64,
    pub len: u64,
}

/// One probed instruction.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "userspace", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Site {
    pub source: u8,
    /// 1 if a call begins here. In a function of one instruction it also ends here.
    pub enters: u8,
    pub jump: u8,
    /// 1 in Go code, which runs on a stack that can move.
    pub on_goroutine: u8,
    /// 1 if the jump is known to lead to another function.
    pub is_tail_call: u8,
    /// At the entry of an allocator's function, a value of [`crate::sources::memory::call`].
    pub call: u8,
    pub padding: [u8; 2],
    pub condition: Condition,
    /// These two serve [`jump::INDIRECT`] alone.
    pub destination: Operand,
    pub parts: [Part; PARTS],
}

impl Site {
    /// A site at which nothing happens.
    pub const BLANK: Self = Self {
        source: 0,
        enters: 0,
        jump: jump::NONE,
        on_goroutine: 0,
        is_tail_call: 0,
        call: 0,
        padding: [0; 2],
        condition: Condition::ALWAYS,
        destination: Operand { displacement: 0, base: 0, index: 0, scale: 0, in_memory: 0, padding: [0; 4] },
        parts: [Part { start: 0, len: 0 }; PARTS],
    };

    /// What the instruction at `pc` is about to do: [`jump::NONE`], [`jump::OUT`] or [`jump::TO_ENTRY`].
    ///
    /// A jump whose destination cannot be `read` is taken to stay. If it did leave, its call is counted as unfinished.
    #[inline(always)]
    pub fn effect(
        &self,
        pc: u64,
        flags_index: u32,
        register: impl Fn(Register) -> u64,
        read: impl Fn(u64) -> Option<u64>,
    ) -> u8 {
        let value = |name| if name == NO_REGISTER { 0 } else { register(name) };
        let Condition { mask, taken, register: tested, .. } = self.condition;
        let case = if mask == 0 { flags_index } else { u32::from(value(tested) & mask != 0) };
        if taken >> (case & 31) & 1 == 0 {
            return jump::NONE;
        }
        if self.jump != jump::INDIRECT {
            return self.jump;
        }
        let Operand { displacement, base, index, scale, in_memory, .. } = self.destination;
        let address = value(base).wrapping_add(value(index).wrapping_mul(scale.into())).wrapping_add(displacement);
        let Some(destination) = (if in_memory == 0 { Some(address) } else { read(address) }) else { return jump::NONE };
        let distance = destination.wrapping_sub(pc);
        // A jump through a pointer to the function itself is a tail call like any other.
        let to_itself = distance == self.parts[0].start;
        let inside = self.parts.iter().any(|part| distance.wrapping_sub(part.start) < part.len);
        if inside && !to_itself { jump::NONE } else { jump::OUT }
    }
}

/// The key of a site in its map. A program knows which probe event ran it and at which address, but not where the file
/// is mapped. Only the place within a page is the same as in the file, so no two sites of one event may share that.
#[inline(always)]
pub const fn site_key(event: u64, address: u64) -> u64 {
    event << 12 | address & 0xfff
}

/// What tells one open call of a timed function from another.
#[repr(C)]
#[derive(Clone, Copy, Default)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct CallKey {
    /// The same for one process from one exec to the next.
    pub process: u64,
    /// The address of a goroutine's `g`, and the distance from the top of its stack. In other code, 0 and the stack
    /// pointer.
    pub stack: u64,
    pub depth: u64,
    pub source: u64,
}

/// An open call of a timed function.
#[repr(C)]
#[derive(Clone, Copy, Default)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Call {
    pub since: u64,
    /// Where it counts if it stays unfinished; 0 if it began on a CPU that is left out.
    pub cgroup: u64,
    pub pid: u32,
    /// 1 while it is jumping back to its first instruction.
    pub restarts: u32,
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_flag_has_its_own_bit() {
        assert_eq!([0, 2, 6, 7, 11].map(|bit| flags_index(Arch::X86_64, 1 << bit)), [1, 2, 4, 8, 16]);
        assert_eq!(flags_index(Arch::X86_64, !0x8c5), 0);
        assert_eq!([28, 29, 30, 31, 32].map(|bit| flags_index(Arch::Arm64, 1 << bit)), [1, 2, 4, 8, 0]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_tested_bit_decides(value: u64, bit in 0..64u32, if_set: bool) {
            let site = Site { jump: jump::OUT, condition: Condition::on_bits(3, 1 << bit, if_set), ..Site::BLANK };
            let leaves = site.effect(0, 0, |_| value, |_| None) == jump::OUT;
            prop_assert_eq!(leaves, (value >> bit & 1 == 1) == if_set);
        }

        #[test]
        fn an_indirect_jump_leaves_unless_it_lands_past_the_entry(pc: u64, distance in -64i64..64, in_memory: bool) {
            let destination = pc.wrapping_add_signed(distance);
            let operand = Operand { displacement: 16, base: 1, index: 2, scale: 8, in_memory: in_memory.into(), ..Operand::default() };
            let mut site = Site { jump: jump::INDIRECT, destination: operand, ..Site::BLANK };
            site.parts[..2].copy_from_slice(&[Part { start: 20u64.wrapping_neg(), len: 30 }, Part { start: 40, len: 4 }]);
            let base = if in_memory { 1000 } else { destination }.wrapping_sub(16 + 3 * 8);
            let effect = site.effect(pc, 0, |name| if name == 1 { base } else { 3 }, |at| (at == 1000).then_some(destination));
            prop_assert_eq!(effect == jump::NONE, (-19..10).contains(&distance) || (40..44).contains(&distance));
        }
    }
}
