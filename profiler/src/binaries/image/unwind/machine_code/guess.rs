//! Finding the state of code that no known jump or call leads to.
//!
//! It is a function that is only called through pointers, a case of a `switch`, or a landing pad for exceptions. The first has
//! nothing on the stack, and the others have the frame of the function around them. Each possibility is tried, and the code
//! itself rules out the wrong ones.

use indexmap::IndexSet;
use profiler_common::unwind::Arch;

use super::blocks::{Block, UNREACHED, flag};
use super::instruction::Decoder;
use super::search::{Evidence, Search};
use super::state::State;

/// Guesses that fail may follow one instruction for this many bytes of code that a round has passed, and save up this many.
/// In code that keeps to no convention, such as V8's own, they would else try each function from every one of its blocks.
const BYTES_PER_WASTED_STEP: i64 = 8;
const MOST_SAVED_STEPS: i64 = 100_000;

#[derive(Clone, Copy, PartialEq)]
enum Round {
    /// Code that no jump leads to, and functions that are only jumped to.
    Orphans,
    /// What jumps lead to, if the code confirms its state.
    Confirmed,
    Last,
}

/// What the code so far says about the function that a block lies in.
#[derive(Clone, Copy, Default)]
struct Surroundings {
    /// The function's frame at its calls and indirect jumps.
    body: Option<State>,
    /// The state at its last indirect jump.
    switch: Option<State>,
    /// The cold parts of many functions lie side by side here, so a neighbour says little.
    is_among_cold_parts: bool,
}

impl Surroundings {
    fn pass<'a, D: Decoder<'a>>(&mut self, search: &Search<'a, D>, block: Block) {
        if let Some(before) = search.state(block.before).filter(State::is_usable) {
            if block.is(flag::AFTER_INDIRECT_JUMP) {
                self.switch = Some(before);
            }
            // A deeper stack in the same frame has the arguments of one call on it.
            let is_deeper = |body: State| {
                body.saved == before.saved && body.sp.zip(before.sp).and_then(|(a, b)| a.above(b)) > Some(0)
            };
            if !before.is_frameless(D::ARCH) && !self.body.is_some_and(is_deeper) {
                self.body = Some(State { pointers: [None; 3], ..before });
            }
        }
        // Traps fill only the gaps between functions.
        if block.is(flag::ENTRY | flag::GUESSED_ENTRY | flag::OUTSIDE)
            || block.is(flag::PADDING) && block.is(flag::TRAP)
        {
            *self = Self::default();
        } else if block.is(flag::FAR_TARGET) && block.is(flag::DETACHED | flag::AFTER_NORETURN) {
            let is_foreign = |own: State| self.body.is_none_or(|body| (own.sp, own.saved) != (body.sp, body.saved));
            self.is_among_cold_parts |=
                search.state(block.state).is_none_or(|own| !own.is_frameless(D::ARCH) && is_foreign(own));
        }
    }
}

impl<'a, D: Decoder<'a>> Search<'a, D> {
    /// What a jump leads to comes late, since the code that has the jump will tell more than any guess.
    pub fn guess_the_rest(&mut self) {
        // In bytes of code.
        let most_credit = MOST_SAVED_STEPS * BYTES_PER_WASTED_STEP;
        let mut credit = most_credit;
        for round in [Round::Orphans, Round::Confirmed, Round::Last] {
            let mut around = Surroundings::default();
            for index in 0..self.blocks.all.len() {
                let block = self.blocks.all[index];
                around.pass(self, block);
                if block.is(flag::OUTSIDE) {
                    continue;
                }
                credit = most_credit.min(credit + (self.blocks.address(index + 1) - self.blocks.address(index)) as i64);
                if credit < 0 || block.state != UNREACHED || block.is(flag::PADDING | flag::SIGNAL_RETURN) {
                    continue;
                }
                let budget = self.budget;
                let is_start = block.is(flag::DETACHED | flag::AFTER_NORETURN) || block.before != UNREACHED;
                if round == Round::Orphans && is_start && block.is(flag::FAR_TARGET) {
                    self.attempt(index, State::entry(D::ARCH), false, |it| {
                        it.is_confirmed && !it.is_odd && !it.loses_register
                    });
                    self.note_entry(index, &around);
                } else if round == Round::Last || is_start && (round == Round::Confirmed) == block.is(flag::FAR_TARGET)
                {
                    self.guess(index, &around, is_start && (round == Round::Last || !block.is(flag::TARGET)));
                }
                if self.is_reached(index) {
                    around.pass(self, Block { before: UNREACHED, ..self.blocks.all[index] });
                } else {
                    credit -= (budget - self.budget) as i64 * BYTES_PER_WASTED_STEP;
                }
            }
        }
    }

    fn is_reached(&self, index: usize) -> bool {
        self.blocks.all[index].state != UNREACHED
    }

    /// A state that the code does not confirm is taken only if it `may_assume` one, and just one fits.
    fn guess(&mut self, index: usize, around: &Surroundings, may_assume: bool) {
        let (entry, block) = (State::entry(D::ARCH), self.blocks.all[index]);
        let is_after_padding = index > 0 && self.blocks.all[index - 1].is(flag::PADDING);
        let first = index - usize::from(is_after_padding);
        let after_call =
            self.state(self.blocks.all[first].before).filter(|_| self.blocks.all[first].is(flag::AFTER_CALL));
        let returned = after_call.filter(|_| !self.blocks.all[first].is(flag::AFTER_NORETURN));

        let is_aligned = self.blocks.address(index).is_multiple_of(16);
        let may_be_hand_written =
            block.is(flag::DETACHED) && (is_aligned || is_after_padding || D::ARCH == Arch::Arm64);
        let begins_function = |it: Evidence| it.is_confirmed || it.uses_frame && may_assume && !it.is_odd;
        let as_entry = self.attempt(index, entry, may_be_hand_written, begins_function);
        if self.is_reached(index) {
            return self.note_entry(index, around);
        }
        // If it has run into known code with another depth of stack, the difference tells its own.
        let by_difference =
            self.clash.filter(|(met, known)| returned.is_none() && met.sp != known.sp).and_then(|(met, known)| {
                Some(State { sp: known.sp?.plus(entry.sp?.above(met.sp?)?), pointers: [None; 3], ..known })
            });
        let candidates = [returned, around.switch, around.body, after_call, by_difference].into_iter().flatten();
        let mut fits = Vec::new();
        for state in candidates.filter(|state| state.is_usable() && *state != entry).collect::<IndexSet<_>>() {
            // The padding after a call is run if that returns.
            let returns = Some(state) == returned;
            let is_sure = |it: Evidence| it.is_confirmed && (returns || !it.loses_register);
            let evidence = self.attempt(if returns { first } else { index }, state, returns, is_sure);
            if self.is_reached(index) {
                return;
            }
            fits.extend(
                evidence
                    .filter(|it| !it.is_odd && !it.has_dead_end && !it.loses_register && Some(state) != by_difference)
                    .map(|_| state),
            );
        }
        // With neither a call nor a return, it is a trap or ends in an indirect jump. Then only its place tells.
        let is_case =
            around.switch.is_some_and(|switch| !switch.is_frameless(D::ARCH)) || as_entry.is_some_and(|it| it.traps);
        let may_be_entry = as_entry.is_some_and(|it| !it.is_odd)
            && !is_case
            && (is_aligned || D::ARCH == Arch::Arm64 || fits.is_empty());
        let may_be_inside = !around.is_among_cold_parts && !block.is(flag::FAR_TARGET);
        // Hand-written x86 often calls with its stack unaligned, and nothing else is left for it to be.
        let has_no_other_way =
            D::ARCH == Arch::X86_64 && as_entry.is_some() && around.body.is_none() && may_be_inside && is_aligned;
        match fits.iter().find(|&&state| Some(state) == around.body).or(fits.first()) {
            _ if !may_assume => {}
            _ if may_be_entry => self.assume_entry(index, around),
            Some(&state) if may_be_inside => _ = self.attempt(index, state, true, |_| true),
            None if has_no_other_way => self.assume_entry(index, around),
            _ => {}
        }
    }

    fn assume_entry(&mut self, index: usize, around: &Surroundings) {
        self.attempt(index, State::entry(D::ARCH), true, |_| true);
        self.note_entry(index, around);
    }

    /// The cases of a `switch` in a function without a frame look like functions too. They lie before more of its code.
    fn note_entry(&mut self, index: usize, around: &Surroundings) {
        let block = self.blocks.all[index];
        let is_aligned = self.blocks.address(index).is_multiple_of(16);
        let may_be_case = around.switch.is_some_and(|switch| switch.is_frameless(D::ARCH)) && !is_aligned;
        if self.is_reached(index)
            && !may_be_case
            && (block.is(flag::FAR_TARGET) || !block.is(flag::TARGET) || is_aligned)
        {
            self.blocks.all[index].flags |= flag::GUESSED_ENTRY;
        }
    }
}
