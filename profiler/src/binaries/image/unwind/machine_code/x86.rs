//! Decoding x86-64, with iced.

use iced_x86::{
    Code, ConditionCode, DecoderOptions, FlowControl, InstructionInfoFactory, InstructionInfoOptions, Mnemonic,
    OpAccess, OpKind,
};
use profiler_common::unwind::{Arch, Register};

use super::instruction::{Callee, Decoder, Effect, Flow, Instruction};

const SP: Register = Arch::X86_64.sp();
const FP: Register = Arch::X86_64.fp();

/// The words of `struct pt_regs`, in the order in which instructions number the registers.
const WORDS: [Register; 16] = [10, 11, 12, 5, 19, 4, 13, 14, 9, 8, 7, 6, 3, 2, 1, 0];

pub struct X86<'a> {
    decoder: iced_x86::Decoder<'a>,
    code: &'a [u8],
    last: iced_x86::Instruction,
    factory: InstructionInfoFactory,
    /// By `Code`, once that has been met. Asking the factory takes longer than decoding.
    writes: Vec<Option<Writes>>,
}

/// Which general registers the instructions with one opcode write.
#[derive(Clone, Copy)]
enum Writes {
    Nothing,
    FirstOperand,
    Others,
}

fn is_written(access: OpAccess) -> bool {
    !matches!(access, OpAccess::None | OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess)
}

impl Default for X86<'_> {
    fn default() -> Self {
        let decoder = iced_x86::Decoder::new(64, &[], DecoderOptions::NONE);
        Self {
            decoder,
            code: &[],
            last: Default::default(),
            factory: InstructionInfoFactory::new(),
            writes: vec![None; Code::values().len()],
        }
    }
}

fn word(register: iced_x86::Register) -> Option<Register> {
    register.is_gpr64().then(|| WORDS[register.number()])
}

impl<'a> Decoder<'a> for X86<'a> {
    const ARCH: Arch = Arch::X86_64;

    fn seek(&mut self, code: &'a [u8], address: u64) {
        // Moving within the same code is quicker than making a decoder.
        match self
            .code
            .len()
            .checked_sub(code.len())
            .filter(|_| self.code.as_ptr_range().end == code.as_ptr_range().end)
        {
            Some(position) if self.decoder.set_position(position).is_ok() => self.decoder.set_ip(address),
            _ => {
                (self.decoder, self.code) = (iced_x86::Decoder::with_ip(64, code, address, DecoderOptions::NONE), code)
            }
        }
    }

    #[inline(always)]
    fn decode(&mut self) -> Option<Instruction> {
        // Zeros would decode as additions, the last of which might swallow the start of a function.
        let (rest, next) = (&self.code[self.decoder.position()..], self.decoder.ip().wrapping_add(1));
        if rest.starts_with(&[0, 0]) || rest.starts_with(&[0]) && next % 16 == 0 {
            self.seek(&rest[1..], next);
            self.last = Default::default();
            return Some(Instruction { len: 1, flow: Flow::Filler, takes_address: None });
        }
        self.decoder.decode_out(&mut self.last);
        let last = &self.last;
        let takes_address = last.code() == Code::Lea_r64_m && last.is_ip_rel_memory_operand();
        let takes_address = takes_address.then(|| last.ip_rel_memory_address());
        Some(Instruction { len: last.len() as u64, flow: flow(last)?, takes_address })
    }

    fn effects(&mut self, mut apply: impl FnMut(Effect)) {
        if exact_effects(&self.last, &mut apply).is_some() {
            return;
        }
        let first = (self.last.op0_kind() == OpKind::Register)
            .then(|| word(self.last.op0_register().full_register()))
            .flatten();
        let known = &mut self.writes[self.last.code() as usize];
        match known {
            Some(Writes::Nothing) => {}
            Some(Writes::FirstOperand) => first.into_iter().for_each(|written| apply(Effect::Clobber(written))),
            _ => {
                let info = self.factory.info_options(&self.last, InstructionInfoOptions::NO_MEMORY_USAGE);
                let writes_first = is_written(info.op0_access());
                let mut writes_others = is_written(info.op1_access());
                for used in info.used_registers().iter().filter(|used| is_written(used.access())) {
                    let Some(written) = word(used.register().full_register()) else { continue };
                    writes_others |= !writes_first || Some(written) != first;
                    apply(Effect::Clobber(written));
                }
                let simple = if writes_first { Writes::FirstOperand } else { Writes::Nothing };
                known.get_or_insert(if writes_others { Writes::Others } else { simple });
            }
        }
    }
}

#[inline(always)]
fn flow(instruction: &iced_x86::Instruction) -> Option<Flow> {
    let target = (instruction.op0_kind() == OpKind::NearBranch64).then(|| instruction.near_branch64());
    Some(match (instruction.flow_control(), instruction.mnemonic(), target) {
        _ if instruction.is_invalid() => return None,
        (FlowControl::Next, Mnemonic::Nop, _) => Flow::Nop,
        (_, Mnemonic::Int3, _) => Flow::Filler,
        (FlowControl::Exception, ..) | (_, Mnemonic::Hlt, _) => Flow::Trap,
        (FlowControl::Next, ..) | (FlowControl::XbeginXabortXend, _, None) => Flow::Next,
        (FlowControl::Call, _, Some(target)) => Flow::Call(Callee::At(target)),
        (FlowControl::Call | FlowControl::Interrupt, ..) => Flow::SystemCall,
        (FlowControl::IndirectCall, ..) if instruction.is_ip_rel_memory_operand() => {
            Flow::Call(Callee::Through(instruction.ip_rel_memory_address()))
        }
        (FlowControl::IndirectCall, ..) => Flow::Call(Callee::Unknown),
        (FlowControl::Return, Mnemonic::Ret, _) => Flow::Return(Arch::X86_64.pc()),
        (FlowControl::UnconditionalBranch, _, Some(target)) => Flow::Jump(target),
        (FlowControl::ConditionalBranch | FlowControl::XbeginXabortXend, _, Some(target)) => {
            let code = instruction.condition_code();
            Flow::Branch(
                target,
                matches!(code, ConditionCode::e | ConditionCode::ne).then_some(code == ConditionCode::e),
            )
        }
        // A jump through a fixed slot is a tail call, like any other to an address outside the code.
        (FlowControl::IndirectBranch, ..) if instruction.is_ip_rel_memory_operand() => {
            Flow::Jump(instruction.ip_rel_memory_address())
        }
        (FlowControl::IndirectBranch, ..) if instruction.is_jmp_near_indirect() => Flow::IndirectJump,
        _ => return None,
    })
}

/// Applies all effects of an instruction that may build or take down a frame. Gives `None`, and applies none, for any other.
fn exact_effects(instruction: &iced_x86::Instruction, apply: &mut impl FnMut(Effect)) -> Option<()> {
    let register =
        |operand| word(instruction.op_register(operand)).filter(|_| instruction.op_kind(operand) == OpKind::Register);
    let memory = || {
        let is_plain = instruction.memory_index() == iced_x86::Register::None && !instruction.has_segment_prefix();
        Some((word(instruction.memory_base()).filter(|_| is_plain)?, instruction.memory_displacement64() as i64))
    };
    let move_stack = |amount| Effect::Add { to: SP, from: SP, amount };
    let immediate = || instruction.immediate(1) as i64;
    match instruction.code() {
        _ if instruction.mnemonic() == Mnemonic::Push || instruction.code() == Code::Pushfq => {
            apply(move_stack(instruction.stack_pointer_increment().into()));
            register(0)
                .filter(|&from| from != SP)
                .into_iter()
                .for_each(|from| apply(Effect::Store { from, base: SP, offset: 0 }));
        }
        Code::Pop_r64 | Code::Pop_rm64 | Code::Popfq => {
            register(0).into_iter().for_each(|to| apply(Effect::Load { to, base: SP, offset: 0 }));
            if register(0) != Some(SP) {
                apply(move_stack(8));
            }
        }
        Code::Leaveq => {
            let effects = [Effect::Add { to: SP, from: FP, amount: 0 }, Effect::Load { to: FP, base: SP, offset: 0 }];
            effects.into_iter().chain([move_stack(8)]).for_each(apply);
        }
        Code::Call_rel32_64 | Code::Call_rm64 | Code::Retnq | Code::Retnq_imm16 | Code::INVALID => {}
        Code::Mov_rm64_r64 | Code::Mov_r64_rm64 => apply(match (register(0), register(1)) {
            (Some(to), Some(from)) => Effect::Add { to, from, amount: 0 },
            (Some(to), None) => {
                memory().map_or(Effect::Clobber(to), |(base, offset)| Effect::Load { to, base, offset })
            }
            (None, from) => memory().zip(from).map(|((base, offset), from)| Effect::Store { from, base, offset })?,
        }),
        Code::Lea_r64_m => {
            apply(memory().zip(register(0)).map(|((from, amount), to)| Effect::Add { to, from, amount })?)
        }
        Code::Add_rm64_imm8 | Code::Add_rm64_imm32 | Code::Add_RAX_imm32 => {
            apply(register(0).map(|to| Effect::Add { to, from: to, amount: immediate() })?);
        }
        Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32 | Code::Sub_RAX_imm32 => {
            apply(register(0).map(|to| Effect::Add { to, from: to, amount: -immediate() })?);
        }
        Code::Cmp_rm64_r64 | Code::Cmp_r64_rm64 => apply(Effect::Compare(register(0)?, register(1)?)),
        Code::Xor_rm32_r32 | Code::Xor_r32_rm32 | Code::Xor_rm64_r64 | Code::Xor_r64_rm64
            if instruction.op0_register() == instruction.op1_register() =>
        {
            apply(Effect::Constant { to: word(instruction.op0_register().full_register())?, value: 0 });
        }
        _ => return None,
    }
    Some(())
}
