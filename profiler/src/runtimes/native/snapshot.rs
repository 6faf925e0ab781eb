//! Walking a copy of a thread's stack, for a sample that came before one of its unwind tables.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use profiler_common::frame::{Frame, ObjectId, USER_FRAMES};
use profiler_common::records::CodeRange;
use profiler_common::runtimes::FrameKind;
use profiler_common::unwind::program::{Machine, Operation};
use profiler_common::unwind::{self, Arch, Rule, Step, origin, unsigned};

use super::table::ARCH;

/// For one walk. The tables are only as trustworthy as the files that they came from.
const MOST_OPERATIONS: usize = 64 * USER_FRAMES;
/// An address further than this above the stack pointer is not on that stack.
const LARGEST_STACK: u64 = 8 << 20;
/// The word of `struct pt_regs` that has x86's code segment, and its value for a 32-bit program.
const X86_SEGMENT: usize = 17;
const X86_SEGMENT_32: u16 = 0x23;

/// What the kernel side has sent of a thread.
#[derive(Default)]
pub struct Snapshot {
    machine: Machine,
    /// In rising order. Snapshots of one process share them.
    pub mappings: Arc<Vec<CodeRange>>,
    /// The addresses that were copied.
    stack: Range<u64>,
    /// Those words of the stack that a walk may need, each with its distance from the start in words.
    words: Vec<(u32, [u32; 2])>,
}

/// The frames that a walk has found, leaf first, and how it ended.
pub struct Walked {
    pub frames: Vec<Frame>,
    pub is_whole: bool,
}

/// One file's table, where the kernel side has it.
#[derive(Clone, Copy)]
pub struct TableInUse<'a> {
    pub rows: &'a [AtomicU64],
    pub entries: &'a [AtomicU64],
}

impl Snapshot {
    pub fn new(origin: u64, registers: &[u64]) -> Self {
        let mut machine = Machine { origin: origin.min(origin::GUESS), ..Machine::default() };
        machine.registers.iter_mut().zip(registers).for_each(|(register, &word)| *register = word);
        Self { machine, ..Self::default() }
    }

    fn is_32_bit(&self) -> bool {
        ARCH == Arch::X86_64 && self.machine.registers[X86_SEGMENT] as u16 == X86_SEGMENT_32
    }

    /// Takes in the next part of the stack. Most of a stack is data, so only return addresses and pointers into it are kept.
    pub fn add_stack(&mut self, address: u64, words: &[u64]) {
        let start = if self.stack.is_empty() { address } else { self.stack.start };
        let is_needed =
            |word: u64| word.wrapping_sub(start) < LARGEST_STACK || self.frame_at(unsigned(ARCH, word)).is_some();
        let numbered = (address.wrapping_sub(start) as u32 / 8..).zip(words.iter().copied());
        let needed = numbered.filter(|&(_, word)| word != 0 && (self.is_32_bit() || is_needed(word)));
        let needed = Vec::from_iter(needed.map(|(index, word)| (index, [word as u32, (word >> 32) as u32])));
        self.words.extend(needed);
        self.stack = start..address.saturating_add(size_of_val(words) as u64);
    }

    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.words.capacity() * size_of::<(u32, [u32; 2])>()
    }

    /// A word that was not kept reads as one that is no address.
    fn read(&self, address: u64) -> Option<u64> {
        let index = self.stack.contains(&address).then(|| (address - self.stack.start) as u32 / 8)?;
        let [low, high] =
            self.words.binary_search_by_key(&index, |&(index, _)| index).map_or([1, 0], |at| self.words[at].1);
        Some(u64::from(high) << 32 | u64::from(low))
    }

    fn frame_at(&self, address: u64) -> Option<Frame> {
        let mapping = self.mappings[..self.mappings.partition_point(|mapping| mapping.start <= address)].last()?;
        (address - mapping.start < mapping.len).then(|| mapping.first.advanced_by(address - mapping.start))
    }

    /// The walk ends in a file for which `table_of` has nothing.
    pub fn walk<'a>(&self, table_of: impl Fn(ObjectId) -> Option<TableInUse<'a>>) -> Walked {
        let (mut machine, mut frames, mut budget) = (self.machine.clone(), Vec::new(), 0..MOST_OPERATIONS);
        let (read, mut step) = (|address| self.read(address), Step::Caller);
        while step == Step::Caller && frames.len() < USER_FRAMES {
            let mut at = machine.tracked(ARCH);
            let Some(frame) = self.frame_at(at.instruction()) else { break };
            let entry =
                if frame.kind() == FrameKind::NATIVE { table_of(frame.object).map(|it| it.entry(frame)) } else { None };
            let mut words = entry.unwrap_or_default().iter().map(|word| word.load(Relaxed));
            // Generated code may be a runtime's, whose frames cannot be had from the stack alone.
            let rule = words.next().map_or(Rule::LOST, Rule::from_word);
            let exact = self.frame_at(at.pc).unwrap_or(frame);
            // On arm64 a guess leaves the stack pointer unknown, which only a rule can do without.
            if rule.has_program() && (ARCH == Arch::X86_64 || at.origin != origin::GUESS) {
                let mut operations = words.zip(&mut budget).map(|(word, _)| Operation::from_word(word));
                step = operations.find_map(|operation| machine.execute(ARCH, operation, read)).unwrap_or(Step::Lost);
            } else {
                step = if self.is_32_bit() && rule == Rule::GUESS {
                    unwind::guess_32_bit(&mut at, read)
                } else {
                    rule.step(ARCH, &mut at, read)
                };
                machine.set_tracked(ARCH, &at);
            }
            match step {
                Step::Planted if rule == Rule::ROOT_OF_FIBER => {
                    frames.push(exact);
                    step = Step::Root;
                }
                Step::Planted => {}
                Step::Caller if machine.origin == origin::INTERRUPT => frames.push(exact),
                _ => frames.push(frame),
            }
        }
        Walked { frames, is_whole: step == Step::Root }
    }
}

impl<'a> TableInUse<'a> {
    fn entry(self, frame: Frame) -> &'a [AtomicU64] {
        let before = &self.rows[..self.rows.partition_point(|row| row.load(Relaxed) >> 32 <= frame.position())];
        before.last().and_then(|row| self.entries.get(row.load(Relaxed) as u32 as usize..)).unwrap_or_default()
    }
}
