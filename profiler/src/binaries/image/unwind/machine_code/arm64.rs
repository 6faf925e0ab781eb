//! Decoding arm64, with yaxpeax.

use profiler_common::unwind::{Arch, Register};
use yaxpeax_arch::{Decoder as _, U8Reader};
use yaxpeax_arm::armv8::a64::{self, InstDecoder, Opcode, Operand, ShiftStyle, SizeCode};

use super::instruction::{Callee, Decoder, Effect, Flow, Instruction};

const SP: Register = Arch::Arm64.sp();
const NOP: u32 = 0xd503_201f;

#[derive(Default)]
pub struct Arm64<'a> {
    code: &'a [u8],
    address: u64,
    word: u32,
    /// `None` for an instruction of SVE, SME or another extension that the decoder lacks.
    last: Option<a64::Instruction>,
    /// By register: the page that `adrp` has last put there, until an addition or a load makes an address of it.
    pages: [Option<u64>; 32],
}

impl<'a> Decoder<'a> for Arm64<'a> {
    const ARCH: Arch = Arch::Arm64;

    fn seek(&mut self, code: &'a [u8], address: u64) {
        (self.code, self.address) = (code, address);
    }

    fn decode(&mut self) -> Option<Instruction> {
        let (bytes, rest) = self.code.split_first_chunk::<4>().filter(|_| self.address.is_multiple_of(4))?;
        let relative = |offset: i64| self.address.wrapping_add_signed(offset);
        self.word = u32::from_le_bytes(*bytes);
        self.last = InstDecoder::default().decode(&mut U8Reader::new(bytes)).ok();
        let operands = self.last.map_or([Operand::Nothing; 4], |last| last.operands);
        let target = operands.iter().find_map(|operand| match *operand {
            Operand::PCOffset(offset) => Some(relative(offset)),
            _ => None,
        });
        let flow = match self.last.map(|last| last.opcode) {
            _ if self.word == 0 => Flow::Filler,
            _ if self.word == NOP => Flow::Nop,
            // These bits mark the group of branches.
            None if self.word >> 26 & 7 == 0b101 => return None,
            Some(Opcode::UDF | Opcode::BRK | Opcode::HLT) => Flow::Trap,
            Some(Opcode::B) => Flow::Jump(target?),
            Some(Opcode::Bcc(code) | Opcode::BCcc(code)) => Flow::Branch(target?, (code < 2).then_some(code == 0)),
            Some(Opcode::CBZ | Opcode::CBNZ | Opcode::TBZ | Opcode::TBNZ) => Flow::Branch(target?, None),
            Some(Opcode::BL) => Flow::Call(Callee::At(target?)),
            Some(Opcode::BLR | Opcode::BLRAA | Opcode::BLRAAZ | Opcode::BLRAB | Opcode::BLRABZ) => {
                Flow::Call(Callee::Unknown)
            }
            Some(Opcode::BR | Opcode::BRAA | Opcode::BRAAZ | Opcode::BRAB | Opcode::BRABZ) => Flow::IndirectJump,
            Some(Opcode::RET) => Flow::Return(whole(operands[0])?),
            Some(Opcode::RETAA | Opcode::RETAB) => Flow::Return(Arch::Arm64.lr()),
            Some(Opcode::SVC) => Flow::SystemCall,
            _ => Flow::Next,
        };
        let (page, next) = (self.address & !0xfff, relative(4));
        let takes_address = match (self.last.map(|last| last.opcode), operands) {
            (Some(Opcode::ADR), _) => target,
            (Some(Opcode::ADRP), [Operand::Register(_, to), Operand::PCOffset(offset), ..]) => {
                self.pages[usize::from(to) % 32] = Some(page.wrapping_add_signed(offset));
                None
            }
            (Some(Opcode::ADD), [_, Operand::RegisterOrSP(_, from), Operand::Immediate(offset), _]) => {
                self.pages[usize::from(from) % 32].take().map(|page| page.wrapping_add(offset.into()))
            }
            // This is how an address is taken from the global offset table.
            (Some(Opcode::LDR), [_, Operand::RegPreIndex(from, offset, false), ..]) => {
                self.pages[usize::from(from) % 32].take().map(|page| page.wrapping_add_signed(offset.into()))
            }
            _ => None,
        };
        (self.code, self.address) = (rest, next);
        Some(Instruction { len: 4, flow, takes_address })
    }

    fn effects(&mut self, mut apply: impl FnMut(Effect)) {
        match self.last {
            Some(last) => match arithmetic(&last) {
                Some(effect) => apply(effect),
                None => transfers(&last, &mut apply),
            },
            // Of SVE's instructions, only `addvl` and `addpl` write the stack pointer.
            None if self.word & 0xffa0_f000 == 0x0420_5000 => apply(Effect::Clobber(self.word as u8 & 31)),
            None => {}
        }
    }
}

/// The general register that an operand names, whatever its width. The zero register is none.
fn general(operand: Operand) -> Option<Register> {
    match operand {
        Operand::Register(_, number @ 0..31) | Operand::RegisterOrSP(_, number) => Some(number as Register),
        _ => None,
    }
}

fn whole(operand: Operand) -> Option<Register> {
    general(operand)
        .filter(|_| matches!(operand, Operand::Register(SizeCode::X, _) | Operand::RegisterOrSP(SizeCode::X, _)))
}

/// The one effect of an instruction that may help to build a frame without touching memory.
fn arithmetic(instruction: &a64::Instruction) -> Option<Effect> {
    let [first, second, third, _] = instruction.operands;
    let other = match third {
        Operand::RegShift(ShiftStyle::LSL | ShiftStyle::UXTX, 0, SizeCode::X, number) => Some(number as Register),
        other => whole(other),
    };
    let sign = if instruction.opcode == Opcode::SUB { -1 } else { 1 };
    Some(match (instruction.opcode, second, third) {
        (Opcode::ADD | Opcode::SUB, _, Operand::Immediate(amount)) => {
            Effect::Add { to: whole(first)?, from: whole(second)?, amount: sign * i64::from(amount) }
        }
        (Opcode::ADD | Opcode::SUB, _, Operand::ImmShift(amount, shift)) => {
            Effect::Add { to: whole(first)?, from: whole(second)?, amount: sign * (i64::from(amount) << shift) }
        }
        (Opcode::ADD | Opcode::SUB, ..) => Effect::AddRegister {
            to: whole(first)?,
            from: whole(second)?,
            other: other.filter(|&it| it != SP)?,
            factor: sign,
        },
        // As a second operand of these, number 31 is the zero register.
        (Opcode::ORR, Operand::Register(_, 31), _) if other == Some(SP) => {
            Effect::Constant { to: whole(first)?, value: 0 }
        }
        (Opcode::ORR, Operand::Register(_, 31), _) => Effect::Add { to: whole(first)?, from: other?, amount: 0 },
        (Opcode::MOVZ, Operand::ImmShift(value, shift), _) => {
            Effect::Constant { to: general(first)?, value: i64::from(value) << shift }
        }
        (Opcode::MOVK, Operand::ImmShift(value, shift), _) => Effect::Insert { to: general(first)?, value, shift },
        (Opcode::SUBS, ..) if general(first).is_none() => Effect::Compare(whole(second)?, other?),
        _ => return None,
    })
}

/// Applies the effects of any other instruction.
fn transfers(instruction: &a64::Instruction, apply: &mut impl FnMut(Effect)) {
    use Opcode::*;
    let operands = instruction.operands;
    // The base register and the offset from it. Then what is added to that register before the access, and after it.
    let address = operands.iter().find_map(|operand| match *operand {
        Operand::RegPreIndex(base, offset, false) => Some((base as Register, offset, 0, Some(0))),
        Operand::RegPreIndex(base, offset, true) => Some((base as Register, 0, offset, Some(0))),
        Operand::RegPostIndex(base, offset) => Some((base as Register, 0, 0, Some(offset))),
        Operand::RegPostIndexReg(base, _) => Some((base as Register, 0, 0, None)),
        _ => None,
    });
    let move_base =
        |base, amount: i32| (amount != 0).then_some(Effect::Add { to: base, from: base, amount: amount.into() });
    address.and_then(|(base, _, before, _)| move_base(base, before)).into_iter().for_each(&mut *apply);
    let written = match instruction.opcode {
        STP | STNP | STR | STUR | STLR | STRB | STRH | STURB | STURH | STLRB | STLRH | STLUR | STLURB | STLURH => 0..0,
        CBZ | CBNZ | TBZ | TBNZ | CCMP | CCMN | RET | BR | BLR | MSR | SYS(_) | STG | ST2G | STZG | STZ2G => 0..0,
        BRAA | BRAAZ | BRAB | BRABZ | BLRAA | BLRAAZ | BLRAB | BLRABZ => 0..0,
        // Signing an address changes only bits that a walk ignores.
        PACIA | PACIB | AUTIA | AUTIB | XPACI => 0..0,
        LDP | LDNP | LDPSW | LDXP | LDAXP => 0..2,
        SWP(_) | LDADD(_) | LDCLR(_) | LDEOR(_) | LDSET(_) | LDSMAX(_) | LDSMIN(_) | LDUMAX(_) | LDUMIN(_) => 1..2,
        _ => 0..1,
    };
    let (is_load, is_store) =
        (matches!(instruction.opcode, LDP | LDR | LDUR), matches!(instruction.opcode, STP | STR | STUR));
    // A pair may be loaded over its own base, which the other half still needs.
    let is_base_first = address.is_some_and(|(base, ..)| general(operands[0]) == Some(base));
    for index in if is_base_first { [1, 0] } else { [0, 1] } {
        let place = address.map(|(base, offset, ..)| (base, i64::from(offset) + 8 * index as i64));
        match (whole(operands[index]), place, general(operands[index])) {
            (Some(to), Some((base, offset)), _) if is_load => apply(Effect::Load { to, base, offset }),
            (Some(from), Some((base, offset)), _) if is_store => apply(Effect::Store { from, base, offset }),
            (.., Some(register)) if written.contains(&index) => apply(Effect::Clobber(register)),
            _ => {}
        }
    }
    let after =
        address.and_then(|(base, .., after)| after.map_or(Some(Effect::Clobber(base)), |it| move_base(base, it)));
    after.into_iter().for_each(apply);
}
