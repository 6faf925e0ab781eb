//! What is known about a function's frame at one instruction.

use std::num::NonZeroI32;

use profiler_common::unwind::program::{CFA, RETURN};
use profiler_common::unwind::{Arch, Register, origin};

use crate::binaries::image::unwind::recipe::Recipe;

/// A place on the stack. It is measured from the CFA, or else from where the stack pointer was just after it last moved by an
/// unknown amount, as when it was realigned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address(NonZeroI32);

impl Address {
    /// The two lowest bits say what it is measured from.
    pub const CFA: Self = Self(NonZeroI32::new(1).unwrap());
    pub const REALIGNED: Self = Self(NonZeroI32::new(2).unwrap());

    pub fn plus(self, amount: i64) -> Option<Self> {
        Some(Self(NonZeroI32::new(self.0.get().checked_add(amount.checked_mul(4)?.try_into().ok()?)?)?))
    }

    pub fn offset(self) -> i64 {
        (self.0.get() >> 2).into()
    }

    pub fn is_from_cfa(self) -> bool {
        self.0.get() & 3 == 1
    }

    /// How far it lies above `other`, if both are measured from the same place.
    pub fn above(self, other: Self) -> Option<i64> {
        (self.is_from_cfa() == other.is_from_cfa()).then(|| self.offset() - other.offset())
    }
}

/// The registers that a function must give back unchanged, the frame pointer first.
pub fn preserved(arch: Arch) -> &'static [Register] {
    match arch {
        Arch::X86_64 => &[4, 5, 3, 2, 1, 0],
        Arch::Arm64 => &[29, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28],
    }
}

/// The frame pointer's index among the [`preserved`] registers.
pub const FP: usize = 0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct State {
    /// Where registers point, if that is into the stack.
    pub sp: Option<Address>,
    pub fp: Option<Address>,
    pub pointers: [Option<(Register, Address)>; 3],
    /// A slot of a realigned frame, and the address measured from the CFA that is stored in it.
    pub spill: Option<(Address, Address)>,
    /// Where the return address is: in a slot, and in a set of registers.
    pub link_slot: Option<Address>,
    pub link_registers: u32,
    /// By index among the [`preserved`] registers: where the caller's value is saved, and whether it is still in place.
    pub saved: [Option<Address>; 11],
    pub intact: u16,
    /// The last call was a system call, which may have started a thread.
    pub is_after_system_call: bool,
    pub has_no_caller: bool,
}

/// How the CFA is found.
#[derive(Clone, Copy)]
enum Anchor {
    /// A register points to this address.
    Register(Register, Address),
    /// A slot holds this address.
    Slot(Address, Address),
}

impl State {
    /// At a function's first instruction.
    pub fn entry(arch: Arch) -> Self {
        let fresh = Self { intact: (1 << preserved(arch).len()) - 1, ..Self::default() };
        match arch {
            Arch::X86_64 => Self { sp: Address::CFA.plus(-8), link_slot: Address::CFA.plus(-8), ..fresh },
            Arch::Arm64 => Self { sp: Some(Address::CFA), link_registers: 1 << arch.lr(), ..fresh },
        }
    }

    pub fn root() -> Self {
        Self { has_no_caller: true, ..Self::default() }
    }

    pub fn is_root(&self) -> bool {
        self.has_no_caller
    }

    pub fn knows_stack_pointer(&self) -> bool {
        self.sp.is_some_and(Address::is_from_cfa)
    }

    /// Whether the caller can be found.
    pub fn is_usable(&self) -> bool {
        // Either architecture will do, since only the numbers of the registers differ.
        self.anchor(Arch::X86_64).is_some() && (self.link_slot.is_some() || self.link_registers != 0)
    }

    /// Whether the function has nothing on the stack, so that it may return or jump to another.
    pub fn is_frameless(&self, arch: Arch) -> bool {
        let entry = Self::entry(arch);
        self.sp == entry.sp
            && self.link_slot == entry.link_slot
            && self.link_registers & entry.link_registers == entry.link_registers
    }

    /// The set of preserved registers whose value for the caller is known to be somewhere.
    pub fn kept(&self) -> u16 {
        (0..self.saved.len()).fold(self.intact, |set, index| set | u16::from(self.saved[index].is_some()) << index)
    }

    pub fn pointer(&self, arch: Arch, register: Register) -> Option<Address> {
        match register {
            _ if register == arch.sp() => self.sp,
            _ if register == arch.fp() => self.fp,
            _ => self.pointers.iter().flatten().find(|(held, _)| *held == register).map(|&(_, address)| address),
        }
    }

    /// Whether the frame pointer points at the caller's, as in a chain.
    pub fn has_frame_record(&self) -> bool {
        self.fp.is_some() && self.fp == self.saved[FP]
    }

    /// Whether the CFA can be found without [`Self::pointers`].
    pub fn is_anchored_in_frame(&self) -> bool {
        Self { pointers: [None; 3], ..*self }.anchor(Arch::X86_64).is_some()
    }

    /// The way that depends on least. A frame record holds even if a callee takes its arguments off the stack.
    fn anchor(&self, arch: Arch) -> Option<Anchor> {
        let direct = |register, address: Option<Address>| {
            Some(Anchor::Register(register, address.filter(|it| it.is_from_cfa())?))
        };
        let spilled = || {
            let (slot, value) = self.spill?;
            self.reach(arch, slot).map(|_| Anchor::Slot(slot, value))
        };
        direct(arch.fp(), self.fp.filter(|_| self.has_frame_record()))
            .or_else(|| direct(arch.sp(), self.sp))
            .or_else(|| direct(arch.fp(), self.fp))
            .or_else(spilled)
            .or_else(|| self.pointers.iter().flatten().find_map(|&(register, address)| direct(register, Some(address))))
    }

    /// A register and an offset that lead to `slot`, once the CFA is known.
    fn reach(&self, arch: Arch, slot: Address) -> Option<(Register, i64)> {
        let bases = [(CFA, Some(Address::CFA)), (arch.fp(), self.fp), (arch.sp(), self.sp)];
        bases.into_iter().find_map(|(register, address)| Some((register, slot.above(address?)?)))
    }

    /// Adds the program that leaves this frame, and gives the caller's origin.
    pub fn write(&self, recipe: &mut Recipe) -> Option<u64> {
        let arch = recipe.arch;
        let load = |recipe: &mut Recipe, target, slot| {
            let (base, offset) = self.reach(arch, slot)?;
            recipe.load(target, base, offset)
        };
        match self.anchor(arch)? {
            Anchor::Register(register, address) => recipe.add(CFA, register, -address.offset())?,
            Anchor::Slot(slot, address) => {
                load(recipe, CFA, slot).and_then(|()| recipe.add(CFA, CFA, -address.offset()))?
            }
        }
        match self.link_slot {
            Some(slot) => load(recipe, RETURN, slot)?,
            // A call overwrites the link register, which is the highest.
            None if self.link_registers != 0 => {
                recipe.add(RETURN, self.link_registers.trailing_zeros() as Register, 0)?
            }
            None => return None,
        }
        for (&register, slot) in preserved(arch).iter().zip(self.saved).skip(FP + 1) {
            recipe.optionally(|recipe| load(recipe, register, slot?));
        }
        self.saved[FP].map_or(Some(()), |slot| load(recipe, arch.fp(), slot))?;
        Some(origin::TABLE)
    }

    /// What holds on both of two ways to an instruction. `None` if they contradict each other.
    pub fn join(&self, other: &Self) -> Option<Self> {
        fn common<T: PartialEq>(ours: Option<T>, theirs: Option<T>) -> Option<T> {
            if ours == theirs { ours } else { None }
        }
        let joined = Self {
            sp: common(self.sp, other.sp),
            fp: common(self.fp, other.fp),
            pointers: self.pointers.map(|pointer| pointer.filter(|_| other.pointers.contains(&pointer))),
            spill: common(self.spill, other.spill),
            link_slot: common(self.link_slot, other.link_slot),
            link_registers: self.link_registers & other.link_registers,
            saved: std::array::from_fn(|index| common(self.saved[index], other.saved[index])),
            intact: self.intact & other.intact,
            is_after_system_call: self.is_after_system_call && other.is_after_system_call,
            has_no_caller: false,
        };
        let has_fp = |state: &Self| state.kept() >> FP & 1 != 0;
        (joined.is_usable() && (has_fp(&joined) || !has_fp(self) || !has_fp(other))).then_some(joined)
    }
}
