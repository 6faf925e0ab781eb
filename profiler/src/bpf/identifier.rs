//! Asking the programs by which id they know a file. Only they see the inode behind an overlay.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use profiler_common::frame::ObjectId;
use profiler_common::tables::{Control, WALKS_PER_CPU};

use super::shared::Mapped;
use super::{Kernel, Needs, Program, Shared, sys, word};

pub struct Identifier {
    program: OwnedFd,
    control: Arc<Shared<Control>>,
}

struct Answer {
    file: ObjectId,
    inode: u64,
}

impl Identifier {
    pub(super) const PROGRAM: Program = Program::unattached("identify");

    /// Asks for its program, and for the scratch areas that this shares with walks.
    pub fn need(needs: &mut Needs, possible_cpus: u32) {
        needs.program(Self::PROGRAM.name).map("SCRATCH", possible_cpus * WALKS_PER_CPU);
    }

    pub fn new(kernel: &Kernel) -> Result<Self> {
        Ok(Self {
            program: kernel.object.program(Self::PROGRAM.name)?.try_clone_to_owned()?,
            control: kernel.control.clone(),
        })
    }

    /// The id that frames have for this file. It changes when the file is written to.
    pub fn identify(&mut self, file: &File) -> Option<ObjectId> {
        self.ask(file).map(|answer| answer.file)
    }

    /// An id that stays the same for as long as the inode is held.
    pub fn inode(&mut self, file: &File) -> Option<u64> {
        self.ask(file).map(|answer| answer.inode)
    }

    /// The program takes no lock, and so can miss the mapping while another thread of this process is changing others.
    fn ask(&mut self, file: &File) -> Option<Answer> {
        const TRIES: u32 = 16;
        (0..TRIES).find_map(|_| self.ask_once(file))
    }

    fn ask_once(&mut self, file: &File) -> Option<Answer> {
        /// Every identifier of a capture gets its answers in the same words.
        static TURN: Mutex<()> = Mutex::new(());
        let mapped = Mapped::new(file.as_fd(), 1, rustix::mm::ProtFlags::empty()).ok()?;
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        sys::run(self.program.as_fd(), mapped.address as u64, None).ok()?;
        let file = word!(self.control, 0, Control, file_id).load(SeqCst);
        (file != 0)
            .then(|| Answer { file: ObjectId(file), inode: word!(self.control, 0, Control, inode_id).load(SeqCst) })
    }
}
