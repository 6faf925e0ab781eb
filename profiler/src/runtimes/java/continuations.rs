//! Where a VM keeps the frames of virtual threads. Its tables do not say, so this comes from its library's symbols.

use profiler_common::runtimes::java::{Continuations, references};

use super::tables::Tables;
use crate::runtimes::Memory;

pub const FIRST_VERSION: u64 = 20;
/// From this version on, ZGC always has generations.
const ONLY_GENERATIONAL_ZGC: u64 = 24;

pub const VARIABLES: [&str; 13] = [
    "_ZN12StubRoutines19_cont_returnBarrierE",
    "_ZN17ContinuationEntry10_return_pcE",
    "_ZN28jdk_internal_vm_Continuation12_tail_offsetE",
    "_ZN26jdk_internal_vm_StackChunk14_parent_offsetE",
    "_ZN26jdk_internal_vm_StackChunk10_pc_offsetE",
    "_ZN26jdk_internal_vm_StackChunk10_sp_offsetE",
    "_ZN23InstanceStackChunkKlass16_offset_of_stackE",
    "_ZN26jdk_internal_vm_StackChunk12_size_offsetE",
    "_ZN26jdk_internal_vm_StackChunk14_bottom_offsetE",
    "_ZN26jdk_internal_vm_StackChunk15_argsize_offsetE",
    "UseCompressedOops",
    "UseZGC",
    "ZGenerational",
];

/// `variables` has the address of each of [`VARIABLES`], or 0. While the VM is starting, the result has no `tail`.
pub fn read(variables: &[u64; VARIABLES.len()], tables: &Tables, major: u64, memory: &Memory) -> Option<Continuations> {
    let [barrier, carrier, tail, parent, pc, sp, stack, size, bottom, argsize, compressed, z, generational] =
        *variables;
    let present = |address: u64| Some(address).filter(|&address| address != 0);
    let offset = |address| memory.read::<u16>(present(address)?);
    let is_set = |address| present(address).and_then(|address| memory.read::<u8>(address)) == Some(1);
    let of_oops =
        |member: &str| tables.address(&format!("CompressedOops::{member} CompressedOops::_narrow_oop.{member}"));
    let chunk_stack = offset(stack)?;
    offset(bottom).or(offset(argsize))?;
    Some(Continuations {
        barrier_variable: present(barrier)?,
        carrier_variable: present(carrier)?,
        compressed_base: memory.word(of_oops("_base").ok()?)?,
        compressed_shift: memory.read(of_oops("_shift").ok()?)?,
        references: match is_set(compressed) {
            true => references::COMPRESSED,
            false if is_set(z) && (is_set(generational) || major >= ONLY_GENERATIONAL_ZGC) => references::COLOURED,
            false => references::PLAIN,
        },
        tail: if chunk_stack == 0 { 0 } else { offset(tail)? },
        chunk_parent: offset(parent)?,
        chunk_pc: offset(pc)?,
        chunk_sp: offset(sp)?,
        chunk_stack,
        chunk_bottom: offset(bottom).unwrap_or(0),
        chunk_size: offset(size)?,
        chunk_argsize: offset(argsize).unwrap_or(0),
        padding: [0; 2],
    })
}
