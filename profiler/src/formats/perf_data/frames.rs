//! From a sample's chain of addresses to its frames, which are named once all are known.

use std::sync::Arc;

use anyhow::Result;
use foldhash::fast::RandomState;
use indexmap::IndexSet;
use perf_event_open_sys::bindings as abi;

use super::events::{Attr, Sample};
use super::tasks::{Code, Tasks};
use crate::formats::load;
use crate::naming::Recorded;
use crate::profile::{Frame, FrameId, Profile};

/// In a chain: the kernel has put the rest off, and sent it in a record of its own.
const USER_DEFERRED: u64 = -640i64 as u64;
const GUEST: &str = "[guest]";
const MOST_ADDRESSES: usize = 4_000_000;

/// Each is some code, and a position in that.
#[derive(Default)]
pub struct Frames(IndexSet<(Code, u64), RandomState>);

impl Frames {
    /// From root to leaf.
    pub fn of(&mut self, sample: &Sample, attr: &Attr, misc: u16, tasks: &Tasks) -> Result<Arc<[FrameId]>> {
        let code = |context, address| match context {
            abi::PERF_CONTEXT_KERNEL => (Code::Kernel, address),
            abi::PERF_CONTEXT_USER => tasks.find(sample.pid, address).unwrap_or((Code::Marker(Frame::UNKNOWN), 0)),
            _ => (Code::Marker(GUEST), 0),
        };
        let own_context = match u32::from(misc) & abi::PERF_RECORD_MISC_CPUMODE_MASK {
            abi::PERF_RECORD_MISC_KERNEL => abi::PERF_CONTEXT_KERNEL,
            abi::PERF_RECORD_MISC_USER => abi::PERF_CONTEXT_USER,
            _ => abi::PERF_CONTEXT_GUEST,
        };
        // The leaf is where the sample says, which a precise event knows better than the chain does.
        let mut frames = Vec::from_iter(sample.address.map(|address| code(own_context, address)));
        let (mut context, mut is_first) = (own_context, true);
        let mut is_cut = attr.lacks_user_callers();
        // A precise sample of user code may be taken only once the thread is in the kernel.
        let callers: &[u64] = match own_context {
            abi::PERF_CONTEXT_USER => &[abi::PERF_CONTEXT_USER],
            _ => &[abi::PERF_CONTEXT_KERNEL, abi::PERF_CONTEXT_USER],
        };
        for word in sample.chain.iter().map(|&bytes| u64::from_le_bytes(bytes)) {
            if word >= abi::PERF_CONTEXT_MAX {
                (context, is_first) = (word, true);
                is_cut |= context == USER_DEFERRED;
            } else if !callers.contains(&context) {
                continue;
            } else if !std::mem::take(&mut is_first) {
                // A caller is named by an address inside its call.
                frames.push(code(context, word.wrapping_sub(1)));
            } else if context != own_context || sample.address.is_none() {
                frames.push(code(context, word));
            }
        }
        // A walk by frame pointers through code that has none ends in addresses that mean nothing.
        while frames.len() > 1 && frames.last() == Some(&(Code::Marker(Frame::UNKNOWN), 0)) {
            frames.pop();
            is_cut = true;
        }
        frames.extend(is_cut.then_some((Code::Marker(Frame::TRUNCATED), 0)));
        load::limit(self.0.len() + frames.len(), MOST_ADDRESSES, "distinct addresses")?;
        Ok(frames.into_iter().rev().map(|frame| FrameId(self.0.insert_full(frame).0 as u32)).collect())
    }

    /// Adds the named frame for each of these to `profile`, and gives their ids.
    pub fn name(&self, tasks: &Tasks, profile: &mut Profile) -> Vec<FrameId> {
        let (mut names, mut ids) = (Recorded::default(), vec![FrameId(0); self.0.len()]);
        let mut sorted = Vec::from_iter(self.0.iter().zip(0..));
        sorted.sort_unstable();
        for of_code in sorted.chunk_by(|a, b| a.0.0 == b.0.0) {
            let positions = Vec::from_iter(of_code.iter().map(|((_, position), _)| *position));
            let named = match of_code[0].0.0 {
                Code::Kernel => names.in_kernel(&tasks.kernel, &positions),
                Code::File(index) => names.in_file(&tasks.files[index], &tasks.kernel, &positions),
                Code::Generated(pid) => names.generated(pid, &positions),
                Code::Marker(marker) => vec![Frame::marker(marker)],
            };
            of_code.iter().zip(named).for_each(|(&(_, index), frame)| ids[index] = profile.intern(frame));
        }
        names.take_notes().into_iter().for_each(|note| profile.note(note));
        ids
    }
}
