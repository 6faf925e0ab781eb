//! One step down a maple tree, in which Linux keeps a process's mappings.
//!
//! `bpf_find_vma` answers once per interrupt, and a stack crosses several mappings, so the programs read the tree
//! themselves. The loader checks the layout assumed here against the kernel's BTF.

/// A node: the parent pointer, then pivots, then one more slot than pivots.
pub type Node = [u64; 32];

/// Node types, as in the kernel's `enum maple_type`.
pub const LEAF: u64 = 1;
pub const BRANCH_WITH_GAPS: u64 = 3;

/// The type that a tagged pointer gives its node.
#[inline(always)]
pub const fn node_type(pointer: u64) -> u64 {
    pointer >> 3 & 15
}

/// The address of the node behind a tagged pointer.
#[inline(always)]
pub const fn node_address(pointer: u64) -> u64 {
    pointer & !255
}

/// How many pivots a node of this type has room for.
#[inline(always)]
pub const fn pivots(node_type: u64) -> usize {
    if node_type == BRANCH_WITH_GAPS { 9 } else { 15 }
}

/// The content of the slot that covers `address`, and the last address that it covers. That is 0 for a node's last slot, which
/// ends where the node does.
#[inline(always)]
pub fn child(node: &Node, node_type: u64, address: u64) -> (u64, u64) {
    let count = pivots(node_type);
    let mut slot = 0;
    while slot < count && node[1 + slot].wrapping_sub(1) < address.wrapping_sub(1) {
        slot += 1;
    }
    (node[(1 + count + slot) & 31], if slot < count { node[1 + slot] } else { 0 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn picks_the_slot_whose_range_holds_the_address() {
        for kind in [LEAF, BRANCH_WITH_GAPS] {
            let mut node = [0; 32];
            node[1..3].copy_from_slice(&[0xfff, 0x1fff]);
            node[1 + pivots(kind)..][..3].copy_from_slice(&[10, 11, 12]);
            let found = [1, 0xfff, 0x1000, 0x1fff, 0x2000].map(|address| child(&node, kind, address));
            assert_eq!(found, [(10, 0xfff), (10, 0xfff), (11, 0x1fff), (11, 0x1fff), (12, 0)]);
        }
    }

    #[test]
    fn a_full_node_has_no_pivot_for_its_last_slot() {
        let node: Node = core::array::from_fn(|word| word as u64);
        assert_eq!(child(&node, LEAF, 100), (31, 0));
        assert_eq!(child(&node, BRANCH_WITH_GAPS, 100), (19, 0));
    }
}
