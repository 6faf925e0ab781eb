//! From a code object to its id.

use profiler_common::frame::ObjectId;
use profiler_common::runtimes::LONGEST_TEXT;
use profiler_common::runtimes::python::FIRST_QUALIFIED;

use super::PYTHON;
use crate::walk::objects;
use crate::walk::workspace::cache::Key;
use crate::walk::workspace::{Recent, Workspace, hash_text};

/// In place of an id. It is a code object whose names cannot be read; it is no code object; or it is a trampoline that
/// Python's own tracebacks leave out.
const UNNAMED: u64 = ObjectId::NONE.0;
pub const INVALID: u64 = 1;
pub const HIDDEN: u64 = 2;

/// Bits of `tp_flags`.
const IS_BYTES: u64 = 1 << 27;
const IS_STR: u64 = 1 << 28;

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn identify_python_code(workspace: *mut Workspace, code: u64) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = (unsafe { workspace.as_mut() }) else { return INVALID };
    identify(workspace, code).unwrap_or(INVALID)
}

#[inline(always)]
fn identify(workspace: &mut Workspace, address: u64) -> Option<u64> {
    workspace.spend(1)?;
    let super::State { layout, code, search, .. } = &mut workspace.states.python;
    code.fill(address, layout.code_bytes.into())?;
    let (name, file, first_line) =
        (code.u64(layout.code_name), code.u64(layout.code_file), code.u32(layout.code_first_line));
    if first_line == 0 && name == file && name != 0 {
        workspace.states.python.recent.set(address, HIDDEN, 0);
        return Some(HIDDEN);
    }
    let version =
        if layout.code_version == 0 || search.versions_differ == 0 { 0 } else { code.u32(layout.code_version) };
    let members = name ^ file.rotate_left(16) ^ code.u64(layout.code_lines).rotate_left(32);
    let mut key = Key::new(workspace.process ^ code.u64(layout.object_type), address)
        .guarded_by(members)
        .guarded_by(version << 32 | first_line);
    // Code that is made and dropped in a loop gets the same addresses each time, and so do its strings. Without a version
    // of its own, which a code object has from 3.12, only their content tells.
    if version == 0 {
        key = key.guarded_by(hash_python_string(workspace, name)).guarded_by(hash_of_file(workspace, file));
    }
    let (recent, guard) = (&workspace.states.python.recent, Recent::guard(key));
    if let Some(id) = recent.renew(address, guard) {
        return Some(id);
    }
    if let Some(id) = key.get().filter(|&id| objects::is_known(ObjectId(id))) {
        recent.set_guarded(address, id, guard);
        return Some(id);
    }
    let id = describe(workspace, key);
    if id > INVALID {
        workspace.states.python.recent.set(address, id, 0);
    }
    Some(id)
}

/// Many frames of a stack share the name of their file.
#[inline(always)]
fn hash_of_file(workspace: &mut Workspace, string: u64) -> u64 {
    // The address is changed so that a corrupt frame cannot take a string for a code object that was met.
    if let Some(met) = workspace.states.python.recent.get(!string) {
        return met.id;
    }
    let hash = hash_python_string(workspace, string);
    workspace.states.python.recent.set(!string, hash, 0);
    hash
}

/// The characters of a string.
struct Characters {
    address: u64,
    count: u64,
    /// 1, 2 or 4.
    width: u64,
    /// The bytes from the string's start that are in the buffer.
    copied: u64,
}

/// How much of a string is read at once, if its page has that much. Most names then need no second read.
const STRING_BYTES: u64 = 192;
const PAGE: u64 = 4096;

/// Leaves the string's header in the buffer. Only a compact string has its characters right after that; a name is none only
/// if it is of a subclass of `str`.
#[inline(always)]
fn read_string(workspace: &mut Workspace, string: u64) -> Option<Characters> {
    let copied = (PAGE - string % PAGE).min(STRING_BYTES).max(u64::from(workspace.states.python.layout.length) + 24);
    // The names of the modules that are built in lie in the interpreter's file.
    workspace.needing(string, |it| it.buffer.fill(string, copied))?;
    let (layout, buffer) = (&workspace.states.python.layout, &workspace.buffer);
    let state = buffer.u32(layout.length + 16) >> (layout.kind_bit % 32);
    let (width, is_compact, is_ascii) = (state & 7, state & 8 != 0, state & 16 != 0);
    let header = if is_ascii { layout.ascii_characters } else { layout.wide_characters };
    is_compact.then(|| Characters {
        address: string.wrapping_add(header.into()),
        count: buffer.u64(layout.length),
        width,
        copied,
    })
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn hash_python_string(workspace: *mut Workspace, string: u64) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = (unsafe { workspace.as_mut() }) else { return 0 };
    let Some(Characters { address, count, width, copied }) = read_string(workspace, string) else { return 0 };
    let (start, len) = (address.wrapping_sub(string), count.wrapping_mul(width));
    match workspace.buffer.u64(workspace.states.python.layout.length + 8) {
        u64::MAX if start.saturating_add(len) <= copied => workspace.buffer.hash(start, len),
        u64::MAX => hash_text(workspace, address, len),
        pythons_own => pythons_own,
    }
}

/// Whether the type of the object whose header is in the buffer has this flag. That header is then gone.
#[inline(always)]
fn has_type(workspace: &mut Workspace, flag: u64) -> Option<()> {
    let layout = &workspace.states.python.layout;
    let flags = workspace.buffer.u64(layout.object_type).wrapping_add(layout.type_flags.into());
    (workspace.read(flags)? & flag != 0).then_some(())
}

/// Adds the width of a string's characters, and the characters. Gives 0 if it cannot.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_python_string(workspace: *mut Workspace, string: u64) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = (unsafe { workspace.as_mut() }) else { return 0 };
    let Some(Characters { address, count, width, .. }) = read_string(workspace, string) else { return 0 };
    workspace.description.add_number(width);
    let len = count.min(LONGEST_TEXT).wrapping_mul(width).min(LONGEST_TEXT);
    has_type(workspace, IS_STR).and_then(|()| workspace.add_bytes(address, len)).is_some().into()
}

/// Describes the code object that was last read: the version of Python, the first line, the name, the file and the line
/// table. Caches its id under `key`.
#[inline(always)]
fn describe(workspace: &mut Workspace, key: Key) -> u64 {
    if workspace.spend(4).and_then(|()| check_type(workspace)).is_none() {
        return INVALID;
    }
    let super::State { layout, code, .. } = &workspace.states.python;
    workspace.description.begin();
    workspace.description.add_number(layout.minor.into());
    workspace.description.add_number(code.u32(layout.code_first_line));
    let [name, file, lines] = [layout.code_name, layout.code_file, layout.code_lines].map(|offset| code.u64(offset));
    if add_python_string(workspace, name) == 0 || add_python_string(workspace, file) == 0 {
        return UNNAMED;
    }
    // A table in a page that is not in memory may be there the next time.
    let has_lines = add_line_table(workspace, lines).is_some();
    if workspace.states.python.layout.minor < FIRST_QUALIFIED {
        workspace.description.needs_source();
    }
    let Some(ObjectId(id)) = workspace.announce(PYTHON) else { return UNNAMED };
    if has_lines {
        key.set(id);
    }
    id
}

/// The type is known by its name, since a program that embeds Python may have its own copy of `PyCode_Type`.
#[inline(always)]
fn check_type(workspace: &mut Workspace) -> Option<()> {
    let super::State { layout, code, .. } = &workspace.states.python;
    let name = workspace.read(code.u64(layout.object_type).wrapping_add(layout.type_name.into()))?;
    // After a fork, the page with the name is not in memory until it is touched.
    let is_code = |text: u64| text << 24 == u64::from_le_bytes(*b"\0\0\0code\0");
    workspace.read(name).map_or(name != 0, is_code).then_some(())
}

#[inline(always)]
fn add_line_table(workspace: &mut Workspace, table: u64) -> Option<()> {
    let length = workspace.states.python.layout.length;
    workspace.buffer.fill(table, u64::from(length) + 8)?;
    let len = workspace.buffer.u64(length);
    has_type(workspace, IS_BYTES)?;
    workspace.add_bytes(table.wrapping_add(u64::from(length) + 16), len)
}

/// The address of one of the copies of the bytecode that a free-threaded build keeps for its threads.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn python_bytecode_copy(workspace: *mut Workspace, code: u64, index: u32) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = (unsafe { workspace.as_mut() }) else { return 0 };
    if workspace.spend(2).is_none() {
        return 0;
    }
    let copies = workspace.read(code.wrapping_add(workspace.states.python.layout.code_copies.into()));
    // The array begins with its length.
    copies.and_then(|copies| workspace.read(copies.wrapping_add(8 + 8 * u64::from(index)))).unwrap_or(0)
}
