//! Walking a copy of a thread's stack, for a sample that came before one of its unwind tables.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use profiler_common::frame::{Frame, ObjectId, USER_FRAMES};
use profiler_common::records::{CodeRange, unfinished};
use profiler_common::runtimes::FrameKind;
use profiler_common::unwind::program::{Machine, Operation};
use profiler_common::unwind::{self, Arch, Rule, Step, origin};
use zerocopy::{FromBytes, IntoBytes};

use super::table::ARCH;

/// For one walk. The tables are only as trustworthy as the files that they came from.
const MOST_OPERATIONS: usize = 64 * USER_FRAMES;
/// The word of `struct pt_regs` that has x86's code segment, and its value for a 32-bit program.
const X86_SEGMENT: usize = 17;
const X86_SEGMENT_32: u16 = 0x23;

/// What the kernel side has sent of a thread.
#[derive(Default)]
pub struct Snapshot {
    machine: Machine,
    pub mappings: Vec<CodeRange>,
    /// Each part with its address.
    stack: Vec<(u64, Box<[u64]>)>,
}

/// One file's table, where the kernel side has it.
#[derive(Clone, Copy)]
pub struct TableInUse<'a> {
    pub rows: &'a [AtomicU64],
    pub entries: &'a [AtomicU64],
}

impl Snapshot {
    /// Takes in a record, which holds one of the [`unfinished`] parts.
    pub fn add(&mut self, part: u32, start: u64, words: Box<[u64]>) {
        match part {
            unfinished::REGISTERS => {
                self.machine.registers.iter_mut().zip(words).for_each(|(register, word)| *register = word);
                self.machine.origin = start.min(origin::GUESS);
            }
            unfinished::MAPPINGS => {
                self.mappings = <[CodeRange]>::ref_from_bytes(words.as_bytes()).unwrap_or_default().into()
            }
            _ => self.stack.push((start, words)),
        }
    }

    fn read(&self, address: u64) -> Option<u64> {
        let index = |start: u64| Some(address.checked_sub(start)? as usize / 8);
        self.stack.iter().find_map(|(start, words)| words.get(index(*start)?).copied())
    }

    fn frame_at(&self, address: u64) -> Option<Frame> {
        let mapping = self.mappings.iter().find(|mapping| address.wrapping_sub(mapping.start) < mapping.len)?;
        Some(mapping.first.advanced_by(address - mapping.start))
    }

    /// The frames, leaf first, and whether the last is the root. The walk ends in a file for which `table_of` has nothing.
    pub fn walk<'a>(&self, table_of: impl Fn(ObjectId) -> Option<TableInUse<'a>>) -> (Vec<Frame>, bool) {
        let (mut machine, mut frames, mut budget) = (self.machine.clone(), Vec::new(), 0..MOST_OPERATIONS);
        let is_32_bit = ARCH == Arch::X86_64 && machine.registers[X86_SEGMENT] as u16 == X86_SEGMENT_32;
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
                step = if is_32_bit && rule == Rule::GUESS {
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
        (frames, step == Step::Root)
    }
}

impl<'a> TableInUse<'a> {
    fn entry(self, frame: Frame) -> &'a [AtomicU64] {
        let before = &self.rows[..self.rows.partition_point(|row| row.load(Relaxed) >> 32 <= frame.position())];
        before.last().and_then(|row| self.entries.get(row.load(Relaxed) as u32 as usize..)).unwrap_or_default()
    }
}
