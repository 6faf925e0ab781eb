//! From a `zend_function` to its id, and from one of its instructions to a line.

use profiler_common::frame::ObjectId;
use profiler_common::runtimes::LONGEST_TEXT;
use profiler_common::runtimes::php::function::{INTERNAL, TOP_LEVEL, USER};

use super::PHP;
use crate::walk::objects;
use crate::walk::workspace::cache::Key;
use crate::walk::workspace::{Workspace, hash_text};

/// In place of an id. It is a function whose names cannot be read; it is no function; it is one of two that the engine
/// has for itself, such as the first of a fiber; or it stands for the place of an attribute while that is constructed.
const UNNAMED: u64 = ObjectId::NONE.0;
pub const INVALID: u64 = 1;
pub const HIDDEN: u64 = 2;
pub const STAND_IN: u64 = 3;

/// Beside the line in what is remembered of a frame: the function is written in PHP.
pub const IS_USER: u64 = 1 << 32;

/// Offsets in a `zend_function`, and the values of its type.
const FLAGS: u16 = 4;
const NAME: u16 = 8;
const CLASS: u16 = 16;
const COMMON_BYTES: u64 = 24;
const TYPE_INTERNAL: u64 = 1;
const TYPE_USER: u64 = 2;
const TYPE_EVAL: u64 = 4;

/// The flags for public, protected and private, of which whatever is in a class has one.
const VISIBILITY: u64 = 7;
const TRAMPOLINE: u64 = 1 << 18;
/// The flags of trampolines, of what PHP itself never caches, of closures, and of the copies that tracers make of those. All
/// are freed when they are no longer used.
const PASSING: u64 = TRAMPOLINE | 1 << 19 | 1 << 22 | 1 << 26;
const CLASS_NAME: u64 = 8;

const OPLINE_BYTES: u64 = 32;
const OPLINE_LINE: u64 = 24;

/// Offsets in a `zend_string`, and its type.
const STRING_TYPE: u16 = 4;
const STRING_HASH: u16 = 8;
const STRING_LENGTH: u16 = 16;
const STRING_BYTES: u64 = 24;
const IS_STRING: u64 = 6;

/// Gives the function's id, and finds the line of `opline`.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn identify_php_function(
    workspace: *mut Workspace,
    function: u64,
    opline: u64,
    is_top_level: u64,
) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = (unsafe { workspace.as_mut() }) else { return INVALID };
    let (id, detail) = match read(workspace, function, is_top_level != 0) {
        None => (INVALID, 0),
        Some(INTERNAL) if workspace.states.php.function.u64(NAME) == 0 => (HIDDEN, 0),
        Some(USER) if workspace.states.php.function.u64(NAME) == 0 => (STAND_IN, 0),
        Some(kind) => {
            let detail = if kind == INTERNAL { 0 } else { IS_USER | line(workspace, opline).unwrap_or(0) };
            (id_of(workspace, kind), detail)
        }
    };
    workspace.states.php.detail = detail;
    id
}

/// Whether the function that was last identified as `id` stays where it is until the request ends. The code of a file does not.
#[inline(always)]
pub fn is_lasting(state: &super::State, id: u64) -> bool {
    id > STAND_IN && state.function.u64(NAME) != 0 && state.function.u32(FLAGS) & PASSING == 0
}

/// Copies the function, and gives its kind.
#[inline(always)]
fn read(workspace: &mut Workspace, address: u64, is_top_level: bool) -> Option<u64> {
    workspace.spend(6)?;
    let super::State { layout, function, .. } = &mut workspace.states.php;
    // An internal function is shorter, and may lie at the end of what is mapped.
    let is_whole = function.fill(address, u64::from(layout.function_file) + 16).is_some();
    if !is_whole {
        workspace.needing(address, |it| it.states.php.function.fill(address, COMMON_BYTES))?;
    }
    let function = &workspace.states.php.function;
    match (function.u8(0), function.u64(NAME) == 0) {
        (TYPE_INTERNAL, _) => Some(INTERNAL),
        (TYPE_USER, false) if is_whole => Some(USER),
        (TYPE_USER | TYPE_EVAL, true) if is_whole && is_top_level => Some(TOP_LEVEL),
        (TYPE_USER, true) if is_whole && function.u32(FLAGS) & TRAMPOLINE != 0 => Some(USER),
        _ => None,
    }
}

#[inline(always)]
fn line(workspace: &mut Workspace, opline: u64) -> Option<u64> {
    let super::State { layout, function, .. } = &workspace.states.php;
    let offset = opline.wrapping_sub(function.u64(layout.function_opcodes));
    (offset < function.u32(layout.function_length) * OPLINE_BYTES && offset.is_multiple_of(OPLINE_BYTES))
        .then_some(())?;
    workspace.read_needed(opline + OPLINE_LINE).map(|word| u64::from(word as u32))
}

/// The id of the function that was last read. Its description has its kind, its first line, its class, its name and its
/// file.
///
/// Without the opcode cache each request frees its functions, and the next one's get the same addresses. Nothing counts
/// that, so the guard has a hash of each of the three strings.
#[inline(always)]
fn id_of(workspace: &mut Workspace, kind: u64) -> u64 {
    let super::State { layout, function, .. } = &workspace.states.php;
    let (name, class) = (function.u64(NAME), function.u64(CLASS));
    let is_member = function.u32(FLAGS) & VISIBILITY != 0;
    let (file, first_line) = match kind {
        INTERNAL => (0, 0),
        _ => (function.u64(layout.function_file), function.u32(layout.function_file + 8)),
    };
    // An included file runs in the class of whoever includes it.
    let class = match class != 0 && kind != TOP_LEVEL {
        true => workspace
            .read_needed(class.wrapping_add(CLASS_NAME))
            .filter(|&name| name != 0 && is_member)
            .unwrap_or(u64::MAX),
        false => 0,
    };
    // PHP's own hashes are weak, and classes that use one trait differ in nothing but their names.
    let mut key = Key::new(workspace.process, name).guarded_by(kind << 32 | first_line).guarded_by(class);
    for string in [class, name, file] {
        key = key.guarded_by(hash_php_string(workspace, string));
    }
    if let Some(id) = key.get().filter(|&id| objects::is_known(ObjectId(id))) {
        return id;
    }
    workspace.description.begin();
    workspace.description.add_number(kind);
    workspace.description.add_number(first_line);
    if [class, name, file].into_iter().any(|string| add_php_string(workspace, string) == 0) {
        return UNNAMED;
    }
    let Some(ObjectId(id)) = workspace.announce(PHP) else { return UNNAMED };
    key.set(id);
    id
}

/// Gives the string's length, and leaves its header in the buffer.
#[inline(always)]
fn read_string(workspace: &mut Workspace, string: u64) -> Option<u64> {
    workspace.needing(string, |it| it.buffer.fill(string, STRING_BYTES))?;
    (workspace.buffer.u8(STRING_TYPE) & 15 == IS_STRING).then(|| workspace.buffer.u64(STRING_LENGTH))
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn hash_php_string(workspace: *mut Workspace, string: u64) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = (unsafe { workspace.as_mut() }).filter(|_| string != 0) else { return 0 };
    let key = workspace.states.php.recent.for_this_walk(string);
    if let Some(met) = workspace.states.php.recent.get(key) {
        return met.id;
    }
    let Some(len) = read_string(workspace, string) else { return 1 };
    let hash = match workspace.buffer.u64(STRING_HASH) {
        0 => hash_text(workspace, string.wrapping_add(STRING_BYTES), len),
        phps_own => phps_own,
    };
    workspace.states.php.recent.set(key, hash, 0);
    hash
}

/// Adds a string, which is empty if its address is 0. Gives 0 if it cannot.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_php_string(workspace: *mut Workspace, string: u64) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = (unsafe { workspace.as_mut() }) else { return 0 };
    if string == 0 {
        workspace.description.add_number(0);
        return 1;
    }
    let len = read_string(workspace, string).map(|len| len.min(LONGEST_TEXT));
    let text = string.wrapping_add(STRING_BYTES);
    len.and_then(|len| workspace.needing(text, |it| it.add_bytes(text, len))).is_some().into()
}
