//! The kernel's own figures for memory, which stand beside the stacks, and the rows that make up the difference.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Cgroup, Frame, FrameId, Place, Profile, Stack, add};

/// The only frames of the rows for resident bytes that no stack has.
pub mod rest {
    pub const BEFORE: &str = "[resident before the capture]";
    pub const INHERITED: &str = "[inherited from the parent]";
    pub const FILE: &str = "[file pages]";
    pub const SHARED: &str = "[shared memory]";
    pub const KERNEL: &str = "[kernel memory]";
    pub const UNATTRIBUTED: &str = "[not attributed]";
    pub const ALL: [&str; 6] = [BEFORE, INHERITED, FILE, SHARED, KERNEL, UNATTRIBUTED];
}

/// The memory of one cgroup at the end of a profile, in bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    /// There is none without a memory controller, or for a cgroup with children.
    pub charged: Option<Charged>,
    /// The target's processes, by PID.
    pub processes: BTreeMap<u32, ProcessMemory>,
}

/// What the memory controller charges to a cgroup.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Charged {
    pub total: u64,
    pub anonymous: u64,
    /// The page cache, mapped or not, without shared memory.
    pub file: u64,
    pub shared: u64,
    pub kernel: u64,
    pub limit: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessMemory {
    /// The kernel's resident set size, and its three parts.
    pub resident: u64,
    pub anonymous: u64,
    pub file: u64,
    pub shared: u64,
    /// What its sampled pages stand for, before they are fitted to the kernel's count.
    pub sampled: u64,
    /// It has ended, and these are its figures from just before that.
    pub has_ended: bool,
}

/// A process that the kernel killed for want of memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OomKill {
    pub pid: u32,
    /// In nanoseconds since 1970.
    pub time_ns: u64,
    pub resident: u64,
}

impl Memory {
    /// Adds the figures of another cgroup, or of the same one on another host.
    pub(super) fn merge(&mut self, other: &Self) {
        self.processes.extend(&other.processes);
        let (Some(own), Some(other)) = (&mut self.charged, other.charged) else {
            return self.charged = self.charged.or(other.charged);
        };
        let sums = [&mut own.total, &mut own.anonymous, &mut own.file, &mut own.shared, &mut own.kernel];
        let values = [other.total, other.anonymous, other.file, other.shared, other.kernel];
        sums.into_iter().zip(values).for_each(|(sum, value)| add(sum, value));
        own.limit = own.limit.zip(other.limit).map(|(own, other)| own.saturating_add(other));
    }
}

impl Cgroup {
    /// The kills whose victims' memory the profile has.
    pub fn victims(&self) -> impl Iterator<Item = &OomKill> {
        let is_kept = |kill: &&OomKill| self.memory.as_ref().is_some_and(|it| it.processes.contains_key(&kill.pid));
        self.oom_kills.iter().filter(is_kept)
    }
}

/// The beginnings of the names of the files that have the C library, the loader, and allocators.
const LIBRARIES: [&str; 8] =
    ["libc.", "libc-", "ld-", "libstdc++", "libc++", "libjemalloc", "libtcmalloc", "libmimalloc"];
/// The same for the functions of languages' own libraries, and the usual wrappers, that only get or fill memory for their callers.
const HELPERS: &[&str] = &[
    "operator new",
    "std::",
    "__gnu_cxx::",
    "alloc::",
    "core::",
    "<alloc::",
    "<core::",
    "hashbrown::",
    "__rust_",
    "__rdl_",
    "runtime.",
    "internal/runtime/",
    "je_",
    "_rjem_",
    "xmalloc",
    "xrealloc",
    "zmalloc",
    "zcalloc",
    "zrealloc",
    "ztry",
];

impl Profile {
    pub fn process_memory(&self, cgroup: &str, pid: u32) -> Option<&ProcessMemory> {
        self.cgroups.get(cgroup)?.memory.as_ref()?.processes.get(&pid)
    }

    /// Whether `stack` is of a process that had ended when the profile did.
    pub fn has_ended(&self, stack: &Stack) -> bool {
        self.process_memory(&stack.cgroup, stack.pid).is_some_and(|process| process.has_ended)
    }

    /// Whether `stack` is of a process that is gone, and so is no part of what the target holds. A victim of the OOM killer still counts.
    pub fn is_gone(&self, stack: &Stack) -> bool {
        self.has_ended(stack) && self.cgroups[&stack.cgroup].victims().all(|kill| kill.pid != stack.pid)
    }

    /// How many of its processes are running, and how many have ended.
    pub fn running_and_ended(&self) -> [usize; 2] {
        let all = || self.cgroups.values().flat_map(|it| &it.memory).flat_map(|memory| memory.processes.values());
        [false, true].map(|has_ended| all().filter(|process| process.has_ended == has_ended).count())
    }

    /// The application's own functions in `stack`, innermost first, each with its frame and its index among the frame's symbols.
    ///
    /// A page is nearly always first touched in `memset` or inside an allocator, which says nothing of who wanted it.
    pub fn askers<'a>(&'a self, stack: &'a Stack) -> impl Iterator<Item = (FrameId, usize)> {
        let is_own_managed =
            |frame: &Frame| matches!(frame.place, Place::Managed(_)) && !frame.is_of_standard_library();
        let has_managed = stack.frames.iter().any(|&id| is_own_managed(self.frame(id)));
        let is_own = move |frame: &Frame| match &frame.place {
            _ if has_managed => is_own_managed(frame),
            Place::File { module, .. } => !LIBRARIES.iter().any(|name| module.file_name().starts_with(name)),
            Place::Kernel => false,
            _ => frame.kind() != "marker",
        };
        let frames = stack.frames.iter().rev().filter(move |&&id| is_own(self.frame(id)));
        frames.flat_map(move |&id| {
            let symbols = self.frame(id).symbols.iter().enumerate().rev();
            let own = symbols.filter(|(_, symbol)| !HELPERS.iter().any(|name| symbol.name.starts_with(name)));
            own.map(move |(index, _)| (id, index))
        })
    }
}
