//! From an address in generated code to the `Code` that describes it.
//!
//! A function leads only to its latest code, which a frame may not be running. But all code comes after an object's header,
//! so the search goes backwards from the address until it meets one.

use profiler_common::runtimes::node::Layout;

use super::heap::{self, is_object, member};
use super::optimised;
use crate::kernel::sys::Loop;
use crate::walk::workspace::Workspace;

/// Values of [`Code::kind`].
pub const NOT_FOUND: u64 = 0;
pub const BUILTIN: u64 = 2;
pub const REGEXP: u64 = 3;

/// The code after a header starts at a multiple of this.
pub const ALIGNMENT: u64 = 32;
const LONGEST_CODE: u64 = 512 << 10;
/// A jump table can look like a header, and so can each part of a pool of constants on arm64.
const MOST_CANDIDATES: u64 = 256;

#[repr(C)]
pub struct Code {
    pub kind: u64,
    /// The `Code`, and the address and length of its instructions.
    pub object: u64,
    pub start: u64,
    pub len: u64,
    /// Optimised code has these: its `DeoptimizationData`, its table of positions, and its function's `SharedFunctionInfo`.
    pub data: u64,
    pub positions: u64,
    pub shared: u64,
    /// Where the search is, and how many more candidates it may try.
    header: u64,
    candidates: u64,
}

impl Code {
    #[inline(always)]
    pub fn is_optimised(&self, layout: &Layout) -> bool {
        self.kind > layout.baseline_kind.into()
    }

    /// Whether it only runs bytecode: it is baseline code, or a copy of a built-in such as the interpreter's entry.
    #[inline(always)]
    pub fn is_unoptimised(&self, layout: &Layout) -> bool {
        self.kind == BUILTIN || self.kind == layout.baseline_kind.into()
    }

    #[inline(always)]
    pub fn is_maglev(&self, layout: &Layout) -> bool {
        self.kind == u64::from(layout.baseline_kind) + 1
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn find_node_code(workspace: *mut Workspace, address: u64) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = (unsafe { workspace.as_mut() }) else { return 0 };
    let super::State { layout, code, .. } = &mut workspace.states.node;
    code.header = (address & !(ALIGNMENT - 1)).wrapping_sub(layout.header_bytes.into()).wrapping_add(ALIGNMENT);
    code.candidates = MOST_CANDIDATES;
    workspace.window.clear();
    Search(workspace).repeat((LONGEST_CODE / ALIGNMENT) as u32);
    if workspace.states.node.code.candidates == FOUND {
        read_node_code(workspace, address);
    }
    0
}

const FOUND: u64 = u64::MAX;

/// Goes back by one place at which a header may be. A header begins with two addresses.
struct Search<'a>(&'a mut Workspace);

impl Loop for Search<'_> {
    #[inline(always)]
    fn round(&mut self, _: u32) -> bool {
        let header = self.0.states.node.code.header.wrapping_sub(ALIGNMENT);
        self.0.states.node.code.header = header;
        let start = header & !4095;
        if !self.0.window.holds(header, 16)
            && self.0.spend(64).and_then(|()| self.0.window.fill(start, header - start + 16)).is_none()
        {
            return false;
        }
        // The first has no tag if the collector has moved the code.
        if !is_object(self.0.window.word_with(header) | 1) || !is_object(self.0.window.word_with(header + 8)) {
            return true;
        }
        let kind = heap::type_of_node_object(self.0, header + 1);
        let super::State { layout, code, .. } = &mut self.0.states.node;
        code.candidates = if kind == layout.type_of_header.into() { FOUND } else { code.candidates - 1 };
        code.candidates != FOUND && code.candidates != 0
    }
}

/// Reads the code whose header was found, if `address` is in it.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn read_node_code(workspace: *mut Workspace, address: u64) -> u64 {
    // SAFETY: it is a map value or null.
    unsafe { workspace.as_mut() }.and_then(|workspace| read(workspace, address)).map_or(0, |()| 1)
}

#[inline(always)]
fn read(workspace: &mut Workspace, address: u64) -> Option<()> {
    let super::State { layout, code, .. } = &workspace.states.node;
    let (header, place) = (code.header + 1, layout.header_code);
    let object = if place == 0 { header } else { member(workspace, header, place) };
    workspace.buffer.fill(Some(object).filter(|&object| is_object(object))? - 1, 64)?;
    let (super::State { layout, code, .. }, buffer) = (&mut workspace.states.node, &workspace.buffer);
    (code.start, code.len) = (code.header + u64::from(layout.header_bytes), buffer.u32(layout.code_len));
    (address.wrapping_sub(code.start) < code.len).then_some(())?;
    (code.object, code.kind) = (object, buffer.u32(layout.code_flags) & 15);
    (code.data, code.positions) = (buffer.u64(layout.code_data), buffer.u64(layout.code_data + 8));
    if code.is_optimised(layout) {
        workspace.states.node.code.shared = optimised::shared_of_code(workspace);
    }
    Some(())
}
