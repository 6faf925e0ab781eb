//! The name of the class that a method is in.

use profiler_common::runtimes::ruby::classes;

use super::objects::{TYPE, UNREADABLE, bytes_of, name_of_id, read_object};
use crate::kernel::sys::Loop;
use crate::walk::workspace::Workspace;
use crate::walk::workspace::cache::Key;

/// Added to the name of a class: it is that of the singleton class's object.
pub const IS_SINGLETON: u64 = 1;

/// Types of objects.
const CLASS: u64 = 2;
const MODULE: u64 = 3;

#[inline(always)]
fn read_class(workspace: &mut Workspace, object: u64) -> Option<u64> {
    read_object(workspace, object).filter(|flags| matches!(flags & TYPE, CLASS | MODULE))
}

/// The name of a class or module; 0 if it has none, as when it is the singleton class of an ordinary object.
#[inline(always)]
pub fn name_of_ruby_class(workspace: &mut Workspace, class: u64) -> u64 {
    let Some(flags) = read_class(workspace, class) else { return UNREADABLE };
    if flags & TYPE != CLASS || flags & u64::from(workspace.states.ruby.layout.singleton_flag) == 0 {
        return ruby_class_member(workspace, class, member::NAME);
    }
    let attached = ruby_class_member(workspace, class, member::ATTACHED);
    ruby_class_member(workspace, attached, member::NAME) | IS_SINGLETON
}

/// What is asked of a class. Where it is an instance variable, this is how that one's name begins.
mod member {
    pub const NAME: u64 = u64::from_le_bytes(*b"__classp");
    pub const ATTACHED: u64 = u64::from_le_bytes(*b"__attach");
}

/// Instance variables of a class that are looked at.
const MOST_VARIABLES: u32 = 512;

/// Gives 0 if the object is no class or module, or lacks that member; or [`UNREADABLE`].
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ruby_class_member(workspace: *mut Workspace, class: u64, member: u64) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(workspace) = (unsafe { workspace.as_mut() }) else { return 0 };
    let Some(flags) = read_object(workspace, class) else { return if class == 0 { 0 } else { UNREADABLE } };
    if !matches!(flags & TYPE, CLASS | MODULE) {
        return 0;
    }
    let layout = &workspace.states.ruby.layout;
    let value = if layout.classes == classes::IN_MEMBERS {
        let offset = if member == member::NAME { layout.class_name } else { layout.class_attached };
        workspace.read(class + u64::from(offset))
    } else {
        begin_variables(workspace, flags, member).and_then(|()| {
            EachVariable(workspace).repeat(MOST_VARIABLES);
            Some(workspace.states.ruby.variables.found).filter(|&found| found != SEARCHING)
        })
    };
    // Any other value is `nil`, or some other that is no object.
    value.map_or(UNREADABLE, |value| if value > UNREADABLE && value.is_multiple_of(8) { value } else { 0 })
}

/// In place of the variable's value: it has not been found, but not all variables have been seen either.
const SEARCHING: u64 = u64::MAX;

/// The search for one instance variable of a class.
#[repr(C)]
pub struct Variables {
    wanted: u64,
    /// The entries of an `st_table`, the index of the next and their number; or the list of all shapes, the id of the next
    /// and the array of values.
    list: u64,
    next: u64,
    limit_or_values: u64,
    found: u64,
}

/// The class is in the buffer.
#[inline(always)]
fn begin_variables(workspace: &mut Workspace, flags: u64, wanted: u64) -> Option<()> {
    let (layout, bias) = (&workspace.states.ruby.layout, workspace.states.ruby.interpreter.bias);
    let (list, next, limit_or_values) = if layout.classes == classes::IN_TABLE {
        match workspace.read(workspace.buffer.u64(24).wrapping_add(8))? {
            0 => (0, 0, 0),
            table => {
                workspace.buffer.fill(table, 56)?;
                (workspace.buffer.u64(48), workspace.buffer.u64(32), workspace.buffer.u64(40))
            }
        }
    } else {
        let (values, shapes) = (workspace.buffer.u64(32), u64::from(layout.vm_shapes));
        let vm = workspace.read(layout.vm.wrapping_add(bias))?;
        (workspace.read(vm.wrapping_add(shapes))?, flags >> 32, values)
    };
    workspace.states.ruby.variables = Variables { wanted, list, next, limit_or_values, found: SEARCHING };
    Some(())
}

struct EachVariable<'a>(&'a mut Workspace);

impl Loop for EachVariable<'_> {
    #[inline(always)]
    fn round(&mut self, _: u32) -> bool {
        look_at_variable(self.0).is_some() && self.0.states.ruby.variables.found == SEARCHING
    }
}

#[inline(always)]
fn look_at_variable(workspace: &mut Workspace) -> Option<()> {
    workspace.spend(1)?;
    let Workspace { buffer, states, .. } = workspace;
    let variables = &mut states.ruby.variables;
    let is_table = states.ruby.layout.classes == classes::IN_TABLE;
    if variables.next >= if is_table { variables.limit_or_values } else { u32::MAX.into() } {
        variables.found = 0;
        return Some(());
    }
    let (id, place) = if is_table {
        // An entry has a hash, a key and a value. One that was deleted has a hash of all ones.
        let entry = variables.list.wrapping_add(24 * variables.next);
        buffer.fill(entry, 16)?;
        variables.next += 1;
        (if buffer.u64(0) == u64::MAX { 0 } else { buffer.u64(8) }, entry + 16)
    } else {
        // A shape has the name of the variable that it adds, the number of variables with that, and its parent.
        buffer.fill(variables.list.wrapping_add(32 * variables.next), 32)?;
        variables.next = buffer.u32(28);
        (buffer.u64(8), variables.limit_or_values.wrapping_add(8 * buffer.u32(16)).wrapping_sub(8))
    };
    if id != 0 && has_name(workspace, id) {
        workspace.states.ruby.variables.found = workspace.read(place)?;
    }
    Some(())
}

/// Whether `id` is that of the wanted variable. Once that has been seen, no other's name need be read.
#[inline(always)]
fn has_name(workspace: &mut Workspace, id: u64) -> bool {
    let key = Key::new(workspace.process, workspace.states.ruby.variables.wanted);
    if let Some(wanted) = key.get() {
        return id == wanted;
    }
    let bytes = workspace.spend(7).and_then(|()| name_of_id(workspace, id)).and_then(|name| bytes_of(workspace, name));
    let start = bytes.filter(|&(_, len)| len >= 8).and_then(|(address, _)| workspace.read(address));
    let is_it = start == Some(workspace.states.ruby.variables.wanted);
    if is_it {
        key.set_in_place(id);
    }
    is_it
}
