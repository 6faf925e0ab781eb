//! From an address in optimised code to the functions that are inlined there.
//!
//! The code's table gives a position in the source, with the index of the inlined call that it is in. The code's
//! `DeoptimizationData` lists those calls, each with its function and its own position. For [Maglev's
//! code](super::maglev) there is another way.

use profiler_common::frame::{Frame, ObjectId};
use profiler_common::runtimes::node::positions::Position;

use super::heap::{ARRAY_DATA, ARRAY_LEN, integer, member};
use super::{NODE, function, lines, maglev, positions, role};
use crate::kernel::sys;
use crate::walk::GO_ON;
use crate::walk::publish::{self, UNSENT};
use crate::walk::scratch::Scratch;
use crate::walk::workspace::Workspace;
use crate::walk::workspace::cache::Key;

/// Indices in the `DeoptimizationData`.
const LITERALS: u64 = 2;
const OPTIMISATION_ID: u64 = 5;
const SHARED: u64 = 6;
const INLINED_CALLS: u64 = 7;
const EXITS: u64 = 8;
const ENTRIES: u64 = 11;
/// Indices in one of its entries. In TurboFan's code the last is the return address of the entry's call.
pub const ENTRY_TRANSLATION: u64 = 1;
const ENTRY_ADDRESS: u64 = 2;

pub const NO_ENTRY: u64 = u64::MAX;
pub const EXIT_BYTES: u64 = 4;
/// The bytes of code between the entry of a call and its return address, at most.
const LONGEST_CALL: i64 = 32;
const INLINED_CALL_BYTES: u64 = 16;
const WRAPPED: u64 = 8;
/// The tag of a weak reference has this bit too.
const WEAK: u64 = 2;

/// TurboFan inlines up to 50 deep, and Maglev less.
pub const MOST_INLINED: u64 = 64;

#[repr(C)]
pub struct Site {
    /// Its key in the cache, and 1 if it is to be kept there.
    key: Key,
    is_kept: u64,
    /// Its offset in the code and that of the first exit, and the entry that is translated.
    offset: u64,
    exits: u64,
    entry: u64,
    /// The position in the function that comes next, and that of its call.
    position: Position,
    call: Position,
    /// 1 if the functions come from a translation. The position is then an offset in the bytecode.
    is_translated: u64,
    is_outermost: u64,
}

impl Site {
    /// Once code is deoptimised, its frames return to *exits* at its end. This is the entry of the one that the site is at.
    #[inline(always)]
    fn exit(&self) -> Option<u64> {
        (self.offset + 1).checked_sub(self.exits).map(|beyond| beyond / EXIT_BYTES)
    }
}

#[inline(always)]
fn data(workspace: &mut Workspace, index: u64) -> u64 {
    let super::State { layout, code, .. } = &workspace.states.node;
    let offset = ARRAY_DATA + 8 * (index + u64::from(layout.has_protected_data));
    member(workspace, code.data, offset)
}

#[inline(always)]
pub fn of_entry(workspace: &mut Workspace, entry: u64, index: u64) -> u64 {
    data(workspace, ENTRIES + 3 * entry + index)
}

#[inline(always)]
fn literal(workspace: &mut Workspace, index: u32) -> u64 {
    let literals = data(workspace, LITERALS);
    member(workspace, literals, ARRAY_DATA + 8 * u64::from(index)) & !WEAK
}

/// The `SharedFunctionInfo` of the code that was last found.
#[inline(always)]
pub fn shared_of_code(workspace: &mut Workspace) -> u64 {
    let shared = data(workspace, SHARED);
    if workspace.states.node.layout.has_protected_data == 0 { shared } else { member(workspace, shared, WRAPPED) }
}

/// Finds the functions at the address in the registers, which is in the code that was last found.
#[inline(always)]
pub fn name_site(scratch: &mut Scratch, workspace: &mut Workspace) -> u64 {
    let mut id = begin_node_site(workspace, scratch.registers.instruction());
    for _ in 0..sys::opaque(MOST_INLINED) {
        if id != MORE {
            break;
        }
        let shared = next_node_call(workspace);
        function::identify_node_function(workspace, shared);
        id = add_node_call(workspace);
    }
    if id == MORE || id == UNSENT {
        scratch.turns.is_broken = 1;
        workspace.states.node.found = Frame::new(NODE, ObjectId::NONE, 0);
        return GO_ON;
    }
    let state = &mut workspace.states.node;
    state.found = Frame::part(id);
    if state.role == role::CALLER && workspace.inlined.is_named() && state.lines.is_complete() {
        state.key = scratch.registers.pc;
    }
    GO_ON
}

const MORE: u64 = 0;

/// Gives the id of the site if that is known, and otherwise finds its innermost function.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn begin_node_site(workspace: *mut Workspace, address: u64) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = (unsafe { workspace.as_mut() }) else { return UNSENT };
    workspace.inlined.begin();
    workspace.states.node.lines.begin();
    // No two compilations in an instance have the same number, which is the guard.
    let number = data(workspace, OPTIMISATION_ID);
    let super::State { isolate, code, site, frames, .. } = &mut workspace.states.node;
    (site.key, site.call, frames.count) = (Key::new(*isolate, code.data).guarded_by(number), Position(0), 0);
    site.offset = address.wrapping_sub(code.start);
    workspace.states.node.site.exits = integer(data(workspace, EXITS)) as u64;
    workspace.states.node.site.entry = entry_to_translate(workspace).unwrap_or(NO_ENTRY);

    let super::State { site, role, .. } = &mut workspace.states.node;
    let entry = sys::load(&site.entry);
    site.key = site.key.guarded_by(if entry == NO_ENTRY { site.offset } else { !entry });
    // A sample can be at any instruction, so its site would only push others out of the cache.
    site.is_kept = (*role != role::FIRST || entry != NO_ENTRY).into();
    if let Some(id) = site.key.get().filter(|&id| publish::is_known(id)) {
        return id;
    }
    match sys::load(&site.entry) {
        NO_ENTRY => workspace.states.node.site.call = position(workspace).unwrap_or_default(),
        entry => maglev::list_frames(workspace, entry),
    }
    workspace.states.node.site.is_translated = (workspace.states.node.frames.count != 0).into();
    MORE
}

/// The entry whose translation has the site's functions, if that is the way to find them.
#[inline(always)]
fn entry_to_translate(workspace: &mut Workspace) -> Option<u64> {
    let super::State { layout, code, site, role, .. } = &workspace.states.node;
    (code.is_maglev(layout) && layout.opcodes.count != 0).then_some(())?;
    if let Some(entry) = site.exit() {
        return Some(entry);
    }
    if *role != role::FIRST
        && let Some(entry) = maglev::entry_of_call(workspace, site.offset + 1)
    {
        return Some(entry);
    }
    let has_table = integer(member(workspace, workspace.states.node.code.positions, ARRAY_LEN)) != 0;
    let site = &workspace.states.node.site;
    let (offset, exits) = (site.offset, site.exits);
    (!has_table).then(|| maglev::find_node_check(workspace, offset, exits))
}

/// The site's position by the code's table.
#[inline(always)]
fn position(workspace: &mut Workspace) -> Option<Position> {
    let super::State { layout, code, site, .. } = &workspace.states.node;
    let offset = match site.exit() {
        Some(_) if code.is_maglev(layout) => return None,
        Some(entry) => integer(of_entry(workspace, entry, ENTRY_ADDRESS)) - 1,
        None => site.offset as i64,
    };
    let position = positions::find_node_position(workspace, workspace.states.node.code.positions, offset);
    // The slow paths of write barriers and the like come last, and have no entries.
    (workspace.states.node.table.search.overshoot() <= LONGEST_CALL).then_some(Position(position))
}

/// Moves on to the function that the last one is inlined in, and gives its `SharedFunctionInfo`.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn next_node_call(workspace: *mut Workspace) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = (unsafe { workspace.as_mut() }) else { return 0 };
    let super::State { site, code, frames, .. } = &mut workspace.states.node;
    if site.is_translated != 0 {
        let (offset, index) = frames.pop();
        (site.position, site.is_outermost) = (Position(offset as u64), (frames.count == 0).into());
        let (shared, state) = (literal(workspace, index), &workspace.states.node);
        // The outermost must be the code's own function.
        return if state.site.is_outermost == 0 || shared == state.code.shared { shared } else { 0 };
    }
    (site.position, site.is_outermost) = (site.call, 1);
    let Some(index) = site.position.inlined_call() else { return code.shared };
    let (calls, offset) = (data(workspace, INLINED_CALLS), ARRAY_DATA + index * INLINED_CALL_BYTES);
    let call = Position(member(workspace, calls, offset));
    (workspace.states.node.site.call, workspace.states.node.site.is_outermost) = (call, 0);
    match member(workspace, calls, offset + 8) as i32 {
        // The function is inlined in itself.
        -1 => workspace.states.node.code.shared,
        index => literal(workspace, index as u32),
    }
}

/// Adds the function that was last identified. After the outermost it gives the id of the site, or [`UNSENT`].
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_node_call(workspace: *mut Workspace) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = (unsafe { workspace.as_mut() }) else { return UNSENT };
    let line = if workspace.states.node.site.is_translated == 0 {
        lines::line_at(workspace, workspace.states.node.site.position)
    } else {
        let bytecode = function::bytecode(workspace);
        function::line_of_bytecode(workspace, bytecode, workspace.states.node.site.position.0 as i64)
    };
    let super::State { function, site, lines, .. } = &workspace.states.node;
    workspace.inlined.add(Frame::new(NODE, function.id, line));
    if site.is_outermost == 0 {
        return MORE;
    }
    let id = workspace.inlined.send();
    if id != UNSENT && site.is_kept != 0 && workspace.inlined.is_named() && lines.is_complete() {
        site.key.set(id);
    }
    id
}
