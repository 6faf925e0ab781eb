//! The model that every capture produces and every output reads.

mod bounded;
pub mod diff;
mod event;
mod filter;
mod frame;
mod functions;
mod histogram;
mod idle;
mod levels;
mod lines;
mod lookup;
mod memory;
mod merge;
mod origin;
mod select;
mod shared_frame;
mod shown;
mod summary;
#[cfg(test)]
pub mod testing;
pub mod time;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};
use serde::{Deserialize, Serialize};

pub use bounded::BoundedSum;
pub use event::{Event, Status};
pub use filter::is_within;
pub use frame::{Frame, FrameId, Language, Module, Place, Symbol};
pub use functions::{Functions, Neighbours};
pub use histogram::Histogram;
pub use levels::{Levels, OpenWaits};
pub use lines::{Cost, Positions, SourceLine};
pub use memory::{Charged, Memory, OomKill, ProcessMemory, rest};
pub use origin::Origin;
pub use select::Selection;
pub use shared_frame::SharedFrame;
pub use shown::Frames;
pub use summary::{Measure, Ratio};
use time::{Figure, Series, Timeline, part};

/// What was measured over one stretch of time.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    /// When the capture began, in nanoseconds since 1970.
    pub start_ns: u64,
    pub duration_ns: u64,
    pub timeline: Timeline,
    pub target: Target,
    pub events: Vec<Event>,
    /// One sentence for each fallback or limit that shaped the figures.
    pub notes: Vec<String>,
    pub samples: Samples,
    /// What the entries of [`Sums::values`] mean. Reports rank by the first unless told otherwise.
    pub columns: Vec<Column>,
    /// By path. A cgroup's figures are its own, without its children's.
    pub cgroups: BTreeMap<Arc<str>, Cgroup>,
    /// The containers of cgroups that appear in some [`Cgroup::waited_behind`] but not in `cgroups`, by path. They let
    /// a report name a noisy neighbour that was outside the target.
    pub neighbours: BTreeMap<Arc<str>, Container>,
    pub frames: IndexSet<SharedFrame, RandomState>,
    pub stacks: IndexMap<Stack, Sums, RandomState>,
}

/// What is known about the target, as far as it changes what the figures mean.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Target {
    /// It was a set of processes, so its cgroups may hold other tasks too.
    pub is_processes: bool,
    /// No process of it was left. This is looked into only if there are no samples.
    pub has_exited: bool,
    /// How the command ended, if it did so by itself: its exit code, or 128 plus the signal that killed it.
    pub exit_status: Option<u8>,
    /// A report has kept only some of its stacks.
    #[serde(skip_serializing_if = "is_default")]
    pub is_filtered: bool,
}

impl Target {
    pub fn has_failed(&self) -> bool {
        self.exit_status.is_some_and(|status| status != 0)
    }
}

/// One kind of value that stacks carry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Column {
    /// An event's key, a latency source as typed, or `weight`.
    pub key: String,
    /// `ns`, `count`, `bytes`, `cycles`, or whatever an imported file says.
    pub unit: String,
    /// The value was read at another event's samples, or sampled as wall time is. Its total for each thread or cgroup is exact, but its split among
    /// functions is an estimate, since it lands wherever the samples fell.
    pub estimate: bool,
    /// How many samples the column's own source took, which decides its sampling error.
    pub samples: u64,
    /// Samples that weigh less than this have no stack in the profile.
    #[serde(default)]
    pub min_weight: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub kind: Kind,
    /// For memory, the mean of the bytes between two samples, which decides its sampling error.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sample_bytes: u64,
}

/// What a value is in the sum of profiles that follow one another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Their sum.
    #[default]
    Sum,
    /// That of the last.
    Level,
    /// That of the one in which its total is highest.
    Peak,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Column {
    /// The key of threads' elapsed time.
    pub const WALL: &str = "wall";
    /// The key of the time waited for locks.
    pub const LOCK: &str = "lock";
    /// The keys of memory.
    pub const RESIDENT: &str = "resident";
    pub const RESIDENT_PEAK: &str = "resident-peak";
    pub const ALLOCATED: &str = "allocated";
    pub const LIVE: &str = "live";

    /// For memory, the name of its type in pprof files and pushes. Viewers of heap profiles look for the first two.
    pub fn heap_type(&self) -> Option<&'static str> {
        let types = [
            (Self::RESIDENT, "inuse_space"),
            (Self::ALLOCATED, "alloc_space"),
            (Self::RESIDENT_PEAK, "peak_space"),
            (Self::LIVE, "live_space"),
        ];
        types.into_iter().find(|&(key, _)| self.is_memory() && self.key == key).map(|(_, name)| name)
    }

    /// Whether it is memory that this profiler has sampled.
    pub fn is_memory(&self) -> bool {
        self.sample_bytes > 0
    }
}

/// The fate of every sample: `seen` = `kept` + all of `dropped`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Samples {
    pub seen: u64,
    pub kept: u64,
    /// Samples that lost their stack, by reason. Their values are kept.
    pub dropped: BTreeMap<String, u64>,
    /// Overflows on which the kernel did not run the program, estimated from the leader's count.
    pub skipped: u64,
}

impl Samples {
    /// Keys of `dropped`. A span (one timed wait or call) that is dropped as `TOO_MANY_SPANS` was never timed, so
    /// unlike other drops it leaves no value in any row or histogram.
    pub const TOO_MANY_SPANS: &str = "too many open spans";
    pub const OVER_MEMORY: &str = "over --stack-memory";
}

/// The figures of one cgroup.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cgroup {
    pub container: Option<Container>,
    /// Totals by event key.
    pub values: BTreeMap<String, u64>,
    /// By latency source as typed, or `weight`. The part of one memory level has the key `SOURCE/LEVEL`.
    pub histograms: BTreeMap<String, Histogram>,
    /// Nanoseconds of run-queue wait by who held the CPU meanwhile: a cgroup's path, or `[idle]`.
    pub waited_behind: BTreeMap<Arc<str>, u64>,
    /// The same for block requests, by whose requests the device completed meanwhile.
    #[serde(default)]
    pub block_waited_behind: BTreeMap<Arc<str>, u64>,
    /// By latency source, the waits that had not ended when the profile did. They are in no histogram yet.
    #[serde(default)]
    pub open: BTreeMap<String, OpenWaits>,
    /// Time for which the CPU limit held the cgroup back, where the kernel accounts for it.
    pub throttled_ns: Option<u64>,
    /// The names of its processes that have rows, by PID. A thread may have another name than its process.
    #[serde(default)]
    pub processes: BTreeMap<u32, Arc<str>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub memory: Option<Memory>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub oom_kills: Vec<OomKill>,
    #[serde(skip)]
    pub by_slice: BTreeMap<Figure, Series>,
}

/// What cgroups wait behind each other for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Resource {
    Cpu,
    Device,
}

impl Cgroup {
    pub fn behind(&self, resource: Resource) -> &BTreeMap<Arc<str>, u64> {
        if resource == Resource::Cpu { &self.waited_behind } else { &self.block_waited_behind }
    }

    pub fn behind_mut(&mut self, resource: Resource) -> &mut BTreeMap<Arc<str>, u64> {
        if resource == Resource::Cpu { &mut self.waited_behind } else { &mut self.block_waited_behind }
    }
}

/// What a container runtime or systemd calls a cgroup.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Container {
    /// Such as `docker`, `containerd`, `lxc` or `systemd`.
    pub runtime: String,
    pub id: Option<String>,
    pub name: Option<String>,
    pub pod: Option<String>,
    pub namespace: Option<String>,
    /// Another name by which a running container can be found.
    #[serde(skip)]
    pub alias: Option<String>,
}

/// What tells one row of a profile from another.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Stack {
    pub cgroup: Arc<str>,
    /// As seen from the profiler's PID namespace; 0 where the row belongs to no one process.
    pub pid: u32,
    /// In a list of threads, the thread's id in that namespace. Elsewhere it is 0, and threads of one name share their rows.
    pub tid: u32,
    /// The thread's name.
    pub comm: Arc<str>,
    /// From root to leaf.
    pub frames: Arc<[FrameId]>,
    /// For weighted samples, the histogram page (see `profiler_common::bucket`) that each one's weight fell in.
    pub weight_page: Option<u8>,
}

/// What was summed for one row.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sums {
    pub samples: u64,
    /// One for each of [`Profile::columns`].
    pub values: Vec<u64>,
    /// Empty in a profile that has no slices.
    pub by_slice: Series,
}

impl Sums {
    pub fn new(samples: u64, values: Vec<u64>) -> Self {
        Self { samples, values, by_slice: Series::default() }
    }

    /// Adds the row `other`, which has the same columns and slices.
    pub fn merge(&mut self, other: &Self) {
        self.add(other);
        self.by_slice.merge(&other.by_slice, |cell| Some((cell.slice, cell.part)));
    }

    /// The same row with only the columns that `keeps` accepts, and with or without its samples.
    pub fn only(&self, keeps: impl Fn(usize) -> bool, with_samples: bool) -> Self {
        let values = self.values.iter().enumerate().map(|(index, &value)| if keeps(index) { value } else { 0 });
        let mut kept = Self::new(if with_samples { self.samples } else { 0 }, values.collect());
        let is_kept = |part: u32| part.checked_sub(part::column(0)).map_or(with_samples, |index| keeps(index as usize));
        kept.by_slice.merge(&self.by_slice, |cell| is_kept(cell.part).then_some((cell.slice, cell.part)));
        kept
    }

    pub fn remove_column(&mut self, index: usize) {
        self.values.remove(index);
        let (removed, before) = (part::column(index), std::mem::take(&mut self.by_slice));
        let moved = |part: u32| (part != removed).then(|| part - u32::from(part > removed));
        self.by_slice.merge(&before, |cell| Some((cell.slice, moved(cell.part)?)));
    }

    /// Adds the totals of `other`, which has the same columns.
    pub fn add(&mut self, other: &Self) {
        add(&mut self.samples, other.samples);
        self.values.resize(other.values.len(), 0);
        self.values.iter_mut().zip(&other.values).for_each(|(sum, &value)| add(sum, value));
    }
}

/// Adds without overflow: figures from a file can be anything.
pub fn add(sum: &mut u64, value: u64) {
    *sum = sum.saturating_add(value);
}

/// Sums without overflow.
pub fn sum(values: impl IntoIterator<Item = u64>) -> u64 {
    values.into_iter().fold(0, u64::saturating_add)
}

impl Profile {
    /// A note that `diff` looks for in saved files, so its words must stay.
    pub const WAITS_SAMPLED: &str =
        "waits were many, so the short ones were sampled; each thread's total wall time is still exact";

    /// The same for the start of a note.
    pub const WAITS_THINNED: &str = "runq, offcpu and wall time are estimates";

    /// The id of `frame`, which is added if it is new.
    pub fn intern(&mut self, frame: impl Into<SharedFrame>) -> FrameId {
        FrameId(self.frames.insert_full(frame.into()).0 as u32)
    }

    /// Our ids for these `frames` of `other`. `ids` remembers them, and has a place for each frame of `other`.
    fn copy_frames<'a>(
        &mut self,
        other: &Self,
        frames: impl Iterator<Item = &'a FrameId>,
        ids: &mut [Option<FrameId>],
    ) -> Arc<[FrameId]> {
        frames
            .map(|&id| *ids[id.0 as usize].get_or_insert_with(|| self.intern(other.shared_frame(id).clone())))
            .collect()
    }

    /// Has `change` edit each frame. Frames may then be equal, so their rows are added up.
    pub fn change_frames(&mut self, mut change: impl FnMut(&mut Frame)) {
        let mut ids = Vec::new();
        for mut frame in std::mem::take(&mut self.frames).into_iter().map(Frame::from) {
            change(&mut frame);
            ids.push(self.intern(frame));
        }
        for (stack, sums) in std::mem::take(&mut self.stacks) {
            let frames = stack.frames.iter().map(|FrameId(old)| ids[*old as usize]).collect();
            self.sums_mut(Stack { frames, ..stack }).merge(&sums);
        }
    }

    /// The id of `frame`, if it has one.
    pub fn find(&self, frame: &SharedFrame) -> Option<FrameId> {
        self.frames.get_index_of(frame).map(|index| FrameId(index as u32))
    }

    pub fn frame(&self, id: FrameId) -> &Frame {
        &self.frames[id.0 as usize]
    }

    pub fn shared_frame(&self, id: FrameId) -> &SharedFrame {
        &self.frames[id.0 as usize]
    }

    /// All frames, in the order of their ids.
    pub fn all_frames(&self) -> impl Iterator<Item = &Frame> {
        self.frames.iter().map(|frame| &**frame)
    }

    /// The sums of `stack`, which start at zero. Set `columns` first.
    pub fn sums_mut(&mut self, stack: Stack) -> &mut Sums {
        let columns = self.columns.len();
        self.stacks.entry(stack).or_insert_with(|| Sums::new(0, vec![0; columns]))
    }

    /// The event whose key this is.
    pub fn event(&self, key: &str) -> Option<&Event> {
        self.events.iter().find(|event| event.key == key)
    }

    /// Fills in `neighbours`, asking `container_of` once for each.
    pub fn name_neighbours(&mut self, mut container_of: impl FnMut(&Arc<str>) -> Option<Container>) {
        let holders: BTreeSet<_> =
            self.cgroups.values().flat_map(|it| it.waited_behind.keys().chain(it.block_waited_behind.keys())).collect();
        let outside = holders.into_iter().filter(|&path| path.starts_with('/') && !self.cgroups.contains_key(path));
        self.neighbours = outside.filter_map(|path| Some((path.clone(), container_of(path)?))).collect();
    }

    /// Adds a note unless it is there already.
    pub fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }
}
