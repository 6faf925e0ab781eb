//! The frames that earlier intervals have named. Most frames of an interval were in the last one too.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use profiler_common::frame::Frame as RawFrame;

use crate::capture::{Code, Found};
use crate::profile::{SharedFrame, Symbol};

/// The agent keeps the last minute's profiles for its page, and those have the same frames. So these cost little memory of their own.
const KEPT_FOR: Duration = Duration::from_secs(45);
/// What an entry and its frame take, without its symbols.
const BYTES_PER_FRAME: usize = 192;

/// Stands for all that is known about an object. A frame is named anew when that has changed.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Knowledge(usize);

impl Knowledge {
    pub fn of(code: &Code) -> Self {
        Self(match code.found.get() {
            // A kept frame holds its module, so no other module can get that address.
            Some(Found::File(binary)) => {
                (&raw const *binary.module).addr() + usize::from(binary.runtime.get().is_some())
            }
            Some(Found::Described(_)) => 1 + usize::from(code.supplement.get().is_some()),
            Some(Found::Generated(_)) | None => 0,
        })
    }
}

struct Entry {
    frame: SharedFrame,
    knowledge: Knowledge,
    bytes: u32,
    /// It has been asked for since the last sweep.
    is_used: bool,
}

pub struct EarlierFrames {
    entries: HashMap<RawFrame, Entry>,
    /// In bytes.
    room: usize,
    swept: Instant,
}

impl EarlierFrames {
    pub fn with_room(bytes: usize) -> Self {
        Self { entries: HashMap::default(), room: bytes, swept: Instant::now() }
    }

    pub fn get(&mut self, raw: RawFrame, knowledge: Knowledge) -> Option<SharedFrame> {
        let entry = self.entries.get_mut(&raw).filter(|entry| entry.knowledge == knowledge)?;
        entry.is_used = true;
        Some(entry.frame.clone())
    }

    /// Keeps `frame` if there is room.
    pub fn keep(&mut self, raw: RawFrame, knowledge: Knowledge, frame: &SharedFrame) {
        let of_symbol = |it: &Symbol| size_of::<Symbol>() + it.name.len() + it.file.as_deref().map_or(0, str::len);
        let bytes = BYTES_PER_FRAME + frame.symbols.iter().map(of_symbol).sum::<usize>();
        if let Some(room) = self.room.checked_sub(bytes) {
            let entry = Entry { frame: frame.clone(), knowledge, bytes: bytes as u32, is_used: true };
            self.room = room + self.entries.insert(raw, entry).map_or(0, |replaced| replaced.bytes as usize);
        }
    }

    /// Forgets the frames that have not been asked for in a while.
    pub fn sweep(&mut self, now: Instant) {
        if now.saturating_duration_since(self.swept) >= KEPT_FOR / 2 {
            self.swept = now;
            let unused = self.entries.extract_if(|_, entry| !std::mem::take(&mut entry.is_used));
            self.room += unused.map(|(_, entry)| entry.bytes as usize).sum::<usize>();
        }
    }
}

#[cfg(test)]
mod tests {
    use profiler_common::frame::ObjectId;
    use profiler_common::runtimes::FrameKind;

    use super::*;
    use crate::profile::Frame;

    fn raw(position: u64) -> RawFrame {
        RawFrame::new(FrameKind::PYTHON, ObjectId(7), position)
    }

    #[test]
    fn a_frame_is_named_anew_when_more_is_known_of_its_object() {
        let (mut earlier, code) = (EarlierFrames::with_room(1 << 20), Code::default());
        let frame = SharedFrame::from(Frame::marker("total"));
        let _ = code.found.set(Found::Described([].into()));
        earlier.keep(raw(1), Knowledge::of(&code), &frame);
        assert_eq!([1, 2].map(|position| earlier.get(raw(position), Knowledge::of(&code))), [Some(frame), None]);
        code.supplement.set("Cart.".into()).unwrap();
        assert_eq!(earlier.get(raw(1), Knowledge::of(&code)), None);
    }

    #[test]
    fn unused_frames_give_their_room_to_new_ones() {
        let (mut earlier, start) = (EarlierFrames::with_room(100_000), Instant::now());
        let (frame, knowledge) = (SharedFrame::from(Frame::marker(&"x".repeat(9000))), Knowledge::default());
        (0..100).for_each(|position| earlier.keep(raw(position), knowledge, &frame));
        assert_eq!(earlier.entries.len(), 10);
        for round in 1..=2 {
            assert!(earlier.get(raw(0), knowledge).is_some());
            earlier.sweep(start + round * KEPT_FOR);
        }
        assert!(earlier.entries.keys().eq([&raw(0)]));
        (100..200).for_each(|position| earlier.keep(raw(position), knowledge, &frame));
        assert_eq!(earlier.entries.len(), 10);
    }
}
