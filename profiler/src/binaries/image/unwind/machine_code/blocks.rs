//! Cutting code into blocks, by decoding it once from end to end.
//!
//! A block begins wherever control can arrive other than from the instruction before, and after each call. Data among the
//! code gives blocks that mean nothing. Those do no harm, since a block has a rule only once it has been followed.

use foldhash::HashMap;

use super::instruction::{Callee, Decoder, Flow};
use super::{Code, is_signal_return};

/// What is beyond this many blocks, or this many bytes of code, gets no rules.
const MOST_MARKS: usize = 16 << 20;
const MOST_BYTES: usize = 160 << 20;

/// In place of a state's number.
pub const UNREACHED: u32 = u32::MAX;

/// Facts about a block.
pub mod flag {
    /// It begins a function: it is called, or has a symbol.
    pub const ENTRY: u16 = 1 << 0;
    /// A jump leads here.
    pub const TARGET: u16 = 1 << 1;
    /// One from another function does, or from another part of this one.
    pub const FAR_TARGET: u16 = 1 << 2;
    pub const AFTER_CALL: u16 = 1 << 3;
    /// That call is unlikely to return.
    pub const AFTER_NORETURN: u16 = 1 << 4;
    pub const AFTER_INDIRECT_JUMP: u16 = 1 << 5;
    /// The instruction before it never leads here, or is padding.
    pub const DETACHED: u16 = 1 << 6;
    pub const PADDING: u16 = 1 << 7;
    /// It is no block, but the end of a range of code.
    pub const OUTSIDE: u16 = 1 << 8;
    /// Some instruction takes its address.
    pub const TAKEN: u16 = 1 << 9;
    pub const SIGNAL_RETURN: u16 = 1 << 10;
    pub const TRAP: u16 = 1 << 11;
    /// Its instructions do not all have the same rule.
    pub const CHANGES: u16 = 1 << 12;
    /// It was first reached by the search that is under way.
    pub const TENTATIVE: u16 = 1 << 13;
    /// It was found to begin a function, though nothing says so.
    pub const GUESSED_ENTRY: u16 = 1 << 14;
}

#[derive(Clone, Copy)]
pub struct Block {
    /// From [`Blocks::base`].
    pub start: u32,
    pub flags: u16,
    /// The numbers of two states: that at its start, and that after the call or the indirect jump which precedes it.
    pub state: u32,
    pub before: u32,
}

impl Block {
    pub fn is(&self, any_of: u16) -> bool {
        self.flags & any_of != 0
    }
}

/// In rising order. The last is always outside.
pub struct Blocks<'a> {
    pub all: Vec<Block>,
    /// For each stretch of `1 << index_shift` bytes, the first block that does not lie before it.
    index: Vec<u32>,
    index_shift: u32,
    base: u64,
    ranges: &'a [(u64, &'a [u8])],
}

/// What the pass over the code gathers. All addresses are measured from the base.
#[derive(Default)]
struct Sweep {
    /// Each has an address in its upper half, and flags in the lower.
    marks: Vec<u64>,
    /// From and to, for those that are long enough to leave a function.
    jumps: Vec<(u32, u32)>,
    /// What is called, and where that would return to.
    calls: Vec<(u32, u32)>,
}

impl<'a> Blocks<'a> {
    pub fn of(code: &Code<'a>, decoder: &mut impl Decoder<'a>) -> Self {
        let base = code.ranges.first().map_or(0, |&(start, _)| start);
        let mut bytes = 0;
        let fits = |&&(start, code): &&(u64, &[u8])| {
            bytes += code.len();
            bytes <= MOST_BYTES && (start - base).saturating_add(code.len() as u64) < u32::MAX.into()
        };
        let ranges = &code.ranges[..code.ranges.iter().take_while(fits).count()];
        let (mut blocks, mut sweep) =
            (Self { all: Vec::new(), index: Vec::new(), index_shift: 0, base, ranges }, Sweep::default());
        let mut entries: Vec<u64> = code.entries.iter().copied().filter(|&entry| blocks.holds(entry)).collect();
        entries.sort_unstable();
        entries.iter().for_each(|&entry| blocks.mark(&mut sweep, entry, flag::ENTRY));
        blocks.mark(&mut sweep, code.root, 0);
        for &(start, bytes) in ranges {
            let end = start + bytes.len() as u64;
            // Decoding starts afresh at each symbol, in case data has thrown it off.
            let inside = &entries[entries.partition_point(|&it| it <= start)..entries.partition_point(|&it| it < end)];
            let mut from = start;
            for &to in inside.iter().chain([&end]) {
                blocks.sweep(&mut sweep, decoder, from, &bytes[(from - start) as usize..(to - start) as usize]);
                from = to;
            }
            if !blocks.holds(end) {
                sweep.marks.push((end - base) << 32 | u64::from(flag::OUTSIDE));
            }
        }
        blocks.gather(sweep);
        blocks
    }

    fn range_at(&self, address: u64) -> Option<&'a [u8]> {
        let (start, bytes) = self.ranges[..self.ranges.partition_point(|&(start, _)| start <= address)].last()?;
        bytes.get((address - start) as usize..).filter(|rest| !rest.is_empty())
    }

    fn holds(&self, address: u64) -> bool {
        self.range_at(address).is_some()
    }

    pub fn address(&self, index: usize) -> u64 {
        self.base + u64::from(self.all[index].start)
    }

    /// From the start of a block to the end of its range.
    pub fn code(&self, index: usize) -> &'a [u8] {
        self.range_at(self.address(index)).unwrap_or_default()
    }

    /// The block that begins at `address`.
    pub fn find(&self, address: u64) -> Option<usize> {
        let start = u32::try_from(address.checked_sub(self.base)?).ok()?;
        let [first, end] = self.index.get((start >> self.index_shift) as usize..)?.first_chunk()?.map(|it| it as usize);
        let index = first + self.all[first..end].binary_search_by_key(&start, |block| block.start).ok()?;
        (!self.all[index].is(flag::OUTSIDE)).then_some(index)
    }

    fn make_index(&mut self) {
        let last = self.all.last().map_or(0, |block| block.start);
        // About four blocks for each stretch.
        self.index_shift = (u64::from(last) * 4 / (self.all.len() as u64 + 1)).clamp(1, 1 << 31).ilog2();
        for (number, block) in (0..).zip(&self.all) {
            self.index.resize((block.start >> self.index_shift) as usize + 1, number);
        }
        self.index.push(self.all.len() as u32);
    }

    /// The first block from `index` on that is no padding.
    pub fn skip_padding(&self, index: usize) -> usize {
        let is_padding = |block: &&Block| block.is(flag::PADDING) && !block.is(flag::ENTRY | flag::TARGET);
        index + self.all[index..].iter().take(4).take_while(is_padding).count()
    }

    fn mark(&self, sweep: &mut Sweep, address: u64, flags: u16) {
        if self.holds(address) {
            sweep.marks.push((address - self.base) << 32 | u64::from(flags));
        }
    }

    fn sweep<D: Decoder<'a>>(&self, sweep: &mut Sweep, decoder: &mut D, start: u64, bytes: &'a [u8]) {
        let (mut address, end) = (start, start + bytes.len() as u64);
        let relative = |address: u64| address.wrapping_sub(self.base) as u32;
        // Those of the next instruction, and where the padding before it began.
        let (mut flags, mut padding) = (flag::DETACHED, None);
        decoder.seek(bytes, start);
        while address < end && sweep.marks.len() < MOST_MARKS {
            let rest = &bytes[(address - start) as usize..];
            let Some(instruction) = decoder.decode() else {
                self.mark(sweep, address, flags);
                (address, flags, padding) = ((address | 15).saturating_add(1).min(end), flag::DETACHED, None);
                decoder.seek(&bytes[(address - start) as usize..], address);
                continue;
            };
            let (flow, next) = (instruction.flow, address + instruction.len);
            match (flow, padding) {
                (Flow::Nop | Flow::Filler, None) if flags != 0 => padding = Some((address, flags)),
                (Flow::Nop | Flow::Filler, Some(_)) => {}
                (_, Some((from, before))) => {
                    // Code that was built without optimisation has single no-ops after its calls.
                    let aligns = before & flag::DETACHED != 0 || address % 8 == 0;
                    self.mark(sweep, from, if aligns { flag::PADDING } else { 0 });
                    (flags, padding) = (if aligns { flag::DETACHED } else { 0 }, None);
                }
                _ => {}
            }
            if is_signal_return(D::ARCH, rest) {
                flags |= flag::SIGNAL_RETURN;
            }
            if flags != 0 {
                self.mark(
                    sweep,
                    address,
                    flags | if matches!(flow, Flow::Trap | Flow::Filler) { flag::TRAP } else { 0 },
                );
            }
            instruction.takes_address.into_iter().for_each(|taken| self.mark(sweep, taken, flag::TAKEN));
            if let Flow::Jump(target) | Flow::Branch(target, _) = flow {
                self.mark(sweep, target, flag::TARGET);
                sweep.jumps.extend((target.abs_diff(address) > 128).then(|| (relative(address), relative(target))));
            }
            if let Flow::Call(Callee::At(callee) | Callee::Through(callee)) = flow {
                sweep.calls.push((relative(callee), relative(next)));
            }
            if let Flow::Call(Callee::At(callee)) = flow {
                self.mark(sweep, callee, flag::ENTRY);
            }
            flags = match flow {
                Flow::Nop | Flow::Filler if padding.is_some() => 0,
                Flow::Next | Flow::Nop | Flow::Branch(..) => 0,
                Flow::Call(_) | Flow::SystemCall => flag::AFTER_CALL,
                Flow::IndirectJump => flag::DETACHED | flag::AFTER_INDIRECT_JUMP,
                Flow::Filler | Flow::Trap | Flow::Return(_) | Flow::Jump(_) => flag::DETACHED,
            };
            address = next;
        }
        padding.into_iter().for_each(|(from, _)| self.mark(sweep, from, flag::PADDING));
        self.mark(sweep, address, if padding.is_some() { flag::DETACHED } else { flags });
    }

    fn gather(&mut self, Sweep { mut marks, jumps, calls }: Sweep) {
        marks.sort_unstable();
        let block = |same: &[u64]| {
            let flags = same.iter().fold(0, |flags, &mark| flags | mark as u16);
            Block { start: (same[0] >> 32) as u32, flags, state: UNREACHED, before: UNREACHED }
        };
        self.all = marks.chunk_by(|a, b| a >> 32 == b >> 32).map(block).collect();
        drop(marks);
        self.make_index();

        let entries: Vec<u32> =
            self.all.iter().filter(|block| block.is(flag::ENTRY)).map(|block| block.start).collect();
        // Both lists are in the order of the code.
        let mut function = 0;
        for (from, to) in jumps {
            function += entries[function..].iter().take_while(|&&entry| entry <= from).count();
            let is_far =
                function > 0 && to < entries[function - 1] || entries.get(function).is_some_and(|&next| next <= to);
            if is_far && let Some(target) = self.find(self.base + u64::from(to)) {
                self.all[target].flags |= flag::FAR_TARGET;
            }
        }
        self.mark_noreturn(calls);
    }

    /// A function that never returns is often called last, just before the next function or a trap.
    fn mark_noreturn(&mut self, mut calls: Vec<(u32, u32)>) {
        /// How many calls that seem to return are outweighed by one that cannot.
        const WEIGHT: i32 = 16;
        let (mut votes, mut index) = (HashMap::<u32, i32>::default(), 0);
        for (callee, next) in &mut calls {
            index += self.all[index..].iter().take_while(|block| block.start < *next).count();
            // From here on it is the number of the block.
            *next = index.min(self.all.len() - 1) as u32;
            let (after, beyond) = (self.all[*next as usize], self.all[self.skip_padding(*next as usize)]);
            let is_last = after.is(flag::TRAP) || beyond.is(flag::ENTRY | flag::OUTSIDE);
            let vote = if is_last { WEIGHT } else { -i32::from(!after.is(flag::TARGET | flag::PADDING)) };
            *votes.entry(*callee).or_default() += vote;
        }
        for (_, next) in calls.into_iter().filter(|(callee, _)| votes[callee] > 0) {
            self.all[next as usize].flags |= flag::AFTER_NORETURN;
        }
    }
}
