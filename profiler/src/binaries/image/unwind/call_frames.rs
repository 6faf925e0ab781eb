//! Entries from DWARF's call frame information, in `.eh_frame` or `.debug_frame`.

use std::ops::Range;

use anyhow::{Result, ensure};
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DebugFrame, EhFrame, EhFrameHdr, EndianSlice, LittleEndian, Operation,
    RegisterRule, UnwindContext, UnwindExpression, UnwindSection, UnwindTableRow,
};
use profiler_common::unwind::program::{CFA, REGISTERS, RETURN, TEMPORARY, ZERO, opcode};
use profiler_common::unwind::{Arch, Register, Rule, origin};

use super::recipe::Recipe;
use super::{Rows, machine_code};
use crate::binaries::image::Part;

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

const MOST_BYTES: u64 = 64 << 20;
const LONGEST_EXPRESSION: usize = 32;

/// The words of `struct pt_regs` for DWARF's registers, on x86-64 and for 32-bit x86.
const X86_64: [Register; 17] = [10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16];
const X86_32: [Register; 9] = [10, 11, 12, 5, 19, 4, 13, 14, 16];

/// The address and the bytes of `.eh_frame`. A file without section headers points at its start from its index.
fn find_eh_frame(binary: &Part) -> Option<(u64, &[u8])> {
    if let Some(section) = binary.headers.section(".eh_frame") {
        return Some((section.addresses.start, section.of(binary.bytes())));
    }
    let index = binary.headers.eh_frame_index?;
    let bases = BaseAddresses::default().set_eh_frame_hdr(index);
    let parsed = EhFrameHdr::new(binary.at(index)?, LittleEndian).parse(&bases, binary.headers.word_bytes()).ok()?;
    let start = parsed.eh_frame_ptr().direct().ok()?;
    Some((start, binary.at(start)?))
}

/// Adds the functions of the binary's `.eh_frame`.
pub fn add_eh_frame(rows: &mut Rows) -> Result<()> {
    let claimed = rows.binary.headers.section(".eh_frame").map_or(0, |it| it.offsets.end - it.offsets.start);
    ensure!(claimed <= MOST_BYTES, "its .eh_frame is over {} MiB", MOST_BYTES >> 20);
    let Some((address, bytes)) = find_eh_frame(rows.binary) else { return Ok(()) };
    let mut section = EhFrame::new(bytes, LittleEndian);
    section.set_address_size(rows.binary.headers.word_bytes());
    section.set_vendor(vendor(rows.recipe.arch));
    add(rows, &section, &BaseAddresses::default().set_eh_frame(address))
}

/// Adds the functions of the `.debug_frame` in `file`, which is the binary or its debug file.
pub fn add_debug_frame(rows: &mut Rows, file: &Part) -> Result<()> {
    let Ok(bytes) = file.inflated(".debug_frame") else { return Ok(()) };
    let mut section = DebugFrame::new(&bytes, LittleEndian);
    section.set_address_size(rows.binary.headers.word_bytes());
    section.set_vendor(vendor(rows.recipe.arch));
    add(rows, &section, &BaseAddresses::default())
}

fn vendor(arch: Arch) -> gimli::Vendor {
    if arch == Arch::Arm64 { gimli::Vendor::AArch64 } else { gimli::Vendor::Default }
}

fn add<'a, S: UnwindSection<Bytes<'a>>>(rows: &mut Rows, section: &S, bases: &BaseAddresses) -> Result<()> {
    let (mut context, mut entries) = (UnwindContext::new(), section.entries(bases));
    // What was read before any damage is still good.
    while let Ok(Some(entry)) = entries.next() {
        let CieOrFde::Fde(partial) = entry else { continue };
        let Ok(function) = partial.parse(S::cie_from_offset) else { continue };
        let Range { start, end } = function.initial_address()..function.end_address();
        // While the kernel resumes a thread, its address is in the padding after the system call.
        let padding = u64::from(function.is_signal_trampoline() && end % 16 != 0);
        if !rows.add_function(start..end.saturating_add(padding))? || rows.sink.is_none() {
            continue;
        }
        // arm64's kernels describe only a part of this frame.
        let resumes = |at| rows.binary.at(at).is_some_and(|code| machine_code::is_signal_return(Arch::Arm64, code));
        if function.is_signal_trampoline() && (resumes(start) || resumes(start.wrapping_add(4))) {
            rows.add(start.wrapping_sub(1), Recipe::signal)?;
            continue;
        }
        let dialect = Dialect {
            section,
            arch: rows.recipe.arch,
            word_bytes: rows.binary.headers.word_bytes(),
            link: function.cie().return_address_register(),
            origin: if function.is_signal_trampoline() { origin::INTERRUPT } else { origin::TABLE },
        };
        let mut table = function.rows(section, bases, &mut context).ok();
        let mut done = start;
        while let Some(Ok(Some(row))) = table.as_mut().map(|table| table.next_row()) {
            if row.start_address() >= row.end_address().min(end) {
                continue;
            }
            done = row.end_address();
            if row.register(dialect.link) != Some(RegisterRule::Undefined) {
                rows.add(row.start_address(), |recipe| recipe.entry(|recipe| dialect.write(recipe, row)))?;
                continue;
            }
            rows.add(row.start_address(), |recipe| recipe.only(Rule::ROOT))?;
            rows.fiber_roots.push(row.start_address());
        }
        if done < end {
            rows.add(done, |recipe| recipe.only(Rule::LOST))?;
        }
    }
    Ok(())
}

/// What gives the rows of one function their meaning.
struct Dialect<'a, S> {
    section: &'a S,
    arch: Arch,
    word_bytes: u8,
    /// The column of the return address.
    link: gimli::Register,
    origin: u64,
}

/// A register plus a constant.
type Value = (Register, i64);

impl<'a, S: UnwindSection<Bytes<'a>>> Dialect<'_, S> {
    fn register(&self, gimli::Register(number): gimli::Register) -> Option<Register> {
        match (self.arch, self.word_bytes) {
            (Arch::X86_64, 8) => X86_64.get(usize::from(number)).copied(),
            (Arch::X86_64, _) => X86_32.get(usize::from(number)).copied(),
            (Arch::Arm64, _) => u8::try_from(number).ok().filter(|&number| number <= self.arch.pc()),
        }
    }

    fn load(&self, recipe: &mut Recipe, target: Register, (base, offset): Value) -> Option<()> {
        recipe.push(if self.word_bytes == 8 { opcode::LOAD } else { opcode::LOAD_32 }, target, base, (ZERO, offset))
    }

    fn write(&self, recipe: &mut Recipe, row: &UnwindTableRow<usize>) -> Option<u64> {
        let (base, offset) = match *row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => (self.register(register)?, offset),
            CfaRule::Expression(expression) => self.evaluate(recipe, expression, Vec::new())?,
        };
        recipe.add(CFA, base, offset)?;
        match row.register(self.link) {
            None | Some(RegisterRule::SameValue) => {
                recipe.add(RETURN, self.register(self.link).filter(|&link| link != self.arch.pc())?, 0)?;
            }
            Some(rule) => self.restore(recipe, RETURN, &rule)?,
        }
        let (mut fp, mut sp) = (None, None);
        for (column, rule) in row.registers().filter(|(column, _)| *column != self.link) {
            match self.register(*column) {
                Some(register) if register == self.arch.fp() => fp = Some(rule),
                Some(register) if register == self.arch.sp() => sp = Some(rule),
                Some(register) if register != self.arch.pc() => {
                    recipe.optionally(|it| self.restore(it, register, rule))
                }
                _ => {}
            }
        }
        // These come last, since the others may be found through them.
        for (target, rule) in [(self.arch.fp(), fp), (CFA, sp)] {
            rule.map_or(Some(()), |rule| self.restore(recipe, target, rule))?;
        }
        Some(self.origin)
    }

    fn restore(&self, recipe: &mut Recipe, target: Register, rule: &RegisterRule<usize>) -> Option<()> {
        match *rule {
            RegisterRule::SameValue | RegisterRule::Undefined => Some(()),
            RegisterRule::Offset(offset) => self.load(recipe, target, (CFA, offset)),
            RegisterRule::ValOffset(offset) => recipe.add(target, CFA, offset),
            RegisterRule::Register(other) => recipe.add(target, self.register(other)?, 0),
            RegisterRule::Expression(expression) => {
                let address = self.evaluate(recipe, expression, vec![(CFA, 0)])?;
                self.load(recipe, target, address)
            }
            RegisterRule::ValExpression(expression) => {
                let (base, offset) = self.evaluate(recipe, expression, vec![(CFA, 0)])?;
                recipe.add(target, base, offset)
            }
            _ => None,
        }
    }

    /// Adds the operations that work out `expression`, which starts with `stack`.
    fn evaluate(
        &self,
        recipe: &mut Recipe,
        expression: UnwindExpression<usize>,
        mut stack: Vec<Value>,
    ) -> Option<Value> {
        let encoding = gimli::Encoding { address_size: self.word_bytes, format: gimli::Format::Dwarf32, version: 4 };
        let mut operations = expression.get(self.section).ok()?.operations(encoding);
        let mut temporaries = TEMPORARY..REGISTERS as Register;
        for _ in 0..LONGEST_EXPRESSION {
            let Some(operation) = operations.next().ok()? else { return stack.pop() };
            let value = match operation {
                Operation::RegisterOffset { register, offset, .. } => (self.register(register)?, offset),
                Operation::UnsignedConstant { value } => (ZERO, value as i64),
                Operation::SignedConstant { value } => (ZERO, value),
                Operation::PlusConstant { value } => {
                    stack.pop().map(|(base, sum)| (base, sum.wrapping_add(value as i64)))?
                }
                Operation::Pick { index } => *stack.iter().nth_back(index.into())?,
                Operation::Nop => continue,
                Operation::Drop => {
                    stack.pop()?;
                    continue;
                }
                Operation::Deref { size, .. } if size == self.word_bytes => {
                    let target = temporaries.next()?;
                    self.load(recipe, target, stack.pop()?).map(|()| (target, 0))?
                }
                binary => {
                    let opcode = match binary {
                        Operation::Plus => opcode::ADD,
                        Operation::Minus => opcode::SUBTRACT,
                        Operation::Mul => opcode::MULTIPLY,
                        Operation::And => opcode::AND,
                        Operation::Shl => opcode::SHIFT_LEFT,
                        Operation::Ge => opcode::AT_LEAST,
                        _ => return None,
                    };
                    let (right, (mut left, offset), target) = (stack.pop()?, stack.pop()?, temporaries.next()?);
                    if offset != 0 {
                        recipe.add(target, std::mem::replace(&mut left, target), offset)?;
                    }
                    recipe.push(opcode, target, left, right).map(|()| (target, 0))?
                }
            };
            stack.push(value);
        }
        None
    }
}
