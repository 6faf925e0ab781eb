//! Following control from a block whose state is known or assumed, and taking back what turns out to be impossible.
//!
//! Jumps are certain, but a call may never return, and the bytes after it are then another function. So the code is taken in
//! *fragments*, each of which is all that jumps reach from one return address. A fragment that contradicts itself or what is
//! known is dropped whole.

use foldhash::fast::RandomState;
use indexmap::IndexSet;
use profiler_common::unwind::Arch;

use super::blocks::{Block, Blocks, UNREACHED, flag};
use super::instruction::{Callee, Decoder, Effect, Flow};
use super::state::{Address, FP, State};
use super::tracker::Tracker;

const MOST_STATES: usize = 1 << 20;
const LONGEST_OUTLINED: usize = 12;
/// Changes to blocks in one search.
const MOST_CHANGES: usize = 1 << 20;

/// What speaks for and against the state that a search began with.
#[derive(Clone, Copy, Default)]
pub struct Evidence {
    /// It has led to a return with nothing on the stack, or to known code in the state that this has.
    pub is_confirmed: bool,
    /// It has led to a call with the stack as that should be, or to an indirect jump with a frame.
    pub uses_frame: bool,
    /// It has led to what compiled code does not do.
    pub is_odd: bool,
    /// The code after some call was dropped. Either that call never returns, or the state is wrong.
    pub has_dead_end: bool,
    /// It has led out of the function with a preserved register that was not restored.
    pub loses_register: bool,
    pub traps: bool,
}

/// The code after a call.
struct Continuation {
    block: usize,
    is_after_proper_call: bool,
}

pub struct Search<'a, D> {
    pub blocks: Blocks<'a>,
    pub states: IndexSet<State, RandomState>,
    pub decoder: D,
    pub tracker: Tracker,
    /// Instructions that may still be followed.
    pub budget: u64,
    /// The state in which the last contradiction was met, and the one that is known there.
    pub clash: Option<(State, State)>,
    evidence: Evidence,
    /// The fragment seems to have run on into another function.
    has_strayed: bool,
    may_be_odd: bool,
    /// Blocks as they were before the search changed them.
    undo: Vec<(usize, Block)>,
    pending: Vec<usize>,
    /// Those that a jump leads to as well are in the second list, and wait for that jump to be found.
    continuations: [Vec<Continuation>; 2],
}

impl<'a, D: Decoder<'a>> Search<'a, D> {
    pub fn new(blocks: Blocks<'a>, decoder: D, budget: u64) -> Self {
        let (states, clash, evidence, has_strayed, may_be_odd, undo, pending, continuations) = Default::default();
        let tracker = Tracker::new(D::ARCH);
        Self {
            blocks,
            states,
            decoder,
            tracker,
            budget,
            clash,
            evidence,
            has_strayed,
            may_be_odd,
            undo,
            pending,
            continuations,
        }
    }

    pub fn state(&self, number: u32) -> Option<State> {
        self.states.get_index(number as usize).copied()
    }

    /// Follows all that `block` leads to if it has `state`, and keeps the outcome if `accept` says so.
    /// Most wrong guesses soon lead to something odd. Unless the code `may_be_odd`, the search ends there.
    pub fn attempt(
        &mut self,
        block: usize,
        state: State,
        may_be_odd: bool,
        accept: impl FnOnce(Evidence) -> bool,
    ) -> Option<Evidence> {
        (self.evidence, self.clash, self.may_be_odd) = (Evidence::default(), None, may_be_odd);
        let is_possible = self.fragment(block, state, false);
        while let Some(next) = self.continuations.iter_mut().find_map(Vec::pop) {
            let state = self.state(self.blocks.all[next.block].before).unwrap_or_default();
            self.evidence.has_dead_end |= !self.fragment(next.block, state, next.is_after_proper_call);
        }
        if is_possible && accept(self.evidence) {
            self.undo.drain(..).for_each(|(index, _)| self.blocks.all[index].flags &= !flag::TENTATIVE);
        }
        self.take_back(0);
        is_possible.then_some(self.evidence)
    }

    fn take_back(&mut self, kept: usize) {
        self.undo.drain(kept..).rev().for_each(|(index, block)| self.blocks.all[index] = block);
    }

    fn change(&mut self, index: usize) -> &mut Block {
        self.undo.push((index, self.blocks.all[index]));
        &mut self.blocks.all[index]
    }

    /// Says whether the fragment was kept. If it `is_strict`, one that seems to have strayed is not.
    fn fragment(&mut self, first: usize, state: State, is_strict: bool) -> bool {
        let (undo, lens, before) = (self.undo.len(), self.continuations.each_ref().map(Vec::len), self.evidence);
        self.has_strayed = false;
        let mut outcome = self.arrive(first, state, UNREACHED);
        while let Some(block) = outcome.and_then(|()| self.pending.pop()) {
            outcome = self.follow(block).filter(|()| self.may_be_odd || !self.has_strayed && !self.evidence.is_odd);
        }
        if outcome.is_some() && !(is_strict && self.has_strayed) {
            self.evidence.is_odd |= self.has_strayed;
            return true;
        }
        self.take_back(undo);
        self.pending.clear();
        self.continuations.iter_mut().zip(lens).for_each(|(list, len)| list.truncate(len));
        self.evidence = before;
        false
    }

    /// The number of `state`, which is `likely` to be this one.
    fn number(&mut self, state: State, likely: u32) -> Option<u32> {
        if self.states.get_index(likely as usize) == Some(&state) {
            return Some(likely);
        }
        (self.states.len() < MOST_STATES).then(|| self.states.insert_full(state).0 as u32)
    }

    /// Control gets to a block in `state`. This and the functions below give `None` for a contradiction.
    fn arrive(&mut self, index: usize, state: State, likely: u32) -> Option<()> {
        let block = self.blocks.all[index];
        let state = match self.state(block.state) {
            None => state,
            Some(known) if !known.is_usable() || !state.is_usable() => return Some(()),
            Some(known) => {
                let joined = if known == state { Some(known) } else { known.join(&state) };
                self.clash = self.clash.or(joined.is_none().then_some((state, known)));
                self.evidence.is_confirmed |= !block.is(flag::TENTATIVE) && joined?.sp == known.sp;
                self.evidence.loses_register |= !block.is(flag::TENTATIVE) && joined?.kept() != known.kept();
                if joined? == known {
                    return Some(());
                }
                joined?
            }
        };
        let number = self.number(state, likely)?;
        let changed = self.change(index);
        changed.flags |= if block.state == UNREACHED { flag::TENTATIVE } else { 0 };
        changed.state = number;
        self.pending.push(index);
        Some(())
    }

    /// Control goes on to a block, or with `None` to code that is not ours to follow.
    fn go_to(&mut self, target: Option<usize>, are_equal: bool, likely: u32) -> Option<()> {
        let state = self.tracker.at_jump(are_equal);
        match target.filter(|&target| !self.blocks.all[target].is(flag::ENTRY | flag::OUTSIDE | flag::SIGNAL_RETURN)) {
            Some(target) => self.arrive(target, state, likely),
            None if state.is_frameless(D::ARCH) => self.leave(true),
            // Hand-written code may do this, to pass on arguments or to reach a function that never returns.
            None => {
                self.has_strayed |= state.knows_stack_pointer();
                Some(())
            }
        }
    }

    /// Control leaves the function.
    fn leave(&mut self, is_frameless: bool) -> Option<()> {
        self.evidence.is_confirmed |= is_frameless;
        self.evidence.loses_register |= is_frameless && self.tracker.state.intact != State::entry(D::ARCH).intact;
        (is_frameless || !self.tracker.state.knows_stack_pointer()).then_some(())
    }

    fn follow(&mut self, index: usize) -> Option<()> {
        (self.undo.len() < MOST_CHANGES).then_some(())?;
        let number = self.blocks.all[index].state;
        self.tracker.begin(self.state(number)?);
        let (mut address, mut next) = (self.blocks.address(index), index + 1);
        self.decoder.seek(self.blocks.code(index), address);
        loop {
            self.budget = self.budget.checked_sub(1)?;
            let instruction = self.decoder.decode()?;
            self.decoder.effects(|effect| self.tracker.apply(effect));
            // A jump may lead into the middle of an instruction, as past a `lock` prefix.
            address += instruction.len;
            next += self.blocks.all[next..]
                .iter()
                .zip(next..)
                .take_while(|&(_, it)| self.blocks.address(it) < address)
                .count();
            let is_last = self.blocks.all.get(next).map(|_| self.blocks.address(next) == address)?;
            let state = &self.tracker.state;
            if state.sp.and_then(|sp| sp.above(Address::CFA)) > Some(0) {
                return None;
            }
            self.evidence.is_odd |= self.tracker.overwrites_register;
            self.has_strayed |= self.tracker.saves_again;
            self.blocks.all[index].flags |= if self.tracker.has_changed { flag::CHANGES } else { 0 };
            match instruction.flow {
                Flow::Next | Flow::Nop if !is_last => {}
                Flow::Next | Flow::Nop => return self.go_to(Some(next), false, number),
                Flow::Filler | Flow::Trap => {
                    self.evidence.traps = true;
                    return Some(());
                }
                Flow::Jump(target) => return self.go_to(self.blocks.find(target), false, number),
                Flow::Branch(target, if_equal) => {
                    self.go_to(self.blocks.find(target), if_equal == Some(true), number)?;
                    self.tracker.branch_not_taken(if_equal == Some(false));
                    if is_last {
                        return self.go_to(Some(next), false, number);
                    }
                }
                Flow::Return(_) if state.is_root() => return None,
                Flow::Return(register) => {
                    let has_link = D::ARCH == Arch::X86_64 || state.link_registers >> register & 1 != 0;
                    let entry = State::entry(D::ARCH);
                    return self.leave(has_link && (state.sp, state.link_slot) == (entry.sp, entry.link_slot));
                }
                Flow::IndirectJump => {
                    (state.is_usable() || !state.knows_stack_pointer()).then_some(())?;
                    self.evidence.uses_frame |=
                        state.sp.zip(State::entry(D::ARCH).sp).and_then(|(sp, entry)| entry.above(sp)) > Some(0);
                    return self.precede(next, is_last, number);
                }
                Flow::Call(_) | Flow::SystemCall => return self.call(instruction.flow, next, is_last, number),
            }
        }
    }

    /// Notes the current state as the one before the block `next`, if that `is_adjacent`.
    fn precede(&mut self, next: usize, is_adjacent: bool, likely: u32) -> Option<()> {
        if is_adjacent {
            self.change(next).before = self.number(self.tracker.at_jump(false), likely)?;
        }
        Some(())
    }

    /// To save space, LLVM moves a part of the prologue that several functions share into a function of its own. That works on
    /// its caller's frame, and sets the frame pointer.
    fn follow_outlined_prologue(&mut self, callee: u64) -> Option<()> {
        let state = self.tracker.state;
        (D::ARCH == Arch::Arm64 && state.saved[FP].is_some() && state.intact >> FP & 1 != 0).then_some(())?;
        self.decoder.seek(self.blocks.code(self.blocks.find(callee)?), callee);
        let mut effects = Vec::new();
        for _ in 0..LONGEST_OUTLINED {
            match self.decoder.decode()?.flow {
                Flow::Next => self.decoder.effects(|effect| effects.push(effect)),
                Flow::Return(_)
                    if effects.iter().any(|it| matches!(it, Effect::Add { to, .. } if *to == D::ARCH.fp())) =>
                {
                    effects.into_iter().for_each(|effect| self.tracker.apply(effect));
                    return Some(());
                }
                _ => break,
            }
        }
        None
    }

    fn call(&mut self, flow: Flow, next: usize, is_adjacent: bool, likely: u32) -> Option<()> {
        let is_call = flow != Flow::SystemCall && !self.tracker.state.is_root();
        let is_after_proper_call = is_call && self.tracker.may_call();
        self.evidence.uses_frame |= is_after_proper_call;
        // Some compilers never align the stack. With a frame record, the next function would show by its prologue.
        self.has_strayed |= is_call && !is_after_proper_call && !self.tracker.state.has_frame_record();
        if is_call {
            if let Flow::Call(Callee::At(callee)) = flow {
                self.follow_outlined_prologue(callee);
            }
            self.tracker.return_from_call();
        } else {
            self.tracker.state.is_after_system_call = true;
        }
        self.precede(next, is_adjacent, likely)?;
        // If the call does return, a guess will find that out.
        let (after, beyond) = (self.blocks.all[next], self.blocks.all[self.blocks.skip_padding(next)]);
        let is_doubtful = after.is(flag::AFTER_NORETURN) && !after.is(flag::TRAP)
            || beyond.is(flag::ENTRY | flag::OUTSIDE | flag::SIGNAL_RETURN)
            || beyond.is(flag::FAR_TARGET) && beyond.state == UNREACHED
            || after.is(flag::PADDING) && !beyond.is(flag::TARGET);
        if is_adjacent && !is_doubtful {
            self.continuations[usize::from(beyond.is(flag::TARGET))]
                .push(Continuation { block: next, is_after_proper_call });
        }
        Some(())
    }
}
