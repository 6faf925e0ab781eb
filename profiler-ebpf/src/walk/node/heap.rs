//! Reading V8's objects, and knowing for how long their addresses can be trusted.
//!
//! A word that refers to an object is its address plus 1. Any other word is a small integer in its upper half.

use profiler_common::hash;

use crate::kernel::task::Task;
use crate::walk::workspace::Workspace;

/// The members of a `FixedArray` or a `ByteArray`.
pub const ARRAY_LEN: u64 = 8;
pub const ARRAY_DATA: u64 = 16;

const MAP_INSTANCE_TYPE: u64 = 12;
const PAGE_BYTES: u64 = 256 << 10;
/// The values of `gc_state_` up to this one are no collection and a minor one.
const SCAVENGE: u64 = 1;

/// A failed read costs a page fault, so what cannot be an object is not tried.
#[inline(always)]
pub fn is_object(word: u64) -> bool {
    word & 0xffff_0000_0000_0007 == 1 && word >> 16 != 0
}

#[inline(always)]
pub fn integer(word: u64) -> i64 {
    word as i64 >> 32
}

/// The word at `offset` in an object, or 0.
#[inline(always)]
pub fn member(workspace: &mut Workspace, object: u64, offset: impl Into<u64>) -> u64 {
    read_node_member(workspace, object, offset.into())
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn read_node_member(workspace: *mut Workspace, object: u64, offset: u64) -> u64 {
    // SAFETY: it is a map value or null.
    unsafe { workspace.as_mut() }.and_then(|workspace| read(workspace, object, offset)).unwrap_or(0)
}

#[inline(always)]
pub fn read(workspace: &mut Workspace, object: u64, offset: u64) -> Option<u64> {
    workspace.spend(1).filter(|()| is_object(object))?;
    workspace.read(object.wrapping_add(offset).wrapping_sub(1))
}

/// The instance type of `undefined`.
pub const ODDBALL: u64 = 131;
pub const NO_TYPE: u64 = u64::MAX;

/// Like [`type_of`], and [`NO_TYPE`] if that fails.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn type_of_node_object(workspace: *mut Workspace, object: u64) -> u64 {
    // SAFETY: it is a map value or null.
    unsafe { workspace.as_mut() }.and_then(|workspace| type_of(workspace, object)).unwrap_or(NO_TYPE)
}

/// The instance type of an object.
///
/// When the collector moves an object, it puts the new address in place of the map. The rest of the old copy stays as it
/// is for as long as anything refers to it.
#[inline(always)]
pub fn type_of(workspace: &mut Workspace, object: u64) -> Option<u64> {
    let first = read(workspace, object, 0)?;
    let map = if first & 1 == 0 { read(workspace, first + 1, 0)? } else { first };
    read(workspace, map, MAP_INSTANCE_TYPE).map(|word| word & 0xffff)
}

/// At the first JavaScript frame after native ones, finds out which instance of V8 runs it.
///
/// Compiled code and bytecode are moved and freed only by major collections. So what was found about their addresses is good
/// until the heap has counted another.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn find_node_isolate(workspace: *mut Workspace) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = (unsafe { workspace.as_mut() }) else { return 0 };
    let state = &mut workspace.states.node;
    if state.isolate != 0 || !state.slots.is_javascript() {
        return 0;
    }
    state.recent.begin();
    // A context's map is as old as the instance. V8 puts its pages at random addresses, so that of the map tells the
    // instance from an earlier one on the same thread.
    let map = member(workspace, workspace.states.node.slots.context, 0u64);
    let page = if is_object(map) { map & !(PAGE_BYTES - 1) } else { 0 };
    let isolate = hash::finish(hash::mix(hash::mix(workspace.process, page), Task::current().tid().into()));
    workspace.states.node.isolate = isolate;
    if let Some(collections) = major_collections(workspace, page) {
        workspace.states.node.recent.trust_while(isolate, collections);
    }
    0
}

/// Fails during one.
#[inline(always)]
fn major_collections(workspace: &mut Workspace, page: u64) -> Option<u64> {
    let layout = &workspace.states.node.layout;
    (layout.heap_collections != 0 && page != 0).then_some(())?;
    let metadata =
        if layout.page_metadata == 0 { page } else { workspace.read(page + u64::from(layout.page_metadata))? };
    let (layout, buffer) = (&workspace.states.node.layout, &mut workspace.buffer);
    // The start of the page's objects comes next, which shows that the layout is right.
    buffer.fill(metadata.wrapping_add(layout.page_heap.into()), 16)?;
    (buffer.u64(8) & !(PAGE_BYTES - 1) == page).then_some(())?;
    let count = layout.heap_collections.wrapping_sub(layout.heap_state);
    buffer.fill(buffer.u64(0).wrapping_add(layout.heap_state.into()), u64::from(count) + 4)?;
    (buffer.u32(0) <= SCAVENGE).then(|| buffer.u32(count))
}
