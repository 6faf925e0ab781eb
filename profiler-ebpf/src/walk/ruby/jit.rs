//! Leaving the code that YJIT has compiled.
//!
//! However deep its Ruby frames are, it has one small native frame, with only what it has pushed. On x86-64 it has no frame
//! pointer, so the return address is looked for. On arm64 it has one. The frame has no name, and is not shown.

use profiler_common::unwind::{Arch, Registers, origin, unsigned};

use crate::kernel::arch::ARCH;
use crate::kernel::sys::{self, Loop};
use crate::walk::scratch::Scratch;
use crate::walk::window::Window;
use crate::walk::workspace::Workspace;
use crate::walk::{GO_ON, NATIVE};

/// Around a call, it may push every register that the callee need not keep.
const MOST_WORDS: u32 = 24;

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn leave_compiled_ruby(scratch: *mut Scratch, window: *mut Window, workspace: *mut Workspace) -> u64 {
    // SAFETY: each is a map value or null.
    let (Some(scratch), Some(window), Some(workspace)) =
        (unsafe { (scratch.as_mut(), window.as_mut(), workspace.as_mut()) })
    else {
        return NATIVE;
    };
    workspace.states.ruby.has_compiled = 1;
    workspace.states.ruby.may_be_unfinished |= u64::from(scratch.depth == 0);
    let pc = scratch.registers.pc;
    match ARCH {
        Arch::X86_64 => Search { scratch, window, workspace }.repeat(MOST_WORDS),
        Arch::Arm64 => _ = follow_frame_pointer(&mut scratch.registers, window, workspace),
    }
    if sys::load(&scratch.registers.pc) == pc { NATIVE } else { GO_ON }
}

#[inline(always)]
fn follow_frame_pointer(registers: &mut Registers, window: &mut Window, workspace: &Workspace) -> Option<()> {
    let record = Some(registers.fp).filter(|&fp| fp.wrapping_sub(registers.sp) < 8 * u64::from(MOST_WORDS))?;
    let (fp, pc) = (window.read(record)?, unsigned(ARCH, window.read(record + 8)?));
    let caller = Registers { pc, sp: record + 16, fp, lr: 0, origin: origin::TABLE };
    is_in_ruby(workspace, pc).then(|| sys::assign(registers, &caller))
}

#[inline(always)]
fn is_in_ruby(workspace: &Workspace, address: u64) -> bool {
    let super::State { layout, interpreter, .. } = &workspace.states.ruby;
    address.wrapping_sub(interpreter.bias).wrapping_sub(layout.code[0]) < layout.code[1]
}

/// Whether these eight bytes end in a call through a register, or through memory that a register points to.
#[inline(always)]
fn ends_in_indirect_call(bytes: u64) -> bool {
    let is_call = |length: u64, form: u64| bytes >> (64 - 8 * length) & 0xf8ff == form << 8 | 0xff;
    is_call(2, 0xd0) || is_call(2, 0x10) || is_call(3, 0x50) || is_call(4, 0x50) || is_call(6, 0x90)
}

struct Search<'a> {
    scratch: &'a mut Scratch,
    window: &'a mut Window,
    workspace: &'a mut Workspace,
}

impl Loop for Search<'_> {
    #[inline(always)]
    fn round(&mut self, index: u32) -> bool {
        let registers = &mut self.scratch.registers;
        let slot = registers.sp.wrapping_add(8 * u64::from(index));
        let Some(pc) = self.window.read(slot) else { return false };
        if !is_in_ruby(self.workspace, pc) || !self.workspace.read(pc - 8).is_some_and(ends_in_indirect_call) {
            return true;
        }
        // With `--yjit-perf` it has saved the frame pointer.
        if registers.fp == slot - 8 {
            registers.fp = self.window.word(slot - 8).unwrap_or(0);
        }
        (registers.pc, registers.sp, registers.origin) = (pc, slot + 8, origin::TABLE);
        false
    }
}
