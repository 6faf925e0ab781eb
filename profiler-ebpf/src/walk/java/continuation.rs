//! The frames of a virtual thread that are still in the Java heap.
//!
//! When a virtual thread is mounted, only its innermost frames are copied to its carrier's stack. The outermost of those
//! returns to a *barrier*. The others wait in a list of `StackChunk` objects, and after them come the carrier's own frames,
//! which begin with a `ContinuationEntry`.

use profiler_common::runtimes::java::references;
use profiler_common::unwind::{Arch, Registers, origin, unsigned};

use super::blob::find_java_blob;
use super::{INVALID, expected};
use crate::kernel::arch::ARCH;
use crate::kernel::sys;
use crate::walk::AGAIN;
use crate::walk::scratch::Scratch;
use crate::walk::window::Window;
use crate::walk::workspace::Workspace;

/// Members of a `ContinuationEntry`: the entry of an enclosing continuation, and the `Continuation` object.
const ENTRY_PARENT: u64 = 8;
const ENTRY_OBJECT: u64 = 16;
/// The arguments of the outermost frame lie between it and the entry. This many pairs of words are searched.
const MOST_ARGUMENTS: u64 = 40;
/// Chunks in a row that may be empty.
const MOST_EMPTY: u64 = 4;

#[repr(C)]
pub struct Chunk {
    /// Where the frames of the chunk that is being walked end, or 0 on a thread's own stack.
    pub end: u64,
    /// The next chunk, or 0.
    next: u64,
    /// The frame of `enterSpecial`.
    carrier_pc: u64,
    carrier_sp: u64,
}

#[inline(always)]
pub fn is_barrier(workspace: &mut Workspace, pc: u64) -> bool {
    let variable = workspace.states.java.layout.continuations.barrier_variable;
    variable != 0 && workspace.read(variable) == Some(pc)
}

/// Moves the registers from the barrier to the first frame in the heap.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn cross_barrier(scratch: *mut Scratch, window: *mut Window, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(window), Some(workspace)) =
        (unsafe { (scratch.as_mut(), window.as_mut(), workspace.as_mut()) })
    else {
        return INVALID;
    };
    find_entry(scratch, window, workspace).map_or(INVALID, |()| take_next_chunk(scratch, workspace))
}

#[inline(always)]
fn find_entry(scratch: &Scratch, window: &mut Window, workspace: &mut Workspace) -> Option<()> {
    let pc = workspace.read(workspace.states.java.layout.continuations.carrier_variable)?;
    (find_java_blob(workspace, pc) != 0).then_some(())?;
    let state = &mut workspace.states.java;
    (state.chunk.carrier_pc, state.chunk.carrier_sp) = (pc, scratch.registers.sp & !15);
    for _ in 0..sys::opaque(MOST_ARGUMENTS) {
        sys::forget_memory(state, window);
        let entry = state.chunk.carrier_sp;
        let (parent, object) = (window.read(entry + ENTRY_PARENT)?, window.read(entry + ENTRY_OBJECT)?);
        let caller = unsigned(ARCH, window.read(entry + state.blob.frame_bytes(&state.layout) - 8)?);
        if (parent == 0 || parent.wrapping_sub(entry) < 1 << 20)
            && object != 0
            && state.layout.heap_of(caller).is_some()
        {
            let tail = object.wrapping_add(state.layout.continuations.tail.into());
            workspace.states.java.chunk.next = read_reference(workspace, tail)?;
            // A barrier stands for at least one frame.
            return (workspace.states.java.chunk.next != 0).then_some(());
        }
        state.chunk.carrier_sp += 16;
    }
    None
}

#[inline(always)]
fn read_reference(workspace: &mut Workspace, field: u64) -> Option<u64> {
    let word = workspace.read(field)?;
    let layout = &workspace.states.java.layout.continuations;
    Some(match layout.references {
        references::COMPRESSED if word as u32 == 0 => 0,
        references::COMPRESSED => layout.compressed_base + (u64::from(word as u32) << (layout.compressed_shift % 8)),
        references::COLOURED if ARCH == Arch::Arm64 || word >> 16 == 0 => word >> 16,
        // On x86 the address begins just above the one bit that is set among bits 12 to 15.
        references::COLOURED => word >> (13 + (word >> 13 & 1) + 2 * (word >> 14 & 1) + 3 * (word >> 15 & 1)),
        _ => word,
    })
}

/// Moves the registers to the first frame of the next chunk, or else to the carrier's.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn take_next_chunk(scratch: *mut Scratch, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(workspace)) = (unsafe { (scratch.as_mut(), workspace.as_mut()) }) else { return INVALID };
    workspace.states.java.expected = expected::JAVA_CALL;
    for _ in 0..sys::opaque(MOST_EMPTY) {
        let Chunk { end, next, carrier_pc, carrier_sp } = &mut workspace.states.java.chunk;
        if *next == 0 {
            let carrier = Registers { pc: *carrier_pc, sp: *carrier_sp, fp: 0, lr: 0, origin: origin::TABLE };
            sys::assign(&mut scratch.registers, &carrier);
            *end = 0;
            return AGAIN;
        }
        match enter_chunk(&mut scratch.registers, workspace) {
            Some(true) => return AGAIN,
            Some(false) if workspace.states.java.chunk.next != 0 => {}
            // A list never ends in an empty chunk. This is what is left of one that ZGC has moved, before it has mended the reference.
            Some(false) | None => break,
        }
    }
    INVALID
}

/// Says whether the chunk has any frames.
#[inline(always)]
fn enter_chunk(registers: &mut Registers, workspace: &mut Workspace) -> Option<bool> {
    workspace.spend(2)?;
    let (super::State { layout, chunk, .. }, buffer) = (&mut workspace.states.java, &mut workspace.buffer);
    let fields = &layout.continuations;
    buffer.fill(chunk.next, fields.chunk_stack.into())?;
    let bottom = match fields.chunk_bottom {
        0 => buffer.u32(fields.chunk_size).wrapping_sub(buffer.u32(fields.chunk_argsize)),
        offset => buffer.u32(offset),
    };
    let stack = chunk.next.wrapping_add(fields.chunk_stack.into());
    (registers.pc, registers.sp) =
        (unsigned(ARCH, buffer.u64(fields.chunk_pc)), stack + 8 * buffer.u32(fields.chunk_sp));
    (registers.origin, chunk.end) = (origin::TABLE, stack.wrapping_add(bottom << 3));
    let parent = chunk.next.wrapping_add(fields.chunk_parent.into());
    workspace.states.java.chunk.next = read_reference(workspace, parent)?;
    if registers.sp >= workspace.states.java.chunk.end {
        return Some(false);
    }
    let record = registers.sp - 16;
    registers.fp = record.wrapping_add(workspace.read(record)? << 3);
    Some(true)
}
