//! Copying what names an object out of the target while the object is certainly alive. The id is a hash of that, so it is
//! the same wherever and whenever the same code runs.

use profiler_common::frame::ObjectId;
use profiler_common::hash;
use profiler_common::records::{Header, kind};
use profiler_common::runtimes::{FrameKind, LONGEST_TABLE};

use super::Workspace;
use crate::kernel::sys::{self, Loop, peek};
use crate::kernel::task::Task;
use crate::settings::{config, offset};
use crate::walk::objects;

/// Each part starts within this many bytes.
const STARTS: u64 = 4096;
const BYTES: u64 = STARTS + LONGEST_TABLE;

#[repr(C)]
pub struct Description {
    len: u64,
    hash: u64,
    /// 1 if userspace is to be woken for it.
    is_urgent: u64,
    header: Header,
    words: [u64; BYTES as usize / 8 + 2],
}

impl Description {
    #[inline(always)]
    pub fn begin(&mut self) {
        (self.len, self.hash, self.is_urgent) = (0, config!(seed), 0);
    }

    /// Userspace will add to it from a source file. That is within reach only while the process lives, and may be another
    /// in each container, so the id then depends on the process's root too.
    #[inline(always)]
    pub fn needs_source(&mut self) {
        let root = peek(peek(Task::current().0.address(), offset!(task_fs)), offset!(fs_root));
        (self.hash, self.is_urgent) = (hash::mix(self.hash, root), 1);
    }

    #[inline(always)]
    pub fn add_number(&mut self, number: u64) {
        self.words[sys::opaque(self.len / 8) as usize % (STARTS as usize / 8)] = number;
        self.len += 8;
    }
}

impl Workspace {
    /// Adds the `len` bytes at `address`, or the first [`LONGEST_TABLE`] of them. Only the last part may be so long. If they
    /// cannot be read, it adds an empty string and fails.
    #[inline(always)]
    pub fn add_bytes(&mut self, address: u64, len: u64) -> Option<()> {
        (add_to_description(self, address, len) != 0).then_some(())
    }

    /// The id of the object that has been described, which userspace then knows.
    #[inline(always)]
    pub fn announce(&mut self, kind: FrameKind) -> Option<ObjectId> {
        self.spend(4 + self.description.len / 128)?;
        self.description.hash = hash::mix(self.description.hash, kind.0.into());
        self.description.header.detail = u32::from(kind.0) << 24 | self.pid as u32;
        Some(ObjectId(announce_description(&mut self.description))).filter(|&id| id != ObjectId::NONE)
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_to_description(workspace: *mut Workspace, address: u64, len: u64) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(Workspace { description, .. }) = (unsafe { workspace.as_mut() }) else { return 0 };
    let (start, len) = (sys::opaque(description.len) & (STARTS - 8), sys::opaque(len).min(LONGEST_TABLE));
    let place = description.words.as_mut_ptr().wrapping_byte_add(start as usize);
    // SAFETY: there is room for a word, the longest string, and a word of padding.
    unsafe {
        place.byte_add(len as usize & !7).add(1).write_volatile(0);
        let is_read = sys::copy_user(place.add(1).cast(), len, address);
        let len = if is_read { len } else { 0 };
        place.write(len);
        description.len = start + 8 + len.next_multiple_of(8);
        is_read.into()
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn announce_description(description: *mut Description) -> u64 {
    // SAFETY: it is part of a map value, or null.
    let Some(description) = (unsafe { description.as_mut() }) else { return 0 };
    let words = description.len as u32 / 8;
    HashWords(description).repeat(words);
    let id = hash::finish(description.hash);
    (description.header.kind, description.header.id) = (kind::OBJECT, id);
    let len = size_of::<Header>() as u64 + sys::opaque(description.len).min(BYTES);
    if objects::announce(ObjectId(id), description.is_urgent != 0, || (&raw const description.header, len)) {
        id
    } else {
        0
    }
}

struct HashWords<'a>(&'a mut Description);

impl Loop for HashWords<'_> {
    #[inline(always)]
    fn round(&mut self, index: u32) -> bool {
        let Some(&word) = self.0.words.get(sys::opaque(index.into()) as usize) else { return false };
        self.0.hash = hash::mix(self.0.hash, word);
        true
    }
}
