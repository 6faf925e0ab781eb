//! Where to probe a function so that every call is seen to begin and to end.
//!
//! A call ends at a return, or at a jump to another function. [`flow`] finds the function's instructions, and this
//! chooses among them. Wherever that cannot be done for certain, the answer is a refusal with its reason.

mod allocator;
mod arm64;
mod file;
mod flow;
mod instruction;
mod x86;

use std::collections::BTreeMap;
use std::ops::Range;

use profiler_common::probe::{Condition, PARTS, Part, Site, jump};

pub use allocator::{Allocator, allocator, may_allocate};
pub use file::probes;
use flow::Code;
use instruction::{Flow, Instruction};

/// Each costs the kernel some milliseconds to remove.
const MOST_SITES: usize = 512;

/// A function, as its symbols describe it.
pub struct Function {
    pub body: Range<u64>,
    /// The parts that the compiler has moved away, as far as they have names.
    pub cold: Vec<Range<u64>>,
    /// It was compiled from Go.
    pub on_goroutine: bool,
}

/// What lies at the target of a jump out of a function's known parts.
enum Landing {
    /// The start of another function, or a stub that leads to one.
    Function,
    /// The start of code without a name that expects no frame: a function, or a part of a function that has none.
    Unnamed(Range<u64>),
    /// Code that cannot be called, so it goes on with the call that jumps to it.
    Part(Range<u64>),
    Unknown,
}

/// What the search asks of the file.
trait Program {
    fn decode(&self, address: u64) -> Option<Instruction>;
    fn landing(&self, target: u64) -> Landing;
    /// Whether anything is on the stack above the return address at this instruction, if an unwind table says.
    fn has_frame(&self, address: u64) -> Option<bool>;
    /// Whether a compiled `switch` takes the address of its first case, as on arm64. On x86 it takes that of a table.
    fn takes_addresses_of_cases(&self) -> bool;
}

/// The function's sites, by address.
fn sites(program: &dyn Program, function: &Function) -> Result<BTreeMap<u64, Site>, String> {
    let code = Code::of(program, function)?;
    let blank = Site { on_goroutine: function.on_goroutine.into(), ..Site::BLANK };
    let entry = first_probeable(program, function.body.start)?;
    let mut sites = BTreeMap::from([(entry, Site { enters: 1, ..blank })]);
    let trusts_frames = describes_epilogues(program, &code);
    let mut is_reserved = false;
    for (&address, instruction) in &code.instructions {
        let direct = |target: u64| match target {
            _ if (function.body.start..=entry).contains(&target) => jump::TO_ENTRY,
            _ if code.holds(target) => jump::NONE,
            _ => jump::OUT,
        };
        let (jump, condition) = match instruction.flow {
            Flow::Return => (jump::OUT, Some(Condition::ALWAYS)),
            Flow::Jump(target) => (direct(target), Some(Condition::ALWAYS)),
            Flow::Branch(target, condition) => (direct(target), condition),
            // With the frame still there it is no tail call. A breakpoint on an interpreter's dispatch would cost much.
            Flow::Indirect(_) if trusts_frames && program.has_frame(address) == Some(true) => (jump::NONE, None),
            Flow::Indirect(_) => (jump::INDIRECT, Some(Condition::ALWAYS)),
            _ => (jump::NONE, None),
        };
        if jump != jump::NONE {
            let condition = condition.filter(|_| instruction.can_be_probed && !is_reserved);
            let refusal = || format!("the kernel cannot safely probe its jump at {}", code.place(address));
            let site = sites.entry(address).or_insert(blank);
            (site.jump, site.condition) = (jump, condition.ok_or_else(refusal)?);
            site.is_tail_call = (jump == jump::OUT && instruction.flow != Flow::Return).into();
            if let Flow::Indirect(destination) = instruction.flow {
                (site.destination, site.parts) = (destination, parts_from(address, &code)?);
            }
        }
        is_reserved = instruction.reserves.unwrap_or(is_reserved && instruction.flow != Flow::Return);
    }
    if sites.len() > MOST_SITES {
        return Err(format!("it has {} exits, and at most {MOST_SITES} can be probed", sites.len() - 1));
    }
    sites.keys().try_for_each(|&address| check_is_code(address, &code))?;
    Ok(sites)
}

/// The entry, or the first instruction after it that can be probed. The stack must be the same there.
fn first_probeable(program: &dyn Program, mut address: u64) -> Result<u64, String> {
    loop {
        match program.decode(address) {
            Some(instruction) if instruction.can_be_probed => return Ok(address),
            Some(Instruction { len, flow: Flow::Next | Flow::Padding, reserves: None, moves_stack: false, .. }) => {
                address += len
            }
            _ => return Err("the kernel cannot safely probe its first instruction".into()),
        }
    }
}

/// Whether the unwind table follows the frame as it is taken down. Some compilers describe only how it is built.
fn describes_epilogues(program: &dyn Program, code: &Code) -> bool {
    let returns = || code.instructions.iter().filter(|(_, it)| it.flow == Flow::Return).map(|(&address, _)| address);
    returns().all(|address| program.has_frame(address) == Some(false))
        && returns().any(|address| program.has_frame(address.wrapping_sub(1)) == Some(true))
}

fn parts_from(address: u64, code: &Code) -> Result<[Part; PARTS], String> {
    if code.parts.len() > PARTS {
        return Err(format!("it has an indirect jump at {}, and over {PARTS} parts", code.place(address)));
    }
    let part = |range: &Range<u64>| Part { start: range.start.wrapping_sub(address), len: range.end - range.start };
    Ok(std::array::from_fn(|index| code.parts.get(index).map(part).unwrap_or_default()))
}

/// Checks that a breakpoint at `address` changes no data, and no instruction but the one that begins there.
fn check_is_code(address: u64, code: &Code) -> Result<(), String> {
    const LONGEST_INSTRUCTION: u64 = 15;
    let mut before = code.instructions.range(address.saturating_sub(LONGEST_INSTRUCTION)..address);
    if before.any(|(&start, instruction)| address - start < instruction.len) || code.data_end(address).is_some() {
        return Err(format!("the bytes at {} serve as more than one instruction, or as data", code.place(address)));
    }
    Ok(())
}
