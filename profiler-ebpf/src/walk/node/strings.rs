//! Reading V8's strings. Their characters are in the object, in memory outside the heap, or in other strings.

use profiler_common::runtimes::node::newlines::Width;
use profiler_common::runtimes::node::piece;

use super::heap::{self, integer, is_object};
use crate::kernel::sys::{self, Loop};
use crate::walk::workspace::Workspace;

/// The bits of a string's instance type.
const NOT_A_STRING: u64 = !0x7f;
const REPRESENTATION: u64 = 7;
const ONE_BYTE: u64 = 8;
/// An external string with this bit does not keep the address of its characters.
const UNCACHED: u64 = 16;

const SEQUENTIAL: u64 = 0;
const CONCATENATED: u64 = 1;
const EXTERNAL: u64 = 2;
const SLICED: u64 = 3;

/// The length is the upper half of this word.
const LEN: u64 = 8;
/// The characters or a string; and after that another string, an offset, or the address of the characters.
const FIRST: u64 = 16;
const SECOND: u64 = 24;

/// How many strings may wait while those before them are read, and how many are looked at in all.
const MOST_WAITING: usize = 32;
const MOST_STRINGS: u32 = 96;
/// The bytes that one string may take in a description. The rest is left out.
const MOST_BYTES: u64 = 1024;

#[repr(C)]
pub struct Text {
    /// The piece that was last read. Its length is in characters, and its address is 0 if it has none of its own.
    pub address: u64,
    pub len: u64,
    pub width: Width,
    /// A slice that is waiting for its parent: its first character, and its length or else 0.
    slice_start: u64,
    slice_len: u64,
    /// The strings that are still to be read, the next last.
    count: u64,
    waiting: [u64; MOST_WAITING],
    /// The bytes that may still be added.
    room: i64,
}

impl Text {
    #[inline(always)]
    fn begin(&mut self, string: u64) {
        (self.waiting[0], self.count) = (string, 1);
        sys::store(&mut self.slice_start, 0);
        sys::store(&mut self.slice_len, 0);
    }

    #[inline(always)]
    fn push(&mut self, string: u64) {
        self.waiting[sys::opaque(self.count) as usize % MOST_WAITING] = string;
        self.count += 1;
    }
}

#[inline(always)]
pub fn is_string(kind: u64) -> bool {
    kind & NOT_A_STRING == 0
}

#[inline(always)]
pub fn is_empty(workspace: &mut Workspace, string: u64) -> Option<bool> {
    // A function with no name may have 0 there.
    if string == 0 { Some(true) } else { heap::read(workspace, string, LEN).map(|word| word >> 32 == 0) }
}

/// Reads the next string that is waiting. That gives a piece, or more strings to read. Says whether it could.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn next_node_piece(workspace: *mut Workspace) -> u64 {
    // SAFETY: it is a map value or null.
    unsafe { workspace.as_mut() }.and_then(next_piece).map_or(0, |()| 1)
}

#[inline(always)]
fn next_piece(workspace: &mut Workspace) -> Option<()> {
    let text = &mut workspace.states.node.text;
    text.count = text.count.checked_sub(1).filter(|&count| count + 2 <= MOST_WAITING as u64)?;
    text.address = 0;
    let string = text.waiting[sys::opaque(text.count) as usize % MOST_WAITING];
    let kind = heap::type_of(workspace, string)?;
    if !is_string(kind) {
        // As the name of a script that has none.
        return Some(());
    }
    let len = heap::read(workspace, string, LEN)? >> 32;
    let address = match kind & REPRESENTATION {
        SEQUENTIAL => string + FIRST - 1,
        EXTERNAL => heap::read(workspace, string, SECOND).filter(|_| kind & UNCACHED == 0)?,
        representation => {
            if representation == CONCATENATED || representation == SLICED {
                let second = heap::read(workspace, string, SECOND)?;
                let text = &mut workspace.states.node.text;
                if representation == CONCATENATED {
                    text.push(second);
                } else {
                    (text.slice_start, text.slice_len) = (integer(second) as u64, len);
                }
            }
            let first = heap::read(workspace, string, FIRST)?;
            workspace.states.node.text.push(first);
            return Some(());
        }
    };
    let text = &mut workspace.states.node.text;
    text.width = Width::new(kind & ONE_BYTE != 0);
    text.address = address.wrapping_add(text.width.bytes_of(text.slice_start));
    text.len = if text.slice_len == 0 { len } else { text.slice_len };
    sys::store(&mut text.slice_start, 0);
    sys::store(&mut text.slice_len, 0);
    Some(())
}

/// Finds the first piece of `string`. The parser has made a script's source into one.
#[inline(always)]
pub fn first_piece(workspace: &mut Workspace, string: u64) -> Option<()> {
    workspace.states.node.text.begin(string);
    for _ in 0..sys::opaque(4) {
        if next_node_piece(workspace) == 0 {
            break;
        } else if workspace.states.node.text.address != 0 {
            return Some(());
        }
    }
    None
}

/// Adds the pieces of `string` to the description. Anything else counts as an empty string.
#[inline(always)]
pub fn describe(workspace: &mut Workspace, string: u64) -> Option<()> {
    if is_object(string) {
        let text = &mut workspace.states.node.text;
        text.begin(string);
        text.room = MOST_BYTES as i64;
        Pieces(workspace).repeat(MOST_STRINGS);
        (workspace.states.node.text.count == 0).then_some(())?;
    }
    workspace.description.add_number(piece::END);
    Some(())
}

/// It leaves no string waiting unless it fails.
struct Pieces<'a>(&'a mut Workspace);

impl Loop for Pieces<'_> {
    #[inline(always)]
    fn round(&mut self, _: u32) -> bool {
        let mut is_read = next_node_piece(self.0) != 0;
        let text = &mut self.0.states.node.text;
        if is_read && text.address != 0 && text.len != 0 {
            let (address, len) = (text.address, text.width.bytes_of(text.len).min(text.room as u64));
            text.room -= 16 + len.next_multiple_of(8) as i64;
            self.0.description.add_number(if text.width.bytes_of(1) == 1 { piece::LATIN_1 } else { piece::UTF_16 });
            is_read = self.0.add_bytes(address, len).is_some();
        }
        let text = &mut self.0.states.node.text;
        if !is_read || text.room <= 0 {
            text.count = (!is_read).into();
        }
        is_read && text.count != 0
    }
}
