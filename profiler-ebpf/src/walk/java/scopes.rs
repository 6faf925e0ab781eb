//! From an address in a compiled method to the methods that are inlined there.
//!
//! A sorted table of `PcDesc`s gives a *scope* for each call and safepoint. A scope has a method, a bytecode index, and the
//! scope that it is inlined in. These tables go when the code does, so they are read at once, and the frames are sent as a
//! part. For an address between two entries the next one is taken.

use profiler_common::frame::{Frame, ObjectId};
use profiler_common::hash;
use profiler_common::runtimes::java::{debug_data, unsigned5};

use super::{JAVA, method};
use crate::kernel::sys::{self, Loop};
use crate::walk::publish::UNSENT;
use crate::walk::workspace::{MOST_INLINED, Workspace};

const PC_DESC_BYTES: u64 = 16;

#[repr(C)]
pub struct Scopes {
    /// The offset in the code that is looked for, and the entries that the search has left.
    wanted: u64,
    first: u64,
    count: u64,
    /// The first entry at or after that offset: its own offset, and its scope. A scope of 0 is none.
    found: u64,
    scope: u64,
    /// The addresses of the scopes and of the list of methods.
    data: u64,
    methods: u64,
    /// In the scope that was last read.
    position: u64,
}

/// The part that stands for the methods at an address, and whether the tables have an entry for exactly that address.
#[derive(Clone, Copy)]
pub struct Site(pub u64);

impl Site {
    /// Every id has this bit, so it is free to say something else.
    const EXACT: u64 = hash::finish(0);

    #[inline(always)]
    pub fn id(self) -> u64 {
        hash::finish(self.0)
    }

    #[inline(always)]
    pub fn is_exact(self) -> bool {
        self.0 & Self::EXACT != 0
    }
}

/// Looks up the entry for `pc` in the blob that was last found. Says whether it is an exact one.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn find_java_scope(workspace: *mut Workspace, pc: u64) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = (unsafe { workspace.as_mut() }) else { return 0 };
    let super::State { layout, blob, scopes, .. } = &mut workspace.states.java;
    let (header, offset) = (&blob.header, pc.wrapping_sub(blob.place(layout, layout.blob_code)));
    let (base, data, methods) = match layout.debug_data {
        debug_data::IN_BLOB => {
            (blob.address, header.u64(layout.nmethod_scopes), blob.address + header.u32(layout.nmethod_metadata))
        }
        place => {
            let base = header.u64(layout.nmethod_immutable_data);
            let methods = match place {
                debug_data::OUTSIDE => header.u64(layout.nmethod_metadata_base) + header.u32(layout.nmethod_metadata),
                _ => blob.address + header.u32(layout.nmethod_metadata_base) + header.u16(layout.nmethod_metadata),
            };
            (base, base + header.u32(layout.nmethod_scopes), methods)
        }
    };
    let (start, end) = (header.u32(layout.nmethod_pcs), header.u32(layout.nmethod_pcs_end));
    (scopes.data, scopes.methods, scopes.wanted, scopes.scope) = (data, methods, offset, 0);
    (scopes.first, scopes.count) = (base + start, end.saturating_sub(start) / PC_DESC_BYTES);
    // The wrapper of a native method has no table, and nothing inlined.
    scopes.found = if scopes.count == 0 { offset } else { u64::MAX };
    if workspace.spend(3).is_some() {
        Search(workspace).repeat(24);
    }
    (workspace.states.java.scopes.found == offset).into()
}

struct Search<'a>(&'a mut Workspace);

impl Loop for Search<'_> {
    #[inline(always)]
    fn round(&mut self, _: u32) -> bool {
        let Scopes { first, count, .. } = self.0.states.java.scopes;
        let middle = first + count / 2 * PC_DESC_BYTES;
        let Some(entry) = (count != 0).then(|| self.0.read(middle)).flatten() else { return false };
        let (scopes, offset) = (&mut self.0.states.java.scopes, i64::from(entry as i32));
        if offset < scopes.wanted as i64 {
            (scopes.first, scopes.count) = (middle + PC_DESC_BYTES, count - count / 2 - 1);
        } else {
            (scopes.found, scopes.scope, scopes.count) = (offset as u64, entry >> 32, count / 2);
        }
        true
    }
}

impl Scopes {
    /// Has the next site be that of the compiled method alone, as in its prologue.
    #[inline(always)]
    pub fn clear(&mut self) {
        self.scope = 0;
    }
}

/// The site of the entry that was last found, if its scopes lead to the blob's own method.
#[inline(always)]
pub fn site(workspace: &mut Workspace, is_exact: bool) -> Option<Site> {
    workspace.inlined.begin();
    for _ in 0..sys::opaque(MOST_INLINED as u64) {
        let address = next_java_scope(workspace);
        method::identify_java_method(workspace, address);
        match add_java_scope(workspace, address) {
            MORE => {}
            UNSENT => break,
            id => return Some(Site(if is_exact { id } else { id & !Site::EXACT })),
        }
    }
    None
}

/// Reads a scope, and moves on to the one that it is inlined in. Gives the address of its method, or 0.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn next_java_scope(workspace: *mut Workspace) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = (unsafe { workspace.as_mut() }) else { return 0 };
    let super::State { layout, blob, scopes, .. } = &mut workspace.states.java;
    if scopes.scope == 0 {
        scopes.position = 0;
        return blob.header.u64(layout.nmethod_method);
    }
    let Some([outer, number, position]) = read_scope(workspace) else { return 0 };
    let scopes = &mut workspace.states.java.scopes;
    (scopes.scope, scopes.position) = (outer, position);
    let place = scopes.methods.wrapping_add(8 * number).wrapping_sub(8);
    workspace.read(place).unwrap_or(0)
}

const MORE: u64 = 0;

/// Adds the frame of the scope that was last read, whose method has been met at `address`. After the outermost it gives
/// the id of the site, or [`UNSENT`].
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_java_scope(workspace: *mut Workspace, address: u64) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = (unsafe { workspace.as_mut() }) else { return UNSENT };
    let Some(method) = workspace.states.java.recent.get(address) else { return UNSENT };
    let super::State { layout, blob, scopes, .. } = &workspace.states.java;
    workspace.inlined.add(Frame::new(JAVA, ObjectId(method.id), scopes.position));
    if scopes.scope != 0 {
        return MORE;
    } else if address != blob.header.u64(layout.nmethod_method) {
        return UNSENT;
    }
    workspace.inlined.send()
}

/// The scope that it is inlined in, its method's number in the list, and its position.
#[inline(always)]
fn read_scope(workspace: &mut Workspace) -> Option<[u64; 3]> {
    workspace.spend(1)?;
    let super::State { layout, scopes, .. } = &workspace.states.java;
    workspace.buffer.fill(scopes.data.wrapping_add(scopes.scope), 16)?;
    let (mut low, mut high) = (workspace.buffer.u64(0), workspace.buffer.u64(8));
    Some([(); 3].map(|()| {
        let (number, len) = unsigned5::decode(low, layout.excluded_bytes.into());
        let bits = sys::opaque(8 * len);
        (low, high) = (low >> (bits % 64) | high << ((64 - bits) % 64), high >> (bits % 64));
        number.into()
    }))
}
