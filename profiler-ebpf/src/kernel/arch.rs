//! The layout of `struct pt_regs`.

use profiler_common::unwind::{Arch, Registers, origin, unsigned};

use super::sys::{self, Typed};

#[cfg(bpf_target_arch = "x86_64")]
mod layout {
    pub const ARCH: super::Arch = super::Arch::X86_64;
    /// Those that hold a register. The kernel stack may end right after them.
    pub const WORDS: usize = 20;
    pub const FP: u32 = 32;
    pub const LR: u32 = FP;
    pub const PC: u32 = 128;
    pub const SP: u32 = 152;
    /// `cs`, and its value for 64-bit user code.
    pub const MODE: u32 = 136;
    pub const MODE_MASK: u64 = 0xffff;
    pub const USER_64: u64 = 0x33;
    pub const FLAGS: u32 = 144;
    /// Where Go keeps the address of the running goroutine: `r14`.
    pub const GOROUTINE: u32 = 8;
    /// Registers of HotSpot's interpreter: `r13`, `rbx` and `rax`.
    pub const JAVA_BYTECODE: u32 = 16;
    pub const JAVA_RESTORED_SP: u32 = 40;
    pub const JAVA_METHOD: u32 = JAVA_RESTORED_SP;
    pub const JAVA_RETURN: u32 = 80;
    /// The number of a system call, which is negative after any other entry; its first four arguments; and its result.
    pub const SYSCALL: u32 = 120;
    pub const ARGUMENTS: [u32; 4] = [112, 104, 96, 56];
    pub const RESULT: u32 = 80;
    /// The first three arguments of a C function.
    pub const CALL_ARGUMENTS: [u32; 3] = [112, 104, 96];
    pub const FUTEX: i32 = 202;
    /// `execve` and `execveat`.
    pub const EXECS: [i32; 2] = [59, 322];
}

#[cfg(bpf_target_arch = "aarch64")]
mod layout {
    pub const ARCH: super::Arch = super::Arch::Arm64;
    pub const WORDS: usize = 33;
    pub const FP: u32 = 232;
    pub const LR: u32 = 240;
    pub const SP: u32 = 248;
    pub const PC: u32 = 256;
    /// `pstate`, and its value for 64-bit user code.
    pub const MODE: u32 = 264;
    pub const MODE_MASK: u64 = 0x1f;
    pub const USER_64: u64 = 0;
    pub const FLAGS: u32 = MODE;
    /// `x28`.
    pub const GOROUTINE: u32 = 224;
    /// `x22`, `x20`, `x12` and the link register.
    pub const JAVA_BYTECODE: u32 = 176;
    pub const JAVA_RESTORED_SP: u32 = 160;
    pub const JAVA_METHOD: u32 = 96;
    pub const JAVA_RETURN: u32 = LR;
    pub const SYSCALL: u32 = 280;
    pub const ARGUMENTS: [u32; 4] = [272, 8, 16, 24];
    pub const RESULT: u32 = 0;
    pub const CALL_ARGUMENTS: [u32; 3] = [0, 8, 16];
    pub const FUTEX: i32 = 98;
    pub const EXECS: [i32; 2] = [221, 281];
}

pub use layout::*;

/// Whether these are the registers of kernel code, which lives in the upper half of the address space.
#[inline(always)]
pub fn in_kernel(saved: Typed) -> bool {
    saved.get::<i64>(PC) < 0
}

/// Whether these are the registers of a 64-bit program.
#[inline(always)]
pub fn is_64_bit(saved: Typed) -> bool {
    sys::peek::<u64>(saved.address(), MODE) & MODE_MASK == USER_64
}

/// The number of the system call with which these registers entered the kernel. It is negative if they did so otherwise.
#[inline(always)]
pub fn syscall(saved: Typed) -> i32 {
    saved.get(SYSCALL)
}

/// Whether they are in a system call that has not yet given its result.
#[inline(always)]
pub fn is_in_syscall(saved: Typed) -> bool {
    const ENOSYS: i64 = 38;
    let before = if ARCH == Arch::X86_64 { -ENOSYS } else { saved.get(ARGUMENTS[0]) };
    syscall(saved) >= 0 && saved.get::<i64>(RESULT) == before
}

/// Starts a walk from saved registers.
#[inline(always)]
pub fn start(saved: Typed, registers: &mut Registers) {
    registers.pc = saved.get(PC);
    registers.sp = saved.get(SP);
    registers.fp = saved.get(FP);
    registers.lr = saved.get(LR);
    registers.origin = origin::INTERRUPT;
}

/// Moves from an exit of a function, where it has taken its frame down, to its caller.
#[inline(always)]
pub fn leave(registers: &mut Registers) {
    if ARCH == Arch::X86_64 {
        registers.pc = sys::peek_user(registers.sp).unwrap_or(0);
        registers.sp += 8;
    } else {
        registers.pc = unsigned(ARCH, registers.lr);
    }
    registers.origin = origin::TABLE;
}
