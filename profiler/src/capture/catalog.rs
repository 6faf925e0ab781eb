//! What the ids in rows stand for: the stacks, files and cgroups that the programs have sent.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use foldhash::HashMap;
use profiler_common::frame::{Frame, ObjectId};
use profiler_common::records::{PATH_BYTES, change, stack};
use profiler_common::runtimes::FrameKind;
use tokio::sync::Notify;

use super::files::{Code, Files, Found, Job};
use super::plan::{Tuning, Unwind};
use super::unfinished::{Outcome, Snapshots};
use crate::bpf::{Identifier, Kernel, KernelSymbols, Known, KnownSets, MemoryEvent, Record};
use crate::runtimes::native::Store;
use crate::runtimes::{self, Description, Loaded};
use crate::scope::cgroup::Hierarchy;

/// What each table may take. Stacks are forgotten within some drains of passing half of theirs.
const STACK_BYTES: usize = 32 << 20;
const CODE_BYTES: usize = 16 << 20;
const OBJECT_BYTES: usize = 32 << 20;
const CGROUP_BYTES: usize = 16 << 20;
/// New stacks that make a drain due, since only a drain lets them be forgotten.
const STACK_BYTES_PER_DRAIN: usize = STACK_BYTES / 16;
const MEMORY_EVENTS_PER_DRAIN: usize = 8192;

/// What a stack is taken to need once its walk has been finished.
const FINISHED_BYTES: usize = 1024;

/// One half of a stack.
pub struct Half {
    /// Leaf first.
    pub frames: Box<[Frame]>,
    /// Those of `profiler_common::records::stack`.
    pub flags: u32,
    /// What the frames' objects stand for, which stays open for as long as this lives.
    pub code: Box<[(ObjectId, Arc<Code>)]>,
    /// What its frames of the kind `PART` stand for, in their order.
    pub parts: Box<[Arc<Half>]>,
    /// For an [unfinished](super::unfinished) walk: what is to take its place.
    pub finished: Option<Outcome>,
}

pub struct Catalog {
    hierarchy: Hierarchy,
    pub files: Option<Files>,
    /// Like `files`, it is there if stacks are taken.
    pub kernel_symbols: Option<Arc<KernelSymbols>>,
    stacks: Known<Arc<Half>>,
    /// The bytes of the stacks that have come since the last drain.
    pub undrained_bytes: usize,
    /// The user stacks that have come since the start and reach their root.
    pub whole_stacks: u64,
    code: Known<Arc<Code>>,
    /// Those of runtimes, which must not take the room of files.
    objects: Known<Arc<Code>>,
    cgroups: Known<Arc<str>>,
    /// The names so far of cgroups whose root has not arrived, last first.
    partial: HashMap<u64, Vec<(u64, String)>>,
    snapshots: Snapshots,
    /// Those that have come since the last drain.
    pub memory_events: Vec<MemoryEvent>,
    /// It is signalled when one of them is a kill.
    pub oom_kill: Arc<Notify>,
}

/// The entry for a file or for generated code. A stack can come before its file, if the ring had no room for that.
fn code_entry(known: &mut Known<Arc<Code>>, files: Option<&Files>, id: ObjectId) -> Arc<Code> {
    let vdso = files.filter(|_| id == ObjectId::VDSO).map(|files| files.vdso.clone());
    vdso.or_else(|| known.get(id.0).cloned()).unwrap_or_else(|| {
        let code = Arc::<Code>::default();
        known.insert(id.0, code.clone(), PATH_BYTES / 2);
        code
    })
}

impl Catalog {
    pub fn new(kernel: &mut Kernel, hierarchy: Hierarchy, tuning: &Tuning) -> Result<Self> {
        let KnownSets { stacks, objects: code, cgroups } = kernel.known_sets()?;
        let (mut files, mut kernel_symbols) = (None, None);
        if kernel.config.stacks != 0 {
            kernel_symbols = Some(Arc::new(KernelSymbols::new(&kernel.object)?));
            let store =
                (tuning.unwind == Unwind::Auto).then(|| Store::new(kernel, tuning.unwind_bytes, tuning.runtimes));
            files = Some(Files::start(Identifier::new(kernel)?, code.clone(), store.transpose()?, tuning.runtimes)?);
        }
        let objects = Known::new(code.clone(), OBJECT_BYTES);
        let (stacks, code, cgroups) =
            (Known::new(stacks, STACK_BYTES), Known::new(code, CODE_BYTES), Known::new(cgroups, CGROUP_BYTES));
        Ok(Self {
            hierarchy,
            files,
            kernel_symbols,
            stacks,
            undrained_bytes: 0,
            whole_stacks: 0,
            code,
            objects,
            cgroups,
            partial: HashMap::default(),
            snapshots: Snapshots::new(kernel.control.clone()),
            memory_events: Vec::new(),
            oom_kill: Arc::default(),
        })
    }

    /// Takes in what the ring holds, and says whether a drain is wanted soon. Each change to a process goes to `changed`.
    pub fn receive(&mut self, kernel: &mut Kernel, mut changed: impl FnMut(u32, u64)) -> bool {
        let (mut wants_drain, mut unfinished) = (false, Vec::new());
        // A ring that fills as fast as it is read must not keep the caller here.
        for record in kernel.records().take(1 << 20) {
            match record {
                Record::UserStack { id, frames, flags } => {
                    let walk = self
                        .snapshots
                        .take(id, &frames, flags, |id| code_entry(&mut self.code, self.files.as_ref(), id));
                    self.add_user_stack(id, frames, flags, walk.as_ref().map(|walk| walk.outcome.clone()));
                    unfinished.extend(walk);
                }
                Record::Unfinished { id, part } => self.snapshots.add(id, part),
                Record::KernelStack { id, addresses, flags } => {
                    // A caller's address is moved back into its call instruction.
                    let leaves = if flags & stack::SKID == 0 { 1 } else { 2 };
                    let frame = |(depth, address): (usize, &u64)| {
                        Frame::new(FrameKind::KERNEL, ObjectId::NONE, address.wrapping_sub((depth >= leaves).into()))
                    };
                    let frames = addresses.iter().enumerate().map(frame).collect();
                    self.add_stack(
                        id,
                        Half { frames, flags, code: Box::default(), parts: Box::default(), finished: None },
                    );
                }
                Record::File { id, pid, addresses, path } => {
                    let _ = self.code(id).path.set(path);
                    self.meet(id, pid, Some(addresses));
                    changed(pid, change::MET_FILE);
                }
                Record::Generated { id, pid } => self.meet(id, pid, None),
                Record::Object { id, kind, pid, description } => self.add_object(id, kind, pid, description),
                Record::LayoutWanted { pid, file, bias } => {
                    self.files.iter().for_each(|files| _ = files.submit(Job::Layout(pid, Loaded { file, bias })));
                }
                Record::PageWanted { pid, address } => {
                    self.files.iter_mut().for_each(|files| files.pages.want(pid, address, Instant::now()));
                }
                Record::CgroupName { id, steps, ancestor, name } => self.add_name(id, steps, ancestor, name),
                Record::DrainSoon => wants_drain = true,
                Record::Process { pid, change } => changed(pid, change),
                Record::Memory(event) => {
                    self.memory_events.push(event);
                    if matches!(event, MemoryEvent::Killed(_)) {
                        self.oom_kill.notify_one();
                    }
                }
            }
        }
        if let Some(files) = self.files.as_ref().filter(|_| !unfinished.is_empty()) {
            files.finish(unfinished);
        }
        wants_drain
            || self.undrained_bytes > STACK_BYTES_PER_DRAIN
            || self.memory_events.len() > MEMORY_EVENTS_PER_DRAIN
    }

    fn add_object(&mut self, id: ObjectId, kind: FrameKind, pid: u32, description: Box<[u8]>) {
        // Stacks that came before it share the entry that is here already.
        let (Some(code), bytes) = (self.object(id), description.len()) else { return };
        let runtime = runtimes::of_kind(kind).filter(|_| code.supplement.get().is_none());
        let source = runtime.and_then(|runtime| Some((runtime, runtime.source_of(Description::new(&description))?)));
        let constants = runtime.and_then(|runtime| runtime.constants_of(Description::new(&description)));
        let _ = code.found.set(Found::Described(description));
        if let (Some((file, places)), Some(files)) = (constants, &self.files) {
            files.submit(Job::Constants { code: code.clone(), file, places });
        }
        if let (Some((runtime, path)), Some(files)) = (source, &self.files) {
            files.submit(Job::Source { runtime, code: code.clone(), pid, path });
        }
        self.objects.insert(id.0, code, size_of::<Code>() + bytes);
    }

    fn add_user_stack(&mut self, id: u64, frames: Box<[Frame]>, flags: u32, finished: Option<Outcome>) {
        // Most records are a few frames, each of another function, and one part. With this room, those are not moved again.
        let parts_len = frames.iter().filter(|frame| frame.kind() == FrameKind::PART).count();
        let objects = frames.chunk_by(|a, b| a.object == b.object).count().saturating_sub(parts_len);
        let (mut code, mut parts) =
            (Vec::<(ObjectId, Arc<Code>)>::with_capacity(objects), Vec::with_capacity(parts_len));
        for frame in &frames {
            let found = match frame.kind() {
                FrameKind::PART => self.stacks.get(frame.object.0).map(|part| parts.push(part.clone())),
                _ if code.iter().rev().any(|&(known, _)| known == frame.object) => continue,
                FrameKind::NATIVE | FrameKind::GENERATED => {
                    Some(self.code(frame.object)).map(|it| code.push((frame.object, it)))
                }
                _ => self.object(frame.object).map(|object| code.push((frame.object, object))),
            };
            // There was no room for it, so the programs will have to send both again.
            if found.is_none() {
                return [id, frame.object.0].into_iter().for_each(|id| self.stacks.set.forget(id));
            }
        }
        self.whole_stacks += u64::from(flags & stack::WHOLE != 0);
        self.add_stack(id, Half { frames, flags, code: code.into(), parts: parts.into(), finished });
    }

    fn add_stack(&mut self, id: u64, half: Half) {
        let bytes =
            size_of::<Half>() + size_of_val(&*half.frames) + size_of_val(&*half.code) + size_of_val(&*half.parts);
        let bytes = bytes + half.finished.as_ref().map_or(0, |_| FINISHED_BYTES);
        self.undrained_bytes += bytes;
        // One that is sent again stays as it is, since others may have it as a part.
        if self.stacks.get(id).is_none() {
            self.stacks.insert(id, Arc::new(half), bytes);
        }
    }

    /// The entry for an object of a runtime, which is made if there is room.
    fn object(&mut self, id: ObjectId) -> Option<Arc<Code>> {
        if let Some(known) = self.objects.get(id.0) {
            return Some(known.clone());
        }
        self.objects.insert(id.0, Arc::default(), size_of::<Code>());
        self.objects.get(id.0).cloned()
    }

    fn code(&mut self, id: ObjectId) -> Arc<Code> {
        code_entry(&mut self.code, self.files.as_ref(), id)
    }

    fn meet(&mut self, id: ObjectId, pid: u32, addresses: Option<std::ops::Range<u64>>) {
        let code = self.code(id);
        if code.found.get().is_none()
            && self.files.as_ref().is_some_and(|files| !files.submit(Job::Met { id, code, pid, addresses }))
        {
            self.code.set.forget(id.0);
        }
    }

    /// Two CPUs may be sending the same names at once, so a name is only taken if it is the next one.
    fn add_name(&mut self, id: u64, steps: u32, ancestor: u64, name: String) {
        let chain = self.partial.entry(id).or_default();
        let is_last = name.is_empty() || steps + 1 == profiler_common::records::CGROUP_DEPTH;
        if steps as usize == chain.len() {
            chain.push((ancestor, name));
            if is_last {
                chain.reverse();
                let path = self.hierarchy.path_of(chain);
                self.cgroups.insert(id, path.as_str().into(), path.len());
                chain.clear();
            }
        }
        if chain.is_empty() {
            self.partial.remove(&id);
        }
    }

    pub fn stack(&mut self, id: u64) -> Option<&Half> {
        self.stacks.get(id).map(|half| &**half)
    }

    pub fn cgroup(&mut self, id: u64) -> Option<Arc<str>> {
        self.cgroups.get(id).cloned()
    }

    pub fn known_stacks(&self) -> usize {
        self.stacks.len()
    }

    pub fn is_crowded(&self) -> bool {
        self.stacks.is_crowded() || self.code.is_crowded() || self.objects.is_crowded() || self.cgroups.is_crowded()
    }

    /// Forgets what has not been used for a while. Two drains must pass between calls.
    pub fn sweep(&mut self, kernel: &Kernel) -> Result<()> {
        if kernel.config.span_stacks != 0 {
            kernel.held_stacks(|id| _ = self.stacks.get(id))?;
        }
        self.snapshots.sweep();
        self.stacks.sweep_chains(|half| Arc::strong_count(half) > 1);
        self.code.sweep(|code| Arc::strong_count(code) > 1);
        self.objects.sweep(|object| Arc::strong_count(object) > 1);
        self.cgroups.sweep(|_| false);
        if self.partial.len() > 1024 {
            self.partial.drain().for_each(|(id, _)| self.cgroups.set.forget(id));
        }
        Ok(())
    }
}
