//! From an address in the code cache to the `CodeBlob` that holds it.

use profiler_common::frame::ObjectId;
use profiler_common::runtimes::java::{Layout, debug_data, object};

use super::JAVA;
use crate::kernel::sys;
use crate::walk::objects;
use crate::walk::workspace::cache::Key;
use crate::walk::workspace::{Buffer, Workspace};

/// Bytes of the segment map that are read at once. No entry leads further back.
const MAP_BYTES: u64 = 256;
const FREE_SEGMENT: u64 = 0xff;
/// A block that was made of several free ones keeps a hop for each.
const MOST_HOPS: u64 = 48;
const LONGEST_STUB_NAME: u16 = 64;

/// The blob that was last found.
#[repr(C)]
pub struct Blob {
    pub address: u64,
    /// While it is looked for: the segment that the search is at, and the first of those whose entries are in the buffer.
    segment: u64,
    first_read: u64,
    pub header: Buffer<512>,
}

impl Blob {
    #[inline(always)]
    pub fn is_method(&self, layout: &Layout) -> bool {
        self.header.u16(layout.blob_header_bytes) == layout.nmethod_bytes.into()
    }

    #[inline(always)]
    pub fn frame_bytes(&self, layout: &Layout) -> u64 {
        // Some stubs have a negative size.
        Some(self.header.u32(layout.blob_frame_words)).filter(|&words| words < 1 << 17).unwrap_or(0) * 8
    }

    /// A member that older VMs keep as an address, and newer ones as an offset in the blob.
    #[inline(always)]
    pub fn place(&self, layout: &Layout, member: u16) -> u64 {
        match layout.debug_data {
            debug_data::IN_BLOB => self.header.u64(member),
            _ => self.address.wrapping_add(self.header.u32(member)),
        }
    }

    /// Whether `pc` is in a trampoline, which a call from this method has just entered.
    #[inline(always)]
    pub fn has_trampoline_at(&self, layout: &Layout, pc: u64) -> bool {
        let [start, end] = [layout.nmethod_stubs, layout.nmethod_exception_handler].map(|at| self.header.u32(at));
        (start..end).contains(&pc.wrapping_sub(self.address))
    }

    #[inline(always)]
    pub fn verified_entry(&self, layout: &Layout) -> u64 {
        match layout.debug_data {
            debug_data::IN_BLOB => self.header.u64(layout.nmethod_verified_entry),
            _ => self.place(layout, layout.blob_code).wrapping_add(self.header.u16(layout.nmethod_verified_entry)),
        }
    }
}

/// Reads the header of the blob that holds `pc`. Gives 0 if there is none.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn find_java_blob(workspace: *mut Workspace, pc: u64) -> u64 {
    // SAFETY: it is a map value or null.
    unsafe { workspace.as_mut() }.and_then(|workspace| find(workspace, pc)).is_some().into()
}

#[inline(always)]
fn find(workspace: &mut Workspace, pc: u64) -> Option<()> {
    workspace.spend(1)?;
    let super::State { layout, blob, .. } = &mut workspace.states.java;
    let heap = *layout.heap_of(pc)?;
    (blob.segment, blob.first_read) = ((pc - heap.code.start) >> (layout.segment_bits % 64), u64::MAX);
    for _ in 0..sys::opaque(MOST_HOPS) {
        if workspace.states.java.blob.segment < workspace.states.java.blob.first_read {
            workspace.spend(1)?;
        }
        let (super::State { layout, blob, .. }, buffer) = (&mut workspace.states.java, &mut workspace.buffer);
        sys::forget_memory(blob, buffer);
        if blob.segment < blob.first_read {
            blob.first_read = blob.segment.saturating_sub(MAP_BYTES - 1);
            buffer.fill(heap.segment_map.wrapping_add(blob.first_read), blob.segment - blob.first_read + 1)?;
        }
        match buffer.u8((blob.segment - blob.first_read) as u16) {
            0 => {
                let block = heap.code.start.wrapping_add(blob.segment << (layout.segment_bits % 64));
                blob.address = block.wrapping_add(layout.block_header_bytes.into());
                return blob.header.fill(blob.address, layout.nmethod_bytes.into());
            }
            FREE_SEGMENT => return None,
            back => blob.segment = blob.segment.checked_sub(back)?,
        }
    }
    None
}

/// The id of the stub that was last found, or 0. The start of its name is left in the buffer.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn identify_java_stub(workspace: *mut Workspace) -> u64 {
    // SAFETY: it is a map value or null.
    unsafe { workspace.as_mut() }.and_then(identify_stub).unwrap_or(ObjectId::NONE).0
}

#[inline(always)]
fn identify_stub(workspace: &mut Workspace) -> Option<ObjectId> {
    let name = workspace.states.java.blob.header.u64(workspace.states.java.layout.blob_name);
    workspace.buffer.clear_word(0);
    let len = workspace.buffer.fill_string(name, LONGEST_STUB_NAME);
    let key = Key::new(workspace.process, name).guarded_by(workspace.buffer.u64(0));
    if let Some(id) = key.get().map(ObjectId).filter(|&id| objects::is_known(id)) {
        return Some(id);
    }
    workspace.description.begin();
    workspace.description.add_number(object::STUB);
    // The name is a literal in the VM's file, whose page may not be in memory. The stub then gets a general name.
    let _ = workspace.add_bytes(name, len);
    workspace.announce(JAVA).inspect(|id| key.set(id.0))
}
