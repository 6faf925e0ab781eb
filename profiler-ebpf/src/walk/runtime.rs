//! Which files and processes hold a runtime.
//!
//! A runtime's step is a global function, which the loader leaves out until userspace first meets that runtime. Userspace
//! then loads the programs again with that step, has the running ones [hand over](crate::tables::maps::run) to those, and
//! only then gives the file a [`Layout`].

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::macros::map;
use aya_ebpf::maps::HashMap;
use profiler_common::frame::ObjectId;
use profiler_common::records::{Header, Record, kind};
use profiler_common::runtimes::{self, FrameKind, Layout};

use super::mappings::Mapping;
use super::scratch::Scratch;
use super::workspace::cache::Key;
use crate::kernel::sys;
use crate::kernel::task::Task;
use crate::tables::maps::{self, Map};
use crate::tables::ring;

#[map]
static LAYOUTS: HashMap<ObjectId, Layout> = HashMap::with_max_entries(runtimes::LAYOUTS, BPF_F_NO_PREALLOC);

/// The runtimes whose steps are loaded, as a set of kinds of frame.
#[inline(always)]
pub fn joined() -> u64 {
    maps::control().map_or(0, |control| sys::load(&control.runtimes))
}

#[inline(always)]
pub fn layout(file: ObjectId) -> Option<&'static mut Layout> {
    if joined() == 0 { None } else { LAYOUTS.at(file) }
}

/// The layout for the code that the current process has generated.
#[inline(always)]
pub fn layout_of_process() -> Option<&'static mut Layout> {
    if joined() == 0 { None } else { LAYOUTS.at(runtimes::key_of_process(Task::current().pid())) }
}

/// The file of the interpreter `kind` in the current process, and its bias. The walk is in that file, or in code that the
/// interpreter has generated, or has ended. Both are remembered for the walks that are lost before they get to either.
#[inline(always)]
pub fn find_interpreter(scratch: &Scratch, process: u64, kind: FrameKind) -> Option<(ObjectId, u64)> {
    let key = |field| Key::new(process, kind.bit()).guarded_by(field);
    if scratch.turns.has_ended() {
        return Some((ObjectId(key(0).get()?), key(1).get()?));
    }
    let (file, bias) = match scratch.mapping.first.kind() {
        FrameKind::NATIVE => (scratch.mapping.first.object, scratch.mapping.bias()),
        _ => layout_of_process().map(|layout| (ObjectId(layout.words[0]), layout.words[1]))?,
    };
    if key(1).get() != Some(bias) || key(0).get() != Some(file.0) {
        key(0).set(file.0);
        key(1).set(bias);
    }
    Some((file, bias))
}

/// Asks userspace for the layout of the current process, whose id is `process` and which has the runtime's `library`. It is
/// asked again every 8 ms, since a runtime that is still starting may have nothing to tell.
#[inline(always)]
pub fn ask_for_layout(process: u64, library: &Mapping) {
    let (key, time) = (Key::new(process, library.first.object.0), sys::now() >> 23);
    if key.get() != Some(time) {
        key.set(time);
        let header = Header { kind: kind::LAYOUT_WANTED, detail: Task::current().pid(), id: library.first.object.0 };
        let record = Record { header, body: library.bias() };
        ring::send(&raw const record.header, size_of_val(&record) as u64, true);
    }
}
