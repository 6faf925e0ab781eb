//! From an address in generated code to the `Code` that describes it.
//!
//! A function leads only to its latest code, which a frame may not be running. But all code comes after an object's header,
//! so the search goes backwards from the address until it meets one.

use profiler_common::runtimes::node::Layout;

use super::heap::{self, is_object, member};
use super::optimised;
use crate::kernel::sys::{self, Loop};
use crate::walk::workspace::Workspace;

/// Values of [`Code::kind`].
pub const NOT_FOUND: u64 = 0;
pub const REGEXP: u64 = 3;

/// The code after a header starts at a multiple of this.
const ALIGNMENT: u64 = 32;
const LONGEST_CODE: u64 = 512 << 10;
/// A jump table can look like a header.
const MOST_CANDIDATES: u64 = 8;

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
    /// Where the search is, and where it gives up.
    header: u64,
    limit: u64,
}

impl Code {
    #[inline(always)]
    pub fn is_optimised(&self, layout: &Layout) -> bool {
        self.kind > layout.baseline_kind.into()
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
    code.limit = address.wrapping_sub(LONGEST_CODE);
    workspace.window.clear();
    for _ in 0..sys::opaque(MOST_CANDIDATES) {
        Search(workspace).repeat((LONGEST_CODE / ALIGNMENT) as u32);
        let header = workspace.states.node.code.header;
        if header == 0 {
            break;
        }
        if heap::type_of_node_object(workspace, header + 1) == workspace.states.node.layout.type_of_header.into() {
            read_node_code(workspace, address);
            break;
        }
    }
    0
}

/// Goes back to the next place that may be a header, which begins with two addresses. Sets it to 0 if there is none.
struct Search<'a>(&'a mut Workspace);

impl Loop for Search<'_> {
    #[inline(always)]
    fn round(&mut self, _: u32) -> bool {
        let header = self.0.states.node.code.header.wrapping_sub(ALIGNMENT);
        self.0.states.node.code.header = header;
        if !self.0.window.holds(header, 16) {
            let start = header & !4095;
            if header <= self.0.states.node.code.limit
                || self.0.spend(8).is_none()
                || self.0.window.fill(start, header - start + 16).is_none()
            {
                self.0.states.node.code.header = 0;
                return false;
            }
        }
        // The first has no tag if the collector has moved the code.
        !(is_object(self.0.window.word_with(header) | 1) && is_object(self.0.window.word_with(header + 8)))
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
