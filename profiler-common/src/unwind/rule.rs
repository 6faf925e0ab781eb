//! The step that nearly all frames take, in as few instructions as it can be.

use super::{Arch, Registers, Step, origin, unsigned};

/// How a rule finds the caller.
pub mod how {
    /// Nothing is known: assume a chain of frame pointers.
    pub const GUESS: u16 = 0;
    /// The CFA is the stack pointer plus the offset.
    pub const SP: u16 = 1;
    /// The CFA is the frame pointer plus the offset.
    pub const FP: u16 = 2;
    /// There is no caller.
    pub const ROOT: u16 = 3;
    /// There is a caller, but the way to it is not known.
    pub const LOST: u16 = 4;
    /// No call ends here. See [`super::Step::Planted`]. The offset is 1 if this is known to be the root of a fiber.
    pub const PLANTED: u16 = 5;
    /// By the rule's program, which needs only the registers that every walk tracks.
    pub const PROGRAM: u16 = 6;
    /// By the rule's program, which needs other registers. To restore those, the programs of all frames so far are run.
    pub const REPLAY: u16 = 7;
    /// The file's table is still being built. No table has this.
    pub const PENDING: u16 = 8;
}

/// How to get from a frame to its caller, in fields that can be loaded as they are.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule {
    pub how: u16,
    pub offset: u16,
    /// How far below the CFA the frame pointer and the return address were saved, or 0 if they are still in their registers.
    pub fp_below: u16,
    pub ra_below: u16,
}

impl Rule {
    /// A frame pointer points at the saved frame pointer, which the return address follows.
    pub const GUESS: Self = Self { how: how::GUESS, offset: 16, fp_below: 16, ra_below: 8 };
    pub const ROOT: Self = Self::only(how::ROOT);
    pub const LOST: Self = Self::only(how::LOST);
    pub const PLANTED: Self = Self::only(how::PLANTED);
    pub const ROOT_OF_FIBER: Self = Self { offset: 1, ..Self::PLANTED };
    pub const PENDING: Self = Self::only(how::PENDING);

    pub const fn only(how: u16) -> Self {
        Self { how, offset: 0, fp_below: 0, ra_below: 0 }
    }

    #[inline(always)]
    pub const fn from_word(word: u64) -> Self {
        Self {
            how: word as u16,
            offset: (word >> 16) as u16,
            fp_below: (word >> 32) as u16,
            ra_below: (word >> 48) as u16,
        }
    }

    #[inline(always)]
    pub const fn word(self) -> u64 {
        self.how as u64 | (self.offset as u64) << 16 | (self.fp_below as u64) << 32 | (self.ra_below as u64) << 48
    }

    /// Whether a table has a program after this rule.
    #[inline(always)]
    pub const fn has_program(self) -> bool {
        matches!(self.how, how::SP | how::FP | how::PROGRAM | how::REPLAY)
    }

    /// Moves `at` to the caller's frame, unless that takes a program. `read` gives a word of the stack.
    #[inline(always)]
    pub fn step(self, arch: Arch, at: &mut Registers, mut read: impl FnMut(u64) -> Option<u64>) -> Step {
        let is_interrupted = at.origin == origin::INTERRUPT;
        let cfa = match self.how {
            how::ROOT => return Step::Root,
            how::PLANTED if !is_interrupted => return Step::Planted,
            // A chain ends in zero, but code that keeps no chain may hold zero in that register too.
            how::GUESS if at.fp == 0 && at.origin == origin::GUESS => return Step::Root,
            // An arm64 frame record may be anywhere in its frame, so a guess leaves the stack pointer unknown. The frame
            // pointer then points at this frame's own record.
            how::SP if arch == Arch::Arm64 && at.origin == origin::GUESS && self.fp_below != 0 => {
                at.fp.wrapping_add(self.fp_below.into())
            }
            how::SP => at.sp.wrapping_add(self.offset.into()),
            how::FP | how::GUESS => at.fp.wrapping_add(self.offset.into()),
            _ => return Step::Lost,
        };
        // Stacks grow down, but a frame pointer may lead to another stack. That is believed if a table says so, or within a
        // chain. A small number in that register is no address, and trying to read there would cost a page fault.
        let may_switch = self.how == how::FP || (self.how, at.origin) == (how::GUESS, origin::GUESS);
        if cfa < at.sp && (!may_switch || cfa < 1 << 16) {
            return Step::Lost;
        }
        let fp = if self.fp_below == 0 { Some(at.fp) } else { read(cfa.wrapping_sub(self.fp_below.into())) };
        let Some(fp) = fp else { return Step::Lost };
        let pc = match self.ra_below {
            0 if arch == Arch::Arm64 && is_interrupted => Some(at.lr),
            // Code that makes a call has saved its link register.
            0 => return Step::Planted,
            below => read(cfa.wrapping_sub(below.into())),
        };
        let Some(pc) = pc else { return Step::Lost };
        let origin = if self.how == how::GUESS { origin::GUESS } else { origin::TABLE };
        (at.pc, at.sp, at.fp, at.origin) = (unsigned(arch, pc), cfa, fp, origin);
        Step::Caller
    }

    /// Moves `at` to the caller, if that is on the same stack and so is the return address. Otherwise nothing is changed, and
    /// [`Self::step`] decides.
    #[inline(always)]
    pub fn quick_step(&self, arch: Arch, at: &mut Registers, read: impl Fn(u64) -> Option<u64>) -> Option<()> {
        let base = match self.how {
            how::SP if arch != Arch::Arm64 || at.origin != origin::GUESS => at.sp,
            how::FP | how::GUESS if at.fp != 0 => at.fp,
            _ => return None,
        };
        let cfa = base.wrapping_add(self.offset.into());
        (cfa > at.sp && self.ra_below != 0).then_some(())?;
        let pc = unsigned(arch, read(cfa.wrapping_sub(self.ra_below.into()))?);
        if self.fp_below != 0 {
            at.fp = read(cfa.wrapping_sub(self.fp_below.into()))?;
        }
        (at.pc, at.sp) = (pc, cfa);
        at.origin = if self.how == how::GUESS { origin::GUESS } else { origin::TABLE };
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const STACK: u64 = 0x10_0000;
    const AT: Registers = Registers { pc: 0x10, sp: STACK, fp: 0, lr: 0x21, origin: origin::INTERRUPT };

    fn rule(how: u16, offset: u16, fp_below: u16, ra_below: u16) -> Rule {
        Rule { how, offset, fp_below, ra_below }
    }

    /// Walks a stack of `words`, one rule per frame, and gives the addresses met and how it ended.
    fn walk(arch: Arch, mut registers: Registers, words: &[u64], rules: &[Rule]) -> (Vec<u64>, Step) {
        let read = |address: u64| words.get(address.checked_sub(STACK)? as usize / 8).copied();
        let mut met = Vec::new();
        for &rule in rules {
            met.push(registers.instruction());
            match rule.step(arch, &mut registers, read) {
                Step::Caller => {}
                end => return (met, end),
            }
        }
        (met, Step::Caller)
    }

    #[test]
    fn follows_frame_pointers_to_a_zero() {
        let (start, words) = (Registers { fp: STACK, ..AT }, [STACK + 16, 0x21, 0, 0x31]);
        assert_eq!(walk(Arch::X86_64, start, &words, &[Rule::GUESS; 3]), (vec![0x10, 0x20, 0x30], Step::Root));
    }

    #[test]
    fn a_zero_alone_is_no_root() {
        assert_eq!(walk(Arch::X86_64, AT, &[], &[Rule::GUESS]).1, Step::Lost);
        assert_eq!(walk(Arch::X86_64, AT, &[0], &[rule(how::SP, 8, 0, 8)]).1, Step::Caller);
    }

    #[test]
    fn mixes_tables_and_frame_pointers() {
        let rules = [rule(how::SP, 24, 16, 8), Rule::GUESS, rule(how::SP, 8, 0, 8), Rule::ROOT];
        let words = [9, STACK + 24, 0x21, 7, 0x31, 0x41];
        assert_eq!(walk(Arch::X86_64, AT, &words, &rules), (vec![0x10, 0x20, 0x30, 0x40], Step::Root));
    }

    #[test]
    fn only_a_table_leads_straight_to_a_lower_stack() {
        let start = Registers { sp: 2 * STACK, fp: STACK, ..AT };
        let ends = [rule(how::FP, 16, 16, 8), Rule::GUESS].map(|rule| walk(Arch::X86_64, start, &[0, 0x21], &[rule]).1);
        assert_eq!(ends, [Step::Caller, Step::Lost]);
    }

    #[test]
    fn only_an_arm64_leaf_returns_through_the_link_register() {
        let leaf = rule(how::SP, 0, 0, 0);
        assert_eq!(walk(Arch::Arm64, AT, &[], &[leaf, leaf]), (vec![0x10, 0x20], Step::Planted));
    }

    #[test]
    fn arm64_finds_its_stack_pointer_again_after_a_guess() {
        let words = [STACK + 32, 0x21, 9, 9, 0, 0x7f << 48 | 0x31];
        let rules = [Rule::GUESS, rule(how::SP, 32, 32, 24), Rule::ROOT];
        assert_eq!(walk(Arch::Arm64, Registers { fp: STACK, ..AT }, &words, &rules).0, [0x10, 0x20, 0x30]);
    }

    proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 4096, ..crate::seeded() })]

        #[test]
        fn no_rule_or_stack_panics(word: u64, how in 0..10u16, words: [u64; 4], origin in 0..3u64) {
            prop_assert_eq!(Rule::from_word(word).word(), word);
            let mut registers = Registers { pc: words[0], sp: words[1], fp: words[2], lr: 0, origin };
            let before = registers;
            let end = Rule { how, ..Rule::from_word(word) }.step(Arch::X86_64, &mut registers, |_| Some(words[3]));
            prop_assert!(end == Step::Caller || registers == before);
        }

        #[test]
        fn a_quick_step_ends_where_a_full_one_does(
            arch in prop::sample::select(&[Arch::X86_64, Arch::Arm64][..]),
            (how, offset, fp_below, ra_below) in (0..9u16, 0..4u16, 0..3u16, 0..3u16),
            (sp, fp, origin) in (0..4u64, 0..6u64, 0..3u64),
            words in prop::array::uniform8(prop::sample::select(&[0, 0x40, 0x7f << 48 | 0x50][..])),
        ) {
            let rule = if how == how::GUESS { Rule::GUESS } else { rule(how, 8 * offset, 8 * fp_below, 8 * ra_below) };
            let mut registers = Registers { pc: 0x10, sp: 8 * sp, fp: 8 * fp, lr: 0x20, origin };
            let read = |address: u64| words.get(address as usize / 8).copied();
            let mut moved = registers;
            if rule.quick_step(arch, &mut moved, read).is_some() {
                prop_assert_eq!(rule.step(arch, &mut registers, read), Step::Caller);
            }
            prop_assert_eq!(moved, registers);
        }
    }
}
