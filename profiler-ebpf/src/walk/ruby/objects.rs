//! Reading Ruby's strings and arrays, and the names of its `ID`s.

use profiler_common::runtimes::LONGEST_TEXT;

use crate::walk::workspace::Workspace;

/// In place of a string, which is 0 if there is none: there is one, but it cannot be found.
pub const UNREADABLE: u64 = 8;

/// The bits of an object's flags that have its type, and some types.
pub const TYPE: u64 = 0x1f;
const STRING: u64 = 5;
const ARRAY: u64 = 7;
/// Set if a string's bytes lie outside its slot, and if an array's elements lie inside.
const EMBEDDING: u64 = 0x2000;

/// An operator's `ID` is its serial number. Any other is far larger, and has four bits more.
const OPERATORS: u64 = 0x400;
const IDS_PER_ARRAY: u64 = 512;

/// Leaves the object's first five words in the buffer, and gives its flags.
#[inline(always)]
pub fn read_object(workspace: &mut Workspace, object: u64) -> Option<u64> {
    (object > UNREADABLE && object.is_multiple_of(8)).then_some(())?;
    workspace.buffer.fill(object, 40).map(|()| workspace.buffer.u64(0))
}

/// An element of the array that was last read.
#[inline(always)]
fn element(workspace: &mut Workspace, array: u64, index: u64) -> Option<u64> {
    let (flags, buffer) = (workspace.buffer.u64(0), &workspace.buffer);
    let (start, len) =
        if flags & EMBEDDING != 0 { (array + 16, flags >> 15 & 0x7f) } else { (buffer.u64(32), buffer.u64(16)) };
    (flags & TYPE == ARRAY && index < len).then_some(())?;
    workspace.read(start.wrapping_add(8 * index))
}

/// A path is a string, or an array of that and the real path.
#[inline(always)]
pub fn first_if_array(workspace: &mut Workspace, object: u64) -> Option<u64> {
    if read_object(workspace, object)? & TYPE == ARRAY { element(workspace, object, 0) } else { Some(object) }
}

/// The address and the length of a string's bytes.
#[inline(always)]
pub fn bytes_of(workspace: &mut Workspace, string: u64) -> Option<(u64, u64)> {
    let flags = read_object(workspace, string).filter(|flags| flags & TYPE == STRING)?;
    Some(match flags & EMBEDDING {
        0 if workspace.states.ruby.layout.length_in_flags != 0 => (string + 16, flags >> 14 & 31),
        0 => (string + 24, workspace.buffer.u64(16)),
        _ => (workspace.buffer.u64(24), workspace.buffer.u64(16)),
    })
}

/// Adds a string, which is empty if it is 0, and then a number. Gives 0 if it cannot.
///
/// The names of what is built in are constants in the interpreter's file, whose pages a forked worker lacks until it touches
/// them. Such a string is left empty too, and the number has its offset in that file above its length. Otherwise that is 0.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn add_ruby_string(workspace: *mut Workspace, string: u64) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = (unsafe { workspace.as_mut() }) else { return 0 };
    let mut place = 0;
    if string == 0 {
        workspace.description.add_number(0);
    } else {
        let Some((address, len)) = bytes_of(workspace, string) else { return 0 };
        if workspace.add_bytes(address, len.min(LONGEST_TEXT)).is_none() {
            let state = &mut workspace.states.ruby;
            let [start, bytes, offset] = state.layout.constants;
            let distance = address.wrapping_sub(state.interpreter.bias).wrapping_sub(start);
            if distance >= bytes {
                return 0;
            }
            (place, state.function.needs_file) = ((offset + distance) << 16 | len.min(LONGEST_TEXT), 1);
        }
    }
    workspace.description.add_number(place);
    1
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn name_of_ruby_id(workspace: *mut Workspace, id: u64) -> u64 {
    // SAFETY: it is a map value or null.
    unsafe { workspace.as_mut() }.and_then(|workspace| name_of_id(workspace, id)).unwrap_or(0).max(UNREADABLE)
}

/// The table is an array of arrays, in which each `ID` has its string and its symbol.
#[inline(always)]
pub fn name_of_id(workspace: &mut Workspace, id: u64) -> Option<u64> {
    let serial = if id < OPERATORS { id } else { id >> 4 };
    let super::State { layout, interpreter, .. } = &workspace.states.ruby;
    let mut object = workspace.read(layout.symbols.wrapping_add(interpreter.bias))?;
    for index in [serial / IDS_PER_ARRAY, serial % IDS_PER_ARRAY * 2] {
        read_object(workspace, object)?;
        object = element(workspace, object, index)?;
    }
    Some(object)
}
