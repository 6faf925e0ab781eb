//! From a user address to a file and an offset in it, by the mappings of this very moment.
//!
//! Nothing is tracked per process, so exec, fork, `dlopen` and reused PIDs need no care, and the same code has the
//! same frames in every process.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use profiler_common::frame::{Frame, ObjectId};
use profiler_common::runtimes::FrameKind;
use profiler_common::{hash, maple};

use super::objects::{self, Announcement, Process};
use super::{runtime, scratch};
use crate::kernel::sys::{self, Loop, Typed, peek};
use crate::kernel::task::Task;
use crate::settings::{config, offset};
use crate::tables::maps;

/// One executable mapping.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Mapping {
    start: u64,
    len: u64,
    /// The frame at `start`.
    pub first: Frame,
    /// The [`FrameKind`] of the runtime whose code it is. For most code that is the kind of its own frames.
    runtime: u32,
    /// 1 if other processes see what is written to it.
    is_shared: u32,
}

impl Mapping {
    #[inline(always)]
    pub fn runtime(&self) -> FrameKind {
        FrameKind(self.runtime as u8)
    }

    /// Makes it stand for generated code that is in no executable mapping. It then has no length.
    #[inline(always)]
    pub fn clear(&mut self) {
        (self.start, self.first) = (0, Frame::new(FrameKind::GENERATED, ObjectId::NONE, 0));
        sys::store(&mut self.len, 0);
    }

    #[inline(always)]
    pub fn len(&self) -> u64 {
        self.len
    }

    #[inline(always)]
    pub fn is_shared(&self) -> bool {
        self.is_shared != 0
    }

    /// What turns a position in its file into an address.
    #[inline(always)]
    pub fn bias(&self) -> u64 {
        self.start.wrapping_sub(self.first.position())
    }

    #[inline(always)]
    pub fn holds(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.len
    }

    #[inline(always)]
    pub fn frame_at(&self, address: u64) -> Frame {
        self.first.advanced_by(address.wrapping_sub(self.start))
    }
}

const RECENT: usize = 4;

/// The mappings that a walk has met, and room to find more.
#[repr(C)]
pub struct Mappings {
    recent: [Mapping; RECENT],
    /// How many have been found.
    found: u64,
    pub process: Process,
    /// Stands for the state of its mappings.
    version: u64,
    /// The process's `mm_struct`.
    mm: u64,
    /// What the search is at: a tagged node, and at its end a `vm_area_struct`.
    cursor: u64,
    /// A copy of the node or mapping.
    copy: maple::Node,
    announcement: Announcement,
}

const VM_EXEC: u64 = 4;
const VM_SHARED: u64 = 8;

impl Mappings {
    /// Gets ready for the current process. What the last walk found is kept if it was in this process and no mapping has
    /// changed since, which only kernels that count such changes can tell. It is never kept across a drain, when
    /// userspace may want a file announced again, or when a file has been found to hold a runtime.
    #[inline(always)]
    pub fn begin(&mut self, mm: Typed) {
        let (process, earlier) = (Process::current(), self.process);
        self.process = process;
        if offset!(mm_changes) != 0 {
            let epoch =
                maps::control().map_or(0, |control| sys::load(&control.epoch) + sys::load(&control.layouts_added));
            let version = epoch << 32 | u64::from(mm.get::<u32>(offset!(mm_changes)));
            if core::mem::replace(&mut self.version, version) == version && process == earlier {
                return;
            }
        }
        self.mm = mm.address();
        self.found = 0;
        for mapping in &mut self.recent {
            sys::store(&mut mapping.len, 0);
        }
    }

    /// The executable mapping that holds `address`.
    #[inline(always)]
    pub fn at(&mut self, address: u64) -> Option<&Mapping> {
        let recent = self.recent.iter().position(|mapping| mapping.holds(address));
        let index = recent.map_or_else(|| add_mapping(self, address), |index| index as u64);
        self.recent.get(sys::opaque(index) as usize)
    }

    /// A member of the copied mapping. The loader checks that each one lies within the copy.
    #[inline(always)]
    fn member(&self, offset: u32) -> u64 {
        self.copy[offset as usize / 8 % 32]
    }

    #[inline(always)]
    fn is_shared(&self) -> bool {
        self.member(offset!(vma_flags)) & VM_SHARED != 0
    }

    /// The `struct file` whose code the copied mapping has, or 0. A loader maps code privately. Shared memory has a file too,
    /// but the code in it was generated.
    #[inline(always)]
    fn code_file(&self) -> u64 {
        if self.is_shared() { 0 } else { self.member(offset!(vma_file)) }
    }

    /// Copies the `vm_area_struct` that holds `address`. Another thread may be changing the tree, so the result is
    /// checked.
    #[inline(always)]
    fn find(&mut self, address: u64) -> bool {
        self.cursor = peek(self.mm, offset!(mm_tree));
        Descent { mappings: self, address }.repeat(12);
        sys::copy_kernel(&mut self.copy, self.cursor)
            && self.member(offset!(vma_mm)) == self.mm
            && (self.member(offset!(vma_start))..self.member(offset!(vma_end))).contains(&address)
    }
}

struct Descent<'a> {
    mappings: &'a mut Mappings,
    address: u64,
}

impl Loop for Descent<'_> {
    #[inline(always)]
    fn round(&mut self, _: u32) -> bool {
        let Mappings { cursor, copy, .. } = self.mappings;
        let node_type = maple::node_type(*cursor);
        let copied = sys::copy_kernel(copy, maple::node_address(*cursor));
        *cursor = maple::child(copy, node_type, self.address);
        copied && node_type != maple::LEAF
    }
}

/// Looks up the mapping at `address` and gives its index in `recent`, or a larger number if there is none.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_mapping(mappings: *mut Mappings, address: u64) -> u64 {
    // SAFETY: it is part of a map value, or null.
    let Some(mappings) = (unsafe { mappings.as_mut() }) else { return u64::MAX };
    if !mappings.find(address) || mappings.member(offset!(vma_flags)) & VM_EXEC == 0 {
        return u64::MAX;
    }
    let index = mappings.found % RECENT as u64;
    mappings.found += 1;
    let (object, file) = (ObjectId(describe_mapping(mappings, index)), mappings.code_file());
    if object != ObjectId::VDSO {
        let (start, end) = (mappings.member(offset!(vma_start)), mappings.member(offset!(vma_end)));
        objects::announce_mapped(&mut mappings.announcement, object.0, file, start, end);
    }
    index
}

/// Puts the mapping that was last found at `index` in `recent`, and gives its object's id.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn describe_mapping(mappings: *mut Mappings, index: u64) -> u64 {
    // SAFETY: it is part of a map value, or null.
    let Some(mappings) = (unsafe { mappings.as_mut() }) else { return 0 };
    let ([start, end], file) =
        ([offset!(vma_start), offset!(vma_end)].map(|at| mappings.member(at)), mappings.code_file());
    let first = if file != 0 {
        // No file system has code so far into a file. The mask keeps a frame's position from running into its kind.
        let offset = mappings.member(offset!(vma_page)) << (offset!(page_shift) & 63) & ((1 << 55) - 1);
        Frame::new(FrameKind::NATIVE, objects::file_id(file), offset)
    } else if start == peek::<u64>(mappings.mm, offset!(mm_vdso)) {
        Frame::new(FrameKind::NATIVE, ObjectId::VDSO, 0)
    } else {
        Frame::new(FrameKind::GENERATED, mappings.process.id(), start)
    };
    let layout =
        if first.kind() == FrameKind::NATIVE { runtime::layout(first.object) } else { runtime::layout_of_process() };
    let runtime = layout.map_or(first.kind().0.into(), |layout| layout.kind as u32);
    let is_shared = mappings.is_shared().into();
    mappings.recent[sys::opaque(index) as usize % RECENT] =
        Mapping { start, len: end - start, first, runtime, is_shared };
    first.object.0
}

/// Userspace maps a file and runs this with the address, to learn the id by which samples will refer to that file.
#[raw_tracepoint]
pub fn identify(context: RawTracePointContext) -> i32 {
    let Some(control) = maps::control() else { return 0 };
    control.file_id = 0;
    if let Some(scratch) = scratch::claim() {
        scratch.mappings.begin(Task::current().memory());
        if scratch.mappings.find(sys::argument(context.as_ptr(), 0)) {
            let file = scratch.mappings.member(offset!(vma_file));
            control.file_id = objects::file_id(file).0;
            control.inode_id = hash::mix(config!(seed), peek(file, offset!(file_inode)));
        }
        scratch.release();
    }
    0
}
