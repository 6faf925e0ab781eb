//! From a `Method` to its id.
//!
//! When a class is unloaded, the next one may get all of its addresses, and nothing in a method is numbered. So the guard
//! is the content of the two names, which takes a chain of reads for each method that was not met lately.

use profiler_common::frame::ObjectId;
use profiler_common::runtimes::LONGEST_TEXT;
use profiler_common::runtimes::java::object;

use super::JAVA;
use crate::walk::objects;
use crate::walk::workspace::cache::Key;
use crate::walk::workspace::{Buffer, Met, Workspace, hash_text};

/// Flags of a `ConstMethod`. Each kind of annotation has an address at its very end.
const HAS_LINE_TABLE: u64 = 1;
const HAS_ANNOTATIONS: u64 = 0x780;

/// The method that was last read.
#[repr(C)]
pub struct Method {
    /// The addresses of its `ConstMethod` and of its class.
    constant_part: u64,
    class: u64,
    class_name: Text,
    name: Text,
    header: Buffer<128>,
    pool: Buffer<128>,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Text {
    address: u64,
    len: u64,
}

/// A method that has been identified.
#[derive(Clone, Copy)]
pub struct Identified(pub Met);

impl Identified {
    /// The length of the bytecodes is kept above their address.
    const ADDRESS_BITS: u32 = 48;

    #[inline(always)]
    pub fn id(self) -> ObjectId {
        ObjectId(self.0.id)
    }

    #[inline(always)]
    pub fn is_native(self) -> bool {
        self.0.detail >> Self::ADDRESS_BITS == 0
    }

    /// The position of the bytecode at `address`, if that is one of this method's.
    #[inline(always)]
    pub fn position_of(self, address: u64) -> Option<u64> {
        let index = address.wrapping_sub(self.0.detail & ((1 << Self::ADDRESS_BITS) - 1));
        (index < self.0.detail >> Self::ADDRESS_BITS).then_some(index + 1)
    }
}

/// Fails if there is no method at `address`.
#[inline(always)]
pub fn identify(workspace: &mut Workspace, address: u64) -> Option<Identified> {
    let meet = |workspace: &mut Workspace| {
        identify_java_method(workspace, address);
        workspace.states.java.recent.get(address)
    };
    workspace.states.java.recent.get(address).or_else(|| meet(workspace)).map(Identified)
}

/// Has the walk meet the method at `address`, if there is one.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn identify_java_method(workspace: *mut Workspace, address: u64) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = unsafe { workspace.as_mut() }.filter(|it| it.states.java.recent.get(address).is_none())
    else {
        return 0;
    };
    let key = Key(read_java_method(workspace, address));
    if key.0 == 0 {
        return 0;
    }
    let id = match key.get().filter(|&id| objects::is_known(ObjectId(id))) {
        Some(id) => id,
        None => describe(workspace).inspect(|id| key.set(id.0)).unwrap_or(ObjectId::NONE).0,
    };
    if id == ObjectId::NONE.0 {
        // The next walk may be able to name it, and so must not take this one's word.
        workspace.states.java.recent.begin();
    }
    let super::State { layout, method, .. } = &workspace.states.java;
    let bytecodes = method.constant_part.wrapping_add(layout.const_bytes.into());
    workspace.states.java.recent.set(
        address,
        id,
        method.header.u16(layout.const_code_bytes) << Identified::ADDRESS_BITS | bytecodes,
    );
    0
}

/// Reads the method at `address`, and gives its key in the cache; or 0 if there is no method.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn read_java_method(workspace: *mut Workspace, address: u64) -> u64 {
    // SAFETY: it is a map value or null.
    unsafe { workspace.as_mut() }.and_then(|workspace| read(workspace, address)).map_or(0, |key| key.0)
}

#[inline(always)]
fn read(workspace: &mut Workspace, address: u64) -> Option<Key> {
    // A failed read costs a page fault, so what cannot be a method's address is not tried.
    (address.is_multiple_of(8) && (1 << 16..1 << Identified::ADDRESS_BITS).contains(&address)).then_some(())?;
    workspace.spend(3)?;
    let constant_part =
        workspace.read_needed(address.wrapping_add(workspace.states.java.layout.method_const.into()))?;
    workspace.states.java.method.constant_part = constant_part;
    workspace.needing(constant_part, |it| {
        it.states.java.method.header.fill(constant_part, it.states.java.layout.const_bytes.into())
    })?;
    let pool = workspace.states.java.method.header.u64(workspace.states.java.layout.const_pool);
    workspace.needing(pool, |it| it.states.java.method.pool.fill(pool, it.states.java.layout.pool_bytes.into()))?;
    let super::State { layout, method, .. } = &mut workspace.states.java;
    method.class = method.pool.u64(layout.pool_class);
    let (class_name, name) =
        (method.class.wrapping_add(layout.class_name.into()), method.header.u16(layout.const_name));
    let size = method.header.u32(layout.const_words) << 16 | method.header.u16(layout.const_code_bytes);
    workspace.states.java.method.class_name = read_symbol(workspace, class_name)?;
    workspace.states.java.method.name = read_constant(workspace, name)?;
    let mut key = Key::new(workspace.process, address).guarded_by(constant_part ^ size.rotate_left(40));
    for Text { address, len } in [workspace.states.java.method.class_name, workspace.states.java.method.name] {
        key = key
            .guarded_by(workspace.needing(address, |it| Some(hash_text(it, address, len)).filter(|&hash| hash != 0))?);
    }
    Some(key)
}

/// The text of the `Symbol` whose address is stored at `place`.
#[inline(always)]
fn read_symbol(workspace: &mut Workspace, place: u64) -> Option<Text> {
    let symbol = workspace.read_needed(place)?;
    workspace.needing(symbol, |it| it.buffer.fill(symbol, it.states.java.layout.symbol_body.into()))?;
    let (layout, buffer) = (&workspace.states.java.layout, &workspace.buffer);
    let len = buffer.u16(layout.symbol_length).min(LONGEST_TEXT);
    (len != 0).then_some(Text { address: symbol.wrapping_add(layout.symbol_body.into()), len })
}

/// The text at `index` in the method's constant pool.
#[inline(always)]
fn read_constant(workspace: &mut Workspace, index: u64) -> Option<Text> {
    let super::State { layout, method, .. } = &workspace.states.java;
    read_symbol(workspace, method.header.u64(layout.const_pool).wrapping_add(u64::from(layout.pool_bytes) + 8 * index))
}

#[inline(always)]
fn read_source_file(workspace: &mut Workspace) -> Option<Text> {
    let super::State { layout, method, .. } = &workspace.states.java;
    let index = match layout.pool_source_file {
        0 => workspace.read(method.class.wrapping_add(layout.class_source_file.into()))? & 0xffff,
        offset => method.pool.u16(offset),
    };
    read_constant(workspace, Some(index).filter(|&index| index != 0)?)
}

#[inline(always)]
fn describe(workspace: &mut Workspace) -> Option<ObjectId> {
    // Any number leads to some constant. If the one beside the name's leads to a signature, neither has been overwritten.
    let super::State { layout, method, .. } = &workspace.states.java;
    let signature = read_constant(workspace, method.header.u16(layout.const_signature))?;
    workspace.needing(signature.address, |it| it.buffer.fill(signature.address, 1))?;
    (workspace.buffer.u8(0) == b'('.into()).then_some(())?;
    workspace.description.begin();
    workspace.description.add_number(object::METHOD);
    workspace.description.add_number(workspace.states.java.layout.excluded_bytes.into());
    for Text { address, len } in [workspace.states.java.method.class_name, workspace.states.java.method.name] {
        workspace.add_bytes(address, len)?;
    }
    let Text { address, len } = read_source_file(workspace).unwrap_or(Text { address: 0, len: 0 });
    let _ = workspace.add_bytes(address, len);

    // The line table follows the bytecodes. Its length is not stored, so the other tables after it are taken too.
    let super::State { layout, method, .. } = &workspace.states.java;
    let flags = method.header.u16(layout.const_flags);
    let start = u64::from(layout.const_bytes) + method.header.u16(layout.const_code_bytes);
    let words = method.header.u32(layout.const_words).saturating_sub((flags & HAS_ANNOTATIONS).count_ones().into());
    let len = if flags & HAS_LINE_TABLE == 0 { 0 } else { (8 * words).saturating_sub(start) };
    let _ = workspace.add_bytes(method.constant_part.wrapping_add(start), len);
    workspace.announce(JAVA)
}
