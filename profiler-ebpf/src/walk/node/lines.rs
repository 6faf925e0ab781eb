//! From a character of a script to its line.
//!
//! V8 lists a script's lines only once something has asked for one. So the line feeds are counted in the source as V8 holds
//! it, which is also right for code that was transpiled or is in no file. The count at the start of each 4 KiB is kept.

use profiler_common::runtimes::node::newlines::{self, MOST_WORDS, Width};
use profiler_common::runtimes::node::positions::Position;

use super::heap::{integer, member};
use super::strings;
use crate::kernel::sys::{self, Loop};
use crate::walk::workspace::Workspace;
use crate::walk::workspace::cache::Key;

const SCRIPT_SOURCE: u64 = 8;
const SCRIPT_FIRST_LINE: u64 = 24;

const CHUNK_BYTES: u64 = 4096;
const BLOCK_BYTES: u64 = 8 * MOST_WORDS;
/// What one call counts at most. The next goes on from there, so a huge script gets its lines over several samples.
const MOST_BYTES: u64 = 512 << 10;
/// Counting stops when the walk has only this much of its budget left, which is then for names.
const RESERVE: i64 = 8192;

/// In place of a count. Node.js has its own modules compiled already, so their source may never be brought into memory.
const UNREADABLE: u64 = u64::MAX;

#[repr(C)]
pub struct Lines {
    /// 1 if a line or a position was not found that may be at another time.
    is_pending: u64,
    source: u64,
    width: Width,
    /// The bytes of the source that have been counted and that are to be, and the line feeds so far.
    done: u64,
    end: u64,
    count: u64,
}

impl Lines {
    #[inline(always)]
    pub fn begin(&mut self) {
        self.is_pending = 0;
    }

    /// Something could not be read, so what was found must not be kept.
    #[inline(always)]
    pub fn set_pending(&mut self) {
        self.is_pending = 1;
    }

    /// Whether the answers since [`Self::begin`] are final.
    #[inline(always)]
    pub fn is_complete(&self) -> bool {
        self.is_pending == 0
    }
}

/// The keys of what is kept about a script: the line of a character, the count at a byte, and the furthest such byte.
#[inline(always)]
fn key_of_line(workspace: &Workspace, character: u64) -> Key {
    workspace.states.node.function.script_key.guarded_by(character)
}

#[inline(always)]
fn key_of_count(workspace: &Workspace, byte: u64) -> Key {
    key_of_line(workspace, 1 << 32 | byte)
}

#[inline(always)]
fn key_of_furthest(workspace: &Workspace) -> Key {
    key_of_line(workspace, 2 << 32)
}

#[inline(always)]
pub fn line_at(workspace: &mut Workspace, position: Position) -> u64 {
    position.character().map_or(0, |character| find_node_line(workspace, character))
}

/// The line in the script of the function that was last read, or 0.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn find_node_line(workspace: *mut Workspace, character: u64) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = unsafe { workspace.as_mut() }.filter(|it| it.states.node.function.script != 0) else {
        return 0;
    };
    key_of_line(workspace, character).get().or_else(|| count(workspace, character)).unwrap_or(0)
}

#[inline(always)]
fn count(workspace: &mut Workspace, character: u64) -> Option<u64> {
    let source = member(workspace, workspace.states.node.function.script, SCRIPT_SOURCE);
    strings::first_piece(workspace, source)?;
    let super::State { text, lines, .. } = &mut workspace.states.node;
    (character <= text.len).then_some(())?;
    (lines.source, lines.width, lines.end) = (text.address, text.width, text.width.bytes_of(character));
    find_node_count(workspace);
    Blocks(workspace).repeat((MOST_BYTES / BLOCK_BYTES) as u32);
    let lines = &mut workspace.states.node.lines;
    if lines.done < lines.end {
        lines.is_pending = 1;
        return None;
    }
    let first = integer(member(workspace, workspace.states.node.function.script, SCRIPT_FIRST_LINE));
    let count = workspace.states.node.lines.count;
    let line = if count == UNREADABLE { 0 } else { (first + 1 + count as i64).max(0) as u64 };
    key_of_line(workspace, character).set(line);
    Some(line)
}

/// Has the count go on from the nearest place at which it is known.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn find_node_count(workspace: *mut Workspace) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = (unsafe { workspace.as_mut() }) else { return 0 };
    let own = workspace.states.node.lines.end & !(CHUNK_BYTES - 1);
    let known = |byte| key_of_count(workspace, byte).get().map(|count| (byte, count));
    let furthest = || key_of_furthest(workspace).get().filter(|&byte| byte <= own).and_then(known);
    let (done, count) = known(own).or_else(furthest).unwrap_or((0, 0));
    (workspace.states.node.lines.done, workspace.states.node.lines.count) = (done, count);
    0
}

struct Blocks<'a>(&'a mut Workspace);

impl Loop for Blocks<'_> {
    #[inline(always)]
    fn round(&mut self, _: u32) -> bool {
        let Lines { done, end, .. } = self.0.states.node.lines;
        if done >= end || done % CHUNK_BYTES == 0 && begin_chunk(self.0).is_none() {
            return false;
        }
        let (lines, mut marks) = (&mut self.0.states.node.lines, 0);
        for _ in 0..sys::opaque(MOST_WORDS) {
            sys::forget_memory(lines, &mut self.0.window);
            let (word, left) = (self.0.window.word_with(lines.source + lines.done), lines.end - lines.done);
            lines.done += 8;
            if left <= 8 {
                marks += lines.width.marks(word & u64::MAX >> ((64 - 8 * left) % 64));
                break;
            }
            marks += lines.width.marks(word);
        }
        lines.count += newlines::count(marks);
        true
    }
}

#[inline(always)]
fn begin_chunk(workspace: &mut Workspace) -> Option<()> {
    let Lines { done, count, .. } = workspace.states.node.lines;
    if done != 0 {
        key_of_count(workspace, done).set_in_place(count);
        key_of_furthest(workspace).set_in_place(workspace.states.node.lines.done);
    }
    workspace.spend(16).filter(|()| workspace.budget_left() > RESERVE)?;
    let Lines { source, done, end, .. } = workspace.states.node.lines;
    let is_read = workspace.window.fill(source + done, end - done);
    if is_read.is_none() {
        let lines = &mut workspace.states.node.lines;
        (lines.done, lines.count) = (lines.end, UNREADABLE);
    }
    is_read
}
