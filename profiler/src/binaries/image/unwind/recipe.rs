//! Writing the entry of a table that says how to leave a frame: a rule, and its program.

use profiler_common::unwind::program::{CFA, Operation, RETURN, SAVED_WORDS, ZERO, opcode};
use profiler_common::unwind::{Arch, Register, Rule, how, origin};

/// A program that is being written. It should first set the CFA, then the return address, and the frame pointer last.
pub struct Recipe {
    pub arch: Arch,
    /// Room for the rule, and then the operations.
    words: Vec<u64>,
}

impl Recipe {
    pub fn new(arch: Arch) -> Self {
        Self { arch, words: vec![0] }
    }

    /// The entry for the program that `write` adds. It gives the caller's [`origin`], or `None` if there is no way there.
    pub fn entry(&mut self, write: impl FnOnce(&mut Self) -> Option<u64>) -> &[u64] {
        self.words.truncate(1);
        let Some(origin) = write(self) else { return self.only(Rule::LOST) };
        self.push(opcode::END, ZERO, ZERO, (ZERO, origin as i64));
        let short = self.short_rule().filter(|_| origin == origin::TABLE);
        self.words[0] =
            short.unwrap_or_else(|| Rule::only(if self.replays() { how::REPLAY } else { how::PROGRAM })).word();
        &self.words
    }

    /// The entry for a rule that has no program.
    pub fn only(&mut self, rule: Rule) -> &[u64] {
        self.words.clear();
        self.words.push(rule.word());
        &self.words
    }

    /// The entry for code that has pushed nothing since it was called.
    pub fn frameless(&mut self) -> &[u64] {
        self.entry(|recipe| {
            let arch = recipe.arch;
            if arch == Arch::X86_64 {
                recipe.add(CFA, arch.sp(), 8)?;
                recipe.load(RETURN, CFA, -8)?;
            } else {
                recipe.add(CFA, arch.sp(), 0)?;
                recipe.add(RETURN, arch.lr(), 0)?;
            }
            Some(origin::TABLE)
        })
    }

    /// The entry for the code that a signal handler returns to. The offsets in `struct rt_sigframe` are ABI.
    pub fn signal(&mut self) -> &[u64] {
        const X86_ORDER: [Register; 15] = [9, 8, 7, 6, 3, 2, 1, 0, 14, 13, 4, 5, 12, 10, 11];
        self.entry(|recipe| {
            let sp = recipe.arch.sp();
            let (first, registers) = match recipe.arch {
                Arch::X86_64 => (40, X86_ORDER.to_vec()),
                Arch::Arm64 => (312, Vec::from_iter(0..=30)),
            };
            let mut saved = registers.into_iter().chain([CFA, RETURN]).zip((first..).step_by(8));
            saved.try_for_each(|(register, offset)| recipe.load(register, sp, offset))?;
            Some(origin::INTERRUPT)
        })
    }

    /// `None` if the constant does not fit.
    pub fn push(&mut self, opcode: u8, target: Register, left: Register, right: (Register, i64)) -> Option<()> {
        let (right, constant) = (right.0, right.1.try_into().ok()?);
        self.words.push(Operation { opcode, target, left, right, constant }.word());
        Some(())
    }

    pub fn add(&mut self, target: Register, base: Register, offset: i64) -> Option<()> {
        self.push(opcode::ADD, target, base, (ZERO, offset))
    }

    pub fn load(&mut self, target: Register, base: Register, offset: i64) -> Option<()> {
        self.push(opcode::LOAD, target, base, (ZERO, offset))
    }

    /// Keeps what `write` adds only if it succeeds.
    pub fn optionally(&mut self, write: impl FnOnce(&mut Self) -> Option<()>) {
        let len = self.words.len();
        if write(self).is_none() {
            self.words.truncate(len);
        }
    }

    fn operations(&self) -> impl Iterator<Item = Operation> {
        self.words[1..].iter().map(|&word| Operation::from_word(word))
    }

    fn replays(&self) -> bool {
        let tracked = [self.arch.pc(), self.arch.sp(), self.arch.fp()];
        let mut operands = self.operations().flat_map(|operation| [operation.left, operation.right]);
        operands.any(|register| usize::from(register) < SAVED_WORDS && !tracked.contains(&register))
    }

    /// The rule that does to the tracked registers what the program does, if there is one.
    fn short_rule(&self) -> Option<Rule> {
        let (mut rule, arch) = (Rule::LOST, self.arch);
        for Operation { opcode, target, left, right, constant } in self.operations() {
            let below = || u16::try_from(constant.checked_neg()?).ok().filter(|&below| below != 0);
            let is_first = rule.how == how::LOST;
            match (opcode, target, left, right) {
                (opcode::ADD, CFA, base, ZERO) if is_first && (base == arch.sp() || base == arch.fp()) => {
                    (rule.how, rule.offset) =
                        (if base == arch.sp() { how::SP } else { how::FP }, constant.try_into().ok()?);
                }
                _ if is_first => return None,
                (opcode::LOAD, RETURN, CFA, ZERO) => rule.ra_below = below()?,
                (opcode::ADD, RETURN, link, ZERO) if link == arch.lr() && constant == 0 => {}
                (opcode::LOAD, fp, CFA, ZERO) if fp == arch.fp() => rule.fp_below = below()?,
                _ if [CFA, RETURN, arch.fp()].contains(&target) => return None,
                _ => {}
            }
        }
        Some(rule)
    }
}
