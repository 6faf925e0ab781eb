//! How much of its frame generated code has on the stack, and where its caller then is.
//!
//! At a call, a compiled method has its whole frame. A sample can also find it building that frame or taking it down, or
//! can land in a stub that says nothing of its frame. The instructions there suggest a [`Shape`]. The walk tries that
//! first, then the others, and keeps the one that leads on to valid frames.

use crate::unwind::{Arch, Registers, origin, unsigned};

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape(pub u64);

impl Shape {
    /// The whole frame, of the size that its blob gives.
    pub const WHOLE: Self = Self(0);
    /// Nothing but what the call left.
    pub const ENTERED: Self = Self(1);
    /// The frame pointer points at the frame.
    pub const LINKED: Self = Self(2);
    /// On the way into the interpreter, which gets its caller's stack pointer in a register.
    pub const ENTERING_INTERPRETER: Self = Self(3);
    /// The same, while x86 code has the return address in a register.
    pub const ADDING_LOCALS: Self = Self(4);
    /// The frame pointer has been pushed, and no more.
    pub const PUSHED_FP: Self = Self(5);
    /// From this on: the whole frame, with one more word on top of it for each number.
    pub const PUSHED_MORE: Self = Self(6);
    /// The shapes below this are tried in turn. The next ones only if the instructions suggest them.
    pub const TRIED: u64 = 70;
    /// The whole frame, but the frame pointer is not saved in it yet.
    pub const UNSAVED_FP: Self = Self(Self::TRIED);
    /// The interpreter has left a frame, and has its caller's stack pointer in a register.
    pub const LEFT_INTERPRETER: Self = Self(Self::TRIED + 1);
    /// The same, once x86 code has the return address in a register too.
    pub const RETURNING: Self = Self(Self::TRIED + 2);
    /// An x86 stub that passes an exception on has popped its return address too.
    pub const POPPED_RETURN: Self = Self(Self::TRIED + 3);
    /// The frame pointer points at the frame, and [`COOKIE`] lies between it and the return address.
    pub const LINKED_BELOW_COOKIE: Self = Self(Self::TRIED + 4);
}

/// On x86, the stub of a method's entry barrier pushes this word before it links its frame. That frame has a slot which is never
/// written, so a search for the return address could find one from an earlier call there.
pub const COOKIE: u64 = u64::MAX;

/// The registers that some shapes need, besides those that every walk tracks. They are 0 unless the frame is the innermost.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Spare {
    /// `r13`; on arm64 `x19`, or `x13` in older VMs. The x86 interpreter also returns through it.
    pub sender_sp: u64,
    /// `rax`.
    pub return_address: u64,
    /// `rbx` or `x20`: the stack pointer that the interpreter restores as it returns.
    pub restored_sp: u64,
    /// `r13` or `x22`: the bytecode that the interpreter is at.
    pub bytecode: u64,
    /// `rbx` or `x12`: the method that it is entering.
    pub method: u64,
}

/// The caller of the frame `at`, if it has this `shape`. `read` gives a word of the stack.
#[inline(always)]
pub fn caller(
    arch: Arch,
    shape: Shape,
    at: &Registers,
    frame_bytes: u64,
    spare: &Spare,
    mut read: impl FnMut(u64) -> Option<u64>,
) -> Option<Registers> {
    let is_x86 = arch == Arch::X86_64;
    // Where the return address and the frame pointer are on the stack, or 0; and the caller's stack pointer.
    let ending_at = |sp: u64| (sp.wrapping_sub(8), sp.wrapping_sub(16), sp);
    let on_top = if is_x86 { at.sp } else { 0 };
    let (pc_at, fp_at, sp) = match shape {
        Shape::WHOLE if frame_bytes == 0 => return None,
        Shape::WHOLE => ending_at(at.sp.wrapping_add(frame_bytes)),
        Shape::UNSAVED_FP if is_x86 => {
            (at.sp.wrapping_add(frame_bytes).wrapping_sub(8), 0, at.sp.wrapping_add(frame_bytes))
        }
        Shape::UNSAVED_FP => (0, 0, at.sp.wrapping_add(frame_bytes)),
        Shape::ENTERED => (on_top, 0, at.sp.wrapping_add(if is_x86 { 8 } else { 0 })),
        Shape::POPPED_RETURN => (at.sp.wrapping_sub(8), 0, at.sp),
        Shape::PUSHED_FP => ending_at(at.sp.wrapping_add(16)),
        Shape::LINKED | Shape::LINKED_BELOW_COOKIE if at.fp < at.sp => return None,
        Shape::LINKED => ending_at(at.fp.wrapping_add(16)),
        Shape::LINKED_BELOW_COOKIE => (at.fp.wrapping_add(16), at.fp, at.fp.wrapping_add(24)),
        Shape::ENTERING_INTERPRETER => (on_top, 0, spare.sender_sp),
        Shape::ADDING_LOCALS => (0, 0, spare.sender_sp),
        Shape::LEFT_INTERPRETER => (on_top, 0, spare.restored_sp),
        Shape::RETURNING => (0, 0, spare.restored_sp),
        Shape(number) => {
            let end = at.sp.wrapping_add(frame_bytes.max(16) + 8 * (number.wrapping_sub(Shape::PUSHED_MORE.0) % 64));
            let (pc_at, fp_at, sp) = ending_at(end.wrapping_add(8));
            (pc_at, if frame_bytes == 0 && is_x86 { 0 } else { fp_at }, sp)
        }
    };
    // The arm64 interpreter moves the stack pointer up to its caller's operands.
    let sp = if matches!(shape, Shape::ENTERING_INTERPRETER | Shape::LEFT_INTERPRETER) && !is_x86 {
        sp.max(at.sp)
    } else {
        sp
    };
    // A register that holds something else is seldom so near.
    (sp.wrapping_sub(at.sp) < 1 << 20).then_some(())?;
    let fp = if fp_at == 0 { at.fp } else { read(fp_at)? };
    let pc = match shape {
        _ if pc_at != 0 => read(pc_at)?,
        _ if !is_x86 => (at.origin == origin::INTERRUPT).then_some(at.lr)?,
        Shape::RETURNING => spare.sender_sp,
        _ => spare.return_address,
    };
    Some(Registers { pc: unsigned(arch, pc), sp, fp, lr: 0, origin: origin::TABLE })
}

/// The code around an instruction, in little-endian words: the 16 bytes before it, and 16 from it on.
#[derive(Clone, Copy)]
pub struct Code(pub [u64; 4]);

/// Instructions of arm64.
const RET: u32 = 0xd65f_03c0;
const PUSH_FP: u32 = 0xa9bf_7bfd;
const POP_FP: u32 = 0xa8c1_7bfd;
const SET_FP: u32 = 0x9100_03fd;

/// `stp x29, x30, [sp, #N]`.
#[inline(always)]
fn saves_fp(instruction: u32) -> bool {
    instruction & 0xffc0_7fff == 0xa900_7bfd
}

impl Code {
    #[inline(always)]
    fn previous_byte(self) -> u8 {
        (self.0[1] >> 56) as u8
    }

    /// Whether the `len` bytes from the instruction on are `bytes`, which are written with the first one highest.
    #[inline(always)]
    fn starts(self, len: u32, bytes: u64) -> bool {
        self.0[2].swap_bytes() >> (64 - 8 * len) == bytes
    }

    /// On arm64, the instruction that is `distance` after this one.
    #[inline(always)]
    fn instruction(self, distance: i32) -> u32 {
        (self.0[(distance + 4) as usize / 2] >> (32 * (distance & 1))) as u32
    }

    /// Whether the instruction before is a call.
    #[inline(always)]
    pub fn follows_call(self, arch: Arch) -> bool {
        if arch == Arch::Arm64 {
            return self.instruction(-1) >> 26 == 0b10_0101 || self.instruction(-1) & 0xffff_fc1f == 0xd63f_0000;
        }
        // `call rel32`, or `call reg`.
        (self.0[1] >> 24) as u8 == 0xe8 || self.0[1] >> 48 & 0xf8ff == 0xd0ff
    }

    /// The shape of compiled code or a stub. `is_early` says that it is before the end of its prologue.
    #[inline(always)]
    pub fn shape(self, arch: Arch, is_early: bool) -> Shape {
        match arch {
            Arch::X86_64 if is_early => self.x86_prologue(),
            Arch::X86_64 => self.x86_epilogue(),
            Arch::Arm64 if is_early => self.arm64_prologue(),
            Arch::Arm64 => self.arm64_epilogue(),
        }
    }

    /// A stack bang, `push rbp`, perhaps `mov rbp, rsp`, and `sub rsp`; or `sub rsp` and `mov [rsp+N], rbp`.
    #[inline(always)]
    fn x86_prologue(self) -> Shape {
        let sets_fp = |bytes: u64| bytes == 0x48_8bec || bytes == 0x48_89e5;
        let subtracts = self.starts(3, 0x48_83ec) || self.starts(3, 0x48_81ec);
        if self.starts(4, 0x4889_6c24) || self.starts(4, 0x4889_ac24) {
            Shape::UNSAVED_FP
        } else if self.previous_byte() == 0x55 && (subtracts || sets_fp(self.0[2].swap_bytes() >> 40))
            || subtracts && sets_fp(self.0[1].swap_bytes() & 0xff_ffff)
        {
            Shape::PUSHED_FP
        } else if subtracts || self.starts(1, 0x55) || self.starts(3, 0x89_8424) {
            Shape::ENTERED
        } else {
            Shape::WHOLE
        }
    }

    /// `add rsp` and `pop rbp`, or `leave`; then a check for a safepoint or an exception; then `ret`. A stub that passes an
    /// exception on ends in `pop rdx` and a jump instead.
    #[inline(always)]
    fn x86_epilogue(self) -> Shape {
        let is_last_branch = self.0[2] & 0xff_0000_0000_f0ff == 0xc3_0000_0000_800f;
        let is_last_poll = self.starts(4, 0x4185_02c3) || self.0[2] & 0xff_0000_0000_ffff == 0xc3_0000_0000_0585;
        let checks = self.starts(2, 0x493b) || self.starts(2, 0x4d8b) || self.0[2] & 0xff_fdff == 0x7f_8149;
        let has_left =
            matches!(self.previous_byte(), 0x5d | 0xc9) && (checks || self.starts(1, 0xe9) || self.starts(1, 0x5a));
        if self.starts(1, 0x5d) {
            Shape::PUSHED_FP
        } else if self.0[1] >> 48 == 0x5a5d && (self.starts(1, 0xff) || self.starts(2, 0x41ff)) {
            Shape::POPPED_RETURN
        } else if self.starts(1, 0xc3) || is_last_branch || is_last_poll || has_left {
            Shape::ENTERED
        } else {
            Shape::WHOLE
        }
    }

    /// A stack bang; then `sub sp` and `stp x29, x30`, or a push of those two and `sub sp`.
    #[inline(always)]
    fn arm64_prologue(self) -> Shape {
        let [before, previous, this] = [-2, -1, 0].map(|distance| self.instruction(distance));
        if saves_fp(this) {
            Shape::UNSAVED_FP
        } else if previous == PUSH_FP || (before, previous) == (PUSH_FP, SET_FP) {
            Shape::PUSHED_FP
        } else if (0..4).map(|distance| self.instruction(distance)).any(|next| next == PUSH_FP || saves_fp(next)) {
            Shape::ENTERED
        } else {
            Shape::WHOLE
        }
    }

    /// `ldp x29, x30` and `add sp`, or `add sp` and a pop of those two; then the check; then `ret`.
    #[inline(always)]
    fn arm64_epilogue(self) -> Shape {
        if self.instruction(0) == POP_FP {
            return Shape::PUSHED_FP;
        }
        for next in [0, 1, 2, 3].map(|distance| self.instruction(distance)) {
            let adds_to_sp = next & 0xff80_001f == 0x9100_001f;
            if next == POP_FP || adds_to_sp || next >> 26 == 0b10_0101 {
                break;
            } else if next == RET {
                return Shape::ENTERED;
            }
        }
        Shape::WHOLE
    }

    /// The shape of the interpreter in the last instructions of a return, when the frame pointer is the caller's already.
    #[inline(always)]
    pub fn left_interpreter(self, arch: Arch) -> Option<Shape> {
        if arch == Arch::Arm64 {
            let has_popped = self.instruction(-1) == POP_FP || self.instruction(-2) == POP_FP;
            let returns = self.instruction(0) == RET || self.instruction(1) == RET;
            return (has_popped && returns).then_some(Shape::LEFT_INTERPRETER);
        }
        // After `leave`: `pop r13`, `mov rsp, rbx` and `jmp r13`.
        if self.starts(5, 0x41_5d48_8be3) {
            return Some(Shape::LEFT_INTERPRETER);
        }
        (self.starts(6, 0x488b_e341_ffe5) || self.starts(3, 0x41_ffe5)).then_some(Shape::RETURNING)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The shape at each instruction of a method whose prologue has `early` instructions.
    fn shapes(arch: Arch, instructions: &[&[u8]], early: usize) -> Vec<Shape> {
        let bytes = [&[0; 16][..], &instructions.concat(), &[0; 16]].concat();
        let shape = |index: usize| {
            let word = |at: usize| u64::from_le_bytes(*bytes[at..].first_chunk().unwrap());
            let start = instructions[..index].concat().len();
            Code([0, 8, 16, 24].map(|offset| word(start + offset))).shape(arch, index < early)
        };
        (0..instructions.len()).map(shape).collect()
    }

    #[test]
    fn each_x86_instruction_of_a_method_has_its_shape() {
        let method: [(&[u8], _); 9] = [
            (b"\x89\x84\x24\x00\xc0\xfe\xff", Shape::ENTERED),
            (b"\x55", Shape::ENTERED),
            (b"\x48\x83\xec\x20", Shape::PUSHED_FP),
            (b"\x41\x81\x7f\x20\x01\x00\x00\x00", Shape::WHOLE),
            (b"\x48\x83\xc4\x20", Shape::WHOLE),
            (b"\x5d", Shape::PUSHED_FP),
            (b"\x49\x3b\xa7\x50\x04\x00\x00", Shape::ENTERED),
            (b"\x0f\x87\x10\x00\x00\x00", Shape::ENTERED),
            (b"\xc3", Shape::ENTERED),
        ];
        assert_eq!(shapes(Arch::X86_64, &method.map(|(bytes, _)| bytes), 4), method.map(|(_, shape)| shape));
        let leaf: [&[u8]; 2] = [b"\x48\x81\xec\x18\x00\x00\x00", b"\x48\x89\x6c\x24\x10"];
        assert_eq!(shapes(Arch::X86_64, &leaf, 2), [Shape::ENTERED, Shape::UNSAVED_FP]);
    }

    #[test]
    fn a_stub_that_passes_an_exception_on_takes_its_frame_down_first() {
        let end: [&[u8]; 4] = [b"\x48\x83\xc4\x10", b"\x5d", b"\x5a", b"\x41\xff\xe2"];
        assert_eq!(
            shapes(Arch::X86_64, &end, 0),
            [Shape::WHOLE, Shape::PUSHED_FP, Shape::ENTERED, Shape::POPPED_RETURN]
        );
    }

    #[test]
    fn the_caller_of_an_entry_barrier_is_past_its_cookie() {
        let (stale_return, saved_fp, true_return) = (0x7000, 0x90, 0x8000);
        let stack = [stale_return, saved_fp, COOKIE, true_return];
        let at = Registers { pc: 1, sp: 0x40, fp: 0x48, lr: 0, origin: origin::TABLE };
        let read = |address: u64| stack.get((address - at.sp) as usize / 8).copied();
        let found = caller(Arch::X86_64, Shape::LINKED_BELOW_COOKIE, &at, 0, &Spare::default(), read).unwrap();
        assert_eq!((found.pc, found.fp, found.sp), (true_return, saved_fp, 0x60));
    }

    #[test]
    fn each_arm64_instruction_of_a_method_has_its_shape() {
        let method = [
            (0xd140_53e9u32, Shape::ENTERED),
            (0xf900_013f, Shape::ENTERED),
            (0xd100_c3ff, Shape::ENTERED),
            (0xa902_7bfd, Shape::UNSAVED_FP),
            (0xa942_7bfd, Shape::WHOLE),
            (0x9100_c3ff, Shape::WHOLE),
            (0xf941_a388, Shape::ENTERED),
            (0xeb28_63ff, Shape::ENTERED),
            (0x5400_0048, Shape::ENTERED),
            (RET, Shape::ENTERED),
        ];
        let bytes = method.map(|(instruction, _)| instruction.to_le_bytes());
        assert_eq!(shapes(Arch::Arm64, &bytes.each_ref().map(|it| &it[..]), 4), method.map(|(_, shape)| shape));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_caller_is_never_below_its_callee(shape in 0..80u64, words: [u64; 4], frame in 1..99u64, is_x86: bool) {
            let at = Registers { pc: 1, sp: words[0] >> 1, fp: words[1], lr: 2, origin: origin::INTERRUPT };
            let spare = Spare { sender_sp: words[2], restored_sp: words[3], ..Spare::default() };
            let arch = if is_x86 { Arch::X86_64 } else { Arch::Arm64 };
            let found = caller(arch, Shape(shape), &at, 8 * frame, &spare, |_| Some(3));
            prop_assert!(found.is_none_or(|caller| caller.sp >= at.sp));
        }
    }
}
