//! The functions that are inlined at an address in the code of Maglev, which is the quicker of V8's optimising compilers.
//!
//! In most releases its code has no table of positions. But each call that may run JavaScript has a *safepoint*, which leads
//! to a translation with the frames. So does each check that deoptimises the code if it fails, and for an address between
//! calls the nearest of those is taken.

use profiler_common::runtimes::node::translation::Operation;
use profiler_common::unwind::Arch;

use super::heap::{ARRAY_DATA, integer, member};
use super::optimised::{self, EXIT_BYTES, MOST_INLINED, NO_ENTRY};
use crate::kernel::arch::ARCH;
use crate::kernel::sys::{self, Loop};
use crate::walk::workspace::Workspace;

const SAFEPOINTS_HEADER_BYTES: u64 = 16;
const LONGEST_OPERATION: u64 = 20;
const MOST_OPERATIONS: u32 = 2048;

#[repr(C)]
pub struct Frames {
    /// The outermost first: the offset of its bytecode, and the index of its function among the code's literals.
    list: [(i32, u32); MOST_INLINED as usize],
    pub count: u64,
    /// The frames of JavaScript that are still to come.
    left: u64,
    /// The addresses of the next operation and of that in the basis, and how many more are taken from there.
    own: u64,
    basis: u64,
    run: u64,
    operation: Operation,
    safepoints: Safepoints,
    checks: Checks,
}

/// A binary search for the entry of a return address.
#[repr(C)]
struct Safepoints {
    wanted: u64,
    first: u64,
    count: u64,
    /// The sizes of an entry and of its first two members, which are the address and the index of its translation plus 1.
    entry_bytes: u64,
    address_bits: u64,
    index_bits: u64,
    found: u64,
}

impl Frames {
    /// Takes the innermost frame off the list.
    #[inline(always)]
    pub fn pop(&mut self) -> (i32, u32) {
        self.count -= 1;
        self.list[sys::opaque(self.count) as usize % MOST_INLINED as usize]
    }
}

/// The index of the deoptimisation entry for the call that returns to `offset` in the code that was last found.
#[inline(always)]
pub fn entry_of_call(workspace: &mut Workspace, offset: u64) -> Option<u64> {
    let super::State { layout, code, .. } = &workspace.states.node;
    let (table, place) = (code.start + code.len, u64::from(layout.safepoints_len));
    let header = workspace.read(table + place)?;
    let [has_entries, registers, address, index] =
        [(0, 1), (1, 7), (4, 7), (7, 7)].map(|(at, mask)| header >> (32 + at) & mask);
    let search = &mut workspace.states.node.frames.safepoints;
    (search.wanted, search.first, search.found) = (offset, table + SAFEPOINTS_HEADER_BYTES, 0);
    (search.count, search.entry_bytes) = (has_entries * (header & 0xffff), 2 * address + index + 1 + registers);
    (search.address_bits, search.index_bits) = (8 * address, 8 * index);
    Search(workspace).repeat(17);
    workspace.states.node.frames.safepoints.found.checked_sub(1)
}

struct Search<'a>(&'a mut Workspace);

impl Loop for Search<'_> {
    #[inline(always)]
    fn round(&mut self, _: u32) -> bool {
        let Safepoints { first, count, entry_bytes, .. } = self.0.states.node.frames.safepoints;
        let middle = first + count / 2 * entry_bytes;
        let Some(entry) = (count != 0).then(|| self.0.read(middle)).flatten() else { return false };
        let search = &mut self.0.states.node.frames.safepoints;
        let address = entry & !(u64::MAX << search.address_bits);
        if address < search.wanted {
            (search.first, search.count) = (middle + search.entry_bytes, search.count - search.count / 2 - 1);
        } else if address > search.wanted {
            search.count /= 2;
        } else {
            search.found = entry >> search.address_bits & !(u64::MAX << search.index_bits);
        }
        address != search.wanted
    }
}

/// How many bytes of code are searched for a check on each side, and how long its jump is.
const NEAR: u64 = 120;
const JUMP_BYTES: u64 = 6;

/// The index of the deoptimisation entry of the check that is nearest to `offset`, or [`NO_ENTRY`]. A check ends in a
/// conditional jump to its exit, and the exits start at the offset `exits`.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn find_node_check(workspace: *mut Workspace, offset: u64, exits: u64) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = unsafe { workspace.as_mut() }.filter(|_| ARCH == Arch::X86_64) else { return NO_ENTRY };
    let (start, code) = (offset.saturating_sub(NEAR), &workspace.states.node.code);
    let len = code.len.wrapping_sub(start).min(2 * NEAR + JUMP_BYTES);
    if workspace.buffer.fill(code.start + start, len).is_none() {
        return NO_ENTRY;
    }
    let checks = &mut workspace.states.node.frames.checks;
    (checks.middle, checks.len, checks.exits, checks.found) =
        (offset - start, len, exits.wrapping_sub(start), NO_ENTRY);
    checks.exits_len = workspace.states.node.code.len.wrapping_sub(exits);
    Outwards(workspace).repeat(2 * NEAR as u32);
    workspace.states.node.frames.checks.found
}

/// The offsets count from the start of the buffer, which has `len` bytes of the code.
#[repr(C)]
struct Checks {
    middle: u64,
    len: u64,
    exits: u64,
    exits_len: u64,
    found: u64,
}

/// Looks at the bytes after and before the middle in turn.
struct Outwards<'a>(&'a mut Workspace);

impl Loop for Outwards<'_> {
    #[inline(always)]
    fn round(&mut self, index: u32) -> bool {
        let (checks, buffer) = (&mut self.0.states.node.frames.checks, &self.0.buffer);
        let at = checks.middle.wrapping_add(u64::from(index / 2) ^ u64::from(index % 2).wrapping_neg());
        let byte = |distance: u64| buffer.u8(at.wrapping_add(distance) as u16);
        if at >= checks.len || at + JUMP_BYTES > checks.len || byte(0) != 0x0f || byte(1) & 0xf0 != 0x80 {
            return true;
        }
        let target = at + JUMP_BYTES + (byte(2) | byte(3) << 8 | byte(4) << 16 | byte(5) << 24);
        let beyond = target.wrapping_sub(checks.exits);
        if beyond < checks.exits_len && beyond % EXIT_BYTES == 0 {
            checks.found = beyond / EXIT_BYTES;
        }
        checks.found == NO_ENTRY
    }
}

/// Lists the frames of a deoptimisation entry. The list is left empty if that fails.
#[inline(always)]
pub fn list_frames(workspace: &mut Workspace, entry: u64) {
    let start = integer(optimised::of_entry(workspace, entry, optimised::ENTRY_TRANSLATION)) as u64;
    let translations = member(workspace, workspace.states.node.code.data, ARRAY_DATA);
    let own = translations.wrapping_add(ARRAY_DATA - 1).wrapping_add(start);
    let len = read_node_operation(workspace, own);
    let frames = &mut workspace.states.node.frames;
    let (back, left) = frames.operation.as_start();
    (frames.own, frames.left, frames.run, frames.basis) = (own + len, left, 0, own.wrapping_sub(back));
    let skipped = read_node_operation(workspace, own.wrapping_sub(back));
    workspace.states.node.frames.basis += skipped;
    if len != 0 && skipped != 0 && left <= MOST_INLINED {
        Operations(workspace).repeat(MOST_OPERATIONS);
    }
    let frames = &mut workspace.states.node.frames;
    if frames.left != 0 {
        frames.count = 0;
        workspace.states.node.lines.set_pending();
    }
}

/// Gives its length, or 0 if it cannot be read.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn read_node_operation(workspace: *mut Workspace, address: u64) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = (unsafe { workspace.as_mut() }) else { return 0 };
    if workspace.spend(1).and_then(|()| workspace.buffer.fill(address, LONGEST_OPERATION)).is_none() {
        return 0;
    }
    let (super::State { layout, frames, .. }, buffer) = (&mut workspace.states.node, &mut workspace.buffer);
    frames.operation.begin(&layout.opcodes, buffer.u8(0));
    for _ in 0..sys::opaque(LONGEST_OPERATION) {
        sys::forget_memory(frames, buffer);
        if frames.operation.is_whole() {
            return frames.operation.len;
        }
        frames.operation.feed(buffer.u8(frames.operation.len as u16));
    }
    0
}

/// Goes through the translation and its basis side by side.
struct Operations<'a>(&'a mut Workspace);

impl Loop for Operations<'_> {
    #[inline(always)]
    fn round(&mut self, _: u32) -> bool {
        if self.0.states.node.frames.run == 0 {
            // The basis may have ended, and then what follows it is of no use.
            let skipped = read_node_operation(self.0, self.0.states.node.frames.basis);
            let len = read_node_operation(self.0, self.0.states.node.frames.own);
            let super::State { layout, frames, .. } = &mut self.0.states.node;
            frames.own += len;
            if let Some(run) = frames.operation.as_run(&layout.opcodes).filter(|_| len != 0) {
                frames.run = run;
                return true;
            }
            frames.basis += skipped;
            return len != 0 && take(frames);
        }
        let len = read_node_operation(self.0, self.0.states.node.frames.basis);
        let frames = &mut self.0.states.node.frames;
        (frames.basis, frames.run) = (frames.basis + len, frames.run - 1);
        len != 0 && take(frames)
    }
}

/// Takes the operation that was last read, and says whether more frames are to come.
#[inline(always)]
fn take(frames: &mut Frames) -> bool {
    if let Some(frame) = frames.operation.as_interpreted_frame() {
        frames.list[sys::opaque(frames.count) as usize % MOST_INLINED as usize] = frame;
        frames.count += 1;
    }
    frames.left -= u64::from(frames.operation.is_javascript_frame());
    frames.left != 0
}
