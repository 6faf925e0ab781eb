//! Stacks whose walk stopped at a file that had no unwind table yet.
//!
//! The kernel side sends a snapshot of the thread with each. The thread that builds tables walks that, and builds the tables
//! that it needs before any others. Naming then takes the new frames in place of the first.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use indexmap::IndexMap;
use profiler_common::frame::{Frame, ObjectId};
use profiler_common::records::{CodeRange, stack};
use profiler_common::tables::Control;

use super::catalog::Half;
use super::files::Code;
use crate::bpf::{Shared, SnapshotPart, word};
use crate::runtimes::native::{Snapshot, Walked};

/// Snapshots that may be on their way at once. Each CPU sends one at a time.
const MOST_ARRIVING: usize = 256;

/// Where the finished stack will be.
pub type Outcome = Arc<OnceLock<Half>>;
/// What each of a process's mappings stands for.
type MappedCode = Arc<[(ObjectId, Arc<Code>)]>;

pub struct Unfinished {
    pub snapshot: Snapshot,
    code: MappedCode,
    /// The frames that the kernel side found, and their flags.
    frames: Box<[Frame]>,
    flags: u32,
    pub outcome: Outcome,
    _charge: Charge,
}

/// Memory that is waiting for tables. The kernel side sends no snapshots while there is too much.
struct Charge {
    bytes: u64,
    control: Arc<Shared<Control>>,
}

impl Charge {
    fn new(bytes: usize, control: Arc<Shared<Control>>) -> Self {
        word!(control, 0, Control, unfinished_bytes).fetch_add(bytes as u64, SeqCst);
        Self { bytes: bytes as u64, control }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        word!(self.control, 0, Control, unfinished_bytes).fetch_sub(self.bytes, SeqCst);
    }
}

impl Unfinished {
    /// Keeps the result of a walk, if that has gone the way of the kernel side's. A library may have taken the place of
    /// another since the mappings were listed.
    pub fn finish(self, Walked { frames, is_whole }: Walked) {
        let precise = self.frames.first().filter(|_| self.flags & stack::SKID != 0);
        let frames: Box<[Frame]> = precise.copied().into_iter().chain(frames).collect();
        let Some((last, earlier)) = self.frames.split_last() else { return };
        if frames.starts_with(earlier) && frames.get(earlier.len()).is_some_and(|frame| frame.object == last.object) {
            let is_used = |(object, _): &&(ObjectId, _)| frames.iter().any(|frame| frame.object == *object);
            let code = self.code.iter().filter(is_used).cloned().collect();
            let flags = self.flags | if is_whole { stack::WHOLE } else { 0 };
            let _ = self.outcome.set(Half { frames, flags, code, parts: Box::default(), finished: None });
        }
    }
}

/// The mappings that one scratch slot has last listed.
#[derive(Default)]
struct Listed {
    ranges: Arc<Vec<CodeRange>>,
    code: Option<MappedCode>,
}

/// Puts snapshots together from their records.
pub struct Snapshots {
    /// By the id of the stack, which comes after its snapshot, each with its slot. The latest is last.
    arriving: IndexMap<u64, (u64, Snapshot)>,
    listed: HashMap<u64, Listed>,
    control: Arc<Shared<Control>>,
}

impl Snapshots {
    pub fn new(control: Arc<Shared<Control>>) -> Self {
        Self { arriving: IndexMap::new(), listed: HashMap::default(), control }
    }

    pub fn add(&mut self, id: u64, part: SnapshotPart) {
        match (part, self.arriving.get_mut(&id)) {
            (SnapshotPart::Registers { origin, slot, words }, _) => {
                self.arriving.insert(id, (slot, Snapshot::new(origin, &words)));
                // The ring had no room for the stack of one that is this old.
                if self.arriving.len() > MOST_ARRIVING {
                    self.arriving.shift_remove_index(0);
                }
            }
            (SnapshotPart::Mappings { is_first, ranges }, Some((slot, _))) => {
                let listed = self.listed.entry(*slot).or_default();
                if is_first {
                    *listed = Listed::default();
                }
                Arc::make_mut(&mut listed.ranges).extend(ranges);
            }
            (SnapshotPart::Stack { address, words }, Some((slot, snapshot))) => {
                snapshot.mappings = self.listed.entry(*slot).or_default().ranges.clone();
                snapshot.add_stack(address, &words);
            }
            (_, None) => {}
        }
    }

    /// The walk of the stack `id`, if that came with a snapshot.
    pub fn take(
        &mut self,
        id: u64,
        frames: &[Frame],
        flags: u32,
        code_of: impl FnMut(ObjectId) -> Arc<Code>,
    ) -> Option<Unfinished> {
        let (slot, snapshot) = self.arriving.shift_remove(&id).filter(|(_, snapshot)| !snapshot.mappings.is_empty())?;
        let (listed, mut bytes) =
            (self.listed.get_mut(&slot)?, size_of::<Unfinished>() + snapshot.bytes() + size_of_val(frames));
        let code = listed.code.get_or_insert_with(|| {
            bytes += 2 * size_of_val(&listed.ranges[..]);
            let objects = listed.ranges.iter().map(|range| range.first.object);
            objects.clone().zip(objects.map(code_of)).collect()
        });
        let (code, outcome, _charge) = (code.clone(), Outcome::default(), Charge::new(bytes, self.control.clone()));
        Some(Unfinished { snapshot, code, frames: frames.into(), flags, outcome, _charge })
    }

    /// Lets go of the files of mappings that were listed earlier.
    pub fn sweep(&mut self) {
        self.listed.values_mut().for_each(|listed| listed.code = None);
    }
}
