//! From a user address to a file and an offset in it, by the mappings of this very moment.
//!
//! Nothing is tracked per process, so exec, fork, `dlopen` and reused PIDs need no care, and the same code has the
//! same frames in every process.

use core::ops::Range;

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use profiler_common::frame::{Frame, ObjectId};
use profiler_common::records::{CodeRange, FileMapping, kind};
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

    #[inline(always)]
    pub fn range(&self) -> CodeRange {
        CodeRange { start: self.start, len: self.len, first: self.first }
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
    /// The last address of the mapping or the gap that it has come to.
    last_address: u64,
    /// The addresses of the mapping that is being added.
    added: FileMapping,
    /// A copy of the node or mapping.
    copy: maple::Node,
    announcement: Announcement,
}

const VM_EXEC: u64 = 4;
const VM_SHARED: u64 = 8;
const VM_HUGETLB: u64 = 0x40_0000;
const HUGE_PAGE: u64 = 2 << 20;

impl Mappings {
    /// Gets ready for the current process. What the last walk found is kept if it was in this process and no mapping has
    /// changed since, which only kernels that count such changes can tell. It is never kept across a drain, when
    /// userspace may want a file announced again, or when a file has been found to hold a runtime.
    #[inline(always)]
    pub fn begin(&mut self, mm: Typed) {
        let (process, earlier) = (Process::current(), self.process);
        self.process = process;
        // A walk from outside that lacked memory has not announced the files that it met.
        if offset!(mm_changes) != 0 && !cfg!(feature = "remote") {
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

    /// Like [`Self::at`], but it always asks the kernel's tree.
    #[inline(always)]
    pub fn look_up(&mut self, address: u64) -> Option<&Mapping> {
        let index = add_mapping(self, address);
        self.recent.get(sys::opaque(index) as usize)
    }

    /// Where the mapping or the gap that was last looked up ends. It is 0 at the end of memory.
    #[inline(always)]
    pub fn next_address(&self) -> u64 {
        self.last_address.wrapping_add(1)
    }

    /// The addresses of the mapping that holds `address`, whatever it is for.
    #[inline(always)]
    pub fn range_at(&mut self, address: u64) -> Option<Range<u64>> {
        self.find(address).then(|| self.member(offset!(vma_start))..self.member(offset!(vma_end)))
    }

    #[inline(always)]
    pub fn is_code(&mut self, address: u64) -> bool {
        self.find(address) && self.is_executable()
    }

    /// Whether a private mapping of a file holds `address`. With `may_be_shared`, so may a shared one, or shared memory. Reserved
    /// huge pages do not count: the kernel never drops one, and reading one that is not there would allocate it.
    #[inline(always)]
    pub fn has_file_at(&mut self, address: u64, may_be_shared: bool) -> bool {
        let unwanted = if may_be_shared { VM_HUGETLB } else { VM_HUGETLB | VM_SHARED };
        self.find(address) && self.member(offset!(vma_file)) != 0 && self.member(offset!(vma_flags)) & unwanted == 0
    }

    #[inline(always)]
    fn is_executable(&self) -> bool {
        self.member(offset!(vma_flags)) & VM_EXEC != 0
    }

    /// What turns an offset in the copied mapping's file into an address.
    #[inline(always)]
    fn bias(&self) -> u64 {
        self.member(offset!(vma_start)).wrapping_sub(self.member(offset!(vma_page)) << (offset!(page_shift) & 63))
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

    /// Has the copied mapping count as generated code.
    #[inline(always)]
    fn drop_file(&mut self) {
        self.copy[offset!(vma_file) as usize / 8 % 32] = 0;
    }

    /// Copies the `vm_area_struct` that holds `address`, if there is one.
    #[inline(always)]
    fn find(&mut self, address: u64) -> bool {
        find_mapping(self, address) != 0
    }
}

/// Another thread may be changing the tree, so the result is checked.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn find_mapping(mappings: *mut Mappings, address: u64) -> u64 {
    // SAFETY: it is part of a map value, or null.
    let Some(mappings) = (unsafe { mappings.as_mut() }) else { return 0 };
    (mappings.cursor, mappings.last_address) = (peek(mappings.mm, offset!(mm_tree)), u64::MAX);
    Descent { mappings, address }.repeat(12);
    let is_found = mappings.cursor != 0
        && sys::copy_kernel(&mut mappings.copy, mappings.cursor)
        && mappings.member(offset!(vma_mm)) == mappings.mm
        && (mappings.member(offset!(vma_start))..mappings.member(offset!(vma_end))).contains(&address);
    is_found.into()
}

struct Descent<'a> {
    mappings: &'a mut Mappings,
    address: u64,
}

impl Loop for Descent<'_> {
    #[inline(always)]
    fn round(&mut self, _: u32) -> bool {
        let Mappings { cursor, copy, last_address, .. } = self.mappings;
        let node_type = maple::node_type(*cursor);
        let copied = sys::copy_kernel(copy, maple::node_address(*cursor));
        let (child, last) = maple::child(copy, node_type, self.address);
        *cursor = child;
        if last != 0 {
            *last_address = last;
        }
        copied && node_type != maple::LEAF
    }
}

/// Looks up the mapping at `address` and gives its index in `recent`, or a larger number if there is none.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_mapping(mappings: *mut Mappings, address: u64) -> u64 {
    // SAFETY: it is part of a map value, or null.
    let Some(mappings) = (unsafe { mappings.as_mut() }) else { return u64::MAX };
    if !mappings.is_code(address) {
        return u64::MAX;
    }
    mappings.added = FileMapping { start: mappings.member(offset!(vma_start)), end: mappings.member(offset!(vma_end)) };
    let (file, mm) = (mappings.code_file(), Task::current().memory());
    let is_in_program =
        mappings.added.start < mm.get(offset!(mm_code_end)) && mm.get::<u64>(offset!(mm_code)) < mappings.added.end;
    let is_still_there = if file == 0 || mappings.member(offset!(vma_flags)) & VM_HUGETLB != 0 {
        find_original(mappings, is_in_program)
    } else {
        is_in_program || !objects::is_memfd(file) || drop_file_unless_loaded(mappings, file)
    };
    if !is_still_there {
        return u64::MAX;
    }
    let index = mappings.found % RECENT as u64;
    mappings.found += 1;
    let object = ObjectId(describe_mapping(mappings, index));
    if object != ObjectId::VDSO {
        let (file, start, end) =
            (mappings.code_file(), mappings.member(offset!(vma_start)), mappings.member(offset!(vma_end)));
        objects::announce_mapped(&mut mappings.announcement, object.0, file, start, end);
    }
    index
}

/// Some programs replace a stretch of their code with a copy on huge pages. If the mapping that is being added is such a copy,
/// this copies a neighbour that still has the file. Gives false if the mappings have changed meanwhile.
#[inline(always)]
fn find_original(mappings: &mut Mappings, is_in_program: bool) -> bool {
    let FileMapping { start, end } = mappings.added;
    if !is_in_program && (start | end) % HUGE_PAGE != 0 {
        return true;
    }
    // The two neighbours lie in their file as they do in memory, unless the copy is a whole segment. The program's own code
    // may also lack one of them.
    let (mut original, mut below) = (start, 0);
    if mappings.find(start.wrapping_sub(1)) && mappings.code_file() != 0 {
        below = mappings.code_file() ^ mappings.bias();
        if is_in_program && mappings.is_executable() {
            original = start.wrapping_sub(1);
        }
    }
    if mappings.find(end)
        && mappings.code_file() != 0
        && (mappings.code_file() ^ mappings.bias() == below || is_in_program && mappings.is_executable())
    {
        original = end;
    }
    let is_found = mappings.find(original);
    if original == start {
        // The kernel gives a file even to huge pages that are anonymous.
        mappings.drop_file();
    }
    mappings.last_address = mappings.added.end.wrapping_sub(1);
    is_found
}

/// A memfd holds generated code, unless it is a library. A loader maps the other parts of that beside its code. Gives false if
/// the mappings have changed meanwhile.
#[inline(always)]
fn drop_file_unless_loaded(mappings: &mut Mappings, file: u64) -> bool {
    let FileMapping { start, end } = mappings.added;
    let is_loaded = mappings.find(start.wrapping_sub(1)) && mappings.code_file() == file
        || mappings.find(end) && mappings.code_file() == file;
    let is_found = mappings.find(start);
    if !is_loaded {
        mappings.drop_file();
    }
    is_found
}

/// Puts the mapping that is being added at `index` in `recent`, and gives its object's id.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn describe_mapping(mappings: *mut Mappings, index: u64) -> u64 {
    // SAFETY: it is part of a map value, or null.
    let Some(mappings) = (unsafe { mappings.as_mut() }) else { return 0 };
    let (FileMapping { start, end }, file) = (mappings.added, mappings.code_file());
    let first = if file != 0 {
        // No file system has code so far into a file. The mask keeps a frame's position from running into its kind.
        Frame::new(FrameKind::NATIVE, objects::file_id(file), start.wrapping_sub(mappings.bias()) & ((1 << 55) - 1))
    } else if start == peek::<u64>(mappings.mm, offset!(mm_vdso)) {
        Frame::new(FrameKind::NATIVE, if start >> 32 == 0 { objects::id_of_32_bit_vdso() } else { ObjectId::VDSO }, 0)
    } else {
        Frame::new(FrameKind::GENERATED, mappings.process.id(), start)
    };
    let without_file = if first.kind() == FrameKind::NATIVE { kind::VDSO } else { kind::GENERATED };
    mappings.announcement.set_kind(if file != 0 { kind::FILE } else { without_file });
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
