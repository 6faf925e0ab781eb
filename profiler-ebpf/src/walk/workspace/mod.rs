//! The working memory of the runtimes' steps, and the means that they share to read a target and to name its objects.

mod buffer;
pub mod cache;
pub mod description;
mod inlined;
mod recent;

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap};
use profiler_common::frame::{Frame, ObjectId, USER_FRAMES};
use profiler_common::hash;
use profiler_common::runtimes::FrameKind;

use super::scratch::Scratch;
use super::weave::Weave;
use super::window::Window;
use super::{States, runtime};
use crate::kernel::task::Task;
use crate::tables::maps::{self, Map};
pub use buffer::Buffer;
use description::Description;
use inlined::Inlined;
pub use inlined::MOST_INLINED;
pub use recent::{Met, Recent};

/// One for each scratch slot. Userspace makes them when the first runtime joins. Like [windows](super::window), they come
/// from the slab, so that user memory can be copied into them.
#[map]
static WORKSPACES: HashMap<u32, Workspace> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);

/// By scratch slot, the frames that a step has collected and not yet pushed.
#[map]
pub static STEP_GROUPS: Array<[Frame; USER_FRAMES]> = Array::with_max_entries(1, 0);

/// What one walk may spend on reading the target. A unit is about one read, so however a target arranges its memory, it
/// cannot keep a CPU in the walk for long.
const BUDGET: i64 = 16384;

#[repr(C)]
pub struct Workspace {
    /// The id of the current process, and its PID.
    pub process: u64,
    pid: u64,
    budget: i64,
    /// An address that the walk [needed](Self::needing) and could not read, or 0.
    pub(super) unread: u64,
    /// When such a page was last asked for, in units of 2^20 ns.
    pub(super) asked_at: u64,
    /// For whatever is needed only until the next call.
    pub buffer: Buffer<256>,
    text: Buffer<TEXT_BYTES>,
    /// For the step whose last turn it is.
    pub weave: Weave,
    /// For what a step reads in bulk. It is that step's only until its turn ends, or in a last turn, until that does.
    pub window: Window,
    pub inlined: Inlined,
    pub(super) states: States,
    pub description: Description,
}

// The kernel makes a larger block of the slab only if it has one at hand, which a busy host may not.
const _: () = assert!(size_of::<Workspace>() < 31 << 10);

#[inline(always)]
pub fn at(slot: u32) -> *mut Workspace {
    if runtime::joined() == 0 { core::ptr::null_mut() } else { maps::lookup(WORKSPACES.raw(), &slot).cast() }
}

impl Workspace {
    /// Begins the first turn of the runtime `kind`. If no other has had one either, gets ready for the walk.
    #[inline(always)]
    pub fn begin(&mut self, scratch: &mut Scratch, kind: FrameKind) {
        if !scratch.turns.has_met_runtime() {
            (self.process, self.budget) = (scratch.mappings.process.id().0, BUDGET);
            (self.pid, self.weave.file) = (Task::current().pid().into(), ObjectId::NONE);
        }
        scratch.turns.begin_runtime(kind);
    }

    /// Fails once the walk has spent its budget.
    #[inline(always)]
    pub fn spend(&mut self, units: u64) -> Option<()> {
        self.budget -= units as i64;
        (self.budget >= 0).then_some(())
    }

    #[inline(always)]
    pub fn budget_left(&self) -> i64 {
        self.budget
    }

    /// The word at an address of the target. This overwrites the buffer.
    #[inline(always)]
    pub fn read(&mut self, address: u64) -> Option<u64> {
        self.buffer.fill(address, 8).map(|()| self.buffer.u64(0))
    }
}

const TEXT_BYTES: usize = 256;

/// A hash of the `len` bytes at `address`, for a guard; or 0 if they cannot be read. Of a long text the end is taken.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn hash_text(workspace: *mut Workspace, address: u64, len: u64) -> u64 {
    // SAFETY: it is a map value or null.
    let Some(Workspace { text, .. }) = (unsafe { workspace.as_mut() }) else { return 0 };
    let taken = len.min(TEXT_BYTES as u64);
    if len != 0 && text.fill(address.wrapping_add(len - taken), taken).is_none() {
        return 0;
    }
    hash::mix(text.hash(0, taken), len)
}
