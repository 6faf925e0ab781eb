//! The worker's own side: it confines itself, then answers questions until it has been idle for a while.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use indexmap::IndexMap;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::confine;
use super::wire::{self, Answer, Question, Reply, Request};
use crate::binaries::image::{Image, Sources};

/// Longer than the usual intervals of an agent, which would otherwise parse the same files again each time.
const IDLE: Duration = Duration::from_secs(90);
/// After this long with no question, it gives back the memory that it can.
const PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };
/// The heap that files may keep between questions.
const KEPT_BYTES: usize = 96 << 20;
const KEPT_FILES: usize = 128;

/// Runs the worker.
pub fn serve() -> anyhow::Result<()> {
    let socket = confine(c"profiler-names")?;

    // Least recently used first.
    let (mut images, mut last_id) = (IndexMap::new(), 0);
    while let Ok((request, files)) = wire::receive::<Request>(&socket, Instant::now() + IDLE) {
        let id = request.id;
        let held = images.shift_remove(&id);
        let mut dropped = Vec::new();
        while held.is_none() && (images.len() >= KEPT_FILES || heap_bytes() > KEPT_BYTES) {
            let Some((oldest, _)) = images.shift_remove_index(0) else { break };
            dropped.push(oldest);
        }
        let answer = answer(request, files, held).map(|(answer, image)| {
            images.extend(image.map(|image| (id, image)));
            answer
        });
        dropped.extend(answer.is_err().then_some(id));
        wire::send(&socket, &Reply { answer, dropped }, &[])?;
        // Questions about one file come together, and the next may be an interval away.
        if last_id != id {
            images.get(&std::mem::replace(&mut last_id, id)).into_iter().for_each(Image::release_pages);
        }
        if poll(&mut [PollFd::new(&socket, PollFlags::IN)], Some(&PAUSE)) == Ok(0) {
            images.get(&id).into_iter().for_each(Image::release_pages);
            crate::heap::trim();
        }
    }
    Ok(())
}

fn answer(request: Request, mut files: Vec<OwnedFd>, held: Option<Image>) -> Result<(Answer, Option<Image>), String> {
    let attached = files.pop_if(|_| matches!(request.question, Question::SplitFile { is_attached: true, .. }));
    let image = match request.load {
        Some(load) => {
            let mut files = files.into_iter().map(File::from);
            let files = load.present.map(|present| present.then(|| files.next()).flatten());
            Image::load(Sources { plan: load.plan, files })?
        }
        None => held.ok_or("the file was not sent")?,
    };
    Ok(match request.question {
        Question::Names(offsets) => match image.wanted_files(&offsets) {
            wanted if wanted.is_empty() => (Answer::Names(image.names(&offsets)), Some(image)),
            wanted => (Answer::Wanted(wanted), Some(image)),
        },
        Question::SplitFile { id, .. } => {
            image.add_split_file(id, attached.map(File::from).as_ref());
            (Answer::Done, Some(image))
        }
        Question::Function(name) => (Answer::Function(image.find_function(&name)), Some(image)),
        Question::Allocator => (Answer::Allocator(image.find_allocator()), Some(image)),
        Question::Instructions(offsets) => (Answer::Instructions(image.disassemble(&offsets)), Some(image)),
        Question::Positions(offsets) => (Answer::Positions(image.positions(&offsets)), Some(image)),
        Question::LinesAround(offset) => (Answer::LinesAround(image.lines_around(offset)), Some(image)),
        Question::Forget => (Answer::Done, None),
    })
}

fn heap_bytes() -> usize {
    // SAFETY: mallinfo takes nothing and only reads the allocator's counters.
    let heap = unsafe { libc::mallinfo() };
    // The memory limit keeps both far from overflowing.
    heap.uordblks as usize + heap.hblkhd as usize
}
