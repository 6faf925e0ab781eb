//! Searching a table of source positions in the target.

use profiler_common::runtimes::node::positions::Search;

use super::heap::{self, ARRAY_DATA, ARRAY_LEN, integer, is_object};
use crate::kernel::sys::{self, Loop};
use crate::walk::workspace::Workspace;

const LONGEST_TABLE: u64 = 128 << 10;

#[repr(C)]
pub struct Table {
    /// The bytes that have not been read yet.
    address: u64,
    left: u64,
    pub search: Search,
}

/// The position for an offset in the code, which is 0 if `table` has none or is no table.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn find_node_position(workspace: *mut Workspace, table: u64, offset: i64) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = (unsafe { workspace.as_mut() }) else { return 0 };
    // In place of a table that was never made there is `undefined`, which has a large number there.
    let len = heap::read(workspace, table, ARRAY_LEN);
    if len.is_none() && is_object(table) {
        workspace.states.node.lines.set_pending();
    }
    let len = integer(len.unwrap_or(0)) as u64;
    if len == 0 || len > LONGEST_TABLE {
        return 0;
    }
    let own = &mut workspace.states.node.table;
    (own.address, own.left) = (table + ARRAY_DATA - 1, len);
    sys::assign(&mut own.search, &Search::new(offset));
    workspace.window.clear();
    Words(workspace).repeat(len.div_ceil(8) as u32);
    workspace.states.node.table.search.found.0
}

struct Words<'a>(&'a mut Workspace);

impl Loop for Words<'_> {
    #[inline(always)]
    fn round(&mut self, _: u32) -> bool {
        let Table { address, left, .. } = self.0.states.node.table;
        if !self.0.window.holds(address, 8)
            && self.0.spend(1 + left.min(4096) / 16).and_then(|()| self.0.window.fill(address, left)).is_none()
        {
            self.0.states.node.table.search.found.0 = 0;
            self.0.states.node.lines.set_pending();
            return false;
        }
        let (mut word, table) = (self.0.window.word_with(address), &mut self.0.states.node.table);
        table.address += 8;
        for _ in 0..sys::opaque(8) {
            sys::forget_memory(table, &mut self.0.buffer);
            table.left -= 1;
            if !table.search.feed(word) || table.left == 0 {
                return false;
            }
            word >>= 8;
        }
        true
    }
}
