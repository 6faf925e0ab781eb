//! Giving a stack its id, and sending it unless userspace has it.
//!
//! A stack with a runtime in it is deep, and most often new only near its leaf. So it is sent in *segments*, counted from
//! the root. Each is a stack of its own that ends in a [`Frame::part`] for the segment before it, and only those that
//! userspace lacks are sent. The same goes for a very deep native stack, which is most often a recursion.

use profiler_common::frame::{DEEP_STACK_PARTS, Frame, USER_FRAMES};
use profiler_common::hash;
use profiler_common::records::{Header, kind};
use profiler_common::tables::{self, Bucket};

use super::scratch::Scratch;
use crate::kernel::sys::{self, Loop};
use crate::settings::config;
use crate::tables::maps::{KNOWN_STACKS, Map};
use crate::tables::ring;

/// In place of an id: the ring had no room for the stack.
pub const UNSENT: u64 = 1;

pub const SEGMENT_FRAMES: usize = 8;
/// A native stack of more frames is sent in segments. Sent whole, the levels of one recursion can fill the ring.
const DEEP_NATIVE_FRAMES: u64 = 256;

#[inline(always)]
fn bucket(id: u64) -> Option<&'static mut Bucket> {
    KNOWN_STACKS.at(tables::bucket_of(id, tables::STACK_BUCKETS))
}

#[inline(always)]
pub fn is_known(id: u64) -> bool {
    bucket(id).is_some_and(|bucket| ring::holds(bucket, id))
}

/// Sends the record that starts with `header` and has `bytes` after that, as the stack `id`. Gives `id` or [`UNSENT`].
#[inline(always)]
pub fn send(id: u64, header: &mut Header, bytes: u64) -> u64 {
    let describe = || {
        header.id = id;
        (&raw const *header, size_of::<Header>() as u64 + bytes)
    };
    if bucket(id).is_some_and(|bucket| ring::send_once(bucket, id, false, describe)) { id } else { UNSENT }
}

#[inline(always)]
pub fn id_of(scratch: &Scratch) -> u64 {
    hash::finish(hash::mix(scratch.hash, scratch.stack.header.detail.into()))
}

/// Gives the id of the stack in `scratch`, of which the first `bytes` are sent.
#[inline(always)]
pub fn publish(scratch: &mut Scratch, bytes: u64) -> u64 {
    let bytes = sys::opaque(bytes).min(size_of::<[Frame; USER_FRAMES]>() as u64);
    send(id_of(scratch), &mut scratch.stack.header, bytes)
}

/// Like [`publish`], for the frames of a walk.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn publish_frames(scratch: *mut Scratch) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(scratch) = (unsafe { scratch.as_mut() }) else { return UNSENT };
    // Userspace needs the frames of an unfinished walk in one record.
    let is_deep = scratch.depth > DEEP_NATIVE_FRAMES && scratch.unfinished.depth != scratch.depth;
    if (scratch.turns.has_met_runtime() || is_deep) && !is_known(id_of(scratch)) {
        let segments = (sys::load(&scratch.depth) as u32).saturating_sub(2) / SEGMENT_FRAMES as u32;
        scratch.last_segment = 0;
        Segments(scratch).repeat(segments);
        match sys::load(&scratch.last_segment) {
            0 => {}
            UNSENT => return UNSENT,
            id => {
                scratch.stack.body[sys::opaque(scratch.depth) as usize % USER_FRAMES] = Frame::part(id);
                scratch.depth += 1;
            }
        }
    }
    publish(scratch, sys::load(&scratch.depth) * size_of::<Frame>() as u64)
}

/// Takes one segment after another off the root end of the stack.
struct Segments<'a>(&'a mut Scratch);

impl Loop for Segments<'_> {
    #[inline(always)]
    fn round(&mut self, _: u32) -> bool {
        let scratch = &mut *self.0;
        let parent = scratch.last_segment;
        scratch.depth -= SEGMENT_FRAMES as u64;
        let before = sys::opaque(scratch.depth.wrapping_sub(1)) as usize % USER_FRAMES;
        // SAFETY: the scratch area has room for this many frames after the last.
        let [room, frames @ .., link] =
            unsafe { &mut *scratch.stack.body.as_mut_ptr().add(before).cast::<[Frame; SEGMENT_FRAMES + 2]>() };
        let first = hash::mix(config!(seed), parent);
        let id = hash::finish(frames.iter().fold(first, |state, frame| hash::mix(state, frame.fingerprint())));
        // The record is made where the frames are. Its header borrows the place of a frame, which is as large.
        let borrowed = sys::load(room);
        // SAFETY: both are two words, and any bits are valid.
        let header = unsafe { &mut *(&raw mut *room).cast::<Header>() };
        (header.kind, header.detail, *link) = (kind::USER_STACK, 0, Frame::part(parent));
        let sent = send(id, header, (SEGMENT_FRAMES + usize::from(parent != 0)) as u64 * size_of::<Frame>() as u64);
        sys::store(room, borrowed);
        scratch.last_segment = sent;
        sent != UNSENT
    }
}

/// Makes room in a full stack, by sending its frames as a part and keeping one that stands for them. Says whether it did.
#[inline(always)]
pub fn make_room(scratch: &mut Scratch) -> bool {
    if !scratch.turns.has_met_runtime() || scratch.parts + 1 >= DEEP_STACK_PARTS {
        return false;
    }
    let id = publish(scratch, size_of::<[Frame; USER_FRAMES]>() as u64);
    if id != UNSENT {
        scratch.empty();
        scratch.push(Frame::part(id));
        scratch.parts += 1;
    }
    id != UNSENT
}
