//! Where one build of CRuby keeps what a walk reads. The members that no version has moved are constants of the step.

use super::Evaluator;

/// The first number of a function's description.
pub mod function {
    /// A method that is written in C.
    pub const C_METHOD: u64 = 1;
    pub const METHOD: u64 = 2;
    /// A block, a `rescue` clause, the body of a class or a file, and so on. Its label says which.
    pub const OTHER: u64 = 3;
}

/// Values of [`Layout::classes`]: where a class has its name, and a singleton class its object.
pub mod classes {
    /// 3.1: among its instance variables, which are in an `st_table`.
    pub const IN_TABLE: u16 = 0;
    /// 3.2: among its instance variables, whose names are in its shape.
    pub const IN_SHAPE: u16 = 1;
    /// From 3.3: in members of their own.
    pub const IN_MEMBERS: u16 = 2;
}

/// Positions are in the file's code, so that adding the bias of that code's mapping gives an address.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Layout {
    /// `rb_vm_exec`.
    pub evaluator: Evaluator,
    /// The position and the length of all of the file's code.
    pub code: [u64; 2],
    /// The position and the length of its `.rodata`, and the offset of that in the file.
    pub constants: [u64; 3],
    /// The position of `ruby_global_symbols.ids`, which has the name of each `ID`.
    pub symbols: u64,
    /// The position of `ruby_current_vm_ptr`. For [`classes::IN_SHAPE`], the offset of `shape_list` in what it points to.
    pub vm: u64,
    pub vm_shapes: u16,
    /// The offset of the collector's `objspace` there, or 0 if it is not known; and those of its flags and its count.
    pub vm_collector: u16,
    pub collector_flags: u16,
    pub collector_count: u16,

    pub thread_context: u16,
    pub frame_bytes: u16,

    /// The offset of `insns_info` in the body of an instruction sequence.
    pub body_lines: u16,

    /// 1 if a string that lies in its own slot has its length in its flags.
    pub length_in_flags: u16,

    pub classes: u16,
    pub singleton_flag: u16,
    pub class_name: u16,
    pub class_attached: u16,
}

/// An instruction sequence has a list of lines, and a bit for each word of its code at which the next entry begins. The
/// number of bits that are set up to a word is its *rank*, which is thus the number of its entry, counted from 1.
///
/// `read` gives a word of that table, which is a `succ_index_table`. It has the ranks of the first 54 words themselves. For
/// each 512 more it has the rank before them, the ranks before each 64 of them, and their bits.
#[inline(always)]
pub fn rank(word: u64, mut read: impl FnMut(u64) -> Option<u64>) -> Option<u64> {
    let Some(rest) = word.checked_sub(54) else { return Some(read(word / 9)? >> (word % 9 * 7) & 0x7f) };
    let (block, part) = (6 + rest / 512 * 10, rest % 512 / 64);
    let mut rank = u64::from(read(block)? as u32);
    if part != 0 {
        rank += read(block + 1)? >> ((part - 1) * 9) & 0x1ff;
    }
    Some(rank + u64::from((read(block + 2 + part)? << (63 - rest % 64)).count_ones()))
}

#[cfg(test)]
mod tests {
    use std::vec;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_rank_counts_the_bits_up_to_its_word(bits in proptest::collection::vec(any::<bool>(), 1..1300)) {
            let before = |word: usize| bits.iter().take(word).filter(|&&bit| bit).count() as u64;
            let mut table = vec![0; 36];
            (0..54).for_each(|word| table[word / 9] |= before(word + 1) << (word % 9 * 7));
            for (index, block) in table[6..].chunks_mut(10).enumerate() {
                let start = 54 + 512 * index;
                block[0] = 0xdead << 32 | before(start);
                (1..8).for_each(|part| block[1] |= (before(start + 64 * part) - before(start)) << (9 * (part - 1)));
                (0..512).for_each(|bit| block[2 + bit / 64] |= u64::from(bits.get(start + bit) == Some(&true)) << (bit % 64));
            }
            for word in 0..bits.len() {
                prop_assert_eq!(rank(word as u64, |index| table.get(index as usize).copied()), Some(before(word + 1)));
            }
        }
    }
}
