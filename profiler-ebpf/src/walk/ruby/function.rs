//! From what a control frame runs to an id and a line.

use profiler_common::frame::ObjectId;
use profiler_common::runtimes::ruby::function::{C_METHOD, METHOD, OTHER};
use profiler_common::runtimes::ruby::rank;

use super::RUBY;
use super::class::{IS_SINGLETON, name_of_ruby_class};
use super::objects::{self, add_ruby_string};
use crate::walk::objects::is_known;
use crate::walk::workspace::Workspace;
use crate::walk::workspace::cache::Key;

/// In place of an id. It is a function whose names cannot be read, or it is no function.
const UNNAMED: u64 = ObjectId::NONE.0;
pub const INVALID: u64 = 1;

/// Offsets in an `rb_method_definition_t`. No two definitions of a process ever have the same serial number.
const DEFINITION_ISEQ: u16 = 8;
const DEFINITION_NAME: u16 = 32;
const DEFINITION_SERIAL: u16 = 40;

/// The flags of an instruction sequence, and the offset of its body.
const INTERNAL_KIND: u64 = 0xf01f;
const ISEQ: u64 = 0x701a;
const ISEQ_BODY: u16 = 16;

/// Offsets in that body, and in its `insns_info`.
const BODY_WORDS: u16 = 4;
const BODY_CODE: u16 = 8;
const BODY_PATH: u16 = 64;
const BODY_LABEL: u16 = 80;
const LINES_COUNT: u16 = 16;
const LINES_TABLE: u16 = 24;
const LINE_ENTRY_BYTES: u64 = 12;

/// What a control frame runs.
#[repr(C)]
pub struct Function {
    pub kind: u64,
    /// Or 0 if it is not known.
    pub pc: u64,
    pub iseq: u64,
    pub environment: u64,
    /// The definition of the method that it is or lies in, or 0; and the class of that.
    pub definition: u64,
    pub owner: u64,
    /// 1 if the search for that method failed.
    pub is_unreadable: u64,
    /// 1 if its description refers to the interpreter's file.
    pub needs_file: u64,
    /// That method's name as an `ID`, and its instruction sequence if it has one.
    name: u64,
    method_iseq: u64,
    /// Where the id and the line are cached, and 1 if they are.
    key: Key,
    pub is_cached: u64,
    pub line: u64,
}

/// Gives the function's id, and finds its line.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn identify_ruby_function(workspace: *mut Workspace) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = (unsafe { workspace.as_mut() }) else { return INVALID };
    (workspace.states.ruby.function.is_cached, workspace.states.ruby.function.line) = (0, 0);
    identify(workspace).unwrap_or(INVALID)
}

/// A definition keeps its own code and that of its blocks alive, and code never moves. So the definition's serial number and
/// an instruction are a guard for those. Any other code, such as that of a file or an `eval`, is described at every walk.
#[inline(always)]
fn identify(workspace: &mut Workspace) -> Option<u64> {
    let Workspace { buffer, states, process, .. } = workspace;
    let function = &mut states.ruby.function;
    (function.is_unreadable == 0 && (function.definition != 0 || function.kind == OTHER)).then_some(())?;
    if function.definition != 0 {
        buffer.fill(function.definition, u64::from(DEFINITION_SERIAL) + 8)?;
        (function.name, function.method_iseq) = (buffer.u64(DEFINITION_NAME), buffer.u64(DEFINITION_ISEQ));
        let key = Key::new(*process, buffer.u64(DEFINITION_SERIAL) << 2 | function.kind);
        // Two classes can share a definition, as with `module_function`.
        let key = key.guarded_by(function.pc).guarded_by(function.owner);
        function.key = key;
        if let Some(id) = key.get().filter(|&id| is_known(ObjectId(id)))
            && let Some(line) = if function.pc == 0 { Some(0) } else { key.guarded_by(0).get() }
        {
            (function.is_cached, function.line) = (1, line);
            return Some(id);
        }
    }
    workspace.spend(16)?;
    let is_cacheable = match read_ruby_code(workspace) {
        code::INVALID => return None,
        found => found == code::OF_METHOD,
    };
    Some(describe(workspace).inspect(|&id| cache(workspace, id, is_cacheable)).unwrap_or(UNNAMED))
}

#[inline(always)]
fn cache(workspace: &mut Workspace, id: u64, is_cacheable: bool) {
    let Function { key, line, .. } = workspace.states.ruby.function;
    if is_cacheable {
        key.guarded_by(0).set(line);
        key.set(id);
        workspace.states.ruby.function.is_cached = 1;
    }
}

/// What [`read_ruby_code`] gives.
mod code {
    pub const INVALID: u64 = 0;
    /// It lives as long as its method's definition, and the key tells it from that method's other code.
    pub const OF_METHOD: u64 = 1;
    pub const OF_ITS_OWN: u64 = 2;
}

/// Copies the body of the function's instruction sequence, if it has one, and finds the line.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn read_ruby_code(workspace: *mut Workspace) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = (unsafe { workspace.as_mut() }) else { return code::INVALID };
    let Function { kind, iseq, definition, method_iseq, .. } = workspace.states.ruby.function;
    if kind == C_METHOD {
        return code::OF_METHOD;
    }
    let Some(body) = body_of(workspace, iseq) else { return code::INVALID };
    let state = &mut workspace.states.ruby;
    if state.body.fill(body, u64::from(state.layout.body_lines + LINES_TABLE) + 8).is_none() {
        return code::INVALID;
    }
    // A frame that is just being pushed can still have the instruction of the last one in its place.
    let word = state.function.pc.wrapping_sub(state.body.u64(BODY_CODE)) / 8;
    let has_instruction = word <= state.body.u32(BODY_WORDS);
    if has_instruction {
        workspace.states.ruby.function.line = line(workspace, word.saturating_sub(1)).unwrap_or(0);
    }
    let is_of_method = match kind {
        METHOD if has_instruction => true,
        // It can have the last one's instruction sequence too. A method from `define_method` has none to compare with.
        METHOD => workspace.states.ruby.function.pc == 0 && iseq == method_iseq,
        // The path of an `eval` is never the same object as that of the method around it.
        _ if has_instruction && definition != 0 => {
            let path = body_of(workspace, method_iseq).and_then(|body| workspace.read(body + u64::from(BODY_PATH)));
            path == Some(workspace.states.ruby.body.u64(BODY_PATH))
        }
        _ => false,
    };
    if is_of_method { code::OF_METHOD } else { code::OF_ITS_OWN }
}

#[inline(always)]
fn body_of(workspace: &mut Workspace, iseq: u64) -> Option<u64> {
    workspace.buffer.fill(iseq, u64::from(ISEQ_BODY) + 8)?;
    (workspace.buffer.u64(0) & INTERNAL_KIND == ISEQ).then(|| workspace.buffer.u64(ISEQ_BODY))
}

/// The line of this word of the code.
#[inline(always)]
fn line(workspace: &mut Workspace, word: u64) -> Option<u64> {
    let super::State { layout, body, .. } = &workspace.states.ruby;
    let (entries, count) = (body.u64(layout.body_lines), body.u32(layout.body_lines + LINES_COUNT));
    let table = body.u64(layout.body_lines + LINES_TABLE);
    let number = if count == 1 { 1 } else { rank(word, |index| workspace.read(table.wrapping_add(8 * index)))? };
    (1..=count).contains(&number).then_some(())?;
    let line = workspace.read(entries.wrapping_add((number - 1) * LINE_ENTRY_BYTES))? as i32;
    u64::try_from(line).ok()
}

/// The description has the kind, 1 for a singleton method, the class and the name of the method, the label and the path. Each
/// string is empty if the function has none. The id of the interpreter's file follows, if a string lies in that.
#[inline(always)]
fn describe(workspace: &mut Workspace) -> Option<u64> {
    let Function { kind, definition, owner, name, .. } = workspace.states.ruby.function;
    workspace.description.begin();
    workspace.states.ruby.function.needs_file = 0;
    workspace.description.add_number(kind);
    let (class, name) = match definition {
        0 => (0, 0),
        _ => (name_of_ruby_class(workspace, owner), objects::name_of_ruby_id(workspace, name)),
    };
    workspace.description.add_number(class & IS_SINGLETON);
    (add_ruby_string(workspace, class & !IS_SINGLETON) != 0).then_some(())?;
    (add_ruby_string(workspace, name) != 0).then_some(())?;
    if kind != C_METHOD {
        (add_ruby_string(workspace, workspace.states.ruby.body.u64(BODY_LABEL).max(objects::UNREADABLE)) != 0)
            .then_some(())?;
        let path = objects::first_if_array(workspace, workspace.states.ruby.body.u64(BODY_PATH))?;
        (add_ruby_string(workspace, path) != 0).then_some(())?;
    }
    if workspace.states.ruby.function.needs_file != 0 {
        workspace.description.add_number(workspace.weave.file.0);
    }
    workspace.announce(RUBY).map(|id| id.0)
}
