//! Finding where Ruby's collector counts its runs, and where it says what it is doing.
//!
//! Nothing names the places, but two small exported functions read them. Only their x86-64 code is understood.

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use object::elf::EM_X86_64;
use profiler_common::runtimes::ruby::Layout;

use crate::binaries::image::{Part, RawSymbol};
use crate::runtimes::symbols;

const LONGEST_FUNCTION: u64 = 128;

/// Gives `layout` the collector's members, and the variable that leads to them.
pub fn place(file: &Part, layout: Layout) -> Option<Layout> {
    (file.headers.machine == EM_X86_64).then_some(())?;
    let [count, during] = symbols::exported(file, ["rb_gc_count", "rb_during_gc"]);
    let loads_of = |function: RawSymbol| {
        let code = file.at(function.address)?.get(..function.size.min(LONGEST_FUNCTION) as usize)?;
        Some(loads(code, function.address))
    };
    let (variable, [vm_collector, collector_flags, collector_count]) = chain(&loads_of(during?)?, &loads_of(count?)?)?;
    let vm = variable.map_or(layout.vm, |address| symbols::position(file, address));
    (vm != 0).then_some(Layout { vm, vm_collector, collector_flags, collector_count, ..layout })
}

/// The instructions up to the first return that load a value or an address.
fn loads(code: &[u8], address: u64) -> Vec<Instruction> {
    let all = Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter();
    all.take_while(|it| it.mnemonic() != Mnemonic::Ret).filter(|it| it.op1_kind() == OpKind::Memory).collect()
}

/// `during` loads the VM, its collector and that one's flags, and `count` ends by loading the count. This gives the three
/// offsets. It also gives the VM's variable if the code has its address, which it need not if that is exported.
fn chain(during: &[Instruction], count: &[Instruction]) -> Option<(Option<u64>, [u16; 3])> {
    let [first, .., collector, flags] = during else { return None };
    let offset = |load: &Instruction| {
        let is_member = ![Register::RIP, Register::RSP].contains(&load.memory_base());
        load.memory_displacement64().try_into().ok().filter(|&offset| is_member && offset != 0)
    };
    let count = count.last().filter(|load| load.memory_size().size() == 8)?;
    (flags.memory_size().size() == 1 && first.is_ip_rel_memory_operand()).then_some(())?;
    let is_variable = first.mnemonic() == Mnemonic::Lea || during.len() == 3;
    Some((is_variable.then(|| first.ip_rel_memory_address()), [offset(collector)?, offset(flags)?, offset(count)?]))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_variable_is_taken_only_where_the_code_has_its_address() {
        // mov (%rax), %rax; mov 0x450(%rax), %rax; movzbl 0x10(%rax), %eax; ret
        let rest = [0x48, 0x8b, 0, 0x48, 0x8b, 0x80, 0x50, 4, 0, 0, 0x0f, 0xb6, 0x40, 0x10, 0xc3];
        // mov 0x1b8(%rax), %rax; ret
        let count = loads(&[0x48, 0x8b, 0x80, 0xb8, 1, 0, 0, 0xc3], 0);
        let after = |opcode| chain(&loads(&[&[0x48, opcode, 5, 0, 1, 0, 0], &rest[..]].concat(), 0x1000), &count);
        let (lea, mov, offsets) = (0x8d, 0x8b, [0x450, 0x10, 0x1b8]);
        assert_eq!([after(lea), after(mov)], [Some((Some(0x1107), offsets)), Some((None, offsets))]);
        assert_eq!(chain(&loads(&rest, 0), &count), None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_code_can_be_searched(during: Vec<u8>, count: Vec<u8>) {
            prop_assert!(chain(&loads(&during, 0), &loads(&count, 0)).is_none_or(|(_, offsets)| !offsets.contains(&0)));
        }
    }
}
