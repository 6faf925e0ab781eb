//! Rules for code that has no unwind table, from its instructions.
//!
//! The code is cut into [`blocks`]. A [`search`] then follows it from each function's entry, and tracks the stack pointer and
//! the saved registers as a [`state`]. What that does not reach is left to a [`guess`]. Where all of that is unsure, there is no rule.

mod arm64;
mod blocks;
mod guess;
mod instruction;
mod search;
mod state;
mod tracker;
mod x86;

use std::ops::Range;

use anyhow::Result;
use profiler_common::unwind::Arch;

use self::blocks::{Blocks, UNREACHED, flag};
use self::instruction::Decoder;
pub use self::instruction::{Effect, Flow};
use self::search::Search;
pub use self::state::State;
#[cfg(test)]
pub use self::state::{Address, FP};

/// How many instructions may be followed, for each byte of code and at least. Compiled code takes less than one per byte.
const STEPS_PER_BYTE: u64 = 2;
const LEAST_STEPS: u64 = 100_000;

/// Code without tables.
pub struct Code<'a> {
    pub arch: Arch,
    /// Each with its address, in rising order.
    pub ranges: &'a [(u64, &'a [u8])],
    /// Addresses at which functions are known to begin.
    pub entries: &'a [u64],
    /// The file's entry point, or 0.
    pub root: u64,
}

/// What holds for the code from some address on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finding {
    Frame(State),
    SignalReturn,
    /// No return address that a call has left is looked up here.
    NoCall,
    /// Nothing is known, but that it lies in a function which keeps a frame pointer.
    InFrameChain,
    Unsure,
}

/// Takes findings, in rising order of their addresses.
type Report<'a> = &'a mut dyn FnMut(u64, Finding) -> Result<()>;

impl<'a> Code<'a> {
    /// Reports what it finds, and gives the functions.
    pub fn derive(&self, report: Report) -> Result<Vec<Range<u64>>> {
        match self.arch {
            Arch::X86_64 => self.search(x86::X86::default()).report(report),
            Arch::Arm64 => self.search(arm64::Arm64::default()).report(report),
        }
    }

    /// All that it finds, for code that is small.
    pub fn findings(&self) -> Vec<(u64, Finding)> {
        let mut findings = Vec::new();
        // Only a report can fail.
        let _ = self.derive(&mut |address, finding| {
            findings.push((address, finding));
            Ok(())
        });
        findings
    }

    fn search<D: Decoder<'a>>(&self, mut decoder: D) -> Search<'a, D> {
        let bytes: usize = self.ranges.iter().map(|(_, bytes)| bytes.len()).sum();
        let blocks = Blocks::of(self, &mut decoder);
        let mut search = Search::new(blocks, decoder, LEAST_STEPS + STEPS_PER_BYTE * bytes as u64);
        if let Some(root) = search.blocks.find(self.root).filter(|_| self.root != 0) {
            search.attempt(root, State::root(), false, |evidence| !evidence.is_odd);
        }
        for index in 0..search.blocks.all.len() {
            let block = search.blocks.all[index];
            if block.is(flag::ENTRY) && !block.is(flag::SIGNAL_RETURN) && block.state == UNREACHED {
                search.attempt(index, State::entry(self.arch), true, |_| true);
            }
        }
        search.guess_the_rest();
        search
    }
}

impl<'a, D: Decoder<'a>> Search<'a, D> {
    fn report(mut self, report: Report) -> Result<Vec<Range<u64>>> {
        let mut functions: Vec<Range<u64>> = Vec::new();
        let (mut is_open, mut keeps_chain) = (false, false);
        // The number of the state that was last reported, if that still holds.
        let mut holding = UNREACHED;
        for index in 0..self.blocks.all.len() {
            let (block, start) = (self.blocks.all[index], self.blocks.address(index));
            if block.is(flag::OUTSIDE) {
                (is_open, holding) = (false, UNREACHED);
                continue;
            }
            let (next, end) = (self.blocks.all[index + 1], self.blocks.address(index + 1));
            if block.is(flag::ENTRY | flag::GUESSED_ENTRY) || !std::mem::replace(&mut is_open, true) {
                functions.push(start..end);
                keeps_chain = self.makes_frame_record(index);
            }
            functions.last_mut().into_iter().for_each(|function| function.end = end);
            is_open = true;
            let continues = std::mem::replace(
                &mut holding,
                if block.is(flag::CHANGES | flag::SIGNAL_RETURN) { UNREACHED } else { block.state },
            ) == block.state;
            match self.state(block.state) {
                _ if block.is(flag::SIGNAL_RETURN) => report(start.saturating_sub(1), Finding::SignalReturn)?,
                Some(state) if block.is(flag::CHANGES) => self.report_each(index, state, report)?,
                Some(_) if continues => {}
                Some(state) => report(start, Finding::Frame(state))?,
                // While the kernel resumes the thread, its address is just past the system call.
                None if index > 0 && self.blocks.all[index - 1].is(flag::SIGNAL_RETURN) => {}
                None if block.is(flag::PADDING) => report(start, Finding::NoCall)?,
                None => report(start, if keeps_chain { Finding::InFrameChain } else { Finding::Unsure })?,
            }
            // A library for fibers plants the address of a label. The last byte of a jump is never that of an instruction.
            let ends_in_ret = D::ARCH == Arch::X86_64 && self.blocks.code(index)[(end - start - 1) as usize] == 0xc3;
            if next.is(flag::TAKEN)
                && next.is(flag::DETACHED)
                && end - start > 1
                && !ends_in_ret
                && !block.is(flag::PADDING)
            {
                report(end - 1, Finding::NoCall)?;
                holding = UNREACHED;
            }
        }
        Ok(functions)
    }

    /// Whether a function that began at this block would soon have set its frame pointer.
    fn makes_frame_record(&mut self, index: usize) -> bool {
        self.decoder.seek(self.blocks.code(index), self.blocks.address(index));
        self.tracker.begin(State::entry(D::ARCH));
        for _ in 0..4 {
            if self.decoder.decode().is_none_or(|instruction| instruction.flow != Flow::Next) {
                break;
            }
            self.decoder.effects(|effect| self.tracker.apply(effect));
        }
        self.tracker.state.has_frame_record()
    }

    fn report_each(&mut self, index: usize, state: State, report: Report) -> Result<()> {
        let (mut address, end) = (self.blocks.address(index), self.blocks.address(index + 1));
        self.decoder.seek(self.blocks.code(index), address);
        self.tracker.begin(state);
        self.tracker.has_changed = true;
        while let Some(instruction) = self.decoder.decode().filter(|_| address < end) {
            if std::mem::take(&mut self.tracker.has_changed) {
                report(address, Finding::Frame(self.tracker.state))?;
            }
            self.decoder.effects(|effect| self.tracker.apply(effect));
            if let Flow::Branch(_, if_equal) = instruction.flow {
                self.tracker.branch_not_taken(if_equal == Some(false));
            }
            address += instruction.len;
        }
        Ok(())
    }
}

/// Whether `code` begins with the system call that returns from a signal handler.
pub fn is_signal_return(arch: Arch, code: &[u8]) -> bool {
    match arch {
        Arch::X86_64 => {
            code.starts_with(b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05") || code.starts_with(b"\xb8\x0f\0\0\0\x0f\x05")
        }
        Arch::Arm64 => code.starts_with(b"\x68\x11\x80\xd2\x01\0\0\xd4"),
    }
}

/// An instruction with all that is known of it.
pub struct Decoded {
    pub address: u64,
    pub flow: Flow,
    pub takes_address: Option<u64>,
    pub effects: Vec<Effect>,
}

/// Those of a short piece of `code`, up to the first bytes that are none.
pub fn instructions(arch: Arch, code: &[u8], address: u64) -> Vec<Decoded> {
    fn decode<'a>(mut decoder: impl Decoder<'a>, code: &'a [u8], mut next: u64) -> Vec<Decoded> {
        decoder.seek(code, next);
        let one = || {
            let (instruction, address, mut effects) = (decoder.decode()?, next, Vec::new());
            decoder.effects(|effect| effects.push(effect));
            next = next.wrapping_add(instruction.len);
            Some(Decoded { address, flow: instruction.flow, takes_address: instruction.takes_address, effects })
        };
        std::iter::from_fn(one).collect()
    }
    match arch {
        Arch::X86_64 => decode(x86::X86::default(), code, address),
        Arch::Arm64 => decode(arm64::Arm64::default(), code, address),
    }
}
