//! From a `SharedFunctionInfo` to its id. That is what all closures of one function have in common.
//!
//! The collector moves it, and gives its address to another. The guard is the number of its script, which no other script
//! of the instance has, and its own number in that script.

use profiler_common::frame::{Frame, ObjectId};
use profiler_common::runtimes::node::positions::Position;
use profiler_common::runtimes::node::{NO_SCRIPT, TOP_LEVEL, object};

use super::heap::{self, integer, is_object, member, type_of_node_object};
use super::{NODE, easy, lines, positions, strings};
use crate::walk::objects;
use crate::walk::workspace::Workspace;
use crate::walk::workspace::cache::Key;

/// Its bytecode, or its baseline code, which leads to that. A built-in has no object there.
const SHARED_DATA: u16 = 8;
const DEBUG_INFO_SCRIPT: u64 = 24;
const SCRIPT_NAME: u64 = 16;
const SCRIPT_ID: u64 = 64;

/// A `ScopeInfo`: its members, its flags, and from how many variables on their names are in a table of their own.
const SCOPE_FLAGS: u64 = 8;
const SCOPE_VARIABLE_COUNT: u64 = 24;
const SCOPE_TYPE: u64 = 15;
const HAS_CLASS_VARIABLE: u64 = 1 << 10;
const HAS_NAME: u64 = 3 << 12;
const HAS_INFERRED_NAME: u64 = 1 << 14;
const MOST_LISTED_NAMES: u64 = 75;

/// The function that was last identified.
#[repr(C)]
pub struct Function {
    pub id: ObjectId,
    /// Its script, and that one's key. The script is 0 if there is none.
    pub script: u64,
    pub script_key: Key,
    key: Key,
    data: u64,
    /// Its name, or until that is found, its `ScopeInfo`.
    name: u64,
    /// What its description begins with, and the character at which it starts.
    kind: u64,
    start: u64,
}

/// The `SharedFunctionInfo` of the frame that was last read.
#[inline(always)]
pub fn shared_of_frame(workspace: &mut Workspace) -> u64 {
    let super::State { layout, slots, .. } = &workspace.states.node;
    member(workspace, slots.function, layout.function_shared)
}

/// Makes the function the frame that is found, with no line.
#[inline(always)]
pub fn name(workspace: &mut Workspace, shared: u64) {
    workspace.states.node.lines.begin();
    identify_node_function(workspace, shared);
    let state = &mut workspace.states.node;
    state.found = Frame::new(NODE, state.function.id, 0);
}

/// Makes the function that an exit frame calls the frame that is found, if it is a built-in and not one of an addon.
#[inline(always)]
pub fn name_called_builtin(workspace: &mut Workspace) {
    let shared = shared_of_frame(workspace);
    name(workspace, shared);
    let state = &mut workspace.states.node;
    if state.function.id == ObjectId::NONE || is_object(state.function.data) {
        state.found = state.own;
    }
}

/// Gives the frame that was found its line and its key, if the function is sure to be what returns to `pc`.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn complete_node_caller(workspace: *mut Workspace, pc: u64) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = (unsafe { workspace.as_mut() }) else { return 0 };
    let super::State { layout, is_builtin, slots, code, function, .. } = &workspace.states.node;
    let (data, bytecode) = (function.data, slots.bytecode);
    let key = if *is_builtin == 0 && code.kind == layout.baseline_kind.into() {
        if data == code.object { pc } else { 0 }
    } else if !is_object(data) {
        if *is_builtin != 0 && function.script == 0 { easy::key_of_builtin(pc, slots.function) } else { 0 }
    } else if !slots.may_be_interpreted() {
        0
    } else if data == bytecode || member(workspace, data, layout.code_data) == bytecode {
        // The frame's offset counts from the reference to the array.
        let super::State { layout, slots, .. } = &workspace.states.node;
        let offset = integer(slots.bytecode_offset) + 1 - i64::from(layout.bytecode_start);
        let line = line_of_bytecode(workspace, slots.bytecode, offset);
        let state = &mut workspace.states.node;
        state.found = Frame::new(NODE, state.function.id, line);
        easy::key_of_interpreted(pc, state.slots.bytecode, state.slots.bytecode_offset)
    } else {
        0
    };
    let state = &mut workspace.states.node;
    state.key = if state.lines.is_complete() { key } else { 0 };
    0
}

/// The bytecode of the function that was last identified, in the versions whose arrays have their length where code has its
/// data.
#[inline(always)]
pub fn bytecode(workspace: &mut Workspace) -> u64 {
    let (data, place) = (workspace.states.node.function.data, workspace.states.node.layout.code_data);
    Some(member(workspace, data, place)).filter(|&word| is_object(word)).unwrap_or(data)
}

/// The line at an offset in the bytecode of the function that was last identified.
#[inline(always)]
pub fn line_of_bytecode(workspace: &mut Workspace, bytecode: u64, offset: i64) -> u64 {
    let key = workspace.states.node.function.key.guarded_by(offset as u64);
    key.get().unwrap_or_else(|| {
        let table = member(workspace, bytecode, workspace.states.node.layout.bytecode_positions);
        let position = Position(positions::find_node_position(workspace, table, offset));
        let line = lines::line_at(workspace, position);
        if workspace.states.node.lines.is_complete() {
            key.set(line);
        }
        line
    })
}

/// Its id is none if `shared` is no function, or cannot be read.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn identify_node_function(workspace: *mut Workspace, shared: u64) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = (unsafe { workspace.as_mut() }) else { return 0 };
    workspace.states.node.function.id = ObjectId::NONE;
    if read_node_function(workspace, shared) == 0 {
        workspace.states.node.function.script = 0;
        return 0;
    }
    let known = workspace.states.node.function.key.get().map(ObjectId).filter(|&id| objects::is_known(id));
    workspace.states.node.function.id = known.or_else(|| describe(workspace, shared)).unwrap_or_default();
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn read_node_function(workspace: *mut Workspace, shared: u64) -> u64 {
    // SAFETY: it is a map value or null.
    unsafe { workspace.as_mut() }.and_then(|workspace| read(workspace, shared)).map_or(0, |()| 1)
}

#[inline(always)]
fn read(workspace: &mut Workspace, shared: u64) -> Option<()> {
    let len = u64::from(workspace.states.node.layout.shared_flags) + 8;
    workspace.buffer.fill(Some(shared).filter(|&shared| is_object(shared))? - 1, len)?;
    let (super::State { layout, function, isolate, .. }, buffer) = (&mut workspace.states.node, &workspace.buffer);
    (function.data, function.name) = (buffer.u64(SHARED_DATA), buffer.u64(layout.shared_name));
    function.script = buffer.u64(layout.shared_script);
    // Its number in the script follows its flags.
    function.key = Key::new(*isolate, function.name).guarded_by(shared ^ buffer.u32(layout.shared_flags + 4) << 48);

    let mut script = function.script;
    let kind = type_of_node_object(workspace, script);
    let layout = &workspace.states.node.layout;
    if kind == heap::ODDBALL {
        script = 0;
    } else if kind == layout.type_of_debug_info.into() && kind != 0 {
        script = Some(member(workspace, script, DEBUG_INFO_SCRIPT)).filter(|&script| script != 0)?;
    } else if kind != layout.type_of_script.into() {
        return None;
    }
    let number = member(workspace, script, SCRIPT_ID);
    let super::State { function, isolate, .. } = &mut workspace.states.node;
    (function.script, function.script_key) = (script, Key::new(*isolate, script).guarded_by(number));
    function.key = function.key.guarded_by(function.script_key.0);
    Some(())
}

#[inline(always)]
fn describe(workspace: &mut Workspace, shared: u64) -> Option<ObjectId> {
    (find_node_name(workspace, shared) != 0).then_some(())?;
    let line = match workspace.states.node.function.start {
        _ if workspace.states.node.function.script == 0 => NO_SCRIPT,
        0 => TOP_LEVEL,
        start => lines::find_node_line(workspace, start),
    };
    workspace.description.begin();
    workspace.description.add_number(workspace.states.node.function.kind);
    workspace.description.add_number(line);
    strings::describe(workspace, workspace.states.node.function.name)?;
    let script = workspace.states.node.function.script;
    let path = member(workspace, script, SCRIPT_NAME);
    (path != 0 || script == 0).then_some(())?;
    strings::describe(workspace, path)?;
    let id = workspace.announce(NODE)?;
    if workspace.states.node.lines.is_complete() {
        workspace.states.node.function.key.set(id.0);
    }
    Some(id)
}

/// Finds the function's name and start. Says whether `shared` is a function at all.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn find_node_name(workspace: *mut Workspace, shared: u64) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = (unsafe { workspace.as_mut() }) else { return 0 };
    if type_of_node_object(workspace, shared) != workspace.states.node.layout.type_of_shared.into() {
        return 0;
    }
    let scope = workspace.states.node.function.name;
    (workspace.states.node.function.kind, workspace.states.node.function.start) = (object::FUNCTION, 0);
    match type_of_node_object(workspace, scope) {
        // Only a built-in may have no name at all.
        heap::NO_TYPE => (scope == 0 && workspace.states.node.function.script == 0).into(),
        kind if kind == workspace.states.node.layout.type_of_scope.into() => {
            read_scope(workspace, scope).is_some().into()
        }
        kind => strings::is_string(kind).into(),
    }
}

#[inline(always)]
fn read_scope(workspace: &mut Workspace, scope: u64) -> Option<()> {
    workspace.buffer.fill(scope - 1, SCOPE_VARIABLE_COUNT + 8)?;
    let (super::State { layout, function, .. }, buffer) = (&mut workspace.states.node, &workspace.buffer);
    let flags = buffer.u64(SCOPE_FLAGS as u16) >> (layout.scope_flags_shift % 64);
    let count = buffer.u64(SCOPE_VARIABLE_COUNT as u16) >> 32;
    function.name = 0;
    if flags & SCOPE_TYPE == layout.module_scope.into() {
        return Some(());
    }
    let before = if count < MOST_LISTED_NAMES { count } else { 1 } + count + u64::from(flags & HAS_CLASS_VARIABLE != 0);
    let mut offset = u64::from(layout.scope_variables) + 8 * before;
    if flags & HAS_NAME != 0 {
        let name = heap::read(workspace, scope, offset)?;
        workspace.states.node.function.name = if strings::is_empty(workspace, name)? { 0 } else { name };
        offset += 16;
    }
    if flags & HAS_INFERRED_NAME != 0 {
        if workspace.states.node.function.name == 0 {
            workspace.states.node.function.name = heap::read(workspace, scope, offset)?;
            workspace.states.node.function.kind = object::INFERRED;
        }
        offset += 8;
    }
    let fixed = workspace.states.node.layout.scope_position;
    workspace.states.node.function.start =
        heap::read(workspace, scope, if fixed == 0 { offset } else { fixed.into() })? >> 32;
    Some(())
}
