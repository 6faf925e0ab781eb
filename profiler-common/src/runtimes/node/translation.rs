//! V8's *translations*, which tell the deoptimiser how to rebuild the interpreter's frames at a call in optimised code.
//!
//! A translation is a list of operations: one that begins it, and then for each frame, the outermost first, one for the
//! frame and one for each of its values. To save room it can take runs of operations from an earlier translation, its
//! *basis*, which has them at the same places in its own list.

/// The opcodes up to these are frames of the interpreter, and of any JavaScript.
const LAST_INTERPRETED: u64 = 1;
const LAST_JAVASCRIPT: u64 = 3;
/// No function that V8 optimises is large enough to need more.
const OPERAND_BITS: u64 = 21;

/// The opcodes of one version of V8.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Opcodes {
    /// It is 0 if they are not known. The last one takes a run from the basis, and so does any higher byte.
    pub count: u64,
    /// The number of operands of each, in 4 bits.
    operands: [u64; 4],
}

impl Opcodes {
    /// `operands` has a digit for each opcode.
    pub fn new(operands: &str) -> Self {
        let mut opcodes = Self { count: operands.len() as u64, operands: [0; 4] };
        for (opcode, digit) in operands.bytes().enumerate() {
            opcodes.operands[opcode / 16] |= u64::from(digit - b'0') << (opcode % 16 * 4);
        }
        opcodes
    }
}

/// It is read a byte at a time: the opcode, and then each operand in groups of 7 bits, the lowest first.
#[repr(C)]
#[derive(Debug, Default)]
pub struct Operation {
    opcode: u64,
    /// The first three, in [`OPERAND_BITS`] bits each. A signed one has its sign in its lowest bit.
    operands: u64,
    /// Its bytes so far.
    pub len: u64,
    /// The number of the operand that is being read, how many there are, and how many of its bits have been read.
    index: u64,
    count: u64,
    bits: u64,
}

impl Operation {
    #[inline(always)]
    pub fn begin(&mut self, opcodes: &Opcodes, opcode: u64) {
        let counts = opcodes.operands[(opcode / 16 % 4) as usize];
        let count = if opcode < opcodes.count { counts >> (opcode % 16 * 4) & 15 } else { 0 };
        *self = Self { opcode, operands: 0, len: 1, index: 0, count, bits: 0 };
    }

    #[inline(always)]
    pub fn is_whole(&self) -> bool {
        self.index >= self.count
    }

    #[inline(always)]
    pub fn feed(&mut self, byte: u64) {
        if self.index < 3 && self.bits < OPERAND_BITS {
            self.operands |= (byte & 0x7f) << (self.index * OPERAND_BITS + self.bits);
        }
        let has_more = byte >> 7 & 1;
        (self.len, self.index, self.bits) = (self.len + 1, self.index + 1 - has_more, (self.bits + 7) * has_more);
    }

    #[inline(always)]
    fn operand(&self, index: u64) -> u64 {
        self.operands >> (index * OPERAND_BITS) & ((1 << OPERAND_BITS) - 1)
    }

    /// For the one that begins a translation: how far back its basis is, and how many frames of JavaScript it has.
    #[inline(always)]
    pub fn as_start(&self) -> (u64, u64) {
        (self.operand(0), self.operand(2) >> 1)
    }

    /// The length of the run, if it takes one from the basis.
    #[inline(always)]
    pub fn as_run(&self, opcodes: &Opcodes) -> Option<u64> {
        if self.opcode + 1 == opcodes.count { Some(self.operand(0)) } else { self.opcode.checked_sub(opcodes.count) }
    }

    #[inline(always)]
    pub fn is_javascript_frame(&self) -> bool {
        self.opcode <= LAST_JAVASCRIPT
    }

    /// The offset of its bytecode, and the index of its function among the code's literals.
    #[inline(always)]
    pub fn as_interpreted_frame(&self) -> Option<(i32, u32)> {
        let (offset, literal) = (self.operand(0), self.operand(1));
        let magnitude = (offset >> 1) as i32;
        (self.opcode <= LAST_INTERPRETED)
            .then_some((if offset & 1 == 0 { magnitude } else { -magnitude }, literal as u32 >> 1))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const OPERANDS: &str = "6433210000000000021";

    fn decode(bytes: &[u8]) -> Operation {
        let mut operation = Operation::default();
        operation.begin(&Opcodes::new(OPERANDS), bytes[0].into());
        while !operation.is_whole() {
            operation.feed(bytes[operation.len as usize].into());
        }
        operation
    }

    #[test]
    fn runs_and_frames() {
        let run = |start| decode(start).as_run(&Opcodes::new(OPERANDS));
        assert_eq!([run(&[18, 0x81, 2]), run(&[22]), run(&[17, 1, 1])], [Some(257), Some(3), None]);
        assert_eq!((decode(&[22]).len, decode(&[2, 34, 6, 4]).as_start()), (1, (34, 2)));
        let frames = [[1, 3, 4, 0, 0], [1, 8, 2, 0, 0], [2, 8, 2, 0, 0]].map(|it| decode(&it).as_interpreted_frame());
        assert_eq!(frames, [Some((-1, 2)), Some((4, 1)), None]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_operation_comes_back_whatever_follows_it(
            opcode in 0..OPERANDS.len(),
            numbers in proptest::array::uniform6(prop_oneof![0..128u64, 0..1u64 << 14, 0..1u64 << OPERAND_BITS]),
            rest: [u8; 16],
        ) {
            let (count, mut bytes) = (usize::from(OPERANDS.as_bytes()[opcode] - b'0'), vec![opcode as u8]);
            for mut number in numbers.into_iter().take(count) {
                while number > 0x7f {
                    bytes.push(number as u8 | 0x80);
                    number >>= 7;
                }
                bytes.push(number as u8);
            }
            let operation = decode(&[&bytes[..], &rest].concat());
            prop_assert_eq!((operation.opcode, operation.len), (opcode as u64, bytes.len() as u64));
            prop_assert!((0..count.min(3)).all(|index| operation.operand(index as u64) == numbers[index]));
        }
    }
}
