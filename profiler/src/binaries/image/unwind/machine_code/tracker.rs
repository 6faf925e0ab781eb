//! Following the effects of instructions on a [`State`], through one block.

use profiler_common::unwind::{Arch, Register};

use super::instruction::Effect;
use super::state::{Address, FP, State, preserved};

pub struct Tracker {
    arch: Arch,
    pub state: State,
    /// Whether the state has changed since this was last cleared.
    pub has_changed: bool,
    /// It has seen a preserved register written before it was saved, which only hand-written code does.
    pub overwrites_register: bool,
    /// It has seen registers saved that had been saved already, which is how the next function would begin.
    pub saves_again: bool,
    /// The set of registers that hold a known number, and the numbers. Large frames on arm64 are made with one.
    has_constant: u32,
    constants: [i64; 32],
    /// The register that the stack pointer was last compared with.
    compared: Option<Register>,
    /// By register: its index among the preserved ones.
    indices: [Option<u8>; 32],
}

impl Tracker {
    pub fn new(arch: Arch) -> Self {
        let indices = std::array::from_fn(|register| {
            preserved(arch).iter().position(|&it| usize::from(it) == register).map(|index| index as u8)
        });
        let (state, constants) = Default::default();
        Self {
            arch,
            state,
            has_changed: false,
            overwrites_register: false,
            saves_again: false,
            has_constant: 0,
            constants,
            compared: None,
            indices,
        }
    }

    pub fn begin(&mut self, state: State) {
        (self.state, self.has_constant, self.compared) = (state, 0, None);
        (self.has_changed, self.overwrites_register, self.saves_again) = (false, false, false);
    }

    fn index(&self, register: Register) -> Option<usize> {
        self.indices[usize::from(register) % 32].map(usize::from)
    }

    fn constant(&self, register: Register) -> Option<i64> {
        (self.has_constant >> register & 1 != 0).then(|| self.constants[usize::from(register)])
    }

    fn slot(&self, base: Register, offset: i64) -> Option<Address> {
        self.state.pointer(self.arch, base)?.plus(offset)
    }

    pub fn apply(&mut self, effect: Effect) {
        if self.state.is_root() {
            return;
        }
        match effect {
            Effect::Add { to, from, amount } => {
                let is_link = amount == 0 && self.state.link_registers >> from & 1 != 0;
                self.write(to, self.slot(from, amount));
                self.set_link(to, is_link);
            }
            Effect::AddRegister { to, from, other, factor } => {
                self.write(to, self.constant(other).and_then(|amount| self.slot(from, amount.checked_mul(factor)?)));
            }
            // By the ABI, a new thread clears its frame pointer to end the chain.
            Effect::Constant { to, value: 0 } if to == self.arch.fp() && self.may_be_new_thread() => self.become_root(),
            Effect::Constant { to, value } => self.write_constant(to, Some(value)),
            Effect::Insert { to, value, shift } => {
                self.write_constant(
                    to,
                    self.constant(to).map(|old| old & !(0xffff << shift) | i64::from(value) << shift),
                );
            }
            Effect::Load { to, base, offset } => self.load(to, self.slot(base, offset)),
            Effect::Store { from, base, offset } => {
                self.slot(base, offset).into_iter().for_each(|it| self.store(from, it))
            }
            Effect::Compare(left, right) if left == self.arch.sp() => self.compared = Some(right),
            Effect::Compare(left, right) => self.compared = (right == self.arch.sp()).then_some(left),
            Effect::Clobber(register) => self.write(register, None),
        }
    }

    fn may_be_new_thread(&self) -> bool {
        self.state.is_after_system_call && self.state.saved[FP].is_none()
    }

    fn become_root(&mut self) {
        (self.state, self.has_changed) = (State::root(), true);
    }

    fn set_link(&mut self, register: Register, is_link: bool) {
        if is_link {
            self.state.link_registers |= 1 << register;
            self.has_changed = true;
        }
    }

    fn write_constant(&mut self, register: Register, value: Option<i64>) {
        self.write(register, None);
        self.has_constant |= u32::from(value.is_some()) << register;
        self.constants[usize::from(register)] = value.unwrap_or(0);
    }

    /// The register gets a new value, which may point into the stack.
    fn write(&mut self, register: Register, value: Option<Address>) {
        if register == self.arch.sp() {
            return self.move_stack(value);
        }
        let index = self.index(register);
        let state = &mut self.state;
        self.has_constant &= !(1 << register);
        self.has_changed |= state.link_registers >> register & 1 != 0;
        state.link_registers &= !(1 << register);
        if let Some(index) = index.filter(|index| state.intact >> index & 1 != 0) {
            self.overwrites_register |= state.saved[index].is_none();
            state.intact &= !(1 << index);
            self.has_changed = true;
        }
        if register == self.arch.fp() {
            self.has_changed |= std::mem::replace(&mut state.fp, value) != value;
            return;
        }
        let held = state.pointers.iter().position(|pointer| pointer.is_some_and(|(held, _)| held == register));
        if let Some(place) = held.or_else(|| value.and(state.pointers.iter().position(Option::is_none))) {
            state.pointers[place] = value.map(|address| (register, address));
            self.has_changed |= !state.knows_stack_pointer();
        }
    }

    fn move_stack(&mut self, new: Option<Address>) {
        self.has_changed = true;
        let state = &mut self.state;
        let old = std::mem::replace(&mut state.sp, new);
        let Some(new) = new else {
            // The frame pointer keeps an earlier realigned part within reach, so that stays the one to measure from.
            if state.fp.is_none_or(Address::is_from_cfa) {
                self.forget_realigned();
                self.state.sp = Some(Address::REALIGNED);
            }
            return;
        };
        // A slot that was already below the stack pointer is in the red zone, and stays.
        let is_freed =
            |slot: &mut Address| new.above(*slot) > Some(0) && old.and_then(|old| old.above(*slot)) <= Some(0);
        state.link_slot.take_if(is_freed);
        state.saved.iter_mut().for_each(|slot| _ = slot.take_if(is_freed));
        if new.is_from_cfa() && !old.is_some_and(Address::is_from_cfa) {
            self.forget_realigned();
        }
        // A new thread takes its arguments off a stack that its parent never had.
        if new.above(Address::CFA) > Some(0) && self.state.is_after_system_call {
            self.become_root();
        }
    }

    fn forget_realigned(&mut self) {
        let state = &mut self.state;
        state.spill = None;
        state.pointers.iter_mut().for_each(|pointer| _ = pointer.take_if(|(_, address)| !address.is_from_cfa()));
        let slots = state.saved.iter_mut().chain([&mut state.link_slot, &mut state.fp]);
        slots.for_each(|slot| _ = slot.take_if(|address| !address.is_from_cfa()));
    }

    fn load(&mut self, to: Register, slot: Option<Address>) {
        let State { spill, link_slot, saved, .. } = self.state;
        self.write(to, spill.filter(|&(place, _)| Some(place) == slot).map(|(_, value)| value));
        self.set_link(to, slot.is_some() && slot == link_slot && to != self.arch.sp());
        if let Some(index) = self.index(to).filter(|&index| slot.is_some() && slot == saved[index]) {
            self.state.intact |= 1 << index;
        }
    }

    fn store(&mut self, from: Register, slot: Address) {
        let (index, value) = (self.index(from), self.state.pointer(self.arch, from));
        let is_link = self.state.link_registers >> from & 1 != 0;
        self.saves_again |=
            from == self.arch.lr() && !is_link || from == self.arch.fp() && self.state.has_frame_record();
        let state = &mut self.state;
        self.has_changed |= state.spill.take_if(|(place, _)| *place == slot).is_some();
        if is_link && state.link_slot.is_none() {
            state.link_slot = Some(slot);
        } else if let Some(index) =
            index.filter(|&index| state.intact >> index & 1 != 0 && state.saved[index].is_none())
        {
            state.saved[index] = Some(slot);
            // Where the others are overwritten matters little, and tracking that would take more passes over each loop.
            state.intact &= !(u16::from(index != FP) << index);
        } else if let Some(value) =
            value.filter(|value| value.is_from_cfa() && !slot.is_from_cfa() && state.spill.is_none())
        {
            state.spill = Some((slot, value));
        } else {
            return;
        }
        self.has_changed = true;
    }

    /// Whether compiled code could make a call now: with the stack aligned on x86, and its return address safe on arm64.
    pub fn may_call(&self) -> bool {
        match self.arch {
            Arch::X86_64 => self.state.sp.is_none_or(|sp| !sp.is_from_cfa() || sp.offset() % 16 == 0),
            Arch::Arm64 => self.state.link_slot.is_some() || self.state.link_registers & !(1 << self.arch.lr()) != 0,
        }
    }

    /// Moves on to where a call returns. Hand-written code may keep its frame or its return address in any register, if it
    /// knows that the callee leaves that alone.
    pub fn return_from_call(&mut self) {
        if self.state.is_anchored_in_frame() {
            let is_preserved = |register: Register| self.indices[usize::from(register)].is_some();
            self.state.pointers =
                self.state.pointers.map(|pointer| pointer.filter(|&(register, _)| is_preserved(register)));
        }
        let state = &mut self.state;
        state.link_registers &= if state.link_slot.is_some() { 0 } else { !(1 << self.arch.lr()) };
        state.is_after_system_call = false;
    }

    /// Where the stack pointer is if the last comparison has found its operands equal. This is how a loop that probes a large
    /// frame ends.
    fn stack_limit(&self, are_equal: bool) -> Option<Address> {
        self.state.pointer(self.arch, self.compared.filter(|_| are_equal)?)
    }

    pub fn branch_not_taken(&mut self, are_equal: bool) {
        if let Some(limit) = self.stack_limit(are_equal) {
            (self.state.sp, self.has_changed) = (Some(limit), true);
        }
        self.compared = None;
    }

    /// The state that a jump passes on.
    pub fn at_jump(&self, are_equal: bool) -> State {
        let mut state = self.state;
        state.sp = self.stack_limit(are_equal).or(state.sp);
        // Dropping the pointers to local variables lets more states be equal. They never lead back to the frame, except that
        // GCC may use one to take a call's arguments off the stack.
        if let Some(sp) = state.sp.filter(|sp| sp.is_from_cfa()) {
            let slots = state.saved.iter().chain([&state.link_slot]).flatten();
            let locals = sp.offset()..slots.map(|slot| slot.offset()).min().unwrap_or(0);
            let is_kept = |&(register, address): &(Register, Address)| {
                !locals.contains(&address.offset())
                    || address.offset() - sp.offset() <= 128 && self.index(register).is_some()
            };
            state.pointers = state.pointers.map(|pointer| pointer.filter(is_kept));
        }
        state
    }
}
